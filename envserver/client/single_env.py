"""Gymnasium's `Env` interface to one environment that runs on an env server."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from rollcast.envserver.client.remote_env import RemoteVectorEnv
from rollcast.envserver.client.vector_infos import infos_of
from rollcast.proto.spaces import batch_of_one
from rollcast.proto.steps import Step


class RemoteEnv(gym.Env):
    """A Gymnasium environment that runs on an env server, which it reserves until it is closed.

    The options are `RemoteVectorEnv`'s `render_mode`, `connect_timeout_s` and `step_timeout_s`.
    """

    def __init__(self, address: str, **options: Any) -> None:
        vector = _SingleInfoVectorEnv(address, 1, autoreset_mode=AutoresetMode.NEXT_STEP, **options)
        self._vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = {key: vector.metadata[key] for key in ("render_modes", "render_fps")}
        self.render_mode = vector.render_mode
        self._needs_reset = True

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        observation, info = self._vector.reset(seed=seed, options=options)
        self._needs_reset = False
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self._needs_reset:
            raise gym.error.ResetNeeded("Call reset() first, and again after each episode.")
        observation, reward, terminated, truncated, info = self._vector.step(
            batch_of_one(self.action_space, action)
        )
        self._needs_reset = terminated[0] or truncated[0]
        return observation, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        return (self._vector.render() or [None])[0]

    def close(self) -> None:
        self._vector.close()


class _SingleInfoVectorEnv(RemoteVectorEnv):
    """A vector of one environment, which returns its observation and `info` unbatched."""

    def _observation(self) -> Any:
        return self._value(ring.stacks()[0] for ring in self._rings)

    def _batch_infos(self, infos: Sequence[dict]) -> dict[str, Any]:
        return infos[0]

    def _step_info(self, steps: Sequence[Step], were_reset: Sequence[int]) -> dict[str, Any]:
        return infos_of(steps[0])[0]
