"""What befalls a run, and how much of it counts against the restart budget."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Event(NamedTuple):
    text: str
    kind: Literal["news", "fault", "fatal"]
    server: str = ""
    """Set if the fault was a lost connection to this server, which others may share."""
    symptom: str = ""
    """Which group noticed it, and how."""


@dataclass
class FaultDeduplicator:
    """One death of a server or a worker is one incident, however many groups notice it."""

    window: int
    """The rounds within which every group will have noticed."""
    _latest: dict[str, tuple[int, set[str]]] = field(default_factory=dict)

    def is_new(self, fault: Event, rounds: int) -> bool:
        if not fault.server:
            return True
        began, symptoms = self._latest.get(fault.server, (0, {fault.symptom}))
        if fault.symptom in symptoms or rounds > began + self.window:
            self._latest[fault.server] = rounds, {fault.symptom}
            return True
        symptoms.add(fault.symptom)
        return False
