"""NES Tetris, from pixels or a piece at a time, on the ROM or in a simulator."""

import re

import gymnasium as gym

ROM_IDS = re.compile(r"(?:gym_tetris:)?(Tetris[AB]-v[0-3])")

MAX_PIECES = 2000
"""The default limit on a game. The ROM's count of lines is misread beyond 999."""
PRESS_FRAMES = 8
"""The frames in a step of the game on the cropped picture."""

_HERE = "rollcast.envserver.envs.tetris"
_ROM = f"{_HERE}.placement:TetrisPlacement"
_SIMULATOR = f"{_HERE}.simulator:TetrisSimulator"
_FOR_POINTS = {"points": True, "level": 18}
_CROP = {"game": "TetrisA-v1", "crop": True, "tap": True, "frameskip": PRESS_FRAMES}
gym.register("TetrisPlacement-v0", _ROM, max_episode_steps=MAX_PIECES)
gym.register("TetrisSim-v0", vector_entry_point=_SIMULATOR)
gym.register("TetrisPoints-v0", _ROM, max_episode_steps=MAX_PIECES, kwargs=_FOR_POINTS)
gym.register("TetrisPointsSim-v0", vector_entry_point=_SIMULATOR, kwargs=_FOR_POINTS)
gym.register("TetrisCrop-v0", f"{_HERE}.pixels:TetrisPixels", kwargs=_CROP)
gym.register("TetrisCropSim-v0", f"{_HERE}.crop_simulator:TetrisCropSimulator")
