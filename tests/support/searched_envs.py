"""Small environments whose best lines are known, for tree search."""

import pickle
import random
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.envserver.models.model import Outcome

HERE = Path(__file__).resolve()
Nim = runpy.run_path(str(HERE.parents[2] / "examples/nim.py"))["Nim"]
LINE = 3, 2, 1


class Lock(gym.Env):
    """The line pays -1 at first and 5 at last. Other actions end it, and at first they pay 1."""

    observation_space = spaces.Discrete(len(LINE) + 1)
    action_space = spaces.Discrete(4, start=1)

    def __init__(self, scale=1):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.depth = 0
        return 0, {"action_mask": np.int8([1, 1, 1, 0])}

    def step(self, action):
        assert action != 4, "the mask forbids it"
        is_right = action == LINE[self.depth]
        self.depth += 1
        reward = (-1, 0, 5)[self.depth - 1] if is_right else self.depth == 1
        is_over = not is_right or self.depth == len(LINE)
        info = {"action_mask": np.int8([1, 1, 1, 0])}
        return self.depth, self.scale * reward, is_over, False, info


class SavedLock(Lock):
    def save_state(self):
        return bytes([self.depth])

    def load_state(self, state):
        (self.depth,) = state


class BadlySavedLock(SavedLock):
    def load_state(self, state):
        self.depth = min(self.depth, len(LINE) - 1)

    def step(self, action):
        self.steps = getattr(self, "steps", 0) + 1
        observation, _, *rest = super().step(action)
        return observation, self.steps, *rest


class Tasks(SavedLock):
    """The task is the only action that pays."""

    def reset(self, *, seed=None, options=None):
        self.task = (options or {}).get("task", 1)
        return super().reset(seed=seed)

    def step(self, action):
        return 0, float(action == self.task), True, False, {"action_mask": np.int8([1, 1, 1, 0])}

    def save_state(self):
        return bytes([self.task])

    def load_state(self, state):
        (self.task,) = state


class UnsavedTasks(Tasks):
    save_state = None


class Coin(gym.Env):
    """A right guess of the next toss pays 1 and a wrong one -1. Not to guess pays 0.5."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)

    def __init__(self, source="own"):
        self.source = source

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tosses = 0
        self.python = random.Random(int(self.np_random.integers(2**31)))
        return 0, {}

    def step(self, action):
        import torch

        draw = {
            "own": self.np_random.random,
            "python": self.python.random,
            "global python": random.random,
            "global numpy": np.random.random,
            "torch": lambda: torch.rand(1).item(),
        }[self.source]
        toss = int(draw() < 0.5)
        self.tosses += 1
        reward = 0.5 if action == 2 else 1 - 2 * (action != toss)
        return self.tosses, reward, self.tosses == 2, False, {}


class SavedCoin(Coin):
    """Its state holds the tosses to come, and loading it makes new generators."""

    def save_state(self):
        return pickle.dumps((self.tosses, self.np_random, self.python))

    def load_state(self, state):
        self.tosses, self.np_random, self.python = pickle.loads(state)


class _CoinModel:
    def states(self, observation):
        return observation

    def step(self, states, actions, rng):
        toss = rng.integers(2, size=len(states))
        reward = np.where(actions == 2, 0.5, 1 - 2 * (actions != toss))
        return Outcome(states + 1, states + 1, reward, states == 1, 1 + toss)


class ModelledCoin(Coin):
    def __init__(self, source="own"):
        super().__init__(source)
        self.search_model = _CoinModel()


class KindCoin(ModelledCoin):
    """Its rules are no longer its parent's model's."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 1 if action == 0 else reward - 1, *rest


class Card(Coin):
    """The coin has been tossed already, and lies face down."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.face = int(self.np_random.integers(2))
        return 0, {}

    def step(self, action):
        return 0, float(action == self.face), True, False, {}


class LateCard(Coin):
    """The coin is tossed face down on step `tossed`, and a guess of it pays on step 20."""

    observation_space = spaces.Discrete(21)

    def __init__(self, tossed=1):
        self.tossed = tossed

    def step(self, action):
        self.tosses += 1
        if self.tosses == self.tossed:
            self.face = int(self.np_random.integers(2))
        is_over = self.tosses == 20
        return self.tosses, float(is_over and action % 2 == self.face), is_over, False, {}


class Market(gym.Env):
    """Its prices are all drawn at the reset, and no two episodes look alike."""

    observation_space = spaces.Box(-9, 9, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = self.np_random.normal(size=(3, 1)).astype(np.float32).tolist()
        return self.prices.pop(), {}

    def step(self, action):
        price = self.prices.pop()
        return price, action * price[0], not self.prices, False, {}


class Toll(Coin):
    """Action 0 costs 1.2, and the others 1 or 2 by chance. Python hashes -1 and -2 alike."""

    def step(self, action):
        return 0, -1.0 - self.np_random.integers(2) if action else -1.2, True, False, {}


class _ForgetfulModel(_CoinModel):
    def step(self, states, actions, rng):
        return super().step(states, actions, rng)._replace(chance=0)


class ForgetfulCoin(Coin):
    search_model = _ForgetfulModel()


class ShortNim(Nim):
    """The first player wins by taking 2, and then always leaving a multiple of 4."""

    def reset(self, seed=None, options=None):
        super().reset(seed, options)
        self.sticks = 6


class SavedNim(ShortNim):
    _SAVED = "sticks", "agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations"

    def save_state(self):
        return pickle.dumps({name: getattr(self, name) for name in self._SAVED})

    def load_state(self, state):
        self.reset()
        vars(self).update(pickle.loads(state))


class BlindNim(Nim):
    """A player does not see how many sticks the other took."""

    def observe(self, agent):
        return super().observe(agent) | {"sticks": 0}


class SharedNim(ShortNim):
    def _accumulate_rewards(self):
        self.rewards = {player: abs(reward) for player, reward in self.rewards.items()}
        super()._accumulate_rewards()


def perfect(observation):
    return max(observation["sticks"] % 4, 1) - 1


def greedy(observation):
    return 3


class Counting:
    """Plays perfectly, and fails if one instance is given a second game."""

    def __init__(self):
        self.sticks = 16

    def act(self, observation, action_mask):
        assert observation["sticks"] < self.sticks
        assert (action_mask == observation["action_mask"]).all()
        self.sticks = observation["sticks"]
        return perfect(observation)
