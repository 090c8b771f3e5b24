"""Plays the ROM a piece at a time. It reads RAM, and acts by the joypad alone."""

from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.envserver.envs.tetris import rom
from rollcast.envserver.envs.tetris.model import TetrisModel, pack_rows, require_allowed
from rollcast.envserver.envs.tetris.pieces import COLUMNS, piece_of, target
from rollcast.envserver.envs.tetris.rules import TAP_FRAMES


class TetrisPlacement(gym.Env):
    """Each step taps the joypad until the piece is in position, and then drops it."""

    metadata = {"render_modes": ["rgb_array", "rgb_array_list"], "render_fps": 60}

    def __init__(
        self, render_mode: str | None = None, points: bool = False, level: int = 0
    ) -> None:
        self._model = TetrisModel(points, level)
        self.search_model = self._model if points else None
        self.observation_space, self.action_space = self._model.spaces()
        self.render_mode = render_mode
        self._frames: list[np.ndarray] = []
        self._game = rom.load_rom("TetrisA-v1", level)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        _, self._info = self._game.reset(seed=seed)
        self._game_over = False
        self._frames = []
        return self._observe(), self._public_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        require_allowed(self._allowed[None], np.array([action]))
        ram = self._game.ram
        lines = self._info["number_of_lines"]
        orientation, x = target(piece_of(ram[rom.ORIENTATION]), int(action))
        turn = rom.B if action // COLUMNS == 3 else rom.A
        while self._falling() and (ram[rom.ORIENTATION], ram[rom.X]) != (orientation, x):
            buttons = 0
            if ram[rom.X] != x:
                buttons |= rom.LEFT if ram[rom.X] > x else rom.RIGHT
            if ram[rom.ORIENTATION] != orientation:
                buttons |= turn
            for pressed in [buttons] * (TAP_FRAMES - 1) + [0]:
                self._press(pressed)
        while self._falling():
            self._press(rom.DOWN)
        while not (self._game_over or self._falling()):
            self._press(0)
        self._press(0)  # lets the rest of RAM catch up with the new piece

        observation = self._observe()
        reward = self._model.reward(lines, self._info["number_of_lines"] - lines)
        terminated = self._game_over or not self._allowed.any()
        return observation, float(reward), terminated, False, self._public_info()

    def render(self) -> Any:
        if self.render_mode != "rgb_array_list":
            return self._screen()
        frames = self._frames or [self._screen()]
        self._frames = []
        return frames

    def close(self) -> None:
        self._game.close()

    def _falling(self) -> bool:
        return not self._game_over and self._game.ram[rom.PLAY_STATE] == rom.FALLING

    def _press(self, buttons: int) -> None:
        if not self._game_over:
            _, _, self._game_over, _, self._info = self._game.step(buttons)
            if self.render_mode == "rgb_array_list":
                self._frames.append(self._screen())

    def _screen(self) -> np.ndarray:
        return self._game.observation("rgb_array_contiguous")

    def _public_info(self) -> dict[str, int]:
        return {key: self._info[key] for key in ("number_of_lines", "score")}

    def _observe(self) -> dict[str, np.ndarray]:
        ram = self._game.ram
        pieces = map(piece_of, ram[[rom.ORIENTATION, rom.NEXT_ORIENTATION]])
        state = *pack_rows(rom.filled_cells(ram)), *pieces, self._info["number_of_lines"]
        batch = self._model.observe(np.array([state]))
        self._allowed = batch["action_mask"][0]
        return {key: rows[0] for key, rows in batch.items()}
