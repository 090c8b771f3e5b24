"""Follows the imports of users' code, to tell whether any of it has been edited.

Code is named by its module, or by the absolute path of its `.py` file. Imports are read from the
source and nothing is run, so every process gets the same answer.
"""

import ast
import hashlib
import re
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

from rollcast.runtime.release import release

_ENTRY_POINT = re.compile(r"([\w.]+):\w+")


@dataclass
class _Source:
    file: str
    digest: str
    is_users: bool
    """Whether the user wrote the module. Only then are its imports followed."""
    imports: tuple[str, ...] = ()
    spec: ModuleSpec | None = None
    """The spec of the loaded module. A reload replaces it."""
    generation: int = 0
    """A count that rises with each load of edited code. A module below an import's is stale."""


_noted: dict[str, _Source] = {}
"""Each module's source as this process has loaded it, by name."""


def digests_of(names: Iterable[str]) -> dict[str, str]:
    """Return a digest of each of these modules and of all that they import, as loaded here.

    A file goes by its name alone, since its folder may move.
    """
    digests = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in _noted:
            stale_modules(name)
        if name not in digests and name in _noted:
            digests[name] = _noted[name].digest
            waiting += _noted[name].imports
    labelled: defaultdict[str, str] = defaultdict(str)
    for name in sorted(digests, key=digests.__getitem__):
        labelled[Path(name).name] += digests[name]
    return dict(labelled)


def first_change(before: dict[str, str], now: dict[str, str]) -> str:
    """Say which module differs between two results of `digests_of`, or return ""."""
    changed = sorted(name for name, digest in before.items() if now.get(name, digest) != digest)
    return f"the code of {changed[0]} has changed" if changed else ""


def is_installed(name: str) -> bool:
    """Return whether a module is Rollcast's or an installed package's, and so not a user's."""
    return bool(digests_of([name])) and not _noted[name].is_users


def stale_modules(root: str) -> list[str]:
    """List the modules among `root` and its imports that were edited, or import an edited one.

    Each comes after those that it imports. Code that is new to this process is noted as it is now.
    """
    return _stale(_read_all(root))


@contextmanager
def loading(root: str) -> Iterator[list[str]]:
    """Yield `stale_modules(root)` for the block to reload, and then record them as current."""
    on_disk = _read_all(root)
    stale = _stale(on_disk)
    for name in stale:
        if on_disk[name].file != _noted[name].file:  # it is another module of the same name
            sys.modules.pop(name, None)
    try:
        yield stale
        generation = _latest_generation() + 1
        _noted.update({name: replace(on_disk[name], generation=generation) for name in stale})
    finally:
        for name in on_disk:
            _noted[name].spec = _spec_of(name)


def _stale(on_disk: dict[str, _Source]) -> list[str]:
    def generation_of_imports(name: str) -> int:
        noted = (_noted[x] for x in on_disk[name].imports if x in _noted)
        return max((source.generation for source in noted), default=0)

    stale = set()
    next_generation = _latest_generation() + 1
    for name, source in on_disk.items():
        source.spec = _spec_of(name)
        if name not in _noted and source.is_users and _was_edited_since_import(source.spec):
            _noted[name] = replace(source, digest="")
        noted = _noted.get(name, source)
        is_edited = noted.is_users and (noted.file, noted.digest) != (source.file, source.digest)
        is_absent = not (source.spec or name.endswith(".py"))
        if noted is source or is_absent or (noted.spec and noted.spec is not source.spec):
            # This process has it as it is now: it is new, or its caller has reloaded it.
            own = next_generation if is_edited else noted.generation
            _noted[name] = replace(source, generation=max(own, generation_of_imports(name)))
        elif is_edited or generation_of_imports(name) > noted.generation:
            stale.add(name)
        _noted[name].spec = source.spec
    while more := {x for x in on_disk.keys() - stale if stale.intersection(on_disk[x].imports)}:
        stale |= more
    return [name for name in on_disk if name in stale]


def _was_edited_since_import(spec: ModuleSpec | None) -> bool:
    """Return whether a file's time or size differs from that in its cached bytecode (PEP 552)."""
    if spec and type(spec.loader) is SourceFileLoader and not sys.dont_write_bytecode:
        with suppress(OSError, struct.error):
            is_hashed, *then = struct.unpack_from("<4x3I", Path(spec.cached or "").read_bytes())
            now = Path(spec.origin or "").stat()
            return not is_hashed and then != [int(now.st_mtime) % 2**32, now.st_size]
    return False


def _latest_generation() -> int:
    return max((source.generation for source in _noted.values()), default=0)


def _read_all(root: str) -> dict[str, _Source]:
    """Read `root` and all that it imports. Each module comes after its own imports."""
    read: dict[str, _Source | None] = {}
    ordered = {}
    stack = [(root, False)]
    while stack:
        name, has_imports_done = stack.pop()
        if has_imports_done:
            ordered[name] = read[name]
        elif name not in read:
            source = read[name] = _read(name)
            stack += [(name, True), *((x, False) for x in (source.imports if source else ()))]
    return {name: source for name, source in ordered.items() if source}


def _read(name: str) -> _Source | None:
    """Return the source that a new process would import, or None if it is missing or Python's."""
    if name.endswith(".py"):
        return _read_file(name, "")
    top = name.partition(".")[0]
    if top == "rollcast":
        return _Source(top, release(), is_users=False)
    if top in sys.stdlib_module_names or top == "__main__" or not (spec := _find(top)):
        return None
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    if {"site-packages", "dist-packages"} & set(Path(place).parts):
        return _Source(place, _installed_digest(top, place), is_users=False)
    for part in name.split(".")[1:]:
        if not (spec := PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))):
            return None
    parent = name.rpartition(".")[0]
    package = parent if spec.submodule_search_locations is None else name
    return _read_file(spec.origin, package, parent) if spec.origin else None


def _find(top: str) -> ModuleSpec | None:
    specs = (finder.find_spec(top, None) for finder in sys.meta_path)
    return next(filter(None, specs), None) or _spec_of(top)


def _spec_of(name: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(name), "__spec__", None)


def _read_file(file: str, package: str, parent: str = "") -> _Source | None:
    try:
        content = Path(file).read_bytes()
    except OSError:
        return None
    imports = {parent}
    with suppress(SyntaxError, ValueError):  # it is native, or importing it will say what is wrong
        imports.update(_imports_in(ast.parse(content), package))
    return _Source(file, hashlib.sha256(content).hexdigest(), True, tuple(sorted(imports - {""})))


def _imports_in(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield each possible module name in this code's imports and `module:Name` strings."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                above = package.rsplit(".", level - 1)[0] if level else ""
                base = ".".join(filter(None, [above, module]))
                yield from (base, *(f"{base}.{alias.name}" for alias in names))
            case ast.Constant(str(text)) if entry_point := _ENTRY_POINT.fullmatch(text):
                yield entry_point[1]


@cache
def _installed_digest(top: str, file: str) -> str:
    """Digest the hashes that the installer listed for a package's files, or else its first file."""
    from importlib.metadata import distributions

    records = (found.read_text("RECORD") or "" for found in distributions(name=top))
    lines = next(records, "").splitlines()
    listed = sorted(x for x in lines if x.startswith(f"{top}/") and "__pycache__" not in x)
    content = "".join(listed).encode()
    with suppress(OSError):
        content = content or Path(file).read_bytes()
    return hashlib.sha256(content).hexdigest()
