"""A channel: a block of shared memory for a group's steps, and a socket that announces each one.

The block is a sealed memfd and the socket is abstract, so neither has a name in any file system,
and both go with the last process that has them open. A channel only carries steps that go well.
Whatever else happens, the client asks for the same `seq` over ZeroMQ.

Any process on the machine can reach an abstract socket, so each side shows a token that has
travelled only over ZeroMQ, under the key if there is one.
"""

import fcntl
import mmap
import os
import secrets
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self

from rollcast.proto.codec import ProtocolError
from rollcast.proto.description import Description
from rollcast.proto.shared.layout import StepBlock, block_bytes
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step

MAX_BLOCK_BYTES = 256 << 20
SWITCH = "ROLLCAST_SHARED_MEMORY"
"""The environment variable that, at 0, keeps a process's steps on ZeroMQ."""

_TOKEN_BYTES = 16
_REQUEST = struct.Struct(f"<{_TOKEN_BYTES}sqd")
_REPLY = struct.Struct("<qddII")
_DECLINED = b"\0"
_PACKET_BYTES = 64
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))


class ChannelClosedError(Exception):
    """The peer has closed the channel, died, or sent a request that cannot be read."""


class DeclinedError(Exception):
    """The worker will answer this step only over ZeroMQ."""


class GroupShape(NamedTuple):
    """A group's spaces, size and options, which fix the layout of its shared block."""

    description: Description
    size: int
    step_options: StepOptions

    @property
    def block_bytes(self) -> int:
        return block_bytes(self.description, self.size)


class Tokens(NamedTuple):
    """The random bytes in a request's `share` field."""

    socket: bytes
    """The name of the client's socket, which is no secret."""
    worker: bytes
    client: bytes

    @property
    def address(self) -> str:
        return f"\0rollcast-{self.socket.hex()}"


def _is_available() -> bool:
    return sys.platform == "linux" and os.environ.get(SWITCH) != "0"


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.setblocking(False)
    return made


class _Channel:
    def __init__(self, peer: socket.socket, memory: int, shape: GroupShape, tokens: Tokens) -> None:
        self._client_token = tokens.client
        self._block = StepBlock(mmap.mmap(memory, shape.block_bytes), *shape)
        self._socket = peer
        self.fileno = peer.fileno()
        """A file that is readable when the peer has sent something, or has gone."""

    def close(self) -> None:
        """Close the socket. The block is unmapped when this object is dropped."""
        self._socket.close()

    def _send(self, packet: bytes) -> None:
        try:
            self._socket.send(packet, _NO_SIGNAL)
        except OSError:
            raise ChannelClosedError from None

    def _receive(self) -> bytes | None:
        try:
            packet = self._socket.recv(_PACKET_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            packet = b""
        if not packet:
            raise ChannelClosedError
        return packet


class ClientChannel(_Channel):
    def send_action(self, action: Leaves, seq: int, timeout_s: float) -> None:
        if not self._block.write_action(action):
            raise DeclinedError  # the worker's refusal will say what is wrong with it
        self._send(_REQUEST.pack(self._client_token, seq, timeout_s))

    def receive_step(self, seq: int) -> tuple[Step, float, float] | None:
        """Return the step, the seconds that it took and the Unix time that it began, or None."""
        if (packet := self._receive()) is None:
            return None
        if packet == _DECLINED:
            raise DeclinedError
        if len(packet) != _REPLY.size:
            raise ProtocolError(f"A channel's reply has {_REPLY.size} bytes, not {len(packet)}.")
        answered, seconds, began, episodes, extra_bytes = _REPLY.unpack(packet)
        if answered != seq:
            raise ProtocolError(f"The worker answered seq {answered}, not {seq}.")
        return self._block.read_step(episodes, extra_bytes), seconds, began


class Offer:
    """A socket that a client listens on during one request, for a worker on the same machine."""

    def __init__(self) -> None:
        self.fields: dict[str, Tokens] = {}
        """The fields to add to the request, or {} if this system cannot share memory."""
        self._tokens = Tokens(*(secrets.token_bytes(_TOKEN_BYTES) for _ in Tokens._fields))
        self._stack = ExitStack()
        if _is_available():
            with suppress(OSError):
                self._listener = self._stack.enter_context(_new_socket())
                self._listener.bind(self._tokens.address)
                self._listener.listen(1)
                self.fields = {"share": self._tokens}

    def accept(self, shape: GroupShape) -> ClientChannel | None:
        """Return the channel that the worker opened before it replied, or None."""
        with ExitStack() as unused, suppress(OSError):
            peer = unused.enter_context(self._listener.accept()[0])
            peer.setblocking(False)
            token, files, _, _ = socket.recv_fds(peer, _PACKET_BYTES, 1)
            for file in files:
                self._stack.callback(os.close, file)
            is_worker = token == self._tokens.worker
            if is_worker and files and _is_safe_to_map(files[0], shape.block_bytes):
                channel = ClientChannel(peer, files[0], shape, self._tokens)
                unused.pop_all()
                return channel
        return None

    def close(self) -> None:
        self._stack.close()


def _is_safe_to_map(memory: int, size: int) -> bool:
    """Return whether the file has this size and cannot shrink, which would risk a bus error."""
    is_sealed = fcntl.fcntl(memory, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    return bool(is_sealed) and os.fstat(memory).st_size == size


def _is_offer(field: Any) -> bool:
    if type(field) is not list or len(field) != len(Tokens._fields):
        return False
    return all(type(token) is bytes and len(token) == _TOKEN_BYTES for token in field)


class WorkerChannel(_Channel):
    @classmethod
    def connect(cls, offer: Any, shape: GroupShape) -> Self | None:
        """Take up a client's offer, or return None if it is out of reach or memory is short."""
        size = shape.block_bytes
        if not (_is_offer(offer) and _is_available()) or size > MAX_BLOCK_BYTES:
            return None
        tokens = Tokens(*offer)
        # Some builds of Python have no memfd_create.
        with ExitStack() as stack, ExitStack() as unused, suppress(OSError, AttributeError):
            peer = unused.enter_context(_new_socket())
            peer.connect(tokens.address)
            memory = os.memfd_create("rollcast-steps", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            stack.callback(os.close, memory)
            # Every page is claimed now, since a later lack of one would be a bus error.
            os.posix_fallocate(memory, 0, size)
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(memory, fcntl.F_ADD_SEALS, seals)
            channel = cls(peer, memory, shape, tokens)
            socket.send_fds(peer, [tokens.worker], [memory])
            unused.pop_all()
            return channel
        return None

    def receive_action(self) -> tuple[Leaves, int, float] | None:
        """Return the next request's actions, `seq` and time-out, or None if there is none."""
        if (packet := self._receive()) is None:
            return None
        if len(packet) != _REQUEST.size:
            raise ChannelClosedError
        token, seq, timeout_s = _REQUEST.unpack(packet)
        if token != self._client_token:
            raise ChannelClosedError
        return self._block.read_action(), seq, timeout_s

    def send_step(self, step: Step, seq: int, seconds: float, began: float) -> None:
        counts = self._block.write_step(step)
        self._send(_REPLY.pack(seq, seconds, began, *counts) if counts else _DECLINED)

    def decline(self) -> None:
        """Tell the client to ask for this step over ZeroMQ."""
        self._send(_DECLINED)
