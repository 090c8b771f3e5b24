"""`--dialect cpprl`: the protocol of pytorch-cpp-rl's gym server, for its C++ trainers.

One PAIR socket carries single frames of msgpack, with arrays as nested lists. It has no seeds, no
truncation, no final observations and no errors, and the server speaks first.
"""

import itertools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import msgpack
import numpy as np
import zmq
from gymnasium import spaces

from rollcast.envserver.envs.tetris import ROM_IDS
from rollcast.envserver.local.factory import AnyGroup, describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.access.gate import STRANGER, Doorway, Gate
from rollcast.proto.access.refusals import ANOTHER_USER, RefusalLog
from rollcast.proto.addresses import Address
from rollcast.proto.codec import MAX_HEADER_BYTES
from rollcast.proto.frame_stack import push_frame
from rollcast.proto.keys import is_insecure
from rollcast.proto.sockets import bind, must_check_user, new_socket
from rollcast.runtime.errors import RollcastError, explain

log = logging.getLogger(__name__)

PORT = 10201
_GREETING = b"Connection established"
_TETRIS_DEFAULTS = {"rgb": True, "stack": 1, "frameskip": 1}
"""The Tetris trainer's network is sized for single, whole colour frames."""


class Session:
    """Answers one client's requests, and keeps its environments and their frame stacks."""

    def __init__(self, recipe: Recipe, capacity: int) -> None:
        if ROM_IDS.fullmatch(recipe.id):
            recipe = replace(recipe, kwargs=_TETRIS_DEFAULTS | recipe.kwargs)
        self._recipe = replace(recipe, vectorize="scalar")
        self._capacity = capacity
        description = describe(self._recipe)
        self._description = description
        self._action_space: Any = description.action_space
        frame: Any = description.observation_space
        supported_actions = spaces.Box | spaces.Discrete | spaces.MultiBinary
        if not (
            isinstance(frame, spaces.Box) and isinstance(self._action_space, supported_actions)
        ):
            raise RollcastError(
                f"cpprl cannot carry {description}. Use a wrapper to make its observations a Box, "
                "and its actions Discrete, MultiBinary or a Box."
            )
        blank = np.zeros((1, description.stack, *frame.shape), frame.dtype)
        self._shape = _to_client_layout(blank).shape[1:]
        self._group: AnyGroup | None = None
        self._stacks = np.empty(0)

    def answer(self, frame: bytes) -> dict[str, Any]:
        """Return the reply to a request. A failure gets one too, or the client would hang."""
        try:
            match msgpack.unpackb(frame):
                case {"method": "make", "param": {"env_name": name, "num_envs": int(count)}}:
                    return self._make(name, count)
                case {"method": "info"}:
                    return self._info()
                case {"method": "reset"} if self._group:
                    first = self._group.reset(list(range(self._count)))[0]
                    self._stacks = np.repeat(first[:, None], self._description.stack, axis=1)
                    return {"observation": _to_client_layout(self._stacks).tolist()}
                case {"method": "step", "param": {"actions": list(actions)}} if (
                    self._group and self._stacks.size
                ):
                    return self._step(self._group, actions)
            raise RollcastError("Send make, info, reset and then step, each with its `param`.")
        except Exception as error:
            log.error("%s", explain(error))
            return {"result": str(error), "error": str(error)}

    def close(self) -> None:
        if self._group:
            self._group.close()
        self._group = None
        self._stacks = np.empty(0)

    def _make(self, name: Any, count: int) -> dict[str, Any]:
        self.close()
        if not 0 < count <= self._capacity:
            raise RollcastError(
                f"The client wants {count} environments. Raise --envs from {self._capacity}."
            )
        if name != self._recipe.id:  # a trainer has its id compiled in, and it may be long retired
            log.warning("The client asked for %.80r. It is served %s.", name, self._recipe.id)
        self._group = make_group(self._recipe, count, seeds=list(range(count)))
        self._count = count
        return {"result": "OK"}

    def _info(self) -> dict[str, Any]:
        actions = self._action_space
        size = actions.n if isinstance(actions, spaces.Discrete) else np.prod(actions.shape)
        return {
            "action_space_type": type(actions).__name__,
            "action_space_shape": [int(size)],
            "observation_space_type": "Box",
            "observation_space_shape": list(self._shape),
        }

    def _step(self, group: AnyGroup, actions: list[Any]) -> dict[str, Any]:
        space = self._action_space
        action = np.array(actions, float).reshape(self._count, *space.shape)
        action += getattr(space, "start", 0)
        step = group.step((action.astype(space.dtype),))
        done = step.terminated | step.truncated
        frames = step.observation[0]
        self._stacks = push_frame(self._stacks, frames)
        self._stacks[done] = frames[done, None]
        reward = step.reward[:, None].tolist()
        observation = _to_client_layout(self._stacks).tolist()
        return {
            "observation": observation,
            "reward": reward,
            "done": done[:, None].tolist(),
            "real_reward": reward,
        }


def _to_client_layout(stacks: np.ndarray) -> np.ndarray:
    """Reshape stacks to [N, D], or images to [N, C, H, W] if grey and [N, C, W, H] if in colour."""
    if stacks.dtype != np.uint8 or stacks.ndim not in (4, 5):
        return stacks.reshape(len(stacks), -1)
    if stacks.ndim == 5 and stacks.shape[4] < stacks.shape[2]:
        stacks = stacks.transpose(0, 1, 4, 3, 2)
    return stacks.reshape(len(stacks), -1, *stacks.shape[-2:])


def serve_cpprl(
    recipe: Recipe, capacity: int, address: Address, ready: Callable[[list[Address]], None]
) -> None:
    """Serve one client after another, until interrupted."""
    if not (address.is_private or is_insecure()):
        raise RollcastError("cpprl clients cannot use a key. Bind to loopback, or pass --insecure.")
    refusals = RefusalLog()
    with closing(Session(recipe, capacity)) as session:
        for clients_served in itertools.count():
            # A PAIR ignores for good a client that came before the last had gone, so each gets a
            # new socket. Ending its context frees the port.
            context = zmq.Context()
            with ExitStack() as stack:
                socket = stack.enter_context(new_socket(zmq.PAIR, context))
                socket.maxmsgsize = MAX_HEADER_BYTES
                socket.sndtimeo = 1000
                gate = Gate(context) if must_check_user(address) else None
                doorway = stack.enter_context(closing(Doorway(socket, gate)))
                stack.callback(socket.disable_monitor)
                address = bind(socket, address)
                if not clients_served:
                    ready([address])
                with suppress(zmq.Again):
                    _serve_client(session, socket, doorway, refusals)
            context.term()  # not after an interrupt, which may have left a socket for it to wait on
            session.close()


def _serve_client(
    session: Session, socket: zmq.Socket, doorway: Doorway, refusals: RefusalLog
) -> None:
    """Answer the first client that connects, until it disconnects."""
    client = None
    greeted = False
    while True:
        readable, _, _ = zmq.select([doorway.fileno, socket], [], [], 0.5)
        if readable == [socket]:
            socket.send(msgpack.packb(session.answer(socket.recv())))
            continue
        for kind, value in doorway.events():
            if kind == STRANGER:
                refusals.add("", ANOTHER_USER, time.monotonic())
            elif kind == zmq.EVENT_ACCEPTED and client is None:
                client = value
            elif kind == zmq.EVENT_DISCONNECTED and value == client:
                return
            elif kind == zmq.EVENT_HANDSHAKE_SUCCEEDED and not greeted:
                greeted = True
                socket.send(_GREETING)
