"""One interface to a group of environments, whether on a server or in this process."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rollcast.proto.connection import Waiting
from rollcast.proto.spaces import Leaves
from rollcast.proto.steps import Step


class Link(Protocol):
    """A handle on one group in one epoch. `seq` is 0 for the reset, and rises by one each step."""

    def set_reset_options(self, options: dict | None) -> None:
        """Remember the options for every later reset, automatic ones too."""

    def reset(self, seeds: Sequence[int]) -> Waiting[Leaves]: ...

    def step(self, action: Leaves, seq: int) -> Waiting[Step]: ...

    def render_frames(self) -> Waiting[list[np.ndarray]]:
        """Return the first environment's frames since the last call, or else its current frame."""

    def close(self) -> None: ...
