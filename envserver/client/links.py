"""One interface to a group of environments, whether on a server or in this process."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rollcast.envserver.recovery.snapshots import Restoring, Snapshot
from rollcast.proto.connection import Waiting
from rollcast.proto.spaces import Leaves
from rollcast.proto.steps import Step


class Link(Protocol):
    """A handle on one group in one epoch. `seq` is 0 for the reset, and rises by one a request."""

    def set_reset_options(self, options: dict | None) -> None:
        """Remember the options for every later reset, automatic ones too."""

    def reset(self, seeds: Sequence[int]) -> Waiting[Leaves]: ...

    def step(self, action: Leaves, seq: int) -> Waiting[Step]: ...

    def save(self, seq: int) -> Waiting[Snapshot | None]:
        """Return the group's state or, without using up `seq`, None if its server cannot."""

    def restore(self, snapshot: bytes | None, seq: int) -> Waiting[Restoring]:
        """Start to load a snapshot, just after the same reset. Given None, go on with that."""

    def render_frames(self) -> Waiting[list[np.ndarray]]:
        """Return the first environment's frames since the last call, or else its current frame."""

    def close(self) -> None: ...
