"""Deep Q-networks (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from collections.abc import Sequence

import numpy as np

from rollcast.accel.backend import Backend
from rollcast.agents.descent import Descent, pulled, shared_start
from rollcast.agents.distributions import masked
from rollcast.agents.interface import Learner, Named, Policy, Rank
from rollcast.agents.off_policy import ReplayLearner
from rollcast.agents.q_learning import EpsilonGreedy, QAgent, QConfig, action_values, d_outputs
from rollcast.agents.replay import Batch
from rollcast.agents.rollout import Rollout
from rollcast.proto.codec import prefixed
from rollcast.runtime.config import Fraction


class DQNConfig(QConfig):
    final_epsilon: Fraction = 0.05
    exploration_fraction: Fraction = 0.1
    """The part of the schedule over which epsilon falls from 1."""


def dqn_loss(
    values: np.ndarray, *, action: np.ndarray, target: np.ndarray, weight: np.ndarray, delta: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the Huber loss, its gradient for the [N, actions] `values`, and the errors."""
    n, taken = len(action), (np.arange(len(action)), action)
    error = values[taken] - target
    slope = np.minimum(np.maximum(error, -delta), delta)
    d_values = np.zeros_like(values)
    d_values[taken] = weight * slope / n
    return float(weight @ (slope * (error - slope / 2))) / n, d_values, error


class DQN(QAgent[DQNConfig]):
    Config = DQNConfig

    def policy(self, backend: Backend, weights: Named) -> Policy:
        return EpsilonGreedy(self, backend, weights)

    def learner(self, rank: Rank) -> Learner:
        return _Annealing(self, rank)


class QLearner(ReplayLearner):
    agent: QAgent

    def __init__(self, agent: QAgent, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._parameters = shared_start(rank, agent.network)
        self._frozen = self._parameters.copy()
        self._online = rank.backend.model(agent.network, self._parameters)
        self._target = rank.backend.model(agent.network, self._frozen)
        self._descent = Descent(rank, agent.config, self._parameters)

    @property
    def updates(self) -> int:
        return self._descent.count

    def epsilon(self) -> float:
        """The least that any environment explores."""
        return float(self.warming_up)

    def targets(self, batch: Batch) -> np.ndarray:
        features = self.agent.features
        after, mask = features(batch.next_observation), features.mask(batch.next_observation)
        values = chooser = action_values(self._target.infer(after))
        if self.agent.config.double:
            chooser = action_values(self._online.infer(after))
        best = masked(chooser, mask).argmax(axis=1)
        return batch.reward + batch.discount * values[np.arange(len(best)), best]

    def learn(
        self, batch: Batch, weight: np.ndarray, lr: float, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        config, target = self.agent.config, self.targets(batch)
        outputs, tape = self._online.forward(self.agent.features(batch.observation))
        loss, d_values, error = dqn_loss(
            action_values(outputs),
            action=batch.action,
            target=target,
            weight=weight,
            delta=config.huber_delta,
        )
        self._descent.step(self._online.backward(tape, d_outputs(d_values, config.dueling))[0], lr)
        if self._descent.count % config.target_every == 0:
            self.rank.backend.blend(self._frozen, self._parameters, 1)
        return {"train/loss": loss}, error

    def weights(self) -> Named:
        self.rank.backend.pull(self._parameters)
        return {"parameters": self._parameters.copy(), "epsilon": np.array([self.epsilon()])}

    def state(self) -> Named:
        optimizer = prefixed("optimizer", self._descent.state)
        state = {"parameters": self._parameters, "target": self._frozen, **optimizer}
        return pulled(self.rank.backend, state)


class _Annealing(QLearner):
    def epsilon(self) -> float:
        config = self.agent.config
        fraction = config.exploration_fraction if config.schedule_steps else 0
        left = max(0.0, 1 - config.progress(self.steps) / fraction) if fraction else 0.0
        return max(super().epsilon(), config.final_epsilon + left * (1 - config.final_epsilon))

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        return super().update(rollouts, steps) | {"rollout/exploration_rate": self.epsilon()}
