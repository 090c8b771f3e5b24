"""The events that a run reports, and which of them count against its restart budget."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

LoggedKind = Literal[
    "start", "news", "warning", "fault", "cause", "stall", "recovery", "end", "error"
]
"""The kinds of entry in a run's `events.jsonl`. A `cause` adds to the fault before it."""


class Event(NamedTuple):
    """Something to tell the user. A `fault` may cost a restart, and a `fatal` one ends the run.

    A `repeat` is a fault that came again when its step was tried again. It costs nothing.
    """

    text: str
    kind: Literal["news", "fault", "repeat", "fatal"]
    server: str = ""
    """The env server, or inline groups' actor, that died or was cut off, if the fault is that."""
    symptom: str = ""
    """How the server's fault was noticed, and by which group, such as `lost 3`."""
    is_excused: bool = False
    """Whether a viewer caused the fault, so that it does not count against the restart budget."""
    streak: int = 0
    """The number of faults of the same group, actor or servers since their last rollout."""


@dataclass
class FaultDeduplicator:
    """Counts one death of a server or a worker as one incident, however many groups notice it."""

    window: int
    """The number of rounds within which every group will have noticed."""
    _incidents: dict[str, tuple[int, set[str]]] = field(default_factory=dict)
    """For each server, the round in which its latest incident began, and the symptoms so far."""

    def is_new(self, fault: Event, rounds: int) -> bool:
        """Record a fault seen after `rounds` rounds, and return whether it begins an incident."""
        if not fault.server:
            return True
        if fault.server in self._incidents:
            began, symptoms = self._incidents[fault.server]
            # A symptom can come twice only if the server recovered in between.
            if fault.symptom not in symptoms and rounds <= began + self.window:
                symptoms.add(fault.symptom)
                return False
        self._incidents[fault.server] = (rounds, {fault.symptom})
        return True
