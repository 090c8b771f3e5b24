"""Decides whether Rollcast may change settings that affect a whole process.

Rollcast owns the processes of its commands and their children, and changes those for good. A
library call only borrows its caller's process, so each change that it makes is undone.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_is_owned = False
_library_calls = 0
"""The number of library calls in progress. They may be nested, or on several threads."""
_calls_begun = 0
_undo = ExitStack()
_lock = threading.RLock()


def claim_process() -> None:
    """Declare that this process is Rollcast's own, and not a program that calls it."""
    global _is_owned, _calls_begun
    _is_owned = True
    _calls_begun += 1


def call_number() -> int:
    """Return a number that is new for each command, and for each outermost library call."""
    return _calls_begun


def owns_process() -> bool:
    """Return whether Rollcast owns this process, and so may change it for good."""
    return _is_owned


def may_change_process() -> bool:
    """Return whether this process may be changed, if each change is given to `undo_on_return`."""
    return _is_owned or _library_calls > 0


@contextmanager
def library_call() -> Iterator[None]:
    """Allow changes to the process in this block, and undo them when the last such block ends."""
    global _library_calls, _calls_begun
    with _lock:
        _calls_begun += not _library_calls
        _library_calls += 1
    try:
        yield
    finally:
        with _lock:
            _library_calls -= 1
            if not _library_calls:
                _undo.close()


def undo_on_return(undo: Callable[..., Any], *arguments: Any) -> None:
    """Call `undo(*arguments)` when the library call returns. Outside one, do nothing."""
    with _lock:
        if _library_calls and not _is_owned:
            _undo.callback(undo, *arguments)


@contextmanager
def collection_paused() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def without_gc_of_imports() -> Iterator[None]:
    """Pause garbage collection in this block, then exempt every existing object from it for good.

    Import users' code only after the block: their open files may be flushed only by the collection
    at exit.
    """
    with collection_paused():
        yield
        gc.freeze()
