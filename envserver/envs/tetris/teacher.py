"""A teacher for `agent=distill`, which reads RAM and says which of the six buttons to press."""

import numpy as np

from rollcast.envserver.envs.tetris import rom
from rollcast.envserver.envs.tetris.model import TetrisModel, pack_rows
from rollcast.envserver.envs.tetris.pieces import ACTIONS, COLUMNS, LEFT_EDGES, TURNS, piece_of
from rollcast.envserver.envs.tetris.pixels import BUTTONS

_COSTS = [1, 1, 2, 0, 0, 0, 0, 0, 1, 0, 0, 0]
"""For a placement's transitions, holes and height, all of which show in the cells around it."""


def button(ram: np.ndarray) -> int:
    """Return the next action towards the cheapest placement. It depends only on what is shown."""
    ram = np.atleast_2d(ram)[-1]  # the latest of a stack
    if ram[rom.PLAY_STATE] != rom.FALLING:
        return 0  # the next piece needs a new press of Down
    if ram[rom.Y] < 2:
        return BUTTONS.index(rom.DOWN)  # any higher, a turned piece is partly off the screen
    orientation = ram[rom.ORIENTATION]
    piece = piece_of(orientation)
    seen = TetrisModel().observe(np.array([[*pack_rows(rom.filled_cells(ram)), piece, 0, 0]]))
    turns, shifts = np.divmod(np.arange(ACTIONS), COLUMNS)
    shifts -= LEFT_EDGES[TURNS[piece, turns]] + ram[rom.X]
    turns = (turns - np.argmax(TURNS[piece] == orientation)) % np.sum(TURNS[piece] >= 0)
    # A tie goes to the nearer, so that the teacher follows a student who chose as well.
    cost = seen["action_features"][0] @ _COSTS + (abs(shifts) + (turns > 0)) / 16
    best = np.where(seen["action_mask"][0], cost, np.inf).argmin()
    if turns[best]:
        return BUTTONS.index(rom.B if turns[best] == 3 else rom.A)
    return BUTTONS.index((rom.DOWN, rom.RIGHT, rom.LEFT)[np.sign(shifts[best])])
