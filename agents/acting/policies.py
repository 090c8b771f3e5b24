"""Policies that run a step on named arrays, with a row for each environment. This needs no torch.

A step takes `observation.N`, `age`, `place`, `memory.NAME` and the `key` of its random numbers. It
gives `action.N`, `recorded.NAME` and `next_memory.NAME`.
"""

import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np

from rollcast.accel.backend import Backend, Program
from rollcast.accel.graph.batching import with_rows
from rollcast.accel.graph.ir import Graph, arrays_of
from rollcast.accel.graph.serial import from_bytes, to_bytes
from rollcast.agents.common.interface import Agent, Context, Learner, NamedArrays, Policy, Rank
from rollcast.agents.common.returns import n_step
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.search.policy import SEARCH, SearchPolicy, Settings
from rollcast.proto.codec import numbered, prefixed
from rollcast.proto.spaces import Leaves

RECORDING = "recording"
"""The name, among the weights, of the array that holds an actor's recorded steps."""
_MOST_ROWS = 256
"""The most rows in one call of a program. A larger batch is split."""

Layout = dict[str, tuple[tuple[int, ...], str]]
"""The shape of one row of each array, and its type."""


class RecordedStep(NamedTuple):
    """The graph of one row's acting step. Its arrays are the inputs, outputs and weights."""

    graph: Graph
    inputs: Layout
    outputs: Layout


class Priorities(NamedTuple):
    """The settings with which an actor computes TD errors, as its steps' first priorities."""

    gamma: float
    n_step: int


class StepPolicy(Policy):
    def __init__(self, weights: NamedArrays, priorities: Priorities | None) -> None:
        self._weights = weights
        self._priorities = priorities

    @abstractmethod
    def step(self, kind: str, given: NamedArrays) -> NamedArrays:
        """Take a step of this kind. Memory that is not given starts as zeros."""

    def for_kind(self, kind: str) -> "StepPolicy":
        """Return the policy that takes this kind of step."""
        return self

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        given = numbered("observation", observation) | prefixed("memory", context.memory)
        given |= {"age": context.age, "place": context.place}
        if context.rng:
            given["key"] = draw_keys(context.rng, len(context.age))
        action = []
        recorded = {}
        for name, array in self.step("explore" if context.rng else "greedy", given).items():
            group, _, member = name.partition(".")
            if group == "action":
                action.append(array)
            elif group == "recorded":
                recorded[member] = array
            elif group == "next_memory":
                context.memory[member] = array
        return tuple(action), recorded

    def review(self, rollout: Rollout) -> NamedArrays:
        """Return each step's n-step TD error under this network, if the agent asks for that."""
        if not self._priorities:
            return {}
        truncated = rollout.truncated
        observations = rollout.observations()
        age = rollout.age
        states = rollout.recorded.get("state")
        if states is not None:  # the state after the last step is not recorded
            last = tuple(leaf.reshape(*age.shape, *leaf.shape[1:])[-2] for leaf in observations)
            after = self._evaluate(last, age[-2], states[-1])["next_memory.state"]
            states = np.concatenate([states, after[None]])
        values = self._evaluate(observations, age, states)["values"].reshape(*age.shape, -1)
        next_value = values[1:].max(axis=2)
        if truncated.any():
            finals = rollout.final_observations(truncated), age[:-1][truncated] + 1
            found = self._evaluate(*finals, None if states is None else states[1:][truncated])
            next_value[truncated] = found["values"].max(axis=1)
        target = n_step(
            reward=(rollout.reward / self._weights.get("reward_scale", 1)).astype(np.float32),
            next_value=next_value,
            terminated=rollout.terminated,
            truncated=truncated,
            gamma=self._priorities.gamma,
            n=self._priorities.n_step,
        )
        taken = np.take_along_axis(values[:-1], rollout.recorded["action"][..., None], axis=2)
        return {"error": taken[..., 0] - target}

    def _evaluate(self, observation: Leaves, age: np.ndarray, state: Any) -> NamedArrays:
        given = numbered("observation", observation)
        given |= {"age": age.ravel(), "place": np.zeros(age.size, np.float32)}
        given |= {} if state is None else {"memory.state": state.reshape(age.size, -1)}
        return self.step("values", given)


def draw_keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Draw noise keys. Drawing many steps' at once gives the same keys as drawing them in turn."""
    return rng.bit_generator.random_raw(shape).view(np.int64)


def empty_arrays(layout: Layout, *rows: int) -> NamedArrays:
    return {name: np.zeros((*rows, *shape), dtype) for name, (shape, dtype) in layout.items()}


class _Batch:
    """A step's program for one number of rows, with arrays of its own."""

    def __init__(self, step: RecordedStep, rows: int, backend: Backend) -> None:
        self.program = backend.compile(with_rows(step.graph, rows, step.inputs | step.outputs))
        self.inputs = empty_arrays(step.inputs, rows)
        self.outputs = empty_arrays(step.outputs, rows)
        self.weights: NamedArrays | None = None
        self.program.bind(self.inputs | self.outputs)


class CompiledSteps:
    """Compiles and runs an agent's acting steps on one backend, for all versions of its weights."""

    def __init__(
        self, find: Callable[[str], RecordedStep], priorities: Priorities | None, backend: Backend
    ) -> None:
        self.find = find
        self.priorities = priorities
        self.backend = backend
        self._batches: dict[tuple[str, int], _Batch] = {}
        self._lock = threading.Lock()

    @classmethod
    def from_bytes(cls, data: bytes, backend: Backend) -> Self:
        listed, priorities = msgpack.unpackb(data, use_list=False)
        steps = {kind: RecordedStep(from_bytes(x[0]), *x[1:]) for kind, x in listed.items()}
        return cls(steps.__getitem__, priorities and Priorities(*priorities), backend)

    def batch(self, kind: str, rows: int, weights: NamedArrays) -> _Batch:
        if (kind, rows) not in self._batches:
            self._batches[kind, rows] = _Batch(self.find(kind), rows, self.backend)
        batch = self._batches[kind, rows]
        if batch.weights is not weights:
            step = self.find(kind)
            names = arrays_of(step.graph).keys() - step.inputs - step.outputs.keys()
            batch.program.bind({name: np.require(weights[name], None, "C") for name in names})
            batch.weights = weights
        return batch

    def run(self, kind: str, given: NamedArrays, weights: NamedArrays) -> NamedArrays:
        count = len(given["age"])
        if count > _MOST_ROWS:
            spans = [slice(first, first + _MOST_ROWS) for first in range(0, count, _MOST_ROWS)]
            parts = [self.run(kind, {k: x[at] for k, x in given.items()}, weights) for at in spans]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        with self._lock:
            # Padding keeps the number of programs small, when batches vary in size.
            batch = self.batch(kind, 1 << (count - 1).bit_length(), weights)
            for name, array in batch.inputs.items():
                array[:count] = given.get(name, 0)
                if count < len(array):
                    array[count:] = array[0]
            if self.backend.name != "cpu":
                batch.program.bind(batch.inputs)  # which tells a device that they have changed
            self.backend.run([batch.program])
            return {name: array[:count].copy() for name, array in batch.outputs.items()}


def steps_as_bytes(steps: Mapping[str, RecordedStep], priorities: Priorities | None) -> np.ndarray:
    listed = {kind: (to_bytes(step.graph), *step[1:]) for kind, step in steps.items()}
    return np.frombuffer(msgpack.packb([listed, priorities]), np.uint8)


class CompiledPolicy(StepPolicy):
    def __init__(self, steps: CompiledSteps, weights: NamedArrays) -> None:
        super().__init__(weights, steps.priorities)
        self.steps = steps

    def step(self, kind: str, given: NamedArrays) -> NamedArrays:
        return self.steps.run(kind, given, self._weights)

    def rollout_program(self, rows: int) -> Program:
        """Return a CPU program that explores with these weights, for the caller to bind."""
        return copy(self.steps.batch("explore", rows, self._weights).program)


class RecordedAgent(Agent[Any]):
    """Stands in for an agent in an actor, which is sent the agent's steps with each version."""

    def __init__(self, config: Any, description: Any) -> None:
        super().__init__(config, description)
        self._compiled: dict[bytes, CompiledSteps] = {}

    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        data = weights[RECORDING].tobytes()
        if data not in self._compiled:
            self._compiled.clear()  # a callback has changed a setting that acting reads
            self._compiled[data] = CompiledSteps.from_bytes(data, backend)
        return CompiledPolicy(self._compiled[data], weights)

    def rollout_policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        policy: Any = self.policy(backend, weights)
        if SEARCH not in weights:
            return policy
        return SearchPolicy(policy.step, self.description, Settings(*weights[SEARCH]))

    def learner(self, rank: Rank) -> Learner:
        raise TypeError("A recording only acts.")
