"""The `training` and `checkpoint` sections."""

from pydantic import PositiveFloat, PositiveInt

from rollcast.runtime.config import Section


class TrainingConfig(Section):
    """A run stops at the first of these that it reaches. None turns one off."""

    steps: PositiveInt | None = 1_000_000
    episodes: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    target_return: float | None = None
    """For the mean over the last 100 episodes, once there have been 100."""


class CheckpointConfig(Section):
    every_s: PositiveFloat | None = 300.0
    """None saves only at the end."""
    keep: PositiveInt = 3
    replay: bool = True
    """Whether replay is saved with the newest checkpoint, and read back on a resume."""
