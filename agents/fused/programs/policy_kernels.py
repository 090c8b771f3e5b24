"""Action distributions and the actor-critic losses, as kernels. Matrices are [features, rows].

A distribution fills `scores` with each sample's log-probability and the entropy, and `d_log_prob`
and `d_entropy` with their derivatives for its parameters. A loss adds its mean to `totals`.
"""

from rollcast.accel.cpu.elementwise import clip, exp, f32, log, softplus
from rollcast.accel.cpu.programs.kernel import Block, Doubles, Integers, Kernel, Matrix, Vector
from rollcast.agents.fused.distributions import LOG_SQRT_2PI


@Kernel
def categorical(
    block: Block,
    logits: Matrix,
    sample: Matrix,
    scores: Matrix,
    d_log_prob: Matrix,
    d_entropy: Matrix,
    counts: Integers,
    scratch: Matrix,
) -> None:
    """Score independent choices, each among its number of `counts`."""
    rows = range(block.rows)
    largest = scratch[0]
    total = scratch[1]
    log_total = scratch[2]
    entropy = scratch[3]
    for row in rows:
        scores[0, row] = 0
        scores[1, row] = 0
    first = 0
    for choice in range(len(counts)):
        units = range(first, first + counts[choice])
        for row in rows:
            largest[row] = logits[first, row]
            total[row] = 0
            entropy[row] = 0
        for unit in units:
            for row in rows:
                logit = logits[unit, row]
                largest[row] = logit if logit > largest[row] else largest[row]
        for unit in units:
            for row in rows:
                logits[unit, row] -= largest[row]
            for row in rows:
                weight = exp(logits[unit, row])
                d_entropy[unit, row] = weight
                total[row] += weight
        for row in rows:
            log_total[row] = log(total[row])
        for unit in units:
            for row in rows:
                logits[unit, row] -= log_total[row]
            for row in rows:
                d_entropy[unit, row] /= total[row]
                entropy[row] -= d_entropy[unit, row] * logits[unit, row]
        for unit in units:
            for row in rows:
                chosen = f32(sample[choice, row] == f32(unit - first))
                scores[0, row] += chosen * logits[unit, row]
                d_log_prob[unit, row] = chosen - d_entropy[unit, row]
            for row in rows:
                d_entropy[unit, row] *= -(logits[unit, row] + entropy[row])
        for row in rows:
            scores[1, row] += entropy[row]
        first += counts[choice]


@Kernel
def gaussian(
    block: Block,
    params: Matrix,
    sample: Matrix,
    scores: Matrix,
    d_log_prob: Matrix,
    d_entropy: Matrix,
) -> None:
    units = len(sample)
    rows = range(block.rows)
    for row in rows:
        scores[0, row] = -units * LOG_SQRT_2PI
        scores[1, row] = units * (LOG_SQRT_2PI + 0.5)
    for unit in range(units):
        log_std = params[units + unit]
        for row in rows:
            inverse_std = exp(-log_std[row])
            z = (sample[unit, row] - params[unit, row]) * inverse_std
            scores[0, row] -= f32(0.5) * z * z + log_std[row]
            d_log_prob[unit, row] = z * inverse_std
            d_log_prob[units + unit, row] = z * z - f32(1)
        for row in rows:
            scores[1, row] += log_std[row]
            d_entropy[unit, row] = 0
            d_entropy[units + unit, row] = 1


@Kernel
def bernoulli(
    block: Block,
    logits: Matrix,
    sample: Matrix,
    scores: Matrix,
    d_log_prob: Matrix,
    d_entropy: Matrix,
) -> None:
    for row in range(block.rows):
        scores[0, row] = 0
        scores[1, row] = 0
    for unit in range(len(logits)):
        for row in range(block.rows):
            logit = logits[unit, row]
            normalizer = softplus(logit)
            p = exp(logit - normalizer)
            scores[0, row] += sample[unit, row] * logit - normalizer
            scores[1, row] += normalizer - p * logit
            d_log_prob[unit, row] = sample[unit, row] - p
            d_entropy[unit, row] = -logit * p * (f32(1) - p)


@Kernel
def ppo_loss(
    block: Block,
    log_prob: Vector,
    advantage: Vector,
    slope: Vector,
    totals: Doubles,
    old_log_prob: Vector,
    clip_range: float,
    batch_kl: Vector,
) -> None:
    """Set `slope` to the gradient for `log_prob`. The totals are loss, KL and fraction clipped."""
    share = f32(1 / block.batch_rows)
    loss = f32(0)
    kl = f32(0)
    clipped_count = f32(0)
    for row in range(block.rows):
        log_ratio = log_prob[row] - old_log_prob[row]
        ratio = exp(log_ratio)
        clipped = clip(ratio, 1 - clip_range, 1 + clip_range)
        gain = ratio * advantage[row]
        clipped_gain = clipped * advantage[row]
        slope[row] = -share * gain * f32(gain <= clipped_gain)
        loss -= gain if gain <= clipped_gain else clipped_gain
        divergence = ratio - f32(1) - log_ratio
        kl += f32(0) if divergence < f32(0) else divergence
        clipped_count += f32(clipped != ratio)
    totals[0] += loss / block.batch_rows
    totals[1] += kl / block.batch_rows
    totals[2] += clipped_count / block.batch_rows
    batch_kl[0] = share * kl + (batch_kl[0] if block.continues else f32(0))


@Kernel
def a2c_loss(
    block: Block, log_prob: Vector, advantage: Vector, slope: Vector, totals: Doubles
) -> None:
    loss = f32(0)
    for row in range(block.rows):
        slope[row] = -advantage[row] / f32(block.batch_rows)
        loss += slope[row] * log_prob[row]
    totals[0] += loss


@Kernel
def policy_gradient(
    block: Block,
    slope: Vector,
    entropy: Vector,
    d_log_prob: Matrix,
    d_entropy: Matrix,
    entropy_coef: float,
    d_params: Matrix,
    totals: Doubles,
) -> None:
    """Join the policy loss's `slope` and the entropy bonus. The total is minus the entropy."""
    bonus = f32(entropy_coef / block.batch_rows)
    for unit in range(len(d_params)):
        for row in range(block.rows):
            d_params[unit, row] = slope[row] * d_log_prob[unit, row] - bonus * d_entropy[unit, row]
    total = f32(0)
    for row in range(block.rows):
        total += entropy[row]
    totals[0] -= total / block.batch_rows


@Kernel
def value_loss(
    block: Block, value: Vector, target: Vector, value_coef: float, d_value: Vector, totals: Doubles
) -> None:
    factor = f32(2 * value_coef / block.batch_rows)
    total = f32(0)
    for row in range(block.rows):
        error = value[row] - target[row]
        d_value[row] = factor * error
        total += error * error
    totals[0] += total / block.batch_rows
