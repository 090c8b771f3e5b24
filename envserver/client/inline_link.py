"""A link to a group of environments in this process."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from rollcast.envserver.local.factory import make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.connection import Waiting
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.lifeline import set_watchdog
from rollcast.runtime.stopwatch import Stopwatch

T = TypeVar("T")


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
    ) -> None:
        self._make_group = partial(make_group, recipe, size, step_options)
        self._seeded = seeded
        self._group: Any = None
        self._timeout_s = step_timeout_s
        self._stopwatch = stopwatch or Stopwatch()
        self._reset_options: dict | None = None

    def set_reset_options(self, options: dict | None) -> None:
        if self._group and (options or self._reset_options):
            self._call_with_watchdog(self._group.set_reset_options, options)
        self._reset_options = options

    def reset(self, seeds: Sequence[int]) -> Waiting[Leaves]:
        yield None
        if not self._group:
            self._group = self._make_group(seeds if self._seeded else None)
            self.set_reset_options(self._reset_options)
        return self._call_with_watchdog(self._group.reset, seeds)

    def step(self, action: Leaves, seq: int) -> Waiting[Step]:
        yield None
        return self._call_with_watchdog(self._group.step, action)

    def render_frames(self) -> Waiting[list[np.ndarray]]:
        yield None
        return self._group.look([0], every_frame=True)[0].frames

    def close(self) -> None:
        if self._group:
            self._group.close()

    def _call_with_watchdog(self, call: Callable[[Any], T], argument: Any) -> T:
        if self._timeout_s:
            set_watchdog(self._timeout_s)
        try:
            with self._stopwatch("environment"):
                return call(argument)
        finally:
            if self._timeout_s:
                set_watchdog(0)
