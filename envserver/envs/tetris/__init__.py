"""NES Tetris: from pixels, a piece at a time on the ROM, and a piece at a time in a simulator."""

import re

import gymnasium as gym

ROM_IDS = re.compile(r"(?:gym_tetris:)?(Tetris[AB]-v[0-3])")

MAX_PIECES = 2000
"""The default limit on a game. The ROM's count of lines is misread beyond 999."""

_HERE = "rollcast.envserver.envs.tetris"
_ROM = f"{_HERE}.placement:TetrisPlacement"
_SIMULATOR = f"{_HERE}.simulator:TetrisSimulator"
_FOR_POINTS = {"points": True, "level": 18}
gym.register("TetrisPlacement-v0", _ROM, max_episode_steps=MAX_PIECES)
gym.register("TetrisSim-v0", vector_entry_point=_SIMULATOR)
gym.register("TetrisPoints-v0", _ROM, max_episode_steps=MAX_PIECES, kwargs=_FOR_POINTS)
gym.register("TetrisPointsSim-v0", vector_entry_point=_SIMULATOR, kwargs=_FOR_POINTS)
