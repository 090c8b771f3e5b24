"""A link to a group of environments in this process."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from rollcast.envserver.local.factory import make_group
from rollcast.envserver.local.seeded import SeededGroup
from rollcast.envserver.models.model import Simulator
from rollcast.envserver.models.simulators import Copies, open_simulator
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.snapshots import Restoring, Snapshot
from rollcast.proto.connection import Waiting
from rollcast.proto.previews import Preview
from rollcast.proto.sets import SetLeaves
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.lifeline import set_watchdog
from rollcast.runtime.stopwatch import Stopwatch

_TURN_S = 0.005
"""How long a link steps before it yields, so that the actor can read its sockets."""


class InlineLink:
    """A link to a group that is stepped in this process.

    A step that exceeds `step_timeout_s` ends the whole process, so only a supervised process should
    set it. The environments are made at the first reset. If `seeded`, they are made and stepped
    under seeded global generators.
    """

    def __init__(
        self,
        recipe: Recipe,
        size: int,
        step_options: StepOptions = DEFAULT_STEP_OPTIONS,
        step_timeout_s: float = 0.0,
        stopwatch: Stopwatch | None = None,
        seeded: bool = False,
        searched: bool = False,
    ) -> None:
        self.size = size
        self.group: Any = None
        self.seq = -1
        """The number of the latest step. The reset is 0."""
        self.step_s = math.inf
        """How long a step took in the latest call that played a compiled group."""
        self.simulator: Simulator | None = None
        """The simulator for tree search. The first reset sets it if the link is `searched`."""
        self._recipe = recipe
        self._step_options = step_options
        self._searched = searched
        self._seeded = seeded
        self._timeout_s = step_timeout_s
        self._stopwatch = stopwatch or Stopwatch()
        self._reset_options: dict | None = None
        self._turn_ends = 0.0

    @cached_property
    def sets(self) -> list[SetLeaves]:
        """The observation's variable-size sets, which are known after the first reset."""
        return self.group.description.sets

    def set_reset_options(self, options: dict | None) -> None:
        if self.group and (options or self._reset_options):
            with self.watched():
                self.group.set_reset_options(options)
        self._reset_options = options

    def reset(self, seeds: Sequence[int]) -> Waiting[Leaves]:
        yield None
        if not self.group:
            recipe = self._recipe
            if self._searched:
                self.simulator, recipe = open_simulator(recipe, self._step_options)
            own_seeds = seeds if self._seeded else None
            self.group = make_group(recipe, self.size, self._step_options, own_seeds)
            if isinstance(self.simulator, Copies):
                self.simulator.follow_group(self.group)
            self.set_reset_options(self._reset_options)
        with self.watched():
            observation = self.group.reset(seeds)
        self.seq = 0
        return observation

    def step(self, action: Leaves, seq: int) -> Waiting[Step]:
        if time.perf_counter() > self._turn_ends:
            yield None
            self._turn_ends = time.perf_counter() + _TURN_S
        self.seq = seq
        with self.watched():
            return self.group.step(action)

    def save(self, seq: int) -> Waiting[Snapshot | None]:
        yield from ()
        self.seq = seq
        with self.watched():
            return self.group.snapshot()

    def restore(self, snapshot: bytes | None, seq: int) -> Waiting[Restoring]:
        yield None
        self.seq = seq
        with self.watched():
            return self.group.restore(snapshot)

    def take_turn(self, advance: Callable[[Callable[[Leaves], Step]], bool]) -> None:
        """Call `advance` with the group's `step` until it returns False, or the turn is over.

        One time-out and one swap of the global generators serve the whole turn. So `advance` must
        take one step, do little else, and draw nothing from those generators.
        """
        group = self.group
        turn_ends = time.perf_counter() + _TURN_S
        with self.watched(), group.generators if isinstance(group, SeededGroup) else nullcontext():
            self.seq += 1
            while advance(group.step) and time.perf_counter() < turn_ends:
                self.seq += 1

    def render_frames(self) -> Waiting[list[np.ndarray]]:
        yield None
        return self.group.look([0], every_frame=True)[0].frames

    def look(self, envs: Sequence[int]) -> list[Preview]:
        return self.group.look(envs)

    def close(self) -> None:
        if self.group:
            self.group.close()
        if self.simulator:
            self.simulator.close()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Run the environments' code under the time-out and the stopwatch."""
        if self._timeout_s:
            set_watchdog(self._timeout_s)
        try:
            with self._stopwatch("environment"):
                yield
        finally:
            if self._timeout_s:
                set_watchdog(0)
