"""Gradient steps that all ranks take together."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from rollcast.accel.backend import Backend
from rollcast.accel.network import Network, initial_parameters
from rollcast.agents.common.interface import DivergedError, NamedArrays, Rank
from rollcast.runtime.seeding import stream

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent


def synced_initial_parameters(
    rank: Rank, *networks: Network, extra_parameters: int = 0
) -> np.ndarray:
    """Return one flat buffer for these networks and then `extra_parameters` zeros, from rank 0."""
    rng = stream(rank.seed, "weights")
    parts = [initial_parameters(network, rng) for network in networks]
    parameters = np.concatenate([*parts, np.zeros(extra_parameters, np.float32)])
    rank.collective.broadcast(parameters)  # another machine's LAPACK may round differently
    return parameters


def runs_as_program(backend: Backend, network: Network) -> bool:
    """Return whether this network's updates are those in `programs/`, and not NumPy's."""
    from rollcast.accel.cpu.backend import CpuBackend  # another device needs none of its kernels

    return isinstance(backend, CpuBackend) and network.is_plain


def pull_arrays(backend: Backend, arrays: NamedArrays) -> NamedArrays:
    """Update a learner's arrays from its device, and return them."""
    backend.pull(*arrays.values())
    return arrays


def restore_arrays(backend: Backend, live: NamedArrays, saved: NamedArrays) -> None:
    """Copy saved arrays into a learner's own, and on to its device."""
    for name, array in live.items():
        array[...] = saved[name]
    backend.push(*live.values())


class SyncedOptimizer:
    """An optimiser for a slice of the flat buffer, which makes one all-reduce in each step."""

    def __init__(self, rank: Rank, agent: NeuralAgent, parameters: np.ndarray) -> None:
        self.parameters = parameters
        self._collective = rank.collective
        self._agent = agent
        config = agent.config
        self._optimizer = rank.backend.optimizer(
            config.optimizer, parameters, config.optimizer_epsilon
        )
        self.state = self._optimizer.state

    @property
    def count(self) -> int:
        return int(self.state["steps"][0])

    def step(
        self, gradient: np.ndarray, lr: float, kl: float = 0.0, max_kl: float = math.inf
    ) -> bool:
        """Average the gradient across ranks, clip its norm and apply it.

        Return False, without a step, if the ranks' mean `kl` is above `max_kl`.
        """
        if self._collective.size > 1:
            buffer = np.append(gradient, np.float32(kl))
            self._collective.average(buffer)
            gradient = buffer[:-1]
            kl = float(buffer[-1])
        if kl > max_kl:
            return False
        norm = math.sqrt(np.vdot(gradient, gradient))
        if not math.isfinite(norm):  # one rank's NaN is in every rank's mean
            raise DivergedError
        max_norm = self._agent.config.max_grad_norm
        scale = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
        self._optimizer.step(gradient, lr, scale)
        return True
