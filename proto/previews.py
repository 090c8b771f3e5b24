"""The pictures of environments that a viewer is shown, and their `looked` message."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollcast.proto.codec import DTYPES, Message, ProtocolError, numbered

MAX_SIDE = 4096
MAX_PREVIEWS = 64
MAX_NUMBERS = 512


class Numbers(NamedTuple):
    """The numbers of an observation that has no image in it."""

    total: int
    values: list[tuple[str, float]]
    """The first `MAX_NUMBERS`, each with a label such as `3` or `goal[0]`."""

    def as_text(self) -> list[tuple[str, str]]:
        """Return the labels and values, with whole numbers in full and others to three digits."""
        return [
            (label, f"{x:.0f}" if x % 1 == 0 and abs(x) < 1e9 else f"{x:.3g}")
            for label, x in self.values
        ]


class Preview(NamedTuple):
    """Pictures of one environment, with the progress of its current episode."""

    frames: list[np.ndarray]
    """The pictures, oldest first. On the wire, this is one JPEG's bytes."""
    rendered: bool
    """Whether the frames come from `render`. If not, they are drawn from the observation."""
    length: int
    """The episode's steps so far."""
    episode_return: float
    """The episode's raw return so far."""
    numbers: Numbers | None = None
    """The observation's numbers, if the frames show those, for a page to show as text."""


def previews_to_message(previews: Sequence[Preview], **fields: object) -> Message:
    rows = [(preview.rendered, preview.length, preview.episode_return) for preview in previews]
    jpegs = numbered("jpeg", [preview.frames[-1] for preview in previews])
    if any(preview.numbers for preview in previews):
        fields["numbers"] = [preview.numbers for preview in previews]
    return Message("looked", {"sights": rows, **fields}, jpegs)


def previews_from_message(message: Message) -> list[Preview]:
    previews = []
    all_numbers = message.field("numbers", list) if "numbers" in message.fields else []
    for index, row in enumerate(message.field("sights", list)):
        jpeg = message.arrays.get(f"jpeg.{index}")
        match row:
            case [bool(rendered), int(length), float() | int() as episode_return] if (
                jpeg is not None and jpeg.dtype == DTYPES["|u1"] and jpeg.ndim == 1
            ):
                numbers = read_numbers(all_numbers[index]) if index < len(all_numbers) else None
                previews.append(Preview([jpeg], rendered, length, float(episode_return), numbers))
            case _:
                raise ProtocolError(
                    f"A sight is [rendered, length, return] and a JPEG's bytes, not {row!r:.60}."
                )
    return previews


def read_numbers(data: object) -> Numbers | None:
    """Check one entry of the field `numbers`, and return it."""
    match data:
        case None:
            return None
        case [int(total), list(pairs)] if len(pairs) <= MAX_NUMBERS and all(map(_is_pair, pairs)):
            return Numbers(total, [(label, float(value)) for label, value in pairs])
    raise ProtocolError(f"Numbers are nil or [total, [[label, value], ...]], not {data!r:.60}.")


def _is_pair(data: object) -> bool:
    match data:
        case [str(), float() | int()]:
            return True
    return False
