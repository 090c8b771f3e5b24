"""Agents that sample from a distribution: their network's first head, and how actors run it."""

from typing import TypeVar

import numpy as np
from gymnasium import Space
from pydantic import NonNegativeFloat

from rollcast.accel.backend import Backend
from rollcast.accel.network import Core, Head, Network
from rollcast.agents.descent import Descent, shared_start
from rollcast.agents.distributions import Distribution, distribution_for, masked
from rollcast.agents.interface import Context, Learner, Named, Policy, Rank
from rollcast.agents.neural import NeuralAgent, NeuralConfig
from rollcast.agents.normalizers import Moments, Standardizer
from rollcast.proto.codec import prefixed
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves


class StochasticConfig(NeuralConfig):
    entropy_coef: NonNegativeFloat = 0.0
    normalize_observations: bool = False


C = TypeVar("C", bound=StochasticConfig)


class StochasticAgent(NeuralAgent[C]):
    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        space = description.action_space
        self.distribution: Distribution = distribution_for(space)(space)
        units, constants = self.distribution.units, self.distribution.constants
        heads = self.head(units, 0.01, self.small_tower, constants), *self.other_heads()
        self.network = Network(self.features.encoders, heads, self.core())
        self.acting_network = self.network.first_head()

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return distribution_for(action_space) is not None

    def other_heads(self) -> tuple[Head, ...]:
        return ()

    def core(self) -> Core | None:
        return None

    def policy(self, backend: Backend, weights: Named) -> Policy:
        return _Policy(self, backend, weights)


class _Policy(Policy):
    def __init__(self, agent: StochasticAgent, backend: Backend, weights: Named) -> None:
        self._features, self._distribution = agent.features, agent.distribution
        self._core = agent.network.core
        self._model = backend.model(agent.acting_network, weights["parameters"].copy())
        moments = weights.get("observation_moments")
        self._standardize = None if moments is None else Standardizer(moments)

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, Named]:
        inputs, recorded = self._features(observation), {}
        if self._standardize:
            inputs[0] = self._standardize(inputs[0])
        if self._core:
            blank = np.zeros((len(context.age), self._core.state_size), np.float32)
            state = recorded["state"] = context.memory.get("state", blank)
            params, context.memory["state"] = self._model.infer([*inputs, state, context.age == 0])
        else:
            (params,) = self._model.infer(inputs)
        params = recorded["params"] = masked(params, self._features.mask(observation))
        sample = recorded["sample"] = self._distribution.sample(params, context.rng)
        return (self._distribution.to_action(sample),), recorded


class StochasticLearner(Learner):
    def __init__(self, agent: StochasticAgent, rank: Rank) -> None:
        self.agent, self.rank = agent, rank
        self.parameters = shared_start(rank, agent.network)
        self.model = rank.backend.model(agent.network, self.parameters)
        self.descent = Descent(rank, agent.config, self.parameters)
        size = agent.features.vector_size
        self._moments = Moments(size) if agent.config.normalize_observations and size else None

    def learning_rate(self, steps: int) -> float:
        config = self.agent.config
        return config.scheduled(config.lr, config.lr_schedule, steps)

    def inputs(self, observation: Leaves) -> list[np.ndarray]:
        inputs = self.agent.features(observation)
        if self._moments:
            inputs[0] = Standardizer(self._moments.table)(inputs[0])
        return inputs

    def follow(self, observation: Leaves, shape: tuple[int, ...], groups: int) -> None:
        """Add a round of `shape` (T, B) to the normaliser, given its observations, time first."""
        if self._moments:
            vector = self.agent.features(observation)[0][: shape[0] * shape[1]]
            self._moments.merge(vector.reshape(*shape, -1), groups, self.rank.collective)

    def common_metrics(self, steps: int, samples: int) -> dict[str, float]:
        metrics = {
            "train/learning_rate": self.learning_rate(steps),
            "train/n_updates": self.descent.count,
            "train/samples": samples,
        }
        if self.agent.distribution.constants:
            log_std = self.parameters[self.agent.network.span("head.0.constants")]
            metrics["train/std"] = float(np.exp(log_std).mean())
        return metrics

    def weights(self) -> Named:
        weights = {"parameters": self.parameters[: self.agent.acting_network.size].copy()}
        if self._moments:
            weights["observation_moments"] = self._moments.table.copy()
        return weights

    def state(self) -> Named:
        state = {"parameters": self.parameters, **prefixed("optimizer", self.descent.state)}
        if self._moments:
            state["observation_moments"] = self._moments.table
        return state
