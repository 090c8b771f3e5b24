"""Records an agent's acting steps, and makes its policies: compiled if possible, or else eager."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces

from rollcast.accel.backend import Backend, DeviceError
from rollcast.accel.devices import load_backend
from rollcast.accel.graph import build
from rollcast.accel.graph.agreement import agrees
from rollcast.accel.graph.batching import distinct_rows, mixes_rows
from rollcast.accel.graph.convolutions import expand_convolutions
from rollcast.accel.graph.dense import dense_heads
from rollcast.accel.graph.ir import Graph, Node, View, nodes_of, rewrite
from rollcast.accel.graph.noise import KeyedNoise
from rollcast.accel.graph.recorder import Obstacle, Recorder, outside
from rollcast.accel.graph.serial import to_bytes
from rollcast.accel.pytorch.device import TorchDevice, use_threads
from rollcast.agents.acting.policies import (
    RECORDING,
    CompiledPolicy,
    CompiledSteps,
    Priorities,
    RecordedStep,
    StepPolicy,
    steps_as_bytes,
)
from rollcast.agents.acting.step import Tensors, memory_sizes, new_module, take_step
from rollcast.agents.common.batch import Networks
from rollcast.agents.common.interface import NamedArrays, Policy
from rollcast.agents.common.python_state import KEEP_IN_TORCH, Dependencies
from rollcast.agents.networks.building import copy_into
from rollcast.agents.search.policy import SEARCH
from rollcast.proto.codec import numbered
from rollcast.proto.spaces import sample_leaves

if TYPE_CHECKING:
    from rollcast.agents.bases.neural import NeuralAgent

log = logging.getLogger(__name__)

_MOST_CONSTANT_BYTES = 1 << 22
"""The limit on tensors outside the weights, which go to the actors inside each version's graph."""


class Acting:
    """Makes one agent's compiled and eager policies. Copies with other settings share it."""

    def __init__(self, agent: NeuralAgent, has_all: bool = False) -> None:
        """Build the acting networks or, with `has_all`, every network, for `weights_of`."""
        self._has_all = has_all
        self._module, self._weights = new_module(agent, TorchDevice(), has_all)
        self.size = self._weights["parameters"].numel()
        self._eager: dict[Backend, _EagerModule] = {}
        self._dependencies = Dependencies(agent, ())
        self._steps: dict[str, RecordedStep | Obstacle] = {}
        self._compiled: dict[Backend, CompiledSteps] = {}
        self._sent: NamedArrays | None = None

    def policy(self, agent: NeuralAgent, backend: Backend, weights: NamedArrays) -> Policy:
        """Return a policy with these weights. Raise KeyError or ValueError if they do not fit."""
        for name, tensor in self._weights.items():
            if weights[name].shape != tensor.shape:
                raise ValueError(f"{name} is {tuple(tensor.shape)}, not {weights[name].shape}")
        return _EitherPolicy(self, agent, backend, weights)

    def weights_of(self, nets: Networks, tables: NamedArrays) -> NamedArrays:
        """Return trained networks and their normalisers as weights for `policy`."""
        for name, net in self._module.nets.items():
            net.load_state_dict(nets[name].state_dict())
        copy_into(self._module.preprocess.tables(), tables, TorchDevice())
        return {name: tensor.detach().numpy().copy() for name, tensor in self._weights.items()}

    def step_policy(
        self, agent: NeuralAgent, backend: Backend, weights: NamedArrays, kind: str
    ) -> StepPolicy:
        step = self._step(agent, kind)
        if isinstance(step, RecordedStep):
            if backend not in self._compiled:
                steps: Any = self._steps
                self._compiled[backend] = CompiledSteps(steps.get, _priorities(agent), backend)
            return CompiledPolicy(self._compiled[backend], weights)
        if not backend.name.startswith(("cpu", "cuda")):
            raise DeviceError(
                f"{backend.name} needs compiled acting. {step}, or set layout.inference=cpu."
            )
        return self.eager_policy(agent, backend, weights)

    def eager_policy(
        self, agent: NeuralAgent, backend: Backend, weights: NamedArrays
    ) -> EagerPolicy:
        if backend not in self._eager:
            self._eager[backend] = _EagerModule(agent, backend.torch_device(), self._has_all)
        return EagerPolicy(agent, self._eager[backend], weights)

    def graph(self, agent: NeuralAgent) -> Graph | None:
        step = self._step(agent, "greedy")
        return step.graph if isinstance(step, RecordedStep) else None

    def for_actors(self, agent: NeuralAgent) -> NamedArrays | None:
        kinds = [SEARCH if agent.config.searches else "explore"]
        kinds += ["values"] if _priorities(agent) else []
        steps: dict[str, Any] = {kind: self._step(agent, kind) for kind in kinds}
        if not self._sent and all(isinstance(x, RecordedStep) for x in steps.values()):
            self._sent = {RECORDING: steps_as_bytes(steps, _priorities(agent))}
        return self._sent

    def dense_policy(self, agent: NeuralAgent) -> dict[str, Any] | None:
        scale = agent.features.plain_scale
        is_discrete = isinstance(
            agent.description.action_space, spaces.Discrete | spaces.MultiBinary
        )
        step = self._step(agent, "explore")
        if scale is None or not is_discrete or not isinstance(step, RecordedStep):
            return None
        dense = dense_heads(step.graph)
        if not dense or self._dependencies.ran_users_code:  # which could do anything around them
            return None
        layers = [
            {"units": x.units, "activation": x.activation, "bias": x.bias} for x in dense.heads[0]
        ]
        return {"inputs": dense.width, "scale": scale, "layers": layers}

    def _step(self, agent: NeuralAgent, kind: str) -> RecordedStep | Obstacle:
        if not self._dependencies.fits(agent.config):
            self._steps = {}
            self._compiled = {}
            self._sent = None
        if kind not in self._steps:
            if not agent.config.fused:
                return Obstacle("agent.fused", "is false", "Leave that out")
            self._steps[kind] = step = self.record(agent, kind)
            if isinstance(step, Obstacle):
                log.warning("Acting runs in eager torch, which is slower. %s.", step)
        return self._steps[kind]

    def record(self, agent: NeuralAgent, kind: str) -> RecordedStep | Obstacle:
        """Record a step of this kind anew, whatever `agent.fused` says."""
        use_threads(1)
        with TorchDevice().seeded(0), torch.no_grad():
            return self._record(agent, kind)

    def _record(self, agent: NeuralAgent, kind: str) -> RecordedStep | Obstacle:
        """Record one row, and check its compiled form against torch's result on a whole batch."""
        pair = _made_up_inputs(agent, kind, 2)
        # The first call may set things up, and any error in it is the agent's own.
        take_step(agent, self._module, kind, _as_tensors(pair) | self._weights)
        if not self._steps:
            self._dependencies = Dependencies(agent, self._module.nets.values())
        owner = f"{type(agent).__name__}.act"
        alone = "Compute each row's action from that row alone, for any number of rows"
        try:
            step, draws = self._record_row(agent, kind, pair, 0)
            if self._dependencies.ran_users_code and isinstance(step, RecordedStep):
                again: Any = self._record_row(agent, kind, pair, 1)[0]
                if isinstance(again, Obstacle) or to_bytes(again.graph) != to_bytes(step.graph):
                    return Obstacle(owner, "does other work from call to call", KEEP_IN_TORCH)
        except Exception as error:
            return Obstacle(owner, f"fails on a batch of one: {error}".rstrip("."), alone)
        if isinstance(step, Obstacle):
            return step
        rows = distinct_rows(step.graph)
        batch = _made_up_inputs(agent, kind, rows)
        tensors = _as_tensors(batch)
        recorder = Recorder(tensors, torch.device("cpu"))
        noise = KeyedNoise(tensors["key"][0].clone(), draws)
        with recorder.recording(), noise:
            expected = _kept(take_step(agent, self._module, kind, tensors | self._weights))
        if recorder.obstacle or mixes_rows(recorder.graph(), rows, batch):
            return recorder.obstacle or Obstacle(owner, "mixes the rows of a batch", alone)
        steps = CompiledSteps(lambda _: step, None, load_backend())
        found = steps.run(kind, batch, {name: x.numpy() for name, x in self._weights.items()})
        if all(agrees(found[name], x.numpy()) for name, x in expected.items()):
            return step
        return Obstacle(owner, "gives a row another result in a batch than compiled alone", alone)

    def _record_row(
        self, agent: NeuralAgent, kind: str, batch: NamedArrays, row: int
    ) -> tuple[RecordedStep | Obstacle, list[int]]:
        """Record one row's step. Also return how many random numbers each of its draws has."""
        rows = {name: x[row : row + 1].copy() for name, x in batch.items()}
        named = _as_tensors(rows) | self._weights
        inputs = {name: (x.shape[1:], named[name].numpy().dtype.name) for name, x in rows.items()}
        recorder = Recorder(named, torch.device("cpu"))
        noise = KeyedNoise(named["key"])
        with self._dependencies.following(), recorder.recording(), noise:
            outputs = _kept(take_step(agent, self._module, kind, named))
        recorder.undo()
        if obstacle := recorder.obstacle or self._dependencies.change:
            return obstacle, []
        owner = f"{type(agent).__name__}.act"
        names = {x.untyped_storage(): name for name, x in (named | outputs).items()}
        known = {key: names.get(x.untyped_storage()) for key, x in recorder.arrays.items()}
        if any(known[key] not in outputs for key in recorder.before):
            return Obstacle(owner, "changes a tensor that outlives it", "Leave those alone"), []
        constants = [recorder.arrays[key] for key, name in known.items() if not name]
        if sum(x.nbytes for x in constants) > _MOST_CONSTANT_BYTES:
            fix = "Freeze them in networks(), to make them part of the weights"
            return Obstacle(owner, "reads large tensors that the actors are not sent", fix), []

        def renamed(node: Node, _: Node) -> View | None:
            if node.op != "input":
                return None
            if name := known[node.attribute]:
                return Node("input", (), node.shape, node.dtype, name).whole
            return build.table(recorder.arrays[node.attribute].numpy())

        graph = rewrite(recorder.graph(), renamed)
        if any(node.op.startswith("conv_") for node in nodes_of(graph)):
            graph = expand_convolutions(graph)
        layout = {name: (tuple(x.shape[1:]), x.numpy().dtype.name) for name, x in outputs.items()}
        return RecordedStep(graph, inputs, layout), noise.sizes


class _EitherPolicy(StepPolicy):
    """A policy that compiles each kind of step on first use, or else runs it eagerly."""

    def __init__(
        self, acting: Acting, agent: NeuralAgent, backend: Backend, weights: NamedArrays
    ) -> None:
        super().__init__(weights, _priorities(agent))
        self._parts = acting, agent, backend
        self._policies: dict[str, StepPolicy] = {}

    def for_kind(self, kind: str) -> StepPolicy:
        if kind not in self._policies:
            acting, agent, backend = self._parts
            self._policies[kind] = acting.step_policy(agent, backend, self._weights, kind)
        return self._policies[kind]

    def in_torch(self) -> EagerPolicy:
        """Return the policy that can act on tensors, whether or not a step can be recorded."""
        acting, agent, backend = self._parts
        return acting.eager_policy(agent, backend, self._weights)

    def step(self, kind: str, given: NamedArrays) -> NamedArrays:
        return self.for_kind(kind).step(kind, given)


class _EagerModule:
    """A torch module that every version of the weights shares, since building one may be slow."""

    def __init__(self, agent: NeuralAgent, device: TorchDevice, has_all: bool) -> None:
        self.device = device
        self.module, self.tensors = new_module(agent, device, has_all)
        self.loaded: NamedArrays | None = None


class EagerPolicy(StepPolicy):
    def __init__(self, agent: NeuralAgent, shared: _EagerModule, weights: NamedArrays) -> None:
        super().__init__(weights, _priorities(agent))
        self._agent = agent
        self._shared = shared
        self.device = shared.device

    def step(self, kind: str, given: NamedArrays) -> NamedArrays:
        tensors = {name: self.device.upload(x) for name, x in given.items()}
        results = self.step_tensors(kind, tensors, int(given["key"][0]) if "key" in given else 0)
        return {name: self.device.download(tensor) for name, tensor in results.items()}

    def step_tensors(self, kind: str, given: Tensors, seed: int) -> Tensors:
        """Take a step on the device's tensors, and copy nothing to the host."""
        shared = self._shared
        age = given["age"]
        for name, size in memory_sizes(self._agent, kind == "explore").items():
            if f"memory.{name}" not in given:
                given = given | {f"memory.{name}": torch.zeros(len(age), size, device=age.device)}
        use_threads(1)
        with self.device.seeded(seed), torch.no_grad():
            if shared.loaded is not self._weights:
                copy_into(shared.tensors, self._weights, self.device)
                shared.loaded = self._weights
            return take_step(self._agent, shared.module, kind, given | shared.tensors)


def _priorities(agent: NeuralAgent) -> Priorities | None:
    is_wanted = getattr(agent, "actors_set_priorities", False)
    return Priorities(agent.config.gamma, agent.config.n_step) if is_wanted else None


def _kept(results: Tensors) -> Tensors:
    """Copy results into tensors from outside the recording, so that they are its outputs."""
    with outside():
        kept = {name: torch.empty(x.shape, dtype=x.dtype) for name, x in results.items()}
    return {name: tensor.copy_(results[name]) for name, tensor in kept.items()}


def _as_tensors(arrays: NamedArrays) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _made_up_inputs(agent: NeuralAgent, kind: str, rows: int) -> NamedArrays:
    rng = np.random.default_rng(0)
    description = agent.description
    leaves = sample_leaves(description.observation_leaves, (rows, description.stack), rng)
    sizes = memory_sizes(agent, kind == "explore").items()
    return (
        numbered("observation", leaves)
        | {f"memory.{name}": rng.random((rows, size), np.float32) for name, size in sizes}
        | {"age": np.arange(rows, dtype=np.int32), "place": rng.random(rows, np.float32)}
        | {"key": np.full(rows, rng.integers(2**63))}
    )
