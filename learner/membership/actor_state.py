"""What a rank knows about each of its actors, and how it divides its groups among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class ActorState:
    """One actor as its rank sees it: either started by the rank, or a guest started by a user."""

    number: int
    """Unique in the whole run."""
    token: str | None = None
    """The secret by which an actor that the rank started identifies itself when it joins."""
    guest_host: str = ""
    """A guest's host name. Empty for an actor that the rank started."""
    peer: bytes | None = None
    """The actor's identity on the rank's socket, or None until it has joined."""
    last_heard: float = 0.0
    leaving: bool = False
    collecting: set[int] = field(default_factory=set)
    """The groups whose credits the actor holds."""
    versions: set[int] = field(default_factory=set)
    """The policy versions whose weights the actor already has."""

    @property
    def is_guest(self) -> bool:
        return bool(self.guest_host)

    @property
    def name(self) -> str:
        return f"Actor {self.number}" + (f" on {self.guest_host}" if self.is_guest else "")

    @property
    def state(self) -> str:
        if self.peer is None:
            return "starting"
        if self.leaving:
            return "leaving"
        return "collecting" if self.collecting else "waiting"


def assign_groups(groups: Sequence[int], actors: Sequence[ActorState]) -> dict[int, ActorState]:
    """Assign the groups round-robin, guests first, since they take work off the learner's cores."""
    staying = [actor for actor in actors if not actor.leaving]
    staying.sort(key=lambda actor: not actor.is_guest)
    return {group: staying[turn % len(staying)] for turn, group in enumerate(groups)}
