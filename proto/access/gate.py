"""Decides which peers may finish a handshake with a bound socket, so no message needs a check.

ZeroMQ asks the `Gate` about each peer, and waits. It gives a peer's key, but not its port, so a
question cannot be matched to a connection. A `Doorway` therefore cuts off every stranger who has
connected so far, and the answer is yes once ZeroMQ has dropped them all.
"""

import secrets
import select
import threading
import time
from contextlib import suppress

import zmq
from zmq.utils import z85

from rollcast.proto.access.monitor import Event, Monitor

STRANGER = -1
"""The kind of event that takes the place of `EVENT_ACCEPTED` for another user's connection."""
_EVENTS = (
    zmq.EVENT_ACCEPTED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_MONITOR_STOPPED
)
_DROP_TIMEOUT_S = 5.0


class Gate:
    """Answers ZeroMQ's authentication requests (RFC 27) on a thread that ends with the context."""

    def __init__(self, context: zmq.Context) -> None:
        self.public_key = b""
        """The one client key that is accepted. CURVE alone accepts any that knows the server's."""
        self.doorways: dict[bytes, Doorway] = {}
        """Each guarded socket's doorway, by the domain that ZeroMQ names in a request."""
        questions = context.socket(zmq.REP)
        questions.linger = 0
        questions.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._answer, args=[questions], daemon=True).start()

    def _answer(self, questions: zmq.Socket) -> None:
        with questions, suppress(zmq.ContextTerminated):
            while True:
                version, number, domain, _, _, mechanism, *key = questions.recv_multipart()
                if mechanism == b"CURVE":
                    status = b"200" if z85.encode(key[0]) == self.public_key else b"400"
                else:  # after a 400 a client would never try again, and this may be the user's own
                    doorway = self.doorways.get(domain)
                    status = b"200" if doorway and doorway.drop_strangers() else b"300"
                questions.send_multipart([version, number, status, b"", b"", b""])


class Doorway:
    """Follows the connections to one socket. Make it before binding, and keep reading its events.

    With a `gate`, it keeps out other users of this machine.
    """

    def __init__(self, socket: zmq.Socket, gate: Gate | None) -> None:
        self._gate = gate
        self._monitor = Monitor(socket, _EVENTS)
        self.fileno = self._monitor.socket.fileno()
        """A file that is readable when there may be events, unless the gate has read them first."""
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._strangers: dict[int, object] = {}
        """A token for each connection that is not this user's, until ZeroMQ has dropped it."""
        self._has_stopped = False
        self._domain = secrets.token_hex(8).encode()
        if gate:
            gate.doorways[self._domain] = self
            socket.zap_domain = self._domain

    def events(self, timeout_s: float = 0) -> list[Event]:
        """Return the events since the last call, waiting a while if there are none."""
        with self._lock:
            self._judge_newcomers()
        if timeout_s and not self._events:
            waiting = select.poll()
            waiting.register(self.fileno, select.POLLIN)
            waiting.poll(1000 * timeout_s)
        with self._lock:
            self._judge_newcomers()
            events = self._events
            self._events = []
        return events

    def drop_strangers(self) -> bool:
        """Disconnect the other users who have connected so far. Return whether all are gone."""
        deadline = time.monotonic() + _DROP_TIMEOUT_S
        with self._lock:
            if self._monitor.socket.closed:
                return False
            self._judge_newcomers()
            earlier = set(self._strangers.values())
            while not earlier.isdisjoint(self._strangers.values()):
                if self._has_stopped or time.monotonic() > deadline:
                    return False
                self._monitor.socket.poll(100)
                self._judge_newcomers()
            return not self._has_stopped  # a stranger could have come unseen

    def close(self) -> None:
        """Stop following the socket. Disable its monitor first, and close the socket afterwards."""
        if self._gate:
            del self._gate.doorways[self._domain]
        with self._lock:
            self._monitor.socket.close()

    def _judge_newcomers(self) -> None:
        for event in self._monitor:
            self._has_stopped |= event.kind == zmq.EVENT_MONITOR_STOPPED
            if event.kind == zmq.EVENT_DISCONNECTED and self._strangers.pop(event.value, None):
                continue
            if self._gate and event.kind == zmq.EVENT_ACCEPTED:
                self._strangers.pop(event.value, None)
                if not (is_own := self._monitor.is_own(event.value)):
                    self._strangers[event.value] = object()
                    if is_own is False:
                        self._events.append(Event(STRANGER, event.value))
                    continue
            self._events.append(event)
