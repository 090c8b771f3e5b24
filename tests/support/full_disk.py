"""Makes writes fail part of the way through, as on a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def files_limited_to(size):
    """Let no file that this process writes grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
