"""Closes environments. A `close` that raises is logged, and stops nothing else."""

import logging

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

log = logging.getLogger(__name__)


def close_env(env: gym.Env | VectorEnv) -> None:
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv):  # it would stop at the first of them that raises
        inner.envs = [_ClosedSafely(each) for each in inner.envs]
    try:
        env.close()
    except Exception as error:
        log.warning("Going on, though %s failed to close: %r", type(inner).__name__, error)


class _ClosedSafely(gym.Wrapper):
    def close(self) -> None:
        close_env(self.env)
