"""Lays out a group's actions and steps in a block of shared memory.

The peer can write to the block at any time, so a reader copies each value out before checking it.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from rollcast.proto.codec import DTYPES, Message, ProtocolError, unpack_map
from rollcast.proto.description import Description
from rollcast.proto.plain import to_plain
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step, read_info_columns, read_infos

_ALIGNMENT = 64
_EXTRA_BYTES = 64 << 10
_EXTRA_BYTES_PER_ENV = 1 << 10
_EPISODE = struct.Struct("<qdq")
_FLOAT = DTYPES["<f8"]

_Part = tuple[tuple[int, ...], np.dtype]


def _parts(description: Description, size: int) -> list[_Part]:
    """Return the shape and dtype of each part of the block, in order."""
    leaves = description.action_leaves + 2 * description.observation_leaves
    return [
        *(((size, *leaf.shape), leaf.dtype) for leaf in leaves),
        ((size,), _FLOAT),
        ((size,), DTYPES["|b1"]),
        ((size,), DTYPES["|b1"]),
        ((size * _EPISODE.size,), DTYPES["|u1"]),
        ((_EXTRA_BYTES + size * _EXTRA_BYTES_PER_ENV,), DTYPES["|u1"]),
    ]


def _offsets(parts: Sequence[_Part]) -> list[int]:
    """Return where each part starts, and then where the last one ends."""
    offsets = [0]
    for shape, dtype in parts:
        lines = math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT)
        offsets.append(offsets[-1] + lines * _ALIGNMENT)
    return offsets


def block_bytes(description: Description, size: int) -> int:
    return _offsets(_parts(description, size))[-1]


class StepBlock:
    """Reads and writes one group's actions and steps, in a buffer of `block_bytes`."""

    def __init__(
        self, buffer: Any, description: Description, size: int, step_options: StepOptions
    ) -> None:
        parts = _parts(description, size)
        views = (
            np.ndarray(shape, dtype, buffer, offset)
            for (shape, dtype), offset in zip(parts, _offsets(parts), strict=False)
        )
        self._action = [next(views) for _ in description.action_leaves]
        self._observation = [next(views) for _ in description.observation_leaves]
        self._final_observation = [next(views) for _ in description.observation_leaves]
        self._reward = next(views)
        self._terminated = next(views)
        self._truncated = next(views)
        self._episodes = next(views).data
        self._extras = next(views).data
        self._size = size
        self._next_step = step_options.next_step
        self._has_infos = step_options.infos
        self._no_flags = bytes(size)

    def write_action(self, action: Leaves) -> bool:
        """Store the actions. Return False if they do not have their spaces' shapes and dtypes."""
        if len(action) != len(self._action):
            return False
        for index, view in enumerate(self._action):
            leaf = action[index]
            if leaf.shape != view.shape or leaf.dtype != view.dtype:
                return False
            view[...] = leaf
        return True

    def read_action(self) -> Leaves:
        return tuple([view.copy() for view in self._action])

    def write_step(self, step: Step) -> tuple[int, int] | None:
        """Store a step. Return its episodes' count and its extras' bytes, or None if too large."""
        extras = b""
        if step.info or step.info_columns or any(step.infos) or any(step.reset_infos):
            try:
                extras = _pack_extras(step)
            except UnicodeEncodeError:  # a whole message can escape the text
                return None
            if len(extras) > len(self._extras):
                return None
            self._extras[: len(extras)] = extras
        for index, view in enumerate(self._observation):
            view[...] = step.observation[index]
        self._reward[...] = step.reward
        self._terminated[...] = step.terminated
        self._truncated[...] = step.truncated
        if step.final_observation:
            for view, leaf in zip(self._final_observation, step.final_observation, strict=False):
                view[: len(leaf)] = leaf
        for index, episode in enumerate(step.episodes):
            _EPISODE.pack_into(self._episodes, index * _EPISODE.size, *episode)
        return len(step.episodes), len(extras)

    def read_step(self, episodes: int, extra_bytes: int) -> Step:
        """Return a copy of the step that `write_step` stored, given the two counts it returned."""
        terminated = self._terminated.copy()
        truncated = self._truncated.copy()
        ended = 0
        final: Leaves = ()
        if not (self._next_step or terminated.tobytes() == truncated.tobytes() == self._no_flags):
            ended = len((terminated | truncated).nonzero()[0])
            final = tuple([view[:ended].copy() for view in self._final_observation])
        if extra_bytes:
            info, infos, reset_infos, columns = self._read_extras(extra_bytes, ended)
        else:
            info = {}
            infos = [{} for _ in range(self._size)] if self._has_infos else []
            reset_infos = [{} for _ in range(ended)] if self._has_infos else []
            columns = {}
        return Step(
            tuple([view.copy() for view in self._observation]),
            self._reward.copy(),
            terminated,
            truncated,
            final,
            info,
            self._read_episodes(episodes) if episodes else (),
            infos,
            reset_infos,
            columns,
        )

    def _read_episodes(self, count: int) -> list[tuple[int, float, int]]:
        if count > self._size:
            raise ProtocolError(f"{self._size} environments cannot end {count} episodes at once.")
        episodes = list(_EPISODE.iter_unpack(self._episodes[: count * _EPISODE.size]))
        for episode in episodes:
            if not 0 <= episode[0] < self._size:
                raise ProtocolError(f"An episode is of environment {episode[0]}, of {self._size}.")
        return episodes

    def _read_extras(self, count: int, ended: int) -> tuple[dict, list, list, Mapping[str, list]]:
        """Return a step's `info`, `infos`, `reset_infos` and `info_columns`."""
        if count > len(self._extras):
            raise ProtocolError(f"A step's extras take {len(self._extras):,} bytes at most.")
        fields = unpack_map(bytes(self._extras[:count]))
        if columns := read_info_columns(fields, self._size):
            return {}, [], [], columns
        extras = Message("stepped", fields)
        info: dict[str, np.ndarray] = {}
        if "info" in fields:
            keys = extras.field("info", list)
            values = extras.field("info_values", bytes)
            if len(values) != len(keys) * self._size * _FLOAT.itemsize:
                raise ProtocolError(f"`info_values` must hold {self._size} numbers for each name.")
            rows = np.ndarray((len(keys), self._size), _FLOAT, values)
            info = dict(zip(map(str, keys), rows, strict=True))
        infos = read_infos(extras, "infos", self._size)
        return info, infos, read_infos(extras, "reset_infos", ended), {}


def _pack_extras(step: Step) -> bytes:
    """Return the parts of a step that have no fixed size, as msgpack."""
    extras: dict[str, Any] = {}
    if step.info:
        extras["info"] = list(step.info)
        extras["info_values"] = np.array(list(step.info.values()), _FLOAT).tobytes()
    if step.infos:
        extras["infos"] = to_plain(step.infos)
        extras["reset_infos"] = to_plain(step.reset_infos)
    if step.info_columns:
        extras["info_columns"] = step.info_columns
    return msgpack.packb(extras, buf_size=_EXTRA_BYTES_PER_ENV)
