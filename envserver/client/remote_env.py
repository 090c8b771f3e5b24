"""Served environments as Gymnasium's own: a vector over one or many servers, or a single one."""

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

from rollcast.envserver.client.links import ServedLink
from rollcast.envserver.client.servers import ServerHolds, ServerInfo, query_servers
from rollcast.proto.addresses import Address
from rollcast.proto.connection import wait_for_all
from rollcast.proto.frame_stack import push_frame, stack_frames
from rollcast.proto.spaces import Leaves, batch_of_one, first_of, flatten, unflatten
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step, join_steps
from rollcast.runtime.errors import RollcastError

_NUMBERS = {int}, {float}, {bool}
_MODES = {
    name: mode
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)
    for name in (mode, mode.name, mode.value)
}


def group_sizes(offers: Sequence[ServerInfo], count: int) -> list[tuple[ServerInfo, int]]:
    """Return a group for each worker, with the servers filled in proportion to what they offer."""
    if not 0 < count <= (capacity := sum(offer.capacity for offer in offers)):
        raise RollcastError(
            f"The servers offer {capacity} environments, and num_envs is {count}. Ask for 1 to "
            f"{capacity}, or start a server with a larger --envs."
        )
    edges = [n * count // capacity for n in accumulate((o.capacity for o in offers), initial=0)]
    groups = []
    for offer, share in zip(offers, np.diff(edges).tolist(), strict=True):
        workers = min(max(1, offer.workers), share)
        groups += [(offer, (share + worker) // workers) for worker in range(workers)]
    return groups


class RemoteVectorEnv(VectorEnv):
    """It holds its servers until it is closed. Rewards and episode ends are left raw."""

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
        servers = [
            Address.parse(text)
            for text in ([addresses] if isinstance(addresses, str) else addresses)
        ]
        if not servers or len(set(servers)) < len(servers):
            raise RollcastError("Give one or more addresses, each once.")
        offers = query_servers(servers, connect_timeout_s)
        self._description = description = offers[0].description
        self.num_envs = sum(offer.capacity for offer in offers) if num_envs is None else num_envs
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

        groups = group_sizes(offers, self.num_envs)
        run = secrets.token_hex(8)
        self._step_options = StepOptions(
            next_step=mode is AutoresetMode.NEXT_STEP, raw=True, infos=True
        )
        self._links = [
            ServedLink(
                offer.address,
                description,
                run,
                group,
                0,
                size,
                connect_timeout_s,
                step_timeout_s,
                self._step_options,
            )
            for group, (offer, size) in enumerate(groups)
        ]
        ends = accumulate(size for _, size in groups)
        self._rows = [slice(end - size, end) for end, (_, size) in zip(ends, groups, strict=True)]
        stack = ExitStack()
        stack.enter_context(
            closing(
                ServerHolds(list({link.server for link in self._links}), run, connect_timeout_s)
            )
        )
        for link in self._links:
            stack.callback(link.close)
        self._release = weakref.finalize(self, stack.close)
        self._seq = -1
        self._envs = np.arange(self.num_envs)
        self._sound = True

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Given one seed, environment i gets it plus i. After an error, this starts afresh."""
        seeds = (
            list(seed)
            if np.ndim(seed)
            else [None if seed is None else seed + env for env in range(self.num_envs)]
        )
        if len(seeds) != self.num_envs or "reset_mask" in (options or {}):
            raise RollcastError(
                f"A reset takes all {self.num_envs}: give that many seeds, and no mask."
            )
        super().reset(seed=None if seeds[0] is None else int(seeds[0]))
        if not self._sound:
            self._seq = -1
            for link in self._links:
                link.renew()
        seeds = [None if n is None else int(n) for n in seeds]
        parts = self._ask(
            [link.reset(seeds[rows], options, self._seq + 1) for link, rows in self._groups]
        )
        frames = [np.concatenate(leaves) for leaves in zip(*parts, strict=True)]
        self._rings = [np.repeat(leaf[None], self._description.stack, axis=0) for leaf in frames]
        self._age = np.zeros(self.num_envs, int)
        self._ended = np.zeros(self.num_envs, bool)
        infos = [info for link in self._links for info in link.infos or [{}] * link.size]
        return self._tree(self._stacks()), self._batched(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._seq < 0 or not self._sound:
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
            infos = self._with_finals(step, ended, infos)
        self._age = np.where(
            self._ended if self._step_options.next_step else ended, 0, self._age + 1
        )
        self._ended = ended
        for ring, frame in zip(self._rings, step.observation, strict=True):
            ring[self._seq % len(ring)] = frame
        flags = step.reward.copy(), step.terminated.copy(), step.truncated.copy()
        return self._tree(self._stacks()), *flags, self._batched(infos)

    def render(self) -> tuple[Any, ...] | None:
        """An environment that cannot render is shown by its observation."""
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
        self._sound = False  # some groups may step, and others not
        replies = wait_for_all(requests)
        self._seq = self._seq + 1
        self._sound = True
        return replies

    def _action_leaves(self, actions: Any) -> Leaves:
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
        depth = self._description.stack
        row = self._seq if seq is None else seq
        return [stack_frames(ring, row, self._envs, self._age, depth) for ring in self._rings]

    def _tree(self, stacks: Sequence[np.ndarray], row: Any = slice(None)) -> Any:
        leaves = (leaf[row] if self._description.stack > 1 else leaf[row, 0] for leaf in stacks)
        return unflatten(self._description.observation_space, leaves)

    def _with_finals(self, step: Step, ended: np.ndarray, infos: list[dict]) -> list[dict]:
        pairs = zip(self._stacks(self._seq - 1), step.final_observation, strict=True)
        finals = [push_frame(stacks[ended], frame) for stacks, frame in pairs]
        for n, env in enumerate(compress(self._envs, ended)):
            first = step.reset_infos[n] if step.reset_infos else {}
            infos[env] = {"final_obs": self._tree(finals, n), "final_info": infos[env], **first}
        return infos

    def _batched(self, infos: list[dict]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        if not any(infos):
            return batch
        if all(info.keys() == infos[0].keys() for info in infos):  # as a rule, and far quicker
            columns = {key: [info[key] for info in infos] for key in infos[0]}
            if all({*map(type, values)} in _NUMBERS for values in columns.values()):
                for key, values in columns.items():
                    batch[key] = np.array(values)
                    batch[f"_{key}"] = np.ones(len(infos), bool)
                return batch
        for env, info in enumerate(infos):
            if info:
                self._add_info(batch, info, env)
        return batch


class RemoteEnv(gym.Env):
    """One environment of a server, which it holds until it is closed."""

    def __init__(self, address: str, **options: Any) -> None:
        """It takes `RemoteVectorEnv`'s `render_mode` and time-outs."""
        self._vector = vector = _Unbatched(
            address, 1, autoreset_mode=AutoresetMode.NEXT_STEP, **options
        )
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = {key: vector.metadata[key] for key in ("render_modes", "render_fps")}
        self.render_mode = vector.render_mode
        self._over = True

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        observation, info = self._vector.reset(seed=seed, options=options)
        self._over = False
        return first_of(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self._over:
            raise gym.error.ResetNeeded("Call reset() first, and again after each episode.")
        seen, reward, terminated, truncated, info = self._vector.step(
            batch_of_one(self.action_space, action)
        )
        self._over = terminated[0] or truncated[0]
        return first_of(seen), float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        return (self._vector.render() or [None])[0]

    def close(self) -> None:
        self._vector.close()


class _Unbatched(RemoteVectorEnv):
    def _batched(self, infos: list[dict]) -> dict[str, Any]:
        return infos[0]
