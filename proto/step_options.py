"""The options that a client sets for a group, in the first reset of each epoch."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.spaces import MAX_SET_SIZE

Strategy = Literal["future", "final", "episode"]
"""The ways in which hindsight replay can choose goals."""
MAX_GOALS = 64
MAX_RECOVERY_STEPS = 10_000_000


class StepOptions(NamedTuple):
    """How a group resets, what it reports and which tasks it plays."""

    next_step: bool = False
    """Reset on the step after an episode's end, as Gymnasium's vector environments do."""
    raw: bool = False
    """Clip no reward, end no episode at a lost life, and give each environment its own seed."""
    infos: bool = False
    """Send each whole `info`, and not only its numbers."""
    tasks: Sequence[str | int] = ()
    """Names of task sets, or the tasks themselves if there are no sets. An episode plays one."""
    turns: Sequence[Sequence[int]] = ()
    """For each environment, the indices of the tasks to play in order. If empty, they are drawn."""
    info_columns: bool = False
    """With `raw` and `infos`, a step may have `info_columns` in place of `infos` and `info`."""
    hindsight: Sequence[Any] = ()
    """With `infos`, a strategy and a number of goals with which to relabel each episode."""
    recovery_steps: int = 0
    """If above 0, the group can be saved, and keeps episodes of up to this many steps for that."""
    max_set_size: int = 0
    """The most elements that a Sequence may have. 0 is the protocol's own limit."""
    idle_steps: bool = False
    """Let a vector that resets only on the next step do so, and flag that step in `info`."""

    def to_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}

    @classmethod
    def from_message(cls, reset: Message, size: int) -> "StepOptions":
        """Read and check the options in a `reset` request for a group of `size` environments."""
        lists: dict[str, Any] = {"tasks": [], "turns": [], "hindsight": []}
        defaults = cls._field_defaults | lists
        given = Message(reset.kind, {**defaults, **reset.fields})
        options = cls(**{name: given.field(name, type(x)) for name, x in defaults.items()})
        _check_hindsight(options.hindsight)
        if not 0 <= options.recovery_steps <= MAX_RECOVERY_STEPS:
            raise ProtocolError(f"`recovery_steps` must be from 0 to {MAX_RECOVERY_STEPS:,}.")
        if not 0 <= options.max_set_size <= MAX_SET_SIZE:
            raise ProtocolError(f"`max_set_size` must be from 0 to {MAX_SET_SIZE:,}.")
        if not all(type(task) in (str, int) for task in options.tasks):
            raise ProtocolError("`tasks` must be strings or integers.")
        if len(options.turns) not in (0, size) or not all(map(_is_index_list, options.turns)):
            raise ProtocolError(f"`turns` must be {size} lists, each of 1 or more places.")
        return options


DEFAULT_STEP_OPTIONS = StepOptions()


def _is_index_list(turn: Any) -> bool:
    return type(turn) is list and bool(turn) and all(type(n) is int and n >= 0 for n in turn)


def _check_hindsight(option: Sequence[Any]) -> None:
    match option:
        case []:
            return
        case [str(name), int(goals)] if name in get_args(Strategy) and 1 <= goals <= MAX_GOALS:
            return
    raise ProtocolError(f"`hindsight` must be [strategy, goals], with 1 to {MAX_GOALS} goals.")
