"""Keeps the garbage collector off libraries, which it would search again and again for nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gc_of_imports() -> Iterator[None]:
    """Never collect what exists by the end of this, even at exit.

    It must come before users' code, whose open files may be flushed only by that last collection.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
