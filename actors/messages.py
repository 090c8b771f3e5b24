"""The messages between a rank and its actors. Both run the same release, so these are private."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollcast.actors.history import History, Played, Record
from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.rollout import STEP_ARRAYS, Rollout
from rollcast.envserver.recovery.snapshots import pack, unpack
from rollcast.proto.codec import DTYPES, Message, numbered, prefixed, unprefixed
from rollcast.proto.sets import SetLeaves, with_padding, without_padding
from rollcast.proto.spaces import Leaves

_MAX_PACKED_BYTES = 8192
_CREDIT_NUMBERS = "group", "epoch", "index", "version", "reset_epoch", "unsaved_steps", "follows"


@dataclass(frozen=True)
class Carry:
    """A group's state between two rollouts: all that any actor needs in order to continue it."""

    seq: int
    """The sequence number of the group's last step in this epoch."""
    frames: Leaves
    """[stack, B, ...], the latest frames."""
    age: np.ndarray
    """[B], the steps since each episode began."""
    memory: NamedArrays
    """The policy's own state, such as a recurrent network's hidden state."""

    def to_arrays(self) -> NamedArrays:
        arrays = {"seq": np.array([self.seq]), "age": self.age, **numbered("frames", self.frames)}
        return prefixed("carry", arrays | prefixed("memory", self.memory))

    @classmethod
    def from_arrays(cls, named: Mapping[str, np.ndarray]) -> "Carry | None":
        if not (arrays := unprefixed("carry", named)):
            return None
        frames = tuple(unprefixed("frames", arrays).values())
        return cls(int(arrays["seq"][0]), frames, arrays["age"], unprefixed("memory", arrays))


@dataclass(frozen=True)
class Credit:
    """Permission to collect rollout `index` of a group, with one version of the policy."""

    group: int
    epoch: int
    """A count that rises whenever the group needs new environments, after a fault or a resume."""
    index: int
    version: int
    carry: Carry | None
    """The state to continue from, or None if the group is to start new episodes."""
    reset_epoch: int = 0
    """The epoch in which the group last started new episodes. It keys the random streams."""
    history: History | None = None
    """The history to replay first, if the environments are new."""
    unsaved_steps: int = 0
    """The steps that the group has taken since its last snapshot."""
    follows: int = 0
    """1 if the credit was sent ahead, and so continues from the actor's own last carry."""
    reset_options: dict[str, Any] | None = None
    """What a callback last gave for `env.reset(options=...)`."""
    agent_settings: dict[str, Any] = field(default_factory=dict)
    """Every key of the `agent` section that a callback has set so far, without `agent.`."""

    @property
    def stream_key(self) -> tuple[int, int, int]:
        return self.group, self.reset_epoch, self.index

    def to_message(self, weights: NamedArrays, oldest_version: int) -> Message:
        """Return the credit as a message.

        `weights` is empty if the actor already has this version. The actor may forget versions
        before `oldest_version`.
        """
        fields = {name: getattr(self, name) for name in _CREDIT_NUMBERS}
        if self.reset_options is not None:
            fields["reset_options"] = self.reset_options
        if self.agent_settings:
            fields["agent_settings"] = self.agent_settings
        fields["oldest_version"] = oldest_version
        fields["packed"], large = _pack(self.carry.to_arrays() if self.carry else {})
        if self.history:
            large["history"] = np.frombuffer(pack(vars(self.history)), np.uint8)
        return Message("credit", fields, prefixed("weights", weights) | large)

    @classmethod
    def from_message(cls, message: Message) -> "Credit":
        history = message.arrays.get("history")
        return cls(
            **{name: message.field(name, int) for name in _CREDIT_NUMBERS},
            carry=Carry.from_arrays(_unpack(message)),
            history=None if history is None else History.from_data(unpack(history.tobytes())),
            reset_options=message.fields.get("reset_options"),
            agent_settings=message.fields.get("agent_settings", {}),
        )


@dataclass
class RolloutStats:
    """What happened in a rollout, for the logs."""

    episodes: list[list[Any]] = field(default_factory=list)
    """[step, return, length] for each finished episode."""
    sums: dict[str, list[float]] = field(default_factory=dict)
    """[total, count] of each number that `info` gave."""
    times: dict[str, Any] = field(default_factory=dict)
    """What the actor's stopwatch has counted since its last rollout."""


@dataclass(frozen=True)
class RolloutResult:
    """What an actor sends back for a credit: the rollout, the next carry, and statistics."""

    group: int
    epoch: int
    index: int
    rollout: Rollout
    carry: Carry
    stats: RolloutStats
    record: Record | None = None
    """The addition to the group's history, or None if the run keeps no histories."""
    seeds: list[int] | None = None
    """The seeds of the reset, if the rollout began with one."""

    def to_message(
        self, sets: Sequence[SetLeaves] = (), share: Callable[[Any], np.ndarray] | None = None
    ) -> Message:
        """Return the result as a message. `share` exports device tensors, for `with_tensors`."""
        rollout = self.rollout
        fields: dict[str, Any] = {"group": self.group, "epoch": self.epoch, "index": self.index}
        fields |= {"version": rollout.version, "seeds": self.seeds, "sets": sets}
        arrays = {
            **{name: getattr(rollout, name) for name in STEP_ARRAYS},
            **numbered("frames", without_padding(sets, rollout.frames)),
            **numbered("final_frames", without_padding(sets, rollout.final_frames)),
            **prefixed("recorded", rollout.recorded),
            **prefixed("relabelled", rollout.relabelled),
            **self.carry.to_arrays(),
        }
        if record := self.record:
            actions, reset_options, checksum = record.played
            arrays |= numbered("played", actions)
            fields["record"] = [reset_options, checksum, record.problem]
            if record.snapshot:
                arrays["snapshot"] = np.frombuffer(record.snapshot, np.uint8)
        packed, large = _pack(arrays)
        if share:
            fields["shared"] = [name for name, x in large.items() if not isinstance(x, np.ndarray)]
            large |= {name: share(large[name]) for name in fields["shared"]}
        return Message("rollout", fields | {"notes": vars(self.stats), "packed": packed}, large)

    @classmethod
    def from_message(cls, message: Message) -> "RolloutResult":
        arrays = _unpack(message)
        carry = Carry.from_arrays(arrays)
        if carry is None:
            raise ValueError("A rollout must return its carry")
        sets = [SetLeaves(*one) for one in message.fields["sets"]]
        rollout = Rollout(
            group=message.field("group", int),
            version=message.field("version", int),
            frames=with_padding(sets, tuple(unprefixed("frames", arrays).values())),
            final_frames=with_padding(sets, tuple(unprefixed("final_frames", arrays).values())),
            recorded=unprefixed("recorded", arrays),
            relabelled=unprefixed("relabelled", arrays),
            game_steps=None,
            **{name: arrays[name] for name in STEP_ARRAYS},
        )
        stats = RolloutStats(**message.field("notes", dict))
        record = None
        if "record" in message.fields:
            reset_options, checksum, problem = message.field("record", list)
            played = Played(tuple(unprefixed("played", arrays).values()), reset_options, checksum)
            snapshot = arrays["snapshot"].tobytes() if "snapshot" in arrays else None
            record = Record(played, snapshot, problem)
        group, epoch, index = (message.field(name, int) for name in ("group", "epoch", "index"))
        return cls(group, epoch, index, rollout, carry, stats, record, message.fields["seeds"])


def with_tensors(message: Message, receive: Callable[[np.ndarray], Any]) -> Message:
    """Return a message with the tensors that an actor has shared, or a fault if they are gone."""
    try:
        tensors = {name: receive(message.arrays[name]) for name in message.fields["shared"]}
    except RuntimeError as error:
        cause = f"Its rollout was lost on the device: {str(error).partition(chr(10))[0]}"
        return Message("fault", {**message.fields, "cause": cause, "link": ""})
    return message._replace(arrays={**message.arrays, **tensors})


def _pack(arrays: NamedArrays) -> tuple[list[Any], NamedArrays]:
    """Return a list of the arrays for a message's header, and those that are too large for it.

    A frame of its own costs a small array far more than copying it does.
    """
    packed: list[Any] = []
    large = {}
    for name, array in arrays.items():
        is_small = isinstance(array, np.ndarray) and array.nbytes <= _MAX_PACKED_BYTES
        if is_small and array.dtype.str in DTYPES:
            packed.append((name, array.dtype.str, array.shape, array.tobytes()))
        else:
            packed.append((name, "", (), None))  # leaves must keep their order
            large[name] = array
    return packed, large


def _unpack(message: Message) -> NamedArrays:
    return {
        name: message.arrays[name] if data is None else np.ndarray(shape, DTYPES[dtype], data)
        for name, dtype, shape, data in message.field("packed", list)
    }
