"""The fused learner of DQN and Ape-X."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.agents.common.interface import NamedArrays, Rank
from rollcast.agents.fused.off_policy import FusedReplayLearner
from rollcast.agents.fused.synced_optimizer import (
    SyncedOptimizer,
    pull_arrays,
    runs_as_program,
    synced_initial_parameters,
)
from rollcast.agents.learning.replay import Transitions
from rollcast.agents.networks import architectures
from rollcast.agents.networks.features import masked
from rollcast.proto.codec import prefixed

if TYPE_CHECKING:
    from rollcast.agents.common.off_policy import OffPolicy


def action_values(outputs: Arrays) -> np.ndarray:
    """Return Q-values from a network's outputs.

    A dueling network (Wang et al., 2016) has two: the advantages, and then the state's value.
    """
    if len(outputs) == 1:
        return outputs[0]
    advantage, value = outputs
    return value + advantage - advantage.mean(axis=1, keepdims=True)


def action_values_backward(d_values: np.ndarray, dueling: bool) -> Arrays:
    """Turn the gradient for `action_values`' result into gradients for the network's outputs."""
    if not dueling:
        return [d_values]
    total = d_values.sum(axis=1, keepdims=True)
    return [d_values - total / d_values.shape[1], total]


def dqn_loss(
    values: np.ndarray, *, action: np.ndarray, target: np.ndarray, weight: np.ndarray, delta: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the Huber loss, its gradient for the [N, actions] `values`, and the errors."""
    n = len(action)
    taken = (np.arange(len(action)), action)
    error = values[taken] - target
    clipped_error = np.minimum(np.maximum(error, -delta), delta)
    d_values = np.zeros_like(values)
    d_values[taken] = weight * clipped_error / n
    return float(weight @ (clipped_error * (error - clipped_error / 2))) / n, d_values, error


class QLearner(FusedReplayLearner):
    def __init__(self, agent: OffPolicy, rank: Rank) -> None:
        super().__init__(agent, rank)
        network = architectures.q_network(agent, agent.config.dueling)
        self._parameters = synced_initial_parameters(rank, network)
        self._target_parameters = self._parameters.copy()
        self._online = rank.backend.model(network, self._parameters)
        self._target = rank.backend.model(network, self._target_parameters)
        self._optimizer = SyncedOptimizer(rank, agent, self._parameters)
        if runs_as_program(rank.backend, network):
            from rollcast.agents.fused.programs.q_learning import QUpdate

            parts = network, self._optimizer, self._target_parameters
            self.use_program(lambda size: QUpdate(agent, rank, size, *parts))

    @property
    def updates(self) -> int:
        return self._optimizer.count

    def targets(self, batch: Transitions) -> np.ndarray:
        """Return the [N] TD targets, which never bootstrap from a forbidden action."""
        values = action_values(self._target.infer(batch.next_inputs))
        selection_values = values
        if self.agent.config.double:
            selection_values = action_values(self._online.infer(batch.next_inputs))
        best = masked(selection_values, batch.next_mask).argmax(axis=1)
        return batch.reward + batch.discount * values[np.arange(len(best)), best]

    def learn(
        self, batch: Transitions, weight: np.ndarray, steps: int, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        config = self.agent.config
        target = self.targets(batch)
        outputs, tape = self._online.forward(batch.inputs)
        loss, d_values, error = dqn_loss(
            action_values(outputs),
            action=batch.action,
            target=target,
            weight=weight,
            delta=config.huber_delta,
        )
        gradient, _ = self._online.backward(tape, action_values_backward(d_values, config.dueling))
        self._optimizer.step(gradient, config.scheduled("lr", steps))
        if self._optimizer.count % config.target_every == 0:
            self.rank.backend.soft_update(self._target_parameters, self._parameters, 1)
        return {"train/loss": loss}, error

    def weights(self) -> NamedArrays:
        self.rank.backend.pull(self._parameters)
        return {"parameters": self._parameters.copy()} | self.acting_state()

    def state(self) -> NamedArrays:
        optimizer = prefixed("optimizer", self._optimizer.state)
        state = {"parameters": self._parameters, "target": self._target_parameters, **optimizer}
        return pull_arrays(self.rank.backend, state) | self.statistics.state()
