"""Finds, makes and describes placements. A board is 20 rows of bits, the top one first.

A placement is allowed only if the joypad is sure to reach it before gravity intervenes, and if it
leaves the top row empty, where the ROM has bugs. The game ends when none is allowed.
"""

from pathlib import Path
from typing import Any

import numpy as np

from rollcast.envserver.envs.tetris.pieces import (
    ACTIONS,
    CELLS,
    COLUMNS,
    LEFT_EDGES,
    ROWS,
    SPAWN_X,
    TURNS,
)
from rollcast.runtime.installation.jit import njit

TAP_FRAMES = 3
"""A tap is two frames down and one up. The emulator sometimes misses a press of one frame."""
FULL_ROW = 2**COLUMNS - 1
BIT_COUNT = np.array([bits.bit_count() for bits in range(4 << COLUMNS)])
_FILE = Path(__file__)
CACHED: dict[str, Any] = {"cache": True, "uses": [_FILE, _FILE.with_name("pieces.py")]}
HELPER: dict[str, Any] = CACHED | {"error_model": "numpy", "forceinline": True}
"""Numba's options for a small function. Once it is inlined, its arrays' references go uncounted."""

MEASURES = 8
FEATURES = MEASURES + 4
SURFACE = MEASURES + COLUMNS + 1
"""The measures, the heights, and the speed."""


@njit(**HELPER)
def find_tops(board: np.ndarray, tops: np.ndarray) -> None:
    """Write each column's highest filled row, or ROWS."""
    for column in range(COLUMNS):
        tops[column] = ROWS
    for row in range(ROWS - 1, -1, -1):
        if not board[row]:
            break
        for column in range(COLUMNS):
            tops[column] = row if board[row] >> column & 1 else tops[column]


@njit(**HELPER)
def resting_row(tops: np.ndarray, orientation: int, x: int) -> int:
    """Return the pivot's row after a straight drop, or -1 if the piece is through a wall."""
    row = ROWS
    for cell in range(4):
        column = x + CELLS[orientation, cell, 1]
        if not 0 <= column < COLUMNS:
            return -1
        row = min(row, tops[column] - 1 - CELLS[orientation, cell, 0])
    return row


@njit(**HELPER)
def reachable(tops: np.ndarray, piece: int, turns: int, x: int, fallen: np.ndarray) -> bool:
    """Return whether the taps can bring a piece to column `x` and turn it before it lands.

    Each tap shifts and then turns. Three clockwise turns are made as one anticlockwise.
    `fallen` has the rows that the piece has fallen by each tap.
    """
    current_x = SPAWN_X
    turned = 0
    for row in fallen:
        if current_x == x and turned == turns:
            break
        if resting_row(tops, TURNS[piece, turned], current_x) < row:
            return False
        current_x += np.sign(x - current_x)
        if resting_row(tops, TURNS[piece, turned], current_x) < row:
            return False
        turned = turns if turns == 3 else min(turned + 1, turns)
        if resting_row(tops, TURNS[piece, turned], current_x) < row:
            return False
    return True


@njit(**HELPER)
def landing(tops: np.ndarray, piece: int, action: int) -> tuple[int, int, int]:
    """Return an action's orientation, and the pivot's x and y. If it does not fit, y is -1."""
    orientation = TURNS[piece, action // COLUMNS]
    x = action % COLUMNS - LEFT_EDGES[orientation]
    y = resting_row(tops, orientation, x) if orientation >= 0 else -1
    return orientation, x, y if y + CELLS[orientation, 0, 0] >= 1 else -1


@njit(**HELPER)
def lock(board: np.ndarray, orientation: int, x: int, y: int) -> tuple[int, int]:
    """Add a piece and clear full rows. Return the rows cleared, and the piece's cells in them."""
    for cell in range(4):
        board[y + CELLS[orientation, cell, 0]] |= 1 << x + CELLS[orientation, cell, 1]
    lines = 0
    eroded = 0
    for cell in range(4):
        eroded += board[y + CELLS[orientation, cell, 0]] == FULL_ROW
    if eroded:
        for row in range(ROWS - 1, -1, -1):
            if board[row] == FULL_ROW:
                lines += 1
            else:
                board[row + lines] = board[row]
        for row in range(lines):
            board[row] = 0
    return lines, eroded


@njit(**HELPER)
def _measure(board: np.ndarray, out: np.ndarray) -> None:
    """Write a board's measures to `out`: five from Thiery and Scherrer (2009), three of heights."""
    row_transitions = 0
    column_transitions = 0
    holes = 0
    rows_with_holes = 0
    wells = 0
    height = 0
    bumpiness = 0
    total_height = 0
    # Each of these has a bit for each column.
    above = 0  # filled in the row above
    covered = 0  # filled in any row above
    open_well = 0  # a well in the row above
    deep_well = 0  # a well in both rows above
    for row in range(ROWS):
        bits = board[row]
        walled = bits << 1 | 1 | 2 << COLUMNS
        row_transitions += BIT_COUNT[(walled ^ walled >> 1) & 2 * FULL_ROW + 1] - 2
        column_transitions += BIT_COUNT[bits ^ above]
        holes += BIT_COUNT[covered & ~bits]
        rows_with_holes += covered & ~bits != 0
        well = walled & walled >> 2 & ~(bits | covered) & FULL_ROW
        wells += BIT_COUNT[well] + BIT_COUNT[well & open_well] + BIT_COUNT[well & deep_well]
        above = bits
        covered = covered | bits
        deep_well = well & open_well
        open_well = well
        height += covered != 0
        bumpiness += BIT_COUNT[(covered ^ covered >> 1) & FULL_ROW >> 1]
        total_height += BIT_COUNT[covered]
    column_transitions += BIT_COUNT[above ^ FULL_ROW] - COLUMNS
    measures = (
        row_transitions,
        column_transitions,
        holes,
        rows_with_holes,
        wells,
        height,
        bumpiness,
        total_height,
    )
    for index, value in enumerate(measures):
        out[index] = value


@njit("void(i8[:, ::1], i8[::1], i8[:, ::1], i1[:, ::1], f4[:, :, ::1], f4[:, ::1])", **CACHED)
def describe_placements(
    boards: np.ndarray,
    pieces: np.ndarray,
    fallen: np.ndarray,
    allowed: np.ndarray,
    features: np.ndarray,
    surfaces: np.ndarray,
) -> None:
    """Write each board's measures and heights, and the mask and features of its placements.

    A placement's features are the change in each measure, its landing height, its lines, those
    times its cells in them, and its distance from the centre. They and `allowed` must start as 0.
    """
    tops = np.empty(COLUMNS, np.int64)
    after = np.empty(ROWS, np.int64)
    measures_before = np.empty(MEASURES, np.float32)
    measures_after = np.empty(MEASURES, np.float32)
    for env in range(len(boards)):
        piece = pieces[env]
        find_tops(boards[env], tops)
        _measure(boards[env], measures_before)
        surfaces[env, :MEASURES] = measures_before / 50
        surfaces[env, MEASURES : SURFACE - 1] = (ROWS - tops) / ROWS
        if resting_row(tops, TURNS[piece, 0], SPAWN_X) < 0:
            continue
        for action in range(ACTIONS):
            orientation, x, y = landing(tops, piece, action)
            top = y + CELLS[orientation, 0, 0]
            bottom = y + CELLS[orientation, 3, 0]
            if y < 0 or not reachable(tops, piece, action // COLUMNS, x, fallen[env]):
                continue
            after[:] = boards[env]
            lines, eroded = lock(after, orientation, x, y)
            _measure(after, measures_after)
            allowed[env, action] = 1
            described = features[env, action]
            for index in range(MEASURES):
                described[index] = (measures_after[index] - measures_before[index]) / 4
            described[MEASURES] = (ROWS - (top + bottom) / 2) / 4
            described[MEASURES + 1] = lines / 2
            described[MEASURES + 2] = lines * eroded / 4
            described[MEASURES + 3] = abs(x - SPAWN_X) / 4


@njit("i8[::1](i8[:, :], i8[:], i8[:])", **CACHED)
def place(boards: np.ndarray, pieces: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Make an allowed placement on each board, and return the lines that each clears."""
    tops = np.empty(COLUMNS, np.int64)
    lines = np.empty(len(boards), np.int64)
    for env in range(len(boards)):
        find_tops(boards[env], tops)
        orientation, x, y = landing(tops, pieces[env], actions[env])
        lines[env], _ = lock(boards[env], orientation, x, y)
    return lines
