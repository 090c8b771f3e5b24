"""Restores a snapshot in short turns, so that each fits within a step's time-out."""

import time
from collections.abc import Callable, Generator

from rollcast.envserver.recovery.snapshots import Restoring
from rollcast.proto.codec import ProtocolError

_TURN_S = 0.05


class RestoreInTurns:
    """Runs a restore in turns. Call it with a snapshot, and then with None until it is done."""

    def __init__(self, load: Callable[[bytes], Generator[None, None, Restoring]]) -> None:
        self._load = load
        self._loading: Generator[None, None, Restoring] | None = None

    def __call__(self, snapshot: bytes | None) -> Restoring:
        if snapshot:
            self._loading = self._load(snapshot)
        if not self._loading:
            raise ProtocolError("The first `restore` needs a `snapshot`.")
        turn_ends = time.perf_counter() + _TURN_S
        try:
            while time.perf_counter() < turn_ends:
                next(self._loading)
        except StopIteration as finished:
            self._loading = None
            return finished.value
        return Restoring(done=False)
