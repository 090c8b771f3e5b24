"""The fused learners of PPO, A2C and IMPALA: evaluating a round, and the minibatch loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.agents.acting.action_parts import has_parts
from rollcast.agents.common.interface import NamedArrays, Rank
from rollcast.agents.common.returns import explained_variance, gae, importance_weight, vtrace
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts, merge_time_and_envs
from rollcast.agents.fused.losses import Loss, a2c_loss, ppo_loss
from rollcast.agents.fused.stochastic import StochasticLearner
from rollcast.agents.fused.synced_optimizer import runs_as_program
from rollcast.agents.learning.metrics import mean_metrics
from rollcast.agents.learning.minibatches import minibatch_rows, sequence_rows
from rollcast.agents.learning.normalizers import Moments
from rollcast.agents.networks.features import masked

if TYPE_CHECKING:
    from rollcast.agents.a2c import A2C
    from rollcast.agents.common.on_policy import OnPolicy
    from rollcast.agents.impala import Impala
    from rollcast.agents.ppo import PPO


@dataclass(frozen=True)
class EvaluatedRound:
    """A round's rollouts, with values and log-probabilities under the current weights.

    Arrays are [T, B], except for `inputs` and `mask`.
    """

    groups: int
    rollout: Rollout
    inputs: Arrays
    """The network's inputs, with (T + 1) * B rows, time first."""
    mask: np.ndarray | None
    """The allowed actions, with the same rows as `inputs`."""
    reward: np.ndarray
    value: np.ndarray
    next_value: np.ndarray
    log_prob: np.ndarray
    log_ratio: np.ndarray
    """The log-probability now, minus that under the behaviour policy, which may be older."""

    @property
    def transitions(self) -> dict[str, np.ndarray]:
        """The arguments that both `gae` and `vtrace` take."""
        ends = {"terminated": self.rollout.terminated, "truncated": self.rollout.truncated}
        return {"reward": self.reward, "value": self.value, "next_value": self.next_value, **ends}


class ActorCriticLearner(StochasticLearner):
    """A subclass's `update` calls `evaluate_round`, computes advantages, and calls `fit`."""

    def __init__(self, agent: OnPolicy, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._recurrent = self.network.core is not None
        has_kernels = not has_parts(agent.description.action_space)
        self._has_programs = has_kernels and runs_as_program(rank.backend, self.network)
        if self._has_programs:
            from rollcast.agents.fused.programs.actor_critic import Fit, RoundEvaluation

            # A program is built for its sizes, so a changed setting may call for a new one.
            self._evaluation_for = lru_cache(1)(partial(RoundEvaluation, self))
            self._fit_for = lru_cache(1)(partial(Fit, self))
            self.update_path = "fused CPU kernels"

    def evaluate_round(self, rollouts: Sequence[Rollout]) -> EvaluatedRound:
        """Update the normalisers with a round, and then evaluate it under the current weights."""
        rollout = concatenate_rollouts(rollouts)
        shape = rollout.reward.shape
        size = rollout.reward.size
        observation = rollout.observations()
        self.statistics.add_observations(rollout, len(rollouts))
        inputs = self.statistics.inputs(observation)
        mask = self.agent.features.mask(observation)
        sample = merge_time_and_envs(rollout.recorded["sample"])
        recorded_params = merge_time_and_envs(rollout.recorded["params"])
        states: list[np.ndarray] = []
        if self._has_programs:
            values, log_prob, behavior_log_prob = self._evaluation_for(len(inputs[0]))(
                inputs=inputs[0], mask=mask, sample=sample, params=recorded_params
            )
        else:
            params, values, *states = self._infer_round(inputs, rollout)
            log_prob = self.distribution.evaluate(masked(params, mask)[:size], sample).log_prob
            behavior_log_prob = self.distribution.evaluate(recorded_params, sample).log_prob

        values = values.reshape(rollout.age.shape)
        truncated = rollout.truncated
        next_value = values[1:].copy()
        if truncated.any():
            final_inputs = self.statistics.inputs(rollout.final_observations(truncated))
            if self._recurrent:
                final_inputs += [
                    states[0][:size][truncated.ravel()],
                    np.zeros(len(final_inputs[0]), bool),
                ]
            next_value[truncated] = self.model.infer(final_inputs)[1][:, 0]

        return EvaluatedRound(
            groups=len(rollouts),
            rollout=rollout,
            inputs=inputs,
            mask=mask,
            reward=self.statistics.rewards(rollouts),
            value=values[:-1],
            next_value=next_value,
            log_prob=log_prob[:size].reshape(shape),
            log_ratio=(log_prob - behavior_log_prob)[:size].reshape(shape),
        )

    def normalize_advantage(self, advantage: np.ndarray, groups: int) -> np.ndarray:
        """Standardise over all ranks' whole round, which is steadier than one rank's minibatch."""
        moments = Moments(1)
        moments.merge(advantage[..., None], groups, self.rank.collective)
        _, mean, variance = moments.table[:, 0].tolist()
        return (advantage - mean) / (variance**0.5 + 1e-8)

    def fit(
        self,
        evaluated: EvaluatedRound,
        steps: int,
        clip: float | None = None,
        max_kl: float = math.inf,
        **step_arrays: np.ndarray,
    ) -> dict[str, float]:
        """Minimise the loss over `config.epochs` passes of minibatches, and return the metrics.

        The loss is PPO's if there is a `clip`, and otherwise A2C's. `step_arrays` are its [T, B]
        arguments.
        """
        config = self.agent.config
        rollout = evaluated.rollout
        step_arrays = {name: array.ravel() for name, array in step_arrays.items()}
        unroll, envs = rollout.reward.shape
        minibatches = list(minibatch_rows(config, self.rank, unroll, envs, steps))
        lr = config.scheduled("lr", steps)
        settings = {
            "value_coef": config.value_coef,
            "entropy_coef": config.scheduled("entropy_coef", steps),
            **({} if clip is None else {"clip": clip}),
        }
        if self._has_programs:
            sizes = rollout.reward.size, len(minibatches[0]), config.epochs
            metrics, samples = self._fit_for(*sizes, clip is not None)(
                minibatches,
                settings | {"lr": lr, "max_kl": max_kl},
                inputs=evaluated.inputs[0][: rollout.reward.size],
                mask=None if evaluated.mask is None else evaluated.mask[: rollout.reward.size],
                sample=rollout.recorded["sample"],
                **step_arrays,
            )
        else:
            loss = partial(a2c_loss if clip is None else ppo_loss, **settings)
            metrics, samples = self._fit_model(
                evaluated, minibatches, loss, lr, max_kl, step_arrays
            )
        explained = explained_variance(evaluated.value.ravel(), step_arrays["target"])
        metrics |= self.common_metrics(steps, samples)
        return metrics | {"train/explained_variance": explained}

    def _infer_round(self, inputs: Arrays, rollout: Rollout) -> Arrays:
        """Return the model's outputs for all of a round's inputs, time first."""
        if not self._recurrent:
            return self.model.infer(inputs)
        rows = sequence_rows(np.arange(rollout.age.shape[1]), *rollout.age.shape)
        outputs = self.model.infer(self._select_rows(inputs, rollout, rows, len(rollout.age)))
        return [output[np.argsort(rows)] for output in outputs]

    def _fit_model(
        self,
        evaluated: EvaluatedRound,
        minibatches: list[np.ndarray],
        loss_function: Callable[..., Loss],
        lr: float,
        max_kl: float,
        step_arrays: NamedArrays,
    ) -> tuple[dict[str, float], int]:
        """Take the steps through the model. Return the mean metrics, and the samples used."""
        rollout = evaluated.rollout
        history = []
        samples = 0
        sample = merge_time_and_envs(rollout.recorded["sample"])
        for rows in minibatches:
            inputs = self._select_rows(evaluated.inputs, rollout, rows, len(rollout.reward))
            (params, value, *_), tape = self.model.forward(inputs)
            mask = None if evaluated.mask is None else evaluated.mask[rows]
            policy = self.distribution.evaluate(masked(params, mask), sample[rows])
            arguments = {name: array[rows] for name, array in step_arrays.items()}
            loss = loss_function(policy.log_prob, policy.entropy, value[:, 0], **arguments)
            d_params = policy.backward(loss.d_log_prob, loss.d_entropy)
            gradient, _ = self.model.backward(tape, [d_params, loss.d_value[:, None]])
            history.append(loss.metrics)
            kl = loss.metrics.get("train/approx_kl", 0)
            if not self.optimizer.step(gradient, lr, kl, max_kl):
                break
            samples += len(rows)
        return mean_metrics(history), samples

    def _select_rows(
        self, inputs: Arrays, rollout: Rollout, rows: np.ndarray, length: int
    ) -> Arrays:
        """Return these rows of the inputs, plus a recurrent core's states and episode starts."""
        taken = [x.take(rows, axis=0) for x in inputs]
        if self._recurrent:
            taken += [rollout.recorded["state"][0, rows[::length]], rollout.age.take(rows) == 0]
        return taken


class PPOLearner(ActorCriticLearner):
    agent: PPO

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        evaluated = self.evaluate_round(rollouts)
        clip = config.scheduled("clip", steps)
        advantage = gae(**evaluated.transitions, gamma=config.gamma, lam=config.gae_lambda)
        metrics = self.fit(
            evaluated,
            steps,
            clip,
            max_kl=1.5 * (config.target_kl or math.inf),
            old_log_prob=evaluated.log_prob,
            advantage=importance_weight(evaluated.log_ratio)
            * self.normalize_advantage(advantage, evaluated.groups),
            target=evaluated.value + advantage,
        )
        return metrics | {"train/clip_range": clip}


class A2CLearner(ActorCriticLearner):
    agent: A2C

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        evaluated = self.evaluate_round(rollouts)
        advantage = gae(**evaluated.transitions, gamma=config.gamma, lam=config.gae_lambda)
        return self.fit(
            evaluated,
            steps,
            advantage=importance_weight(evaluated.log_ratio) * advantage,
            target=evaluated.value + advantage,
        )


class ImpalaLearner(ActorCriticLearner):
    agent: Impala

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        evaluated = self.evaluate_round(rollouts)
        target, advantage = vtrace(
            **evaluated.transitions,
            log_ratio=evaluated.log_ratio,
            gamma=config.gamma,
            max_rho=config.max_rho,
            max_c=config.max_c,
        )
        return self.fit(evaluated, steps, advantage=advantage, target=target)
