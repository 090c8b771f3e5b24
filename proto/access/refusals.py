"""A server's log of the clients that it refuses, which no client can flood or forge a line in."""

import logging
import time
from collections.abc import Sequence

import zmq

from rollcast.proto.access.gate import STRANGER, Doorway
from rollcast.proto.access.monitor import Event

log = logging.getLogger(__name__)

_WINDOW_S = 60.0
_MOST_LINES = 20
_MOST_CHARACTERS = 300
ANOTHER_USER = "It belongs to another user. Only --insecure lets other users in."
_RETRY_S = 1.0
"""How long a client may take to follow a failed handshake with a good one."""
_OUTCOMES = {
    STRANGER,
    zmq.EVENT_HANDSHAKE_SUCCEEDED,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL,
}


class RefusalLog:
    """Logs each distinct refusal once in `_WINDOW_S`, and at most `_MOST_LINES` in that time."""

    def __init__(self) -> None:
        self._window_end = 0.0
        self._logged: set[str] = set()
        self._left_out = 0

    def add(self, host: str, reason: str, now: float) -> None:
        """Record a refusal at the monotonic time `now`. `host` is "" if it is not known."""
        if now >= self._window_end:
            if self._left_out:
                log.warning("%d more refusals were left out of this log.", self._left_out)
            self._window_end = now + _WINDOW_S
            self._logged = set()
            self._left_out = 0
        shown = reason if reason.isprintable() else repr(reason)
        line = f"Refused a client{f' at {host}' if host else ''}: {shown:.{_MOST_CHARACTERS}}"
        if line in self._logged or len(self._logged) >= _MOST_LINES:
            self._left_out += 1
        else:
            self._logged.add(line)
            log.warning("%s", line)


def log_failed_handshakes(doorway: Doorway, keyed: bool, refusals: RefusalLog | None) -> None:
    """Read a socket's events until its monitor stops, and log the failures if there is a log."""
    outcomes: list[Event] = []
    deadline = 0.0
    stopped = False
    while not stopped:
        for event in doorway.events(max(0, deadline - time.monotonic()) if outcomes else _RETRY_S):
            stopped = event.kind == zmq.EVENT_MONITOR_STOPPED
            if outcomes and event.kind in _OUTCOMES:
                outcomes.append(event)
            elif event.kind in _OUTCOMES - {zmq.EVENT_HANDSHAKE_SUCCEEDED}:
                outcomes = [event]
                deadline = time.monotonic() + _RETRY_S
        if outcomes and (stopped or time.monotonic() >= deadline):
            if refusals and (reason := _why_refused(outcomes, keyed)):
                refusals.add("", reason, time.monotonic())
            outcomes = []


def _why_refused(outcomes: Sequence[Event], keyed: bool) -> str | None:
    """Return the reason for a failed handshake, given it and those that came just after it."""
    kinds = {kind for kind, _ in outcomes}
    if STRANGER in kinds:
        return ANOTHER_USER
    unreadable = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
    if zmq.EVENT_HANDSHAKE_FAILED_AUTH in kinds or unreadable in outcomes:
        return "It has the wrong key."
    if zmq.EVENT_HANDSHAKE_SUCCEEDED in kinds:  # on loopback, a client first tries without its key
        return None
    if keyed:
        return "It has no key, or does not speak ZeroMQ."
    return "It expects a key, which this server does not use, or does not speak ZeroMQ."
