"""What PPO, A2C, IMPALA and REINFORCE share: a policy that samples from a distribution."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np
from gymnasium import Space
from pydantic import NonNegativeFloat

from rollcast.accel.backend import Backend
from rollcast.accel.network import Core, Head, Network
from rollcast.agents.common.interface import Context, Learner, NamedArrays, Policy, Rank
from rollcast.agents.common.neural import NeuralAgent, NeuralConfig
from rollcast.agents.fused.distributions import Distribution, distribution_for, masked
from rollcast.agents.fused.synced_optimizer import (
    SyncedOptimizer,
    pull_arrays,
    restore_arrays,
    synced_initial_parameters,
)
from rollcast.agents.learning.normalizers import ImageCenterer, Moments, Standardizer
from rollcast.proto.codec import prefixed
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves


class StochasticConfig(NeuralConfig):
    entropy_coef: NonNegativeFloat = 0.0
    normalize_observations: bool = False
    center_images: bool = False
    """Whether to subtract the mean image, so that a static background does not hide what moves."""


C = TypeVar("C", bound=StochasticConfig)


class StochasticAgent(NeuralAgent[C]):
    """An agent whose network's first head gives the parameters of an action distribution."""

    normalized_inputs: dict[str, int]
    """The index of each normalised input, by the name of its statistics in the weights."""

    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        space = description.action_space
        self.distribution: Distribution = distribution_for(space)(space)
        units = self.distribution.units
        constants = self.distribution.constants
        heads = self.action_head(units, 0.01, constants), *self.other_heads()
        encoders = list(self.features.encoders)
        self.normalized_inputs = {}
        if config.normalize_observations and self.features.vector_size:
            self.normalized_inputs["observation_moments"] = 0
        for index in self.features.byte_images if config.center_images else ():
            encoders[index] = replace(
                encoders[index], scale=encoders[index].scale * ImageCenterer.GAIN
            )
            self.normalized_inputs[f"image_moments.{index}"] = index
        self.network = Network(tuple(encoders), heads, self.core())
        self.acting_network = self.network.first_head()

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return distribution_for(action_space) is not None

    def other_heads(self) -> tuple[Head, ...]:
        return ()

    def core(self) -> Core | None:
        return None

    def normalizers(self, tables: NamedArrays) -> dict[int, ImageCenterer | Standardizer]:
        """Return the normaliser for each normalised input's index, given their statistics."""
        return {
            index: (ImageCenterer if self.network.encoders[index].convs else Standardizer)(
                tables[name]
            )
            for name, index in self.normalized_inputs.items()
        }

    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        return _Policy(self, backend, weights)


class _Policy(Policy):
    def __init__(self, agent: StochasticAgent, backend: Backend, weights: NamedArrays) -> None:
        self._features = agent.features
        self._distribution = agent.distribution
        self._core = agent.network.core
        self._model = backend.model(agent.acting_network, weights["parameters"].copy())
        self._normalizers = agent.normalizers(weights)

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        inputs = self._features(observation)
        recorded = {}
        for index, normalize in self._normalizers.items():
            inputs[index] = normalize(inputs[index])
        if self._core:
            zeros = np.zeros((len(context.age), self._core.state_size), np.float32)
            state = context.memory.get("state", zeros)
            recorded["state"] = state
            params, context.memory["state"] = self._model.infer([*inputs, state, context.age == 0])
        else:
            (params,) = self._model.infer(inputs)
        params = masked(params, self._features.mask(observation))
        sample = self._distribution.sample(params, context.rng)
        recorded["params"] = params
        recorded["sample"] = sample
        return (self._distribution.to_action(sample),), recorded


class StochasticLearner(Learner):
    """A base class that holds the model, its optimiser and the observations' statistics."""

    def __init__(self, agent: StochasticAgent, rank: Rank) -> None:
        self.agent = agent
        self.rank = rank
        self.parameters = synced_initial_parameters(rank, agent.network)
        self.model = rank.backend.model(agent.network, self.parameters)
        self.optimizer = SyncedOptimizer(rank, agent.config, self.parameters)
        self._moments = {
            name: Moments(math.prod(agent.network.encoders[index].shape))
            for name, index in agent.normalized_inputs.items()
        }
        self._tables = {name: moments.table for name, moments in self._moments.items()}

    def learning_rate(self, steps: int) -> float:
        config = self.agent.config
        return config.scheduled(config.lr, config.lr_schedule, steps)

    def inputs(self, observation: Leaves) -> list[np.ndarray]:
        """Return the network's inputs, normalised by the current statistics."""
        inputs = self.agent.features(observation)
        for index, normalize in self.agent.normalizers(self._tables).items():
            inputs[index] = normalize(inputs[index])
        return inputs

    def update_normalizers(self, observation: Leaves, shape: tuple[int, ...], groups: int) -> None:
        """Add a round's observations, time first, to the statistics. `shape` is (T, B)."""
        inputs = self.agent.features(observation) if self._moments else []
        for name, index in self.agent.normalized_inputs.items():
            samples = inputs[index][: shape[0] * shape[1]].reshape(*shape, -1)
            if inputs[index].ndim > 2:  # successive images are much alike, and large
                samples = samples[:1]
            self._moments[name].merge(samples, groups, self.rank.collective)

    def common_metrics(self, steps: int, samples: int) -> dict[str, float]:
        metrics = {
            "train/learning_rate": self.learning_rate(steps),
            "train/n_updates": self.optimizer.count,
            "train/samples": samples,
        }
        if self.agent.distribution.constants:
            log_std = self.parameters[self.agent.network.span("head.0.constants")]
            self.rank.backend.pull(log_std)
            metrics["train/std"] = float(np.exp(log_std).mean())
        return metrics

    def weights(self) -> NamedArrays:
        acting = {"parameters": self.parameters[: self.agent.acting_network.size], **self._tables}
        return {
            name: array.copy() for name, array in pull_arrays(self.rank.backend, acting).items()
        }

    def state(self) -> NamedArrays:
        optimizer = prefixed("optimizer", self.optimizer.state)
        state = {"parameters": self.parameters, **optimizer, **self._tables}
        return pull_arrays(self.rank.backend, state)

    def restore(self, state: NamedArrays, steps: int) -> None:
        restore_arrays(self.rank.backend, self.state(), state)
