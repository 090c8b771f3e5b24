"""A group's history: the seeds, snapshot and actions that restore it in new environments."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import google_crc32c
import numpy as np

from rollcast.agents.common.rollout import Rollout
from rollcast.proto.spaces import Leaves


def checksum_of(rollout: Rollout) -> int:
    """Return a checksum of all that the environments gave during a rollout."""
    new_frames = [leaf[-len(rollout.reward) :] for leaf in rollout.frames]
    outcomes = rollout.reward, rollout.terminated, rollout.truncated
    checksum = 0
    for array in (*new_frames, *rollout.final_frames, *outcomes):
        checksum = google_crc32c.extend(checksum, np.ascontiguousarray(array))
    return checksum


class Played(NamedTuple):
    """One rollout's actions and reset options, and a checksum of what the environments returned."""

    actions: Leaves
    """The [T, B, ...] actions."""
    reset_options: dict[str, Any] | None
    checksum: int


class Record(NamedTuple):
    """What an actor adds to a group's history with each rollout."""

    played: Played
    snapshot: bytes | None = None
    """The group's state just before the rollout, if one was taken."""
    problem: str = ""
    """Why no snapshot could be taken, if one was due."""


@dataclass(frozen=True)
class History:
    """A group's first reset, its latest snapshot if it has had one, and its rollouts since."""

    seeds: list[int]
    reset_options: dict[str, Any] | None
    snapshot: bytes | None = None
    played: tuple[Played, ...] = ()
    steps: int = 0
    """The steps of one environment in `played`."""
    problem: str = ""
    """Why the latest snapshot that was due could not be taken."""

    @property
    def is_whole(self) -> bool:
        """Whether the history can restore the group. One that grew too long awaits a snapshot."""
        return bool(self.played)

    def after(self, record: Record, max_steps: int) -> Self:
        """Return the history with one more rollout. It keeps about `max_steps` at most."""
        steps = len(record.played.actions[0])
        if record.snapshot:
            fresh: Any = {"snapshot": record.snapshot, "played": (record.played,), "problem": ""}
            return replace(self, steps=steps, **fresh)
        problem = record.problem or self.problem
        if not self.is_whole or self.steps >= max_steps:
            return replace(self, snapshot=None, played=(), steps=0, problem=problem)
        played = (*self.played, record.played)
        return replace(self, played=played, steps=self.steps + steps, problem=problem)

    @classmethod
    def begin(cls, seeds: list[int], first: Record) -> Self:
        played, snapshot, problem = first
        return cls(
            seeds, played.reset_options, snapshot, (played,), len(played.actions[0]), problem
        )

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """Rebuild a history from its `vars`, in which `pack` has made lists of the tuples."""
        played = tuple(Played(tuple(actions), *rest) for actions, *rest in data["played"])
        return replace(cls(**data), played=played)
