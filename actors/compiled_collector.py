"""Collects a recorded policy's rollout in compiled code: a call a step, or one for them all."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rollcast.actors.collector import Collector
from rollcast.actors.messages import Carry
from rollcast.actors.recording import StepArrays, begin, load_play, store_and_act
from rollcast.agents.acting.policies import CompiledPolicy, StepPolicy, draw_keys, empty_arrays
from rollcast.agents.common.interface import NamedArrays, Policy
from rollcast.agents.common.rollout import STEP_ARRAYS
from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.client.links import Link
from rollcast.envserver.compiled.group import CompiledGroup
from rollcast.proto.codec import unprefixed
from rollcast.proto.connection import Waiting
from rollcast.proto.spaces import Leaves
from rollcast.proto.steps import Step
from rollcast.runtime.stopwatch import Stopwatch

_LONGEST_CALL_S = 0.05
"""The longest compiled call, so that the time-out and the actor's sockets are still served."""


def make_collector(
    link: Link,
    policy: Policy,
    carry: Carry,
    unroll: int,
    rng: np.random.Generator | None,
    place: np.ndarray | None = None,
    stopwatch: Stopwatch | None = None,
) -> Collector:
    """Return the quickest collector for a policy. The choice never depends on the link."""
    stopwatch = stopwatch or Stopwatch()
    if rng and isinstance(policy, StepPolicy) and len(carry.frames) == len(carry.frames[0]) == 1:
        with stopwatch("inference"):
            explorer: Any = policy.for_kind("explore")
            # A function that is set on the policy may act in any way.
            is_plain = isinstance(explorer, CompiledPolicy) and "act" not in vars(policy)
            if is_plain and explorer.steps.backend.name == "cpu":
                return CompiledCollector(link, policy, carry, unroll, rng, place, stopwatch)
    return Collector(link, policy, carry, unroll, rng, place, stopwatch)


class CompiledCollector(Collector):
    """A collector that stores a step and chooses the next actions in one compiled call."""

    def __init__(
        self,
        link: Link,
        policy: Any,
        carry: Carry,
        unroll: int,
        rng: np.random.Generator,
        place: np.ndarray | None,
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(link, policy, carry, unroll, None, place, stopwatch)
        size = len(carry.age)
        policy = policy.for_kind("explore")
        step = policy.steps.find("explore")
        self._outputs = outputs = empty_arrays(step.outputs, unroll, size)
        self._flat_frames = self._frames[0].reshape(unroll + 1, size, -1)
        floats = outputs["action_as_floats"].reshape(unroll, size, -1)
        self._arrays = StepArrays.empty(unroll, size, floats)
        self._arrays.age[0] = carry.age
        self._action = tuple(unprefixed("action", outputs).values())
        by_step = {"observation.0": self._frames[0], "age": self._arrays.age}
        by_step["key"] = draw_keys(rng, unroll, size)
        self._memory = empty_arrays(unprefixed("memory", step.inputs), unroll + 1, size)
        for name, memory in self._memory.items():
            memory[0] = carry.memory.get(name, 0)
            by_step |= {f"memory.{name}": memory, f"next_memory.{name}": memory[1:]}
        self._program = policy.rollout_program(size)
        self._program.bind({"place": self._context.place.astype(np.float32)})
        self._program.bind(outputs | by_step, by_update=True)
        self._acting_s = 0.0
        """The policy's seconds in an inline turn, which the link counts as the environment's."""
        self._recording = begin(self._program.address, self._arrays)

    def collect(self) -> Waiting[None]:
        link = self._link
        if not isinstance(link, InlineLink):
            yield from super().collect()
            return
        while True:
            self._acting_s = 0.0
            if isinstance(link.group, CompiledGroup):
                self._play(link)
            elif store_and_act.signatures:
                link.take_turn(self._advance)
            else:  # Numba has yet to compile it, which must not count against a turn's time-out
                yield from self.step()
            self._stopwatch.add("environment", -self._acting_s)
            self._stopwatch.add("inference", self._acting_s)
            if self._taken == self._unroll:
                return
            yield None

    def step(self) -> Waiting[Step]:
        step = yield from self._link.step(self._next_action(), self._first_seq + self._taken)
        with self._stopwatch("inference"):
            self._store_and_act(step)
        return step

    def actions(self) -> Leaves:
        return self._action

    def _next_action(self) -> Leaves:
        """Return a copy of the next step's actions, which the environment is free to change."""
        self._program.check()
        return tuple([leaf[self._taken].copy() for leaf in self._action])

    def _advance(self, step_group: Callable[[Leaves], Step]) -> bool:
        """Take one step, and return whether any are left."""
        step = step_group(self._next_action())
        started = time.perf_counter()
        self._store_and_act(step)
        self._acting_s += time.perf_counter() - started
        return self._taken < self._unroll

    def _store_and_act(self, step: Step) -> None:
        observation = step.observation[0].reshape(len(step.reward), -1)
        outcome = step.reward, step.terminated, step.truncated
        store_and_act(self._recording, self._flat_frames, self._taken, observation, *outcome)
        self._count(step)

    def _play(self, link: InlineLink) -> None:
        """Take the remaining steps in one call, or as many as the last call's pace allows."""
        group: CompiledGroup = link.group
        steps = min(self._unroll - self._taken, max(1, int(_LONGEST_CALL_S / link.step_s)))
        _, size, width = self._flat_frames.shape
        finals = np.empty((steps * size, width), np.float32)
        episodes = np.empty((steps * size, 3))
        arguments = group.envs, self._recording, self._flat_frames, finals, episodes
        play = load_play()
        started = time.perf_counter()
        with link.watched():
            result = play(*arguments, self._taken, self._taken + steps)
        taken, ended, finite, self._acting_s = result
        link.step_s = (time.perf_counter() - started) / taken
        link.seq += taken
        group.steps += taken
        self._taken += taken
        self._program.check()
        if not finite:
            group.check(ended)
        self._finals.append((finals[:ended].reshape(-1, *self._frames[0].shape[2:]),))
        self._episodes += [[int(t), total, int(n)] for t, total, n in episodes[:ended].tolist()]

    def _age_and_memory(self) -> tuple[np.ndarray, NamedArrays]:
        return self._arrays.age[self._taken], {k: x[self._taken] for k, x in self._memory.items()}

    def _stacked(self) -> dict[str, Any]:
        arrays = {name: getattr(self._arrays, name) for name in STEP_ARRAYS}
        return arrays | {"recorded": unprefixed("recorded", self._outputs)}
