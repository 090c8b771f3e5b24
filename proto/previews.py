"""What a viewer is shown of an environment, and that as a message."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollcast.proto.codec import DTYPES, Message, ProtocolError, numbered

MAX_SIDE = 4096
MAX_PREVIEWS = 64


class Preview(NamedTuple):
    frames: list[np.ndarray]
    """Oldest first: pictures or, on the wire, one JPEG's bytes."""
    rendered: bool
    """Otherwise it is a drawing of the observation."""
    length: int
    total: float
    """The episode's steps and raw return so far."""


def previews_to_message(previews: Sequence[Preview], **fields: object) -> Message:
    rows = [preview[1:] for preview in previews]
    jpegs = numbered("jpeg", [preview.frames[-1] for preview in previews])
    return Message("looked", {"sights": rows, **fields}, jpegs)


def previews_from_message(message: Message) -> list[Preview]:
    previews = []
    for index, row in enumerate(message.field("sights", list)):
        jpeg = message.arrays.get(f"jpeg.{index}")
        match row:
            case [bool(rendered), int(length), float() | int() as total] if (
                jpeg is not None and jpeg.dtype == DTYPES["|u1"] and jpeg.ndim == 1
            ):
                previews.append(Preview([jpeg], rendered, length, float(total)))
            case _:
                raise ProtocolError(
                    f"A sight is [rendered, length, return] and a JPEG's bytes, not {row!r:.60}."
                )
    return previews
