"""Draws observations, and converts pictures to and from JPEG.

A picture is a uint8 array of shape [H, W] or [H, W, 3].
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from rollcast.proto.codec import ProtocolError

_WIDTH = 320
_HEIGHT = 240
_MAX_BARS = 12
_MIN_IMAGE_SIDE = 8
_BACKGROUND = (20, 24, 33)
_BAR = (86, 182, 255)
_AXIS = (70, 78, 95)
_TEXT = (225, 230, 240)


def picture_of(leaves: Sequence[np.ndarray], spaces: Sequence[Any]) -> np.ndarray:
    """Draw one observation: its first image, or else its numbers."""
    for leaf, space in zip(leaves, spaces, strict=True):
        if (image := _as_image(leaf)) is not None:
            whole_range = image.dtype == np.uint8 and np.max(getattr(space, "high", 1)) == 255
            return image if whole_range else _stretch_contrast(image)
    numbers = np.concatenate([np.ravel(leaf).astype(float) for leaf in leaves])
    if len(numbers) <= _MAX_BARS:
        return _bar_chart(numbers)
    side = int(np.ceil(len(numbers) ** 0.5))
    return _stretch_contrast(np.pad(numbers, (0, side * side - len(numbers))).reshape(side, side))


def resize_to_fit(picture: np.ndarray, side: int) -> np.ndarray:
    """Shrink a picture to fit within `side` pixels. Enlarge a tiny one, which JPEG would smear."""
    longest = max(picture.shape[:2])
    scale = 1.0
    if longest > side:
        scale = side / longest
    elif longest < 64:
        scale = side // longest
    if scale == 1:
        return picture
    size = [max(1, round(n * scale)) for n in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def to_jpeg(picture: np.ndarray, side: int) -> np.ndarray:
    small = resize_to_fit(picture, side)
    pixels = small if small.ndim == 2 else cv2.cvtColor(small, cv2.COLOR_RGB2BGR)
    return np.asarray(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])[1])


def from_jpeg(jpeg: np.ndarray) -> np.ndarray:
    picture = cv2.imdecode(jpeg, cv2.IMREAD_COLOR) if jpeg.size else None
    if picture is None:
        raise ProtocolError("A server sent a picture that is not a JPEG.")
    return cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)


def _as_image(leaf: np.ndarray) -> np.ndarray | None:
    """Return a leaf as [H, W] or [H, W, 3], or None if it does not look like an image."""
    if leaf.ndim == 3:
        leaf = leaf if leaf.shape[2] <= leaf.shape[0] else np.moveaxis(leaf, 0, -1)
        leaf = leaf if leaf.shape[2] == 3 else leaf[..., -1]
    elif leaf.ndim != 2:
        return None
    return np.ascontiguousarray(leaf) if min(leaf.shape[:2]) >= _MIN_IMAGE_SIDE else None


def _stretch_contrast(values: np.ndarray) -> np.ndarray:
    above = values.astype(float) - float(values.min())
    return (255 * above / (above.max() or 1)).astype(np.uint8)


def _bar_chart(numbers: np.ndarray) -> np.ndarray:
    picture = np.full((_HEIGHT, _WIDTH, 3), _BACKGROUND, np.uint8)
    row_height = min(40, (_HEIGHT - 12) // max(1, len(numbers)))
    axis_x = 205
    max_length = 100
    top = (_HEIGHT - row_height * len(numbers)) // 2
    largest = np.abs(numbers).max(initial=1)
    cv2.line(picture, (axis_x, top), (axis_x, _HEIGHT - top), _AXIS)
    for index, number in enumerate(numbers):
        middle = top + row_height * index + row_height // 2
        end = axis_x + round(max_length * number / largest)
        cv2.rectangle(
            picture, (axis_x, middle - row_height // 3), (end, middle + row_height // 3), _BAR, -1
        )
        font = cv2.FONT_HERSHEY_SIMPLEX
        cv2.putText(picture, f"{number:.3g}", (12, middle + 5), font, 0.5, _TEXT, 1, cv2.LINE_AA)
    return picture
