"""What PPO, A2C and IMPALA share: a value head, and a round laid out for learning from."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from rollcast.accel.backend import Arrays
from rollcast.accel.network import Core, Head
from rollcast.agents.distributions import masked
from rollcast.agents.interface import NamedArrays, Rank
from rollcast.agents.normalizers import Moments, RewardScaler
from rollcast.agents.returns import explained_variance
from rollcast.agents.rollout import Rollout, flat, side_by_side
from rollcast.agents.stochastic import StochasticAgent, StochasticConfig, StochasticLearner
from rollcast.agents.synced_optimizer import mean_metrics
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
    def other_heads(self) -> tuple[Head, ...]:
        return (self.head(1, 1.0, self.small_tower),)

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
    """Add the mean squared `error` of the values, and the entropy bonus, to a policy's loss."""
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
class Evaluated:
    """A round as the current weights see it. Arrays are [T, B] but for the flat, time first."""

    groups: int
    rollout: Rollout
    inputs: Arrays
    """Flat."""
    mask: np.ndarray | None
    """Flat."""
    reward: np.ndarray
    value: np.ndarray
    next_value: np.ndarray
    log_prob: np.ndarray
    log_ratio: np.ndarray
    """Of the current policy to the one that acted, which may be older."""

    @property
    def transitions(self) -> dict[str, np.ndarray]:
        """The arguments that every estimator of advantages takes."""
        ends = {"terminated": self.rollout.terminated, "truncated": self.rollout.truncated}
        return {"reward": self.reward, "value": self.value, "next_value": self.next_value, **ends}


class ActorCriticLearner(StochasticLearner):
    def __init__(self, agent: ActorCritic, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._recurrent = agent.network.core is not None
        config = agent.config
        self._scale_rewards = RewardScaler(config.gamma, rank) if config.normalize_rewards else None

    def prepare(self, rollouts: Sequence[Rollout]) -> Evaluated:
        """Bring the normalisers up to date with a round, and then evaluate it."""
        rollout = side_by_side(rollouts)
        shape = rollout.reward.shape
        size = rollout.reward.size
        observation = rollout.observations()
        self.follow(observation, shape, len(rollouts))
        inputs = self.inputs(observation)
        mask = self.agent.features.mask(observation)
        if self._recurrent:
            rows = _sequences(np.arange(shape[1]), *rollout.age.shape)
            outputs = self.model.infer(self._take(inputs, rollout, rows, len(rollout.age)))
            params, values, *states = (output[np.argsort(rows)] for output in outputs)
        else:
            params, values, *states = self.model.infer(inputs)

        values = values.reshape(rollout.age.shape)
        cut = rollout.truncated
        next_value = values[1:].copy()
        if cut.any():
            last = self.inputs(rollout.final_observations(cut))
            if self._recurrent:
                last += [states[0][:size][cut.ravel()], np.zeros(len(last[0]), bool)]
            next_value[cut] = self.model.infer(last)[1][:, 0]

        score = self.agent.distribution.score
        sample = flat(rollout.recorded["sample"])
        log_prob = score(masked(params, mask)[:size], sample).log_prob.reshape(shape)
        acted = score(flat(rollout.recorded["params"]), sample).log_prob.reshape(shape)
        reward = self._scale_rewards(rollouts) if self._scale_rewards else rollout.reward
        evaluated = reward, values[:-1], next_value, log_prob, log_prob - acted
        return Evaluated(len(rollouts), rollout, inputs, mask, *evaluated)

    def standardized(self, advantage: np.ndarray, groups: int) -> np.ndarray:
        """Over the whole round on all ranks, which is steadier than a rank's share of a batch."""
        moments = Moments(1)
        moments.merge(advantage[..., None], groups, self.rank.collective)
        _, mean, variance = moments.table[:, 0].tolist()
        return (advantage - mean) / (variance**0.5 + 1e-8)

    def fit(
        self,
        seen: Evaluated,
        steps: int,
        loss_of: Callable[..., Loss],
        max_kl: float = math.inf,
        **given: np.ndarray,
    ) -> dict[str, float]:
        """Descend `loss_of(log_prob, entropy, value, **given)`. `given` includes `target`."""
        given = {name: array.ravel() for name, array in given.items()}
        rollout = seen.rollout
        lr = self.learning_rate(steps)
        history = []
        samples = 0
        sample = flat(rollout.recorded["sample"])
        unroll = len(rollout.reward)
        for rows in self._minibatches(unroll, rollout.reward.shape[1], steps):
            (params, value, *_), tape = self.model.forward(
                self._take(seen.inputs, rollout, rows, unroll)
            )
            mask = None if seen.mask is None else seen.mask[rows]
            scores = self.agent.distribution.score(masked(params, mask), sample[rows])
            arguments = {name: array[rows] for name, array in given.items()}
            loss = loss_of(scores.log_prob, scores.entropy, value[:, 0], **arguments)
            d_params = scores.backward(loss.d_log_prob, loss.d_entropy)
            gradient, _ = self.model.backward(tape, [d_params, loss.d_value[:, None]])
            history.append(loss.metrics)
            if not self.descent.step(gradient, lr, loss.metrics.get("train/approx_kl", 0), max_kl):
                break
            samples += len(rows)
        explained = explained_variance(seen.value.ravel(), given["target"])
        metrics = mean_metrics(history) | self.common_metrics(steps, samples)
        return metrics | {"train/explained_variance": explained}

    def state(self) -> NamedArrays:
        scaler = self._scale_rewards
        return super().state() | ({"return_moments": scaler.moments.table} if scaler else {})

    def _take(self, inputs: Arrays, rollout: Rollout, rows: np.ndarray, length: int) -> Arrays:
        taken = [x.take(rows, axis=0) for x in inputs]
        if self._recurrent:
            taken += [rollout.recorded["state"][0, rows[::length]], rollout.age.take(rows) == 0]
        return taken

    def _minibatches(self, unroll: int, envs: int, steps: int) -> Iterator[np.ndarray]:
        """Yield flat rows. For a recurrent network they are whole sequences."""
        config = self.agent.config
        collective = self.rank.collective
        share = config.minibatch // collective.size if config.minibatch else unroll * envs
        rng = stream(self.rank.seed, "shuffle", collective.rank, steps)
        if self._recurrent:
            share = share // unroll * unroll
        for _ in range(config.epochs):
            if self._recurrent:
                order = _sequences(rng.permutation(envs), unroll, envs)
            else:
                order = rng.permutation(unroll * envs)
            yield from (order[first : first + share] for first in range(0, len(order), share))


def _sequences(chosen: np.ndarray, length: int, envs: int) -> np.ndarray:
    """Return the flat rows of the chosen environments, one environment after another."""
    return (chosen[:, None] + envs * np.arange(length)).ravel()
