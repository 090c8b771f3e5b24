"""Acts as a second user of this machine, which only root can do."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from rollcast.proto.addresses import Address

NOBODY = 65534
needs_root = pytest.mark.needs(root=True)


@contextmanager
def as_another_user():
    """Give the sockets and files that are made in this block to `nobody`."""
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@contextmanager
def tunnel(target, uid=NOBODY, at=None):
    """Yield an address that leads to `target`. Both ends of it have that user for their peer."""
    at = at or Address("127.0.0.1")
    ends = [end.path or str(end.port) for end in (at, Address.parse(str(target)))]
    command = sys.executable, "-IS", Path(__file__).with_name("relay.py"), str(uid), *ends
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            port = relay.stdout.readline()
            yield at if at.path else Address(at.host, int(port))
        finally:
            relay.kill()
