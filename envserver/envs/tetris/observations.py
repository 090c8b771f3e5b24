"""The observations of the ROM and the simulator, when the game is played a piece at a time."""

import numpy as np
from gymnasium import spaces

from rollcast.envserver.envs.tetris import rules
from rollcast.envserver.envs.tetris.pieces import ACTIONS, COLUMNS, PIECES, ROWS
from rollcast.runtime.errors import RollcastError


def make_spaces() -> tuple[spaces.Dict, spaces.Discrete]:
    observation = {
        "action_features": spaces.Box(-np.inf, np.inf, (ACTIONS, rules.FEATURES)),
        "action_mask": spaces.MultiBinary(ACTIONS),
        "board": spaces.MultiBinary([ROWS, COLUMNS]),
        "next_piece": spaces.Discrete(PIECES),
        "piece": spaces.Discrete(PIECES),
        "surface": spaces.Box(-np.inf, np.inf, (rules.SURFACE,)),
    }
    return spaces.Dict(observation), spaces.Discrete(ACTIONS)


def observe(
    boards: np.ndarray, pieces: np.ndarray, next_pieces: np.ndarray, lines: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the batched observation of a batch of games."""
    allowed = np.zeros((len(boards), ACTIONS), np.int8)
    features = np.zeros((len(boards), ACTIONS, rules.FEATURES), np.float32)
    surfaces = np.empty((len(boards), rules.SURFACE), np.float32)
    rules.describe_placements(boards, pieces, lines // 10, allowed, features, surfaces)
    return {
        "action_features": features,
        "action_mask": allowed,
        "board": (boards[..., None] >> np.arange(COLUMNS) & 1).astype(np.int8),
        "next_piece": next_pieces.copy(),
        "piece": pieces.copy(),
        "surface": surfaces,
    }


def require_allowed(masks: np.ndarray, actions: np.ndarray) -> None:
    if not (masks & (actions[:, None] == np.arange(ACTIONS))).any(axis=1).all():
        raise RollcastError(
            f"A placement in {actions} is not allowed. Choose one whose `action_mask` is 1."
        )
