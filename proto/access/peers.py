"""Tells whether the other end of a connection on this machine belongs to this user.

Root counts as this user. It can read all that they have anyway, and it owns the relays by which
Docker and WSL carry a user's own connections.
"""

import errno
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

Endpoint = tuple[str, int]

# Linux's sock_diag(7): a netlink header, then `inet_diag_req_v2` or `inet_diag_msg`.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_QUERY = struct.Struct("=IHH8x BB2xI 2s2s16s16s4xq")
_ANSWER = struct.Struct("=4xH10x xB62xII")
_TCP_LISTEN = 10


def is_own_peer(connection: socket.socket) -> bool | None:
    """Return whether this user holds the other end of a TCP or Unix connection.

    It is False if that end is on another machine, is closed, or has not been accepted yet. It is
    None only on a system that never tells, so no peer can bring that about.
    """
    try:
        if connection.family == socket.AF_UNIX:
            return is_own_user(_unix_peer_uid(connection))
        is_own = _working_lookup()
        return is_own and is_own(connection.getpeername()[:2], connection.getsockname()[:2])
    except OSError:
        return False


def is_stranger(connection: socket.socket) -> bool:
    """Return whether the other end is on this machine, and is known not to be this user's."""
    if connection.family != socket.AF_UNIX:
        hosts = {connection.getsockname()[0], connection.getpeername()[0]}
        if len(hosts) > 1 and not any(ipaddress.ip_address(host).is_loopback for host in hosts):
            return False
    return is_own_peer(connection) is False


def is_in_own_folder(path: str) -> bool:
    """Return whether a file's folder is closed to other users, so that they cannot reach it."""
    with suppress(OSError):
        folder = Path(path).parent.stat()
        return is_own_user(folder.st_uid) and not folder.st_mode & 0o077
    return False


def is_own_user(uid: int) -> bool:
    return uid in (os.geteuid(), 0)


def _unix_peer_uid(connection: socket.socket) -> int:
    # The uid is the second field of Linux's `ucred`, and of the `xucred` of macOS and the BSDs.
    option = (socket.SOL_SOCKET, socket.SO_PEERCRED) if sys.platform == "linux" else (0, 1)
    return int(struct.unpack_from("=4xI", connection.getsockopt(*option, 128))[0])


@cache
def _working_lookup() -> Callable[[Endpoint, Endpoint], bool] | None:
    """Return the first lookup that recognises a connection which this process makes to itself."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        for lookup in (_is_own_by_kernel, _is_own_by_processes):
            try:
                if lookup(client.getsockname(), client.getpeername()):
                    return lookup
            except (OSError, AttributeError) as error:  # only Linux has netlink
                if getattr(error, "errno", 0) == errno.EMFILE:  # a flood of peers could cause it
                    raise
    return None


def _is_own_by_kernel(source: Endpoint, destination: Endpoint) -> bool:
    """Return whether this user owns a TCP socket, by one query to the Linux kernel."""
    family = socket.AF_INET6 if ":" in source[0] else socket.AF_INET
    ports = [port.to_bytes(2) for _, port in (source, destination)]
    hosts = [socket.inet_pton(family, host) for host, _ in (source, destination)]
    header = _QUERY.size, _SOCK_DIAG_BY_FAMILY, 1
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_QUERY.pack(*header, family, socket.IPPROTO_TCP, 0, *ports, *hosts, -1))
        kind, state, uid, inode = _ANSWER.unpack_from(kernel.recv(4096).ljust(_ANSWER.size))
    # A socket that no process holds has no inode, and may be reported as root's.
    is_held = kind == _SOCK_DIAG_BY_FAMILY and state != _TCP_LISTEN and inode != 0
    return is_held and is_own_user(uid)


def _is_own_by_processes(source: Endpoint, destination: Endpoint) -> bool:
    """Return whether one of this user's processes holds a TCP socket. This works on macOS too."""
    for pid in reversed(psutil.pids()):  # the newest are the likeliest
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if is_own_user(process.uids().effective) and any(
                (held.laddr, held.raddr) == (source, destination)
                for held in process.net_connections("tcp")
            ):
                return True
    return False
