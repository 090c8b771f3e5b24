"""A client's requests, with ids and deadlines. Many can wait for replies at once on one thread.

A `Waiting` is a coroutine, written as a generator: it yields the socket or channel that it waits
on, or None to give others a turn. Its driver resumes it when that is readable, and at least every
`TICK_S`.
"""

import struct
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from socket import create_connection
from typing import Any, Generic, TypeAlias, TypeVar

import zmq

from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, decode, encode
from rollcast.proto.keys import BadKeyError, Key, is_insecure, key_path, load_key
from rollcast.proto.polling import Pollable, Poller
from rollcast.proto.sockets import (
    RefusalError,
    configure_for_address,
    new_socket,
    receive_frames,
    send_frames,
)
from rollcast.runtime.errors import RollcastError

TICK_S = 0.1
_READABLE = int(zmq.POLLIN)
_MAX_FAILED_HANDSHAKES = 3
"""This many failed handshakes in a row mean a wrong key. Fewer may be a dropped link."""

T = TypeVar("T")
Waiting: TypeAlias = Generator[Pollable | None, None, T]


class NoReplyError(RollcastError):
    """The deadline passed, or the peer went away."""


class Connection:
    """A connection to one peer, with one request in flight at a time.

    It uses the cluster key for any address beyond loopback, and on loopback if the peer requires
    it.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._last_id = 0
        self._failed_handshakes = 0
        self._connect(None if address.is_private or is_insecure() else load_key())

    def send(self, message: Message) -> None:
        self._last_id += 1
        send_frames(self.socket, encode(message, self._last_id))

    def receive(self) -> Message | None:
        frames = receive_frames(self.socket)
        return None if frames is None else decode(frames)

    def ask(self, message: Message, timeout_s: float, patient: bool = False) -> Waiting[Message]:
        """Send a request and return its reply. Raise RefusalError or NoReplyError on failure.

        If `patient`, the time-out applies only to connecting, and a busy peer may take longer.
        """
        self.send(message)
        deadline = time.monotonic() + timeout_s
        while True:
            socket = self.socket
            yield socket
            reply = self.receive()
            if reply is None:
                self.check()
                if self.socket is not socket:  # reconnected, which dropped the request
                    self.send(message)
                elif time.monotonic() > deadline and not (patient and self._connected):
                    raise NoReplyError(f"{self.address} did not answer in {timeout_s:g} s.")
            # An error has id 0 if the peer could not read the request at all.
            elif reply.kind == "error" and reply.fields["id"] in (0, self._last_id):
                text = f"{reply.fields.get('message')}\n{reply.fields.get('traceback', '')}"
                raise RefusalError(str(reply.fields.get("code")), text.strip())
            elif reply.fields["id"] == self._last_id:
                return reply

    def check(self) -> None:
        """Raise NoReplyError if the peer has gone. After a failed handshake, replace `socket`."""
        while zmq.zmq_poll([(self._events, _READABLE)], 0):
            (event,) = struct.unpack_from("=H", self._events.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = True
                self._failed_handshakes = 0
            elif self._connected:
                self._connected = False
                raise NoReplyError(f"The connection to {self.address} was lost.")
            else:
                key = self._key_to_try()
                self.close()
                self._connect(key)
                return

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()
            self._events.close()
            self.socket.close()

    def _connect(self, key: Key | None) -> None:
        self.socket = new_socket(zmq.DEALER)
        self._key = key
        self._connected = False
        configure_for_address(self.socket, self.address)
        self.socket.sndhwm = 0  # credits bound the queue, and nothing may be dropped
        if key:
            self.socket.curve_serverkey = self.socket.curve_publickey = key.public
            self.socket.curve_secretkey = key.secret
        self._events: zmq.Socket = self.socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        try:
            self.socket.connect(str(self.address))
        except zmq.ZMQError as error:
            self.close()
            raise RollcastError(
                f"Cannot connect to {self.address}: {error.strerror}. Give the host's name and "
                "the port that it listens on, such as node1:5555."
            ) from None

    def _key_to_try(self) -> Key | None:
        """Return the key to retry a failed handshake with, or raise BadKeyError if none will do.

        ZeroMQ does not always say why a handshake failed, so this reads the peer's greeting.
        """
        wanted = _security_mechanism_at(self.address)
        path = key_path()
        if wanted == b"NULL" and self._key:
            raise BadKeyError(
                f"{self.address} uses no key, so nothing proves who it is. Start it without "
                "--insecure, or pass --insecure here too."
            )
        if wanted != b"CURVE":
            return self._key
        if (key := load_key()) is None:
            raise BadKeyError(
                f"{self.address} needs a key, and there is none at {path}. Copy the file that "
                "`rollcast keygen` made for it to there, or name that file in ROLLCAST_KEY."
            )
        self._failed_handshakes += key == self._key
        if self._failed_handshakes >= _MAX_FAILED_HANDSHAKES:
            raise BadKeyError(
                f"{self.address} refused the key in {path}. Both ends need the same key: copy "
                "that machine's file here."
            )
        return key


def _security_mechanism_at(address: Address) -> bytes | None:
    """Return the mechanism, NULL or CURVE, in a listener's ZMTP 3 greeting, or None without one."""
    if address.host:
        with (
            suppress(OSError),
            create_connection((address.host.strip("[]"), address.port), 1) as peer,
        ):
            peer.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
            with peer.makefile("rb") as stream:
                return stream.read(32)[12:].rstrip(b"\0")
    return None


class Concurrent(Generic[T]):
    """Coroutines that run concurrently on this thread. Each starts at once."""

    def __init__(self, coroutines: Sequence[Waiting[T]]) -> None:
        self._coroutines = coroutines
        self._awaited: dict[int, Any] = {}
        self._results: list[Any] = [None] * len(coroutines)
        for number in range(len(coroutines)):
            self._resume(number)

    def close(self) -> None:
        """Abandon those that have not ended."""
        for number in self._awaited:
            self._coroutines[number].close()

    def finish(self, poller: Poller) -> list[T]:
        """Run them to their ends, and return their results in order."""
        while self._awaited:
            awaited = self._awaited.values()
            readable = {}
            if None not in awaited:  # otherwise one of them can run now
                readable = poller.wait(awaited, TICK_S, spin=int in map(type, awaited))
            for number, item in list(self._awaited.items()):
                if not readable or item in readable:
                    self._resume(number)
        return self._results

    def _resume(self, number: int) -> None:
        try:
            self._awaited[number] = next(self._coroutines[number])
        except StopIteration as done:
            self._awaited.pop(number, None)
            self._results[number] = done.value


def wait_for_all(coroutines: Sequence[Waiting[T]]) -> list[T]:
    """Run the coroutines concurrently on this thread, and return their results in order."""
    with closing(Concurrent(coroutines)) as running:
        return running.finish(Poller())


def wait_for(coroutine: Waiting[T]) -> T:
    """Run one coroutine to its end, and return its result."""
    poller = Poller()
    try:
        while True:
            if (item := next(coroutine)) is not None:
                poller.wait([item], TICK_S, spin=type(item) is int)
    except StopIteration as done:
        return done.value
