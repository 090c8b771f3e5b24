"""Renders environments that were made without a render mode, so that unwatched they pay nothing."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.vector import SyncVectorEnv

Footage = list[np.ndarray]
"""RGB frames, oldest first. It is empty if the environment cannot render."""


def render(env: Any, every_frame: bool = False) -> Footage:
    """Return the present frame or, if asked and able, all those since the last call."""
    if every_frame and "rgb_array_list" in env.unwrapped.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array_list"  # it stays, so that steps keep their frames
        return _checked(env.render())
    frame = _in_rgb_mode(env)
    return [] if frame is None else _checked([frame])


def render_vector(vector: Any, envs: Sequence[int]) -> list[Footage]:
    if isinstance(vector.unwrapped, SyncVectorEnv):
        return [render(vector.unwrapped.envs[env]) for env in envs]
    if type(vector) is CartPoleVectorEnv:  # its own `render` draws every one of them
        twin = CartPoleEnv()
        footage = []
        states = np.asarray(vector.state)
        for env in envs:
            twin.state = states[:, env]
            footage.append(render(twin))
        return footage
    frames = _in_rgb_mode(vector)
    return [[] if frames is None else _checked([frames[env]]) for env in envs]


def _in_rgb_mode(env: Any) -> Any:
    core = env.unwrapped
    mode = env.unwrapped.render_mode
    if mode == "rgb_array":
        return env.render()
    if mode is not None or "rgb_array" not in core.metadata.get("render_modes", ()):
        return None
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # pygame would look for real devices
        os.environ.setdefault(driver, "dummy")
    core.render_mode = "rgb_array"
    try:
        return env.render()
    finally:
        core.render_mode = None


def _checked(frames: Sequence[Any]) -> Footage:
    arrays = [np.asarray(frame) for frame in frames]
    for array in arrays:
        if array.dtype != np.uint8 or array.shape[2:] not in ((3,), (4,)) or not array.size:
            raise ValueError(f"render gave {array.dtype} {array.shape}, not [H, W, 3] bytes")
    return [np.ascontiguousarray(array[..., :3]) for array in arrays]
