"""Steps one group of environments with one policy, for both training and evaluation."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.actors.messages import Carry, RolloutStats
from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.common.rollout import Rollout
from rollcast.envserver.client.links import Link
from rollcast.proto.codec import prefixed
from rollcast.proto.connection import Waiting
from rollcast.proto.frame_stack import stack_frames
from rollcast.proto.spaces import Leaves
from rollcast.proto.steps import Step, read_relabelled
from rollcast.runtime.stopwatch import Stopwatch


def reset_group(link: Link, seeds: Sequence[int], stack: int) -> Waiting[Carry]:
    """Reset the environments, and return the carry that their first rollout starts from."""
    observation = yield from link.reset(seeds)
    frames = tuple(np.repeat(leaf[None], stack, axis=0) for leaf in observation)
    return Carry(0, frames, np.zeros(len(seeds), np.int32), {})


def first_context(
    carry: Carry, rng: np.random.Generator | None, place: np.ndarray | None
) -> Context:
    place = np.zeros(len(carry.age)) if place is None else place
    return Context(rng, carry.age, place, dict(carry.memory))


class Collector:
    """Collects one rollout of up to `unroll` steps of any policy, starting from a carry.

    `rng` and `place` are passed to the policy: see `Context`.
    """

    def __init__(
        self,
        link: Link,
        policy: Policy,
        carry: Carry,
        unroll: int,
        rng: np.random.Generator | None,
        place: np.ndarray | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._stopwatch = stopwatch or Stopwatch()
        self._link = link
        self._policy = policy
        self._first_seq = carry.seq + 1
        self._stack = len(carry.frames[0])
        self._envs = np.arange(len(carry.age))
        self._context = first_context(carry, rng, place)
        self._context.simulator = getattr(link, "simulator", None)
        self._context.envs = self._envs
        self._frames = self._make_frames(carry, unroll)
        self._unroll = unroll
        self._taken = 0
        self._finals: list[Leaves] = []
        self._episodes: list[list[Any]] = []
        self._steps_with_info: dict[int, Step] = {}
        self._ages = [carry.age]
        self._steps: list[Step] = []
        self._recorded: list[NamedArrays] = []
        self._actions: list[list[np.ndarray]] = []

    @property
    def taken(self) -> int:
        """The number of steps taken so far."""
        return self._taken

    def collect(self) -> Waiting[None]:
        """Take every step of the rollout."""
        for _ in range(self._unroll):
            yield from self.step()

    def step(self) -> Waiting[Step]:
        """Choose actions, step every environment once, and record the result."""
        t = self._taken
        context = self._context
        with self._stopwatch("inference"):
            action, recorded = self._policy.act(self._observation(t), context)
        self._actions.append([np.array(leaf) for leaf in action])
        step = yield from self._link.step(action, self._first_seq + t)
        for frames, frame in zip(self._frames, step.observation, strict=True):
            frames[self._stack + t] = frame
        context.age = context.age + 1
        if step.final_observation:
            context.age[step.terminated | step.truncated] = 0
        self._ages.append(context.age)
        self._steps.append(step)
        self._recorded.append(recorded)
        self._count(step)
        return step

    def carry(self) -> Carry:
        """Return the state from which the group's next rollout continues."""
        t = self._taken
        frames = tuple(leaf[t : t + self._stack] for leaf in self._frames)
        return Carry(self._first_seq + t - 1, frames, *self._age_and_memory())

    def rollout(self, group: int, version: int) -> Rollout:
        fields = self._frames_and_records() | self._stacked()
        rollout = Rollout(group, version, relabelled=self._relabelled(), **fields)
        with self._stopwatch("inference"):
            rollout.recorded.update(self._policy.review(rollout))
        return rollout

    def actions(self) -> Leaves:
        """Return the [T, B, ...] actions that the environments were given."""
        return tuple(map(np.array, zip(*self._actions, strict=True)))

    def info(self, keys: Sequence[str]) -> NamedArrays:
        """Return these keys' [T, B] numbers, to record. They are NaN where `info` had none."""
        found = {key: np.full((self._taken, len(self._envs)), np.nan, np.float32) for key in keys}
        for t, step in self._steps_with_info.items() if keys else ():
            for key in step.info.keys() & found.keys():
                found[key][t] = step.info[key]
        return prefixed("info", found)

    def stats(self) -> RolloutStats:
        """Return the finished episodes, and the sums of the numbers in `info`."""
        stats = RolloutStats(self._episodes)
        every_step: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        values: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        for step in self._steps_with_info.values():
            for key, numbers in step.info.items():
                every_step[key].append(numbers)
                if step.episodes:
                    values[f"final_info/{key}"].append(numbers[[e[0] for e in step.episodes]])
        for name, parts in ({f"info/{key}": x for key, x in every_step.items()} | values).items():
            numbers = np.concatenate(parts)
            if (finite := numbers[np.isfinite(numbers)]).size:
                stats.sums[name] = [float(finite.sum()), finite.size]
        return stats

    def _make_frames(self, carry: Carry, unroll: int) -> Leaves:
        return tuple(
            np.concatenate([leaf, np.empty((unroll, *leaf.shape[1:]), leaf.dtype)])
            for leaf in carry.frames
        )

    def _count(self, step: Step) -> None:
        """Store a step's final observations, episodes and `info`, and count the step."""
        if step.final_observation:
            self._finals.append(step.final_observation)
        for _, total, length in step.episodes:
            self._episodes.append([self._taken, total, length])
        if step.info:
            self._steps_with_info[self._taken] = step
        self._taken += 1

    def _relabelled(self) -> NamedArrays:
        """Join the hindsight relabellings of the episodes that ended. Only those bring `infos`."""
        episodes = [
            read_relabelled(step.infos[env], age[env] + 1)
            for step, age in zip(self._steps, self._ages, strict=False)
            if step.infos
            for env in np.flatnonzero(step.terminated | step.truncated).tolist()
        ]
        names = episodes[0] if episodes else ()
        return {name: np.concatenate([episode[name] for episode in episodes]) for name in names}

    def _age_and_memory(self) -> tuple[np.ndarray, NamedArrays]:
        return self._context.age, self._context.memory

    def _frames_and_records(self) -> dict[str, Any]:
        final_frames = tuple(
            np.concatenate([frames[0, :0], *(final[index] for final in self._finals)])
            for index, frames in enumerate(self._frames)
        )
        steps = self._recorded
        recorded = {
            name: np.array([x[name] for x in steps]) for name in (steps[0] if steps else ())
        }
        return {"frames": self._frames, "final_frames": final_frames, "recorded": recorded}

    def _stacked(self) -> dict[str, Any]:
        """Return the other fields of a `Rollout` that have a row for each step."""
        steps = self._steps
        return {
            "age": np.array(self._ages),
            "reward": np.array([step.reward for step in steps], np.float32),
            "terminated": np.array([step.terminated for step in steps]),
            "truncated": np.array([step.truncated for step in steps]),
        }

    def _observation(self, t: int) -> Leaves:
        """Return the [B, stack, ...] observation that the policy sees at step `t`."""
        if self._stack == 1:
            return tuple([leaf[t, :, None] for leaf in self._frames])
        row = self._stack - 1 + t
        age = self._context.age
        return tuple(stack_frames(leaf, row, self._envs, age, self._stack) for leaf in self._frames)
