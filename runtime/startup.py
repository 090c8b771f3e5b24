"""Keeps the garbage collector from scanning imported libraries, which it would never free."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gc_of_imports() -> Iterator[None]:
    """Pause garbage collection in this block, then exempt every existing object from it for good.

    Import users' code only after the block: their open files may be flushed only by the collection
    at exit.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
