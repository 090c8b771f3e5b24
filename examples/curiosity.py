"""PPO with a random network distillation bonus (Burda et al., 2019), in a maze with one reward.

rollcast train agent=examples/curiosity.py:Curious environment.id=examples/curiosity.py:Maze \
    training.steps=80000

With `agent=ppo` in its place, the exit is never found.
"""

import gymnasium as gym
from torch import nn

from rollcast.agents import PPO

ROWS = [
    "S........",
    "########.",
    ".........",
    ".########",
    ".........",
    "########.",
    "E........",
]
MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]


class Maze(gym.Env):
    """A maze that pays 10 at the exit, 38 steps from the start. An episode lasts at most 55."""

    observation_space = gym.spaces.Discrete(len(ROWS) * len(ROWS[0]))
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = (0, 0)
        self.steps = 0
        return 0, {}

    def step(self, action):
        row = self.place[0] + MOVES[action][0]
        column = self.place[1] + MOVES[action][1]
        if 0 <= row < len(ROWS) and 0 <= column < len(ROWS[0]) and ROWS[row][column] != "#":
            self.place = (row, column)
        self.steps += 1
        row, column = self.place
        is_out = ROWS[row][column] == "E"
        return row * len(ROWS[0]) + column, 10.0 * is_out, is_out, self.steps == 55, {}


class Curious(PPO):
    """PPO with a bonus for novel observations, on which it cannot predict a random network."""

    class Config(PPO.Config):
        bonus: float = 0.1
        gamma: float = 0.95
        entropy_coef: float = 0.01
        lr: float = 1e-3
        epochs: int = 4

    def networks(self):
        inputs = gym.spaces.flatdim(self.description.observation_space)
        target = nn.Linear(inputs, 32).requires_grad_(False)
        nn.init.normal_(target.weight)
        predictor = nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 32))
        return super().networks() | {"random": target, "predictor": predictor}

    def novelty(self, nets, observation):
        x = observation.flatten(1)
        return (nets["predictor"](x) - nets["random"](x)).square().mean(1)

    def rewards(self, nets, batch):
        novelty = self.novelty(nets, batch.next_observation)
        return batch.reward + self.config.bonus * novelty / self.mean_over_ranks(novelty.mean())

    def predictor_loss(self, nets, batch):
        """Train `predictor`. A loss named after a network has an optimiser of its own."""
        return self.novelty(nets, batch.next_observation).mean()
