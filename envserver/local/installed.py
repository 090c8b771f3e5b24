"""Finds the installed packages that may register an environment's id, without importing any."""

import importlib.metadata
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_NEEDS_GYMNASIUM = re.compile(r"gymnasium(?![\w.-])", re.I)
_USUAL_AFFIXES = re.compile(r"gymnasium|gym|envs?|[\W_]")


def packages_that_may_register(env_id: str) -> list[str]:
    """Return the packages that are named like the id's first word, or whose source spells it."""
    word = re.split(r"[-/]", env_id)[0]
    if not (bare := _bare(word)):
        return []
    modules = pkgutil.iter_modules([*sys.path, str(Path.cwd())])
    found = {module.name for module in modules if _bare(module.name) == bare}
    spelling = re.compile(rb"""["']%b\b""" % re.escape(word).encode(errors="replace"))
    found |= {name for name in _users_of_gymnasium() if _registers(name, spelling)}
    return sorted(found - sys.stdlib_module_names - {"rollcast"})


def _bare(name: str) -> str:
    return _USUAL_AFFIXES.sub("", name.lower())


def _users_of_gymnasium() -> Iterator[str]:
    """Yield the top-level names of the distributions that require Gymnasium."""
    for distribution in importlib.metadata.distributions():
        if any(map(_NEEDS_GYMNASIUM.match, distribution.requires or ())):
            names = {file.parts[0].removesuffix(".py") for file in distribution.files or ()}
            # An editable installation lists none of its own files.
            names.update((distribution.read_text("top_level.txt") or "").split())
            names.add(distribution.name.lower().replace("-", "_"))
            yield from filter(str.isidentifier, names - sys.modules.keys())


def _registers(package: str, spelling: re.Pattern[bytes]) -> bool:
    """Return whether one of the package's files has both `spelling` and the word `register`."""
    if (spec := importlib.util.find_spec(package)) is None:
        return False
    folders = spec.submodule_search_locations or ()
    files = [file for folder in folders for file in Path(folder).rglob("*.py")]
    sources = (file.read_bytes() for file in files or [Path(spec.origin or "")] if file.is_file())
    return any(b"register" in source and spelling.search(source) for source in sources)
