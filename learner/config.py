"""The `training`, `testing` and `checkpoint` sections."""

from pydantic import PositiveFloat, PositiveInt

from rollcast.runtime.config import OneOrMore, Section

_USUAL_INTERVAL = 100_000

Tasks = OneOrMore[int | str]
"""Names or patterns of the environment's task sets or, if it has none, tasks."""


class EpisodesConfig(Section):
    episodes: PositiveInt = 100
    tasks: Tasks = []
    """If there are any, each is played `episodes_per_task` times instead."""
    episodes_per_task: PositiveInt = 1
    max_tasks: PositiveInt | None = None
    """From each set."""
    stochastic: bool = False


class TestingConfig(EpisodesConfig):
    after_training: bool = False


class ValidationConfig(EpisodesConfig):
    episodes: PositiveInt = 10
    every_steps: PositiveInt | None = None
    """None turns validation off, unless it has tasks."""
    servers: OneOrMore[str] = []
    """For a run that cannot make its environment. They must not be the run's own."""

    @property
    def interval(self) -> int | None:
        return self.every_steps or (_USUAL_INTERVAL if self.tasks else None)


class TrainingConfig(Section):
    """A run stops at the first of the limits that it reaches. None turns one off."""

    steps: PositiveInt | None = 1_000_000
    episodes: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    target_return: float | None = None
    """For the mean over the last 100 episodes, once there have been 100."""
    tasks: Tasks = []
    validation: ValidationConfig = ValidationConfig()


class CheckpointConfig(Section):
    every_s: PositiveFloat | None = 300.0
    """None saves only at the end."""
    keep: PositiveInt = 3
    replay: bool = True
    """Whether replay is saved with the newest checkpoint, and read back on a resume."""
