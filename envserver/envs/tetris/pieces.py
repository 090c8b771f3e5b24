"""The NES game's pieces and speeds. Orientations are numbered as the ROM numbers them."""

from enum import IntEnum

import numpy as np

from rollcast.runtime.errors import RollcastError

ROWS = 20
COLUMNS = 10
SPAWN_X = 5
ACTIONS = 4 * COLUMNS
"""Action 10 r + c turns the piece clockwise r times, and drops it with its left in column c."""

# Each drawing covers rows -2 to 1 and columns -2 to 1 around the pivot.
_DRAWINGS = """
....  ....  ....  ....  ....  ....  ....  ....  ....  ....
..#.  ..#.  ....  ..#.  ..#.  .#..  ..##  ....  ....  ...#
.###  ..##  .###  .##.  ..#.  .###  ..#.  .###  .##.  ..##
....  ..#.  ..#.  ..#.  .##.  ....  ..#.  ...#  ..##  ..#.

....  ....  ....  ....  ....  ....  ....  ..#.  ....
....  ....  ..#.  ..#.  ....  .##.  ...#  ..#.  ....
.##.  ..##  ..##  ..#.  .###  ..#.  .###  ..#.  ####
.##.  .##.  ...#  ..##  .#..  ..#.  ....  ..#.  ....
"""
CELLS = np.array(
    [
        np.argwhere(np.array([list(row) for row in drawing]) == "#") - 2
        for band in _DRAWINGS.strip().split("\n\n")
        for drawing in zip(*map(str.split, band.splitlines()), strict=True)
    ]
)
"""The offsets of each orientation's four cells from its pivot: [orientation, 4, (dy, dx)]."""
LEFT_EDGES = CELLS[:, :, 1].min(axis=1)

TURNS = np.array(
    [
        [2, 3, 0, 1],  # T
        [7, 4, 5, 6],  # J
        [8, 9, -1, -1],  # Z
        [10, -1, -1, -1],  # O
        [11, 12, -1, -1],  # S
        [14, 15, 16, 13],  # L
        [18, 17, -1, -1],  # I
    ]
)
"""Each piece's orientations, clockwise from the one that it appears in."""
PIECES = len(TURNS)

FRAMES_PER_ROW = np.array(
    [48, 43, 38, 33, 28, 23, 18, 13, 8, 6, *np.repeat([5, 4, 3], 3), *[2] * 10, 1]
)
"""The frames that a piece takes to fall one row, by level. Higher levels use the last entry."""
POINTS = np.array([0, 40, 100, 300, 1200])
"""For clearing 0 to 4 lines at level 0. They are multiplied by one more than the level reached."""


class Button(IntEnum):
    NONE, A, B, RIGHT, LEFT, DOWN = range(6)


def checked_level(level: int) -> int:
    if type(level) is not int or not 0 <= level <= 19:
        raise RollcastError(f"level is {level!r}, and the game's menu offers 0 to 19.")
    return level


def level_after(lines: np.ndarray, start: int) -> np.ndarray:
    """Return the level, which rises every 10 lines after a wait that depends on the first level."""
    first_rise = min(10 * start + 10, max(100, 10 * start - 50))
    return start + np.maximum(0, (lines - first_rise) // 10 + 1)


def piece_of(orientation: int) -> int:
    return int(np.argwhere(orientation == TURNS)[0, 0])


def target(piece: int, action: int) -> tuple[int, int]:
    """Return the orientation and the pivot's column that an action asks for."""
    orientation = int(TURNS[piece, action // COLUMNS])
    return orientation, action % COLUMNS - int(LEFT_EDGES[orientation])


def deal(previous: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the next pieces as the NES does: one of eight, and again on a blank or a repeat."""
    first, second = rng.integers(PIECES + 1, size=(2, len(previous)))
    again = (first == PIECES) | (first == previous)
    return np.where(again, (second + TURNS[previous, 0]) % PIECES, first)
