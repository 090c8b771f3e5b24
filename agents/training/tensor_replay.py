"""Reads batches from replay in torch, from a copy on the device or from the host's own arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.backend import Backend
from rollcast.accel.pytorch.device import as_tensor
from rollcast.agents.common.batch import Batch, Info
from rollcast.agents.common.observation import context_of
from rollcast.agents.common.rollout import merge_time_and_envs
from rollcast.agents.data.replay import Replay
from rollcast.agents.data.set_replay import Pool
from rollcast.agents.training.stored_round import stack_frames
from rollcast.agents.training.trainer import Trainer
from rollcast.proto.codec import unprefixed

_UPLOAD_BYTES = 1 << 26
"""The most bytes in one copy to the device, since it is staged in pinned memory."""
_MEMORY_SHARE = 0.6
"""The share of a device's free memory that replay may take. The rest is for the networks."""


def fits_on_device(trainer: Trainer, size: float) -> bool:
    """Return whether a rank's replay of this many bytes fits on its device."""
    return size <= _MEMORY_SHARE * trainer.device.free_memory() / trainer.reducer.ranks_on_device


class TensorReplay:
    """Reads torch batches from a `Replay`, which still stores, samples and saves the steps."""

    def __init__(
        self,
        replay: Replay,
        trainer: Trainer,
        stack: int,
        on_device: bool,
        backend: Backend,
        sequence_length: int = 1,
    ) -> None:
        self._length = sequence_length
        self._backend = backend
        self._replay = replay
        self._trainer = trainer
        self._stack = stack
        self._on_device = on_device
        if not (on_device or trainer.device.is_host):
            trainer.runner.disable("its replay is on the host")
        self._rings: dict[str, Tensor] = {}
        """The replay's rings as [slots, ...] tensors, by name."""
        self._pools: dict[int, Pool] = getattr(replay, "pools", {})
        self._elements: dict[int, Tensor] = {}
        """Each pool's elements as a tensor, by its leaf."""
        self._reward_scale: Tensor | None = None
        self._changed: list[np.ndarray] = []
        self._slots = replay.rings()["age"].size
        self._envs = replay.rings()["age"].shape[1]

    def mark_changed(self, *slots: np.ndarray) -> None:
        if self._backend.name != "cpu":
            self._changed += map(np.ravel, slots)

    def refresh(self) -> None:
        """Bring the tensors up to date. Only the slots that have changed are uploaded."""
        if self._pools:
            self._refresh_pools()
        if self._rings and not self._changed:
            return
        rings = {name: merge_time_and_envs(ring) for name, ring in self._replay.rings().items()}
        self._rings = self._rings or {name: self._place(ring) for name, ring in rings.items()}
        changed = np.unique(np.concatenate([np.empty(0, np.int64), *self._changed]))
        self._changed.clear()
        self._copy_rows([(self._rings[name], ring) for name, ring in rings.items()], changed)

    def _refresh_pools(self) -> None:
        has_grown = False
        for leaf, pool in self._pools.items():
            if len(self._elements.get(leaf, ())) != len(pool.elements):
                self._elements[leaf] = self._place(pool.elements)
                has_grown = True
            if pool.used and not pool.unchanged:  # every slot's elements have moved
                self.mark_changed(np.arange(self._slots))
            changed = np.arange(pool.unchanged, pool.used)
            self._copy_rows([(self._elements[leaf], pool.elements)], changed)
            pool.unchanged = pool.used
        self._trainer.runner.clear_if(has_grown)

    def _place(self, array: np.ndarray) -> Tensor:
        tensor = as_tensor(array)
        device = self._trainer.device.device
        return torch.zeros_like(tensor, device=device) if self._on_device else tensor

    def _copy_rows(self, pairs: list[tuple[Tensor, np.ndarray]], changed: np.ndarray) -> None:
        if not self._on_device:
            for _, array in pairs:
                self._backend.rows_changed(array, changed)
            return
        device = self._trainer.device
        per_copy = max(1, _UPLOAD_BYTES // max(array[0].nbytes for _, array in pairs))
        for first in range(0, len(changed), per_copy):
            rows = changed[first : first + per_copy]
            index = device.upload(rows)
            for tensor, array in pairs:
                tensor.index_copy_(0, index, device.upload(array[rows]))

    def scale_rewards(self, scale: float) -> None:
        """Set the scale that later batches' rewards are divided by."""
        if self._reward_scale is None:
            self._reward_scale = torch.ones((), device=self._trainer.device.device)
        self._reward_scale.fill_(scale)

    def like_slots(self, array: np.ndarray) -> Tensor:
        """Return the array as a tensor on the same device as the rings."""
        return self._trainer.device.upload(array) if self._on_device else torch.from_numpy(array)

    def sequences(self, slots: Tensor, places: Tensor) -> Tensor:
        """Return the slots of a sequence around each slot, with that slot at the given place.

        One that would pass either end of its episode is cut there, and is stretched to its length
        by repeating steps. So no row is padding. If the slots and places are uniform, every step
        is expected in the result equally often.
        """
        length = self._length
        position = torch.arange(length, device=slots.device)
        slots = slots.unsqueeze(1)
        places = places.unsqueeze(1)
        is_gap = ~self._rings["acted"][(slots + self._envs * (position - places)) % self._slots]
        before = places - 1 - position.where(is_gap & (position < places), -1).amax(1, True)
        after = position.where(is_gap & (position > places), length).amin(1, True) - places
        steps = (position * (before + after) + before) // length
        return ((slots + self._envs * (steps - before)) % self._slots).flatten()

    def read(
        self,
        slots: Tensor,
        n_step: int,
        gamma: float,
        rewards: Callable[[Batch], Tensor],
        goal_choice: Tensor | None = None,
    ) -> Batch:
        """Return the n-step transitions from these slots.

        `rewards` gives each single step's. With stored states, the slots must be `sequences`.
        """
        goals = None
        if goal_choice is not None:
            goals = goal_choice.where(self._rings["hindsight.known"][slots], -1)
        if n_step == 1:
            batch = self._steps(slots, slots, goals)
            batch.reward = rewards(batch)
            batch.discount = gamma * ~batch.terminated
            return batch
        offsets = torch.arange(n_step, device=slots.device).unsqueeze(1)
        ahead = (slots + self._envs * offsets) % self._slots
        in_episode = (~self._rings["acted"][ahead]).cumsum(0) == 0
        if goals is not None:
            in_episode &= (goals < 0) | (offsets == 0)
        count = in_episode.sum(0)
        last = (slots + self._envs * (count - 1)) % self._slots
        ahead = ahead.where(in_episode, last).flatten()
        batch = self._steps(slots, last, goals)
        each = rewards(self._steps(ahead, ahead, None if goals is None else goals.repeat(n_step)))
        discounted = gamma ** self._to_device(offsets) * each.view(n_step, -1)
        batch.reward = discounted.where(self._to_device(in_episode), 0).sum(0)
        batch.discount = gamma ** self._to_device(count) * ~batch.terminated
        return batch

    def _steps(self, first: Tensor, last: Tensor, goals: Tensor | None) -> Batch:
        """Return the transitions that run from the steps in `first` to those in `last`.

        `goals` has the index of each one's relabelled goal, or -1.
        """

        def relabel(name: str, real: Tensor) -> Tensor:
            if goals is None:
                return real
            other = self._rings[f"hindsight.{name}"][first, goals.clamp(min=0)]
            other = other.unsqueeze(1) if name == "goal" else other  # for the whole frame stack
            return real.where((goals < 0).view(-1, *[1] * (real.ndim - 1)), other)

        def observation(acted: Tensor, later: int) -> Any:
            slots = (acted + later * self._envs) % self._slots if later else acted
            if "state" in self._rings:  # only a slot with an action has a state
                return self._recalled(slots, self._replay.burn_in + later)
            stacks = self._stacks(slots)
            if hindsight := self._replay.hindsight:
                leaf = hindsight.desired_leaf
                stacks[leaf] = relabel("goal", stacks[leaf])
            return self._trainer.preprocess(list(map(self._to_device, stacks)))

        def field(name: str, slots: Tensor) -> Tensor:
            return self._to_device(relabel(name, self._take(name, slots)))

        rings: Any = self._rings
        return Batch(
            {
                "observation": partial(observation, first, 0),
                "action": lambda: self._to_device(self._take("action", first)),
                "reward": lambda: self._scaled(field("reward", first)),
                "info": lambda: Info(
                    {key: self._to_device(x[first]) for key, x in unprefixed("info", rings).items()}
                ),
                "terminated": partial(field, "terminated", last),
                "next_observation": partial(observation, last, 1),
            }
        )

    def _recalled(self, slots: Tensor, burn_in: int) -> Any:
        """Return the observation of sequences, with the state from `burn_in` slots before each."""
        by_sequence = slots.view(-1, self._length)
        start = by_sequence[:, :1]
        offsets = torch.arange(burn_in + self._length, device=slots.device) - burn_in
        span = (start + self._envs * offsets) % self._slots
        # Where a burn-in begins in an earlier episode, these flags wipe out all that it read there.
        first = self._to_device(self._rings["age"][span] == 0)
        state = self._to_device(self._take("state", span[:, 0]))

        def observe(slots: Tensor, first: Tensor) -> Any:
            stacks = list(map(self._to_device, self._stacks(slots.flatten())))
            return self._trainer.preprocess(stacks, state, first.flatten())

        observation = observe(slots, first[:, burn_in:])
        context: Any = context_of(observation)
        context.steps = self._to_device((by_sequence - start) % self._slots // self._envs)
        context.burn_in = observe(span[:, :burn_in], first[:, :burn_in]) if burn_in else None
        return observation

    def _stacks(self, slots: Tensor) -> list[Tensor]:
        count = sum(name.startswith("frames.") for name in self._rings)
        frames = (self._rings[f"frames.{leaf}"] for leaf in range(count))
        age = self._rings["age"]
        stacks = [stack_frames(ring, slots, age, self._envs, self._stack) for ring in frames]
        for leaf, elements in self._elements.items():  # other sets' elements serve as padding
            each = torch.arange(self._pools[leaf].leaves.size, device=slots.device)
            stacks[leaf] = elements[stacks[leaf].unsqueeze(2) + each]
        return stacks

    def _scaled(self, reward: Tensor) -> Tensor:
        return reward if self._reward_scale is None else reward / self._reward_scale

    def _take(self, name: str, slots: Tensor) -> Tensor:
        return self._rings[name].index_select(0, slots)

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._trainer.device.device)
