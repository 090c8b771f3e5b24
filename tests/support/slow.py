"""Environments and agents that each sleep in one stage, which makes it a run's slowest.

Sleeping, unlike computing, takes the same time however busy the machine is.
"""

import itertools
import time
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TransformReward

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


def make_env_that_hangs_and_fails():
    def fail_at_twelfth_step(action):
        if next(steps) == 12:
            time.sleep(0.05)
            raise TimeoutError("the simulator does not answer")
        return env.observation_space.low.clip(0), 1.0, False, False, {}

    env = CartPoleEnv()
    steps = itertools.count(1)
    env.step = fail_at_twelfth_step
    return env


def make_costly_env():
    return TransformReward(CartPoleEnv(), lambda _: -123_456_789)


class Gated(CartPoleEnv):
    """Its reset waits for as long as a file exists."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def reset(self, **arguments):
        while self.gate.exists():
            time.sleep(0.02)
        return super().reset(**arguments)


class SlowInference(PPO):
    def policy(self, backend, weights):
        return delayed(super().policy(backend, weights), "act", 0.015)


class SlowLearning(PPO):
    def learner(self, rank):
        return delayed(super().learner(rank), "update", 0.25)
