"""EnvPool, as a vector environment that takes seeds and resets the rows that it is asked to."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast.envserver.batched.base import Adapter
from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.installation.extras import require

_BOOKKEEPING = ("env_id", "players", "elapsed_step")


def is_pool(env: Any) -> bool:
    return any(base.__name__ == "GymnasiumEnvPoolMixin" for base in type(env).__mro__)


def pool_by_name(name: str, /, num_envs: int = 32, **kwargs: Any) -> "PoolVector":
    require("envpool", f"envpool:{name}")
    import envpool

    if name not in envpool.list_all_envs():
        raise RollcastError(f"EnvPool has no {name!r}. {suggest(name, envpool.list_all_envs())}")
    if taken := kwargs.keys() & {"batch_size", "seed", "env_seed"}:
        raise RollcastError(f"Leave {min(taken)} out of environment.kwargs, since the run sets it.")
    kwargs["num_envs"] = num_envs
    make = partial(envpool.make_gymnasium, name, **kwargs)
    return PoolVector(envpool.make_spec(name, **kwargs), make)


def adopt_pool(pool: Any) -> "PoolVector":
    """Rebuild a user's EnvPool as a `PoolVector` with the same config, so that it takes seeds."""
    spec = pool.spec
    pool_type = type(pool)
    config = spec.config._replace(batch_size=pool.num_envs)  # or rows would come in any order
    return PoolVector(spec, lambda **changes: pool_type(type(spec)(config._replace(**changes))))


class PoolVector(Adapter):
    """An EnvPool as a vector environment. Each seeded reset makes a new pool with those seeds."""

    outlives_group = False
    takes_reset_mask = True
    takes_time_limit = True
    max_episode_steps: int | None = None

    def __init__(self, spec: Any, make: Callable[..., Any]) -> None:
        if spec.config.max_num_players > 1:
            raise RollcastError("This EnvPool task has several players. Use a PettingZoo game.")
        with warnings.catch_warnings(action="ignore"):  # Gymnasium's, about the bounds' precision
            both = spec.gymnasium_observation_space, spec.gymnasium_action_space
        super().__init__(spec.config.num_envs, *both)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._make = make
        self._pool: Any = None

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        options = dict(options or {})
        mask = options.pop("reset_mask", None)
        if options:
            raise RollcastError(f"EnvPool takes no reset options, and was given {list(options)}.")
        if mask is not None:
            observation, info = self._pool.reset(np.flatnonzero(mask))
            rows = info["env_id"]
            return self._spread(observation, rows), self._spread(_own(info), rows)
        if seed is not None or self._pool is None:
            limit = {"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {}
            self._pool = None  # so that there is memory for the new one
            self._pool = self._make(env_seed=self.seeds_from(seed), **limit)
        observation, info = self._pool.reset()
        return observation, _own(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observation, reward, terminated, truncated, info = self._pool.step(actions)
        return observation, reward, terminated, truncated, _own(info)

    def render_rows(self, rows: Sequence[int]) -> Any:
        self._pool._render_mode = "rgb_array"  # where EnvPool's own `make` puts it
        return self._pool.render(list(rows))

    def close_extras(self, **_: Any) -> None:
        self._pool = None  # which ends its threads

    def _spread(self, part: Any, rows: np.ndarray) -> Any:
        """Expand a partial reset's arrays, which hold only `rows`, to a batch padded with zeros."""
        if isinstance(part, dict):
            return {key: self._spread(each, rows) for key, each in part.items()}
        whole = np.zeros((self.num_envs, *part.shape[1:]), part.dtype)
        whole[rows] = part
        return whole


def _own(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _BOOKKEEPING}
