"""Imports the code that a user names. Never pass these functions a name received on a socket."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.ownership import undo_on_return

_registered_objects: dict[str, Any] = {}


def register_object(factory: Any) -> str:
    """Return a `module:Name` under which this process can find a live class or function."""
    has_name = getattr(factory, "__qualname__", "").isidentifier()
    name = f"{factory.__module__}:{factory.__qualname__}" if has_name else "__main__:make_env"
    _registered_objects[name] = factory
    return name


def registered_object(name: str) -> Any:
    """Return the object that `register_object` gave this name, or None."""
    return _registered_objects.get(name)


def load_module(name: str) -> ModuleType:
    """Import an installed module, one in the working folder, or a `.py` file."""
    if name.endswith(".py"):
        path = Path(name).expanduser().absolute()
        import_also_from(str(path.parent))
        return _load_file(path)
    import_also_from(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise RollcastError(
            f"Cannot import {name}: {error}. Install it, or start in the folder that holds it."
        ) from None


def import_also_from(folder: str) -> None:
    """Add a folder to `sys.path`. In a library call, it is removed when that returns."""

    def remove() -> None:
        with suppress(ValueError):  # the user's code may have removed it
            sys.path.remove(folder)

    if folder not in sys.path:
        sys.path.append(folder)
        undo_on_return(remove)


@cache
def _load_file(path: Path) -> ModuleType:
    # The prefix keeps a file such as `random.py` from replacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"_rollcast_file_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise RollcastError(f"There is no file {path}. Give its path from the working folder.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_object(name: str) -> Any:
    """Import and return the object named by `module:Name` or `file.py:Name`."""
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
