"""Ape-X (Horgan et al., 2018): DQN with asynchronous actors, which compute initial priorities.

Each environment explores with its own epsilon.
"""

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from rollcast.accel.backend import Backend
from rollcast.agents.common.interface import Context, Learner, NamedArrays, Policy, Rank
from rollcast.agents.common.returns import n_step_returns
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.q_learning import EpsilonGreedy, QAgent, QConfig, QLearner
from rollcast.runtime.config import Fraction


class ApexConfig(QConfig):
    unroll: PositiveInt = 16
    double: bool = True
    dueling: bool = True
    n_step: PositiveInt = 3
    prioritized: bool = True
    epsilon: Fraction = 0.4
    epsilon_spread: NonNegativeFloat = 7.0
    """The first environment explores at `epsilon`, and the last at that to the power 1 + this."""
    max_lag: NonNegativeInt = 4

    @property
    def lag_bound(self) -> int:
        return self.max_lag


class Apex(QAgent[ApexConfig]):
    Config = ApexConfig

    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        return _Policy(self, backend, weights)

    def learner(self, rank: Rank) -> Learner:
        return QLearner(self, rank)


class _Policy(EpsilonGreedy):
    agent: Apex

    def epsilon(self, context: Context) -> np.ndarray:
        config = self.agent.config
        per_env = config.epsilon ** (1 + config.epsilon_spread * context.place)
        return np.maximum(per_env, super().epsilon(context))

    def review(self, rollout: Rollout) -> NamedArrays:
        """Record each step's n-step TD error under the actor's network, as its first priority."""
        config = self.agent.config
        truncated = rollout.truncated
        values = self.values(rollout.observations()).reshape(*rollout.age.shape, -1)
        next_value = values[1:].max(axis=2)
        if truncated.any():
            next_value[truncated] = self.values(rollout.final_observations(truncated)).max(axis=1)
        target = n_step_returns(
            reward=rollout.reward,
            next_value=next_value,
            terminated=rollout.terminated,
            truncated=truncated,
            gamma=config.gamma,
            n=config.n_step,
        )
        taken = np.take_along_axis(values[:-1], rollout.recorded["action"][..., None], axis=2)
        return {"error": taken[..., 0] - target}
