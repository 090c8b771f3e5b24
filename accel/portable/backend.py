"""The backend that runs the portable kernels, on an OpenCL or a CUDA runtime."""

from typing import TYPE_CHECKING

import numpy as np

from rollcast.accel.backend import (
    EPSILON,
    DeviceError,
    Model,
    Optimizer,
    OptimizerKind,
    SumTree,
)
from rollcast.accel.network import Network
from rollcast.accel.portable.model import PortableModel, unsupported_feature
from rollcast.accel.portable.runtime import Runtime
from rollcast.accel.portable.sum_tree import PortableSumTree

if TYPE_CHECKING:
    from rollcast.accel.pytorch.device import TorchDevice


class PortableBackend:
    learns_in_torch = False

    def __init__(self, runtime: Runtime, learns: bool) -> None:
        self.runtime = runtime
        self._learns = learns
        self.times = runtime.times

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        if feature := unsupported_feature(network, self._learns):
            role = "learning" if self._learns else "inference"
            raise DeviceError(
                f"{self.runtime.name} has no kernel for {feature}, which this agent needs. Use "
                f"layout.{role}=cpu or cuda."
            )
        return PortableModel(self.runtime, network, parameters)

    def torch_device(self) -> "TorchDevice":
        role = "learning" if self._learns else "inference"
        raise DeviceError(
            f"{self.runtime.name} runs only the built-in agents and networks, and not their torch "
            f"code or yours. Use layout.{role}=cpu or cuda."
        )

    def optimizer(
        self, kind: OptimizerKind, parameters: np.ndarray, epsilon: float = EPSILON
    ) -> Optimizer:
        return _Optimizer(self.runtime, kind, parameters, epsilon)

    def sum_tree(self, size: int, fanout: int) -> SumTree:
        return PortableSumTree(self.runtime, size, fanout)

    def soft_update(self, target: np.ndarray, source: np.ndarray, tau: float) -> None:
        size = target.size
        into = *self.runtime.mirror(target), size, 1.0 - tau
        out_of = *self.runtime.mirror(source), size, float(tau)
        self.runtime.for_each("combine", size, size, *into, *out_of)

    def push(self, *arrays: np.ndarray) -> None:
        self.runtime.push(*arrays)

    def pull(self, *arrays: np.ndarray) -> None:
        self.runtime.pull(*arrays)


class _Optimizer:
    """Adam or RMSprop, whose weights and moments stay on the device."""

    def __init__(
        self, runtime: Runtime, kind: OptimizerKind, parameters: np.ndarray, epsilon: float
    ) -> None:
        self._epsilon = epsilon
        self._runtime = runtime
        self._kind = kind
        self._weights = runtime.mirror(parameters)
        names = ("mean", "square") if kind == "adam" else ("square",)
        self.state = {name: np.zeros_like(parameters) for name in names}
        self._moments = [runtime.mirror(self.state[name])[0] for name in reversed(names)]
        self.state["steps"] = np.zeros(1, np.int64)

    def step(self, gradient: np.ndarray, lr: float, scale: float = 1.0) -> None:
        self.state["steps"] += 1
        bias_correction = []
        steps = int(self.state["steps"][0])
        if self._kind == "adam":
            lr = lr / (1 - 0.9**steps)
            bias_correction = [1 / (1 - 0.999**steps)]
        step_arguments = self._runtime.send(gradient), float(scale), float(lr), self._epsilon
        self._runtime.for_each(
            self._kind,
            gradient.size,
            *self._weights,
            *step_arguments,
            *self._moments,
            *bias_correction,
        )
