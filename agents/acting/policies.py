"""The built-in agents' `act`, with the network on a backend's kernels and the rest in NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rollcast.accel.backend import Backend
from rollcast.accel.network import Network
from rollcast.agents.acting import dense, dense_kernels, exploration
from rollcast.agents.acting.dense import BuiltInPolicy
from rollcast.agents.acting.samplers import CategoricalSampler, sampler_for
from rollcast.agents.common.interface import Context, NamedArrays
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.fused.distributions import LOG_STD_RANGE
from rollcast.agents.networks.features import masked
from rollcast.proto.spaces import Leaves

if TYPE_CHECKING:
    from rollcast.agents.common.on_policy import OnPolicy


class StochasticPolicy(BuiltInPolicy):
    """Samples from the distribution that the policy head describes."""

    def __init__(
        self, agent: OnPolicy, network: Network, backend: Backend, weights: NamedArrays
    ) -> None:
        super().__init__(agent, network, backend, weights)
        self._features = agent.features
        self._sampler = sampler_for(agent.description.action_space)
        self._core = network.core

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        inputs = self._inputs(observation)
        recorded = {}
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
        return self._sampler.to_action(sample), recorded

    def _draw_noise(
        self, shape: dense.Shape, rng: np.random.Generator, context: Context
    ) -> tuple[int, np.ndarray]:
        if isinstance(self._sampler, CategoricalSampler):
            return dense_kernels.CATEGORICAL, rng.gumbel(size=shape)
        return dense_kernels.GAUSSIAN, rng.standard_normal(shape, np.float32)


class QPolicy(BuiltInPolicy):
    """Acts epsilon-greedily on Q-values."""

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        agent = self._agent
        best = self._values(observation).argmax(axis=1)
        action = exploration.epsilon_greedy(agent, self._weights, best, observation, context)
        choices = CategoricalSampler(agent.description.action_space)
        return choices.to_action(action), {"action": action}

    def review(self, rollout: Rollout) -> NamedArrays:
        return exploration.first_priorities(self._agent, self._weights, self._values, rollout)

    def _draw_noise(
        self, shape: dense.Shape, rng: np.random.Generator, context: Context
    ) -> tuple[int, np.ndarray]:
        epsilon = np.maximum(self._agent.epsilon_by_env(context.place), self._weights["epsilon"])
        return dense_kernels.EPSILON_GREEDY, dense.epsilon_greedy_noise(shape, rng, epsilon)

    def _values(self, observation: Leaves) -> np.ndarray:
        features = self._agent.features
        values, *dueling = self._model.infer(self._inputs(observation))
        if dueling:
            values = dueling[0] + values - values.mean(axis=1, keepdims=True)
        return masked(values, features.mask(observation))


class DeterministicPolicy(BuiltInPolicy):
    """Squashes the actor's outputs, as DDPG and TD3 do."""

    _kind = dense_kernels.DETERMINISTIC

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        agent = self._agent
        action = self._choose(self._model.infer(self._inputs(observation))[0], context.rng)
        action = exploration.with_noise(agent, self._weights, action, context)
        scaled = exploration.scale_to_bounds(agent.description.action_space, action)
        return (scaled,), {"action": action}

    def _choose(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return np.tanh(outputs)

    def _draw_noise(
        self, shape: dense.Shape, rng: np.random.Generator, context: Context
    ) -> tuple[int, np.ndarray]:
        warming_up = bool(self._weights["warming_up"][0])
        return dense.squashed_noise(shape, rng, self._agent.config, self._kind, warming_up)


class SquashedGaussianPolicy(DeterministicPolicy):
    """Samples from a Gaussian and then squashes, as SAC does."""

    _kind = dense_kernels.SQUASHED_GAUSSIAN

    def _choose(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        mean, log_std = np.split(outputs, 2, axis=1)
        if not rng:
            return np.tanh(mean)
        std = np.exp(log_std.clip(*LOG_STD_RANGE))
        return np.tanh(mean + std * rng.standard_normal(mean.shape, np.float32))
