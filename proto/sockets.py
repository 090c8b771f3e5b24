"""ZeroMQ sockets that carry messages. Every socket in Rollcast is made here."""

import socket as system
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import zmq

from rollcast.proto.addresses import Address
from rollcast.proto.codec import MAX_ARRAY_BYTES, Message, ProtocolError, decode, encode
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import allow_many_files

# Plain integers, since combining pyzmq's enums costs more than sending a small frame.
_MORE, _NO_WAIT = int(zmq.SNDMORE), int(zmq.DONTWAIT)
_HEARTBEAT_MS, _HEARTBEAT_TIMEOUT_MS = 2_000, 20_000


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
    return context


def new_socket(kind: int, address: Address) -> zmq.Socket:
    socket: zmq.Socket = _context().socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_ARRAY_BYTES
    socket.ipv6 = address.host.startswith("[")
    # ZeroMQ's own thread answers these, so a slow step is never taken for a dead peer.
    if not address.path:
        socket.heartbeat_ivl = _HEARTBEAT_MS
        socket.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS
    return socket


def send_frames(socket: zmq.Socket, frames: Sequence[Any]) -> None:
    for frame in frames[:-1]:
        socket.send(frame, _MORE)
    socket.send(frames[-1])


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
    """A bound socket that many peers send requests to."""

    def __init__(self, address: Address) -> None:
        self.socket = new_socket(zmq.ROUTER, address)
        try:
            self.socket.bind(str(_bindable(address)))
        except (zmq.ZMQError, OSError) as error:
            self.socket.close()
            raise RollcastError(
                f"Cannot listen on {address}: {error.strerror}. Give a free port or path on this "
                "machine, or the port * to let the system pick."
            ) from None
        self.address = Address.parse(self.socket.getsockopt_string(zmq.LAST_ENDPOINT))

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

    def send(self, peer: bytes, message: Message, request_id: int = 0) -> None:
        send_frames(self.socket, [peer, *encode(message, request_id)])

    def close(self) -> None:
        self.socket.close()
        if self.address.path:
            Path(self.address.path).unlink(missing_ok=True)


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
