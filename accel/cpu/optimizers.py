"""Adam and RMSprop, with torch's formulas and default decay rates."""

import numpy as np

from rollcast.accel.cpu import kernels


class RmsProp:
    def __init__(self, parameters: np.ndarray, epsilon: float) -> None:
        self._parameters = parameters
        self._epsilon = epsilon
        self.state = {"square": np.zeros_like(parameters), "steps": np.zeros(1, np.int64)}

    def step(self, gradient: np.ndarray, lr: float, scale: float = 1.0) -> None:
        self.state["steps"] += 1
        kernels.rmsprop_step(
            self._parameters, gradient, self.state["square"], lr, scale, self._epsilon
        )


class Adam:
    def __init__(self, parameters: np.ndarray, epsilon: float) -> None:
        self._parameters = parameters
        self._epsilon = epsilon
        self.state = {name: np.zeros_like(parameters) for name in ("mean", "square")}
        self.state["steps"] = np.zeros(1, np.int64)

    def step(self, gradient: np.ndarray, lr: float, scale: float = 1.0) -> None:
        mean = self.state["mean"]
        square = self.state["square"]
        steps = self.state["steps"]
        steps += 1
        kernels.adam_step(
            self._parameters, gradient, mean, square, steps[0], lr, scale, self._epsilon
        )
