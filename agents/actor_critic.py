"""What PPO, A2C and IMPALA share: a value head, evaluating a round, and the minibatch loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from rollcast.accel.backend import Arrays
from rollcast.accel.network import Core, Head
from rollcast.agents.common.interface import NamedArrays, Rank
from rollcast.agents.common.returns import explained_variance
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts, merge_time_and_envs
from rollcast.agents.fused.distributions import masked
from rollcast.agents.learning.metrics import mean_metrics
from rollcast.agents.learning.normalizers import Moments, RewardScaler
from rollcast.agents.stochastic import StochasticAgent, StochasticConfig, StochasticLearner
from rollcast.runtime.seeding import stream


class ActorCriticConfig(StochasticConfig):
    epochs: PositiveInt = 1
    value_coef: NonNegativeFloat = 0.5
    normalize_rewards: bool = False
    recurrent: Literal["gru", "lstm"] | None = None
    recurrent_size: PositiveInt = 64

    @property
    def smallest_share(self) -> int:
        return self.unroll if self.recurrent else 1


C = TypeVar("C", bound=ActorCriticConfig)


class ActorCritic(StochasticAgent[C]):
    """A stochastic policy with a value head and, optionally, a recurrent core."""

    def other_heads(self) -> tuple[Head, ...]:
        return (self.head(1, 1.0, self.default_hidden),)

    def core(self) -> Core | None:
        kind = self.config.recurrent
        return Core(kind, self.config.recurrent_size) if kind else None


class Loss(NamedTuple):
    """A loss's terms, and its gradients for the log-probabilities, entropies and values."""

    metrics: dict[str, float]
    d_log_prob: np.ndarray
    d_entropy: float
    d_value: np.ndarray


def with_value_and_entropy(
    policy_loss: float,
    d_log_prob: np.ndarray,
    entropy: np.ndarray,
    error: np.ndarray,
    config: ActorCriticConfig,
) -> Loss:
    """Add the value loss (the mean squared `error`) and the entropy bonus to a policy loss."""
    n = len(error)
    value_coef = config.value_coef
    entropy_coef = config.entropy_coef
    value_loss = float(error @ error) / n
    entropy_loss = -float(entropy.sum()) / n
    metrics = {
        "train/loss": policy_loss + value_coef * value_loss + entropy_coef * entropy_loss,
        "train/policy_gradient_loss": policy_loss,
        "train/value_loss": value_loss,
        "train/entropy_loss": entropy_loss,
    }
    return Loss(metrics, d_log_prob, -entropy_coef / n, error * (2 * value_coef / n))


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

    def __init__(self, agent: ActorCritic, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._recurrent = agent.network.core is not None
        config = agent.config
        self._scale_rewards = RewardScaler(config.gamma, rank) if config.normalize_rewards else None

    def evaluate_round(self, rollouts: Sequence[Rollout]) -> EvaluatedRound:
        """Update the normalisers with a round, and then evaluate it under the current weights."""
        rollout = concatenate_rollouts(rollouts)
        shape = rollout.reward.shape
        size = rollout.reward.size
        observation = rollout.observations()
        self.update_normalizers(observation, shape, len(rollouts))
        inputs = self.inputs(observation)
        mask = self.agent.features.mask(observation)
        if self._recurrent:
            rows = _sequence_rows(np.arange(shape[1]), *rollout.age.shape)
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

        evaluate = self.agent.distribution.evaluate
        sample = merge_time_and_envs(rollout.recorded["sample"])
        log_prob = evaluate(masked(params, mask)[:size], sample).log_prob.reshape(shape)
        behavior_log_prob = evaluate(
            merge_time_and_envs(rollout.recorded["params"]), sample
        ).log_prob.reshape(shape)
        reward = self._scale_rewards(rollouts) if self._scale_rewards else rollout.reward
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
        lr = self.learning_rate(steps)
        history = []
        samples = 0
        sample = merge_time_and_envs(rollout.recorded["sample"])
        unroll = len(rollout.reward)
        for rows in self._minibatches(unroll, rollout.reward.shape[1], steps):
            inputs = self._select_rows(evaluated.inputs, rollout, rows, unroll)
            (params, value, *_), tape = self.model.forward(inputs)
            mask = None if evaluated.mask is None else evaluated.mask[rows]
            policy = self.agent.distribution.evaluate(masked(params, mask), sample[rows])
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

    def state(self) -> NamedArrays:
        state = super().state()
        if self._scale_rewards:
            state["return_moments"] = self._scale_rewards.moments.table
        return state

    def _select_rows(
        self, inputs: Arrays, rollout: Rollout, rows: np.ndarray, length: int
    ) -> Arrays:
        """Return these rows of the inputs, plus a recurrent core's states and episode starts."""
        taken = [x.take(rows, axis=0) for x in inputs]
        if self._recurrent:
            taken += [rollout.recorded["state"][0, rows[::length]], rollout.age.take(rows) == 0]
        return taken

    def _minibatches(self, unroll: int, envs: int, steps: int) -> Iterator[np.ndarray]:
        """Yield each minibatch's row numbers. For a recurrent network they are whole sequences."""
        config = self.agent.config
        collective = self.rank.collective
        size = config.minibatch // collective.size if config.minibatch else unroll * envs
        rng = stream(self.rank.seed, "shuffle", collective.rank, steps)
        if self._recurrent:
            size = size // unroll * unroll
        for _ in range(config.epochs):
            if self._recurrent:
                order = _sequence_rows(rng.permutation(envs), unroll, envs)
            else:
                order = rng.permutation(unroll * envs)
            yield from (order[first : first + size] for first in range(0, len(order), size))


def _sequence_rows(chosen: np.ndarray, length: int, envs: int) -> np.ndarray:
    """Return the row numbers of the chosen environments, one environment after another."""
    return (chosen[:, None] + envs * np.arange(length)).ravel()
