"""A server's bookkeeping: which run holds the server, and which worker hosts each group."""

from dataclasses import dataclass

from rollcast.proto.codec import ProtocolError
from rollcast.proto.sockets import RefusalError

CONTESTED_HOLD_S = 3.0
"""The silence after which another run may take the server."""
IDLE_HOLD_S = 600.0
"""The silence after which a run's environments are closed, though nobody else wants them."""


@dataclass
class _Assignment:
    worker: int
    size: int
    epoch: int


class GroupAllocator:
    """Lets one run at a time hold the server, and assigns its groups to workers.

    It reads no clock: each `now` is a monotonic time in seconds.
    """

    def __init__(self, capacity: int, workers: int) -> None:
        self._capacity = capacity
        self._workers = workers
        self.run: str | None = None
        self._last_heard = 0.0
        self._assignments: dict[int, _Assignment] = {}

    def hold(self, run: str, now: float) -> None:
        """Start or renew a run's hold. Refuse it if another run has renewed its own recently."""
        if run != self.run:
            if self.run is not None and now - self._last_heard < CONTESTED_HOLD_S:
                raise RefusalError("busy", "Another run holds this server.")
            self.run = run
            self._assignments = {}
        self._last_heard = now

    def release(self, run: str) -> None:
        if run == self.run:
            self.run = None
            self._assignments = {}

    def expire(self, now: float) -> None:
        """Release a run that has been silent for `IDLE_HOLD_S`."""
        if self.run is not None and now - self._last_heard > IDLE_HOLD_S:
            self.release(self.run)

    @property
    def open_groups(self) -> list[tuple[int, int, int]]:
        """The (group, size, worker) of each open group."""
        return sorted((group, a.size, a.worker) for group, a in self._assignments.items())

    def assign_worker(self, group: int, epoch: int, size: int) -> int:
        """Return a group's worker: the one that it already has, or else the least loaded."""
        if size < 1:
            raise ProtocolError(f"A group needs 1 or more environments, not {size}.")
        if assigned := self._assignments.get(group):
            if epoch < assigned.epoch:
                raise RefusalError(
                    "old_epoch", f"Group {group} has moved on to epoch {assigned.epoch}."
                )
            if size != assigned.size:
                raise ProtocolError(f"Group {group} has {assigned.size} environments, not {size}.")
            assigned.epoch = epoch
            return assigned.worker
        loads = [0] * self._workers
        for assigned in self._assignments.values():
            loads[assigned.worker] += assigned.size
        if sum(loads) + size > self._capacity:
            raise RefusalError(
                "full",
                f"This server has {self._capacity - sum(loads)} of its {self._capacity} "
                f"environments free, not {size}. Start it with a larger --envs.",
            )
        worker = loads.index(min(loads))
        self._assignments[group] = _Assignment(worker, size, epoch)
        return worker
