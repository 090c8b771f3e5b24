"""Adam and RMSprop on a flat buffer, with torch's formulas and default decay rates.

A step is given a flag on the device that says whether to take it. So a KL limit, or a gradient that
is not finite, stops the updates without the host having to look.
"""

import math

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.backend import Backend, OptimizerKind

_ADAM_DECAYS = 0.9, 0.999
_RMSPROP_DECAY = 0.99


def make_optimizer(
    kind: OptimizerKind, parameters: Tensor, epsilon: float, kernels: Backend | None
) -> "TorchOptimizer | KernelOptimizer":
    if kernels:
        return KernelOptimizer(kind, parameters, epsilon, kernels)
    return TorchOptimizer(kind, parameters, epsilon)


class TorchOptimizer:
    def __init__(self, kind: OptimizerKind, parameters: Tensor, epsilon: float) -> None:
        self._parameters = parameters
        self._epsilon = epsilon
        names = ("mean", "square") if kind == "adam" else ("square",)
        self.state = {name: torch.zeros_like(parameters) for name in names}
        self.state["steps"] = parameters.new_zeros(1, dtype=torch.int64)

    def step(
        self, gradient: Tensor, lr: Tensor, max_norm: float | None, halted: Tensor, diverged: Tensor
    ) -> None:
        """Clip and apply the gradient, unless `halted`. If it is not finite, set both flags."""
        norm = torch.linalg.vector_norm(gradient)
        diverged.logical_or_(~((norm < torch.inf) | halted))
        is_taken = ~halted.logical_or_(diverged)
        if max_norm:
            gradient = gradient * (max_norm / (norm + 1e-6)).clamp(max=1)
        gradient = gradient.where(is_taken, 0)
        taken = is_taken.float()
        square = self.state["square"]
        steps = self.state["steps"].add_(is_taken)
        if (mean := self.state.get("mean")) is None:
            square.lerp_(gradient.square(), taken * (1 - _RMSPROP_DECAY))
            self._parameters.addcdiv_(gradient * lr, square.sqrt().add_(self._epsilon), value=-1)
            return
        mean_decay, square_decay = _ADAM_DECAYS
        mean.lerp_(gradient, taken * (1 - mean_decay))
        square.lerp_(gradient.square(), taken * (1 - square_decay))
        count = steps.clamp(min=1).double()
        denominator = (square / (1 - square_decay**count).float()).sqrt_().add_(self._epsilon)
        step_size = taken * lr / (1 - mean_decay**count).float()
        self._parameters.addcdiv_(mean * step_size, denominator, value=-1)


class KernelOptimizer:
    """The same step in one of the CPU's kernels, in place of twenty small operations."""

    def __init__(
        self, kind: OptimizerKind, parameters: Tensor, epsilon: float, kernels: Backend
    ) -> None:
        self._optimizer = kernels.optimizer(kind, parameters.numpy(), epsilon)
        self.state = {name: torch.from_numpy(x) for name, x in self._optimizer.state.items()}

    def step(
        self, gradient: Tensor, lr: Tensor, max_norm: float | None, halted: Tensor, diverged: Tensor
    ) -> None:
        if halted:
            return
        array = gradient.numpy()
        norm = math.sqrt(np.vdot(array, array))
        if math.isfinite(norm):
            scale = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
            self._optimizer.step(array, float(lr), scale)
        else:
            halted.fill_(True)
            diverged.fill_(True)
