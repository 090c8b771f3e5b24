"""Frame stacks. Frames travel and are stored once; this is the one place that stacks them."""

import numpy as np


def stack_frames(
    frames: np.ndarray, row: np.ndarray | int, env: np.ndarray, age: np.ndarray, depth: int
) -> np.ndarray:
    """Return the [N, depth, ...] stacks, oldest first, that end at `frames[row, env]`.

    `frames` is [time, B, ...] and may be a ring. `age` counts the steps since each episode began:
    a stack never reaches back further, and repeats the episode's first frame instead.
    """
    back = np.minimum(np.arange(depth - 1, -1, -1), age[:, None])
    return frames[(np.reshape(row, (-1, 1)) - back) % len(frames), env[:, None]]


def push_frame(stacks: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Return the [N, depth, ...] stacks with their oldest frame dropped and `frame` appended."""
    return np.concatenate([stacks[:, 1:], frame[:, None]], axis=1)
