"""Runs the steps of learning: compiled from a recording where that is right, and else eagerly.

A step's first call is recorded. It is then done again in its compiled form, which must agree. On a
GPU, torch's own CUDA graph is the compiled form, and the recordings decide whether to capture one.
Every rank makes the same choices.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rollcast.accel.graph.agreement import agrees
from rollcast.accel.graph.noise import KeyedNoise
from rollcast.accel.graph.recorder import Obstacle, Recorder
from rollcast.accel.graph.serial import to_bytes
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.common.interface import Rank, UpdateError
from rollcast.agents.common.python_state import KEEP_IN_TORCH, Dependencies
from rollcast.agents.training.metrics import Metrics
from rollcast.agents.training.parameters import Parameters
from rollcast.runtime.ownership import collection_paused

log = logging.getLogger(__name__)

_MOST_CHANGES = 2
"""The number of changes to Python values at which a step stays eager. The first may be set-up."""
_RECHECK_GROWTH = 16
"""The factor between the rounds (16, 256, ...) at which users' code is recorded again."""

Tensors = dict[str, Tensor]


class Step(NamedTuple):
    """A unit of learning, on tensors that outlive it. Steps with equal keys do the same work."""

    key: Hashable
    work: Callable[[Tensors], None]
    """The step's function. It takes one item of each given tensor, and may write into those."""
    is_update: bool = True
    """Whether the step is an update. Only those repeat enough to be captured on a GPU."""
    is_usual: bool = True
    """Whether the step's sizes are likely to come again, so that it is worth compiling."""
    is_shared: bool = True
    """Whether every rank takes the step at the same point."""


class _Compiled(NamedTuple):
    program: Any
    """A backend's program or, on a GPU, a function that replays the capture."""
    given: Tensors
    recording: bytes


class Steps:
    def __init__(
        self,
        agent: Any,
        rank: Rank,
        device: TorchDevice,
        halted: Tensor,
        parameters: Parameters,
        metrics: Metrics,
    ) -> None:
        """Start with nothing compiled. Once `halted` is set, steps change nothing."""
        self._agent = agent
        self._rank = rank
        self._device = device
        self._halted = halted
        self._parameters = parameters
        self._metrics = metrics
        self.is_enabled = agent.config.fused and (device.is_host or device.capturer is not None)
        self.sees_halts = device.is_host
        """Whether every rank can read `halted` for free, and so leave the other steps out."""
        self._dependencies: Dependencies | None = None
        self._compiled: dict[Hashable, _Compiled] = {}
        self._earlier: dict[Hashable, bytes] = {}
        """Each step's earlier recording, which its next one is expected to equal."""
        self._eager: set[Hashable] = set()
        self._changes: dict[Hashable, int] = {}
        self._warned: set[str] = set()
        self._rounds = 0
        self.eager_steps = 0
        self._next_check = _RECHECK_GROWTH
        if not agent.config.fused:
            self._check_may_be_eager(Obstacle("agent.fused", "is false", "Leave that out"))

    def begin_round(self) -> None:
        self._rounds += 1
        if self._rounds == 1 and self._on_any_rank(not self.is_enabled):
            self.disable("another rank does not capture it")
        if not self.is_enabled:
            return
        # Ranks differ in what they have recorded, so each votes even if it has nothing.
        dependencies = self._dependencies
        if self._on_any_rank(dependencies and not dependencies.fits(self._agent.config)):
            self.clear()
        elif self._rounds >= self._next_check:
            self._next_check *= _RECHECK_GROWTH
            if self._on_any_rank(dependencies and dependencies.ran_users_code):
                self._earlier |= {key: x.recording for key, x in self._compiled.items()}
                self._compiled.clear()
        self._forget_if_stale()

    def clear(self) -> None:
        """Forget what was compiled, since the tensors or the values that it reads have changed."""
        self._compiled.clear()
        self._earlier.clear()
        self._dependencies = None

    def clear_if(self, is_stale: bool) -> None:
        """Forget what was compiled if it is stale on any rank. Every rank must call this."""
        if self._on_any_rank(is_stale):
            self.clear()

    def disable(self, reason: str | None = None) -> None:
        """Run everything eagerly from now on, and say why if there is a `reason`."""
        if self.is_enabled and reason:
            self._warn(f"It is not captured as a CUDA graph, since {reason}")
        self.is_enabled = False
        self.clear()

    def run(self, steps: Sequence[Step], given: Tensors) -> None:
        """Take the steps in turn. Each tensor has an item for each, and `key` keys its noise."""
        taken = 0
        while taken < len(steps) and not (self.sees_halts and self._halted):
            step = steps[taken]
            if step.key in self._compiled and self._device.is_host:
                taken += self._run_programs(steps, given, taken)
                continue
            items = {name: tensor[taken] for name, tensor in given.items()}
            if compiled := self._compiled.get(step.key):
                for name, tensor in compiled.given.items():
                    tensor.copy_(items[name])
                compiled.program()
            elif not self._is_worth_recording(step):
                self._take(step, items)
                if self.is_enabled and step.is_shared:
                    self._forget_if_stale()
            else:
                own = {name: item.clone() for name, item in items.items()}
                (self._compile if self._device.is_host else self._capture)(step, own)
                for name, item in items.items():
                    item.copy_(own[name])
            taken += 1

    def _take(self, step: Step, given: Tensors) -> None:
        self._metrics.drop_pending()  # a failed capture leaves values that were not computed
        self.eager_steps += 1
        step.work(given)
        self._parameters.rebind()

    def _forget_if_stale(self) -> None:
        """Forget what was compiled if a Python value that it may have read has changed."""
        watched = self._dependencies if self._compiled else None
        if changed := self._on_any_rank(
            watched and watched.ran_users_code and watched.changed_value()
        ):
            obstacle = Obstacle(
                self._place(), f"may read {changed}, which keeps changing", KEEP_IN_TORCH
            )
            for key in self._compiled:
                self._note_change(key, obstacle)
            self.clear()

    def _is_worth_recording(self, step: Step) -> bool:
        is_repeated = step.is_usual and (step.is_update or self._device.is_host)
        return self.is_enabled and is_repeated and step.key not in self._eager

    def _run_programs(self, steps: Sequence[Step], given: Tensors, first: int) -> int:
        """Run as many of the steps as are compiled in one burst. Return their number."""
        found = (self._compiled.get(step.key) for step in steps[first:])
        programs = [x.program for x in next(groupby(found, key=bool))[1] if x]
        arrays = {name: tensor.numpy() for name, tensor in given.items()}
        for program in set(programs):
            program.bind(arrays, by_update=True)
        self._rank.backend.run(programs, first)
        return len(programs)

    @collection_paused()
    def _compile(self, step: Step, given: Tensors) -> None:
        """Take the step, and compile it if its recording gives the same results."""
        recorder = self._record(step, given)
        has_users_code = self._dependencies and self._dependencies.ran_users_code
        if (
            self._on_any_rank(has_users_code, step.is_shared)
            and recorder
            and step.key not in self._earlier
        ):
            self._earlier[step.key] = to_bytes(recorder.graph())
            recorder.undo()
            recorder = self._record(step, given)
        if not recorder:
            return
        graph = recorder.graph()
        arrays = {name: tensor.numpy() for name, tensor in recorder.arrays.items()}
        expected = {name: arrays[name].copy() for name in recorder.before}
        recorder.undo()
        program = self._rank.backend.compile(graph, "halted")
        program.bind(arrays | {"halted": self._halted.numpy()})
        self._rank.backend.run([program])
        is_right = all(
            agrees(arrays[k], x, recorder.before[k].numpy()) for k, x in expected.items()
        )
        if not self._on_any_rank(not is_right, step.is_shared):
            self._compiled[step.key] = _Compiled(program, given, self._earlier.pop(step.key, b""))
            return
        for name, values in expected.items():
            arrays[name][...] = values
        fix = "This may be a fault in Rollcast's compiler"
        self._give_up(step.key, Obstacle(self._place(), "gave other results when compiled", fix))

    def _capture(self, step: Step, given: Tensors) -> None:
        """Take the step. After two equal recordings, capture it."""
        capturer = self._device.capturer
        assert capturer
        if (step.key, "checked") not in self._earlier:
            is_second = step.key in self._earlier
            found: list[Recorder | None] = []
            capturer.warm_up(lambda: found.append(self._record(step, given)))
            if found[0]:
                self._earlier[step.key] = to_bytes(found[0].graph())
                self._earlier |= {(step.key, "checked"): b""} if is_second else {}
            return
        del self._earlier[step.key, "checked"]
        kept = {name: tensor.clone() for name, tensor in given.items()}
        problem = None
        try:
            replay = capturer.capture(lambda: self._take(step, kept))
        except RuntimeError as error:
            problem = str(error).partition("\n")[0]
        if problem := self._on_any_rank(problem):
            self.disable(f"its capture failed: {problem}")
            self._take(step, given)
        else:
            self._compiled[step.key] = _Compiled(replay, kept, self._earlier.pop(step.key))
            replay()

    def _record(self, step: Step, given: Tensors) -> Recorder | None:
        """Take the step eagerly. Return its recording, unless it cannot stand for later calls."""
        dependencies = self._dependencies = self._dependencies or Dependencies(
            self._agent, self._parameters.nets.values()
        )
        recorder = Recorder(
            given | {"halted": self._halted}, self._device.device, self._device.is_host
        )
        noise = KeyedNoise(given["key"]) if self._device.is_host else nullcontext()
        # On the CPU, later steps must get the same random numbers whether or not this was recorded.
        seeded = self._device.seeded(0) if self._device.is_host else nullcontext()
        with seeded, dependencies.following(), recorder.recording(), noise:
            self._take(step, given)
        change = dependencies.change
        earlier = None if change or recorder.obstacle else self._earlier.get(step.key)
        if earlier and to_bytes(recorder.graph()) != earlier:
            change = Obstacle(self._place(), "does other work from call to call", KEEP_IN_TORCH)
        obstacle = self._on_any_rank(recorder.obstacle, step.is_shared)
        change = self._on_any_rank(change, step.is_shared)
        if obstacle and not change and self._device.is_host:
            recorder.undo()  # so that the step is taken as its later calls will be
            self._take(step, given)
        if obstacle:
            self._give_up(step.key, change or obstacle)
        elif change:
            self._note_change(step.key, change)
        if change and step.is_shared:
            self._next_check = min(self._next_check, self._rounds + _RECHECK_GROWTH)
            self.clear()
        return None if obstacle or change else recorder

    def _note_change(self, key: Hashable, change: Obstacle) -> None:
        self._changes[key] = self._changes.get(key, 0) + 1
        if self._changes[key] >= _MOST_CHANGES:
            self._give_up(key, change)

    def _give_up(self, key: Hashable, obstacle: Obstacle) -> None:
        self._check_may_be_eager(obstacle)
        self._eager.add(key)
        self._warn(str(obstacle))

    def _check_may_be_eager(self, obstacle: Obstacle) -> None:
        name = self._rank.backend.name
        if not name.startswith(("cpu", "cuda")):
            raise UpdateError(
                f"{name} needs compiled learning. {obstacle}, or set layout.learning=cpu."
            )

    def _warn(self, why: str) -> None:
        if why not in self._warned and self._rank.collective.rank == 0:
            self._warned.add(why)
            log.warning("Part of learning runs in eager torch, which is slower. %s.", why)

    def _place(self) -> str:
        place = self._dependencies and self._dependencies.place_of_users_code
        return place or type(self._agent).__name__

    def _on_any_rank(self, problem: Any, is_shared: bool = True) -> Any:
        """Return this rank's problem or, if only others have one, a stand-in for theirs."""
        collective = self._rank.collective
        is_alone = collective.size == 1 or not is_shared
        if is_alone or not collective.gather(np.array([bool(problem)])).any():
            return problem
        return problem or Obstacle(
            "Another rank", "could not compile it", "See that rank's machine"
        )
