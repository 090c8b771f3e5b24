"""The rollout that actors send to learners."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rollcast.proto.frame_stack import push_frame, stack_frames
from rollcast.proto.spaces import Leaves
from rollcast.runtime.errors import RollcastError

STEP_ARRAYS = "age", "reward", "terminated", "truncated"


@dataclass(frozen=True)
class Rollout:
    """T steps of one group's B environments, with raw observations and each frame stored once.

    If `is_on_device`, its frames and what its policy recorded are torch tensors.
    """

    group: int
    version: int
    """The policy version that chose the actions."""
    frames: Leaves
    """[stack + T, B, ...]. Step t acts on the stack that ends at row `stack - 1 + t`."""
    age: np.ndarray
    """[T + 1, B], the steps since each episode began. It is 0 after a fault too."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_frames: Leaves
    """[E, ...], the last frame of each episode that ended, in the order of `np.nonzero(ended)`."""
    recorded: dict[str, np.ndarray]
    """[T, B, ...], whatever the policy chose to record."""
    relabelled: dict[str, np.ndarray] = field(default_factory=dict)
    """Hindsight's [steps, goals] relabellings of each episode in `final_frames`."""
    game_steps: int | None = None
    """For a team's transitions, the steps that this rank's games took to yield them."""

    @property
    def steps(self) -> int:
        """The number of environment steps in this rollout, or of game steps for a team's."""
        return self.reward.size if self.game_steps is None else self.game_steps

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated

    @property
    def is_on_device(self) -> bool:
        return not isinstance(self.frames[0], np.ndarray)

    def info(self, key: str) -> np.ndarray:
        """Return the [T, B] numbers that the steps' `info` had for one of `agent.info_keys`."""
        values = self.recorded.get(f"info.{key}")
        if values is None or not np.isfinite(values).all():
            raise RollcastError(
                f"agent.info_keys has {key!r}, and a step's info had no finite number under that "
                "key. Have the environment give one at every step, such as 0."
            )
        return values

    def observations(self) -> Leaves:
        """Return the [(T + 1) * B, stack, ...] observations, time first.

        The last B follow the last step, so no action was taken on them.
        """
        if len(self.frames[0]) == len(self.age):  # no stacking
            return tuple(leaf.reshape(-1, 1, *leaf.shape[2:]).copy() for leaf in self.frames)
        step, env = np.indices(self.age.shape).reshape(2, -1)
        return self._stacks(step, env)

    def final_observations(self, wanted: np.ndarray) -> Leaves:
        """Return the last observations of the episodes that end at the steps flagged in `wanted`.

        `wanted` is [T, B], and may flag only steps that ended an episode.
        """
        stacks = self._stacks(*np.nonzero(wanted))
        rows = wanted[self.ended]
        pairs = zip(stacks, self.final_frames, strict=True)
        return tuple(push_frame(stack, final[rows]) for stack, final in pairs)

    def _stacks(self, step: np.ndarray, env: np.ndarray) -> Leaves:
        depth = len(self.frames[0]) - len(self.reward)
        age = self.age[step, env]
        return tuple(stack_frames(leaf, step + depth - 1, env, age, depth) for leaf in self.frames)


def merge_time_and_envs(array: np.ndarray) -> np.ndarray:
    """Return [T, B, ...] as [T * B, ...]."""
    return array.reshape(-1, *array.shape[2:])


def without_idle_steps(
    rollout: Rollout, idle: np.ndarray, has_memory: bool, rng: np.random.Generator
) -> Rollout:
    """Replace each `idle` step, which only reset its environment, by a random other.

    `idle` is [T, B]. An idle step lies between two episodes, so the copy becomes a cut-off
    episode of its own: a real transition, which bootstraps from its own next observation.
    """
    if idle.all() or not idle.any():
        return rollout
    starts = ~idle & (rollout.age[:-1] == 0)  # only these were taken with an empty memory
    sources = starts if has_memory and starts.any() else ~idle
    picked = tuple(rng.choice(np.argwhere(sources), np.count_nonzero(idle)).T)

    def filled(array: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[: len(idle)][idle] = array[picked]
        return array

    following = [leaf[1:].copy() for leaf in rollout.frames]
    for leaf, final in zip(following, rollout.final_frames, strict=True):
        leaf[rollout.ended] = final
    terminated = filled(rollout.terminated)
    return replace(
        rollout,
        frames=tuple(map(filled, rollout.frames)),
        final_frames=tuple(filled(leaf)[rollout.ended] for leaf in following),
        reward=filled(rollout.reward),
        terminated=terminated,
        truncated=np.where(idle, ~terminated, rollout.truncated),
        recorded={name: filled(array) for name, array in rollout.recorded.items()},
    )


def concatenate_rollouts(rollouts: Sequence[Rollout]) -> Rollout:
    """Join groups' rollouts into a wider one, with the first's group and the oldest version."""
    if len(rollouts) == 1:
        return rollouts[0]
    by_step = np.argsort(np.concatenate([np.nonzero(r.ended)[0] for r in rollouts]), kind="stable")
    leaves = range(len(rollouts[0].frames))
    return Rollout(
        group=rollouts[0].group,
        version=min(rollout.version for rollout in rollouts),
        frames=tuple(_joined([r.frames[i] for r in rollouts], 1) for i in leaves),
        final_frames=tuple(
            _joined([r.final_frames[i] for r in rollouts], 0)[by_step] for i in leaves
        ),
        recorded={
            name: _joined([r.recorded[name] for r in rollouts], 1) for name in rollouts[0].recorded
        },
        game_steps=None,
        relabelled={},  # only replay reads it, one rollout at a time
        **{
            name: np.concatenate([getattr(r, name) for r in rollouts], axis=1)
            for name in STEP_ARRAYS
        },
    )


def _joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    library = np if isinstance(arrays[0], np.ndarray) else sys.modules["torch"]
    return library.concatenate(arrays, axis=axis)
