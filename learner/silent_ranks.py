"""Reports the ranks that keep the others waiting in a collective call, without ending the run.

A rank that has waited long sends every other rank a notice, with the number of the call that it is
in. Those that send none are the ones being waited for. Short waits never reach this module.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

NOTICE_AFTER_S = 20.0
REPORT_AFTER_S = 30.0
"""The wait before silent ranks are named. It leaves time for other ranks' notices to arrive."""
_TAG = 32767
"""The notices' MPI tag: the highest that every MPI allows, so an agent is unlikely to use it."""


def find_silent(waiting_in: Sequence[int], call: int) -> list[int]:
    """Return the ranks that hold up `call`, given the call of each rank's latest notice.

    Some ranks can finish a call that others are still in, so a rank whose notice is one call old
    may be waiting too. It is named only if no other rank can be.
    """
    behind = [rank for rank, number in enumerate(waiting_in) if number < call]
    return [rank for rank in behind if waiting_in[rank] < call - 1] or behind


class SilentRanks:
    """Exchanges notices of long waits with the other ranks, and names those that send none."""

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._ranks = range(communicator.size)
        self.names = [f"Rank {rank}" for rank in self._ranks]
        self._waiting_in = [-1 for _ in self._ranks]
        self._sends: list[Any] = []
        self._checked_call = -1
        self.reported = False
        """Whether this rank has named any others during its present wait."""

    def check(self, call: int, waited_s: float) -> None:
        """Tell the others of a long wait, and later name the silent ranks once."""
        own = self._communicator.rank
        if self._waiting_in[own] != call:
            self._waiting_in[own] = call
            self._sends = [send for send in self._sends if not send.Test()]
            notice = np.array([call], np.int64)
            others = [rank for rank in self._ranks if rank != own]
            self._sends += [self._communicator.Isend(notice, rank, _TAG) for rank in others]
        if waited_s < REPORT_AFTER_S or self._checked_call == call:
            return
        self._checked_call = call
        self.receive()
        silent = find_silent(self._waiting_in, call)
        if silent and own == min(set(self._ranks) - set(silent)):
            self.reported = True
            for rank in silent:
                _say(
                    f"{self.names[rank]} has kept the other ranks waiting for {waited_s:.0f} s. "
                    "They will go on waiting. If it has hung, kill it and resume the run."
                )

    def report_end(self, waited_s: float) -> None:
        self.reported = False
        _say(f"Every rank has answered, after {waited_s:.0f} s.")

    def receive(self) -> None:
        """Read the notices that have come. MPI may warn of any that are unread when it ends."""
        notice = np.empty(1, np.int64)
        for rank in self._ranks:
            while self._communicator.Iprobe(rank, _TAG):
                self._communicator.Recv(notice, rank, _TAG)
                self._waiting_in[rank] = int(notice[0])


def _say(line: str) -> None:
    sys.stderr.write(f"{line}\n")  # in one write, which a launcher does not split
    sys.stderr.flush()
