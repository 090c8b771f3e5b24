"""Plays a game at random, and shows its frames: python random_pong.py ADDRESS."""

import sys

import pygame

from rollcast.envserver import RemoteEnv

with RemoteEnv(sys.argv[1]) as env:
    env.reset(seed=0)
    window = pygame.display.set_mode((480, 630))
    clock = pygame.time.Clock()
    episode_return = 0
    done = False
    while not (done or pygame.event.get(pygame.QUIT)):
        _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        episode_return += reward
        done = terminated or truncated
        frame = pygame.surfarray.make_surface(env.render().swapaxes(0, 1))
        window.blit(pygame.transform.scale(frame, window.get_size()), (0, 0))
        pygame.display.flip()
        clock.tick(120)
print(f"return {episode_return}")
