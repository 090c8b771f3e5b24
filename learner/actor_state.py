"""A rank's actors, and which of them each group's next rollout goes to."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class ActorState:
    number: int
    """The actor's, in the whole run."""
    guest: str = ""
    """The host of an actor that joined by hand. The rank starts the others itself."""
    peer: bytes | None = None
    last_heard: float = 0.0
    leaving: bool = False
    out: set[int] = field(default_factory=set)
    """The groups whose credits it holds."""
    versions: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        return f"Actor {self.number}" + (f" on {self.guest}" if self.guest else "")

    @property
    def state(self) -> str:
        if self.peer is None:
            return "starting"
        return "leaving" if self.leaving else "collecting" if self.out else "waiting"


def assign_groups(groups: Sequence[int], seats: Sequence[ActorState]) -> dict[int, ActorState]:
    """Deal the groups round, guests first, since they take work off the learner's cores."""
    staying = sorted((seat for seat in seats if not seat.leaving), key=lambda seat: not seat.guest)
    return {group: staying[turn % len(staying)] for turn, group in enumerate(groups)}
