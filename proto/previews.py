"""The pictures of environments that a viewer is shown, and their `looked` message."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollcast.proto.codec import DTYPES, Message, ProtocolError, numbered

MAX_SIDE = 4096
MAX_PREVIEWS = 64


class Preview(NamedTuple):
    """Pictures of one environment, with the progress of its current episode."""

    frames: list[np.ndarray]
    """Oldest first: pictures or, on the wire, one JPEG's bytes."""
    rendered: bool
    """Whether the frames come from `render`. If not, they are drawn from the observation."""
    length: int
    """The episode's steps so far."""
    episode_return: float
    """The episode's raw return so far."""


def previews_to_message(previews: Sequence[Preview], **fields: object) -> Message:
    rows = [(preview.rendered, preview.length, preview.episode_return) for preview in previews]
    jpegs = numbered("jpeg", [preview.frames[-1] for preview in previews])
    return Message("looked", {"sights": rows, **fields}, jpegs)


def previews_from_message(message: Message) -> list[Preview]:
    previews = []
    for index, row in enumerate(message.field("sights", list)):
        jpeg = message.arrays.get(f"jpeg.{index}")
        match row:
            case [bool(rendered), int(length), float() | int() as episode_return] if (
                jpeg is not None and jpeg.dtype == DTYPES["|u1"] and jpeg.ndim == 1
            ):
                previews.append(Preview([jpeg], rendered, length, float(episode_return)))
            case _:
                raise ProtocolError(
                    f"A sight is [rendered, length, return] and a JPEG's bytes, not {row!r:.60}."
                )
    return previews
