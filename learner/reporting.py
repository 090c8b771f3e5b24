"""The interfaces through which the training loop reports rounds, validations and its end."""

from typing import Any, Literal, NamedTuple, Protocol

from rollcast.learner.counters import Episode, RunCounters
from rollcast.learner.restarts import EventLog

Activity = Literal["waiting", "learning", "saving", "validating", "finishing"]


class Round(NamedTuple):
    """What all the ranks report about one round, for the logs."""

    metrics: dict[str, float]
    """The learner's metrics, averaged over the ranks."""
    episodes: list[Episode]
    info: list[dict[str, list[float]]]
    """Each group's [total, count] of the numbers in `info`."""
    times: list[tuple[str, dict[str, Any]]]
    """Each process's name, with the times that its stopwatch has counted."""


class Reporter(EventLog, Protocol):
    """Receives the training loop's logs, metrics and status."""

    def round(self, counters: RunCounters, latest: Round) -> None:
        """Record a finished round."""

    def log_values(self, values: dict[str, float]) -> None:
        """Add a callback's numbers to the next row of metrics."""

    def report_status(self, ranks: list[dict[str, Any]]) -> None:
        """Record the present state of every rank and its actors."""

    def report_activity(self, activity: Activity) -> None:
        """Record what this rank does from now on."""


class Validator(Protocol):
    def __call__(self, counters: RunCounters) -> None:
        """Start to score the checkpoint that was just saved."""

    def take_result(self) -> dict[str, Any] | None:
        """Wait for that score, and return it if there is a new one."""


class Outcome(NamedTuple):
    """How a run ended."""

    reason: str
    error: str | None = None
    signal: int = 0
    rounds: int = 0
    """The rounds since the run was started or resumed."""
    saves: bool = True
