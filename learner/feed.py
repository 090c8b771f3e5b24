"""Connects a rank's `Dispatcher` to its socket, the clock and the processes that it supervises."""

import time
from typing import Protocol

from rollcast.accel.pytorch.device import TorchDevice
from rollcast.actors.messages import with_tensors
from rollcast.agents.common.interface import NamedArrays
from rollcast.learner.dispatcher import Dispatcher
from rollcast.learner.steering import Changes
from rollcast.proto.sockets import Listener
from rollcast.runtime.stopwatch import Stopwatch

_CHECK_EVERY_S = 0.25
_NEXT_PROBE_S = 0.2
_GOODBYE_LINGER_MS = 500
"""How long a closing socket keeps trying to tell guests on other machines that the run is over."""


class Supervisor(Protocol):
    """Starts and restarts a rank's own actors and env servers."""

    tokens: dict[int, str]
    """The secret that each actor joins with, by actor number. A replacement gets a new one."""

    def exited_actors(self) -> dict[int, str]:
        """Return the cause for each actor that has ended, by actor number."""

    def is_rendering(self, actor: int) -> bool:
        """Return whether an actor is, or was when it ended, rendering a picture for a viewer."""

    def replace(self, actor: int) -> None:
        """Stop an actor if it is still running, and start another with the same number."""

    def restart_servers(self) -> dict[str, str]:
        """Restart each env server that has ended, and return the causes by address."""


class Feed:
    """The round loop's source of rollouts. It does the I/O, and `dispatcher` decides."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        listener: Listener,
        supervisor: Supervisor,
        stopwatch: Stopwatch,
        device: TorchDevice | None = None,
    ) -> None:
        """Connect the dispatcher. `device` receives the tensors of rollouts that stay on it."""
        self._device = device
        self.dispatcher = dispatcher
        self._listener = listener
        self._supervisor = supervisor
        self._stopwatch = stopwatch
        self._next_check = 0.0
        for number, token in supervisor.tokens.items():
            dispatcher.actor_started(number, token, time.monotonic())

    def publish(self, weights: NamedArrays, changes: Changes) -> None:
        """Make `weights` the next policy version, and send the credits that were waiting for it."""
        self.dispatcher.publish(weights, changes)
        self.serve()

    def serve(self, timeout_s: float = 0.0) -> None:
        """Read the actors' messages, waiting up to `timeout_s` for one, and send credits."""
        if timeout_s:
            self._listener.socket.poll(int(timeout_s * 1000))
        with self._stopwatch("wire"):
            self._answer_all()
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _CHECK_EVERY_S
            self._check_processes(now)
        for credit in self.dispatcher.issue_credits(time.monotonic()):
            with self._stopwatch("weight delivery"):
                self._listener.send(*credit)

    def wait_for_actors(self, timeout_s: float) -> None:
        """Serve the actors until no rollout is being collected, or until `timeout_s` passes."""
        deadline = time.monotonic() + timeout_s
        while self.dispatcher.awaited_groups and (left_s := deadline - time.monotonic()) > 0:
            self.serve(max(left_s, 0.001))

    def close(self) -> None:
        """Tell the actors that the run has ended."""
        for goodbye in self.dispatcher.goodbyes():
            self._listener.send(*goodbye)
        if self.dispatcher.has_guests:
            self._listener.socket.linger = _GOODBYE_LINGER_MS

    def _answer_all(self) -> None:
        """Answer every waiting message. After a probe, await the next, so none times an update."""
        until = 0.0
        while True:
            for request in iter(self._listener.receive, None):
                if self._device and "shared" in request.message.fields:
                    opened = with_tensors(request.message, self._device.receive)
                    request = request._replace(message=opened)
                if answer := self.dispatcher.receive(request, time.monotonic()):
                    self._listener.send(*answer)
                if request.message.kind in ("probe", "join"):
                    until = time.monotonic() + _NEXT_PROBE_S * (request.message.kind == "probe")
            if not until or (left_s := until - time.monotonic()) <= 0:
                return
            self._listener.socket.poll(int(1000 * left_s))

    def _check_processes(self, now: float) -> None:
        exited = self._supervisor.exited_actors()
        rendering = list(filter(self._supervisor.is_rendering, exited))
        result = self.dispatcher.check_actors(exited, now, rendering)
        for number in result.to_replace:
            self._supervisor.replace(number)
            self.dispatcher.actor_started(number, self._supervisor.tokens[number], time.monotonic())
        for outgoing in result.to_send:
            if not self._listener.send(*outgoing):
                self.dispatcher.send_failed(outgoing.peer)
        self.dispatcher.check_servers(self._supervisor.restart_servers(), now)
