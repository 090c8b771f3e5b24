"""The loop of updates that the fused replay learners share."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.fused.synced_optimizer import restore_arrays
from rollcast.agents.learning.metrics import mean_metrics
from rollcast.agents.learning.replay import Transitions
from rollcast.agents.learning.replay_learner import ReplayLearner
from rollcast.proto.spaces import leaf_bytes

if TYPE_CHECKING:
    from rollcast.agents.fused.programs.replay_update import ReplayUpdate

_DRAW_BYTES = 1 << 16
_LAYOUT_SETTINGS = "minibatch", "double", "target_every", "policy_delay", "learn_temperature"
"""The settings that a program is built for. It reads the others anew for each burst."""


class FusedReplayLearner(ReplayLearner):
    _build_program: Callable[[int], ReplayUpdate] | None = None
    _program: ReplayUpdate | None = None
    _layout: tuple[object, ...] = ()

    @abstractmethod
    def learn(
        self, batch: Transitions, weight: np.ndarray, steps: int, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        """Take one update. Return its metrics, and each step's temporal-difference error."""

    def restore(self, state: NamedArrays, steps: int) -> None:
        restore_arrays(self.rank.backend, self.state(), state)
        super().restore(state, steps)

    def run_updates(
        self, count: int, size: int, steps: int, rng: np.random.Generator
    ) -> dict[str, float]:
        config = self.agent.config
        if self._build_program:
            layout = tuple(getattr(config, name, None) for name in _LAYOUT_SETTINGS)
            if self._program is None or layout != self._layout:
                self._program = self._build_program(size)
                self._layout = layout
            return self._run_program(self._program, count, size, steps, rng)

        history = []
        samples = self._samples(count, size, self.priority_beta(steps), rng)
        choices = self.goal_choices(count, size, steps)
        for update in range(count):
            with self.rank.stopwatch("replay sample"):
                slots, weight = next(samples)
                batch = self._read(slots, None if choices is None else choices[update])
            metrics, errors = self.learn(batch, weight, steps, rng)
            history.append(metrics)
            self._update_priorities(slots, errors)
        return mean_metrics(history)

    def use_program(self, build: Callable[[int], ReplayUpdate]) -> None:
        """Learn with the program that `build` makes for a batch size, in place of `learn`."""
        self._build_program = build
        self.update_path = "fused CPU kernels"

    def _run_program(
        self,
        program: ReplayUpdate,
        count: int,
        size: int,
        steps: int,
        rng: np.random.Generator,
    ) -> dict[str, float]:
        """Draw a burst's slots and noise in the order that `learn` would, and read it at once."""
        samples = self._samples(count, size, self.priority_beta(steps), rng)
        choices = self.goal_choices(count, size, steps)
        burst = 1 if self.priorities else program.capacity  # each draw needs the last one's errors
        sums: defaultdict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        for first in range(0, count, burst):
            updates = min(burst, count - first)
            with self.rank.stopwatch("replay sample"):
                slots = np.empty((updates, size), np.int64)
                weights = np.empty((updates, size), np.float32)
                noise = np.empty((updates, *program.noise_shape), np.float32)
                for update in range(updates):
                    slots[update], weights[update] = next(samples)
                    if noise.size:
                        rng.standard_normal(dtype=np.float32, out=noise[update])
                choice = None if choices is None else choices[first : first + updates].ravel()
                batches = self._read(slots.ravel(), choice)
            for name, (total, entries) in program(batches, weights.ravel(), noise, steps).items():
                sums[name] += total
                counts[name] += entries
            self._update_priorities(slots[-1], program.errors)
        return {name: total / counts[name] for name, total in sums.items() if counts[name]}

    def _read(self, slots: np.ndarray, goal_choice: np.ndarray | None) -> Transitions:
        config = self.agent.config
        statistics = self.statistics
        scale = statistics.scale_rewards
        batch = self.replay.read(slots, config.n_step, config.gamma, scale, goal_choice)
        return Transitions(
            statistics.inputs(batch.observation),
            batch.action,
            batch.reward,
            batch.discount,
            statistics.inputs(batch.next_observation),
            self.agent.features.mask(batch.next_observation),
        )

    def _samples(
        self, count: int, size: int, beta: float, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each update's slots and importance weights. Small uniform batches share a draw."""
        if self.priorities:
            yield from (self.priorities.sample(size, rng, beta) for _ in range(count))
            return
        description = self.agent.description
        batch_bytes = size * description.stack * sum(leaf_bytes(description.observation_leaves))
        batches_per_draw = max(1, _DRAW_BYTES // batch_bytes)
        weight = np.ones(size, np.float32)
        for first in range(0, count, batches_per_draw):
            slots = self.replay.sample(size * min(batches_per_draw, count - first), rng)
            yield from ((part, weight) for part in slots.reshape(-1, size))

    def _update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        if self.priorities:
            with self.rank.stopwatch("replay update"):
                self.priorities.update(slots, errors)
