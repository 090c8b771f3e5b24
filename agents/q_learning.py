"""What DQN and Ape-X share: a network of action values, how it acts, and how it learns."""

from typing import TypeVar

import numpy as np
from gymnasium import Space, spaces
from pydantic import PositiveFloat, PositiveInt

from rollcast.accel.backend import Arrays, Backend
from rollcast.accel.network import Network
from rollcast.agents.distributions import Categorical, masked
from rollcast.agents.interface import Context, NamedArrays, Policy, Rank
from rollcast.agents.off_policy import OffPolicyAgent, OffPolicyConfig, ReplayLearner
from rollcast.agents.replay import Batch
from rollcast.agents.synced_optimizer import SyncedOptimizer, pulled, shared_start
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
    """A dueling network (Wang et al., 2016) gives advantages, and then the state's value."""
    if len(outputs) == 1:
        return outputs[0]
    advantage, value = outputs
    return value + advantage - advantage.mean(axis=1, keepdims=True)


def d_outputs(d_values: np.ndarray, dueling: bool) -> Arrays:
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
    slope = np.minimum(np.maximum(error, -delta), delta)
    d_values = np.zeros_like(values)
    d_values[taken] = weight * slope / n
    return float(weight @ (slope * (error - slope / 2))) / n, d_values, error


C = TypeVar("C", bound=QConfig)


class QAgent(OffPolicyAgent[C]):
    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self.choices = Categorical(description.action_space)
        value = (self.head(1, 0.1, self.small_tower),) if config.dueling else ()
        heads = self.action_head(self.choices.units, 0.1), *value
        self.network = self.acting_network = Network(self.features.encoders, heads)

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
            anything = masked(rng.random(values.shape), self.agent.features.mask(observation))
            explore = rng.random(len(action)) < self.epsilon(context)
            action = np.where(explore, anything.argmax(axis=1), action)
        return (self.agent.choices.to_action(action),), {"action": action}


class QLearner(ReplayLearner):
    agent: QAgent

    def __init__(self, agent: QAgent, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._parameters = shared_start(rank, agent.network)
        self._frozen = self._parameters.copy()
        self._online = rank.backend.model(agent.network, self._parameters)
        self._target = rank.backend.model(agent.network, self._frozen)
        self._descent = SyncedOptimizer(rank, agent.config, self._parameters)

    @property
    def updates(self) -> int:
        return self._descent.count

    def epsilon(self) -> float:
        """The least that any environment explores."""
        return float(self.warming_up)

    def targets(self, batch: Batch) -> np.ndarray:
        features = self.agent.features
        after = features(batch.next_observation)
        mask = features.mask(batch.next_observation)
        values = chooser = action_values(self._target.infer(after))
        if self.agent.config.double:
            chooser = action_values(self._online.infer(after))
        best = masked(chooser, mask).argmax(axis=1)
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
        self._descent.step(self._online.backward(tape, d_outputs(d_values, config.dueling))[0], lr)
        if self._descent.count % config.target_every == 0:
            self.rank.backend.blend(self._frozen, self._parameters, 1)
        return {"train/loss": loss}, error

    def weights(self) -> NamedArrays:
        self.rank.backend.pull(self._parameters)
        return {"parameters": self._parameters.copy(), "epsilon": np.array([self.epsilon()])}

    def state(self) -> NamedArrays:
        optimizer = prefixed("optimizer", self._descent.state)
        state = {"parameters": self._parameters, "target": self._frozen, **optimizer}
        return pulled(self.rank.backend, state)
