"""Recognises the parts of an observation that are images."""

from typing import Any, NamedTuple

from gymnasium import spaces

_MIN_LARGE_SIDE = 36  # the smallest that the Nature CNN accepts
_MIN_SMALL_SIDE = 5


class Image(NamedTuple):
    shape: tuple[int, ...]
    """A frame's (channels, height, width)."""
    channels_last: bool
    """Whether the observation's own order is (height, width, channels)."""

    @property
    def is_small(self) -> bool:
        return min(self.shape[1:]) < _MIN_LARGE_SIDE


def image_in(space: Any, small_too: bool) -> Image | None:
    """Return the image that a space holds, or None.

    The channels are the shorter of the first and last axes. A small image may have more channels
    than rows, so one whose first two axes are equal has them last, and else likewise first. A
    small table of floats is no image: its rows are usually objects.
    """
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
        return None
    first, middle, last = (1, *space.shape)[-3:]
    as_first = Image((first, middle, last), False)
    as_last = Image((last, first, middle), True)
    image = as_last if last < first else as_first
    if not image.is_small:
        return image
    if not small_too or (len(space.shape) == 2 and space.dtype.kind == "f"):
        return None
    if len(space.shape) == 3 and middle in (first, last):
        image = as_last if middle == first else as_first
    return image if image.is_small and min(image.shape[1:]) >= _MIN_SMALL_SIDE else None
