"""Reports a run's faults and recoveries, and counts them against its restart budget."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from rollcast.learner.counters import RunCounters
from rollcast.learner.events import Event, FaultDeduplicator, LoggedKind


class EventLog(Protocol):
    def log_message(self, text: str, aloud: bool = True) -> None:
        """Write a line to the log and, if `aloud`, to the terminal."""

    def record_event(self, kind: LoggedKind, text: str) -> None:
        """Add to the run's list of events, which the viewer shows."""


def announce(log: EventLog, kind: LoggedKind, text: str) -> None:
    log.log_message(text)
    log.record_event(kind, text)


@dataclass
class RestartBudget:
    """Every rank has one, and gives it the events of all ranks. `now` is in monotonic seconds."""

    max_restarts: int
    """The faults to survive. The count begins again when a run is resumed."""
    deduplicator: FaultDeduplicator
    log: EventLog
    _faults: list[str] = field(default_factory=list)
    _failed_at: float | None = None
    """When the first fault came from which the run has yet to recover."""

    def report(self, events: Iterable[Event], counters: RunCounters, now: float) -> str | None:
        """Log the events and count restarts. Return an error if the run must end."""
        for event in events:
            if event.kind == "fatal":
                return self._with_first_fault(event.text)
            if event.kind == "news":
                announce(self.log, "news", event.text)
                continue
            if not self.deduplicator.is_new(event, counters.rounds):
                # How a server ended says more than the lost connection, which may have come first.
                if event.symptom == "ended":
                    announce(self.log, "cause", event.text)
                else:
                    self.log.log_message(event.text, aloud=False)
                continue
            if not event.is_excused:
                self._faults.append(event.text)
            self._failed_at = self._failed_at or now
            self.log.record_event("fault", event.text)
            if len(self._faults) > self.max_restarts:
                self.log.log_message(event.text, aloud=False)
                return self._with_first_fault(
                    f"The run has used its {self.max_restarts} restarts. Put the fault right, or "
                    "raise environment.max_restarts."
                )
            counters.restarts += 1
            self.log.log_message(f"Restarting. {event.text}")
        return None

    def all_are_back(self, now: float) -> None:
        """Note that every group and actor is working. After a fault, that is a recovery."""
        if self._failed_at:
            self.log.record_event(
                "recovery",
                f"Recovered in {now - self._failed_at:.1f} s, with {len(self._faults)} of "
                f"{self.max_restarts} restarts used.",
            )
            self._failed_at = None

    def _with_first_fault(self, text: str) -> str:
        return "\nThe first fault was this: ".join([text, *self._faults[:1]])
