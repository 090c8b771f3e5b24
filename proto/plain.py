"""Any `info` or `options` as data that msgpack can carry, and back."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from rollcast.proto.codec import DTYPES, ProtocolError, view

_ARRAY = 1
_AS_THEY_ARE = {type(None), bool, float, str, bytes}
_UNNESTED = _AS_THEY_ARE | {int}
_WHOLE = range(-(2**63), 2**64)
_DEEPEST = 32


def to_plain(value: Any, depth: int = 0) -> Any:
    """Tuples become lists, keys become text, and what has no plain form becomes its `repr`."""
    if type(value) is dict and _is_flat(value):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _AS_THEY_ARE or (isinstance(value, int) and int(value) in _WHOLE):
        return value
    if isinstance(value, np.ndarray) and value.dtype.str in DTYPES:
        return msgpack.ExtType(
            _ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()])
        )
    if depth < _DEEPEST and isinstance(value, Mapping):
        return {str(key): to_plain(part, depth + 1) for key, part in value.items()}
    if depth < _DEEPEST and isinstance(value, list | tuple):
        return [to_plain(part, depth + 1) for part in value]
    return repr(value)


def _is_flat(value: dict) -> bool:
    """Most `info`s are, and need no walk."""
    for key, part in value.items():
        kind = type(part)
        if type(key) is not str or not (kind in _AS_THEY_ARE or (kind is int and part in _WHOLE)):
            return False
    return True


def from_plain(value: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise ProtocolError(f"An `info` or `options` may be nested {_DEEPEST} deep at most.")
    if type(value) is dict:
        if _UNNESTED.issuperset(map(type, value.values())):
            return value
        return {key: from_plain(part, depth + 1) for key, part in value.items()}
    if type(value) is list:
        return [from_plain(part, depth + 1) for part in value]
    if type(value) is not msgpack.ExtType or value.code != _ARRAY:
        return value
    try:
        dtype, shape, data = msgpack.unpackb(value.data)
        return view(["a value", dtype, shape], data)[1].copy()
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError("An array in a field must be [dtype, shape, bytes].") from None
