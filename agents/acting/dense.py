"""Prepares a built-in policy for the kernel that acts with no Python.

A rollout's noise is drawn ahead, from the same stream and in the same order as `act` draws it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.accel.backend import Backend
from rollcast.accel.cpu.backend import CpuBackend
from rollcast.accel.cpu.dense import LARGE_STACK, layer_rows
from rollcast.accel.network import Network
from rollcast.agents.acting import dense_kernels as kinds
from rollcast.agents.acting.dense_kernels import DenseActor
from rollcast.agents.acting.noise import NoiseConfig
from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.learning.normalizers import CLIP, Standardizer, normalized, normalizers_for
from rollcast.agents.networks.features import Features
from rollcast.proto.spaces import Leaves, mask_size

Shape = tuple[int, int, int]
"""The steps, the environments, and the choices or the numbers in an action."""


@dataclass(frozen=True)
class DenseRollout:
    """What the kernel needs for one rollout, and how to read what it recorded."""

    actor: DenseActor
    action_space: Any
    sample_name: str
    """`sample`, which comes with `params`, or `action`."""

    def recorded(self) -> NamedArrays:
        actor = self.actor
        is_index = isinstance(self.action_space, spaces.Discrete)
        sample = actor.sample[..., 0].astype(np.intp) if is_index else actor.sample.astype("f4")
        params = {"params": actor.params} if self.sample_name == "sample" else {}
        return params | {self.sample_name: sample}

    def memory(self) -> NamedArrays:
        return {"noise": self.actor.last_noise} if self.actor.persistence else {}


class BuiltInPolicy(Policy):
    """A policy whose network runs on a backend's kernels."""

    def __init__(self, agent: Any, network: Network, backend: Backend, weights: NamedArrays):
        self._agent = agent
        self._network = network
        self._weights = weights
        self._parameters = weights["parameters"].copy()
        self._model = backend.model(network, self._parameters)
        self._is_on_cpu = isinstance(backend, CpuBackend)
        self._normalizers = normalizers_for(agent.features, weights)

    def _inputs(self, observation: Leaves) -> list[np.ndarray]:
        return normalized(self._agent.features(observation), self._normalizers)

    def dense_rollout(self, unroll: int, context: Context) -> DenseRollout | None:
        """Draw the noise for `unroll` steps. Return None, with none drawn, if `act` is needed."""
        space = self._agent.description.action_space
        # A subclass, or a function set on the instance, may act in any way.
        is_built_in = type(self).__module__.startswith(__package__) and "act" not in vars(self)
        is_dense = self._is_on_cpu and _is_dense(self._agent.features, self._network)
        if not (is_built_in and is_dense and context.rng):
            return None
        if not isinstance(space, spaces.Box | spaces.Discrete):
            return None
        size = len(context.age)
        shape = unroll, size, mask_size(space) or math.prod(space.shape or ())
        kind, noise = self._draw_noise(shape, context.rng, context)
        actor = self._dense_actor(kind, noise, context)
        name = "sample" if kind in (kinds.CATEGORICAL, kinds.GAUSSIAN) else "action"
        return DenseRollout(actor, space, name)

    def _draw_noise(
        self, shape: Shape, rng: np.random.Generator, context: Context
    ) -> tuple[int, np.ndarray]:
        """Return the kernel's `kind` and `noise`."""
        raise NotImplementedError

    def _dense_actor(self, kind: int, noise: np.ndarray, context: Context) -> DenseActor:
        # A dueling network's second head adds the same to every action, so it is left out.
        head = self._network.heads[0]
        space = self._agent.description.action_space
        unroll, size = noise.shape[:2]
        if isinstance(space, spaces.Discrete):
            bounds = np.array([[space.start], [space.start + space.n - 1]], np.float64)
        else:
            bounds = np.array([space.low.ravel(), space.high.ravel()], np.float64)
        actions = bounds.shape[1]
        config = self._agent.config
        is_correlated = isinstance(config, NoiseConfig) and config.noise == "ou"
        last_noise = context.memory.get("noise", noise[0, :, -actions:])
        scaling, input_limit = _scaling(self._agent.features, self._weights)
        return DenseActor(
            kind=kind,
            parameters=self._parameters,
            layers=np.array(layer_rows(self._network.width, head.layers), np.int64),
            log_std=self._parameters[self._network.span("head.0.constants")],
            scaling=scaling,
            input_limit=input_limit,
            bounds=bounds,
            persistence=1.0 - config.noise_decay if is_correlated else 0.0,
            noise=np.ascontiguousarray(noise, np.float64),
            last_noise=np.array(last_noise, np.float32, order="C"),
            inputs=np.empty((size, self._network.width), np.float32),
            tape=np.empty(size * sum(layer.units for layer in head.layers), np.float32),
            params=np.empty((unroll, size, head.layers[-1].units + head.constants), np.float32),
            sample=np.empty((unroll, size, actions)),
        )


def epsilon_greedy_noise(shape: Shape, rng: np.random.Generator, epsilon: Any) -> np.ndarray:
    unroll, size, choices = shape
    draws = rng.random((unroll, size * (choices + 1)))
    random_action = draws[:, :-size].reshape(shape).argmax(axis=2)
    return np.where(draws[:, -size:] < epsilon, random_action, -1)[..., None]


def squashed_noise(
    shape: Shape, rng: np.random.Generator, config: Any, kind: int, warming_up: bool
) -> tuple[int, np.ndarray]:
    """Return the kind and the noise for `DETERMINISTIC` or `SQUASHED_GAUSSIAN` actions."""
    unroll, size, actions = shape
    is_sampled = kind == kinds.SQUASHED_GAUSSIAN
    adds_noise = isinstance(config, NoiseConfig)
    noise = np.zeros((unroll, 2, size, actions), np.float32)
    if warming_up:  # two distributions take turns, so the steps are drawn one at a time
        for own, added in noise:
            if is_sampled:
                rng.standard_normal(dtype=np.float32, out=own)
            own[:] = rng.uniform(-1, 1, own.shape)
            if adds_noise:
                rng.standard_normal(dtype=np.float32, out=added)
    else:
        drawn = noise[:, 1 - is_sampled : 1 + adds_noise]
        drawn[:] = rng.standard_normal(drawn.shape, np.float32)
    if adds_noise:
        noise[:, 1] *= config.noise_std
    return kinds.UNIFORM if warming_up else kind, noise.swapaxes(1, 2).reshape(unroll, size, -1)


def _is_dense(features: Features, network: Network) -> bool:
    """Return whether the network is only dense layers, over one unstacked Box of floats."""
    description = features.description
    space = description.observation_space
    if not isinstance(space, spaces.Box) or description.stack > 1 or description.masked:
        return False
    (encoder,) = network.encoders
    is_plain = not (encoder.convs or encoder.layers or encoder.module or network.core)
    if not is_plain or network.size >= LARGE_STACK:
        return False
    # The kernel rounds to float32 first, so it could not rescale a float64 far from 0.
    is_rescaled = features.vectors[0][1].affine is not None
    return space.dtype == np.float32 or (space.dtype == np.float64 and not is_rescaled)


def _scaling(features: Features, weights: NamedArrays) -> tuple[np.ndarray, float]:
    """Return the kernel's `scaling` and `input_limit`."""
    scaling = np.zeros((4, features.vector_size), np.float32)
    scaling[1::2] = 1
    if affine := features.vectors[0][1].affine:
        scaling[:2] = np.reshape(affine, (2, -1))
    for name in features.normalized_inputs:
        standardizer = Standardizer(weights[name])
        scaling[2:] = standardizer.mean, standardizer.scale
    return scaling, CLIP if features.normalized_inputs else math.inf
