"""Functional JAX environments in gymnax's and Brax's forms, stepped by one jitted call.

Their own resets lose the final observation, and Brax's returns to one cached state. So the bare
environment is stepped, and each that ends is reset here from a fresh key.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from rollcast.envserver.batched.base import Adapter, infer_space
from rollcast.envserver.recovery.snapshots import pack, unpack
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.ownership import owns_process

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the learner may share the GPU
if owns_process():  # each step is read at once, so handing it to another thread only adds a wait
    jax.config.update("jax_cpu_enable_async_dispatch", False)
_BRAX_EPISODE_STEPS = 1000


class _Row(NamedTuple):
    """One environment's state between steps. In a batch, each field has a leading axis."""

    key: Any
    observation: Any
    state: Any
    age: Any


class _Functions(NamedTuple):
    """The pure functions and the spaces of one environment, with no automatic reset."""

    reset: Callable[[Any], tuple[Any, Any]]
    """Maps a key to (observation, state)."""
    step: Callable[[Any, _Row, Any], tuple]
    """Maps (key, row, action) to (observation, state, reward, terminated, truncated, info)."""
    observations: spaces.Space | None
    actions: spaces.Space
    time_limit: int | None = None


class JaxVector(Adapter):
    takes_time_limit = True

    def __init__(self, env: Any, params: Any, size: int, time_limit: int | None) -> None:
        one = _from_brax(env) if hasattr(env, "action_size") else _from_gymnax(env, params)
        self._one = one._replace(time_limit=time_limit or one.time_limit)
        self._begin = jax.jit(jax.vmap(lambda seed: self._first_row(jax.random.PRNGKey(seed))))
        self._advance = jax.jit(self._step_all)
        self._rows: Any = None
        rows = self._begin.eval_shape(np.zeros(size, np.int32))
        first = rows.observation
        observations = one.observations
        # Some of gymnax's tasks declare a shape that they do not give.
        if observations is None or (
            hasattr(first, "shape") and observations.shape != first.shape[1:]
        ):
            observations = infer_space(first)
        super().__init__(size, observations, one.actions)
        # A step that cannot be traced fails here, and not as a fault in the middle of a run.
        self._advance.eval_shape(rows, create_empty_array(self.single_action_space, size))

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        self._rows = self._begin(np.array(self.seeds_from(seed), np.int32))
        return jax.tree.map(np.asarray, self._rows.observation), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        self._rows, results = self._advance(self._rows, actions)
        return jax.tree.map(np.asarray, (self._rows.observation, *results))

    def save_state(self) -> bytes:
        return pack(list(map(np.asarray, jax.tree.leaves(self._rows))))

    def load_state(self, state: bytes) -> None:
        self._rows = jax.tree.unflatten(jax.tree.structure(self._rows), unpack(state))

    def _first_row(self, key: Any) -> _Row:
        key, reset_key = jax.random.split(key)
        # A Python number has a weak type, which a step would change, and so compile twice.
        row = _Row(key, *self._one.reset(reset_key), 0)
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), row)

    def _step_one(self, row: _Row, action: Any) -> tuple[_Row, tuple]:
        key, step_key = jax.random.split(row.key)
        observation, state, reward, *flags, info = self._one.step(step_key, row, action)
        terminated, truncated = (jnp.reshape(flag, ()).astype(bool) for flag in flags)
        if self._one.time_limit:
            truncated |= row.age + 1 >= self._one.time_limit
        info = {key: x for key, x in info.items() if jnp.isscalar(x) and key != "discount"}
        info["final_obs"] = observation
        results = jnp.reshape(reward, ()), terminated, truncated & ~terminated, info
        return _Row(key, observation, state, row.age + 1), results

    def _step_all(self, rows: _Row, actions: Any) -> tuple[_Row, tuple]:
        rows, results = jax.vmap(self._step_one)(rows, actions)
        ended = results[1] | results[2]

        def restarted(first: Any, now: Any) -> Any:
            mask = ended.reshape(-1, *[1] * (now.ndim - 1))
            return jnp.where(mask, first.astype(now.dtype), now)

        def restart() -> _Row:
            return jax.tree.map(restarted, jax.vmap(self._first_row)(rows.key), rows)

        return jax.lax.cond(ended.any(), restart, lambda: rows), results


def _from_gymnax(env: Any, params: Any) -> _Functions:
    params = getattr(env, "default_params", None) if params is None else params
    limit = getattr(params, "max_steps_in_episode", None)
    # A wrapper lends out the bare environment's `step_env`, which would go around it.
    step_env = getattr(type(env), "step_env", None)
    is_bare = step_env and step_env.__qualname__ != "Environment.step_env"

    def step_bare(key: Any, row: _Row, action: Any) -> tuple:
        observation, state, reward, *flags, info = env.step_env(key, row.state, action, params)
        if len(flags) == 1 and hasattr(env, "is_truncated"):
            flags.append(env.is_truncated(state, params))
        elif len(flags) == 1 and limit is not None:
            # Older releases have one flag. An episode that ends under a longer limit too has
            # terminated. The compiler shares the work of the two calls.
            changed = getattr(params, "replace", None) or params._replace
            longer = env.step_env(key, row.state, action, changed(max_steps_in_episode=limit + 1))
            flags.insert(0, jnp.logical_and(flags[0], longer[3]))
        return observation, state, reward, *[*flags, False][:2], info

    def step_wrapped(key: Any, row: _Row, action: Any) -> tuple:
        observation, state, reward, *flags, info = env.step(key, row.state, action, params)
        if len(flags) == 1:
            is_late = limit is not None and row.age + 1 >= limit
            flags = [jnp.logical_and(flags[0], jnp.logical_not(is_late)), flags[0]]
        ended = jnp.logical_or(*flags)  # it has then reset itself, so the one before stands in
        last = jax.tree.map(lambda x, y: jnp.where(ended, x, y), row.observation, observation)
        return last, state, reward, *flags, info

    return _Functions(
        lambda key: env.reset(key, params),
        step_bare if is_bare else step_wrapped,
        _from_gymnax_space(env.observation_space(params)),
        _from_gymnax_space(env.action_space(params)),
    )


def _from_gymnax_space(space: Any) -> spaces.Space:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if isinstance(parts := getattr(space, "spaces", None), dict):
        return spaces.Dict([(key, _from_gymnax_space(part)) for key, part in parts.items()])
    if parts:
        return spaces.Tuple(map(_from_gymnax_space, parts))
    dtype: Any = np.uint8 if space.dtype == np.uint8 else np.float32
    low, high = (np.broadcast_to(dtype(x), space.shape) for x in (space.low, space.high))
    return spaces.Box(low, high, dtype=dtype)


def _from_brax(env: Any) -> _Functions:
    env = _without_batch_wrappers(env)

    def reset(key: Any) -> tuple[Any, Any]:
        state = env.reset(key)
        return state.obs, state

    def step(_: Any, row: _Row, action: Any) -> tuple:
        state = env.step(row.state, action)
        truncated = getattr(state, "info", {}).get("truncation", 0) != 0
        terminated = jnp.logical_and(state.done, jnp.logical_not(truncated))
        return state.obs, state, state.reward, terminated, truncated, getattr(state, "metrics", {})

    limit = getattr(getattr(env, "_config", None), "episode_length", _BRAX_EPISODE_STEPS)
    actions = spaces.Box(-1, 1, (int(env.action_size),))
    return _Functions(reset, step, None, actions, getattr(env, "episode_length", limit))


def _without_batch_wrappers(env: Any) -> Any:
    name = type(env).__name__
    if "DomainRandomization" in name:
        raise RollcastError(
            f"{name} is made for a batch, and Rollcast batches environments itself. Return the "
            "environment without it, and draw what varies in its reset."
        )
    if "env" in vars(env):
        env.env = _without_batch_wrappers(env.env)
    return env.env if name.endswith(("AutoResetWrapper", "VmapWrapper")) else env
