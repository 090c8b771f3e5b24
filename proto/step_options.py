"""How a client wants a group to behave. An epoch's first reset settles it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollcast.proto.codec import Message, ProtocolError


class StepOptions(NamedTuple):
    next_step: bool = False
    """Reset on the step after an episode's end, as Gymnasium's vector environments do."""
    raw: bool = False
    """No reward is clipped, no lost life ends an episode, and each seed is its environment's."""
    infos: bool = False
    """Send each whole `info`, and not only its numbers."""
    tasks: Sequence[str | int] = ()
    """The environment's task sets or, if it has none, tasks. Each episode is given one task."""
    turns: Sequence[Sequence[int]] = ()
    """For each environment, the places among those tasks that it plays in turn. Else it draws."""

    def to_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}

    @classmethod
    def of(cls, reset: Message, size: int) -> "StepOptions":
        given = Message(
            reset.kind, {**cls._field_defaults, "tasks": [], "turns": [], **reset.fields}
        )
        tasks = given.field("tasks", list)
        turns = given.field("turns", list)
        if not all(type(task) in (str, int) for task in tasks):
            raise ProtocolError("`tasks` must be strings or integers.")
        if len(turns) not in (0, size) or not all(map(_are_places, turns)):
            raise ProtocolError(f"`turns` must be {size} lists, each of 1 or more places.")
        next_step, raw, infos = (given.field(name, bool) for name in cls._fields[:3])
        return cls(next_step, raw, infos, tasks, turns)


DEFAULT_STEP_OPTIONS = StepOptions()


def _are_places(turn: Any) -> bool:
    return type(turn) is list and bool(turn) and all(type(n) is int and n >= 0 for n in turn)
