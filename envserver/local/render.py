"""Renders environments on demand. They have no render mode, so only watching costs time."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.vector import SyncVectorEnv

Frames = list[np.ndarray]
"""RGB frames, oldest first. It is empty if the environment cannot render."""


def render(env: Any, every_frame: bool = False) -> Frames:
    """Return the current frame. With `every_frame`, return all since the last call, if possible."""
    if every_frame and "rgb_array_list" in _render_modes(env.unwrapped):
        env.unwrapped.render_mode = "rgb_array_list"  # it stays, so that steps keep their frames
        return _checked(env.render())
    frame = _render_rgb(env)
    return [] if frame is None else _checked([frame])


def render_vector(vector: Any, envs: Sequence[int]) -> list[Frames]:
    if isinstance(vector.unwrapped, SyncVectorEnv):
        return [render(vector.unwrapped.envs[env]) for env in envs]
    if hasattr(vector.unwrapped, "render_rows"):
        return [_checked([frame]) for frame in vector.unwrapped.render_rows(envs)]
    if type(vector) is CartPoleVectorEnv:  # its own `render` draws every one of them
        scalar = CartPoleEnv()
        rendered = []
        states = np.asarray(vector.state)
        for env in envs:
            scalar.state = states[:, env]
            rendered.append(render(scalar))
        return rendered
    frames = _render_rgb(vector)
    return [[] if frames is None else _checked([frames[env]]) for env in envs]


def _render_rgb(env: Any) -> Any:
    """Call `render` with the mode set to `rgb_array`. Return None if that mode is not available."""
    unwrapped = env.unwrapped
    mode = getattr(unwrapped, "render_mode", None)  # a game need not have one
    if mode == "rgb_array":
        return env.render()
    if mode is not None or "rgb_array" not in _render_modes(unwrapped):
        return None
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # pygame would look for real devices
        os.environ.setdefault(driver, "dummy")
    unwrapped.render_mode = "rgb_array"
    try:
        return env.render()
    finally:
        unwrapped.render_mode = None


def _render_modes(env: Any) -> Sequence[str]:
    return getattr(env, "metadata", {}).get("render_modes", ())


def _checked(frames: Sequence[Any]) -> Frames:
    """Return the frames as contiguous RGB arrays. Raise ValueError if any is not an image."""
    arrays = [np.asarray(frame) for frame in frames]
    for array in arrays:
        if array.dtype != np.uint8 or array.shape[2:] not in ((3,), (4,)) or not array.size:
            raise ValueError(f"render gave {array.dtype} {array.shape}, not [H, W, 3] bytes")
    return [np.ascontiguousarray(array[..., :3]) for array in arrays]
