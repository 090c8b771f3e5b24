"""What a viewer is shown of an environment, and that as a message."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollcast.proto.codec import DTYPES, Message, ProtocolError, numbered

MAX_SIDE = 4096
MAX_SIGHTS = 64


class Sight(NamedTuple):
    frames: list[np.ndarray]
    """Oldest first: pictures or, on the wire, one JPEG's bytes."""
    rendered: bool
    """Otherwise it is a drawing of the observation."""
    length: int
    total: float
    """The episode's steps and raw return so far."""


def sights_to_message(sights: Sequence[Sight], **fields: object) -> Message:
    rows = [sight[1:] for sight in sights]
    jpegs = numbered("jpeg", [sight.frames[-1] for sight in sights])
    return Message("looked", {"sights": rows, **fields}, jpegs)


def sights_from_message(message: Message) -> list[Sight]:
    sights = []
    for index, row in enumerate(message.field("sights", list)):
        jpeg = message.arrays.get(f"jpeg.{index}")
        match row:
            case [bool(rendered), int(length), float() | int() as total] if (
                jpeg is not None and jpeg.dtype == DTYPES["|u1"] and jpeg.ndim == 1
            ):
                sights.append(Sight([jpeg], rendered, length, float(total)))
            case _:
                raise ProtocolError(
                    f"A sight is [rendered, length, return] and a JPEG's bytes, not {row!r:.60}."
                )
    return sights
