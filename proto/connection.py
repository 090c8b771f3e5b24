"""Sends a client's requests, with ids and deadlines, and waits for many replies on one thread.

A `Waiting` is a coroutine, written as a generator: it yields the socket or channel that it waits
on, or None to give others a turn. Its driver resumes it when that is readable, and at least every
`TICK_S`.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from socket import AF_UNIX, create_connection
from socket import socket as os_socket
from typing import Any, Generic, TypeAlias, TypeVar

import zmq

from rollcast.proto.access.monitor import Monitor
from rollcast.proto.access.peers import is_stranger
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, decode, encode
from rollcast.proto.keys import BadKeyError, Key, is_insecure, key_path, load_key
from rollcast.proto.polling import Pollable, Poller, core_count
from rollcast.proto.sockets import (
    RefusalError,
    configure_for_address,
    must_check_user,
    new_socket,
    receive_frames,
    send_frames,
)
from rollcast.runtime.errors import RollcastError

TICK_S = 0.1
_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_DIALLING_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_CONNECT_RETRIED
_NEVER_MS = 10**9
"""A reconnection interval that never ends. Turning reconnection off would drop unread messages."""
_MAX_FAILED_HANDSHAKES = 3
"""This many failed handshakes in a row mean a wrong key. Fewer may be a dropped link."""

T = TypeVar("T")
Waiting: TypeAlias = Generator[Pollable | None, None, T]


class NoReplyError(RollcastError):
    """The deadline passed, or the peer went away."""


class Connection:
    """A connection to one peer, with one request in flight at a time.

    It uses the cluster key for any address beyond loopback, and on loopback if the peer requires
    it. With no key, nothing passes either way until the peer is known not to be another user of
    this machine. ZeroMQ would connect again unseen, so `check` does that instead.
    """

    _held: list[list[bytes]] | None
    """The messages held back until the peer's user is checked, or None if no check is pending."""
    _checks_user: bool
    is_connected: bool
    _has_failed: bool
    _retry_at: float
    _monitor: Monitor

    def __init__(self, address: Address) -> None:
        self.address = address
        self.compresses = False
        """Whether to compress requests and replies. Set it only for a peer that supports that."""
        self._bytes = 0
        self._last_id = 0
        self._failed_handshakes = 0
        self._descriptor = -1
        self._connect(None if address.is_private or is_insecure() else load_key())

    def send(self, message: Message) -> None:
        self._last_id += 1
        if self.compresses:
            message = message._replace(fields={**message.fields, "compress": True})
        frames = encode(message, self._last_id, self.compresses)
        self._bytes += sum(len(x) if type(x) is bytes else x.nbytes for x in frames)
        if self._held is None:
            send_frames(self.socket, frames)
        else:
            self._held.append(list(map(bytes, frames)))

    def receive(self) -> Message | None:
        frames = receive_frames(self.socket) if self._held is None else None
        if frames is None:
            return None
        self._bytes += sum(map(len, frames))
        return decode(frames)

    def take_bytes(self) -> int:
        """Return the bytes that were sent and received since the last call."""
        moved = self._bytes
        self._bytes = 0
        return moved

    def ask(self, message: Message, timeout_s: float, patient: bool = False) -> Waiting[Message]:
        """Send a request and return its reply. Raise RefusalError or NoReplyError on failure.

        If `patient`, the time-out applies only to connecting, and a busy peer may take longer.
        """
        self.send(message)
        deadline = time.monotonic() + timeout_s
        while True:
            socket = self.socket
            was_held = self._held is not None
            yield self._monitor.socket if was_held else socket
            reply = self.receive()
            if reply is None:
                self.check()
                if self.socket is not socket:  # reconnected, which dropped the request
                    self.send(message)
                elif was_held and self._held is None:  # the request has only now been sent
                    deadline = time.monotonic() + max(timeout_s, TICK_S)
                if time.monotonic() > deadline and not (patient and self.is_connected):
                    raise NoReplyError(f"{self.address} did not answer in {timeout_s:g} s.")
            # An error has id 0 if the peer could not read the request at all.
            elif reply.kind == "error" and reply.fields["id"] in (0, self._last_id):
                text = f"{reply.fields.get('message')}\n{reply.fields.get('traceback', '')}"
                raise RefusalError(str(reply.fields.get("code")), text.strip())
            elif reply.fields["id"] == self._last_id:
                return reply

    def check(self) -> None:
        """Raise NoReplyError if the peer has gone. After a failure to connect, replace `socket`."""
        for kind, value in self._monitor:
            if self._has_failed:
                continue
            if kind == zmq.EVENT_CONNECTED:
                self._descriptor = value
            elif kind == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._release_held()
            elif self.is_connected:
                self.is_connected = False
                self._has_failed = self._checks_user
                raise NoReplyError(f"The connection to {self.address} was lost.")
            else:
                self._has_failed = True
                if kind == zmq.EVENT_DISCONNECTED:
                    self._key = self._key_to_try()
        if self._has_failed and time.monotonic() >= self._retry_at:
            self.close()
            self._connect(self._key)

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()
            self._monitor.socket.close()
            self.socket.close()

    def _connect(self, key: Key | None) -> None:
        self.socket = new_socket(zmq.DEALER)
        self._key = key
        self.is_connected = False
        self._has_failed = False
        self._retry_at = time.monotonic() + TICK_S / 2
        self._checks_user = not key and must_check_user(self.address)
        self._held = [] if self._checks_user else None
        configure_for_address(self.socket, self.address)
        self.socket.sndhwm = 0  # credits bound the queue, and nothing may be dropped
        if key:
            self.socket.curve_serverkey = self.socket.curve_publickey = key.public
            self.socket.curve_secretkey = key.secret
        if self._checks_user:
            self.socket.reconnect_ivl = _NEVER_MS
        self._monitor = Monitor(self.socket, _EVENTS | _DIALLING_EVENTS * self._checks_user)
        try:
            self.socket.connect(str(self.address))
        except zmq.ZMQError as error:
            self.close()
            raise RollcastError(
                f"Cannot connect to {self.address}: {error.strerror}. Give the host's name and "
                "the port that it listens on, such as node1:5555."
            ) from None

    def _release_held(self) -> None:
        """Mark the connection as made and send the held messages, unless it is another user's."""
        if self._held is not None:
            if not self._monitor.is_own(self._descriptor):
                return
            for frames in self._held:
                send_frames(self.socket, frames)
        self._held = None
        self.is_connected = True
        self._failed_handshakes = 0

    def _key_to_try(self) -> Key | None:
        """Return the key to retry a failed handshake with, or raise BadKeyError if none will do.

        ZeroMQ does not always say why a handshake failed, so this reads the peer's greeting.
        """
        wanted, is_another_user = _greeting_at(self.address)
        path = key_path()
        if wanted == b"NULL" and self._checks_user and is_another_user:
            raise BadKeyError(
                f"{self.address} belongs to another user of this machine. Give your own server or "
                "run another address. To share theirs, both ends need a key or --insecure."
            )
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


def _greeting_at(address: Address) -> tuple[bytes | None, bool]:
    """Return the mechanism in a listener's ZMTP 3 greeting, and whether that is a stranger's.

    The mechanism is NULL or CURVE, or None without a greeting.
    """
    with suppress(OSError), _dial(address) as peer:
        peer.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
        with peer.makefile("rb") as stream:
            return stream.read(32)[12:].rstrip(b"\0"), is_stranger(peer)
    return None, False


@contextmanager
def _dial(address: Address) -> Iterator[os_socket]:
    host = address.host.strip("[]")
    with create_connection((host, address.port), 1) if host else os_socket(AF_UNIX) as peer:
        if address.path:
            peer.settimeout(1)
            peer.connect(address.path)
        yield peer


class Scheduler:
    """Tracks what each coroutine waits on, at a cost that does not grow with their number."""

    def __init__(self, *listened: zmq.Socket) -> None:
        """Watch the `listened` sockets too, which the caller reads itself."""
        self._poller = Poller()
        self.awaited: dict[Waiting, Pollable | None] = {}
        """Each coroutine that has not ended, with what it waits on."""
        self.runnable: list[Waiting] = []
        """The coroutines that can resume without waiting."""
        self._waiters: dict[Pollable, Any] = {socket: socket for socket in listened}
        self._next_tick = 0.0
        for socket in listened:
            self._poller.watch(socket)

    def add(self, coroutine: Waiting) -> None:
        self.awaited[coroutine] = None
        self.runnable.append(coroutine)

    def wait(self) -> list[Any]:
        """Wait up to a tick. Return the readable sockets, and then the coroutines to resume."""
        # With more groups than cores, their workers need this one.
        spin = len(self.awaited) <= core_count()
        readable = self._poller.wait(0 if self.runnable else TICK_S, spin)
        ready = [self._waiters[item] for item in readable] + self.runnable
        self.runnable = []
        if (now := time.monotonic()) >= self._next_tick:  # each then checks its deadline
            self._next_tick = now + TICK_S
            return [item for item in ready if item not in self.awaited] + list(self.awaited)
        return ready

    def resume(self, coroutine: Waiting) -> None:
        """Run a coroutine until it waits. If it ends, raise StopIteration with its result."""
        before = self.awaited.get(coroutine)
        try:
            item = self.awaited[coroutine] = next(coroutine)
        except BaseException:
            self.awaited.pop(coroutine, None)
            self._unwatch(before)
            raise
        if item is None:
            self.runnable.append(coroutine)
        if item != before:
            self._unwatch(before)
            if item is not None:
                self._poller.watch(item)
                self._waiters[item] = coroutine

    def _unwatch(self, item: Pollable | None) -> None:
        if item is not None:
            self._poller.unwatch(item)
            del self._waiters[item]


class Concurrent(Generic[T]):
    """Runs one batch of coroutines after another, each batch concurrently on this thread."""

    def __init__(self) -> None:
        self._scheduler = Scheduler()
        self._results: dict[Waiting[T], Any] = {}

    @property
    def is_started(self) -> bool:
        return bool(self._results)

    def start(self, coroutines: Sequence[Waiting[T]]) -> None:
        """Run each coroutine until it first waits."""
        self._results = dict.fromkeys(coroutines)
        self._run(coroutines, to_the_end=False)

    def finish(self) -> list[T]:
        """Run the started coroutines to their ends, and return their results in order."""
        self._run((), to_the_end=True)
        results = list(self._results.values())
        self._results = {}
        return results

    def abandon(self) -> None:
        for coroutine in self._results:
            coroutine.close()
        self._scheduler = Scheduler()
        self._results = {}

    def _run(self, ready: Sequence[Waiting[T]], to_the_end: bool) -> None:
        try:
            while True:
                for coroutine in ready:
                    try:
                        self._scheduler.resume(coroutine)
                    except StopIteration as done:
                        self._results[coroutine] = done.value
                if not (to_the_end and self._scheduler.awaited):
                    return
                ready = self._scheduler.wait()
        except BaseException:
            self.abandon()
            raise


def wait_for_all(coroutines: Sequence[Waiting[T]]) -> list[T]:
    """Run the coroutines concurrently on this thread, and return their results in order."""
    running = Concurrent[T]()
    running.start(coroutines)
    return running.finish()


def wait_for(coroutine: Waiting[T]) -> T:
    """Run one coroutine to its end, and return its result."""
    poller = Poller()
    watched = None
    try:
        while True:
            if (item := next(coroutine)) is None:
                continue
            if item != watched:
                if watched is not None:
                    poller.unwatch(watched)
                poller.watch(item)
                watched = item
            poller.wait(TICK_S, spin=True)
    except StopIteration as done:
        return done.value
