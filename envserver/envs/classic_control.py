"""Gymnasium's classic control tasks, compiled.

Each takes its spaces and its pictures from Gymnasium's class, and follows that class's trajectory
for the same seed and actions. Where Gymnasium rounds to float32, so do these.
"""

import math
from typing import Any, ClassVar

import numpy as np
from gymnasium.envs import classic_control
from gymnasium.spaces import Box

from rollcast.envserver.compiled.env import CompiledEnv
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.installation.jit import njit

Array = np.ndarray
f32 = np.float32


class _ClassicControl(CompiledEnv):
    original: ClassVar[Any]
    """Gymnasium's class."""
    original_vector: ClassVar[Any] = None
    """Gymnasium's vector class, if it has one."""
    drawn_size: ClassVar[int | None] = None
    """How many numbers of the state Gymnasium's class needs for drawing, if not all."""

    def __init__(self, *parameters: float) -> None:
        self.parameters = parameters
        self._artist = self.original(render_mode="rgb_array")
        self.observation_space = self._artist.observation_space
        self.action_space = self._artist.action_space
        self.metadata = self._artist.metadata | {"render_modes": ["rgb_array"]}

    def read_options(self, options: dict | None) -> np.ndarray:
        values = super().read_options(options)
        if "low" in self.reset_defaults and values[0] > values[1]:
            raise RollcastError(
                f"The reset option low is {values[0]:g}. Make it at most high, {values[1]:g}."
            )
        return values

    def render(self) -> Any:
        self._artist.state = self.state[: self.drawn_size]
        return self._artist.render()

    def close(self) -> None:
        self._artist.close()


@njit(cache=True)
def _observe_state(state: Array, parameters: Array, observation: Array) -> None:
    for index in range(len(observation)):
        observation[index] = state[index]


@njit(inline="always")
def _clip(value: Any, limit: Any) -> Any:
    return min(max(value, -limit), limit)


class CartPole(_ClassicControl):
    """The state is the cart's position and velocity, then the pole's angle and its rate."""

    original = classic_control.CartPoleEnv
    original_vector = classic_control.cartpole.CartPoleVectorEnv
    state_size = 4
    reset_defaults = {"low": -0.05, "high": 0.05}
    observe = staticmethod(_observe_state)
    _one_stream_for_a_group = True  # as Gymnasium's vector class, with which runs were stored

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        super().__init__(*((0.0, -1.0) if sutton_barto_reward else (1.0, 1.0)))

    @staticmethod
    @njit(cache=True)
    def reset_state(state: Array, parameters: Array, options: Array, rng: Any) -> None:
        for index in range(4):
            state[index] = rng.uniform(options[0], options[1])

    @staticmethod
    @njit(cache=True)
    def step_state(state: Array, parameters: Array, action: Array, rng: Any) -> tuple[float, bool]:
        """Take an Euler step of the equations of Barto, Sutton and Anderson (1983)."""
        seconds = 0.02
        pole_mass = 0.1
        mass = 1.0 + pole_mass
        half_length = 0.5
        moment = pole_mass * half_length
        cos = math.cos(state[2])
        sin = math.sin(state[2])
        push = ((10.0 if action[0] == 1 else -10.0) + moment * state[3] ** 2 * sin) / mass
        inertia = half_length * (4 / 3 - pole_mass * cos**2 / mass)
        angular_acceleration = (9.8 * sin - cos * push) / inertia
        acceleration = push - moment * angular_acceleration * cos / mass
        state[0] += seconds * state[1]
        state[1] += seconds * acceleration
        state[2] += seconds * state[3]
        state[3] += seconds * angular_acceleration
        fell = abs(state[0]) > 2.4 or abs(state[2]) > 12 * 2 * math.pi / 360
        return parameters[1] if fell else parameters[0], fell


class Pendulum(_ClassicControl):
    """The state is the angle from upright, its rate, and the last torque, which pictures show."""

    original = classic_control.PendulumEnv
    state_size = 3
    drawn_size = 2
    reset_defaults = {"x_init": math.pi, "y_init": 1.0}

    def __init__(self, g: float = 10.0) -> None:
        super().__init__(g)

    def render(self) -> Any:
        self._artist.last_u = self.state[2] or None
        return super().render()

    @staticmethod
    @njit(cache=True)
    def reset_state(state: Array, parameters: Array, options: Array, rng: Any) -> None:
        for index in range(2):
            state[index] = rng.uniform(-options[index], options[index])

    @staticmethod
    @njit(cache=True)
    def step_state(state: Array, parameters: Array, action: Array, rng: Any) -> tuple[float, bool]:
        seconds = 0.05
        torque = f32(_clip(action[0], 2.0))
        from_upright = (state[0] + math.pi) % (2 * math.pi) - math.pi
        cost = from_upright**2 + 0.1 * state[1] ** 2 + f32(0.001) * (torque * torque)
        acceleration = 3 * parameters[0] / 2 * math.sin(state[0]) + f32(3) * torque
        state[1] = _clip(state[1] + acceleration * seconds, 8.0)
        state[0] += state[1] * seconds
        state[2] = torque
        return -cost, False

    @staticmethod
    @njit(cache=True)
    def observe(state: Array, parameters: Array, observation: Array) -> None:
        observation[0] = math.cos(state[0])
        observation[1] = math.sin(state[0])
        observation[2] = state[1]


class PendulumWithoutVelocity(Pendulum):
    """A pendulum that shows only its angle, so it takes memory to tell which way it swings."""

    def __init__(self, g: float = 10.0) -> None:
        super().__init__(g)
        self.observation_space = Box(-1, 1, (2,))

    @staticmethod
    @njit(cache=True)
    def observe(state: Array, parameters: Array, observation: Array) -> None:
        observation[0] = math.cos(state[0])
        observation[1] = math.sin(state[0])


@njit(cache=True)
def _acrobot_slope(
    state: Array, slope: tuple[float, ...], seconds: float, torque: float
) -> tuple[float, ...]:
    """Return the derivative at `state + seconds * slope`, as in Sutton and Barto's book.

    Both links have a mass, length and moment of inertia of 1, with the mass at the middle.
    """
    shoulder = state[0] + seconds * slope[0]
    elbow = state[1] + seconds * slope[1]
    shoulder_rate = state[2] + seconds * slope[2]
    elbow_rate = state[3] + seconds * slope[3]
    cos = math.cos(elbow)
    half_sin = 0.5 * math.sin(elbow)
    inertia = 3.5 + cos
    coupling = 1.25 + 0.5 * cos
    outer_force = 0.5 * 9.8 * math.sin(shoulder + elbow)
    force = 1.5 * 9.8 * math.sin(shoulder) + outer_force
    force -= half_sin * elbow_rate * (elbow_rate + 2 * shoulder_rate)
    elbow_torque = torque + coupling / inertia * force - half_sin * shoulder_rate**2 - outer_force
    elbow_acceleration = elbow_torque / (1.25 - coupling**2 / inertia)
    shoulder_acceleration = -(coupling * elbow_acceleration + force) / inertia
    return shoulder_rate, elbow_rate, shoulder_acceleration, elbow_acceleration


class Acrobot(_ClassicControl):
    """The state is the angles of the two joints, and then their rates."""

    original = classic_control.AcrobotEnv
    state_size = 4
    reset_defaults = {"low": -0.1, "high": 0.1}

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    @njit(cache=True)
    def reset_state(state: Array, parameters: Array, options: Array, rng: Any) -> None:
        for index in range(4):
            state[index] = f32(rng.uniform(options[0], options[1]))

    @staticmethod
    @njit(cache=True)
    def step_state(state: Array, parameters: Array, action: Array, rng: Any) -> tuple[float, bool]:
        """Take a step of the fourth-order Runge-Kutta method."""
        seconds = 0.2
        torque = action[0] - 1
        k1 = _acrobot_slope(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque)
        k2 = _acrobot_slope(state, k1, seconds / 2, torque)
        k3 = _acrobot_slope(state, k2, seconds / 2, torque)
        k4 = _acrobot_slope(state, k3, seconds, torque)
        for index in range(4):
            state[index] += seconds / 6 * (k1[index] + 2 * k2[index] + 2 * k3[index] + k4[index])
        for index in range(2):
            state[index] -= 2 * math.pi * np.rint(state[index] / (2 * math.pi))
        state[2] = _clip(state[2], 4 * math.pi)
        state[3] = _clip(state[3], 9 * math.pi)
        above_the_bar = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
        return 0.0 if above_the_bar else -1.0, above_the_bar

    @staticmethod
    @njit(cache=True)
    def observe(state: Array, parameters: Array, observation: Array) -> None:
        for joint in range(2):
            observation[2 * joint] = math.cos(state[joint])
            observation[2 * joint + 1] = math.sin(state[joint])
            observation[4 + joint] = state[2 + joint]


class MountainCar(_ClassicControl):
    """The state is the car's position and velocity."""

    original: ClassVar[Any] = classic_control.MountainCarEnv
    state_size = 2
    reset_defaults = {"low": -0.6, "high": -0.4}
    observe = staticmethod(_observe_state)

    def __init__(self, goal_velocity: float = 0) -> None:
        super().__init__(goal_velocity)

    @staticmethod
    @njit(cache=True)
    def reset_state(state: Array, parameters: Array, options: Array, rng: Any) -> None:
        state[0] = rng.uniform(options[0], options[1])

    @staticmethod
    @njit(cache=True)
    def step_state(state: Array, parameters: Array, action: Array, rng: Any) -> tuple[float, bool]:
        acceleration = 0.001 * (action[0] - 1) - 0.0025 * math.cos(3 * state[0])
        velocity = _clip(state[1] + acceleration, 0.07)
        state[0] = min(max(state[0] + velocity, -1.2), 0.6)
        state[1] = max(velocity, 0.0) if state[0] == -1.2 else velocity
        return -1.0, state[0] >= 0.5 and state[1] >= parameters[0]


class MountainCarContinuous(MountainCar):
    original = classic_control.Continuous_MountainCarEnv

    @staticmethod
    @njit(cache=True)
    def step_state(state: Array, parameters: Array, action: Array, rng: Any) -> tuple[float, bool]:
        slope = f32(0.0025 * math.cos(np.float64(f32(3 * state[0]))))
        acceleration = f32(_clip(action[0], 1.0)) * f32(0.0015) - slope
        velocity = _clip(f32(state[1] + acceleration), f32(0.07))
        state[0] = min(max(f32(state[0] + velocity), f32(-1.2)), f32(0.6))
        state[1] = max(velocity, f32(0)) if state[0] == f32(-1.2) else velocity
        arrived = state[0] >= f32(0.45) and state[1] >= parameters[0]
        return (100.0 if arrived else 0.0) - 0.1 * action[0] ** 2, arrived


BY_ORIGINAL = {
    task.original: task
    for task in (CartPole, Pendulum, Acrobot, MountainCar, MountainCarContinuous)
}
"""The compiled class that stands in for each of Gymnasium's."""
