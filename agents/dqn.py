"""Deep Q-networks (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from collections.abc import Sequence

from rollcast.accel.backend import Backend
from rollcast.agents.common.interface import Learner, NamedArrays, Policy, Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.q_learning import EpsilonGreedy, QAgent, QConfig, QLearner
from rollcast.runtime.config import Fraction


class DQNConfig(QConfig):
    final_epsilon: Fraction = 0.05
    exploration_fraction: Fraction = 0.1
    """The part of the schedule over which epsilon falls from 1."""


class DQN(QAgent[DQNConfig]):
    Config = DQNConfig

    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        return EpsilonGreedy(self, backend, weights)

    def learner(self, rank: Rank) -> Learner:
        return _AnnealingLearner(self, rank)


class _AnnealingLearner(QLearner):
    """A Q-learner whose epsilon falls linearly from 1 to `final_epsilon`."""

    def epsilon(self) -> float:
        config = self.agent.config
        fraction = config.exploration_fraction if config.schedule_steps else 0
        remaining = max(0.0, 1 - config.progress(self.steps) / fraction) if fraction else 0.0
        return max(super().epsilon(), config.final_epsilon + remaining * (1 - config.final_epsilon))

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        return super().update(rollouts, steps) | {"rollout/exploration_rate": self.epsilon()}
