"""ZeroMQ sockets that carry messages. Every socket in Rollcast is made here."""

import socket as system
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import zmq

from rollcast.proto.addresses import Address
from rollcast.proto.codec import MAX_ARRAY_BYTES, Message, ProtocolError, decode, encode
from rollcast.proto.keys import BadKeyError, Key, is_insecure, key_path, load_key
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import allow_many_files, batch_scheduled_threads

# Plain integers, since combining pyzmq's enums costs more than sending a small frame.
_MORE = int(zmq.SNDMORE)
_NO_WAIT = int(zmq.DONTWAIT)
_send = zmq.backend.Socket.send  # without pyzmq's wrapper in Python, which costs as much again
_HEARTBEAT_MS = 2_000
_HEARTBEAT_TIMEOUT_MS = 15_000


class RefusalError(RollcastError):
    """A request that a server declines. `code` is for programs, the message for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@cache
def _context() -> zmq.Context:
    """A group takes three sockets, so the usual limits would stop at a few hundred groups."""
    allow_many_files()
    context: zmq.Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    # ZeroMQ's thread starts with the first socket. If it cut in on whoever had just handed it a
    # message, the two would chase each other from core to core, which costs more than the message.
    with batch_scheduled_threads():
        context.socket(zmq.PAIR).close()
    return context


def new_socket(kind: int, context: zmq.Context | None = None) -> zmq.Socket:
    socket: zmq.Socket = (context or _context()).socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_ARRAY_BYTES
    return socket


def suit(socket: zmq.Socket, address: Address) -> None:
    """Set the options for an address that is about to be bound or connected to."""
    socket.ipv6 = address.host.startswith("[")
    # ZeroMQ's own thread answers these, so a slow step is never taken for a dead peer.
    socket.heartbeat_ivl = 0 if address.path else _HEARTBEAT_MS
    socket.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS
    # Or, after a long cut, the system would by then be retrying only every few minutes.
    socket.connect_timeout = _HEARTBEAT_MS


def send_frames(socket: zmq.Socket, frames: Sequence[Any]) -> bool:
    """Never block. Return False, having dropped them, if the peer has gone or stopped reading."""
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
    """A bound socket that many peers send requests to. Beyond loopback, they need the key."""

    def __init__(self, *addresses: Address, ports: Sequence[int] = ()) -> None:
        """With `ports`, a TCP address takes the first of them that is free."""
        self.socket = new_socket(zmq.ROUTER)
        self.socket.router_mandatory = True
        self.addresses: list[Address] = []
        try:
            for address in addresses:
                self.addresses.append(bind(self.socket, address, () if address.path else ports))
        except BaseException:
            self.close()
            raise
        self.address = self.addresses[0]

    def receive(self) -> Request | None:
        """Return the next request, if any. Malformed ones are answered here."""
        while (frames := receive_frames(self.socket)) is not None:
            try:
                return Request(frames[0], decode(frames[1:]))
            except ProtocolError as error:
                self.send(frames[0], error_reply(error))
        return None

    def reply(self, request: Request, message: Message) -> None:
        self.send(request.peer, message, request.message.fields["id"])

    def send(self, peer: bytes, message: Message, request_id: int = 0) -> bool:
        return send_frames(self.socket, [peer, *encode(message, request_id)])

    def close(self) -> None:
        self.socket.close()
        for address in self.addresses:
            if address.path:
                Path(address.path).unlink(missing_ok=True)


def bind(socket: zmq.Socket, address: Address, ports: Sequence[int] = ()) -> Address:
    """Each endpoint keeps the options that the socket had when it was bound."""
    suit(socket, address)
    if key := key_to_listen(address):
        _admit_only(key.public)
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
    """Return the key that peers will need, or None if they will need none."""
    if address.is_private or is_insecure():
        return None
    if key := load_key():
        return key
    raise BadKeyError(
        f"Listening on {address} needs a key, and there is none at {key_path()}. Run `rollcast "
        "keygen` and copy that file to each machine, or pass --insecure on a trusted network."
    )


class _OneKey(NamedTuple):
    public: bytes

    def callback(self, _domain: str, client: bytes) -> bool:
        return client == self.public


@cache
def _authenticator() -> Any:
    from zmq.auth.thread import ThreadAuthenticator  # it loads asyncio

    authenticator = ThreadAuthenticator(_context())
    authenticator.start()
    return authenticator


def _admit_only(public: bytes) -> None:
    """CURVE alone lets in any client that knows the server's public key."""
    _authenticator().configure_curve_callback("*", _OneKey(public))


def _bindable(address: Address) -> Address:
    if address.path:
        # ZeroMQ would delete whatever is there, be it a live server's socket or a user's file.
        path = Path(address.path)
        taken = path.exists() and not path.is_socket()
        with system.socket(system.AF_UNIX) as probe, suppress(OSError):
            probe.connect(address.path)
            taken = True
        if taken:
            raise FileExistsError(0, "Address already in use")
        return Address(path=str(path.absolute()))
    with suppress(OSError):  # ZeroMQ takes `*` and interface names, but no host names
        return Address(system.gethostbyname(address.host), address.port)
    return address


def error_reply(error: Exception) -> Message:
    if isinstance(error, RefusalError):
        return Message("error", {"code": error.code, "message": str(error)})
    if isinstance(error, ProtocolError):
        return Message("error", {"code": "bad_request", "message": str(error)})
    fields = {"code": "failed", "message": str(error)}
    if not isinstance(error, RollcastError):
        fields["message"] = f"{type(error).__name__}: {error}"
        fields["traceback"] = "".join(traceback.format_exception(error))
    return Message("error", fields)
