"""Resolves a recipe's id and arguments into the constructors of its environments."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from rollcast.envserver.batched.adapting import adapt, default_size
from rollcast.envserver.batched.tensors import CONTRACT, TorchVector
from rollcast.envserver.compiled.env import CompiledEnv, can_step_compiled
from rollcast.envserver.envs.atari import atari_constructors, is_atari
from rollcast.envserver.envs.tetris import ROM_IDS
from rollcast.envserver.games.lookup import is_game
from rollcast.envserver.local.closing import close_env
from rollcast.envserver.local.constructors import EnvConstructors
from rollcast.envserver.local.lookup import find_environment, find_wrapper
from rollcast.envserver.local.native import SingleEnv
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.global_generators import GlobalGenerators

CLASSIC_CONTROL = "gymnasium.envs.classic_control."

gym.register("Llvm-v0", "rollcast.envserver.envs.llvm.ordering:PassOrdering")
gym.register("Llvm-v1", "rollcast.envserver.envs.llvm.ordering:PipelineOrdering")


def import_code(recipe: Recipe) -> None:
    """Import the modules of a recipe's environment and wrappers, without making either."""
    found = None if ROM_IDS.fullmatch(recipe.id) else find_environment(recipe.id)
    if isinstance(found, EnvSpec):
        entry_point = found.entry_point or found.vector_entry_point
        if isinstance(entry_point, str):
            load_env_creator(entry_point)
    for text in recipe.wrappers:
        find_wrapper(text)


def resolve_recipe(recipe: Recipe) -> EnvConstructors:
    if game := ROM_IDS.fullmatch(recipe.id):
        from rollcast.envserver.envs.tetris.pixels import tetris_constructors  # it loads OpenCV

        return tetris_constructors(game[1], recipe)
    found = find_environment(recipe.id)
    if not isinstance(found, EnvSpec):
        return _from_factory(found, recipe)
    if is_atari(found):
        return atari_constructors(found, recipe)
    kwargs: dict[str, Any] = dict(recipe.kwargs)
    if recipe.max_episode_steps:
        kwargs["max_episode_steps"] = recipe.max_episode_steps

    def vector(size: int) -> VectorEnv:
        return gym.make_vec(found, size, "vector_entry_point", **kwargs)

    if found.entry_point is None:
        return EnvConstructors(lambda: SingleEnv(vector(1)), vector, default_size=8)

    def scalar() -> gym.Env:
        # By id, since Gymnasium takes a spec's own wrappers and checker over these arguments.
        return gym.make(found.id, **{"disable_env_checker": True, **kwargs})

    has_vector = found.vector_entry_point is not None and not found.additional_wrappers
    return EnvConstructors(
        scalar,
        vector if has_vector else None,
        vector_when_raw=False,
        compiled=_compiled_constructor(found, kwargs),
    )


def _compiled_constructor(spec: EnvSpec, given: dict[str, Any]) -> Callable[[], CompiledEnv] | None:
    """Return the constructor of a registered id's compiled class, if one takes these arguments."""
    if spec.additional_wrappers:
        return None
    kwargs = spec.kwargs | given
    limit = kwargs.pop("max_episode_steps", None) or spec.max_episode_steps
    maker: Any = spec.entry_point
    maker = load_env_creator(maker) if isinstance(maker, str) else maker
    if getattr(maker, "__module__", "").startswith(CLASSIC_CONTROL):
        maker = _compiled_task(maker, spec.vector_entry_point)
        if kwargs.get("render_mode") in (None, "rgb_array"):
            kwargs.pop("render_mode", None)
    if can_step_compiled(maker) and kwargs.keys() <= inspect.signature(maker).parameters.keys():
        return partial(_make_compiled, maker, kwargs, limit)
    return None


def _compiled_task(original: Any, vector_entry_point: Any) -> Any:
    """Return the compiled class that reproduces a classic control task of Gymnasium's, if any."""
    if not importlib.util.find_spec("numba"):  # an env server may be installed without it
        return None
    from rollcast.envserver.envs.classic_control import BY_ORIGINAL  # it loads Numba

    task = BY_ORIGINAL.get(original)
    vector = vector_entry_point
    vector = load_env_creator(vector) if isinstance(vector, str) else vector
    return task if task and task.original_vector is vector else None


def _make_compiled(maker: Any, kwargs: dict[str, Any], limit: int | None) -> CompiledEnv:
    """Make a compiled environment, with the shorter of `limit` and its own time limit."""
    env = maker(**kwargs)
    env.max_episode_steps = min(filter(None, [limit, env.max_episode_steps]), default=None)
    return env


def _from_factory(factory: Callable[..., Any], recipe: Recipe) -> EnvConstructors:
    """Return the constructors for a class or function that makes one environment or a batch."""
    parameters = inspect.signature(factory).parameters
    takes_count = "num_envs" in parameters
    if takes_count and "num_envs" in recipe.kwargs:
        raise RollcastError("Give the number of environments as environment.count, not in kwargs.")
    seed = parameters.get("seed")
    wants_seed = seed and seed.default in (None, seed.empty)
    spare: list[Any] = []

    def make(size: int) -> Any:
        if spare:
            return spare.pop()
        if not takes_count:
            return factory(**recipe.kwargs)
        with GlobalGenerators("make", [recipe.seed]):  # all that is known before its size is
            if torch := sys.modules.get("torch"):
                torch.manual_seed(recipe.seed)  # for every device
            seeded = {"seed": recipe.seed} if wants_seed else {}
            return factory(num_envs=size, **(seeded | recipe.kwargs))

    def vector(size: int) -> VectorEnv | None:
        is_seeded = takes_count and "torch" in sys.modules
        made = make(size)
        batched = adapt(made, recipe, size)
        if is_seeded and isinstance(batched, TorchVector):
            batched.unused_seed = recipe.seed
        if not batched:
            spare.append(made)
        elif recipe.max_episode_steps and not getattr(batched.unwrapped, "takes_time_limit", 0):
            _refuse_to_split(batched, recipe)
            close_env(batched)
            return None
        return batched

    def scalar() -> gym.Env:
        env = make(1)
        if batched := adapt(env, recipe, 1):
            _refuse_to_split(batched, recipe, is_fixed=batched.num_envs > 1)
            env = SingleEnv(batched)
        if is_game(env):  # it becomes a gym.Env, with a time limit, after its own wrappers
            return env
        if not isinstance(env, gym.Env):
            raise RollcastError(
                f"{recipe.id} gave {env!r:.80}, which is not a gymnasium.Env. Return one, a "
                "PettingZoo, gymnax or Brax environment, or take a `num_envs` argument and return "
                f"a VectorEnv or a torch simulator. {CONTRACT}"
            )
        try:
            inspect.signature(env.reset).bind(seed=0)
        except TypeError:
            raise RollcastError(
                f"The reset of {recipe.id} takes no seed. Write it as "
                "`def reset(self, *, seed=None, options=None)`."
            ) from None
        return recipe.with_time_limit(env)

    if can_step_compiled(factory):
        compiled = partial(_make_compiled, factory, recipe.kwargs, recipe.max_episode_steps)
        return EnvConstructors(scalar, compiled=compiled)
    return EnvConstructors(scalar, vector, default_size=default_size(factory))


def _refuse_to_split(vector: VectorEnv, recipe: Recipe, is_fixed: bool = False) -> None:
    """Raise unless a batched simulator can be made again for each single environment."""
    if is_fixed or isinstance(vector, TorchVector):
        raise RollcastError(
            f"{recipe.id} steps and resets all its environments together. So it cannot have "
            "environment.wrappers, max_episode_steps, isolate or vectorize=scalar, nor tasks or "
            "hindsight. Put what you need in its own code."
        )
