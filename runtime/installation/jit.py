"""Numba's `njit`, with a cache that works on a shared or a read-only disk."""

import os
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.codegen import get_host_cpu_features
from numba.extending import is_jitted

_config: Any = numba.config


def njit(signature: Any = None, uses: Iterable[Path] = (), **options: Any) -> Callable[[Any], Any]:
    """Compile as `numba.njit` does, caching in the first folder that can be written, if any.

    `uses` has any other files whose code or constants are compiled in, which Numba does not watch.
    """

    def decorate(function: Any) -> Any:
        if uses:
            function.__qualname__ += f"_{zlib.crc32(b''.join(map(Path.read_bytes, uses))):08x}"
        if options.get("cache"):
            _name_for_processor(function)
            for folder in _cache_folders():
                with suppress(RuntimeError), _caching_in(folder):  # if it cannot be written
                    return numba.njit(signature, **options)(function)
        return numba.njit(signature, **options | {"cache": False})(function)

    return decorate


def cache_by_processor(dispatchers: Iterable[Any]) -> None:
    """Give each kind of processor its own cache, for functions that `numba.njit` has cached."""
    for dispatcher in filter(is_jitted, dispatchers):
        if dispatcher.stats.cache_path and _name_for_processor(dispatcher.py_func):
            dispatcher.enable_caching()


def _name_for_processor(function: Any) -> bool:
    """Put the kind of processor in the name of a function's cache. Return whether that is new.

    Numba numbers a function's files with no lock. Two kinds that compile at once can take the same
    number, and one then loads the other's machine code in every later run.
    """
    if is_new := not function.__qualname__.endswith(_processor_suffix()):
        function.__qualname__ += _processor_suffix()
    return is_new


@cache
def _processor_suffix() -> str:
    name = llvm.get_host_cpu_name() if _config.CPU_NAME is None else _config.CPU_NAME
    features = get_host_cpu_features() if _config.CPU_FEATURES is None else _config.CPU_FEATURES
    return f"_{zlib.crc32(f'{llvm.get_process_triple()} {name} {features}'.encode()):08x}"


def _cache_folders() -> Iterator[str]:
    """Yield Numba's own choice, and then a temporary folder that no other user can write."""
    with suppress(RuntimeError):
        # For a user with no home at all, Numba would make a folder named `~` in the working one.
        Path(_config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME", "~")).expanduser()
        yield _config.CACHE_DIR  # after which it tries the source's folder, and the home
    try:
        folder = Path(tempfile.gettempdir(), f"rollcast-numba-{os.geteuid()}")
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return
    # A cache is run as code.
    if found.st_uid == os.geteuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o022:
        yield str(folder)


@contextmanager
def _caching_in(folder: str) -> Iterator[None]:
    before = _config.CACHE_DIR
    _config.CACHE_DIR = folder
    try:
        yield
    finally:
        _config.CACHE_DIR = before
