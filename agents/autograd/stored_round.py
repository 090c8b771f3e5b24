"""A round's steps on the device. A row's number is `step * envs + env`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.autograd.trainer import Trainer
from rollcast.agents.common import distributions
from rollcast.agents.common.batch import Batch
from rollcast.agents.common.rollout import Rollout, merge_time_and_envs
from rollcast.proto.description import Description


def stack_frames(
    device: TorchDevice, frames: Tensor, rows: Tensor, age: Tensor, envs: int, depth: int
) -> Tensor:
    """Return the [N, depth, ...] stacks that end at these rows, as `proto.frame_stack` does.

    `frames` is [time * envs, ...], and may be a ring. `age` has an entry for each of its rows.
    """
    if depth == 1:
        return device.take(frames, rows).unsqueeze(1)
    back = torch.arange(depth - 1, -1, -1, device=rows.device).minimum(age[rows].unsqueeze(1))
    return frames[(rows.unsqueeze(1) - back * envs) % len(frames)]


class StoredRound:
    """Uploads a round once, with each frame once, and makes batches of its rows."""

    def __init__(
        self, trainer: Trainer, description: Description, rollout: Rollout, reward: np.ndarray
    ) -> None:
        self._device = trainer.device
        self._preprocess = trainer.preprocess
        self._depth = description.stack
        self.unroll, self.envs = rollout.reward.shape
        self._frames = [self._upload(("frames", n), x) for n, x in enumerate(rollout.frames)]
        self._final_frames = [self._device.upload(leaf) for leaf in rollout.final_frames]
        self._ended_rows = self._device.upload(np.flatnonzero(rollout.ended))
        self._next_frames = [self._with_final_frames(n) for n in range(len(self._frames))]
        before_first_step = np.zeros((self._depth - 1, self.envs), np.int64)
        self._age = self._upload("age", np.concatenate([before_first_step, rollout.age]))
        state = rollout.recorded.get("state")
        self._state = None if state is None else self._upload("state", state[:1])
        arrays = {
            "action": rollout.recorded["sample"],
            "reward": reward.astype(np.float32, copy=False),
            "terminated": rollout.terminated,
            "truncated": rollout.truncated,
        }
        self.fields = {name: self._upload(name, array) for name, array in arrays.items()}
        """[T * B, ...] tensors by name."""
        self.add(behavior_log_prob=self._behavior_log_prob(rollout, description))

    def add(self, **tensors: Tensor) -> None:
        """Add or replace fields, given as [T * B, ...]."""
        self.fields |= {name: self._device.keep(name, x) for name, x in tensors.items()}

    def sequences(self, first: int, last: int, length: int) -> Tensor:
        """Return the rows of `length` steps of these environments, one after another."""
        device = self._device.device
        steps = torch.arange(length, device=device)
        return (torch.arange(first, last, device=device).unsqueeze(1) + self.envs * steps).flatten()

    def observation(self, rows: Tensor, length: int) -> Any:
        """For a recurrent network, the rows must be sequences of `length` from the first step."""
        if self._state is None:
            return self._preprocess(self._stacks(rows))
        first = self._age[rows + (self._depth - 1) * self.envs] == 0
        return self._preprocess(self._stacks(rows), self._state[rows[::length]], first)

    def next_observation(self, rows: Tensor, state: Tensor | None = None) -> Any:
        """Return what each step led to, before any reset. `state` is the one after each step."""
        pairs = zip(self._stacks(rows), self._next_frames, strict=True)
        leaves = [torch.cat([stack[:, 1:], after[rows].unsqueeze(1)], 1) for stack, after in pairs]
        return self._preprocess(leaves, state, torch.zeros_like(rows, dtype=torch.bool))

    def batch(self, rows: Tensor) -> Batch:
        readers: dict[str, Callable[[], Any]] = {
            name: partial(self._device.take, tensor, rows) for name, tensor in self.fields.items()
        }
        readers["observation"] = partial(self.observation, rows, self.unroll)
        readers["next_observation"] = partial(self.next_observation, rows)
        return Batch(readers)

    def whole(self) -> Batch:
        """Return the fields as [T, B, ...], with [T * B, ...] observations, time first."""
        rows = torch.arange(self.unroll * self.envs, device=self._device.device)
        readers: dict[str, Callable[[], Any]] = {
            "observation": lambda: self._preprocess(self._stacks(rows)),
            "next_observation": partial(self.next_observation, rows),
        }
        shape = self.unroll, self.envs
        return Batch(readers, **{name: x.unflatten(0, shape) for name, x in self.fields.items()})

    def time_first(self, tensor: Tensor) -> Tensor:
        """Put a tensor that has the rows of all the `sequences` into the order of a field."""
        return tensor.unflatten(0, (self.envs, -1)).transpose(0, 1).flatten(0, 1)

    def _stacks(self, rows: Tensor) -> list[Tensor]:
        latest = rows + (self._depth - 1) * self.envs if self._depth > 1 else rows
        sizes = self.envs, self._depth
        return [stack_frames(self._device, x, latest, self._age, *sizes) for x in self._frames]

    def _with_final_frames(self, leaf: int) -> Tensor:
        following = self._frames[leaf][self._depth * self.envs :]
        frames = following.index_copy(0, self._ended_rows, self._final_frames[leaf])
        return self._device.keep(("next frames", leaf), frames)

    def _behavior_log_prob(self, rollout: Rollout, description: Description) -> Tensor:
        """A torch policy records this. One on the kernels records its distribution's parameters."""
        recorded = rollout.recorded
        if "log_prob" in recorded:
            return self._device.upload(merge_time_and_envs(recorded["log_prob"]))
        params = self._device.upload(merge_time_and_envs(recorded["params"]))
        behavior = distributions.for_space(description.action_space, params, None)
        return behavior.log_prob(self.fields["action"])

    def _upload(self, name: Any, array: np.ndarray) -> Tensor:
        return self._device.keep(name, self._device.upload(merge_time_and_envs(array)))
