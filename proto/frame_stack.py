"""Builds frame stacks from frames that are sent and stored only once."""

from collections.abc import Sequence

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


class FrameRing:
    """The latest `depth` frames of B environments. A stack of depth 1 has no axis for it."""

    def __init__(self, first: np.ndarray, depth: int) -> None:
        self._frames = np.repeat(first[:, None], depth, axis=1)
        self._newest = 0
        self._orders = [np.roll(np.arange(depth), -1 - n).squeeze() for n in range(depth)]
        """For each position of the newest frame, the ring's indexes from oldest to newest."""

    def push(self, frame: np.ndarray, was_reset: Sequence[int]) -> None:
        """Add a [B, ...] frame. It fills the stack of each environment in `was_reset`."""
        self._newest = (self._newest + 1) % len(self._orders)
        self._frames[:, self._newest] = frame
        for env in was_reset:
            self._frames[env] = frame[env]

    def stacks(self) -> np.ndarray:
        """Return a new [B, depth, ...] array, oldest first."""
        return self._frames.take(self._orders[self._newest], axis=1)

    def stacks_after(self, frame: np.ndarray, envs: Sequence[int]) -> np.ndarray:
        """Return the stacks that `envs` would have after a frame for each of them."""
        place = (self._newest + 1) % len(self._orders)
        frames = self._frames.take(envs, axis=0)
        frames[:, place] = frame
        return frames.take(self._orders[place], axis=1)
