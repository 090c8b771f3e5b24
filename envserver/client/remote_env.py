"""Gymnasium's `VectorEnv` interface to environments that run on env servers."""

import secrets
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollcast.envserver.client.served_link import ServedLink
from rollcast.envserver.client.servers import ServerHolds, ServerInfo, query_servers
from rollcast.envserver.client.vector_infos import (
    batch_columns,
    batch_infos,
    infos_of,
    joined_columns,
)
from rollcast.proto.addresses import Address
from rollcast.proto.connection import Concurrent, wait_for_all
from rollcast.proto.frame_stack import FrameRing
from rollcast.proto.sets import plain_value
from rollcast.proto.spaces import Leaves, flatten, plain_space, unflatten
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step, join_leaves
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import room_for_files

_FILES_PER_GROUP = 16
"""The open files that a group needs: its worker's sockets and channel, and the server's socket."""
_MODES = {
    name: mode
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)
    for name in (mode, mode.name, mode.value)
}


def _plan_groups(servers: Sequence[ServerInfo], count: int) -> list[tuple[ServerInfo, int]]:
    """Return the server and size of one group per worker, sharing `count` out by capacity."""
    capacity = sum(server.capacity for server in servers)
    if not 0 < count <= capacity:
        raise RollcastError(
            f"The servers offer {capacity} environments, and num_envs is {count}. Ask for 1 to "
            f"{capacity}, or start a server with a larger --envs."
        )
    cumulative = accumulate((server.capacity for server in servers), initial=0)
    edges = [n * count // capacity for n in cumulative]
    groups = []
    for server, share in zip(servers, np.diff(edges).tolist(), strict=True):
        batch = server.description.batch
        workers = -(-share // batch) if batch else min(max(1, server.workers), share)
        groups += [(server, (share + worker) // workers) for worker in range(workers)]
    return groups


class RemoteVectorEnv(VectorEnv):
    """A Gymnasium vector environment whose environments run on one or more env servers.

    It keeps other clients off the servers until it is closed. By default it uses every environment
    that they offer. Rewards are not clipped, and a lost life does not end an episode.
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        num_envs: int | None = None,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = "rgb_array",
        connect_timeout_s: float = 5.0,
        step_timeout_s: float = 300.0,
    ) -> None:
        if (mode := _MODES.get(autoreset_mode)) is None:
            raise RollcastError("A server resets by itself. Ask for NEXT_STEP or SAME_STEP.")
        if render_mode not in (None, "rgb_array"):
            raise RollcastError(f"render_mode is {render_mode!r}. Use rgb_array or None.")
        if isinstance(addresses, str):
            addresses = [addresses]
        parsed = [Address.parse(text) for text in addresses]
        if not parsed or len(set(parsed)) < len(parsed):
            raise RollcastError("Give one or more addresses, each once.")
        servers = query_servers(parsed, connect_timeout_s)
        description = servers[0].description
        self._description = description
        self.num_envs = sum(server.capacity for server in servers) if num_envs is None else num_envs
        self.render_mode = render_mode
        self.metadata = {
            "autoreset_mode": mode,
            "render_modes": ["rgb_array"],
            "render_fps": description.fps,
        }
        self.single_observation_space = plain_space(description.stacked_space)
        self.single_action_space = description.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        groups = _plan_groups(servers, self.num_envs)
        run = secrets.token_hex(8)
        self._step_options = StepOptions(
            next_step=mode is AutoresetMode.NEXT_STEP, raw=True, infos=True, info_columns=True
        )
        self._links = [
            ServedLink(
                server.address,
                description,
                run,
                group,
                0,
                size,
                connect_timeout_s,
                step_timeout_s,
                self._step_options,
            )
            for group, (server, size) in enumerate(groups)
        ]
        ends = accumulate(size for _, size in groups)
        self._rows = [slice(end - size, end) for end, (_, size) in zip(ends, groups, strict=True)]
        stack = ExitStack()
        stack.enter_context(room_for_files(_FILES_PER_GROUP * len(self._links)))
        used = list({link.server for link in self._links})
        stack.enter_context(closing(ServerHolds(used, run, connect_timeout_s)))
        for link in self._links:
            stack.callback(link.close)
        self._release = weakref.finalize(self, stack.close)
        self._seq = -1
        self._everyone = np.ones(self.num_envs, bool)
        self._nobody = bytes(self.num_envs)
        self._action_types = [
            ((self.num_envs, *leaf.shape), leaf.dtype) for leaf in description.action_leaves
        ]
        self._steps: Concurrent[Step] = Concurrent()
        self._in_sync = True
        """Whether all groups are at the same step. A failed request makes it False."""

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every environment, which also recovers from an error.

        Given a single seed, environment i is seeded with `seed + i`.
        """
        self._require_idle("reset")
        if np.ndim(seed):
            seeds = list(seed)
        else:
            seeds = [None if seed is None else seed + env for env in range(self.num_envs)]
        if len(seeds) != self.num_envs or "reset_mask" in (options or {}):
            raise RollcastError(
                f"A reset takes all {self.num_envs}: give that many seeds, and no mask."
            )
        super().reset(seed=None if seeds[0] is None else int(seeds[0]))
        if not self._in_sync:
            self._seq = -1
            for link in self._links:
                link.start_new_epoch()
        seeds = [None if n is None else int(n) for n in seeds]
        self._in_sync = False
        parts = wait_for_all(
            [link.reset(seeds[rows], options, self._seq + 1) for link, rows in self._groups]
        )
        self._seq += 1
        self._in_sync = True
        self._rings = [FrameRing(leaf, self._description.stack) for leaf in join_leaves(parts)]
        self._ended: list[int] = []
        infos = [info for link in self._links for info in link.infos or [{}] * link.size]
        return self._observation(), self._batch_infos(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.send(actions)
        return self.recv()

    def send(self, actions: Any) -> None:
        """Start a step and return at once, so that this process can work while it is taken."""
        self._require_idle("step")
        if self._seq < 0 or not self._in_sync:
            raise gym.error.ResetNeeded("Call reset() first, and again after an error.")
        action = self._action_leaves(actions)
        seq = self._seq + 1
        self._in_sync = False
        if len(self._links) == 1:
            self._steps.start([self._links[0].step(action, seq)])
        else:
            self._steps.start(
                [link.step(tuple([x[rows] for x in action]), seq) for link, rows in self._groups]
            )

    def recv(self) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Wait for the step that `send` started, and return the same five results as `step`."""
        self._require_open()
        if not self._steps.is_started:
            raise gym.error.NoAsyncCallError("No step is under way. Call send() first.", "step")
        steps = self._steps.finish()
        self._seq += 1
        self._in_sync = True
        if len(steps) == 1:
            frames = steps[0].observation
            reward, terminated, truncated = map(np.ndarray.copy, steps[0][1:4])
        else:
            frames = join_leaves([step.observation for step in steps])
            reward, terminated, truncated = join_leaves([step[1:4] for step in steps])
        ended = []
        if not terminated.tobytes() == truncated.tobytes() == self._nobody:
            ended = (terminated | truncated).nonzero()[0].tolist()
        next_step = self._step_options.next_step
        info = self._step_info(steps, [] if next_step else ended)
        for ring, frame in zip(self._rings, frames, strict=True):
            ring.push(frame, self._ended if next_step else ended)
        self._ended = ended
        return self._observation(), reward, terminated, truncated, info

    def render(self) -> tuple[Any, ...] | None:
        """Return a picture of each environment. One that cannot render shows its observation."""
        if self.render_mode is None:
            return None
        self._require_idle("render")
        if self._seq < 0:
            raise gym.error.ResetNeeded("Call reset() first.")
        parts = wait_for_all([link.pictures() for link in self._links])
        return tuple(picture for part in parts for picture in part)

    def close_extras(self, **kwargs: Any) -> None:
        self._steps.abandon()
        self._release()

    @property
    def _groups(self) -> Any:
        return zip(self._links, self._rows, strict=True)

    def _require_open(self) -> None:
        if self.closed:
            raise gym.error.ClosedEnvironmentError("This environment has been closed.")

    def _require_idle(self, call: str) -> None:
        self._require_open()
        if self._steps.is_started:
            raise gym.error.AlreadyPendingCallError(
                f"Cannot {call} while a step is under way. Call recv() first.", "step"
            )

    def _action_leaves(self, actions: Any) -> Leaves:
        """Return a copy of a batch of actions as leaves, checked against the action space."""
        is_leaf = type(actions) is np.ndarray and self.single_action_space.shape is not None
        if is_leaf and (actions.shape, actions.dtype) == self._action_types[0]:
            return (actions.copy(),)
        spaces = self._description.action_leaves
        given = list(zip(flatten(self.single_action_space, actions), spaces, strict=True))
        leaves = tuple(np.array(leaf, space.dtype) for leaf, space in given)
        for leaf, (typed, _) in zip(leaves, given, strict=True):
            if leaf.dtype.kind != "f" and not np.array_equal(leaf, typed):
                raise RollcastError(
                    f"{typed!r:.80} are not whole numbers of {self.action_space}. Round them."
                )
        if [leaf.shape for leaf in leaves] != [shape for shape, _ in self._action_types]:
            raise RollcastError(
                f"The actions have the shapes {[leaf.shape for leaf in leaves]}. "
                f"Give a value of {self.action_space}."
            )
        return leaves

    def _observation(self) -> Any:
        return self._value(map(FrameRing.stacks, self._rings))

    def _value(self, leaves: Iterator[np.ndarray]) -> Any:
        space = self._description.observation_space
        value = unflatten(space, leaves)
        return plain_value(space, value) if self._description.sets else value

    def _step_info(self, steps: Sequence[Step], were_reset: Sequence[int]) -> dict[str, Any]:
        """Return a step's `info`, with `final_obs` and `final_info` as in same-step mode."""
        if columns := joined_columns(steps):
            return batch_columns(columns, self._everyone)
        infos = [info for step in steps for info in infos_of(step)]
        if were_reset:
            frames = join_leaves([step.final_observation for step in steps])
            pairs = zip(self._rings, frames, strict=True)
            finals = [ring.stacks_after(frame, were_reset) for ring, frame in pairs]
            firsts = [info for step in steps for info in step.reset_infos]
            for n, env in enumerate(were_reset):
                final = self._value(x[n] for x in finals)
                first = firsts[n] if firsts else {}
                infos[env] = {"final_obs": final, "final_info": infos[env], **first}
        return self._batch_infos(infos)

    def _batch_infos(self, infos: Sequence[dict]) -> dict[str, Any]:
        return batch_infos(infos, self._add_info)
