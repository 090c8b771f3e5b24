"""The results of saving and restoring a group, and their encoding as messages."""

from typing import Any, NamedTuple, Self

import msgpack
import numpy as np

from rollcast.proto.codec import Message
from rollcast.proto.plain import from_plain, to_plain

SAVE_FAILED = "its save_state() raised, or did not return bytes"


def pack(value: Any) -> bytes:
    """Return nested plain data and arrays as bytes. Tuples come back as lists."""
    return msgpack.packb(to_plain(value), unicode_errors="surrogatepass")


def unpack(data: bytes) -> Any:
    return from_plain(msgpack.unpackb(data, unicode_errors="surrogatepass"))


def with_snapshot(kind: str, data: bytes | None, **fields: Any) -> Message:
    return Message(kind, fields, {"snapshot": np.frombuffer(data, np.uint8)} if data else {})


def snapshot_in(message: Message) -> bytes | None:
    array = message.arrays.get("snapshot")
    return None if array is None else array.tobytes()


class Snapshot(NamedTuple):
    """A group's state between two steps or, if that cannot be saved now, the reason."""

    data: bytes | None
    problem: str = ""

    def to_message(self) -> Message:
        return with_snapshot("saved", self.data, problem=self.problem)

    @classmethod
    def from_message(cls, message: Message) -> Self:
        return cls(snapshot_in(message), message.field("problem", str))


class Restoring(NamedTuple):
    """The progress and the verdict of a restore, which works in short turns to avoid a time-out."""

    done: bool = True
    mismatch: str = ""
    """Why the restore failed, or "". After a failure the group is of no use."""
    doubt: str = ""
    """Why the environments may diverge later, though all their observations matched, or ""."""
    unknown: str = ""
    """Why the restore cannot be verified, though nothing was seen to differ, or ""."""

    def to_message(self) -> Message:
        return Message("restored", self._asdict())

    @classmethod
    def from_message(cls, message: Message) -> Self:
        texts = message.field("mismatch", str), message.field("doubt", str)
        unknown = message.fields.get("unknown", "its env server does not say")
        return cls(message.field("done", bool), *texts, str(unknown))


def has_state_methods(env: Any) -> bool:
    """Return whether this very object, and not something that it wraps, can save its state."""
    return hasattr(type(env), "save_state") and hasattr(type(env), "load_state")


def saved_state(env: Any) -> bytes | None:
    """Return the bytes from `save_state`, or None if it raises or returns anything else."""
    try:
        state = env.save_state()
    except Exception:
        return None
    return bytes(state) if isinstance(state, bytes | bytearray) else None


def answer_recovery(request: Message, group: Any) -> Message:
    """Answer a `save` or a `restore`."""
    if request.kind == "save":
        return group.snapshot().to_message()
    return group.restore(snapshot_in(request)).to_message()
