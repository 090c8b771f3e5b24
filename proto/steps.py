"""The result of one step of a group of environments, and its `stepped` message."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.proto.codec import DTYPES, Message, ProtocolError, numbered
from rollcast.proto.plain import from_plain, to_plain
from rollcast.proto.sets import SetError, SetLeaves, with_padding, without_padding
from rollcast.proto.spaces import Leaves
from rollcast.runtime.errors import RollcastError

HINDSIGHT_KEY = "hindsight"
"""The key of a relabelled episode, in the `info` of its last step."""
IDLE_KEY = "autoreset_step"
"""The `info` key that is 1 on a step that only reset its environment. That step is truncated."""
_BOOL = DTYPES["|b1"]
_FLOAT = DTYPES["<f8"]
_NUMBER_TYPES = {int, float, bool}


class Step(NamedTuple):
    """One step of B environments. Those that ended have been reset within it."""

    observation: Leaves
    """[B, ...]. Where an episode ended, the first observation of the next."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observation: Leaves
    """[E, ...], the last observation of each environment that ended; empty if none did."""
    info: dict[str, np.ndarray]
    """The numbers in each `info`, [B], from before any reset. NaN where absent."""
    episodes: Sequence[Sequence[Any]] = ()
    """(environment, return, length) for each real end, untouched by clipping and lost lives."""
    infos: Sequence[dict[str, Any]] = ()
    """If asked for, each environment's whole `info`, from before any reset."""
    reset_infos: Sequence[dict[str, Any]] = ()
    """If `infos` were asked for, the `info` of each reset within the step."""
    info_columns: Mapping[str, list] = {}
    """If asked for, infos that hold only numbers under the same keys, as B numbers for each key."""


def join_leaves(parts: Sequence[Leaves]) -> Leaves:
    """Concatenate several groups' arrays, leaf by leaf. Empty parts are skipped."""
    return tuple(map(np.concatenate, zip(*filter(None, parts), strict=True)))


def join_steps(steps: Sequence[Step]) -> Step:
    """Concatenate the steps of groups of one."""
    reward, terminated, truncated = join_leaves([step[1:4] for step in steps])
    keys = {key: None for step in steps for key in step.info}
    absent = np.full(1, np.nan)
    return Step(
        join_leaves([step.observation for step in steps]),
        reward,
        terminated,
        truncated,
        join_leaves([step.final_observation for step in steps]),
        {key: np.concatenate([step.info.get(key, absent) for step in steps]) for key in keys},
        [(env, *episode[1:]) for env, step in enumerate(steps) for episode in step.episodes],
        [info for step in steps for info in step.infos],
        [info for step in steps for info in step.reset_infos],
    )


def read_leaves(
    message: Message, name: str, leaves: Sequence[Any], rows: int, sets: Sequence[SetLeaves] = ()
) -> Leaves:
    """Return the arrays `name.0`, `name.1` and so on, checked to be `rows` values of each leaf."""
    shapes = [(rows, *leaf.shape) for leaf in leaves]
    for one in sets:
        lengths = message.array(f"{name}.{one.length}", leaves[one.length].dtype, (rows,))
        if lengths.min() < 0:
            raise ProtocolError(f"`{name}.{one.length}` has a Sequence's length that is below 0.")
        try:
            one.check(lengths.max())
        except SetError as error:
            raise RollcastError(f"The environment returned {error}") from None
        for index in one.elements:
            shapes[index] = (int(lengths.sum()), *shapes[index][2:])
    arrays = [message.array(f"{name}.{n}", x.dtype, shapes[n]) for n, x in enumerate(leaves)]
    return with_padding(sets, tuple(arrays)) if sets else tuple(arrays)


def read_infos(message: Message, name: str, rows: int) -> list[dict[str, Any]]:
    """Return the `rows` infos in the field `name`, or [] if the message has none."""
    infos = message.fields.get(name) or []
    if type(infos) is not list or (infos and [*map(type, infos)] != [dict] * rows):
        raise ProtocolError(f"`{name}` must be a list of {rows} maps.")
    return from_plain(infos) if any(infos) else infos


def read_info_columns(fields: Mapping[str, Any], rows: int) -> Mapping[str, list]:
    """Return the field `info_columns`, or {} if there is none."""
    if "info_columns" not in fields:
        return {}
    columns = fields["info_columns"]
    if type(columns) is dict:
        for column in columns.values():
            is_column = type(column) is list and len(column) == rows
            if not (is_column and _NUMBER_TYPES.issuperset(map(type, column))):
                break
        else:
            return columns
    raise ProtocolError(f"`info_columns` must map each name to {rows} numbers.")


def read_relabelled(info: dict[str, Any], length: int) -> dict[str, np.ndarray]:
    """Return the [length, goals] `step`, `reward` and `terminated` in an episode's `info`."""
    given = info.get(HINDSIGHT_KEY)
    arrays = {}
    for name in ("step", "reward", "terminated"):
        array = given.get(name) if isinstance(given, dict) else None
        if not isinstance(array, np.ndarray) or array.ndim != 2 or len(array) != length:
            raise ProtocolError(
                f"The episode's last info has no hindsight `{name}` for each of its {length} steps."
            )
        arrays[name] = array
    if (
        arrays["step"].dtype.kind != "i"
        or arrays["step"].min() < 0
        or arrays["step"].max() >= length
    ):
        raise ProtocolError(f"A hindsight `step` must be an integer from 0 to {length - 1}.")
    return arrays


def step_to_message(step: Step, sets: Sequence[SetLeaves] = ()) -> Message:
    if sets:
        step = step._replace(
            observation=without_padding(sets, step.observation),
            final_observation=without_padding(sets, step.final_observation),
        )
    arrays = numbered("observation", step.observation)
    arrays["reward"] = step.reward
    arrays["terminated"] = step.terminated
    arrays["truncated"] = step.truncated
    arrays |= numbered("final_observation", step.final_observation)
    fields: dict[str, Any] = {"episodes": step.episodes}
    if step.info:
        fields["info"] = list(step.info)
        arrays["info"] = np.array(list(step.info.values()), _FLOAT)
    if step.infos:
        infos = to_plain(step.infos) if any(step.infos) else step.infos
        fields |= {"infos": infos, "reset_infos": to_plain(step.reset_infos)}
    if step.info_columns:
        fields["info_columns"] = step.info_columns
    return Message("stepped", fields, arrays)


def step_from_message(
    message: Message,
    leaves: Sequence[Any],
    size: int,
    next_step: bool = False,
    sets: Sequence[SetLeaves] = (),
) -> Step:
    """Read and check a `stepped` message for `size` environments with these observation leaves."""
    terminated = message.array("terminated", _BOOL, (size,))
    truncated = message.array("truncated", _BOOL, (size,))
    ended = 0 if next_step else len((terminated | truncated).nonzero()[0])
    info: dict[str, np.ndarray] = {}
    if "info" in message.fields:
        keys = [str(key) for key in message.field("info", list)]
        info = dict(zip(keys, message.array("info", _FLOAT, (len(keys), size)), strict=True))
    episodes = message.field("episodes", list)
    for episode in episodes:
        match episode:
            case [int(env), float() | int(), int()] if 0 <= env < size:
                pass
            case _:
                raise ProtocolError(f"An episode is [env, return, length], not {episode!r:.60}.")
    has_infos = "infos" in message.fields
    return Step(
        read_leaves(message, "observation", leaves, size, sets),
        message.array("reward", _FLOAT, (size,)),
        terminated,
        truncated,
        read_leaves(message, "final_observation", leaves, ended, sets) if ended else (),
        info,
        episodes,
        read_infos(message, "infos", size) if has_infos else (),
        read_infos(message, "reset_infos", ended) if has_infos else (),
        read_info_columns(message.fields, size),
    )
