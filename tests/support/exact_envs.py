"""Environments for tests of exact recovery."""

import itertools
import os
import random
import signal

import gymnasium as gym
import numpy as np

FAULTS = []
"""In process: the counts of all steps so far at which to raise."""
TAKEN = [0]


class Wander(gym.Env):
    """A noisy walk of up to `length` steps, whose every observation depends on all before it."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, length=23, continuous=False, noise="own", fails_at=None, fault="raise"):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)
        self.length = length
        self.noise = noise
        self.fails_at = fails_at
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self._draw() + (options or {}).get("start", 0)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        TAKEN[0] += 1
        if TAKEN[0] in FAULTS:
            raise RuntimeError("a passing fault")
        if self.age == self.fails_at and self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.age == self.fails_at and self._draw() < 0.3:
            raise RuntimeError("a fault that comes again")
        self.place += 0.2 * float(np.sum(action)) - 0.2 * self._draw()
        self.age += 1
        ends = abs(self.place) > 2, self.age == self.length
        return self._observe(), -abs(self.place), *ends, {}

    def _observe(self):
        return np.array([self.place, self.age / self.length], np.float32)

    def _draw(self):
        if self.noise == "global":
            return (np.random.random() + random.random()) / 2
        return os.urandom(1)[0] / 256 if self.noise == "unseeded" else self.np_random.random()


class Saving(Wander):
    def save_state(self):
        return np.array([self.place, self.age]).tobytes()

    def load_state(self, state):
        self.place, age = np.frombuffer(state).tolist()
        self.age = int(age)


class Forgetful(Saving):
    """Its `load_state` loses the place."""

    def load_state(self, state):
        self.age = int(np.frombuffer(state)[1])


class Tiring(Wander):
    """Counts its episodes, which changes nothing that can be seen until the thousandth."""

    episodes = 0

    def reset(self, **keywords):
        self.episodes += 1
        return super().reset(**keywords)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - (self.episodes > 1000), *rest


class TiringUnsaved(Tiring, Saving):
    """Its `save_state` leaves out the count."""


class Tallying(Wander):
    """Carries something across episodes, in a container or an iterator."""

    def __init__(self, kind):
        super().__init__()
        kinds = {"list": [0] * 100, "count": itertools.count()}
        self.tally = kinds[kind]

    def reset(self, **keywords):
        if isinstance(self.tally, list):
            self.tally[70] += 1
        else:
            next(self.tally)
        return super().reset(**keywords)


class SavingToFiles(Wander):
    """Has the methods' names, for a use of its own."""

    def save_state(self, path):
        raise NotImplementedError

    load_state = save_state


EPISODES = [0]


class Hiding(Wander):
    """Counts its episodes where no attribute shows it."""

    __slots__ = ("slot",)

    def __init__(self, place):
        import torch

        super().__init__()
        self.slot = 0
        self.tensor = torch.zeros(())
        self.hides_in = place

    def reset(self, **keywords):
        if self.hides_in == "global":
            EPISODES[0] += 1
        else:
            setattr(self, self.hides_in, getattr(self, self.hides_in) + 1)
        return super().reset(**keywords)


class Jitter(gym.ObservationWrapper):
    """Has a generator of its own."""

    def __init__(self, env, seed):
        super().__init__(env)
        self.rng = np.random.default_rng(seed)

    def observation(self, observation):
        return observation + np.float32(self.rng.normal())
