"""Converts an `info` or `options` value to plain data that msgpack can carry, and back."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from rollcast.proto.codec import DTYPES, ProtocolError, array_from_frame

_ARRAY_EXTENSION = 1
_PLAIN_TYPES = {type(None), bool, float, str, bytes}
_SCALAR_TYPES = _PLAIN_TYPES | {int}
_MSGPACK_INTS = range(-(2**63), 2**64)
_MAX_DEPTH = 32


def to_plain(value: Any, depth: int = 0) -> Any:
    """Return `value` as data that msgpack can carry.

    Tuples become lists, keys become strings, arrays become a msgpack extension, and any other
    object becomes its `repr`.
    """
    if type(value) is dict and _is_flat(value):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _PLAIN_TYPES or (isinstance(value, int) and int(value) in _MSGPACK_INTS):
        return value
    if isinstance(value, np.ndarray) and value.dtype.str in DTYPES:
        return msgpack.ExtType(
            _ARRAY_EXTENSION, msgpack.packb([value.dtype.str, value.shape, value.tobytes()])
        )
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        return {str(key): to_plain(part, depth + 1) for key, part in value.items()}
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [to_plain(part, depth + 1) for part in value]
    return repr(value)


def _is_flat(value: dict) -> bool:
    """Return whether a dict is already plain and holds only scalars, as most `info`s do."""
    for key, part in value.items():
        kind = type(part)
        is_scalar = kind in _PLAIN_TYPES or (kind is int and part in _MSGPACK_INTS)
        if type(key) is not str or not is_scalar:
            return False
    return True


def from_plain(value: Any, depth: int = 0) -> Any:
    """Restore the arrays in a value that `to_plain` made."""
    if depth > _MAX_DEPTH:
        raise ProtocolError(f"An `info` or `options` may be nested {_MAX_DEPTH} deep at most.")
    if type(value) is dict:
        if _SCALAR_TYPES.issuperset(map(type, value.values())):
            return value
        return {key: from_plain(part, depth + 1) for key, part in value.items()}
    if type(value) is list:
        return [from_plain(part, depth + 1) for part in value]
    if type(value) is not msgpack.ExtType or value.code != _ARRAY_EXTENSION:
        return value
    try:
        dtype, shape, data = msgpack.unpackb(value.data)
        return array_from_frame(["a value", dtype, shape], data)[1].copy()
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError("An array in a field must be [dtype, shape, bytes].") from None
