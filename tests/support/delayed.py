"""A task whose best values are known, and which only a right update solves."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from rollouts import alone, collect

from rollcast.accel.devices import load_backend
from rollcast.agents.training.trained import call_on_leaves, trained_networks, trained_policy_module
from rollcast.envserver.recipe import Recipe

GAMMA = 0.7
BEST_VALUES = [GAMMA * 2, 2]
STATES = (np.eye(2, dtype=np.float32)[:, None],)
ENVS = 16


class Delayed(gym.Env):
    """In the first state, "left" pays 0.5 and ends, and "right" leads on. There, "left" pays 2.

    An episode ends where it began, so bootstrapping past a termination gives wrong values.
    """

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, continuous):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return STATES[0][0, 0], {}

    def step(self, action):
        is_right = bool(np.ravel(action)[0] > 0)
        if self.state == 0 and is_right:
            self.state = 1
            return STATES[0][1, 0], 0.0, False, False, {}
        reward = 0.5 if self.state == 0 else 2.0 * (not is_right)
        return STATES[0][0, 0], reward, True, False, {}


def delayed(continuous):
    return Recipe(f"{__file__}:Delayed", {"continuous": continuous})


def train(agent, recipe, rounds, seed=0):
    learner = agent.learner(alone(ENVS, seed))
    unroll = agent.config.unroll
    for number in range(rounds):
        policy = agent.policy(load_backend(), learner.weights())
        rollouts = collect(recipe, ENVS, unroll, policy=policy, seed=number * ENVS, rng=number)
        learner.update(rollouts, number * ENVS * unroll)
    return learner


def greedy_values(agent, learner):
    """Return the value of the greedy action in each state."""
    state = learner.state()
    nets = trained_networks(agent, state)
    module = trained_policy_module(agent, nets, state)
    return call_on_leaves(module, nets, agent.values, STATES, None).reshape(2, -1).max(axis=1)
