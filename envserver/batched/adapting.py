"""Tells which kind of batched simulator a user's class or function made, and adapts it."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from rollcast.envserver.batched.pools import PoolVector, adopt_pool, is_pool, pool_by_name
from rollcast.envserver.batched.tensors import TorchVector
from rollcast.envserver.games.lookup import is_game
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.installation.extras import require

LARGE_BATCH = 256
"""The default size of a simulator whose environments cost little each."""


def adapt(made: Any, recipe: Recipe, size: int) -> VectorEnv | None:
    """Return a batched simulator as a vector environment, or None if `made` is not one."""
    bare = getattr(made, "unwrapped", made)
    if isinstance(made, VectorWrapper) and is_pool(bare):
        made.env = adapt(made.env, recipe, size) or made.env
        return made
    made = adopt_pool(made) if is_pool(made) else made
    if isinstance(made, PoolVector):
        made.max_episode_steps = recipe.max_episode_steps
    if isinstance(made, VectorEnv):
        return made
    if isinstance(made, gym.Env):
        is_isaac = all(hasattr(bare, x) for x in ("num_envs", "device", "single_action_space"))
        return TorchVector(made) if is_isaac else None
    if is_game(made):
        return None
    env, params = made if type(made) is tuple and len(made) == 2 else (made, None)
    is_functional = hasattr(env, "action_size") or callable(getattr(env, "action_space", None))
    if is_functional and "jax" in sys.modules:
        from rollcast.envserver.batched.functional import JaxVector  # it loads JAX

        return JaxVector(env, params, size, recipe.max_episode_steps)
    is_torch = hasattr(made, "num_envs") or hasattr(made, "get_observations")
    return TorchVector(made) if is_torch else None


def gymnax_by_name(name: str, /, **kwargs: Any) -> tuple[Any, Any]:
    """Return a gymnax environment and its parameters. `kwargs` may set those of either."""
    require("gymnax", f"gymnax:{name}")
    import gymnax

    if name not in gymnax.registered_envs:
        raise RollcastError(f"gymnax has no {name!r}. {suggest(name, gymnax.registered_envs)}")
    env, params = gymnax.make(name)
    changes = {key: kwargs.pop(key) for key in list(kwargs) if key in vars(params)}
    if kwargs:
        env, params = gymnax.make(name, **kwargs)
    return env, params.replace(**changes)


BY_NAME: dict[str, Callable[..., Any]] = {"envpool": pool_by_name, "gymnax": gymnax_by_name}
"""The constructor for each prefix of an id such as `envpool:TASK`."""


def default_size(factory: Any) -> int:
    """Return how many environments a class or function makes, if the run does not say."""
    count = inspect.signature(factory).parameters.get("num_envs")
    if count and isinstance(count.default, int) and count.default > 1:
        return count.default
    # Gymnasium's own vectors may start a process for each.
    return 8 if count and not hasattr(factory, "get_observations") else LARGE_BATCH
