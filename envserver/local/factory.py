"""Makes a recipe's groups, in this process or in processes of their own."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace

import gymnasium as gym

from rollcast.envserver.batched.base import Adapter
from rollcast.envserver.check.copies import ignores_seed
from rollcast.envserver.compiled.env import CompiledEnv
from rollcast.envserver.compiled.group import CompiledGroup, describe_compiled
from rollcast.envserver.local.group import Group
from rollcast.envserver.local.isolation import IsolatedGroup
from rollcast.envserver.local.resolve import CLASSIC_CONTROL, resolve_recipe
from rollcast.envserver.local.seeded import SeededGroup, import_seeded
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.proto.spaces import mask_size
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.global_generators import GlobalGenerators, preserved_global_generators

AnyGroup = Group | IsolatedGroup | CompiledGroup


def make_group(
    recipe: Recipe,
    size: int,
    step_options: StepOptions = DEFAULT_STEP_OPTIONS,
    seeds: Sequence[int | None] | None = None,
) -> AnyGroup:
    """Make a group. Given the `seeds` of its first reset, it seeds the global generators too."""
    if recipe.isolate:
        return IsolatedGroup(recipe, size, step_options, seeds)
    if seeds is not None:
        import_seeded(recipe)
    if make := compiled_constructor(recipe, step_options):
        with nullcontext() if seeds is None else GlobalGenerators("make", seeds):
            env = make()
        return CompiledGroup(env, recipe, size, step_options)
    if seeds is None:
        return Group(recipe, size, step_options)
    return SeededGroup(recipe, seeds, step_options)


def compiled_constructor(
    recipe: Recipe, step_options: StepOptions = DEFAULT_STEP_OPTIONS
) -> Callable[[], CompiledEnv] | None:
    """Return the compiled environment's constructor, or None if a setting needs Python's steps."""
    needs_python = recipe.vectorize == "scalar" or recipe.wrappers or recipe.isolate
    if needs_python or step_options.tasks or step_options.raw or step_options.next_step:
        return None
    return resolve_recipe(recipe).compiled


def describe_built_in(recipe: Recipe) -> Description | None:
    """Describe a classic control task that will be stepped compiled. Return None for any other.

    This loads no kernel and none of the user's code, so any process can afford it.
    """
    spec = gym.registry.get(recipe.id)
    is_built_in = spec and str(spec.entry_point).startswith(CLASSIC_CONTROL)
    if make := is_built_in and compiled_constructor(recipe):
        return describe_compiled(make(), recipe)
    return None


def describe(recipe: Recipe) -> Description:
    """Make one environment to learn its spaces, and check that the wire can carry them.

    With `recipe.batch`, a batched simulator is made at its real size, and kept for the next group.
    """
    try:
        if built_in := describe_built_in(recipe):
            return built_in
        options = StepOptions(idle_steps=recipe.batch is not None)
        seeds = [recipe.seed]
        with preserved_global_generators(), closing(make_group(recipe, 1, options, seeds)) as group:
            received = Description.from_data(group.description.to_data())
            is_adapted = isinstance(group, Group) and isinstance(group.vector, Adapter)
            if mask_size(received.action_space) and not is_adapted:
                group.reset([*range(received.batch or 1)])  # it shows any action mask in `info`
            if received.batch and not is_adapted and ignores_seed(group.reset, received.batch):
                return replace(group.description, ignores_seed=True)
            return group.description
    except RollcastError:
        raise
    except Exception as error:
        # Show only the innermost frames, which are in the environment's own code.
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if "/jax/_src/" not in frame.filename][-3:]
        raise RollcastError(
            f"Cannot make {recipe.id}: {type(error).__name__}: {error}\n"
            f"{''.join(traceback.format_list(frames))}"
            "Check its arguments and wrappers, and that its packages are installed."
        ) from None
