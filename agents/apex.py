"""Ape-X (Horgan et al., 2018): DQN whose actors run free, explore apart and set priorities."""

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from rollcast.accel.backend import Backend
from rollcast.agents.interface import Context, Learner, NamedArrays, Policy, Rank
from rollcast.agents.q_learning import EpsilonGreedy, QAgent, QConfig, QLearner
from rollcast.agents.returns import n_step_returns
from rollcast.agents.rollout import Rollout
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
        ladder = config.epsilon ** (1 + config.epsilon_spread * context.place)
        return np.maximum(ladder, super().epsilon(context))

    def review(self, rollout: Rollout) -> NamedArrays:
        """Each step's n-step error by the actor's own network, to be its first priority."""
        config = self.agent.config
        cut = rollout.truncated
        values = self.values(rollout.observations()).reshape(*rollout.age.shape, -1)
        next_value = values[1:].max(axis=2)
        if cut.any():
            next_value[cut] = self.values(rollout.final_observations(cut)).max(axis=1)
        target = n_step_returns(
            reward=rollout.reward,
            next_value=next_value,
            terminated=rollout.terminated,
            truncated=cut,
            gamma=config.gamma,
            n=config.n_step,
        )
        taken = np.take_along_axis(values[:-1], rollout.recorded["action"][..., None], axis=2)
        return {"error": taken[..., 0] - target}
