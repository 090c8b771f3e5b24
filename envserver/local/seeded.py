"""A group with its own state of the global random generators, for environments that use them."""

from collections.abc import Sequence
from dataclasses import replace

from rollcast.envserver.local.group import Group
from rollcast.envserver.local.resolve import import_code
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.snapshots import Restoring, Snapshot
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.global_generators import GlobalGenerators


def import_seeded(recipe: Recipe) -> None:
    """Import a recipe's code under global generators that no group's seeds affect.

    Only a process's first group imports anything, and which group that is depends on timing.
    """
    with GlobalGenerators("import"):
        import_code(recipe)


class SeededGroup(Group):
    """Makes, resets and steps its environments under global generators keyed by their seeds."""

    _is_seeded = True

    def __init__(
        self,
        recipe: Recipe,
        seeds: Sequence[int | None],
        step_options: StepOptions,
        first_env: int = 0,
    ) -> None:
        import_seeded(recipe)
        self.generators = GlobalGenerators("make", seeds)
        with self.generators:
            recipe = replace(recipe, seed=seeds[0] or 0)
            super().__init__(recipe, len(seeds), step_options, first_env)

    def reset(self, seeds: Sequence[int | None], options: dict | None = None) -> Leaves:
        if any(seed is not None for seed in seeds):
            self.generators = GlobalGenerators("play", seeds)
        with self.generators:
            return super().reset(seeds, options)

    def step(self, action: Leaves) -> Step:
        with self.generators:
            return super().step(action)

    def snapshot(self) -> Snapshot:
        if self.generators.were_drawn_from:  # each draw depended on the other environments'
            return Snapshot(None, "it draws from the global random generators")
        return super().snapshot()

    def restore(self, snapshot: bytes | None) -> Restoring:
        with self.generators:
            return super().restore(snapshot)
