"""Makes the simulator for tree search, from an environment's own model or else from copies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np

from rollcast.envserver.compiled.group import CompiledGroup
from rollcast.envserver.local.closing import close_env
from rollcast.envserver.local.factory import compiled_constructor
from rollcast.envserver.local.native import SingleEnv
from rollcast.envserver.local.resolve import resolve_recipe
from rollcast.envserver.local.seeded import SeededGroup
from rollcast.envserver.local.tasks import TaskWrapper
from rollcast.envserver.models.fairness import check_fair
from rollcast.envserver.models.model import Model, ModelSimulator, Outcome, SearchError
from rollcast.envserver.models.spare import (
    DEFINE_SAVE_STATE,
    Position,
    Saved,
    SavingCompiled,
    Spare,
    compiled_state,
    saved,
)
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.recorded_env import STATELESS_WRAPPERS, Start
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.runtime.global_generators import GENERATORS_LOCK, preserved_global_generators

_KEEP_THE_RULES = *STATELESS_WRAPPERS, gym.wrappers.TimeLimit, TaskWrapper
_FOUND_FAIR = WeakKeyDictionary[type, set[str]]()


@contextmanager
def _own_generators() -> Iterator[None]:
    with GENERATORS_LOCK, preserved_global_generators():
        yield


class Copies:
    """A simulator whose states are the positions of one spare environment."""

    def __init__(self, env: Any, description: Description, recipe: Recipe) -> None:
        self._env = env
        if isinstance(env, TaskWrapper):  # the player is given its task, so that hides nothing
            env.tasks = env.tasks[:1]
        self._spare = Spare(env, description)
        checked = _FOUND_FAIR.setdefault(type(env.unwrapped), set())
        if repr(recipe) not in checked:
            is_built_in = type(env.unwrapped).__module__.endswith("envs.classic_control")
            check_fair(self._spare, recipe.fully_observed or is_built_in)
            checked.add(repr(recipe))
        self._find: Callable[[int], Position]

    def follow_group(self, group: Any) -> None:
        """Take the roots from the environments of a scalar or a compiled group."""

        def find(row: int) -> Position:
            if isinstance(group, CompiledGroup):
                state = compiled_state(group.arrays.state[row], group.arrays.age[row])
                return Position(Saved(state, []), 0, ())
            env = group.envs[row]
            task = env.task if isinstance(env, TaskWrapper) else None
            return self._saved(env) or self._spare.after(*group.episode(row), task=task)

        self._find = find

    def follow_env(self, env: Any, seed: int | None, actions: Sequence[int]) -> None:
        """Take the root from a user's environment, or from a reset's seed and the moves since."""
        position = self._saved(env) if env is not None and saved(self._env) else None
        if position is None and seed is None:
            raise SearchError(
                f"A search must copy {self._spare.description.name}. Give the seed= of its reset "
                "and the actions= since. env= is enough only if all of it has save_state."
            )
        self._find = lambda _: position or self._spare.after(Start(seed or 0), actions)

    def roots(self, observation: Leaves, envs: np.ndarray) -> np.ndarray:
        with _own_generators():
            positions = list(map(self._find, envs.tolist()))
        for row, position in enumerate(positions):
            pairs = zip(position.observation, observation, strict=False)
            if not all(np.allclose(ours, theirs[row], 1e-5, 1e-6) for ours, theirs in pairs):
                raise SearchError(
                    f"{self._spare.description.name} cannot be copied for a search, since the same "
                    f"start and actions gave another observation. {DEFINE_SAVE_STATE}"
                )
        return np.fromiter(positions, object)

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        seeds = rng.integers(2**32, size=len(states)).tolist()
        with _own_generators():
            moves = list(map(self._spare.step, states, actions.tolist(), seeds))
        positions, rewards, terminated, truncated, _ = zip(*moves, strict=True)
        return Outcome(
            np.fromiter(positions, object),
            tuple(map(np.stack, zip(*(x.observation for x in positions), strict=True))),
            np.array(rewards),
            np.array(terminated),
            np.array([hash(repr(move.seen)) | 1 if move.drew else 0 for move in moves]),
            np.array([a.player != b.player for a, b in zip(states, positions, strict=True)]),
            np.array(truncated),
        )

    def close(self) -> None:
        close_env(self._env)

    def _saved(self, env: Any) -> Position | None:
        if not (state := saved(env)):
            return None
        players = self._spare.description.players
        game = getattr(env.unwrapped, "pettingzoo_env", env)
        return Position(state, players.index(str(game.agent_selection)) if players else 0, ())


def open_simulator(
    recipe: Recipe, step_options: StepOptions = DEFAULT_STEP_OPTIONS
) -> tuple[ModelSimulator | Copies, Recipe]:
    """Return a simulator, and the recipe for the group whose states the search will start from."""
    scalar = replace(recipe, vectorize="scalar", isolate=False)
    options = StepOptions(tasks=step_options.tasks, max_set_size=step_options.max_set_size)
    with _own_generators(), ExitStack() as stack:
        group = SeededGroup(scalar, [0], options)
        stack.callback(group.close)
        group.reset([0])  # it shows any action mask in `info`
        (env,) = group.envs
        description = group.description
        if description.roles and not env.get_wrapper_attr("takes_turns"):
            raise SearchError(
                f"The players of {recipe.id} move at once, and a search needs them to take turns."
            )
        if model := _model_of(env):
            one = description.roles[0].description if description.roles else description
            return ModelSimulator(model, one), recipe
        if recipe.isolate:
            raise SearchError(
                f"A search steps {recipe.id} in its own process. Give environment.isolate=false."
            )
        made = resolve_recipe(recipe)
        if made.clip_reward or made.life_loss_terminates:
            raise SearchError(f"A search cannot clip the rewards of {recipe.id}, or end its lives.")
        if make := compiled_constructor(recipe, step_options):
            return Copies(SavingCompiled(make()), description, recipe), recipe
        copies = Copies(env, description, recipe)
        stack.pop_all()
        return copies, scalar


def _model_of(env: Any) -> Model | None:
    """Return the environment's model, unless a wrapper or a subclass may have changed its rules."""
    env = getattr(env.unwrapped, "pettingzoo_env", env)
    while type(env) in _KEEP_THE_RULES or type(env).__module__.startswith("pettingzoo.utils.wrap"):
        env = env.env
    env = env.vector if isinstance(env, SingleEnv) else env
    if type(env).__module__.startswith("pettingzoo.classic.connect_four"):
        from rollcast.envserver.models import connect_four  # it loads Numba

        is_original = f"{type(env).__module__}.{type(env).__name__}" == connect_four.ORIGINAL
        return connect_four.ConnectFour() if is_original else None
    for kind in type(env).__mro__:
        set_by_init = getattr(getattr(vars(kind).get("__init__"), "__code__", None), "co_names", ())
        if "search_model" in (*vars(kind), *set_by_init):
            return getattr(env, "search_model", None)
        if "step" in vars(kind):
            break
    return None
