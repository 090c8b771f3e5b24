"""Takes Gymnasium's normalising wrappers off an environment, so that the agent can do their work.

Their statistics live in one copy of the environment, and reach no checkpoint, test or export.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from rollcast.envserver.local.closing import close_env
from rollcast.envserver.local.native import SingleEnv
from rollcast.proto.description import NORMALIZERS
from rollcast.runtime.errors import RollcastError

_CLASSES: dict[str, tuple[Any, ...]] = {
    kind: (getattr(wrappers, name), getattr(wrappers.vector, name))
    for kind, name in NORMALIZERS.items()
}
_STATISTICS = {"observations": "obs_rms", "rewards": "return_rms"}
_METHODS = "step", "reset", "observation", "observations"
_NEUTRAL = {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset", "Monitor"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("ActionWrapper", "VectorActionWrapper", "StickyAction", "RepeatAction"),
    *("FrameStackObservation", "DelayObservation", "Wrapper", "VectorWrapper"),
}
"""Wrapper classes whose `step` and `reset` neither change nor read observations or rewards."""
_NEUTRAL_FOR = {
    "observations": {"RewardWrapper", "VectorRewardWrapper"},
    "rewards": {"ObservationWrapper", "VectorObservationWrapper"},
}
_RESHAPING = "FlattenObservation", "ReshapeObservation"
_TRANSFORMS = {
    "observations": ("TransformObservation",),
    "rewards": ("TransformReward", "ClipReward"),
}
_LEAST_CLIP = 5.0


def find_normalizers(env: Any) -> set[str]:
    """Return what is normalised by running statistics in `env`, or in an environment that it holds.

    A wrapper whose statistics are frozen is a fixed function, and does not count.
    """
    found = set()
    waiting = [env]
    seen = {id(env)}
    while waiting:
        env = waiting.pop()
        if kind := _kind_of(env):
            found.add(kind)
        if isinstance(env, AsyncVectorEnv):
            found |= {
                kind
                for kind, name in _STATISTICS.items()
                if all(env.call("has_wrapper_attr", name)) and any(env.call("update_running_mean"))
            }
        for value in getattr(env, "__dict__", {}).values():
            inner = value[0] if type(value) in (list, tuple) and value else value
            if isinstance(inner, gym.Env | VectorEnv) and id(inner) not in seen:
                seen.add(id(inner))
                waiting.append(inner)
    return found


def without_normalizers(env: Any) -> Any:
    """Return `env` without normalising wrappers. Raise if another wrapper needs their output."""
    if not (kinds := find_normalizers(env)):
        return env
    if type(env) in (SyncVectorEnv, AsyncVectorEnv):
        close_env(env)
        makers = [partial(_made_without_normalizers, make) for make in env.env_fns]
        return type(env)(makers, autoreset_mode=env.autoreset_mode)
    if isinstance(env, SingleEnv):
        return SingleEnv(without_normalizers(env.vector))
    if not isinstance(env, gym.Wrapper | VectorWrapper):
        raise _cannot_remove(min(kinds), env)
    inside = find_normalizers(env.env)
    own = _kind_of(env)
    if held := kinds - inside - {own}:
        raise _cannot_remove(min(held), env)
    env.env = without_normalizers(env.env)
    if own:
        if not any(_adds_nothing(type(env), base) for base in _CLASSES[own]):
            raise _cannot_remove(own, env)
        return env.env
    if any(_only_clips(env, kind) for kind in inside):
        return env.env
    for kind in sorted(inside):
        if not _is_neutral(env, kind):
            raise _cannot_remove(kind, env)
    return env


def _made_without_normalizers(make: Callable[[], gym.Env]) -> gym.Env:
    return without_normalizers(make())


def _kind_of(env: Any) -> str | None:
    kinds = (kind for kind, classes in _CLASSES.items() if isinstance(env, classes))
    return next((kind for kind in kinds if env.update_running_mean), None)


def _adds_nothing(subclass: type, base: type) -> bool:
    return all(getattr(subclass, name, None) is getattr(base, name, None) for name in _METHODS)


def _library_name(kind: type) -> str | None:
    """Return the name of a class of Gymnasium or Stable-Baselines3, or None for any other."""
    is_known = kind.__module__.startswith(("gymnasium.", "stable_baselines3."))
    return kind.__name__ if is_known else None


def _is_neutral(wrapper: Any, kind: str) -> bool:
    """Return whether a wrapper does the same job on raw numbers as on normalised ones."""
    if _library_name(type(wrapper)) in _RESHAPING:
        return True
    if kind == "observations" and isinstance(wrapper, _CLASSES["rewards"]):  # a frozen one
        return True
    parents = type(wrapper).__mro__
    authors = (next(x for x in parents if name in vars(x)) for name in ("step", "reset"))
    return set(map(_library_name, authors)) <= _NEUTRAL | _NEUTRAL_FOR[kind]


def _only_clips(wrapper: Any, kind: str) -> bool:
    """Return whether a wrapper only clips outliers, as the agent's own normalisers do."""
    if _library_name(type(wrapper)) not in _TRANSFORMS[kind]:
        return False
    is_vector = isinstance(wrapper, VectorWrapper)
    transform = getattr(wrapper, kind if is_vector else kind.removesuffix("s"))
    shape = (wrapper.num_envs,) if is_vector else ()
    shape = wrapper.observation_space.shape if kind == "observations" else shape
    sizes = np.array([0, 0.25, 1, 3, _LEAST_CLIP, 50, 1e4], np.float32)
    probes = [np.full(shape, value)[()] for value in (*-sizes, *sizes)]
    results = [transform(probe.copy()) for probe in probes]
    if any(np.shape(result) != shape for result in results):
        return False
    bound = max(_LEAST_CLIP, np.max(results))
    return np.array_equal(results, np.clip(probes, -bound, bound))


def _cannot_remove(kind: str, user: Any) -> RollcastError:
    name = NORMALIZERS[kind]
    return RollcastError(
        f"The statistics of {name} would reach no checkpoint, test or export, and the agent "
        f"cannot take its place, since {type(user).__name__} may depend on the normalised {kind}. "
        f"Make {name} the outermost wrapper, or remove it and set agent.normalize_{kind}=true."
    )
