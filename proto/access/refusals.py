"""A server's log of the clients that it refuses, which no client can flood or forge a line in."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

log = logging.getLogger(__name__)

_WINDOW_S = 60.0
_MOST_LINES = 20
_MOST_CHARACTERS = 300
_RETRY_S = 1.0
"""How long a client may take to follow a failed handshake with a good one."""
HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_MONITOR_STOPPED
)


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


def log_failed_handshakes(monitor: zmq.Socket, keyed: bool, refusals: RefusalLog) -> None:
    """Read a socket's `HANDSHAKE_EVENTS` until its monitor stops, and log the failures."""
    events: list[Any] = []
    deadline = 0.0
    stopped = False
    with monitor:
        while not stopped:
            wait_ms = max(0, int(1000 * (deadline - time.monotonic()))) if events else None
            if monitor.poll(wait_ms):
                event = recv_monitor_message(monitor)
                stopped = event["event"] == zmq.EVENT_MONITOR_STOPPED
                if not stopped and (events or event["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED):
                    deadline = deadline if events else time.monotonic() + _RETRY_S
                    events.append(event)
            if events and (stopped or time.monotonic() >= deadline):
                if reason := _why_refused(events, keyed):
                    refusals.add("", reason, time.monotonic())
                events = []


def _why_refused(events: Sequence[Any], keyed: bool) -> str | None:
    """Return the reason for a failed handshake, given it and those that came just after it."""
    outcomes = [(event["event"], event["value"]) for event in events]
    kinds = {kind for kind, _ in outcomes}
    unreadable = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
    if zmq.EVENT_HANDSHAKE_FAILED_AUTH in kinds or unreadable in outcomes:
        return "It has the wrong key."
    if zmq.EVENT_HANDSHAKE_SUCCEEDED in kinds:  # on loopback, a client first tries without its key
        return None
    if keyed:
        return "It has no key, or does not speak ZeroMQ."
    return "It expects a key, which this server does not use, or does not speak ZeroMQ."
