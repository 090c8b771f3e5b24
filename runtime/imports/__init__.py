"""Finds the code that a user names, or gives to `train` as an object.

Never pass these functions a name or an object that was received on a socket. An object has a name
only during the call that it was given to, and goes only to children, through their private pipes.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.imports.sources import loading, stale_modules
from rollcast.runtime.ownership import call_number, owns_process, undo_on_return

SCRIPT = "__main__:"
"""The prefix that names an object which no other process can import."""

_objects: dict[str, Any] = {}
_pickles: dict[str, bytes] = {}
"""Pickled objects by name, each loaded on first use so that env workers need not import torch."""
_callers_path: list[str] = []
_files: dict[str, ModuleType] = {}
_refreshed: dict[str, int] = {}
"""The `call_number` at which each module was last checked for edits. It is checked once a call."""


class UnpicklableError(RollcastError):
    """An object cannot be sent to another process, as when it holds a lock or an open file."""


def register_object(code: Any) -> str:
    """Register a class or function until the library call returns, and return its `module:Name`."""
    module = str(getattr(code, "__module__", None))
    short = getattr(code, "__name__", "")
    if not short.isidentifier():
        short = "lambda"  # a keyword, so that it is never taken for a variable of the script
    has_address = getattr(sys.modules.get(module), short, None) is code and _is_importable(module)
    name = f"{module}:{short}" if has_address else SCRIPT + short
    while _objects.setdefault(name, code) is not code:
        name += "_"
    if has_address:
        stale_modules(module)  # this notes the code as it is, or as the caller has reloaded it
    undo_on_return(_objects.pop, name, None)
    return name


def registered_object(name: str) -> Any:
    """Return the object of this name, or None if it is to be imported. Raise if it is missing."""
    if name in _objects:
        return _objects[name]
    if name in _pickles:
        return _objects.setdefault(name, _unpickle(name))
    if not name.startswith(SCRIPT):
        return None
    short = name.removeprefix(SCRIPT)
    if owns_process() or (code := getattr(sys.modules["__main__"], short, None)) is None:
        raise RollcastError(
            f"{short} was defined in a script or a notebook, and is missing here. From Python, "
            "pass the same object again, as environment=, agent= or network=. Or put it in a "
            "file, and give environment.id, agent.name or agent.network as file.py:NAME."
        )
    undo_on_return(_objects.pop, name, None)
    return _objects.setdefault(name, code)


def pickle_object(name: str, prepare: Callable[[], None] | None = None) -> None:
    """Pickle the registered object of this name, if any, for the children of this call.

    A child calls `prepare` before it first uses the object.
    """
    if (code := registered_object(name)) is None:
        return
    if not name.startswith(SCRIPT) and (edited := stale_modules(module_of(name))):
        raise RollcastError(
            f"{edited[0]} was edited after this process imported it, so the run's other processes "
            f"would get other code. Reload {', then '.join(edited)}, and pass the new "
            f"{name.rpartition(':')[2]}. Or give it by its name, {name!r}, which does that."
        )
    import cloudpickle

    module = sys.modules.get(str(getattr(code, "__module__", None)))
    with ExitStack() as stack:
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        if module and module.__name__ not in by_value and not _is_importable(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _pickles[name] = cloudpickle.dumps((code, prepare))
        except Exception as error:
            raise UnpicklableError(
                f"{name.rpartition(':')[2]} cannot be sent to the run's processes: {error}. Have "
                "it make that itself, or keep the run in this process with executor=debug."
            ) from None
    undo_on_return(_pickles.pop, name, None)
    _callers_path[:] = [str(Path(folder).absolute()) for folder in sys.path]


def objects_for_child() -> dict[str, Any] | None:
    """Return what a child gives to `adopt_objects`, or None if there are no objects."""
    return {"pickles": dict(_pickles), "path": _callers_path} if _pickles else None


def adopt_objects(sent: dict[str, Any] | None) -> None:
    if sent:
        _pickles.update(sent["pickles"])
        _callers_path[:] = sent["path"]


def _unpickle(name: str) -> Any:
    import cloudpickle

    for folder in _callers_path:  # the object may use modules that are beside its script
        import_also_from(folder)
    try:
        code, prepare = cloudpickle.loads(_pickles[name])
    except Exception as error:
        raise UnpicklableError(
            f"{name.rpartition(':')[2]} cannot be rebuilt in another process: {error!r}. Make what "
            "it uses importable, or keep the run in one process with executor=debug."
        ) from None
    if prepare:
        prepare()
    return code


def _is_importable(module: str) -> bool:
    """Return whether a new process with this `sys.path` could import the module."""
    package = module.partition(".")[0]
    return package != "__main__" and any(x.find_spec(package, None) for x in sys.meta_path)


def load_module(name: str) -> ModuleType:
    """Import an installed module, one in the working folder, or a `.py` file.

    What was edited since an earlier call is loaded again, since that is what children will get.
    """
    if name.endswith(".py"):
        name = str(Path(name).expanduser().absolute())
    import_also_from(str(Path(name).parent if name.endswith(".py") else Path.cwd()))
    if _refreshed.get(name) == call_number():
        return _import(name)
    importlib.invalidate_caches()
    with loading(name) as stale:
        for edited in stale:
            _reload(edited)
        module = _import(name)
    _refreshed[name] = call_number()
    return module


def _import(name: str) -> ModuleType:
    if name.endswith(".py"):
        return _files.get(name) or _files.setdefault(name, _load_file(Path(name)))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise RollcastError(
            f"Cannot import {name}: {error}. Install it, or start in the folder that holds it."
        ) from None


def _reload(name: str) -> None:
    _files.pop(name, None)
    if module := sys.modules.get(name):
        with suppress(OSError):  # its bytecode would hide an edit in the second of the last one
            Path(getattr(module, "__cached__", None) or "").unlink()
        importlib.reload(module)


def module_of(name: str) -> str:
    """Return the module of `module:Name`, the absolute path of `file.py:Name`, or else ""."""
    return with_absolute_path(name).rpartition(":")[0] if ":" in name else ""


def import_also_from(folder: str) -> None:
    """Add a folder to `sys.path`. In a library call, it is removed when that returns."""

    def remove() -> None:
        with suppress(ValueError):  # the user's code may have removed it
            sys.path.remove(folder)

    if folder not in sys.path:
        sys.path.append(folder)
        undo_on_return(remove)


def module_name_of_file(path: Path) -> str:
    """Return the module name for a `.py` file, prefixed so that it hides no real module."""
    return f"_rollcast_file_{path.stem}"


def _load_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(module_name_of_file(path), path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise RollcastError(f"There is no file {path}. Give its path from the working folder.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not through the loader, whose bytecode hides an edit in the second of the last one.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def load_object(name: str) -> Any:
    """Import and return the object named by `module:Name` or `file.py:Name`."""
    if (given := registered_object(name)) is not None:
        return given
    module_name, _, attribute = name.rpartition(":")
    if not module_name:
        raise RollcastError(f"{name!r} names no module. Write module:{name} or file.py:{name}.")
    module = load_module(module_name)
    if not hasattr(module, attribute):
        public = (known for known in dir(module) if not known.startswith("_"))
        raise RollcastError(f"{module_name} has no {attribute!r}. {suggest(attribute, public)}")
    return getattr(module, attribute)


def lazy_attributes(**modules: str) -> Callable[[str], Any]:
    """Return a package's `__getattr__` that imports each name from its module on first use.

    Importing the package's other modules then stays cheap.
    """

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(name)
        return getattr(importlib.import_module(modules[name]), name)

    return get


def with_absolute_path(name: str) -> str:
    """Make the path in `file.py:Name` absolute, so that a run can be tested from any folder."""
    file, separator, rest = name.strip().partition(".py:")
    return f"{Path(file).expanduser().absolute()}{separator}{rest}" if separator else file
