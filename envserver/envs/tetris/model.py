"""Models the game a piece at a time, as pure functions of a batch of states.

The simulator steps through these, the ROM's environment observes through them, and search plans
with them. A state is a board's rows of bits, the piece, the next piece, and the lines so far.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rollcast.envserver.envs.tetris import outlook, rules
from rollcast.envserver.envs.tetris.pieces import (
    ACTIONS,
    COLUMNS,
    FRAMES_PER_ROW,
    PIECES,
    POINTS,
    ROWS,
    checked_level,
    deal,
    level_after,
)
from rollcast.envserver.models.model import Outcome
from rollcast.runtime.errors import RollcastError

PIECE, NEXT_PIECE, LINES = range(ROWS, ROWS + 3)


class TetrisModel:
    def __init__(self, points: bool = False, level: int = 0) -> None:
        self._points = points
        self._level = checked_level(level)
        self._features = rules.FEATURES + points * outlook.FEATURES
        self._surface = rules.SURFACE + points * outlook.SURFACE
        # A piece falls for at most 2 frames before its first tap. The game for lines allows for 5.
        self._tap_times = rules.TAP_FRAMES * np.arange(COLUMNS) + (2 if points else 5)

    def spaces(self) -> tuple[Dict, Discrete]:
        observation = {
            "action_features": Box(-np.inf, np.inf, (ACTIONS, self._features)),
            "action_mask": MultiBinary(ACTIONS),
            "board": MultiBinary([ROWS, COLUMNS]),
            "next_piece": Discrete(PIECES),
            "piece": Discrete(PIECES),
            "surface": Box(-np.inf, np.inf, (self._surface,)),
        }
        return Dict(observation), Discrete(ACTIONS)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        states = np.zeros((count, LINES + 1), np.int64)
        states[:, PIECE] = rng.integers(PIECES, size=count)
        states[:, NEXT_PIECE] = deal(states[:, PIECE], rng)
        return states

    def states(self, observation: Any) -> np.ndarray:
        """Return the states behind an observation. Only the game for points shows its lines."""
        lines = np.rint(100 * observation["surface"][:, -1])
        parts = pack_rows(observation["board"]), observation["piece"], observation["next_piece"]
        return np.column_stack([*parts, lines]).astype(np.int64)

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        after = states.copy()
        cleared = rules.place(after[:, :ROWS], after[:, PIECE], actions.astype(np.int64))
        after[:, LINES] += cleared
        after[:, PIECE] = states[:, NEXT_PIECE]
        after[:, NEXT_PIECE] = deal(states[:, NEXT_PIECE], rng)
        observation = self.observe(after)
        reward = self.reward(states[:, LINES], cleared)
        terminated = ~observation["action_mask"].any(axis=1)
        return Outcome(after, observation, reward, terminated, chance=1 + after[:, NEXT_PIECE])

    def reward(self, lines_before: np.ndarray, cleared: np.ndarray) -> np.ndarray:
        level = level_after(lines_before + cleared, self._level)
        return np.asarray(POINTS[cleared] * (level + 1) if self._points else cleared, float)

    def observe(self, states: np.ndarray) -> dict[str, np.ndarray]:
        boards = np.ascontiguousarray(states[:, :ROWS])
        pieces, next_pieces, lines = states[:, ROWS:].T.copy()
        levels = level_after(lines, self._level)
        frames_per_row = FRAMES_PER_ROW.take(levels, mode="clip")
        fallen = self._tap_times // frames_per_row[:, None]
        allowed = np.zeros((len(states), ACTIONS), np.int8)
        features = np.zeros((len(states), ACTIONS, self._features), np.float32)
        surfaces = np.zeros((len(states), self._surface), np.float32)
        rules.describe_placements(boards, pieces, fallen, allowed, features, surfaces)
        surfaces[:, rules.SURFACE - 1] = 1 / frames_per_row
        if self._points:
            outlook.describe_outlooks(
                boards, pieces, next_pieces, fallen, allowed, features, surfaces
            )
            # 0 until 20 lines before the fastest level, and 1 from then on.
            nearness = np.clip(level_after(lines + 20, self._level) - 28, 0, 3) / 3
            features[..., -1] = nearness[:, None]
            surfaces[:, -3:] = np.column_stack([nearness, levels / 10, lines / 100])
        return {
            "action_features": features,
            "action_mask": allowed,
            "board": (boards[..., None] >> np.arange(COLUMNS) & 1).astype(np.int8),
            "next_piece": next_pieces,
            "piece": pieces,
            "surface": surfaces,
        }


def pack_rows(cells: np.ndarray) -> np.ndarray:
    return cells @ (1 << np.arange(COLUMNS))


def require_allowed(masks: np.ndarray, actions: np.ndarray) -> None:
    if not (masks & (actions[:, None] == np.arange(ACTIONS))).any(axis=1).all():
        raise RollcastError(
            f"A placement in {actions} is not allowed. Choose one whose `action_mask` is 1."
        )
