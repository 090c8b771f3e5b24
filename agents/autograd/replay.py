"""Reads batches from replay in torch, from a copy on the device or from the host's own arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.pytorch.device import as_tensor
from rollcast.agents.autograd.stored_round import stack_frames
from rollcast.agents.autograd.trainer import Trainer
from rollcast.agents.common.batch import Batch
from rollcast.agents.common.rollout import merge_time_and_envs
from rollcast.agents.learning.replay import Replay

_UPLOAD_BYTES = 1 << 26
"""The most that goes to the device in one copy, since it is staged in pinned memory."""


class TensorReplay:
    """A view of a `Replay`, which goes on storing, sampling uniformly and saving the steps."""

    def __init__(self, replay: Replay, trainer: Trainer, stack: int, on_device: bool) -> None:
        self._replay = replay
        self._trainer = trainer
        self._stack = stack
        self._on_device = on_device
        self._rings: dict[str, Tensor] = {}
        """Each [slots, ...]."""
        self._changed: list[np.ndarray] = []
        self._slots = replay.rings()["age"].size
        self._envs = replay.rings()["age"].shape[1]

    def mark_changed(self, slots: np.ndarray) -> None:
        if self._on_device:
            self._changed.append(slots.ravel())

    def refresh(self) -> None:
        """Bring the tensors up to date. Only the slots that have changed are uploaded."""
        device = self._trainer.device
        rings = {name: merge_time_and_envs(ring) for name, ring in self._replay.rings().items()}
        if not self._on_device:
            self._rings = {name: as_tensor(ring) for name, ring in rings.items()}
            return
        if not self._rings:
            self._rings = {
                name: torch.zeros_like(as_tensor(ring), device=device.device)
                for name, ring in rings.items()
            }
        changed = np.unique(np.concatenate(self._changed))
        self._changed.clear()
        per_copy = max(1, _UPLOAD_BYTES // max(ring[0].nbytes for ring in rings.values()))
        for first in range(0, len(changed), per_copy):
            slots = changed[first : first + per_copy]
            index = device.upload(slots)
            for name, ring in rings.items():
                self._rings[name].index_copy_(0, index, device.upload(ring[slots]))

    def read(
        self, slots: Tensor, n_step: int, gamma: float, rewards: Callable[[Batch], Tensor]
    ) -> Batch:
        """Return the n-step transitions from these slots. `rewards` gives each single step's."""
        batch = self._steps(slots, slots)
        if n_step == 1:
            batch.reward = rewards(batch)
            batch.discount = gamma * ~batch.terminated
            return batch
        offsets = torch.arange(n_step, device=slots.device).unsqueeze(1)
        ahead = (slots + self._envs * offsets) % self._slots
        in_episode = (~self._rings["acted"][ahead]).cumsum(0) == 0
        ahead = ahead.where(in_episode, slots).flatten()
        count = in_episode.sum(0)
        batch = self._steps(slots, (slots + self._envs * (count - 1)) % self._slots)
        each = rewards(self._steps(ahead, ahead)).view(n_step, -1)
        discounted = gamma ** self._to_device(offsets) * each
        batch.reward = discounted.where(self._to_device(in_episode), 0).sum(0)
        batch.discount = gamma ** self._to_device(count) * ~batch.terminated
        return batch

    def _steps(self, first: Tensor, last: Tensor) -> Batch:
        """Return the transitions that run from the steps in `first` to those in `last`."""
        return Batch(
            {
                "observation": partial(self._observation, first),
                "action": partial(self._take, "action", first),
                "reward": partial(self._take, "reward", first),
                "terminated": partial(self._take, "terminated", last),
                "next_observation": lambda: self._observation((last + self._envs) % self._slots),
            }
        )

    def _observation(self, slots: Tensor) -> Any:
        count = sum(name.startswith("frames.") for name in self._rings)
        frames = (self._rings[f"frames.{leaf}"] for leaf in range(count))
        age = self._rings["age"]
        device = self._trainer.device
        stacks = (
            stack_frames(device, ring, slots, age, self._envs, self._stack) for ring in frames
        )
        return self._trainer.preprocess(list(map(self._to_device, stacks)))

    def _take(self, name: str, slots: Tensor) -> Tensor:
        return self._to_device(self._trainer.device.take(self._rings[name], slots))

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._trainer.device.device)
