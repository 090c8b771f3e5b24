"""The programs of PPO, A2C and IMPALA. The policy and the value are independent tasks."""

from typing import Any, Protocol

import numpy as np

from rollcast.accel.cpu.programs.kernel import Call, Copies
from rollcast.accel.cpu.programs.layers import DenseHead, layer_input, scatter
from rollcast.accel.cpu.programs.program import Split, split_rows
from rollcast.accel.cpu.programs.steps import KL_TOO_LARGE, new_gradient
from rollcast.accel.network import Network
from rollcast.agents.common.interface import Rank
from rollcast.agents.fused.distributions import Bernoulli, Gaussian
from rollcast.agents.fused.programs import policy_kernels
from rollcast.agents.fused.programs.update import Update
from rollcast.agents.fused.stochastic import StochasticLearner

_LEAST_SHARD_ROWS = 128


class PolicyAndValue(Protocol):
    """What these programs read of a learner."""

    rank: Rank
    network: Network
    parameters: np.ndarray
    agent: Any
    distribution: Any


class _Heads(Update):
    """Builds the calls that run both heads, and that score the recorded samples."""

    def __init__(self, learner: PolicyAndValue, split: Split, rows: int, passes: int) -> None:
        super().__init__(learner.rank, split, rows, passes)
        network = learner.network
        parameters = learner.parameters
        self._agent: Any = learner.agent
        self._distribution: Any = learner.distribution
        self._x = layer_input(self.program, split, network.width)
        self._policy = DenseHead(self.program, split, network, 0, parameters)
        self._value = DenseHead(self.program, split, network, 1, parameters)
        self._read_inputs = self.gather("inputs", self._x.part(slice(-1)))
        self._params_size = self._distribution.units + self._distribution.constants
        self._scores = self.scratch(2)
        self._derivatives = self.scratch(self._params_size), self.scratch(self._params_size)

    def _run_policy(self) -> list[Call]:
        calls = [self._read_inputs, *self._policy.forward(self._x)]
        if self._agent.features.mask_leaf is not None:
            calls += self.mask(self._policy.output)
        return [*calls, *self._score(self._policy.output)]

    def _run_value(self) -> list[Call]:
        return [self._read_inputs, *self._value.forward(self._x)]

    def _score(self, params: Copies) -> list[Call]:
        distribution = self._distribution
        results = self._scores, *self._derivatives
        if isinstance(distribution, Gaussian | Bernoulli):
            is_gaussian = isinstance(distribution, Gaussian)
            kernel = policy_kernels.gaussian if is_gaussian else policy_kernels.bernoulli
            sample = self.scratch(distribution.units)
            return [self.gather("sample", sample), kernel(params, sample, *results)]
        counts = np.array(distribution.counts, np.int64)
        sample = self.scratch(len(counts))
        call = policy_kernels.categorical(params, sample, *results, counts, self.scratch(4))
        return [self.gather("sample", sample), call]


class RoundEvaluation(_Heads):
    """Computes values, and samples' log-probabilities under the current and the recorded policy."""

    def __init__(self, learner: PolicyAndValue, rows: int) -> None:
        super().__init__(learner, split_rows(rows, _LEAST_SHARD_ROWS), rows, 1)
        self._results = np.zeros((3, rows, 1), np.float32)
        value, log_prob, behavior_log_prob = self._results
        recorded = self.scratch(self._params_size)
        score = self._scores.part(slice(1))
        self.program.add_phase(
            self.split,
            [
                *self._run_policy(),
                scatter(score, log_prob),
                self.gather("params", recorded),
                *self._score(recorded),
                scatter(score, behavior_log_prob),
            ],
            [*self._run_value(), scatter(self._value.output, value)],
        )

    def __call__(self, **arrays: np.ndarray | None) -> np.ndarray:
        """Return those three as [3, rows]. Rows past the end of `sample` have only a value."""
        self.fill(**arrays)
        self.program.run(1)
        return self._results[..., 0].copy()


class _Losses(_Heads):
    """Finds each minibatch's gradient. `clipped` chooses PPO's loss."""

    def __init__(
        self, learner: PolicyAndValue, rows: int, minibatch: int, epochs: int, clipped: bool
    ) -> None:
        split = split_rows(minibatch, _LEAST_SHARD_ROWS, rows)
        super().__init__(learner, split, rows, epochs)
        self._size = learner.parameters.size
        self._gradient = new_gradient(self.program, split, learner.parameters)
        self.program.add_phase(split, self._policy_calls(clipped), self._value_calls())

    def _policy_calls(self, clipped: bool) -> list[Call]:
        program = self.program
        log_prob = self._scores.part(0)
        advantage = self.scratch(1)
        slope = self.scratch(1).part(0)
        calls = [*self._run_policy(), self.gather("advantage", advantage)]
        arguments = log_prob, advantage.part(0), slope
        if clipped:
            totals = program.totals(
                self.split, "policy_gradient_loss", "approx_kl", "clip_fraction"
            )
            old = self.scratch(1)
            kl = self._gradient.part(slice(self._size, None))
            loss = policy_kernels.ppo_loss(
                *arguments, totals, old.part(0), program.number("clip"), kl
            )
            calls += [self.gather("old_log_prob", old), loss]
        else:
            totals = program.totals(self.split, "policy_gradient_loss")
            calls.append(policy_kernels.a2c_loss(*arguments, totals))
        join = policy_kernels.policy_gradient(
            slope,
            self._scores.part(1),
            *self._derivatives,
            program.number("entropy_coef"),
            self._policy.d_output,
            program.totals(self.split, "entropy_loss"),
        )
        return [*calls, join, *self._policy.backward(self._x, self._gradient)]

    def _value_calls(self) -> list[Call]:
        target = self.scratch(1)
        loss = policy_kernels.value_loss(
            self._value.output.part(0),
            target.part(0),
            self.program.number("value_coef"),
            self._value.d_output.part(0),
            self.program.totals(self.split, "value_loss"),
        )
        backward = self._value.backward(self._x, self._gradient)
        return [*self._run_value(), self.gather("target", target), loss, *backward]


class Fit(_Losses):
    """Takes a gradient step on every minibatch of every epoch."""

    def __init__(
        self, learner: StochasticLearner, rows: int, minibatch: int, epochs: int, clipped: bool
    ) -> None:
        super().__init__(learner, rows, minibatch, epochs, clipped)
        self._optimizer = learner.optimizer
        self.add_step(self._gradient, learner.optimizer)

    def __call__(
        self,
        minibatches: list[np.ndarray],
        numbers: dict[str, float],
        **arrays: np.ndarray | None,
    ) -> tuple[dict[str, float], int]:
        """Return the mean metrics, and the samples learned from.

        `numbers` are `lr`, `max_kl` and the loss's settings.
        """
        np.concatenate(minibatches, out=self.order)
        self.fill(**arrays)
        before = self._optimizer.count
        totals = self.run(len(minibatches), before, self._agent.config, **numbers)

        steps = self._optimizer.count - before
        evaluated = steps + int(self.program.halted[0] == KL_TOO_LARGE)
        return _metrics(totals, evaluated, numbers), sum(map(len, minibatches[:steps]))


class Gradient(_Losses):
    """Finds the gradient on one batch and takes no step, for a loss that torch will add to."""

    def __init__(self, learner: PolicyAndValue, rows: int, clipped: bool) -> None:
        super().__init__(learner, rows, rows, 1, clipped)

    def __call__(
        self, numbers: dict[str, float], **arrays: np.ndarray
    ) -> tuple[np.ndarray, dict[str, float]]:
        self.fill(**arrays)
        self.program.set_numbers(**numbers)
        self.program.run(1)
        with np.errstate(all="ignore"):  # the learner reports a gradient that is not finite
            gradient = self._gradient.copies[:, : self._size].sum(axis=0)
        return gradient, _metrics(self.program.take_totals(), 1, numbers)


def _metrics(totals: dict[str, float], updates: int, numbers: dict[str, float]) -> dict[str, float]:
    metrics = {f"train/{name}": total / updates for name, total in totals.items()}
    loss = (
        metrics["train/policy_gradient_loss"]
        + numbers["value_coef"] * metrics["train/value_loss"]
        + numbers["entropy_coef"] * metrics["train/entropy_loss"]
    )
    return {"train/loss": loss} | metrics
