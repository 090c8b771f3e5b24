"""Makes a recipe's groups, in this process or in processes of their own."""

import traceback
from collections.abc import Sequence
from contextlib import closing

from rollcast.envserver.local.group import Group
from rollcast.envserver.local.isolation import IsolatedGroup
from rollcast.envserver.local.seeded import SeededGroup
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.proto.spaces import mask_size
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.global_generators import preserved_global_generators

AnyGroup = Group | IsolatedGroup


def make_group(
    recipe: Recipe,
    size: int,
    step_options: StepOptions = DEFAULT_STEP_OPTIONS,
    seeds: Sequence[int | None] | None = None,
) -> AnyGroup:
    """Make a group. Given the `seeds` of its first reset, it seeds the global generators too."""
    if recipe.isolate:
        return IsolatedGroup(recipe, size, step_options, seeds)
    if seeds is None:
        return Group(recipe, size, step_options)
    return SeededGroup(recipe, seeds, step_options)


def describe(recipe: Recipe) -> Description:
    """Make one environment to learn its spaces, and check that the wire can carry them."""
    try:
        with preserved_global_generators(), closing(make_group(recipe, 1, seeds=[0])) as group:
            received = Description.from_data(group.description.to_data())
            if mask_size(received.action_space):
                group.reset([0])  # only a reset shows whether `info` has an action mask
            return group.description
    except RollcastError:
        raise
    except Exception as error:
        # Show only the innermost frames, which are in the environment's own code.
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        raise RollcastError(
            f"Cannot make {recipe.id}: {type(error).__name__}: {error}\n"
            f"{''.join(traceback.format_list(frames))}"
            "Check its arguments and wrappers, and that its packages are installed."
        ) from None
