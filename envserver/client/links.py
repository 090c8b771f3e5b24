"""One interface to a group of environments, whether on a server or in this process."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rollcast.envserver.recovery.snapshots import Restoring, Snapshot
from rollcast.proto.connection import Waiting
from rollcast.proto.spaces import Leaves
from rollcast.proto.steps import Step


class Link(Protocol):
    """A handle on one group of environments. `seq` counts requests, from 0 for the reset."""

    def set_reset_options(self, options: dict | None) -> None:
        """Remember the options for every later reset, automatic ones too."""

    def reset(self, seeds: Sequence[int]) -> Waiting[Leaves]: ...

    def step(self, action: Leaves, seq: int) -> Waiting[Step]: ...

    def save(self, seq: int) -> Waiting[Snapshot | None]:
        """Return the group's snapshot or, without using up `seq`, None if its server has none."""

    def restore(self, snapshot: bytes | None, seq: int) -> Waiting[Restoring]:
        """Begin to load a snapshot, just after the same reset. Given None, continue the load."""

    def render_frames(self) -> Waiting[list[np.ndarray]]:
        """Return the first environment's frames since the last call, or else its current frame."""

    def close(self) -> None: ...
