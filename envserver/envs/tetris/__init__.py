"""NES Tetris: from pixels, a piece at a time on the ROM, and a piece at a time in a simulator."""

import re

import gymnasium as gym

ROM_IDS = re.compile(r"(?:gym_tetris:)?(Tetris[AB]-v[0-3])")

MAX_PIECES = 2000
"""The default limit on a game. The ROM's count of lines is misread beyond 999."""

_HERE = "rollcast.envserver.envs.tetris"
gym.register(
    "TetrisPlacement-v0", f"{_HERE}.placement:TetrisPlacement", max_episode_steps=MAX_PIECES
)
gym.register("TetrisSim-v0", vector_entry_point=f"{_HERE}.simulator:TetrisSimulator")
