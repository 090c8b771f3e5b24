"""A scripted teacher for `agent=distill`, whose button depends on the cropped picture alone."""

from typing import Any

import numpy as np

from rollcast.envserver.envs.tetris.model import TetrisModel, pack_rows
from rollcast.envserver.envs.tetris.pieces import ACTIONS, CELLS, COLUMNS, TURNS, Button

_COSTS = np.array([1, 1, 2, 0, 0, 0, 0, 0, 1, 0, 0, 0], np.float32)
"""For a placement's transitions, holes and height, all of which show in the cells around it."""


class Teacher:
    """Turns the piece, shifts it to the cheapest placement, and then presses Down."""

    def predict(self, picture: np.ndarray, **_: Any) -> tuple[np.ndarray, None]:
        """Return the buttons for a batch of pictures, and no state."""
        floats = ~np.logical_and.accumulate(picture.any(axis=2)[:, ::-1], axis=1)[:, ::-1, None]
        falling = (picture > 0) & floats
        first = np.argsort(~falling.reshape(len(picture), -1), kind="stable")[:, :4]
        cells = np.stack(np.divmod(first, COLUMNS), axis=2)
        matches = ((cells - cells[:, :1])[:, None] == CELLS - CELLS[:, :1]).all(axis=(2, 3))
        orientation = matches.argmax(axis=1)
        _, piece, turn = np.nonzero(orientation[:, None, None] == TURNS)
        y, x = (cells[:, 0] - CELLS[orientation, 0]).T
        # It steers a piece that is clear of the stack, and low enough to stay in view if turned.
        steers = (y >= 2) & matches.any(axis=1) & (falling.sum(axis=(1, 2)) == 4)

        boards = pack_rows((picture > 0) & ~floats)
        seen = TetrisModel().observe(np.column_stack([boards, piece, piece, 0 * piece]))
        turns, columns = np.divmod(np.arange(ACTIONS), COLUMNS)
        shifts = columns - CELLS[TURNS[piece], :, 1].min(axis=2)[:, turns] - x[:, None]
        turns = (turns - turn[:, None]) % np.sum(TURNS[piece] >= 0, axis=1, keepdims=True)
        # A tie goes to the nearer, so that the teacher follows a student who chose as well.
        cost = seen["action_features"] @ _COSTS + (abs(shifts) + (turns > 0)) / 64
        best = np.arange(len(cost)), np.where(seen["action_mask"], cost, np.inf).argmin(axis=1)
        cases = [~steers, turns[best] == 3, turns[best] > 0, shifts[best] > 0, shifts[best] < 0]
        buttons = [Button.DOWN, Button.B, Button.A, Button.RIGHT, Button.LEFT]
        return np.select(cases, buttons, Button.DOWN), None
