"""Which parts of an observation are images, and the encoder for each."""

from typing import Any, NamedTuple

from gymnasium import spaces

from rollcast.accel.network import Conv, Dense, Encoder

_NATURE = (Conv(32, 8, 4), Conv(64, 4, 2), Conv(64, 3, 1)), (Dense(512, "relu"),)
_SMALL = (Conv(16, 3, 1),), (Dense(128, "relu"),)
"""The network of MinAtar's paper (Young and Tian, 2019)."""
_MIN_LARGE_SIDE = 36  # the smallest that the Nature CNN accepts
_MIN_SMALL_SIDE = 5


class Image(NamedTuple):
    shape: tuple[int, ...]
    """A frame's (channels, height, width)."""
    channels_last: bool
    """Whether the observation has them in another order: (height, width, channels)."""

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


def image_encoder(image: Image, stack: int, scale: float, cnn: str) -> Encoder:
    channels, height, width = image.shape
    shape = stack * channels, height, width
    if image.is_small:
        return Encoder(shape, *_SMALL, scale)
    if cnn == "nature":
        return Encoder(shape, *_NATURE, scale)
    from rollcast.agents.networks.residual import residual_module  # it loads torch

    return Encoder(shape, scale=scale, module=residual_module(shape))
