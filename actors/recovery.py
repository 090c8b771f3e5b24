"""Takes a group's snapshots, and restores the group in new environments after a fault."""

import time
from dataclasses import replace

import numpy as np

from rollcast.actors.collector import Collector
from rollcast.actors.history import History, checksum_of
from rollcast.actors.messages import Carry
from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.envserver.client.links import Link
from rollcast.envserver.recovery.journal import NOT_REPEATED
from rollcast.envserver.recovery.snapshots import Restoring, Snapshot
from rollcast.proto.connection import Waiting
from rollcast.proto.spaces import Leaves

_MIN_SNAPSHOT_GAP_S = 1.0
_GAP_PER_SNAPSHOT_SECOND = 400
"""Snapshots take no more than one part in this many of a group's time."""


class _Repeater(Policy):
    """A policy that repeats the actions of an earlier rollout."""

    def __init__(self, actions: Leaves) -> None:
        self._steps = zip(*actions, strict=True)

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        return tuple(map(np.array, next(self._steps))), {}


class _RepeatingCollector(Collector):
    def _relabelled(self) -> NamedArrays:
        return {}  # it would need the episodes' ages, which a history does not have


def recover(link: Link, history: History, carry: Carry) -> Waiting[tuple[Carry, Restoring]]:
    """Reset the link's group and take it through its history. Return the carry to go on from."""
    link.set_reset_options(history.reset_options)
    yield from link.reset(history.seeds)
    seq = 0
    restoring = Restoring(not history.snapshot, unknown=f"a group was not saved: {history.problem}")
    while not (restoring.done or restoring.mismatch):
        seq += 1
        restoring = yield from link.restore(history.snapshot if seq == 1 else None, seq)
    carry = replace(carry, seq=seq)
    for played in () if restoring.mismatch else history.played:
        link.set_reset_options(played.reset_options)
        unroll = len(played.actions[0])
        collector = _RepeatingCollector(link, _Repeater(played.actions), carry, unroll, None)
        yield from collector.collect()
        if checksum_of(collector.rollout(0, 0)) != played.checksum:
            return carry, Restoring(mismatch=NOT_REPEATED)
        carry = replace(carry, seq=carry.seq + unroll)
    return carry, restoring


class SnapshotTimer:
    """Takes a group's snapshots often enough to keep a recovery short, and its history bounded."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._due_at = time.monotonic() + _MIN_SNAPSHOT_GAP_S

    def take_if_due(
        self, link: Link, carry: Carry, unsaved_steps: int
    ) -> Waiting[tuple[Carry, Snapshot]]:
        started = time.monotonic()
        if started < self._due_at and 2 * unsaved_steps < self._max_steps:
            return carry, Snapshot(None)
        taken = yield from self.take(link, carry)
        cost_s = time.monotonic() - started
        self._due_at = started + max(_MIN_SNAPSHOT_GAP_S, _GAP_PER_SNAPSHOT_SECOND * cost_s)
        return taken

    def take(self, link: Link, carry: Carry) -> Waiting[tuple[Carry, Snapshot]]:
        snapshot = yield from link.save(carry.seq + 1)
        if snapshot is None:
            return carry, Snapshot(None, "its env server takes no snapshots")
        return replace(carry, seq=carry.seq + 1), snapshot
