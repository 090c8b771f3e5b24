"""What DQN and Ape-X share: a network of action values, and how it acts."""

from typing import TypeVar

import numpy as np
from gymnasium import Space, spaces
from pydantic import PositiveFloat, PositiveInt

from rollcast.accel.backend import Arrays, Backend
from rollcast.accel.network import Network
from rollcast.agents.distributions import Categorical, masked
from rollcast.agents.interface import Context, Named, Policy
from rollcast.agents.off_policy import OffPolicyAgent, OffPolicyConfig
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
    def __init__(self, agent: QAgent, backend: Backend, weights: Named) -> None:
        self.agent, self.weights = agent, weights
        self._model = backend.model(agent.network, weights["parameters"].copy())

    def epsilon(self, context: Context) -> np.ndarray:
        return self.weights["epsilon"]

    def values(self, observation: Leaves) -> np.ndarray:
        features = self.agent.features
        values = action_values(self._model.infer(features(observation)))
        return masked(values, features.mask(observation))

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, Named]:
        values = self.values(observation)
        action = values.argmax(axis=1)
        if rng := context.rng:
            anything = masked(rng.random(values.shape), self.agent.features.mask(observation))
            explore = rng.random(len(action)) < self.epsilon(context)
            action = np.where(explore, anything.argmax(axis=1), action)
        return (self.agent.choices.to_action(action),), {"action": action}
