"""The learner of `OffPolicy` agents."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rollcast.agents.autograd.priorities import DevicePriorities
from rollcast.agents.autograd.replay import TensorReplay, fits_on_device
from rollcast.agents.autograd.trainer import Trainer
from rollcast.agents.common.batch import Batch, check_shape
from rollcast.agents.common.definitions import is_original
from rollcast.agents.common.interface import NamedArrays, Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.learning.replay_learner import ReplayLearner
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.common.off_policy import OffPolicy


class TorchReplayLearner(ReplayLearner):
    priorities: Any

    def __init__(self, agent: OffPolicy, rank: Rank) -> None:
        self.trainer = Trainer(agent, rank)
        fits = fits_on_device(self.trainer, agent.buffer_bytes() / rank.collective.size)
        self.is_on_device = fits and rank.replay_backend is None
        """Whether the steps and their priorities are on the device, and not read from the host."""
        super().__init__(agent, rank)
        stack = agent.description.stack
        self._tensors = TensorReplay(self.replay, self.trainer, stack, self.is_on_device)
        self._shapes_rewards = not is_original(agent, "rewards")

    @property
    def updates(self) -> int:
        return self.trainer.updates

    def make_priorities(self, slots: int) -> Any:
        if self.is_on_device:
            return DevicePriorities(slots, self.agent.config.priority_alpha, self.trainer.device)
        return super().make_priorities(slots)

    def store(self, rollout: Rollout) -> None:
        slots, emptied = self.replay.insert(rollout, self.rank.columns(rollout))
        self._tensors.mark_changed(
            np.concatenate([slots.ravel(), emptied, self.replay.relabelled_slots])
        )
        if self.priorities:
            self.priorities.insert(slots, emptied, rollout.recorded.get("error"))

    def restore_experience(self, column: int, experience: NamedArrays) -> None:
        super().restore_experience(column, experience)
        self._tensors.mark_changed(np.arange(len(experience["age"])) * self.rank.envs + column)

    def unfinished(self) -> NamedArrays | None:
        return None if self.trainer.has_unsaved_state() else super().unfinished()

    def weights(self) -> NamedArrays:
        return self.trainer.weights() | self.acting_state()

    def state(self) -> NamedArrays:
        return self.trainer.state() | self.statistics.state()

    def restore(self, state: NamedArrays, steps: int) -> None:
        self.trainer.restore(state)
        super().restore(state, steps)

    def run_updates(
        self, count: int, size: int, steps: int, rng: np.random.Generator
    ) -> dict[str, float]:
        agent = self.agent
        trainer = self.trainer
        with trainer.round(steps):
            self._tensors.refresh()
            self._tensors.use_statistics(self.statistics.state())
            choices = self.goal_choices(count, size, steps)
            goals = None if choices is None else self._tensors.like_slots(choices)
            trainer.set_training_mode(True)
            for number, draw in enumerate(self._draws(count, size, steps, rng)):
                update = trainer.updates + number + 1
                losses = [
                    loss
                    for loss in trainer.losses
                    if loss == trainer.losses[0] or agent.is_due(loss.removesuffix("_loss"), update)
                ]
                rate = float(agent.target_rate(update))
                goal = None if goals is None else trainer.device.keep("goal choice", goals[number])
                trainer.run((*losses, rate), partial(self._step, draw, goal, losses, rate))
                if trainer.has_halted():
                    break
            return trainer.finish_round()

    def _draws(self, count: int, size: int, steps: int, rng: np.random.Generator) -> Any:
        """Yield a function for each update, which gives its slots and their importance weights.

        For the device, the round's random numbers are uploaded together.
        """
        device = self.trainer.device
        beta = self.priority_beta(steps)
        if not self.priorities:
            slots = self.replay.sample(count * size, rng).reshape(count, size)
            weight = device.keep("weight", torch.ones(size, device=device.device))
            for row in self._tensors.like_slots(slots):
                yield partial(tuple, (device.keep("slots", row), weight))
        elif self.is_on_device:
            kept_beta = device.keep("beta", device.upload(np.array(beta)))
            for row in device.upload(rng.random((count, size))):
                yield partial(self.priorities.sample, device.keep("uniform", row), kept_beta)
        else:
            for _ in range(count):
                slots, weights = self.priorities.sample(size, rng, beta)
                yield partial(tuple, (torch.from_numpy(slots), device.upload(weights)))

    def _step(
        self, draw: Any, goal_choice: Tensor | None, losses: list[str], target_rate: float
    ) -> None:
        trainer = self.trainer
        config = self.agent.config
        with self.rank.stopwatch("replay sample"):
            slots, weight = draw()
            batch = self._tensors.read(
                slots, config.n_step, config.gamma, self._rewards, goal_choice
            )
        batch.weight = weight
        trainer.errors = None
        trainer.minimize(batch, losses, target_rate)
        if self.priorities:
            with self.rank.stopwatch("replay update"):
                self._update_priorities(slots, trainer.errors)

    def _rewards(self, batch: Batch) -> Tensor:
        if self._shapes_rewards:
            self.trainer.set_training_mode(False)
        reward = self.agent.rewards(self.trainer.nets, batch)
        if self._shapes_rewards:
            self.trainer.set_training_mode(True)
            check_shape(self.agent, "rewards", reward, batch.terminated.shape)
        return reward.float()

    def _update_priorities(self, slots: Tensor, errors: Tensor | None) -> None:
        if errors is None:
            raise RollcastError(
                f"agent.prioritized needs TD errors, and {type(self.agent).__name__} gave none. "
                "Call self.set_priorities(errors) in its loss."
            )
        check_shape(self.agent, "set_priorities", errors, slots.shape)
        if self.is_on_device:
            self.priorities.update(slots, errors)
        else:
            self.priorities.update(slots.numpy(), self.trainer.device.download(errors))
