"""Compresses an array with Zstandard, with each byte of its items in a plane of its own.

Neighbouring numbers differ least in their high bytes, which then lie together.
"""

import numpy as np
import zstandard

METHOD = "zstd"
BYTES_PER_S = 50e6
"""The link rate below which compression pays. Compression itself is about ten times as fast."""
_LEAST_BYTES = 256


def compressed(array: np.ndarray) -> bytes | None:
    """Return the array compressed, or None if that would save nothing."""
    if array.nbytes < _LEAST_BYTES:
        return None
    planes = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8).T
    frame = zstandard.compress(np.ascontiguousarray(planes).data, level=1)
    return frame if len(frame) < array.nbytes else None


def expanded(frame: bytes, size: int, itemsize: int) -> bytes:
    """Decompress an array's bytes. Raise ValueError before allocating if they are not `size`."""
    try:
        if (stated := zstandard.frame_content_size(frame)) != size:
            raise ValueError(f"it states {stated:,} bytes, and needs {size:,}")
        planes = zstandard.decompress(frame)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    return np.frombuffer(planes, np.uint8).reshape(itemsize, -1).T.tobytes()
