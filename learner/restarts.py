"""Reports a run's faults and recoveries, and counts them against its restart budget."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from rollcast.learner.counters import RunCounters
from rollcast.learner.events import Event, FaultDeduplicator, LoggedKind

MAX_FAULTS_WITHOUT_PROGRESS = 10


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
    """Counts all ranks' faults against the restart limit. `now` is in monotonic seconds."""

    max_restarts: int | None
    """The faults to survive since the run was started or resumed. None allows any with progress."""
    deduplicator: FaultDeduplicator
    log: EventLog
    _used: int = 0
    _first_fault: str = ""
    _failed_at: float | None = None
    """The time of the first fault that the run has yet to recover from."""

    def report(self, events: Iterable[Event], counters: RunCounters, now: float) -> str | None:
        """Log the events and count restarts. Return an error if the run must end."""
        for event in events:
            if event.kind == "fatal":
                return self._with_first_fault(event.text)
            if event.kind == "news":
                announce(self.log, "news", event.text)
                continue
            if event.kind == "repeat":
                self.log.log_message(f"The same step failed again. {event.text}", aloud=False)
                continue
            if self.max_restarts is None and event.streak > MAX_FAULTS_WITHOUT_PROGRESS:
                return self._give_up(
                    event,
                    f"There were {event.streak} faults in a row with no progress between them. "
                    "Put the fault right, or set environment.max_restarts.",
                )
            if not self.deduplicator.is_new(event, counters.rounds):
                # How a server ended says more than the lost connection, which may have come first.
                if event.symptom == "ended":
                    announce(self.log, "cause", event.text)
                else:
                    self.log.log_message(event.text, aloud=False)
                continue
            if not event.is_excused:
                self._used += 1
                self._first_fault = self._first_fault or event.text
            if self.max_restarts is not None and self._used > self.max_restarts:
                return self._give_up(
                    event,
                    f"The run has used its {self.max_restarts} restarts. Put the fault right, or "
                    "raise environment.max_restarts.",
                )
            self._failed_at = self._failed_at or now
            self.log.record_event("fault", event.text)
            counters.restarts += 1
            self.log.log_message(f"Restarting. {event.text}")
        return None

    def all_are_back(self, now: float) -> None:
        """Note that every group and actor is working. After a fault, that is a recovery."""
        if self._failed_at:
            text = f"Recovered in {now - self._failed_at:.1f} s"
            if self.max_restarts is not None:
                text += f", with {self._used} of {self.max_restarts} restarts used"
            self.log.record_event("recovery", f"{text}.")
            self._failed_at = None

    def _give_up(self, last: Event, text: str) -> str:
        self.log.record_event("fault", last.text)
        self.log.log_message(last.text, aloud=False)
        return self._with_first_fault(text)

    def _with_first_fault(self, text: str) -> str:
        return "\nThe first fault was this: ".join(filter(None, [text, self._first_fault]))
