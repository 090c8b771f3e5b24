"""The learner of `OffPolicy` agents."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollcast.agents.acting.step import state_size
from rollcast.agents.common.batch import Batch, check_shape
from rollcast.agents.common.interface import NamedArrays, Rank, copy_arrays
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts
from rollcast.agents.common.settings import OffPolicyConfig
from rollcast.agents.data.assessment import Assessment, kept_in
from rollcast.agents.data.hindsight import RelabelledGoals
from rollcast.agents.data.priorities import Priorities
from rollcast.agents.data.replay import Replay
from rollcast.agents.data.set_replay import ROOM, SetReplay
from rollcast.agents.training.device_priorities import DevicePriorities
from rollcast.agents.training.learner import TorchLearner
from rollcast.agents.training.steps import Step, Tensors
from rollcast.agents.training.tensor_replay import TensorReplay, fits_on_device
from rollcast.proto.description import Description
from rollcast.proto.spaces import leaf_bytes
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import stream

log = logging.getLogger(__name__)

_LARGEST_ERROR_SHARE = 0.9
"""The weight of a sequence's largest error in its priority, against their mean, as in R2D2."""


def updates_due(steps: int, config: OffPolicyConfig) -> int:
    """Return the total number of updates that `steps` steps call for.

    It depends on nothing else, and actors wait for the resulting weights, so the ratio is exact.
    """
    return math.floor(max(0, steps - config.warmup_steps) * config.updates_per_step)


def _check_relabels(description: Description) -> None:
    if not (description.relabels and description.goal_leaves):
        raise RollcastError(
            f"agent.hindsight cannot relabel {description}. It needs a Dict observation with an "
            "achieved_goal and a desired_goal of one shape, and a method compute_reward("
            "achieved_goal, desired_goal, info). A server must be a recent `envserver`, and a "
            "native vector environment needs environment.vectorize=scalar."
        )


class ReplayLearner(TorchLearner):
    """Stores its rank's steps, and samples its share of each batch from them."""

    def __init__(self, agent: Any, rank: Rank) -> None:
        super().__init__(agent, rank)
        self.steps = 0
        self._empty_at = 0
        """The step count when the buffer was empty: 0, unless a run was resumed without it."""
        config = agent.config
        stack = agent.description.stack
        rows = config.buffer_size // (rank.envs * rank.collective.size)
        burn_in = config.burn_in if config.recurrent else 0
        rows = max(rows, Replay.min_rows(config.unroll, stack, burn_in))
        hindsight = None
        if config.hindsight:
            _check_relabels(agent.description)
            hindsight = RelabelledGoals(rows, rank.envs, config.hindsight_goals, agent.description)
        sets = agent.description.sets
        self.replay = (partial(SetReplay, sets) if sets else Replay)(
            rows, rank.envs, stack, hindsight, config.info_keys, state_size(agent), burn_in
        )
        padded = leaf_bytes(agent.description.observation_leaves)
        pools = ROOM * config.buffer_size * sum(padded[n] for one in sets for n in one.elements)
        fits = fits_on_device(self.trainer, (agent.buffer_bytes() + pools) / rank.collective.size)
        self.is_on_device = fits and rank.replay_backend is None
        """Whether the steps and their priorities are on the device, and not read from the host."""
        self._tensors = TensorReplay(
            self.replay, self.trainer, stack, self.is_on_device, rank.backend, config.smallest_share
        )
        self.priorities: Any = None
        self._slots = slots = rows * rank.envs
        if config.prioritized and self.is_on_device:
            self.priorities = DevicePriorities(slots, config.priority_alpha, self.trainer.device)
        elif config.prioritized:
            tree = (rank.replay_backend or rank.backend).sum_tree(slots, config.fanout)
            self.priorities = Priorities(tree, config.priority_alpha)
        self._problems: set[str] = set()
        self._explores_alike = not torch.as_tensor(agent.epsilon_by_env(torch.zeros(1))).any()
        self._assessment = None
        if agent.assessment_episodes(0):
            self._assessment = Assessment(super().weights, rank, config.unroll)

    def weights(self) -> NamedArrays:
        policy = self._assessment.acting_weights() if self._assessment else super().weights()
        scale = {"reward_scale": np.array([self.statistics.reward_scale])}
        return policy | scale | self._exploration()

    def kept_weights(self) -> NamedArrays | None:
        if not self._assessment:
            return None
        return self.weights() | (kept_in(self._assessment.state()) or super().weights())

    def state(self) -> NamedArrays:
        return super().state() | (self._assessment.state() if self._assessment else {})

    def restore(self, state: NamedArrays, steps: int) -> None:
        super().restore(state, steps)
        self.steps = steps
        self._empty_at = steps
        copy_arrays(state, into=self._assessment.state() if self._assessment else {})

    def _unfinished(self) -> NamedArrays:
        return super()._unfinished() | (self._assessment.unfinished() if self._assessment else {})

    def experience(self, column: int) -> NamedArrays:
        saved = self.replay.export(column)
        if not saved:
            return {}
        if self.priorities:
            saved |= self.priorities.export(self.replay.filled_slots(column))
        return saved | {"empty_at": np.array([self._empty_at])}

    def restore_experience(self, column: int, experience: NamedArrays) -> None:
        self.replay.restore(column, experience)
        self._empty_at = int(experience["empty_at"][0])
        if self.priorities:
            self.priorities.restore(self.replay.filled_slots(column), experience)
        self._tensors.mark_changed(np.arange(len(experience["age"])) * self.rank.envs + column)

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        collective = self.rank.collective
        with self.rank.stopwatch("replay insert"):
            for rollout in rollouts:
                self._store(rollout)
            self._update_statistics(rollouts)
        self.steps = steps + collective.size * sum(rollout.steps for rollout in rollouts)
        size = config.minibatch // collective.size // config.smallest_share
        done = updates_due(steps - self._empty_at, config)
        count = updates_due(self.steps - self._empty_at, config) - done
        metrics = self._learn(count, size, steps) if count else {}
        if self._assessment and rollouts[0].game_steps is None:  # a game's returns depend on others
            self._assessment.add(rollouts)
            wanted = self.agent.assessment_episodes(self.trainer.updates)
            metrics |= self._assessment.judge(wanted if self.steps >= config.warmup_steps else 0)
        for problem in set(self.agent.problems_in(metrics)) - self._problems:
            self._problems.add(problem)
            log.warning(problem)
        if self._explores_alike and (epsilon := self._exploration().get("epsilon")) is not None:
            metrics["rollout/exploration_rate"] = float(epsilon[0])
        return self.common_metrics(steps, size * config.smallest_share * count) | metrics

    def observe(self, rollouts: Sequence[Rollout], steps: int) -> None:
        for rollout in rollouts:
            self._store(rollout)
        if self._assessment:
            self._assessment.add(rollouts)
            self._assessment.restart()

    def _exploration(self) -> NamedArrays:
        config = self.agent.config
        warming_up = config.random_warmup and self.steps < config.warmup_steps
        if isinstance(self.agent.description.action_space, spaces.Discrete):
            return {
                "epsilon": np.array([1.0 if warming_up else self.agent.epsilon(self.steps)], float)
            }
        return {"warming_up": np.array([warming_up])}

    def _store(self, rollout: Rollout) -> None:
        slots, emptied = self.replay.insert(rollout, self.rank.columns(rollout))
        self._tensors.mark_changed(slots, emptied, self.replay.relabelled_slots)
        if self.priorities:
            self.priorities.insert(slots, emptied, rollout.recorded.get("error"))

    def _update_statistics(self, rollouts: Sequence[Rollout]) -> None:
        self.statistics.rewards(rollouts)  # which updates their scale
        if not self.statistics.tables:
            return
        rollout = concatenate_rollouts(rollouts)
        self.statistics.add_observations(rollout, len(rollouts))
        if hindsight := self.replay.hindsight:  # the real goal may never vary, and the others do
            self.statistics.add_observations(hindsight.as_if_achieved(rollout), len(rollouts))

    def _learn(self, count: int, size: int, steps: int) -> dict[str, float]:
        """Take `count` updates, each on `size` steps or sequences. Return their mean metrics."""
        trainer = self.trainer
        config = self.agent.config
        key = self.rank.collective.rank, steps
        rng = stream(self.rank.seed, "replay", *key)
        beta = config.priority_beta + (1 - config.priority_beta) * config.progress(steps)
        with trainer.round(steps, self.statistics.tables):
            self._tensors.refresh()
            if config.normalize_rewards:
                self._tensors.scale_rewards(self.statistics.reward_scale)
            updates, rates = trainer.plan(count, self._step)
            given = {"target_rate": trainer.device.upload(rates)}
            if self.replay.hindsight:  # the index of each step's relabelled goal, or -1 for its own
                goals = stream(self.rank.seed, "hindsight", *key)
                choices = goals.integers(-1, config.hindsight_goals, (count, size))
                given["goal"] = self._tensors.like_slots(choices)
            if config.recurrent:
                places = rng.integers(config.sequence_length, size=(count, size))
                given["place"] = self._tensors.like_slots(places)
            if not self.priorities:
                slots = self.replay.sample(count * size, rng).reshape(count, size)
                trainer.run(updates, given | {"slots": self._tensors.like_slots(slots)})
            elif self.is_on_device:
                given["uniform"] = trainer.device.upload(rng.random((count, size)))
                trainer.run(updates, given | {"beta": trainer.device.upload(np.full(count, beta))})
            else:
                for number, update in enumerate(updates):
                    own = {name: tensor[number : number + 1] for name, tensor in given.items()}
                    self._run_by_priority(update, own, size, rng, beta)
            if self.priorities and self.agent.forgets_largest_priority and rates.any():
                self.priorities.forget_largest(self._slots)
            return trainer.finish_round()

    def _run_by_priority(
        self, update: Step, given: Tensors, size: int, rng: np.random.Generator, beta: float
    ) -> None:
        """Take one update on a batch from the sum tree, and write its priorities back."""
        device = self.trainer.device
        with self.rank.stopwatch("replay sample"):
            slots, weights = self.priorities.sample(size, rng, beta)
        given["slots"] = torch.from_numpy(slots[None])
        given["weight"] = device.upload(weights[None])
        given["errors"] = torch.zeros_like(given["weight"])
        self.trainer.run([update], given)
        with self.rank.stopwatch("replay update"):
            self.priorities.update(slots, device.download(given["errors"])[0])

    def _step(self, losses: Sequence[str], moves_targets: bool, given: Tensors) -> None:
        trainer = self.trainer
        config = self.agent.config
        if "uniform" in given:
            slots, weight = self.priorities.sample(given["uniform"], given["beta"])
        else:
            slots = given["slots"]
            weight = given.get("weight", torch.ones(len(slots), device=trainer.device.device))
        rows = slots
        if config.recurrent:
            rows = self._tensors.sequences(slots, given["place"])
            weight = weight.unsqueeze(1).expand(-1, config.sequence_length).flatten()
        batch = self._tensors.read(
            rows, config.n_step, config.gamma, self._rewards, given.get("goal")
        )
        batch.weight = weight
        trainer.errors = None
        trainer.minimize(batch, losses, given["target_rate"] if moves_targets else None)
        if not self.priorities:
            return
        if trainer.errors is None:
            raise RollcastError(
                f"agent.prioritized needs TD errors, and {type(self.agent).__name__} gave none. "
                "Call self.set_priorities(errors) in its loss."
            )
        check_shape(self.agent, "set_priorities", trainer.errors, rows.shape)
        errors = trainer.errors
        if config.recurrent:
            sizes = errors.abs().reshape(len(slots), -1)
            errors = sizes.mean(1).lerp(sizes.amax(1), _LARGEST_ERROR_SHARE)
        if "errors" in given:
            given["errors"].copy_(errors)
        else:
            self.priorities.update(slots, errors)

    def _rewards(self, batch: Batch) -> Tensor:
        reward = self.agent.rewards(self.trainer.nets, batch)
        check_shape(self.agent, "rewards", reward, batch.terminated.shape)
        return reward.float()
