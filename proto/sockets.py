"""ZeroMQ sockets that carry messages. Every socket in Rollcast is made here."""

import socket as os_socket
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import zmq

from rollcast.proto.access.gate import Doorway, Gate
from rollcast.proto.access.peers import is_in_own_folder
from rollcast.proto.access.refusals import RefusalLog, log_failed_handshakes
from rollcast.proto.addresses import Address
from rollcast.proto.codec import MAX_ARRAY_BYTES, Message, ProtocolError, decode, encode
from rollcast.proto.keys import BadKeyError, Key, is_insecure, key_path, load_key
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import allow_many_files, batch_scheduled_threads

# Plain integers, since combining pyzmq's enums costs more than sending a small frame.
_MORE = int(zmq.SNDMORE)
_NO_WAIT = int(zmq.DONTWAIT)
_send = zmq.backend.Socket.send  # skips pyzmq's Python wrapper, which doubles the cost
_HEARTBEAT_MS = 2_000
_HEARTBEAT_TIMEOUT_MS = 15_000


class RefusalError(RollcastError):
    """A request that a server declines. `code` is for programs, the message for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@cache
def _context() -> zmq.Context:
    """Return the process's ZeroMQ context, with its limits on sockets and files raised.

    A group takes three sockets, so the default limits would allow only a few hundred groups.
    """
    allow_many_files()
    context: zmq.Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    # ZeroMQ's thread starts with the first socket. If it preempted the thread that had just given
    # it a message, the two would keep moving between cores, which costs more than the message.
    with batch_scheduled_threads():
        context.socket(zmq.PAIR).close()
    return context


@cache
def _gate() -> Gate:
    return Gate(_context())


def new_socket(kind: int, context: zmq.Context | None = None) -> zmq.Socket:
    socket: zmq.Socket = (context or _context()).socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_ARRAY_BYTES
    return socket


def configure_for_address(socket: zmq.Socket, address: Address) -> None:
    """Set the options for an address that is about to be bound or connected to."""
    socket.ipv6 = address.host.startswith("[")
    # ZeroMQ's own thread answers heartbeats, so a slow step is never taken for a dead peer.
    socket.heartbeat_ivl = 0 if address.path else _HEARTBEAT_MS
    socket.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS
    # Without this, after a long outage the kernel would retry only every few minutes.
    socket.connect_timeout = _HEARTBEAT_MS


def send_frames(socket: zmq.Socket, frames: Sequence[Any]) -> bool:
    """Send without blocking. If the peer has gone or stopped reading, drop it and return False."""
    try:
        _send(socket, frames[0], _MORE | _NO_WAIT)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
            raise
        return False
    for frame in frames[1:-1]:
        _send(socket, frame, _MORE)
    _send(socket, frames[-1])
    return True


def receive_frames(socket: zmq.Socket) -> list[bytes] | None:
    """Return the frames of the next message, or None if there is none yet."""
    try:
        frame = socket.recv(_NO_WAIT, copy=False)
    except zmq.Again:
        return None
    frames = [frame.bytes]  # a copy, since ZeroMQ's buffers are not aligned
    while frame.more:
        frame = socket.recv(copy=False)
        frames.append(frame.bytes)
    return frames


class Request(NamedTuple):
    peer: bytes
    message: Message


class Listener:
    """A bound socket that many peers send requests to.

    Beyond loopback they need the key, and otherwise they must be this user's.
    """

    def __init__(
        self, *addresses: Address, ports: Sequence[int] = (), refusals: RefusalLog | None = None
    ) -> None:
        """Bind to the addresses. With `ports`, a TCP address takes the first free one of those.

        `refusals` is told of failed handshakes, malformed requests and each call of `refuse`.
        """
        self.socket = new_socket(zmq.ROUTER)
        self.socket.router_mandatory = True
        self.addresses: list[Address] = []
        self._refusals = refusals
        self._envelope: Any = None
        """The routing frame of the latest message, which gives that peer's host."""
        self._doorway: Doorway | None = None
        try:
            keyed = any(map(key_to_listen, addresses))
            guarded = any(address.is_private and must_check_user(address) for address in addresses)
            if guarded or (refusals and any(address.host for address in addresses)):
                self._doorway = Doorway(self.socket, _gate() if guarded else None)
                self._event_reader = threading.Thread(
                    target=log_failed_handshakes, args=(self._doorway, keyed, refusals), daemon=True
                )
                self._event_reader.start()
            for address in addresses:
                self.addresses.append(bind(self.socket, address, () if address.path else ports))
        except BaseException:
            self.close()
            raise
        self.address = self.addresses[0]

    def receive(self) -> Request | None:
        """Return the next request, or None. A malformed one gets an error reply and is skipped."""
        while True:
            try:
                self._envelope = self.socket.recv(_NO_WAIT, copy=False)
            except zmq.Again:
                return None
            peer = self._envelope.bytes
            try:
                return Request(peer, decode(receive_frames(self.socket) or []))
            except ProtocolError as error:
                self.refuse(Request(peer, Message("", {"id": 0})), error)

    def refuse(self, request: Request, error: RollcastError) -> None:
        """Reply with an error, and log it, with the peer's host if this is the latest request."""
        if self._refusals:
            host = ""
            with suppress(zmq.ZMQError):  # not every transport has one
                if request.peer == self._envelope.bytes:
                    host = self._envelope.get("Peer-Address")
            self._refusals.add(host, str(error), time.monotonic())
        self.reply(request, error_reply(error))

    def reply(self, request: Request, message: Message) -> None:
        fields = request.message.fields
        self.send(request.peer, message, fields["id"], fields.get("compress") is True)

    def send(
        self, peer: bytes, message: Message, request_id: int = 0, compress: bool = False
    ) -> bool:
        return send_frames(self.socket, [peer, *encode(message, request_id, compress)])

    def close(self) -> None:
        if self._doorway and not self.socket.closed:
            self.socket.disable_monitor()
            self._event_reader.join()
            self._doorway.close()
        self.socket.close()
        for address in self.addresses:
            if address.path:
                Path(address.path).unlink(missing_ok=True)


def bind(socket: zmq.Socket, address: Address, ports: Sequence[int] = ()) -> Address:
    """Bind the socket, requiring the key where the address needs it. Return the bound address.

    One socket can have endpoints with and without the key, since each keeps the options that the
    socket had when it was bound.
    """
    configure_for_address(socket, address)
    if key := key_to_listen(address):
        _gate().public_key = key.public
        socket.curve_secretkey = key.secret
        socket.curve_server = True
    else:
        socket.curve_server = False
    for port in ports or [address.port]:
        try:
            socket.bind(str(_bindable(replace(address, port=port))))
        except (zmq.ZMQError, OSError) as error:
            problem = error.strerror
        else:
            return Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT))
    if ports:
        raise RollcastError(
            f"No port from {ports[0]} to {ports[-1]} is free on {address.host}: {problem}. "
            "Give a wider range in --worker-ports."
        )
    raise RollcastError(
        f"Cannot listen on {address}: {problem}. Give a free port or path on this machine, or "
        "the port * to let the system pick."
    )


def key_to_listen(address: Address) -> Key | None:
    """Return the key that peers need to connect to this address, or None if they need none."""
    if address.is_private or is_insecure():
        return None
    if key := load_key():
        return key
    raise BadKeyError(
        f"Listening on {address} needs a key, and there is none at {key_path()}. Run `rollcast "
        "keygen` and copy that file to each machine, or pass --insecure on a trusted network."
    )


def must_check_user(address: Address) -> bool:
    """Return whether a peer that shows no key at this address could be another user."""
    return not (is_insecure() or (address.path and is_in_own_folder(address.path)))


def _bindable(address: Address) -> Address:
    """Return the address in the form that ZeroMQ binds. Raise if an ipc path is in use."""
    if address.path:
        # ZeroMQ would delete whatever is there, be it a live server's socket or a user's file.
        path = Path(address.path)
        taken = path.exists() and not path.is_socket()
        with os_socket.socket(os_socket.AF_UNIX) as probe, suppress(OSError):
            probe.connect(address.path)
            taken = True
        if taken:
            raise FileExistsError(0, "Address already in use")
        return Address(path=str(path.absolute()))
    with suppress(OSError):  # ZeroMQ takes `*` and interface names, but no host names
        return Address(os_socket.gethostbyname(address.host), address.port)
    return address


def error_reply(error: Exception) -> Message:
    """Return the `error` message that tells a client of this exception."""
    if isinstance(error, RefusalError):
        return Message("error", {"code": error.code, "message": str(error)})
    if isinstance(error, ProtocolError):
        return Message("error", {"code": "bad_request", "message": str(error)})
    fields = {"code": "failed", "message": str(error)}
    if not isinstance(error, RollcastError):
        fields["message"] = f"{type(error).__name__}: {error}"
        fields["traceback"] = "".join(traceback.format_exception(error))
    return Message("error", fields)
