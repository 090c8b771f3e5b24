"""Measures how well a board and its next piece suit tetrises in the rightmost column, the well."""

import numpy as np

from rollcast.envserver.envs.tetris import rules
from rollcast.envserver.envs.tetris.pieces import ACTIONS, CELLS, COLUMNS, ROWS, SPAWN_X, TURNS
from rollcast.envserver.envs.tetris.rules import BIT_COUNT, find_tops, landing, lock, reachable
from rollcast.runtime.installation.jit import njit

WELL = COLUMNS - 1
_BAR = 6
FAULTS = 11
_CLEARING_FAULTS = 5
_SHAPE = 12 + WELL
_OUTLOOK = 2 * FAULTS + _CLEARING_FAULTS + _SHAPE
"""The faults, their changes by stacking, the first few's by clearing, and the board's shape."""
FEATURES = _OUTLOOK + 2
SURFACE = _OUTLOOK + FAULTS + 3
"""The model writes the last feature and the last 3 of these, which say how far the game has got."""


def _fitting() -> np.ndarray:
    """Count each piece's turns that leave no hole, by the next two rises of the surface, plus 3.

    Each count takes a byte, so one sum counts for all the pieces. A bar always fits.
    """
    counts = np.zeros((7, 7), np.int64)
    for piece, turn in np.argwhere(TURNS[:_BAR] >= 0):
        rows, columns = CELLS[TURNS[piece, turn]].T
        underside = [rows[columns == column].max() for column in np.unique(columns)]
        counts[tuple(3 - np.diff(underside))] += 1 << 8 * piece
    return counts


_FITTING = _fitting()
_WIDTHS = np.ptp(CELLS[:, :, 1], axis=1) + 1
_ROW_CELLS = (CELLS[:, :, None, 0] == CELLS[:, None, :, 0]).sum(axis=2)
"""For each cell of an orientation, how many cells share its row."""


@njit(**rules.HELPER)
def _find_faults(board: np.ndarray, tops: np.ndarray, out: np.ndarray) -> None:
    """Write a board's `tops`, and its faults to `out`. The first fault is the others' sum."""
    find_tops(board, tops)
    overhangs = covering_rows = above_well = empty_below = 0
    for row in range(ROWS - 1, 0, -1):
        if not board[row]:
            break
        covering_rows += board[row] & empty_below != 0
        empty_below |= ~board[row]
        here = BIT_COUNT[board[row - 1] & ~board[row]]
        overhangs += here
        above_well += here * (row < tops[WELL])
    missing = 0
    for row in range(tops[WELL] - 4, tops[WELL]):
        missing += WELL - BIT_COUNT[board[max(row, 0)]]
    below_well = roughness = pits = fits = 0
    for column in range(WELL):
        rise = tops[column] - tops[column + 1] if column < WELL - 1 else 3
        next_rise = tops[column + 1] - tops[column + 2] if column < WELL - 2 else 3
        below_well += max(0, tops[column] - tops[WELL])
        roughness += abs(rise) if column < WELL - 1 else 0
        pits += max(0, min(tops[column] - tops[column - 1] if column else 3, rise, 3) - 1)
        fits += _FITTING[min(max(rise, -3), 3) + 3, min(max(next_rise, -3), 3) + 3]
    scarcity = 0.0
    for piece in range(_BAR):
        scarcity += 1 / (1 << (fits >> 8 * piece & 255))
    faults = (
        overhangs * 1.0,
        covering_rows / 3,  # which must go before every hole is open
        (ROWS - tops[WELL]) / 4,
        below_well / 6,  # open cells lower than the well's floor
        above_well / 2,  # overhangs that spoil a tetris
        missing / 12,  # cells that a tetris still needs
        (missing > 0) / 2,
        roughness / 8,
        pits / 3,  # gaps of one column, 2 or more deep
        scarcity / 2,  # of places for each kind of piece
    )
    out[0] = 0
    for index, fault in enumerate(faults):
        out[0] += fault
        out[index + 1] = fault


@njit(**rules.HELPER)
def _look_ahead(
    board: np.ndarray,
    piece: int,
    fallen: np.ndarray,
    scratch: np.ndarray,
    faults: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write a board's faults, how low `piece` can bring each of them, and the board's shape.

    The piece can be stacked, which leaves no hole, or it can clear lines. A fault that it has no
    such placement to change counts as unchanged.
    """
    tops = scratch[0, :COLUMNS]
    later_tops = scratch[1, :COLUMNS]
    later = scratch[2]
    _find_faults(board, tops, out)
    stackings = clearings = tetrises = 0
    for action in range(ACTIONS):
        orientation, x, y = landing(tops, piece, action)
        if y < 0:
            continue
        supported = clears = 0
        for cell in range(4):
            row = y + CELLS[orientation, cell, 0]
            supported += tops[x + CELLS[orientation, cell, 1]] == row + 1
            clears |= BIT_COUNT[board[row]] + _ROW_CELLS[orientation, cell] == COLUMNS
        is_wanted = clears or supported == _WIDTHS[orientation]
        if not (is_wanted and reachable(tops, piece, action // COLUMNS, x, fallen)):
            continue
        for row in range(ROWS):
            later[row] = board[row]
        lines, _ = lock(later, orientation, x, y)
        _find_faults(later, later_tops, faults)
        start, count, found = (
            (2 * FAULTS, _CLEARING_FAULTS, clearings) if lines else (FAULTS, FAULTS, stackings)
        )
        for index in range(count):
            change = faults[index] - out[index]
            out[start + index] = min(out[start + index], change) if found else change
        stackings += lines == 0
        clearings += lines > 0
        tetrises += lines == 4
    # The rows to spare as an upright bar is tapped to each wall.
    left = right = 6
    for tap in range(SPAWN_X):
        left = min(
            left, tops[SPAWN_X - tap] - fallen[tap] - 2, tops[SPAWN_X - tap - 1] - fallen[tap] - 2
        )
        right = min(right, tops[SPAWN_X + tap] - fallen[min(tap, 3)] - 2)
    shape = (
        (stackings == 0) * 1.0,
        min(stackings, 4) / 4,
        (clearings > 0) * 1.0,
        tetrises * 1.0,
        (piece == _BAR) * 1.0,
        min(out[1], 3) / 2,  # these two again, since a placement's faults become changes
        2.0 * out[7],
        (ROWS - tops[:WELL].mean()) / 6 - 1,
        1 - left / 6,
        1 - right / 6,
        (left < 0) * 1.0,
        (right < 0) * 1.0,
    )
    for index, value in enumerate(shape):
        out[_OUTLOOK - _SHAPE + index] = value
    for column in range(WELL):
        out[_OUTLOOK - WELL + column] = min(max(tops[column] - tops[column + 1], -6), 6) / 3


@njit(**rules.CACHED)
def describe_outlooks(
    boards: np.ndarray,
    pieces: np.ndarray,
    next_pieces: np.ndarray,
    fallen: np.ndarray,
    allowed: np.ndarray,
    features: np.ndarray,
    surfaces: np.ndarray,
) -> None:
    """Add each board's outlook, and each allowed placement's, to what `rules` has written."""
    scratch = np.empty((3, ROWS), np.int64)
    faults = np.empty(FAULTS, np.float32)
    tops = np.empty(COLUMNS, np.int64)
    after = np.empty(ROWS, np.int64)
    for env in range(len(boards)):
        before = surfaces[env, rules.SURFACE :]
        _look_ahead(boards[env], pieces[env], fallen[env], scratch, faults, before)
        find_tops(boards[env], tops)
        least = before[_OUTLOOK:]  # the lowest change in each fault over both pieces
        for action in np.flatnonzero(allowed[env]):
            orientation, x, y = landing(tops, pieces[env], action)
            after[:] = boards[env]
            lines, _ = lock(after, orientation, x, y)
            out = features[env, action, rules.FEATURES :]
            _look_ahead(after, next_pieces[env], fallen[env], scratch, faults, out)
            out[_OUTLOOK] = lines % 4 / 2  # those spent on less than a tetris
            for index in range(FAULTS):
                out[index] -= before[index]
                least[index] = min(least[index], out[index] + out[FAULTS + index])
