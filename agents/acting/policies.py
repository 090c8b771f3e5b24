"""The built-in agents' `act`, with the network on a backend's kernels and the rest in NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rollcast.accel.backend import Backend
from rollcast.accel.network import Network
from rollcast.agents.acting import exploration
from rollcast.agents.acting.samplers import CategoricalSampler, sampler_for
from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.learning.normalizers import normalizers_for
from rollcast.agents.networks.features import masked
from rollcast.proto.spaces import Leaves

if TYPE_CHECKING:
    from rollcast.agents.common.off_policy import OffPolicy
    from rollcast.agents.common.on_policy import OnPolicy

_LOG_STD_RANGE = -20.0, 2.0


class StochasticPolicy(Policy):
    """Samples from the distribution that the policy head describes."""

    def __init__(
        self, agent: OnPolicy, network: Network, backend: Backend, weights: NamedArrays
    ) -> None:
        self._features = agent.features
        self._sampler = sampler_for(agent.description.action_space)
        self._core = network.core
        self._model = backend.model(network, weights["parameters"].copy())
        self._normalizers = normalizers_for(agent.features, weights)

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
        sample = self._sampler.sample(params, context.rng)
        recorded["params"] = params
        recorded["sample"] = sample
        return (self._sampler.to_action(sample),), recorded


class _ReplayPolicy(Policy):
    def __init__(
        self, agent: OffPolicy, network: Network, backend: Backend, weights: NamedArrays
    ) -> None:
        self._agent = agent
        self._weights = weights
        self._model = backend.model(network, weights["parameters"].copy())


class QPolicy(_ReplayPolicy):
    """Acts epsilon-greedily on Q-values."""

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        agent = self._agent
        best = self._values(observation).argmax(axis=1)
        action = exploration.epsilon_greedy(agent, self._weights, best, observation, context)
        choices = CategoricalSampler(agent.description.action_space)
        return (choices.to_action(action),), {"action": action}

    def review(self, rollout: Rollout) -> NamedArrays:
        return exploration.first_priorities(self._agent, self._values, rollout)

    def _values(self, observation: Leaves) -> np.ndarray:
        features = self._agent.features
        values, *dueling = self._model.infer(features(observation))
        if dueling:
            values = dueling[0] + values - values.mean(axis=1, keepdims=True)
        return masked(values, features.mask(observation))


class DeterministicPolicy(_ReplayPolicy):
    """Squashes the actor's outputs, as DDPG and TD3 do."""

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        agent = self._agent
        action = self._choose(self._model.infer(agent.features(observation))[0], context.rng)
        action = exploration.with_noise(agent, self._weights, action, context)
        scaled = exploration.scale_to_bounds(agent.description.action_space, action)
        return (scaled,), {"action": action}

    def _choose(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return np.tanh(outputs)


class SquashedGaussianPolicy(DeterministicPolicy):
    """Samples from a Gaussian and then squashes, as SAC does."""

    def _choose(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        mean, log_std = np.split(outputs, 2, axis=1)
        if not rng:
            return np.tanh(mean)
        std = np.exp(log_std.clip(*_LOG_STD_RANGE))
        return np.tanh(mean + std * rng.standard_normal(mean.shape, np.float32))
