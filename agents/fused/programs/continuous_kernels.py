"""The actions and losses of DDPG, TD3 and SAC, as kernels. Matrices are [features, rows].

A `transition` has three rows: the reward, the discount and the importance weight. A loss adds its
mean to `totals`.
"""

import math

from rollcast.accel.cpu.elementwise import clip, exp, f32, softplus, tanh
from rollcast.accel.cpu.programs.kernel import Block, Doubles, Kernel, Matrix, Vector
from rollcast.agents.fused.distributions import LOG_SQRT_2PI

_LOG_2 = math.log(2)


@Kernel
def squash(block: Block, outputs: Matrix, action: Matrix) -> None:
    for unit in range(len(action)):
        for row in range(block.rows):
            action[unit, row] = tanh(outputs[unit, row])


@Kernel
def copy(block: Block, source: Matrix, out: Matrix) -> None:
    for feature in range(len(out)):
        for row in range(block.rows):
            out[feature, row] = source[feature, row]


@Kernel
def set_to_one(block: Block, out: Vector) -> None:
    for row in range(block.rows):
        out[row] = 1


@Kernel
def smooth(block: Block, action: Matrix, noise: Matrix, scale: float, limit: float) -> None:
    """Add TD3's clipped noise to the target's actions."""
    for unit in range(len(action)):
        for row in range(block.rows):
            offset = clip(f32(scale) * noise[unit, row], -limit, limit)
            action[unit, row] = clip(action[unit, row] + offset, -1, 1)


@Kernel
def squashed_gaussian(
    block: Block,
    outputs: Matrix,
    noise: Matrix,
    low: float,
    high: float,
    action: Matrix,
    log_prob: Vector,
    d_log_std: Matrix,
) -> None:
    """Draw tanh(mean + std * noise), and leave std * noise in `noise`.

    The log standard deviation is clipped to the bounds, and `d_log_std` is that clip's slope.
    """
    units = len(action)
    for row in range(block.rows):
        log_prob[row] = -units * LOG_SQRT_2PI
    for unit in range(units):
        for row in range(block.rows):
            log_std = clip(outputs[units + unit, row], low, high)
            normal = noise[unit, row]
            offset = exp(log_std) * normal
            raw = outputs[unit, row] + offset
            log_slope = f32(2) * (f32(_LOG_2) - abs(raw) - softplus(f32(-2) * abs(raw)))
            log_prob[row] -= f32(0.5) * normal * normal + log_std + log_slope
            action[unit, row] = tanh(raw)
            noise[unit, row] = offset
            d_log_std[unit, row] = log_std == outputs[units + unit, row]


@Kernel
def sac_actor_gradient(
    block: Block,
    offset: Matrix,
    d_log_std: Matrix,
    action: Matrix,
    first: Vector,
    second: Vector,
    first_slope: Matrix,
    second_slope: Matrix,
    log_temperature: Vector,
    d_outputs: Matrix,
) -> None:
    """Follow the entropy bonus, and the lower critic's slope for the action."""
    units = len(action)
    share = f32(1 / block.batch_rows)
    d_log_prob = share * f32(math.exp(log_temperature[0]))
    for unit in range(units):
        for row in range(block.rows):
            squashed = action[unit, row]
            is_first = first[row] <= second[row]
            d_action = -share * (first_slope[unit, row] if is_first else second_slope[unit, row])
            d_mean = d_action * (f32(1) - squashed * squashed) + f32(2) * d_log_prob * squashed
            d_outputs[unit, row] = d_mean
            d_spread = d_mean * offset[unit, row] - d_log_prob
            d_outputs[units + unit, row] = d_spread * d_log_std[unit, row]


@Kernel
def td_target(
    block: Block,
    first: Vector,
    second: Vector,
    log_prob: Vector,
    log_temperature: Vector,
    transition: Matrix,
    target: Vector,
) -> None:
    """Bootstrap from the lower critic. `log_temperature` is empty if there is no entropy bonus."""
    temperature = f32(math.exp(log_temperature[0])) if len(log_temperature) else f32(0)
    for row in range(block.rows):
        lower = second[row] if second[row] < first[row] else first[row]
        value = lower - temperature * log_prob[row]
        target[row] = transition[0, row] + transition[1, row] * value


@Kernel
def critic_loss(
    block: Block,
    value: Vector,
    target: Vector,
    transition: Matrix,
    d_value: Vector,
    error: Vector,
    totals: Doubles,
) -> None:
    total = f32(0)
    for row in range(block.rows):
        error[row] = value[row] - target[row]
        weighted = transition[2, row] * error[row]
        d_value[row] = weighted * f32(2 / block.batch_rows)
        total += weighted * error[row]
    totals[0] += total / block.batch_rows


@Kernel
def ddpg_actor_loss(
    block: Block, action: Matrix, value: Vector, slope: Matrix, d_outputs: Matrix, totals: Doubles
) -> None:
    """`slope` is the derivative of the critic's `value` for the action."""
    share = f32(1 / block.batch_rows)
    for unit in range(len(action)):
        for row in range(block.rows):
            squashed = action[unit, row]
            d_outputs[unit, row] = -share * slope[unit, row] * (f32(1) - squashed * squashed)
    total = f32(0)
    for row in range(block.rows):
        total += value[row]
    totals[0] -= total / block.batch_rows


@Kernel
def sac_actor_loss(
    block: Block,
    first: Vector,
    second: Vector,
    log_prob: Vector,
    log_temperature: Vector,
    target_entropy: float,
    d_log_temperature: Vector,
    totals: Doubles,
) -> None:
    """The totals are the loss, the temperature and minus the entropy. A shard is one block."""
    share = 1 / block.batch_rows
    total_value = f32(0)
    total_log_prob = f32(0)
    for row in range(block.rows):
        total_value += first[row] if first[row] <= second[row] else second[row]
        total_log_prob += log_prob[row]
    temperature = math.exp(log_temperature[0])
    totals[0] += share * (temperature * total_log_prob - total_value)
    totals[1] += share * temperature * block.rows
    totals[2] += share * total_log_prob
    d_log_temperature[0] = -share * (total_log_prob + target_entropy * block.rows)
