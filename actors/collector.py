"""Steps one group of environments with one policy, for both training and evaluation."""

from collections.abc import Sequence

import numpy as np

from rollcast.actors.messages import Carry, RolloutStats
from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.common.rollout import Rollout
from rollcast.envserver.client.links import Link
from rollcast.proto.connection import Waiting
from rollcast.proto.frame_stack import stack_frames
from rollcast.proto.spaces import Leaves
from rollcast.proto.steps import Step
from rollcast.runtime.stopwatch import Stopwatch


def reset_group(link: Link, seeds: Sequence[int], stack: int) -> Waiting[Carry]:
    """Reset the environments, and return the carry that their first rollout starts from."""
    observation = yield from link.reset(seeds)
    frames = tuple(np.repeat(leaf[None], stack, axis=0) for leaf in observation)
    return Carry(0, frames, np.zeros(len(seeds), np.int32), {})


class Collector:
    """Collects one rollout of up to `unroll` steps, starting from a carry.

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
        self._frames = tuple(
            np.concatenate([leaf, np.empty((unroll, *leaf.shape[1:]), leaf.dtype)])
            for leaf in carry.frames
        )
        place = np.zeros(len(carry.age)) if place is None else place
        self._context = Context(rng, carry.age, place, dict(carry.memory))
        self._ages = [carry.age]
        self._steps: list[Step] = []
        self._recorded: list[NamedArrays] = []

    def step(self) -> Waiting[Step]:
        """Choose actions, step every environment once, and record the result."""
        t = len(self._steps)
        context = self._context
        with self._stopwatch("inference"):
            action, recorded = self._policy.act(self._observation(t), context)
        step = yield from self._link.step(action, self._first_seq + t)
        for frames, frame in zip(self._frames, step.observation, strict=True):
            frames[self._stack + t] = frame
        context.age = context.age + 1
        if step.final_observation:
            context.age[step.terminated | step.truncated] = 0
        self._ages.append(context.age)
        self._steps.append(step)
        self._recorded.append(recorded)
        return step

    def carry(self) -> Carry:
        """Return the state from which the group's next rollout continues."""
        t = len(self._steps)
        frames = tuple(leaf[t : t + self._stack] for leaf in self._frames)
        return Carry(self._first_seq + t - 1, frames, self._context.age, self._context.memory)

    def rollout(self, group: int, version: int) -> Rollout:
        """Return the recorded steps as one rollout."""
        steps = self._steps
        finals = [step.final_observation for step in steps if step.final_observation]
        rollout = Rollout(
            group=group,
            version=version,
            frames=self._frames,
            age=np.array(self._ages),
            reward=np.array([step.reward for step in steps], np.float32),
            terminated=np.array([step.terminated for step in steps]),
            truncated=np.array([step.truncated for step in steps]),
            final_frames=tuple(
                np.concatenate([frames[0, :0], *(final[index] for final in finals)])
                for index, frames in enumerate(self._frames)
            ),
            recorded={
                name: np.array([recorded[name] for recorded in self._recorded])
                for name in self._recorded[0]
            },
        )
        with self._stopwatch("inference"):
            rollout.recorded.update(self._policy.review(rollout))
        return rollout

    def stats(self) -> RolloutStats:
        """Return the finished episodes, and the sums of the numbers in `info`."""
        stats = RolloutStats()
        values: dict[str, list[np.ndarray]] = {}
        for t, step in enumerate(self._steps):
            stats.episodes += [[t, total, length] for _, total, length in step.episodes]
            for key, numbers in step.info.items():
                values.setdefault(f"info/{key}", []).append(numbers)
                if step.episodes:
                    last = numbers[[env for env, _, _ in step.episodes]]
                    values.setdefault(f"final_info/{key}", []).append(last)
        for name, parts in values.items():
            numbers = np.concatenate(parts)
            if (finite := numbers[np.isfinite(numbers)]).size:
                stats.sums[name] = [float(finite.sum()), finite.size]
        return stats

    def _observation(self, t: int) -> Leaves:
        """Return the [B, stack, ...] observation that the policy sees at step `t`."""
        if self._stack == 1:
            return tuple([leaf[t, :, None] for leaf in self._frames])
        row = self._stack - 1 + t
        age = self._context.age
        return tuple(stack_frames(leaf, row, self._envs, age, self._stack) for leaf in self._frames)
