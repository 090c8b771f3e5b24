"""Plays a game at random, and shows its frames: python random_pong.py ADDRESS."""

import sys

import pygame

from rollcast.envserver import RemoteEnv

with RemoteEnv(sys.argv[1]) as env:
    env.reset(seed=0)
    window = pygame.display.set_mode((480, 630))
    clock = pygame.time.Clock()
    total = 0
    over = False
    while not (over or pygame.event.get(pygame.QUIT)):
        _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        total = total + reward
        over = terminated or truncated
        frame = pygame.surfarray.make_surface(env.render().swapaxes(0, 1))
        window.blit(pygame.transform.scale(frame, window.get_size()), (0, 0))
        pygame.display.flip()
        clock.tick(120)
print(f"return {total}")
