"""Requests with ids and deadlines, written so that many can wait at once on one thread.

A `Waiting` is a generator that yields the socket that it waits on, or None to give others a turn.
Whoever drives it resumes it when that socket is readable, and at least every `TICK_S`.
"""

import time
from collections.abc import Generator
from typing import TypeAlias, TypeVar

import zmq

from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, decode, encode
from rollcast.proto.sockets import RefusalError, new_socket, receive_frames, send_frames
from rollcast.runtime.errors import RollcastError

TICK_S = 0.1

T = TypeVar("T")
Waiting: TypeAlias = Generator[zmq.Socket | None, None, T]


class NoReplyError(RollcastError):
    """The deadline passed, or the peer went away."""


class Connection:
    """One peer, asked one thing at a time."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.socket = new_socket(zmq.DEALER, address)
        self.socket.sndhwm = 0  # never block on a peer that has gone
        self._disconnections = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._last_id = 0
        try:
            self.socket.connect(str(address))
        except zmq.ZMQError as error:
            self.close()
            raise RollcastError(
                f"Cannot connect to {address}: {error.strerror}. Give the host's name and the "
                "port that it listens on, such as node1:5555."
            ) from None

    def send(self, message: Message) -> None:
        self._last_id += 1
        send_frames(self.socket, encode(message, self._last_id))

    def receive(self) -> Message | None:
        frames = receive_frames(self.socket)
        return None if frames is None else decode(frames)

    def ask(self, message: Message, timeout_s: float) -> Waiting[Message]:
        self.send(message)
        deadline = time.monotonic() + timeout_s
        while True:
            yield self.socket
            reply = self.receive()
            if reply is None:
                if self._disconnections.poll(0):
                    self._disconnections.recv_multipart()
                    raise NoReplyError(f"The connection to {self.address} was lost.")
                if time.monotonic() > deadline:
                    raise NoReplyError(f"{self.address} did not answer in {timeout_s:g} s.")
            # An error has id 0 if the peer could not read the request at all.
            elif reply.kind == "error" and reply.fields["id"] in (0, self._last_id):
                text = f"{reply.fields.get('message')}\n{reply.fields.get('traceback', '')}"
                raise RefusalError(str(reply.fields.get("code")), text.strip())
            elif reply.fields["id"] == self._last_id:
                return reply

    def close(self) -> None:
        self.socket.disable_monitor()
        self._disconnections.close()
        self.socket.close()


def wait_for(waiting: Waiting[T]) -> T:
    """Drive one `Waiting` to its result."""
    try:
        while True:
            if (socket := next(waiting)) is not None:
                socket.poll(int(TICK_S * 1000))
    except StopIteration as done:
        return done.value
