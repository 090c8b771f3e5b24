"""Where a piece can go, and what it leaves behind. A board is 20 rows of bits, the top one first.

A placement is allowed only if the joypad is sure to reach it before gravity intervenes, and if it
leaves the top row empty, where the ROM has bugs. The game ends when none is allowed.
"""

import numpy as np
from numba import njit

from rollcast.envserver.envs.tetris.pieces import (
    ACTIONS,
    CELLS,
    COLUMNS,
    FRAMES_PER_ROW,
    ROWS,
    SPAWN_X,
    TURNS,
)

TAP_FRAMES = 3
"""Two pressed and one released. The emulator sometimes misses a press of one frame."""
_SLACK_FRAMES = 5
"""From a piece's appearance to the effect of its first tap, at most."""
_FULL = 2**COLUMNS - 1
_ONES = np.array([bits.bit_count() for bits in range(4 << COLUMNS)])

MEASURES = 8
FEATURES = MEASURES + 4
SURFACE = MEASURES + COLUMNS + 1


@njit(cache=True)
def _find_tops(board: np.ndarray, tops: np.ndarray) -> None:
    """Write each column's highest filled row, or ROWS."""
    tops[:] = ROWS
    for row in range(ROWS - 1, -1, -1):
        if not board[row]:
            break
        for column in range(COLUMNS):
            if board[row] >> column & 1:
                tops[column] = row


@njit(cache=True)
def _resting_row(tops: np.ndarray, orientation: int, x: int) -> int:
    """Return the pivot's row after a straight drop, or -1 if the piece is through a wall."""
    row = ROWS
    for cell in range(4):
        column = x + CELLS[orientation, cell, 1]
        if not 0 <= column < COLUMNS:
            return -1
        row = min(row, tops[column] - 1 - CELLS[orientation, cell, 0])
    return row


@njit(cache=True)
def _reachable(tops: np.ndarray, piece: int, turns: int, x: int, frames_per_row: int) -> bool:
    """Each tap shifts and then turns. Three turns are made as one the other way."""
    at = SPAWN_X
    turned = 0
    for tap in range(COLUMNS):
        fallen = (TAP_FRAMES * tap + _SLACK_FRAMES) // frames_per_row
        if at == x and turned == turns:
            break
        if _resting_row(tops, TURNS[piece, turned], at) < fallen:
            return False
        at += np.sign(x - at)
        if _resting_row(tops, TURNS[piece, turned], at) < fallen:
            return False
        turned = turns if turns == 3 else min(turned + 1, turns)
        if _resting_row(tops, TURNS[piece, turned], at) < fallen:
            return False
    return True


@njit(cache=True)
def _pivot(orientation: int, action: int) -> int:
    return action % COLUMNS - int(CELLS[orientation, :, 1].min())


@njit(cache=True)
def _lock(board: np.ndarray, orientation: int, x: int, y: int) -> tuple[int, int]:
    """Add a piece and clear full rows. Return how many, and the piece's own cells among them."""
    for cell in range(4):
        board[y + CELLS[orientation, cell, 0]] |= 1 << x + CELLS[orientation, cell, 1]
    lines = eroded = 0
    for cell in range(4):
        eroded += board[y + CELLS[orientation, cell, 0]] == _FULL
    if eroded:
        for row in range(ROWS - 1, -1, -1):
            if board[row] == _FULL:
                lines += 1
            else:
                board[row + lines] = board[row]
        board[:lines] = 0
    return lines, eroded


@njit(cache=True)
def _measure(board: np.ndarray, out: np.ndarray) -> None:
    """Write the usual measures of a board (Thiery and Scherrer, 2009), and three of its outline."""
    across = down = holes = holed_rows = wells = height = steps = cells = 0
    above = covered = open_well = deep_well = 0
    for row in range(ROWS):
        bits = board[row]
        walled = bits << 1 | 1 | 2 << COLUMNS
        across += _ONES[(walled ^ walled >> 1) & 2 * _FULL + 1] - 2
        down += _ONES[bits ^ above]
        holes += _ONES[covered & ~bits]
        holed_rows += covered & ~bits != 0
        well = walled & walled >> 2 & ~(bits | covered) & _FULL
        wells += _ONES[well] + _ONES[well & open_well] + _ONES[well & deep_well]
        above = bits
        covered = covered | bits
        deep_well = well & open_well
        open_well = well
        height += covered != 0
        steps += _ONES[(covered ^ covered >> 1) & _FULL >> 1]
        cells += _ONES[covered]
    down += _ONES[above ^ _FULL] - COLUMNS
    for index, value in enumerate((across, down, holes, holed_rows, wells, height, steps, cells)):
        out[index] = value


@njit("void(i8[:, ::1], i8[::1], i8[::1], i1[:, ::1], f4[:, :, ::1], f4[:, ::1])", cache=True)
def survey(
    boards: np.ndarray,
    pieces: np.ndarray,
    levels: np.ndarray,
    allowed: np.ndarray,
    features: np.ndarray,
    surfaces: np.ndarray,
) -> None:
    """Fill in, over zeros, each board's outline and what each allowed placement would do to it."""
    tops = np.empty(COLUMNS, np.int64)
    after = np.empty(ROWS, np.int64)
    was = np.empty(MEASURES, np.float32)
    now = np.empty(MEASURES, np.float32)
    for env in range(len(boards)):
        piece = pieces[env]
        speed = FRAMES_PER_ROW[min(levels[env], len(FRAMES_PER_ROW) - 1)]
        _find_tops(boards[env], tops)
        _measure(boards[env], was)
        surfaces[env, :MEASURES] = was / 50
        surfaces[env, MEASURES:-1] = (ROWS - tops) / ROWS
        surfaces[env, -1] = 1 / speed
        if _resting_row(tops, TURNS[piece, 0], SPAWN_X) < 0:
            continue
        for action in range(ACTIONS):
            orientation = TURNS[piece, action // COLUMNS]
            if orientation < 0:
                break
            x = _pivot(orientation, action)
            y = _resting_row(tops, orientation, x)
            top = y + CELLS[orientation, 0, 0]
            bottom = y + CELLS[orientation, 3, 0]
            if y < 0 or top < 1 or not _reachable(tops, piece, action // COLUMNS, x, speed):
                continue
            after[:] = boards[env]
            lines, eroded = _lock(after, orientation, x, y)
            _measure(after, now)
            allowed[env, action] = 1
            described = features[env, action]
            for index in range(MEASURES):
                described[index] = (now[index] - was[index]) / 4
            described[MEASURES] = (ROWS - (top + bottom) / 2) / 4
            described[MEASURES + 1] = lines / 2
            described[MEASURES + 2] = lines * eroded / 4
            described[MEASURES + 3] = abs(x - SPAWN_X) / 4


@njit("i8[::1](i8[:, ::1], i8[::1], i8[::1])", cache=True)
def place(boards: np.ndarray, pieces: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Make an allowed placement on each board, and return the lines that each clears."""
    tops = np.empty(COLUMNS, np.int64)
    lines = np.empty(len(boards), np.int64)
    for env in range(len(boards)):
        orientation = TURNS[pieces[env], actions[env] // COLUMNS]
        x = _pivot(orientation, actions[env])
        _find_tops(boards[env], tops)
        lines[env], _ = _lock(boards[env], orientation, x, _resting_row(tops, orientation, x))
    return lines
