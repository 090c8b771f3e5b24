"""The fused learners of PPO, A2C and IMPALA: evaluating a round, and the minibatch loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.agents.common.returns import explained_variance, gae, importance_weight, vtrace
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts, merge_time_and_envs
from rollcast.agents.fused.losses import Loss, a2c_loss, ppo_loss
from rollcast.agents.fused.stochastic import StochasticLearner
from rollcast.agents.learning.metrics import mean_metrics
from rollcast.agents.learning.minibatches import minibatch_rows, sequence_rows
from rollcast.agents.learning.normalizers import Moments
from rollcast.agents.networks.features import masked

if TYPE_CHECKING:
    from rollcast.agents.a2c import A2C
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

    @property
    def _recurrent(self) -> bool:
        return self.network.core is not None

    def coefficients(self, steps: int) -> dict[str, float]:
        config = self.agent.config
        entropy_coef = config.scheduled("entropy_coef", steps)
        return {"value_coef": config.value_coef, "entropy_coef": entropy_coef}

    def evaluate_round(self, rollouts: Sequence[Rollout]) -> EvaluatedRound:
        """Update the normalisers with a round, and then evaluate it under the current weights."""
        rollout = concatenate_rollouts(rollouts)
        shape = rollout.reward.shape
        size = rollout.reward.size
        observation = rollout.observations()
        self.statistics.add_observations(rollout, len(rollouts))
        inputs = self.inputs(observation)
        mask = self.agent.features.mask(observation)
        if self._recurrent:
            rows = sequence_rows(np.arange(shape[1]), *rollout.age.shape)
            outputs = self.model.infer(self._select_rows(inputs, rollout, rows, len(rollout.age)))
            params, values, *states = (output[np.argsort(rows)] for output in outputs)
        else:
            params, values, *states = self.model.infer(inputs)

        values = values.reshape(rollout.age.shape)
        truncated = rollout.truncated
        next_value = values[1:].copy()
        if truncated.any():
            final_inputs = self.inputs(rollout.final_observations(truncated))
            if self._recurrent:
                final_inputs += [
                    states[0][:size][truncated.ravel()],
                    np.zeros(len(final_inputs[0]), bool),
                ]
            next_value[truncated] = self.model.infer(final_inputs)[1][:, 0]

        evaluate = self.distribution.evaluate
        sample = merge_time_and_envs(rollout.recorded["sample"])
        log_prob = evaluate(masked(params, mask)[:size], sample).log_prob.reshape(shape)
        behavior_log_prob = evaluate(
            merge_time_and_envs(rollout.recorded["params"]), sample
        ).log_prob.reshape(shape)
        reward = self.statistics.rewards(rollouts)
        return EvaluatedRound(
            groups=len(rollouts),
            rollout=rollout,
            inputs=inputs,
            mask=mask,
            reward=reward,
            value=values[:-1],
            next_value=next_value,
            log_prob=log_prob,
            log_ratio=log_prob - behavior_log_prob,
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
        loss_function: Callable[..., Loss],
        max_kl: float = math.inf,
        **step_arrays: np.ndarray,
    ) -> dict[str, float]:
        """Minimise the loss over `config.epochs` passes of minibatches, and return the metrics.

        The loss is called as `loss_function(log_prob, entropy, value, **step_arrays)`, on a
        minibatch's rows. `step_arrays` are [T, B], and must include `target`.
        """
        step_arrays = {name: array.ravel() for name, array in step_arrays.items()}
        rollout = evaluated.rollout
        lr = self.agent.config.scheduled("lr", steps)
        history = []
        samples = 0
        sample = merge_time_and_envs(rollout.recorded["sample"])
        unroll = len(rollout.reward)
        for rows in minibatch_rows(self.agent.config, self.rank, *rollout.reward.shape, steps):
            inputs = self._select_rows(evaluated.inputs, rollout, rows, unroll)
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
        explained = explained_variance(evaluated.value.ravel(), step_arrays["target"])
        metrics = mean_metrics(history) | self.common_metrics(steps, samples)
        return metrics | {"train/explained_variance": explained}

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
            partial(ppo_loss, clip=clip, **self.coefficients(steps)),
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
            partial(a2c_loss, **self.coefficients(steps)),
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
        loss = partial(a2c_loss, **self.coefficients(steps))
        return self.fit(evaluated, steps, loss, advantage=advantage, target=target)
