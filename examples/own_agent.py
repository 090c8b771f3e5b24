"""An agent of your own, from outside the package: tabular Q-learning.

rollcast train agent=examples/own_agent.py:QTable environment.id=FrozenLake-v1 \
    environment.kwargs.is_slippery=false training.steps=20000
"""

import numpy as np
from gymnasium.spaces import Discrete

from rollcast.agents import Agent, AgentConfig, Learner, Policy


class QTableConfig(AgentConfig):
    lr: float = 0.5
    gamma: float = 0.9
    epsilon: float = 0.8


class QTable(Agent):
    """Tabular Q-learning. It makes the actors' policy and each rank's learner."""

    Config = QTableConfig

    @classmethod
    def handles(cls, action_space):
        return isinstance(action_space, Discrete)

    def policy(self, backend, weights):
        return TablePolicy(weights["table"], self.config.epsilon)

    def learner(self, rank):
        shape = self.description.observation_space.n, self.description.action_space.n
        return TableLearner(np.zeros(shape, np.float32), self.config, rank.collective)


class TablePolicy(Policy):
    """Acts epsilon-greedily."""

    def __init__(self, table, epsilon):
        self.table = table
        self.epsilon = epsilon

    def act(self, observation, context):
        state = observation[0][:, -1]  # the only leaf of the observation, and its latest frame
        action = self.table[state].argmax(axis=1)
        if context.rng:  # None in a deterministic test
            random_action = context.rng.integers(self.table.shape[1], size=len(action))
            action = np.where(context.rng.random(len(action)) < self.epsilon, random_action, action)
        return (action,), {"action": action}


class TableLearner(Learner):
    def __init__(self, table, config, collective):
        self.table = table
        self.config = config
        self.collective = collective

    def update(self, rollouts, steps):
        for rollout in rollouts:
            states = rollout.observations()[0][:, -1].reshape(rollout.age.shape)
            next_states = states[1:].copy()
            next_states[rollout.ended] = rollout.final_observations(rollout.ended)[0][:, -1]
            bootstrap = (
                self.config.gamma * ~rollout.terminated * self.table[next_states].max(axis=2)
            )
            taken = states[:-1], rollout.recorded["action"]
            self.table[taken] += self.config.lr * (rollout.reward + bootstrap - self.table[taken])
        self.collective.average(self.table.ravel())  # in place, across the ranks
        return {"train/largest_value": self.table.max()}

    def weights(self):
        return {"table": self.table.copy()}

    def state(self):
        return {"parameters": self.table.ravel()}

    def unfinished(self):
        return {}  # it keeps nothing else between rounds, so a resume is exact
