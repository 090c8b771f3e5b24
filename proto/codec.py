"""Encodes a message as frames: a version byte, a msgpack header, then one frame per array.

Decoded arrays are views of the received frames, made only after their sizes and dtypes have been
checked. Only a compressed one takes new memory, and within a limit. Nothing is pickled.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgpack
import numpy as np

from rollcast.proto.network import compression
from rollcast.proto.text import escape_surrogates
from rollcast.runtime.errors import RollcastError

VERSION = 1
MAX_HEADER_BYTES = 16 << 20
MAX_ARRAY_BYTES = 1 << 30
MAX_EXPANDED_BYTES = 256 << 20
"""The limit on the total size of one message's compressed arrays, once expanded."""
MAX_ARRAYS = 1024
MAX_DIMENSIONS = 16
_SMALL_BYTES = 4096

DTYPES = {
    name: np.dtype(name)
    for name in ("|b1", "|i1", "<i2", "<i4", "<i8", "|u1", "<u2", "<u4", "<u8", "<f2", "<f4", "<f8")
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_VERSION_FRAME = bytes([VERSION])

T = TypeVar("T")
_Layout = tuple[str, tuple[int, ...], np.dtype, int]
"""An array's name, shape, dtype and bytes."""


class ProtocolError(RollcastError):
    """A message that breaks the protocol."""


class Message(NamedTuple):
    """A request or a reply: its kind, its msgpack fields and its named arrays."""

    kind: str
    fields: Mapping[str, Any] = {}
    arrays: Mapping[str, np.ndarray] = {}

    def field(self, name: str, kind: type[T]) -> T:
        """Return a field. Raise ProtocolError if it is missing or not exactly of type `kind`."""
        value = self.fields.get(name)
        if type(value) is not kind:
            raise ProtocolError(
                f"A {self.kind!r:.40} message needs the field {name!r} as {kind.__name__}, "
                f"not {value!r:.60}."
            )
        return value

    def array(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """Return an array. Raise ProtocolError if it is missing or has another dtype or shape."""
        array = self.arrays.get(name)
        if array is None or array.dtype != dtype or array.shape != shape:
            found = "it has none" if array is None else f"not {array.dtype} {array.shape}"
            raise ProtocolError(
                f"A {self.kind!r:.40} message needs the array {name!r} as {dtype} {shape}, {found}."
            )
        return array


def encode(message: Message, request_id: int = 0, compress: bool = False) -> list[Any]:
    """Return the message's frames, each as bytes or a contiguous array."""
    specs = []
    buffers: list[Any] = []
    for name, array in message.arrays.items():
        if array.nbytes > MAX_ARRAY_BYTES:
            raise ProtocolError(
                f"The array {name!r} takes {array.nbytes:,} bytes, and the limit is "
                f"{MAX_ARRAY_BYTES:,}. Lower environment.group_size or agent.unroll."
            )
        specs.append((name, _DTYPE_NAMES[array.dtype], array.shape))
        # Bytes are quicker to send than an array, until copying them costs more.
        small = array.nbytes <= _SMALL_BYTES
        buffers.append(array.tobytes() if small else np.ascontiguousarray(array))
    header = {"kind": message.kind, "id": request_id, **message.fields, "arrays": specs}
    if compress and (places := _compress(list(message.arrays.values()), buffers)):
        header[compression.METHOD] = places
    try:
        packed = msgpack.packb(header, buf_size=_SMALL_BYTES)
    except UnicodeEncodeError:  # searching every header for surrogates would slow each step
        packed = msgpack.packb(escape_surrogates(header))
    return [_VERSION_FRAME, packed, *buffers]


def decode(frames: Sequence[bytes]) -> Message:
    """Return the message, with read-only arrays and its request id as the field `id`."""
    if len(frames) < 2 or len(frames[0]) != 1:
        raise ProtocolError("A message starts with a one-byte version frame and a header frame.")
    if frames[0] != _VERSION_FRAME:
        raise ProtocolError(
            f"The peer speaks protocol version {frames[0][0]}, and this release speaks {VERSION}. "
            "Upgrade the older of the two."
        )
    if len(frames[1]) > MAX_HEADER_BYTES:
        raise ProtocolError(f"The header is over the limit of {MAX_HEADER_BYTES:,} bytes.")
    header = unpack_map(frames[1])
    if type(header.get("kind")) is not str:
        raise ProtocolError("The header must be a map with a `kind` string.")
    if type(header.setdefault("id", 0)) is not int:
        raise ProtocolError("The header's `id` must be an integer.")
    specs = header.pop("arrays", [])
    if type(specs) is not list or len(specs) != len(frames) - 2 or len(specs) > MAX_ARRAYS:
        raise ProtocolError(
            f"`arrays` must list the {len(frames) - 2} frames after the header, "
            f"up to a limit of {MAX_ARRAYS}."
        )
    # Every step of a group lists the same few arrays, so a short list is checked only once.
    is_short = len(frames[1]) <= _SMALL_BYTES
    layouts: Iterable[_Layout] = (
        _known_layouts(msgpack.packb(specs, buf_size=256)) if is_short else map(_layout, specs)
    )
    if compression.METHOD in header:
        layouts = list(layouts)
        frames = [*frames[:2], *_expand(header.pop(compression.METHOD), layouts, frames[2:])]
    arrays = {}
    for (name, shape, dtype, size), frame in zip(layouts, frames[2:], strict=True):
        if size != len(frame):
            raise _wrong_size(name, size, frame)
        arrays[name] = np.ndarray(shape, dtype, frame)
    return Message(header.pop("kind"), header, arrays)


def _compress(arrays: Sequence[np.ndarray], buffers: list[Any]) -> list[int]:
    """Replace the buffers that compression makes smaller, and return their places."""
    places = []
    room = MAX_EXPANDED_BYTES
    for place, array in enumerate(arrays):
        if array.nbytes <= room and (frame := compression.compressed(array)):
            buffers[place] = frame
            places.append(place)
            room -= array.nbytes
    return places


def _expand(places: Any, layouts: list[_Layout], frames: Sequence[bytes]) -> list[bytes]:
    is_list = type(places) is list and all(type(place) is int for place in places)
    if not is_list or sorted(set(places) & set(range(len(frames)))) != places:
        raise ProtocolError(f"`{compression.METHOD}` must list places in `arrays`, in order.")
    if sum(layouts[place][3] for place in places) > MAX_EXPANDED_BYTES:
        raise ProtocolError(f"A message may expand to at most {MAX_EXPANDED_BYTES:,} bytes.")
    whole = list(frames)
    for place in places:
        name, _, dtype, size = layouts[place]
        try:
            whole[place] = compression.expanded(frames[place], size, dtype.itemsize)
        except ValueError as error:
            raise ProtocolError(f"The array {name!r:.40} does not expand: {error}.") from None
    return whole


def unpack_map(packed: bytes) -> dict[str, Any]:
    """Return the msgpack map in `packed`. Raise ProtocolError if it holds anything else."""
    try:
        header = msgpack.unpackb(packed)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"The header is not valid msgpack: {error!r:.200}") from None
    if type(header) is not dict:
        raise ProtocolError("The header must be a map.")
    return header


def is_shape(shape: Any) -> bool:
    """Return whether `shape` is a list of sizes that is within the protocol's limits."""
    if type(shape) is not list or len(shape) > MAX_DIMENSIONS:
        return False
    elements = 1
    for size in shape:
        if type(size) is not int or size < 0:
            return False
        elements *= size or 1
    return elements <= MAX_ARRAY_BYTES


def array_from_frame(spec: Any, frame: bytes) -> tuple[str, np.ndarray]:
    """Check a `[name, dtype, shape]` entry against its frame. Return the name and a view."""
    name, shape, dtype, size = _layout(spec)
    if size != len(frame):
        raise _wrong_size(name, size, frame)
    return name, np.ndarray(shape, dtype, frame)


def _wrong_size(name: str, size: int, frame: bytes) -> ProtocolError:
    return ProtocolError(f"The array {name!r:.40} needs {size:,} bytes, not {len(frame):,}.")


@lru_cache(maxsize=256)
def _known_layouts(packed_specs: bytes) -> list[_Layout]:
    return list(map(_layout, msgpack.unpackb(packed_specs)))


def _layout(spec: Any) -> _Layout:
    if type(spec) is not list or len(spec) != 3 or type(spec[0]) is not str:
        raise ProtocolError(f"An array is listed as [name, dtype, shape], not {spec!r:.100}.")
    name, dtype_name, shape = spec
    dtype = DTYPES.get(dtype_name) if type(dtype_name) is str else None
    if dtype is None:
        raise ProtocolError(f"The dtype {dtype_name!r:.40} is not one of {', '.join(DTYPES)}.")
    if not is_shape(shape):
        raise ProtocolError(f"The shape {shape!r:.100} of {name!r:.40} is invalid or too large.")
    return name, tuple(shape), dtype, math.prod(shape) * dtype.itemsize


def prefixed(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Put `prefix.` before each name, so that the arrays can share a message or a file."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def unprefixed(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Return the arrays whose names start with `prefix.`, without it. This undoes `prefixed`."""
    start = f"{prefix}."
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}


def numbered(prefix: str, arrays: Sequence[T]) -> dict[str, T]:
    """Name a sequence of arrays `prefix.0`, `prefix.1` and so on."""
    return {f"{prefix}.{index}": array for index, array in enumerate(arrays)}
