"""Holds anybody's env server to the protocol's page. Each check raises if the server breaks it."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np

from rollcast.envserver.check.random_play import outside_its_space, random_action
from rollcast.envserver.client.servers import ask_server, endpoint_of, query_servers
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, numbered
from rollcast.proto.connection import Connection, wait_for
from rollcast.proto.sockets import RefusalError, send_frames
from rollcast.proto.steps import Step, read_leaves, step_from_message
from rollcast.runtime.errors import RollcastError

_MOST_STEPS = 2000


class NotOfferedError(Exception):
    """Something that a server may leave out, or that could not be seen."""


def _expect(holds: Any, otherwise: str) -> None:
    if not holds:
        raise RollcastError(otherwise)


class ConformanceSuite:
    """Each check opens the group at a new epoch, so one that fails does not fail the rest."""

    def __init__(self, address: Address, timeout_s: float, stack: ExitStack) -> None:
        (self.offer,) = query_servers([address], min(timeout_s, 5.0))
        self._timeout_s = timeout_s
        self._stack = stack
        self._run = secrets.token_hex(8)
        self._size = min(2, self.offer.capacity)
        self._epoch = 0
        self._leaves = self.offer.description.observation_leaves
        self._rng = np.random.default_rng(0)
        self._server = self._worker = stack.enter_context(closing(Connection(address)))
        wait_for(ask_server(self._server, Message("hold", {"run": self._run}), min(timeout_s, 5.0)))
        stack.callback(self._release)

    def results(self) -> Iterator[tuple[str, str, str]]:
        """Yield each check's verdict, its claim and any detail."""
        for check in self._checks():
            try:
                check()
                verdict = "ok", ""
            except NotOfferedError as reason:
                verdict = "skipped", str(reason)
            except RollcastError as error:
                verdict = "FAILED", str(error)
            yield verdict[0], str(check.__doc__), verdict[1]

    def _checks(self) -> list[Callable[[], None]]:
        return [getattr(self, name) for name in vars(ConformanceSuite) if name.startswith("check_")]

    def check_unknown(self) -> None:
        """Unknown fields are ignored, and unknown requests refused."""
        self._ask(self._server, Message("hello", {"unheard_of": 1}), "welcome")
        self._refused(self._server, Message("unheard_of"), "bad_request")

    def check_malformed(self) -> None:
        """A malformed message is refused, and the server lives on."""
        for frames in ([b"\x01", b"\xc1"], [b"\x7f", b"\x80"]):
            send_frames(self._server.socket, frames)
            _expect(
                self._server.socket.poll(int(1000 * min(5, self._timeout_s))), "It sent no reply."
            )
            reply = self._server.receive() or Message("nothing")
            _expect(reply.fields.get("code") == "bad_request", f"It sent {reply.kind!r:.40}.")
        self._ask(self._server, Message("hello"), "welcome")

    def check_hold(self) -> None:
        """It serves one run at a time, and is free once released."""
        other = {"run": secrets.token_hex(8)}
        self._ask(self._server, Message("hold", {"run": self._run}), "held")
        self._refused(self._server, Message("hold", other), "busy")
        self._ask(self._server, Message("release", {"run": self._run}), "released")
        self._ask(self._server, Message("hold", other), "held")
        self._ask(self._server, Message("release", other), "released")

    def check_capacity(self) -> None:
        """A group beyond its capacity is refused."""
        seat = {"run": self._run, "group": 1, "epoch": 0, "size": self.offer.capacity + 1}
        self._refused(self._server, Message("open", seat), "full")

    def check_steps(self) -> None:
        """Resets and steps have the declared shapes, and stay inside the space."""
        self._begin()
        for _ in range(20):
            self._step()
            problem = outside_its_space(self._leaves, self._seen)
            _expect(not problem, f"An observation is outside its space: {problem}")

    def check_repeat(self) -> None:
        """A repeated seq gets the same reply, and steps nothing."""
        self._begin()
        request = self._request("step", 1, self._action())
        first, again = (self._ask(self._worker, request, "stepped") for _ in range(2))
        same = first.arrays.keys() == again.arrays.keys() and all(
            np.array_equal(x, again.arrays[name], True) for name, x in first.arrays.items()
        )
        _expect(same, "The second reply differs.")

    def check_order(self) -> None:
        """A wrong seq, an old epoch and a group that is not open are refused."""
        self._begin()
        action = self._action()
        self._refused(self._worker, self._request("step", 5, action), "bad_seq")
        self._refused(
            self._worker, self._request("step", 1, action, epoch=self._epoch - 1), "old_epoch"
        )
        self._refused(self._worker, self._request("step", 1, action, group=7), "not_open")
        self._step()

    def check_bad_action(self) -> None:
        """An action of the wrong shape is refused, and the group goes on."""
        self._begin()
        doubled = {name: np.concatenate([x, x]) for name, x in self._action().items()}
        self._refused(self._worker, self._request("step", 1, doubled), "bad_request")
        self._step()

    def check_episode_end(self) -> None:
        """An episode's end has its flags, its final observation and its length."""
        self._begin()
        steps, step = self._until_an_end()
        for env, _, length in step.episodes:
            _expect(step.terminated[env] or step.truncated[env], "It has neither flag.")
            _expect(length == steps, f"Its length is {length}, after {steps} steps.")

    def check_next_step(self) -> None:
        """If asked, it resets on the step after an end."""
        if not self._begin(next_step=True).fields.get("next_step"):
            raise NotOfferedError("RemoteEnv needs this, and so does RemoteVectorEnv's default.")
        env = self._until_an_end()[1].episodes[0][0]
        step = self._step()
        _expect(
            not (step.reward[env] or step.terminated[env] or step.truncated[env]),
            "That step has a reward or a flag.",
        )

    def _until_an_end(self) -> tuple[int, Step]:
        for steps in range(1, _MOST_STEPS + 1):
            if (step := self._step()).episodes:
                return steps, step
            self._ask(self._server, Message("hold", {"run": self._run}), "held")
        raise NotOfferedError(f"No episode ended in {_MOST_STEPS:,} steps.")

    def _begin(self, **fields: Any) -> Message:
        self._epoch = self._epoch + 1
        self._seq = 0
        self._next_step = bool(fields)
        seat = {"run": self._run, "group": 0, "epoch": self._epoch, "size": self._size}
        endpoint = endpoint_of(
            self.offer.address, self._ask(self._server, Message("open", seat), "opened")
        )
        self._worker = self._stack.enter_context(closing(Connection(endpoint)))
        request = self._request("reset", 0, {}, seeds=list(range(self._size)), **fields)
        reply = self._ask(self._worker, request, "started")
        self._seen = read_leaves(reply, "observation", self._leaves, self._size)
        return reply

    def _step(self) -> Step:
        self._seq += 1
        reply = self._ask(self._worker, self._request("step", self._seq, self._action()), "stepped")
        step = step_from_message(reply, self._leaves, self._size, self._next_step)
        self._seen = step.observation
        return step

    def _action(self) -> dict[str, np.ndarray]:
        return numbered("action", random_action(self.offer.description, self._seen, self._rng))

    def _request(
        self, kind: str, seq: int, arrays: dict[str, np.ndarray], **fields: Any
    ) -> Message:
        usual = {"run": self._run, "group": 0, "epoch": self._epoch, "seq": seq}
        return Message(kind, usual | fields, arrays)

    def _ask(self, peer: Connection, request: Message, kind: str) -> Message:
        reply = wait_for(peer.ask(request, self._timeout_s))
        _expect(
            reply.kind == kind, f"It answered {request.kind} with {reply.kind!r:.40}, not {kind}."
        )
        return reply

    def _refused(self, peer: Connection, request: Message, code: str) -> None:
        try:
            found = wait_for(peer.ask(request, self._timeout_s)).kind
        except RefusalError as refusal:
            found = refusal.code
        _expect(
            found == code, f"It answered {request.kind} with {found!r:.40}, not the error {code}."
        )

    def _release(self) -> None:
        with suppress(RollcastError):
            wait_for(self._server.ask(Message("release", {"run": self._run}), 2.0))
