"""Gymnasium's `VectorEnv` and `Env` interfaces to environments that run on env servers."""

import secrets
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import accumulate, compress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollcast.envserver.client.served_link import ServedLink
from rollcast.envserver.client.servers import ServerHolds, ServerInfo, query_servers
from rollcast.proto.addresses import Address
from rollcast.proto.connection import wait_for_all
from rollcast.proto.frame_stack import push_frame, stack_frames
from rollcast.proto.spaces import Leaves, batch_of_one, first_of, flatten, unflatten
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step, join_steps
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import room_for_files

_FILES_PER_GROUP = 16
"""Open files for a worker's sockets and channel, and for the server's while the group opens."""
_NUMERIC_TYPES = {int}, {float}, {bool}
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
        workers = min(max(1, server.workers), share)
        groups += [(server, (share + worker) // workers) for worker in range(workers)]
    return groups


class RemoteVectorEnv(VectorEnv):
    """A vector environment over one or more env servers, which it holds until it is closed.

    Rewards are not clipped, and a lost life does not end an episode.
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
        self.single_observation_space = description.stacked_space
        self.single_action_space = description.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        groups = _plan_groups(servers, self.num_envs)
        run = secrets.token_hex(8)
        self._step_options = StepOptions(
            next_step=mode is AutoresetMode.NEXT_STEP, raw=True, infos=True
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
        self._envs = np.arange(self.num_envs)
        self._in_sync = True
        """False after a failed request, which some groups may have carried out and others not."""

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every environment, which also recovers from an error.

        Given a single seed, environment i is seeded with `seed + i`.
        """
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
        parts = self._ask(
            [link.reset(seeds[rows], options, self._seq + 1) for link, rows in self._groups]
        )
        frames = [np.concatenate(leaves) for leaves in zip(*parts, strict=True)]
        self._frame_rings = [
            np.repeat(leaf[None], self._description.stack, axis=0) for leaf in frames
        ]
        self._age = np.zeros(self.num_envs, int)
        self._ended = np.zeros(self.num_envs, bool)
        infos = [info for link in self._links for info in link.infos or [{}] * link.size]
        return self._to_observation(self._stacks()), self._batch_infos(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._seq < 0 or not self._in_sync:
            raise gym.error.ResetNeeded("Call reset() first, and again after an error.")
        action = self._action_leaves(actions)
        requests = [
            link.step(tuple(x[rows] for x in action), self._seq + 1) for link, rows in self._groups
        ]
        steps = self._ask(requests)
        step = steps[0] if len(steps) == 1 else join_steps(steps)
        ended = step.terminated | step.truncated
        infos = list(step.infos) or [{}] * self.num_envs
        if step.final_observation:
            infos = self._add_final_observations(step, ended, infos)
        was_reset = self._ended if self._step_options.next_step else ended
        self._age = np.where(was_reset, 0, self._age + 1)
        self._ended = ended
        for ring, frame in zip(self._frame_rings, step.observation, strict=True):
            ring[self._seq % len(ring)] = frame
        return (
            self._to_observation(self._stacks()),
            step.reward.copy(),
            step.terminated.copy(),
            step.truncated.copy(),
            self._batch_infos(infos),
        )

    def render(self) -> tuple[Any, ...] | None:
        """Return a picture of each environment. One that cannot render shows its observation."""
        if self.render_mode is None:
            return None
        self._require_open()
        if self._seq < 0:
            raise gym.error.ResetNeeded("Call reset() first.")
        parts = wait_for_all([link.pictures() for link in self._links])
        return tuple(picture for part in parts for picture in part)

    def close_extras(self, **kwargs: Any) -> None:
        self._release()

    @property
    def _groups(self) -> Any:
        return zip(self._links, self._rows, strict=True)

    def _require_open(self) -> None:
        if self.closed:
            raise gym.error.ClosedEnvironmentError("This environment has been closed.")

    def _ask(self, requests: list[Any]) -> list[Any]:
        self._require_open()
        self._in_sync = False
        replies = wait_for_all(requests)
        self._seq += 1
        self._in_sync = True
        return replies

    def _action_leaves(self, actions: Any) -> Leaves:
        """Return a batch of actions as leaves, checked against the action space."""
        spaces = self._description.action_leaves
        given = list(zip(flatten(self.single_action_space, actions), spaces, strict=True))
        leaves = tuple(np.asarray(leaf, space.dtype) for leaf, space in given)
        for leaf, (typed, _) in zip(leaves, given, strict=True):
            if leaf is not typed and leaf.dtype.kind != "f" and not np.array_equal(leaf, typed):
                raise RollcastError(
                    f"{typed!r:.80} are not whole numbers of {self.action_space}. Round them."
                )
        if [leaf.shape for leaf in leaves] != [(self.num_envs, *space.shape) for space in spaces]:
            raise RollcastError(
                f"The actions have the shapes {[leaf.shape for leaf in leaves]}. "
                f"Give a value of {self.action_space}."
            )
        return leaves

    def _stacks(self, seq: int | None = None) -> list[np.ndarray]:
        """Return each leaf's [B, depth, ...] frame stacks at step `seq`, by default the latest."""
        depth = self._description.stack
        row = self._seq if seq is None else seq
        return [stack_frames(ring, row, self._envs, self._age, depth) for ring in self._frame_rings]

    def _to_observation(self, stacks: Sequence[np.ndarray], row: Any = slice(None)) -> Any:
        """Return the stacks, or one row of them, as a value of the observation space."""
        leaves = (leaf[row] if self._description.stack > 1 else leaf[row, 0] for leaf in stacks)
        return unflatten(self._description.observation_space, leaves)

    def _add_final_observations(
        self, step: Step, ended: np.ndarray, infos: list[dict]
    ) -> list[dict]:
        """Add `final_obs` and `final_info` to the infos, as Gymnasium's same-step mode does."""
        pairs = zip(self._stacks(self._seq - 1), step.final_observation, strict=True)
        finals = [push_frame(stacks[ended], frame) for stacks, frame in pairs]
        for n, env in enumerate(compress(self._envs, ended)):
            first = step.reset_infos[n] if step.reset_infos else {}
            infos[env] = {
                "final_obs": self._to_observation(finals, n),
                "final_info": infos[env],
                **first,
            }
        return infos

    def _batch_infos(self, infos: list[dict]) -> dict[str, Any]:
        """Merge the environments' infos into Gymnasium's dict of arrays and `_key` masks."""
        batch: dict[str, Any] = {}
        if not any(infos):
            return batch
        if all(info.keys() == infos[0].keys() for info in infos):  # the usual case: a fast path
            columns = {key: [info[key] for info in infos] for key in infos[0]}
            if all({*map(type, values)} in _NUMERIC_TYPES for values in columns.values()):
                for key, values in columns.items():
                    batch[key] = np.array(values)
                    batch[f"_{key}"] = np.ones(len(infos), bool)
                return batch
        for env, info in enumerate(infos):
            if info:
                self._add_info(batch, info, env)
        return batch


class RemoteEnv(gym.Env):
    """One environment on an env server, which it holds until it is closed.

    The options are `RemoteVectorEnv`'s `render_mode`, `connect_timeout_s` and `step_timeout_s`.
    """

    def __init__(self, address: str, **options: Any) -> None:
        vector = _SingleInfoVectorEnv(address, 1, autoreset_mode=AutoresetMode.NEXT_STEP, **options)
        self._vector = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = {key: vector.metadata[key] for key in ("render_modes", "render_fps")}
        self.render_mode = vector.render_mode
        self._needs_reset = True

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        observation, info = self._vector.reset(seed=seed, options=options)
        self._needs_reset = False
        return first_of(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self._needs_reset:
            raise gym.error.ResetNeeded("Call reset() first, and again after each episode.")
        observation, reward, terminated, truncated, info = self._vector.step(
            batch_of_one(self.action_space, action)
        )
        self._needs_reset = terminated[0] or truncated[0]
        return (
            first_of(observation),
            float(reward[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            info,
        )

    def render(self) -> Any:
        return (self._vector.render() or [None])[0]

    def close(self) -> None:
        self._vector.close()


class _SingleInfoVectorEnv(RemoteVectorEnv):
    """A vector of one environment, which returns that environment's `info` unbatched."""

    def _batch_infos(self, infos: list[dict]) -> dict[str, Any]:
        return infos[0]
