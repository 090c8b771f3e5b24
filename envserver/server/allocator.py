"""A server's logic: which run holds it, and which worker hosts each group."""

from dataclasses import dataclass

from rollcast.proto.codec import ProtocolError
from rollcast.proto.sockets import RefusalError

CONTESTED_HOLD_S = 3.0
"""The silence after which another run may take the server."""
IDLE_HOLD_S = 600.0
"""The silence after which a run's environments are closed, though nobody else wants them."""


@dataclass
class _Seat:
    worker: int
    size: int
    epoch: int


class GroupAllocator:
    """Times are monotonic seconds."""

    def __init__(self, capacity: int, workers: int) -> None:
        self._capacity = capacity
        self._workers = workers
        self.run: str | None = None
        self._heard = 0.0
        self._seats: dict[int, _Seat] = {}

    def hold(self, run: str, now: float) -> None:
        """Start or renew a run's hold."""
        if run != self.run:
            if self.run is not None and now - self._heard < CONTESTED_HOLD_S:
                raise RefusalError("busy", "Another run holds this server.")
            self.run = run
            self._seats = {}
        self._heard = now

    def release(self, run: str) -> None:
        if run == self.run:
            self.run = None
            self._seats = {}

    def expire(self, now: float) -> None:
        if self.run is not None and now - self._heard > IDLE_HOLD_S:
            self.release(self.run)

    @property
    def seated(self) -> list[tuple[int, int, int]]:
        """Each open group, with its size and its worker."""
        return sorted((group, seat.size, seat.worker) for group, seat in self._seats.items())

    def seat(self, group: int, epoch: int, size: int) -> int:
        """Return the worker for a group of the holding run: its last, or the least loaded."""
        if size < 1:
            raise ProtocolError(f"A group needs 1 or more environments, not {size}.")
        if seat := self._seats.get(group):
            if epoch < seat.epoch:
                raise RefusalError(
                    "old_epoch", f"Group {group} has moved on to epoch {seat.epoch}."
                )
            if size != seat.size:
                raise ProtocolError(f"Group {group} has {seat.size} environments, not {size}.")
            seat.epoch = epoch
            return seat.worker
        loads = [0] * self._workers
        for seat in self._seats.values():
            loads[seat.worker] += seat.size
        if sum(loads) + size > self._capacity:
            raise RefusalError(
                "full",
                f"This server has {self._capacity - sum(loads)} of its {self._capacity} "
                f"environments free, not {size}. Start it with a larger --envs.",
            )
        self._seats[group] = _Seat(loads.index(min(loads)), size, epoch)
        return self._seats[group].worker
