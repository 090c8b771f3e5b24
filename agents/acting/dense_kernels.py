"""One step of a dense policy on the CPU: its inputs, its layers and its choice of actions."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit, types

from rollcast.accel.cpu.compiler import versioned
from rollcast.accel.cpu.kernels import dense_forward
from rollcast.agents.fused.distributions import LOG_STD_RANGE

f32 = np.float32

# How outputs become a sample, and what `noise` then holds for each of a step's environments.
CATEGORICAL = 0  # a Gumbel draw for each logit
EPSILON_GREEDY = 1  # the random action to take, or -1 for the greedy one
GAUSSIAN = 2  # a normal draw for each mean
DETERMINISTIC = 3  # unused numbers, then the noise to add to each action
SQUASHED_GAUSSIAN = 4  # a normal draw for each mean, then the noise to add
UNIFORM = 5  # the random actions of the warm-up, then the noise to add


class DenseActor(NamedTuple):
    """A policy with the noise for T steps of B environments, and room for what it records."""

    kind: int
    parameters: np.ndarray
    layers: np.ndarray
    """As `dense_forward` takes them."""
    log_std: np.ndarray
    """The head's constants, if it has any."""
    scaling: np.ndarray
    """[4, inputs]. The centre and factor that rescale an input, then those that normalise it."""
    input_limit: float
    bounds: np.ndarray
    """[2, actions], the lowest and the highest action."""
    persistence: float
    """The share of the last step's added noise that stays. It is 0 unless the noise is OU."""
    noise: np.ndarray
    """[T, B, ...]"""
    last_noise: np.ndarray
    """[B, actions]"""
    inputs: np.ndarray
    tape: np.ndarray
    params: np.ndarray
    """[T, B, outputs + constants]"""
    sample: np.ndarray
    """[T, B, actions]. A float64 holds an index or a float32 exactly."""


ACTOR = types.NamedTuple(
    [
        types.int64,
        types.float32[::1],
        types.int64[:, ::1],
        types.float32[::1],
        types.float32[:, ::1],
        types.float64,
        types.float64[:, ::1],
        types.float64,
        types.float64[:, :, ::1],
        types.float32[:, ::1],
        types.float32[:, ::1],
        types.float32[::1],
        types.float32[:, :, ::1],
        types.float64[:, :, ::1],
    ],
    DenseActor,
)
ACT = types.void(ACTOR, types.int64, types.int32[::1], types.float64[:, ::1])


@njit(inline="always")
def _clip(value: Any, low: Any, high: Any) -> Any:
    return low if value < low else high if value > high else value


@njit(inline="always")
def _choose_index(actor: DenseActor, t: int, env: int) -> int:
    if actor.kind == EPSILON_GREEDY and actor.noise[t, env, 0] >= 0:
        return int(actor.noise[t, env, 0])
    best = 0
    best_score = -math.inf
    for index in range(actor.params.shape[2]):
        noise = actor.noise[t, env, index] if actor.kind == CATEGORICAL else 0.0
        score = actor.params[t, env, index] + noise
        if score > best_score:
            best = index
            best_score = score
    return best


@njit(inline="always")
def _choose_squashed(actor: DenseActor, t: int, env: int, index: int, begins: bool) -> Any:
    """Return one number of an action in [-1, 1], with the exploration noise added."""
    size = actor.sample.shape[2]
    value = actor.params[t, env, index]
    drawn = f32(actor.noise[t, env, index])
    if actor.kind == SQUASHED_GAUSSIAN:
        log_std = _clip(actor.params[t, env, size + index], LOG_STD_RANGE[0], LOG_STD_RANGE[1])
        value += math.exp(f32(log_std)) * drawn
    value = drawn if actor.kind == UNIFORM else math.tanh(value)
    noise = actor.noise[t, env, size + index]
    if actor.persistence and not begins:
        kept = actor.persistence * actor.last_noise[env, index]
        noise = kept + math.sqrt(1 - actor.persistence**2) * noise
    actor.last_noise[env, index] = noise
    return _clip(value + f32(noise), f32(-1), f32(1))


# It allocates nothing, and counting references to the actor's arrays would slow each choice.
@njit(ACT, cache=True, nogil=True, error_model="numpy", _nrt=False)
@versioned
def act(actor: DenseActor, t: int, age: np.ndarray, action: np.ndarray) -> None:
    """Fill `action`, and row `t` of the records, for the raw observations in `actor.inputs`."""
    inputs = actor.inputs
    scaling = actor.scaling
    limit = f32(actor.input_limit)
    for env in range(len(inputs)):
        for index in range(inputs.shape[1]):
            rescaled = (inputs[env, index] - scaling[0, index]) * scaling[1, index]
            normalized = (rescaled - scaling[2, index]) * scaling[3, index]
            inputs[env, index] = _clip(normalized, -limit, limit)
    dense_forward(actor.parameters, actor.layers, inputs, actor.tape)
    units = actor.layers[-1, 1]
    outputs_start = actor.tape.size - len(inputs) * units
    for env in range(len(inputs)):
        for index in range(units):
            actor.params[t, env, index] = actor.tape[outputs_start + env * units + index]
        for index in range(action.shape[1]):
            low = actor.bounds[0, index]
            high = actor.bounds[1, index]
            if actor.kind <= EPSILON_GREEDY:
                sample = float(_choose_index(actor, t, env))
                chosen = low + sample
            elif actor.kind == GAUSSIAN:
                actor.params[t, env, units + index] = actor.log_std[index]
                offset = math.exp(actor.log_std[index]) * f32(actor.noise[t, env, index])
                sample = actor.params[t, env, index] + offset
                chosen = sample
            else:
                sample = _choose_squashed(actor, t, env, index, age[env] == 0)
                chosen = (high / 2 + low / 2) + (high / 2 - low / 2) * sample
            actor.sample[t, env, index] = sample
            action[env, index] = _clip(chosen, low, high)
