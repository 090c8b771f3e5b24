"""A simulator of `TetrisCrop-v0`. It omits the waits between pieces, in which no button works."""

from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.envserver.envs.tetris import PRESS_FRAMES, pieces
from rollcast.envserver.envs.tetris.pieces import COLUMNS, ROWS, TURNS, Button

_MOVES = {Button.A: (1, 0), Button.B: (-1, 0), Button.RIGHT: (0, 1), Button.LEFT: (0, -1)}
_SHAPES = [pieces.CELLS[turns[turns >= 0]].tolist() for turns in TURNS]


class TetrisCropSimulator(gym.Env):
    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (ROWS, COLUMNS), np.uint8)
        self.action_space = gym.spaces.Discrete(len(Button))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.board = np.zeros((ROWS, COLUMNS), np.uint8)
        self.piece = self.lines = self.fall_timer = 0
        self._spawn()
        return self._draw(), {"number_of_lines": 0}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        action = Button(int(action))
        # As on the ROM, a button acts a frame late, and the picture is a frame old.
        pushed = range(3, PRESS_FRAMES, 2) if action == Button.DOWN else ()
        for frame in range(PRESS_FRAMES):
            if frame == 1:
                turns, right = _MOVES.get(action, (0, 0))
                self._move(turns, right, 0)
            if frame == PRESS_FRAMES - 1:
                picture = self._draw()
            self.fall_timer += 1
            if frame in pushed or self.fall_timer >= self._frames_per_row:
                self.fall_timer = 0
                if not self._move(0, 0, 1):
                    return self._lock()
        return picture, 0.0, False, False, {"number_of_lines": self.lines}

    def _lock(self) -> tuple[Any, float, bool, bool, dict]:
        board = self._draw()
        full = board.all(axis=1)
        self.board = np.vstack([0 * board[full], board[~full]])
        self.lines += int(full.sum())
        is_over = not self._spawn()
        return self._draw(), float(full.sum()), is_over, False, {"number_of_lines": self.lines}

    def _spawn(self) -> bool:
        """Deal a piece, and return whether it fits."""
        self.piece = int(pieces.deal(np.array([self.piece]), self.np_random)[0])
        self.pose = 0, pieces.SPAWN_X, 0
        self._frames_per_row = int(pieces.FRAMES_PER_ROW.take(self.lines // 10, mode="clip"))
        return self._move(0, 0, 0)

    def _move(self, turns: int, right: int, down: int) -> bool:
        """Turn and move the piece if it then fits, and return whether it does."""
        turn, x, y = self.pose
        pose = turn + turns, x + right, y + down
        for row, column in self._cells(*pose):
            if row >= ROWS or not 0 <= column < COLUMNS or (row >= 0 and self.board[row, column]):
                return False
        self.pose = pose
        return True

    def _cells(self, turn: int, x: int, y: int) -> list[tuple[int, int]]:
        shapes = _SHAPES[self.piece]
        return [(y + dy, x + dx) for dy, dx in shapes[turn % len(shapes)]]

    def _draw(self) -> np.ndarray:
        picture = self.board.copy()
        for row, column in self._cells(*self.pose):
            if row >= 0:
                picture[row, column] = 255
        return picture
