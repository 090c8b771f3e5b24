"""One stage made slow by waiting, so that it is the slowest however busy the machine is."""

import time

from gymnasium.envs.classic_control import CartPoleEnv

from rollcast.agents.ppo import PPO


def delayed(owner, method, seconds):
    call = getattr(owner, method)
    setattr(owner, method, lambda *arguments: time.sleep(seconds) or call(*arguments))
    return owner


def Env():  # noqa: N802
    return delayed(CartPoleEnv(), "step", 0.015)


class Acting(PPO):
    def policy(self, backend, weights):
        return delayed(super().policy(backend, weights), "act", 0.03)


class Learning(PPO):
    def learner(self, rank):
        return delayed(super().learner(rank), "update", 0.5)
