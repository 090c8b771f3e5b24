"""What DQN and Ape-X share: the Q-network, the epsilon-greedy policy and the learner."""

from typing import TypeVar

import numpy as np
from gymnasium import Space, spaces
from pydantic import PositiveFloat, PositiveInt

from rollcast.accel.backend import Arrays, Backend
from rollcast.accel.network import Network
from rollcast.agents.common.interface import Context, NamedArrays, Policy, Rank
from rollcast.agents.fused.distributions import Categorical, masked
from rollcast.agents.fused.synced_optimizer import (
    SyncedOptimizer,
    pull_arrays,
    synced_initial_parameters,
)
from rollcast.agents.learning.replay import Batch
from rollcast.agents.off_policy import OffPolicyAgent, OffPolicyConfig, ReplayLearner
from rollcast.proto.codec import prefixed
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves


class QConfig(OffPolicyConfig):
    lr: PositiveFloat = 1e-4
    minibatch: PositiveInt = 32
    updates_per_step: PositiveFloat = 0.25
    target_every: PositiveInt = 250
    """Updates between copies to the target network."""
    huber_delta: PositiveFloat = 1.0
    """The error beyond which the loss is linear."""
    double: bool = False
    dueling: bool = False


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


C = TypeVar("C", bound=QConfig)


class QAgent(OffPolicyAgent[C]):
    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self.choices = Categorical(description.action_space)
        value = (self.head(1, 0.1, self.default_hidden),) if config.dueling else ()
        heads = self.action_head(self.choices.units, 0.1), *value
        self.network = Network(self.features.encoders, heads)
        self.acting_network = self.network

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Discrete)


class EpsilonGreedy(Policy):
    def __init__(self, agent: QAgent, backend: Backend, weights: NamedArrays) -> None:
        self.agent = agent
        self.weights = weights
        self._model = backend.model(agent.network, weights["parameters"].copy())

    def epsilon(self, context: Context) -> np.ndarray:
        return self.weights["epsilon"]

    def values(self, observation: Leaves) -> np.ndarray:
        features = self.agent.features
        values = action_values(self._model.infer(features(observation)))
        return masked(values, features.mask(observation))

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        values = self.values(observation)
        action = values.argmax(axis=1)
        if rng := context.rng:
            random_scores = masked(rng.random(values.shape), self.agent.features.mask(observation))
            explore = rng.random(len(action)) < self.epsilon(context)
            action = np.where(explore, random_scores.argmax(axis=1), action)
        return (self.agent.choices.to_action(action),), {"action": action}


class QLearner(ReplayLearner):
    agent: QAgent

    def __init__(self, agent: QAgent, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._parameters = synced_initial_parameters(rank, agent.network)
        self._target_parameters = self._parameters.copy()
        self._online = rank.backend.model(agent.network, self._parameters)
        self._target = rank.backend.model(agent.network, self._target_parameters)
        self._optimizer = SyncedOptimizer(rank, agent.config, self._parameters)

    @property
    def updates(self) -> int:
        return self._optimizer.count

    def epsilon(self) -> float:
        """Return the lowest epsilon that any environment may use. It is 1 during the warm-up."""
        return float(self.warming_up)

    def targets(self, batch: Batch) -> np.ndarray:
        """Return the [N] TD targets, which never bootstrap from a forbidden action."""
        features = self.agent.features
        next_inputs = features(batch.next_observation)
        mask = features.mask(batch.next_observation)
        values = action_values(self._target.infer(next_inputs))
        selection_values = values
        if self.agent.config.double:
            selection_values = action_values(self._online.infer(next_inputs))
        best = masked(selection_values, mask).argmax(axis=1)
        return batch.reward + batch.discount * values[np.arange(len(best)), best]

    def learn(
        self, batch: Batch, weight: np.ndarray, lr: float, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        config = self.agent.config
        target = self.targets(batch)
        outputs, tape = self._online.forward(self.agent.features(batch.observation))
        loss, d_values, error = dqn_loss(
            action_values(outputs),
            action=batch.action,
            target=target,
            weight=weight,
            delta=config.huber_delta,
        )
        gradient, _ = self._online.backward(tape, action_values_backward(d_values, config.dueling))
        self._optimizer.step(gradient, lr)
        if self._optimizer.count % config.target_every == 0:
            self.rank.backend.soft_update(self._target_parameters, self._parameters, 1)
        return {"train/loss": loss}, error

    def weights(self) -> NamedArrays:
        self.rank.backend.pull(self._parameters)
        return {"parameters": self._parameters.copy(), "epsilon": np.array([self.epsilon()])}

    def state(self) -> NamedArrays:
        optimizer = prefixed("optimizer", self._optimizer.state)
        state = {"parameters": self._parameters, "target": self._target_parameters, **optimizer}
        return pull_arrays(self.rank.backend, state)
