"""Reads a ZeroMQ socket's events, and lends out the connections that they announce."""

import os
import socket
import stat
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import zmq

from rollcast.proto.access.peers import is_stranger

_READABLE = int(zmq.POLLIN)


class Event(NamedTuple):
    kind: int
    value: int
    """For a connection that is made or lost, its file descriptor."""


class Monitor:
    """An iterator over a socket's unread events. `kinds` must include `EVENT_DISCONNECTED`."""

    def __init__(self, watched: zmq.Socket, kinds: int) -> None:
        self.socket: zmq.Socket = watched.get_monitor_socket(kinds)
        self._unread: deque[Event] = deque()

    def __iter__(self) -> Iterator[Event]:
        while self._read():
            yield self._unread.popleft()

    def is_own(self, descriptor: int) -> bool | None:
        """Return whether to keep a connection, and cut it off if it is another local user's.

        Return None if it has ended already.
        """
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                return None
            with socket.socket(fileno=os.dup(descriptor)) as connection:
                # ZeroMQ reports a loss before it closes the descriptor, which may then be reused.
                if Event(zmq.EVENT_DISCONNECTED, descriptor) in self._read():
                    return None
                if not is_stranger(connection):
                    return True
                connection.shutdown(socket.SHUT_RDWR)
                return False
        return None

    def _read(self) -> deque[Event]:
        while zmq.zmq_poll([(self.socket, _READABLE)], 0):
            self._unread.append(Event(*struct.unpack("=Hi", self.socket.recv_multipart()[0])))
        return self._unread
