"""The rules of PettingZoo's Connect Four as a model, which is far quicker than its own steps.

A state is two sets of bits: the stones of the player to move, and the other's. Each column has
seven bits, from the bottom up. The seventh stays empty, so that no line runs into the next column.
"""

from typing import Any

import numpy as np

from rollcast.envserver.models.model import Outcome
from rollcast.runtime.installation.jit import njit

ORIGINAL = "pettingzoo.classic.connect_four.connect_four.raw_env"
_ROWS = 6
_COLUMNS = 7
_BITS = 7 * np.arange(_COLUMNS) + np.arange(_ROWS)[::-1, None]
"""The bit of each cell of an observation, whose top row is first."""


class ConnectFour:
    def states(self, observation: Any) -> np.ndarray:
        return (observation["observation"].astype(np.int64) << _BITS[..., None]).sum((1, 2))

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        after, cells, won = _drop(states, actions.astype(np.int64))
        allowed = 1 - cells[:, 0, :, 0] - cells[:, 0, :, 1]
        observation = {"action_mask": allowed, "observation": cells}
        return Outcome(after, observation, won * 1.0, won | ~allowed.any(1), passes_turn=True)


@njit(cache=True)
def _drop(states: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    after = np.empty_like(states)
    cells = np.empty((len(states), _ROWS, _COLUMNS, 2), np.int8)
    won = np.zeros(len(states), np.bool_)
    for game in range(len(states)):
        own, other = states[game]
        bottom = 1 << 7 * columns[game]
        own |= ((own | other) + bottom) & (63 * bottom)
        for direction in (1, 6, 7, 8):
            pairs = own & own >> direction
            won[game] |= pairs & pairs >> 2 * direction != 0
        after[game] = other, own
        for row in range(_ROWS):
            for column in range(_COLUMNS):
                cells[game, row, column, 0] = other >> _BITS[row, column] & 1
                cells[game, row, column, 1] = own >> _BITS[row, column] & 1
    return after, cells, won
