"""Identifies an environment's code, to judge how far a restore of it can be trusted."""

from functools import partial
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec

from rollcast.envserver.envs.tetris import ROM_IDS
from rollcast.envserver.local.lookup import find_environment
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.snapshots import Restoring
from rollcast.runtime.imports import module_of
from rollcast.runtime.imports.sources import digests_of, first_change, is_installed

_KNOWN_PACKAGES = {
    *("rollcast", "gymnasium", "gymnasium_robotics", "ale_py"),
    *("minigrid", "minatar", "pettingzoo", "mpe2"),
}
"""The presets' packages, whose environments keep state across episodes only in attributes."""


class EnvironmentCode(NamedTuple):
    digests: dict[str, str] | None
    """The digest of each module in use. None if a part is defined in a script, with no module."""
    is_known: bool
    """Whether all the modules belong to `_KNOWN_PACKAGES`."""

    def judge(
        self, restoring: Restoring, saved: dict[str, str] | None, saves_itself: bool
    ) -> Restoring:
        """Add doubts about the code to a finished restore. `saved` is the snapshot's `digests`."""
        if saved is None or self.digests is None:
            return restoring._replace(unknown="the environment's code cannot be compared")
        if change := first_change(saved, self.digests):
            return restoring._replace(doubt=change)
        if saves_itself or self.is_known:
            return restoring
        return restoring._replace(
            unknown="the environment has no save_state, and may keep state across episodes"
        )


def code_of(recipe: Recipe) -> EnvironmentCode:
    """Return the digests of a recipe's code as this process loaded it, before any later edit."""
    modules = _modules_of(recipe)
    if "__main__" in modules:
        return EnvironmentCode(None, is_known=False)
    is_known = all(x.partition(".")[0] in _KNOWN_PACKAGES and is_installed(x) for x in modules)
    return EnvironmentCode(digests_of(modules), is_known)


def _modules_of(recipe: Recipe) -> list[str]:
    modules = ["rollcast", "gymnasium", module_of(recipe.id)]
    for text in recipe.wrappers:
        name = text.partition("(")[0].strip()
        modules.append(module_of(name) or name.rpartition(".")[0])
    found = None if ROM_IDS.fullmatch(recipe.id) else find_environment(recipe.id)
    makers: list[Any] = [] if ":" in recipe.id else [found]
    if isinstance(found, EnvSpec):
        wrappers = (wrapper.entry_point for wrapper in found.additional_wrappers)
        makers = [found.entry_point, found.vector_entry_point, *wrappers]
    modules += map(_module_of_maker, filter(None, makers))
    return sorted(set(filter(None, modules)))


def _module_of_maker(maker: Any) -> str:
    if isinstance(maker, str):
        return module_of(maker)
    return (maker.func if isinstance(maker, partial) else maker).__module__
