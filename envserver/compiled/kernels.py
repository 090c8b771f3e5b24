"""Resets and steps a group of compiled environments.

An environment's functions are called through pointers. So these kernels are compiled once for all
environments, and Numba can cache them.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types
from numba.experimental import structref
from numba.typed import List

from rollcast.runtime.installation.jit import njit

_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True}
_RNG = typeof(np.random.default_rng(0))
_FLOATS = types.float64[::1]
SIGNATURES = {
    "reset_state": types.void(_FLOATS, _FLOATS, _FLOATS, _RNG),
    "step_state": types.Tuple((types.float64, types.boolean))(_FLOATS, _FLOATS, _FLOATS, _RNG),
    "observe": types.void(_FLOATS, _FLOATS, types.float32[::1]),
}
_FUNCTIONS = {name: types.FunctionType(signature) for name, signature in SIGNATURES.items()}


class GroupArrays(NamedTuple):
    """The state of B environments, and the results of their latest step. Rows are flat."""

    parameters: np.ndarray
    options: np.ndarray
    state: np.ndarray
    age: np.ndarray
    returns: np.ndarray
    """The return so far of each episode under way."""
    action: np.ndarray
    """The actions that the next step takes."""
    observation: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    ended: np.ndarray
    """The environments whose episodes the step ended. The `final_` arrays have a row for each."""
    final_observation: np.ndarray
    final_return: np.ndarray
    final_length: np.ndarray

    @classmethod
    def zeros(
        cls, size: int, parameters: np.ndarray, options: int, state: int, action: int, observed: int
    ) -> "GroupArrays":
        """Return zeroed arrays for `size` environments. The last four arguments are widths."""
        return cls(
            parameters=parameters,
            options=np.zeros(options),
            state=np.zeros((size, state)),
            age=np.zeros(size, np.int64),
            returns=np.zeros(size),
            action=np.zeros((size, action)),
            observation=np.zeros((size, observed), np.float32),
            reward=np.zeros(size),
            terminated=np.zeros(size, bool),
            truncated=np.zeros(size, bool),
            ended=np.zeros(size, np.int64),
            final_observation=np.zeros((size, observed), np.float32),
            final_return=np.zeros(size),
            final_length=np.zeros(size, np.int64),
        )


@structref.register
class _EnvsType(types.StructRef):  # type: ignore[misc]
    pass


class Envs(structref.StructRefProxy):  # type: ignore[misc]
    """A group's functions, arrays and generators, as one argument that costs little to pass."""


structref.define_boxing(_EnvsType, Envs)
_ARRAYS = typeof(GroupArrays.zeros(1, np.zeros(1), 1, 1, 1, 1))
ENVS = _EnvsType(
    [
        *_FUNCTIONS.items(),
        ("arrays", _ARRAYS),
        ("generators", types.ListType(_RNG)),
        ("max_episode_steps", types.int64),
        ("one_stream", types.boolean),
        ("takes_float32", types.boolean),
    ]
)
STEP_ENVS = types.Tuple((types.int64, types.boolean))(ENVS)


@njit(ENVS(*_FUNCTIONS.values(), _ARRAYS, types.int64, types.boolean, types.boolean), cache=True)
def make_envs(
    reset_state: Any,
    step_state: Any,
    observe: Any,
    arrays: GroupArrays,
    max_episode_steps: int,
    one_stream: bool,
    takes_float32: bool,
) -> Any:
    """Return a group that has no generators yet. A `max_episode_steps` of 0 is no limit."""
    envs = structref.new(ENVS)
    envs.reset_state = reset_state
    envs.step_state = step_state
    envs.observe = observe
    envs.arrays = arrays
    envs.generators = List.empty_list(_RNG)
    envs.max_episode_steps = max_episode_steps
    envs.one_stream = one_stream
    envs.takes_float32 = takes_float32
    return envs


@njit((ENVS, _RNG), cache=True)
def add_generator(envs: Any, rng: np.random.Generator) -> None:
    envs.generators.append(rng)


@njit((ENVS, types.int64), **_OPTIONS)
def reset_envs(envs: Any, count: int) -> None:
    """Begin an episode in each of the first `count` environments of `ended`."""
    arrays = envs.arrays
    size = arrays.state.shape[1]
    starts = np.zeros(count * size)
    for row in range(count):
        rng = envs.generators[arrays.ended[row]]
        start = starts[row * size : (row + 1) * size]
        envs.reset_state(start, arrays.parameters, arrays.options, rng)
    for row in range(count):
        env = arrays.ended[row]
        for index in range(size):
            # One stream gives every environment its first number before any has its second.
            drawn = index * count + row if envs.one_stream else row * size + index
            arrays.state[env, index] = starts[drawn]
        arrays.age[env] = 0
        arrays.returns[env] = 0
        envs.observe(arrays.state[env], arrays.parameters, arrays.observation[env])


@njit(STEP_ENVS, **_OPTIONS)
def step_envs(envs: Any) -> tuple[int, bool]:
    """Step with `action`, and reset where an episode ends.

    Return how many ended, and whether every reward and observation is finite.
    """
    arrays = envs.arrays
    count = 0
    finite = True
    for env in range(len(arrays.state)):
        state = arrays.state[env]
        rng = envs.generators[env]
        reward, terminated = envs.step_state(state, arrays.parameters, arrays.action[env], rng)
        finite &= np.isfinite(reward)
        arrays.age[env] += 1
        arrays.returns[env] += reward
        arrays.reward[env] = reward
        arrays.terminated[env] = terminated
        arrays.truncated[env] = arrays.age[env] == envs.max_episode_steps
        if terminated or arrays.truncated[env]:
            envs.observe(state, arrays.parameters, arrays.final_observation[count])
            arrays.ended[count] = env
            arrays.final_return[count] = arrays.returns[env]
            arrays.final_length[count] = arrays.age[env]
            count += 1
        else:
            envs.observe(state, arrays.parameters, arrays.observation[env])
    if count:
        reset_envs(envs, count)
    for env in range(len(arrays.state)):
        for index in range(arrays.observation.shape[1]):
            finite &= np.isfinite(arrays.observation[env, index])
            finite &= env >= count or np.isfinite(arrays.final_observation[env, index])
    return count, finite
