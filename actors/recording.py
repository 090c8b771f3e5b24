"""The kernels that store a step of a recorded policy's rollout, and choose the next actions.

The policy's and the environments' kernels are called through pointers. So every layout runs the
same machine code, and Numba's cache holds no copy of them that could go stale.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types
from numba.experimental import structref

from rollcast.accel.cpu.numba_cache import SHARED_SOURCES
from rollcast.accel.cpu.scheduler import run_program
from rollcast.runtime.installation.jit import njit


class StepArrays(NamedTuple):
    """A `Rollout`'s per-step arrays, and the [T, B, actions] that the environments are given."""

    age: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    action: np.ndarray

    @classmethod
    def empty(cls, unroll: int, size: int, action: np.ndarray) -> "StepArrays":
        return cls(
            age=np.empty((unroll + 1, size), np.int32),
            reward=np.empty((unroll, size), np.float32),
            terminated=np.empty((unroll, size), bool),
            truncated=np.empty((unroll, size), bool),
            action=action,
        )


@structref.register
class _RecordingType(types.StructRef):  # type: ignore[misc]
    pass


class Recording(structref.StructRefProxy):  # type: ignore[misc]
    """A policy and its rollout's arrays, as one argument that costs little to pass."""


structref.define_boxing(_RecordingType, Recording)
_STEP_ARRAYS = typeof(StepArrays.empty(1, 1, np.empty((1, 1, 1))))
RECORDING = _RecordingType([("program", types.int64), ("arrays", _STEP_ARRAYS)])


@njit((types.int64, _STEP_ARRAYS), uses=SHARED_SOURCES, cache=True, nogil=True)
def begin(program: int, arrays: StepArrays) -> Any:
    """Choose the first actions, and return the recording. The first step must be filled in."""
    recording = structref.new(RECORDING)
    recording.program = program
    recording.arrays = arrays
    run_program(program, 0, 0, 1)
    return recording


@njit(uses=SHARED_SOURCES, cache=True, nogil=True)
def store_and_act(
    recording: Any,
    frames: np.ndarray,
    t: int,
    observation: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> None:
    """Store the results of step `t`, and choose the actions of the next if there is one."""
    arrays = recording.arrays
    for env in range(len(observation)):
        for index in range(observation.shape[1]):
            frames[t + 1, env, index] = observation[env, index]
        arrays.age[t + 1, env] = 0 if terminated[env] or truncated[env] else arrays.age[t, env] + 1
        arrays.reward[t, env] = reward[env]
        arrays.terminated[t, env] = terminated[env]
        arrays.truncated[t, env] = truncated[env]
    if t + 1 < len(arrays.reward):
        run_program(recording.program, t + 1, 0, 1)


@structref.register
class _PointerType(types.StructRef):  # type: ignore[misc]
    pass


class Pointer(structref.StructRefProxy):  # type: ignore[misc]
    """Holds a compiled function. Passing the function itself takes Numba tens of microseconds."""


structref.define_proxy(Pointer, _PointerType, ["function"])


def _point_to(function: Any) -> Any:
    return Pointer(function)


_CLOCK = time.CLOCK_MONOTONIC
_clock_gettime = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.uintp))


@njit(inline="always")
def _now(timespec: np.ndarray) -> float:
    _clock_gettime(_CLOCK, timespec.ctypes.data)
    return timespec[0] + 1e-9 * timespec[1]


def _play(
    step_envs: Any,
    envs: Any,
    recording: Any,
    frames: np.ndarray,
    final_frames: np.ndarray,
    episodes: np.ndarray,
    start: int,
    stop: int,
) -> tuple[int, int, bool, float]:
    """Play compiled environments from step `start` to `stop`, or until a result is not finite.

    Each episode that ends fills a row of `final_frames`, and one of (step, return, length) in
    `episodes`. Return the steps taken, those rows, whether all was finite, and the seconds that
    the policy took.
    """
    group = envs.arrays
    action = recording.arrays.action
    timespec = np.zeros(2, np.int64)
    ended = 0
    acting_s = 0.0
    for t in range(start, stop):
        for env in range(action.shape[1]):
            for index in range(action.shape[2]):
                chosen = action[t, env, index]
                group.action[env, index] = np.float32(chosen) if envs.takes_float32 else chosen
        count, finite = step_envs.function(envs)
        if not finite:
            return t + 1 - start, count, False, acting_s
        for row in range(count):
            for index in range(final_frames.shape[1]):
                final_frames[ended, index] = group.final_observation[row, index]
            episodes[ended, 0] = t
            episodes[ended, 1] = group.final_return[row]
            episodes[ended, 2] = group.final_length[row]
            ended += 1
        acting_s -= _now(timespec)
        store_and_act(
            recording, frames, t, group.observation, group.reward, group.terminated, group.truncated
        )
        acting_s += _now(timespec)
    return stop - start, ended, True, acting_s


@cache
def load_play() -> Callable[..., tuple[int, int, bool, float]]:
    """Compile `_play`, and return it with its first argument bound. Only inline groups need it."""
    from rollcast.envserver.compiled.kernels import ENVS, STEP_ENVS, step_envs

    pointer = njit((types.FunctionType(STEP_ENVS),), cache=True)(_point_to)(step_envs)
    arrays = types.float32[:, :, ::1], types.float32[:, ::1], types.float64[:, ::1]
    signature = typeof(pointer), ENVS, RECORDING, *arrays, types.int64, types.int64
    return partial(njit(signature, uses=SHARED_SOURCES, cache=True, nogil=True)(_play), pointer)
