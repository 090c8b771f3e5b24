"""An environment and two agents that each sleep in one stage, which makes it a run's slowest.

Sleeping, unlike computing, takes the same time however busy the machine is.
"""

import time

from gymnasium.envs.classic_control import CartPoleEnv

from rollcast.agents.ppo import PPO


def delayed(owner, method, seconds):
    """Make an object's method sleep before each call, and return the object."""
    original = getattr(owner, method)

    def sleep_first(*arguments):
        time.sleep(seconds)
        return original(*arguments)

    setattr(owner, method, sleep_first)
    return owner


def make_slow_env():
    return delayed(CartPoleEnv(), "step", 0.015)


class SlowInference(PPO):
    def policy(self, backend, weights):
        return delayed(super().policy(backend, weights), "act", 0.015)


class SlowLearning(PPO):
    def learner(self, rank):
        return delayed(super().learner(rank), "update", 0.25)
