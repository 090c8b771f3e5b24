"""A policy that runs the agent's own `act`, for networks that the kernels cannot run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollcast.accel.backend import Backend
from rollcast.accel.pytorch.device import TorchDevice, use_threads
from rollcast.agents.acting import exploration
from rollcast.agents.acting.samplers import sampler_for
from rollcast.agents.autograd.loaded import PolicyModule, next_state, state_size
from rollcast.agents.autograd.networks import build_networks
from rollcast.agents.common.batch import check_shape
from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.common.rollout import Rollout
from rollcast.proto.spaces import Leaves

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent


@dataclass
class SharedModule:
    """One module for every version of the weights, since building it may take long."""

    device: TorchDevice
    module: PolicyModule
    weights: NamedArrays | None = None
    """The version that is in the module now."""


class _TorchPolicy(Policy):
    def __init__(self, agent: NeuralAgent, backend: Backend, weights: NamedArrays) -> None:
        self._agent: Any = agent
        self._weights = weights
        self._to_action = sampler_for(agent.description.action_space).to_action
        if backend not in agent._acting_modules:
            device = backend.torch_device()
            module = PolicyModule(agent, build_networks(agent, device), device)
            agent._acting_modules[backend] = SharedModule(device, module)
        self._shared: SharedModule = agent._acting_modules[backend]
        self._device = self._shared.device
        with self._module(None):  # so that weights that do not fit are refused now
            pass

    @contextmanager
    def _module(self, rng: np.random.Generator | None) -> Iterator[PolicyModule]:
        shared = self._shared
        use_threads(1)
        with shared.device.seeded(int(rng.integers(2**63)) if rng else 0), torch.no_grad():
            if shared.weights is not self._weights:
                shared.weights = None
                shared.module.load(self._weights, shared.device)
                shared.weights = self._weights
            yield shared.module

    def _upload(self, observation: Leaves) -> list[Tensor]:
        return [self._device.upload(leaf) for leaf in observation]


class TorchStochasticPolicy(_TorchPolicy):
    """Samples from the agent's distribution, and records the log-probability."""

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        device = self._device
        recorded = {}
        memory = []
        if size := state_size(self._agent):
            zeros = np.zeros((len(context.age), size), np.float32)
            recorded["state"] = context.memory.get("state", zeros)
            memory = [device.upload(recorded["state"]), device.upload(context.age == 0)]
        with self._module(context.rng) as module:
            observed = module.observe(self._upload(observation), *memory)
            distribution = self._agent.act(module.nets, observed)
            sample = distribution.sample() if context.rng else distribution.mode
            log_prob = distribution.log_prob(sample)
            check_shape(self._agent, "policy's log_prob", log_prob, context.age.shape)
            recorded["sample"] = device.download(sample)
            recorded["log_prob"] = device.download(log_prob)
            if (state := next_state(observed)) is not None:
                context.memory["state"] = device.download(state)
        return self._to_action(recorded["sample"]), recorded


class TorchReplayPolicy(_TorchPolicy):
    """Explores around the agent's action."""

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        agent = self._agent
        space = agent.description.action_space
        with self._module(context.rng) as module:
            chosen = agent.act(module.nets, module.observe(self._upload(observation)))
            if not isinstance(chosen, Tensor):
                chosen = chosen.sample() if context.rng else chosen.mode
        if isinstance(space, spaces.Discrete):
            check_shape(agent, "act", chosen, context.age.shape)
            best = self._device.download(chosen.long())
            action = exploration.epsilon_greedy(agent, self._weights, best, observation, context)
            return self._to_action(action), {"action": action}
        check_shape(agent, "act", chosen, (len(context.age), space.low.size))
        action = exploration.with_noise(
            agent, self._weights, self._device.download(chosen), context
        )
        return (exploration.scale_to_bounds(space, action),), {"action": action}

    def review(self, rollout: Rollout) -> NamedArrays:
        return exploration.first_priorities(self._agent, self._weights, self._values, rollout)

    def _values(self, observation: Leaves) -> np.ndarray:
        with self._module(None) as module:
            values = self._agent.values(module.nets, module.observe(self._upload(observation)))
            return self._device.download(values)
