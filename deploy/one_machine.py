"""Keeps MPI off the network when all the ranks are on one machine, where shared memory will do."""

import ctypes
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_SO_ATTACH_FILTER = 26
_DROP_EVERY_PACKET = struct.pack("HBBI", 0x06, 0, 0, 0)
"""In Linux's socket filters, the one instruction `return 0`."""


def is_one_machine(ranks: int) -> bool:
    """Return whether the launcher says that all its ranks are here."""
    for name in ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        if name in os.environ:
            return int(os.environ[name]) == ranks
    return os.environ.get("SLURM_STEP_NUM_NODES") == "1"


@contextmanager
def without_network() -> Iterator[None]:
    """Choose the transports for an MPI that starts in this block, unless the user has.

    The choice is then undone, since a simulator may run an MPI job of its own.
    """
    loopback = socket.if_indextoname(1)
    chosen = {
        "UCX_TLS": "self,posix",
        "OMPI_MCA_btl": "self,vader",
        "FI_TCP_IFACE": loopback,
        "FI_SOCKETS_IFACE": loopback,
    }
    added = {name: value for name, value in chosen.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def block_launchers_port() -> None:
    """Block connections to MPICH's mpirun, since any stray byte can end it along with its job.

    It listens on every interface for other machines' helpers, and its ranks inherit that socket.
    Closing the socket would end mpirun too.
    """
    if sys.platform != "linux" or "HYDI_CONTROL_FD" not in os.environ:
        return
    with suppress(psutil.Error, OSError, StopIteration):
        rank = psutil.Process()
        mpirun = next(x for x in rank.parents() if x.name().startswith(("mpirun", "mpiexec")))
        opened_by_mpirun = set(_listening(mpirun)) - set(_listening(mpirun.parent()))
        program = ctypes.create_string_buffer(_DROP_EVERY_PACKET)
        option = struct.pack("HP", 1, ctypes.addressof(program))
        for address, descriptor in _listening(rank).items():
            if address in opened_by_mpirun:
                with socket.socket(fileno=descriptor) as port:
                    port.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)


def _listening(process: psutil.Process | None) -> dict[object, int]:
    """Return the descriptor for each address that a process listens on, if that can be seen."""
    with suppress(psutil.AccessDenied):
        held = process.net_connections("tcp") if process else []
        return {each.laddr: each.fd for each in held if each.status == psutil.CONN_LISTEN}
    return {}
