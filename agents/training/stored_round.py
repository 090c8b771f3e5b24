"""A round's steps on the device. A row's number is `step * envs + env`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.graph.recorder import outside
from rollcast.agents.common.batch import Batch, Info, check_shape
from rollcast.agents.common.rollout import Rollout, merge_time_and_envs
from rollcast.agents.training.trainer import Trainer


def stack_frames(frames: Tensor, rows: Tensor, age: Tensor, envs: int, depth: int) -> Tensor:
    """Return the [N, depth, ...] stacks that end at these rows, as `proto.frame_stack` does.

    `frames` is [time * envs, ...], and may be a ring. `age` has an entry for each of its rows.
    """
    if depth == 1:
        return frames.index_select(0, rows).unsqueeze(1)
    back = torch.arange(depth - 1, -1, -1, device=rows.device).minimum(age[rows].unsqueeze(1))
    return frames[rows.unsqueeze(1) - back * envs]


class StoredRound:
    """Holds each round in turn, with each frame once, at the addresses that compiled steps read."""

    def __init__(self, trainer: Trainer, agent: Any, unroll: int, envs: int) -> None:
        """Make room for rounds of up to `unroll` steps."""
        self._trainer = trainer
        self._agent = agent
        self._depth = agent.description.stack
        self.most_steps = unroll
        self.unroll = unroll
        self.envs = envs
        self._tensors: dict[Any, Tensor] = {}
        self.fields: dict[str, Tensor] = {}
        """Tensors by name, whose first T * B rows are this round's."""

    def load(self, rollout: Rollout, reward: np.ndarray) -> None:
        recorded = rollout.recorded
        self.unroll = len(reward)
        self._leaves = range(len(rollout.frames))
        before_first_step = np.zeros((self._depth - 1, self.envs), rollout.age.dtype)
        arrays: dict[Any, np.ndarray] = {("frames", n): x for n, x in enumerate(rollout.frames)}
        arrays["age"] = np.concatenate([before_first_step, rollout.age])
        arrays |= {("info", key): rollout.info(key) for key in self._agent.config.info_keys}
        arrays |= {"state": recorded["state"][:1]} if "state" in recorded else {}
        for name, array in arrays.items():
            self._put(name, merge_time_and_envs(array))
        ended_rows = np.flatnonzero(rollout.ended)
        for leaf, frames in enumerate(rollout.final_frames):
            self._put(("final", leaf), frames, ended_rows)
        arrays = {
            "action": recorded["sample"],
            "behavior_log_prob": recorded["log_prob"],
            "reward": reward.astype(np.float32, copy=False),
            "terminated": rollout.terminated,
            "truncated": rollout.truncated,
        } | {name: x for name, x in recorded.items() if name.startswith("search_")}
        for name, array in arrays.items():
            self.fields[name] = self._put(("field", name), merge_time_and_envs(array))

    def _put(self, name: Any, array: Any, rows: np.ndarray | None = None) -> Tensor:
        """Store an array or a tensor as `keep` does, in `rows` if they are given."""
        device = self._trainer.device
        if device.is_host and name in self._tensors and isinstance(array, np.ndarray):
            # torch takes several times as long.
            self._tensors[name].numpy()[slice(len(array)) if rows is None else rows] = array
            return self._tensors[name]
        tensor = array if isinstance(array, Tensor) else device.upload(array)
        if rows is None:
            return self.keep(name, tensor)
        return self.keep(name, tensor[:0]).index_copy_(0, device.upload(rows), tensor)

    def keep(self, name: Any, tensor: Tensor) -> Tensor:
        """Copy `tensor` into the first rows of the stored tensor `name`, and return the latter."""
        if name not in self._tensors:
            rows = (self.most_steps + self._depth) * self.envs
            with outside():
                shape = rows, *tensor.shape[1:]
                blank = np.zeros(shape, torch.empty(0, dtype=tensor.dtype).numpy().dtype)
                self._tensors[name] = torch.from_numpy(blank).to(tensor.device)
        self._tensors[name][: len(tensor)] = tensor
        return self._tensors[name]

    def add(self, **tensors: Tensor) -> None:
        """Add or replace fields, given as [T * B, ...]."""
        self.fields |= {name: self.keep(("field", name), x) for name, x in tensors.items()}

    def replace_rewards(self) -> None:
        """Replace the round's rewards with the agent's `rewards`, called on whole sequences."""
        rows = torch.arange(self.unroll * self.envs, device=self._trainer.device.device)
        rows = rows.view(self.unroll, self.envs).T.flatten()
        reward = self._agent.rewards(self._trainer.nets, self.batch(rows))
        check_shape(self._agent, "rewards", reward, rows.shape)
        self.add(reward=self.time_first(reward.float()))

    def observation(self, rows: Tensor, length: int) -> Any:
        """Return these rows' observations. With recurrence, they are whole `length` sequences."""
        preprocess = self._trainer.preprocess
        if "state" not in self._tensors:
            return preprocess(self._stacks(rows))
        first = self._tensors["age"][rows + (self._depth - 1) * self.envs] == 0
        return preprocess(self._stacks(rows), self._tensors["state"][rows[::length]], first)

    def next_observation(self, rows: Tensor, state: Tensor | None = None) -> Any:
        """Return what each step led to, before any reset. `state` is the one after each step."""
        ended = self.fields["terminated"][rows] | self.fields["truncated"][rows]
        leaves = []
        for leaf, stack in enumerate(self._stacks(rows)):
            following = self._tensors["frames", leaf][rows + self._depth * self.envs]
            is_final = ended.view(-1, *[1] * (following.ndim - 1))
            frame = self._tensors["final", leaf][rows].where(is_final, following)
            leaves.append(torch.cat([stack[:, 1:], frame.unsqueeze(1)], 1))
        return self._trainer.preprocess(leaves, state, torch.zeros_like(ended))

    def batch(self, rows: Tensor) -> Batch:
        readers: dict[str, Callable[[], Any]] = {
            name: partial(tensor.index_select, 0, rows) for name, tensor in self.fields.items()
        }
        readers["observation"] = partial(self.observation, rows, self.unroll)
        readers["next_observation"] = partial(self.next_observation, rows)
        readers["info"] = lambda: self._info(lambda tensor: tensor[rows])
        return Batch(readers)

    def whole(self) -> Batch:
        """Return the fields as [T, B, ...], with [T * B, ...] observations, time first."""
        rows = torch.arange(self.unroll * self.envs, device=self._trainer.device.device)

        def by_step(tensor: Tensor) -> Tensor:
            return tensor[: len(rows)].unflatten(0, (self.unroll, self.envs))

        readers: dict[str, Callable[[], Any]] = {
            "observation": lambda: self._trainer.preprocess(self._stacks(rows)),
            "next_observation": partial(self.next_observation, rows),
            "info": partial(self._info, by_step),
        }
        return Batch(readers, **{name: by_step(x) for name, x in self.fields.items()})

    def time_first(self, tensor: Tensor) -> Tensor:
        """Reorder rows from one environment after another to one step after another."""
        return tensor.unflatten(0, (self.envs, -1)).transpose(0, 1).flatten(0, 1)

    def _info(self, read: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        return Info({key: read(self._tensors["info", key]) for key in self._agent.config.info_keys})

    def _stacks(self, rows: Tensor) -> list[Tensor]:
        latest = rows + (self._depth - 1) * self.envs
        sizes = self._tensors["age"], self.envs, self._depth
        return [stack_frames(self._tensors["frames", n], latest, *sizes) for n in self._leaves]
