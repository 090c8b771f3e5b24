"""The phases of a program that change parameters: a gradient step, and a target's average."""

import math
from collections.abc import Callable

import numpy as np

from rollcast.accel.cpu.elementwise import f32
from rollcast.accel.cpu.kernels import adam_step, rmsprop_step
from rollcast.accel.cpu.programs.kernel import (
    Block,
    Copies,
    Doubles,
    Integers,
    Kernel,
    Matrix,
    Vector,
)
from rollcast.accel.cpu.programs.program import Program, Split, split_rows

KL_TOO_LARGE = 1
NOT_FINITE = 2
_LEAST_SHARD_PARAMETERS = 4096


@Kernel
def _sum_shards(block: Block, gradients: Matrix) -> None:
    total = gradients[0, block.first : block.first + block.rows]
    for shard in range(1, len(gradients)):
        part = gradients[shard, block.first : block.first + block.rows]
        for index in range(len(total)):
            total[index] += part[index]


@Kernel
def _measure(
    block: Block, gradient: Vector, squares: Doubles, steps: Integers, next_steps: Integers
) -> None:
    part = gradient[block.first : block.first + block.rows]
    total = f32(0)
    for index in range(len(part)):
        total += part[index] * part[index]
    squares[block.shard] = total
    if block.shard == 0:
        next_steps[0] = steps[0] + 1


@Kernel
def _apply(
    block: Block,
    parameters: Vector,
    gradient: Vector,
    mean: Vector,
    square: Vector,
    squares: Doubles,
    steps: Integers,
    next_steps: Integers,
    lr: float,
    max_norm: float,
    max_kl: float,
    epsilon: float,
    halted: Integers,
) -> None:
    """Clip the gradient and step, or halt. Every shard decides alike. RMSprop has no `mean`."""
    total = 0.0
    for index in range(len(squares)):
        total += squares[index]
    norm = math.sqrt(total)
    kl_is_too_large = gradient[len(parameters)] > max_kl
    if kl_is_too_large or not math.isfinite(norm):
        halted[0] = KL_TOO_LARGE if kl_is_too_large else NOT_FINITE
        return
    scale = min(1.0, max_norm / (norm + 1e-6))
    part = slice(block.first, block.first + block.rows)
    if len(mean):
        adam_step(
            parameters[part],
            gradient[part],
            mean[part],
            square[part],
            next_steps[0],
            lr,
            scale,
            epsilon,
        )
    else:
        rmsprop_step(parameters[part], gradient[part], square[part], lr, scale, epsilon)
    if block.shard == 0:
        steps[0] = next_steps[0]


@Kernel
def _average_into(block: Block, target: Vector, source: Vector, tau: float) -> None:
    old = target[block.first : block.first + block.rows]
    new = source[block.first : block.first + block.rows]
    if tau == 1:
        for index in range(len(old)):
            old[index] = new[index]
    else:
        for index in range(len(old)):
            old[index] += f32(tau) * (new[index] - old[index])


def _split_parameters(size: int) -> Split:
    return split_rows(size, _LEAST_SHARD_PARAMETERS).without_blocks()


def new_gradient(program: Program, split: Split, parameters: np.ndarray) -> Copies:
    """Return each shard's gradient. One more number follows it, for the loss's KL divergence."""
    return program.partial_sums(split, parameters.size + 1)


def add_gradient_step(
    program: Program,
    gradient: Copies,
    parameters: np.ndarray,
    state: dict[str, np.ndarray],
    average: Callable[[np.ndarray], None] | None,
    period: int = 1,
    lr_name: str = "lr",
) -> None:
    """Add the shards' gradients, `average` the sum across ranks, clip its norm and apply it.

    `state` is an optimiser's. This reads the program's numbers `max_norm`, `max_kl` and `epsilon`,
    and the one that `lr_name` names.
    """
    size = parameters.size
    split = _split_parameters(size + 1)
    total = gradient.copies[0, : size + 1]
    squares = np.zeros(split.shards)
    counts = state["steps"], np.zeros(1, np.int64)
    before = [_sum_shards(gradient.copies)]
    if average:
        program.add_phase(split, before, period=period)
        program.add_host_step(lambda _: average(total), period)
        before = []
    program.add_phase(split, [*before, _measure(total[:size], squares, *counts)], period=period)
    moments = state.get("mean", np.zeros(0, f32)), state["square"]
    numbers = map(program.number, (lr_name, "max_norm", "max_kl", "epsilon"))
    apply = _apply(parameters, total, *moments, squares, *counts, *numbers, program.halted)
    program.add_phase(split, [apply], period=period)


def add_target_average(
    program: Program, target: np.ndarray, source: np.ndarray, tau: object, period: int
) -> None:
    """Add `target += tau * (source - target)`."""
    split = _split_parameters(target.size + 1)
    program.add_phase(split, [_average_into(target, source, tau)], period=period)
