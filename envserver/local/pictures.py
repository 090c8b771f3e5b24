"""Draws observations, and converts pictures to and from JPEG.

A picture is a uint8 array of shape [H, W] or [H, W, 3].
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from rollcast.proto.codec import ProtocolError
from rollcast.proto.previews import MAX_NUMBERS, Numbers
from rollcast.proto.spaces import MASK_KEY, leaf_paths

_WIDTH = 320
_HEIGHT = 240
_MAX_ROWS = 12
_MAX_COLUMNS = 3
_MIN_IMAGE_SIDE = 8
_BACKGROUND = (20, 24, 33)
_LABEL = (86, 182, 255)
_RULE = (70, 78, 95)
_TEXT = (225, 230, 240)


def draw_observation(
    leaves: Sequence[np.ndarray], spaces: Sequence[Any], whole_space: Any
) -> tuple[np.ndarray, Numbers | None]:
    """Draw an observation's first image or, if it has none, draw and return its numbers."""
    for leaf, space in zip(leaves, spaces, strict=True):
        if (image := _as_image(leaf)) is not None:
            whole_range = image.dtype == np.uint8 and np.max(getattr(space, "high", 1)) == 255
            return image if whole_range else _stretch_contrast(image), None
    numbers = _labelled_numbers(leaves, whole_space)
    return _table(numbers), numbers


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


def _labelled_numbers(leaves: Sequence[np.ndarray], whole_space: Any) -> Numbers:
    names = [".".join(map(str, path)) for path in leaf_paths(whole_space)]
    names.append(MASK_KEY)  # the name of one more leaf, if there is one
    values = (
        (_label(name, index), float(value))
        for name, leaf in zip(names, leaves, strict=False)
        for index, value in np.ndenumerate(leaf)
    )
    return Numbers(sum(map(np.size, leaves)), list(itertools.islice(values, MAX_NUMBERS)))


def _label(name: str, index: tuple[int, ...]) -> str:
    position = ",".join(map(str, index))
    return f"{name}[{position}]" if name and position else name or position


def _table(numbers: Numbers) -> np.ndarray:
    """Draw as many of the numbers as fit, in columns, each after its label."""
    cells = numbers.as_text()[: _MAX_ROWS * _MAX_COLUMNS]
    has_names = any(len(label) > 3 for label, _ in cells)
    columns = min(math.ceil(len(cells) / _MAX_ROWS) or 1, 2 if has_names else _MAX_COLUMNS)
    if numbers.total > (room := columns * _MAX_ROWS):
        cells[room - 1 :] = [("", f"+{numbers.total - room + 1} more")]
    rows = math.ceil(len(cells) / columns) or 1
    width = _WIDTH // columns
    row_height = min(32, (_HEIGHT - 8) // rows)
    font = cv2.FONT_HERSHEY_SIMPLEX
    scale = 0.4 if columns == _MAX_COLUMNS or has_names else 0.55
    picture = np.full((_HEIGHT, _WIDTH, 3), _BACKGROUND, np.uint8)
    for index, (label, value) in enumerate(cells):
        left = index // rows * width + 6
        baseline = (_HEIGHT - rows * row_height) // 2 + (index % rows + 1) * row_height - 5
        value_left = left + width - 14 - cv2.getTextSize(value, font, scale, 1)[0][0]
        if index >= rows:
            cv2.line(picture, (left - 6, 8), (left - 6, _HEIGHT - 8), _RULE)
        label = ascii(label)[1:-1][-(22 // columns) :]  # the font has only ASCII
        cv2.putText(picture, label, (left, baseline), font, scale, _LABEL, 1, cv2.LINE_AA)
        cv2.putText(picture, value, (value_left, baseline), font, scale, _TEXT, 1, cv2.LINE_AA)
    return picture
