"""Acts as a second user of this machine, which only root can do."""

import os
from contextlib import contextmanager

import pytest

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can act as a second user.")


@contextmanager
def as_another_user():
    """Give the sockets and files that are made in this block to `nobody`."""
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
