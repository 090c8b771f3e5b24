"""A backend made of the portable kernels, on whichever runtime launches them."""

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
from rollcast.accel.portable.model import PortableModel, lacking
from rollcast.accel.portable.runtime import Runtime
from rollcast.accel.portable.sum_tree import PortableSumTree


class PortableBackend:
    def __init__(self, runtime: Runtime, learns: bool) -> None:
        self.runtime = runtime
        self._learns = learns
        self.times = runtime.times

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        if what := lacking(network, self._learns):
            role = "learning" if self._learns else "inference"
            raise DeviceError(
                f"{self.runtime.name} has no kernel for {what}, which this agent needs. Use "
                f"layout.{role}=cpu or cuda."
            )
        return PortableModel(self.runtime, network, parameters)

    def optimizer(self, kind: OptimizerKind, parameters: np.ndarray) -> Optimizer:
        return _Optimizer(self.runtime, kind, parameters)

    def sum_tree(self, size: int, fanout: int) -> SumTree:
        return PortableSumTree(self.runtime, size, fanout)

    def blend(self, target: np.ndarray, source: np.ndarray, share: float) -> None:
        to = self.runtime.mirror(target)
        of = self.runtime.mirror(source)
        size = target.size
        self.runtime.for_each(
            "combine", size, size, *to, size, 1.0 - share, *of, size, float(share)
        )

    def push(self, *arrays: np.ndarray) -> None:
        self.runtime.push(*arrays)

    def pull(self, *arrays: np.ndarray) -> None:
        self.runtime.pull(*arrays)


class _Optimizer:
    def __init__(self, runtime: Runtime, kind: OptimizerKind, parameters: np.ndarray) -> None:
        self._run = runtime
        self._kind = kind
        self._weights = runtime.mirror(parameters)
        names = ("mean", "square") if kind == "adam" else ("square",)
        self.state = {name: np.zeros_like(parameters) for name in names}
        self._moments = [runtime.mirror(self.state[name])[0] for name in reversed(names)]
        self.state["steps"] = np.zeros(1, np.int64)

    def step(self, gradient: np.ndarray, lr: float, scale: float = 1.0) -> None:
        self.state["steps"] += 1
        more = []
        steps = int(self.state["steps"][0])
        if self._kind == "adam":
            lr = lr / (1 - 0.9**steps)
            more = [1 / (1 - 0.999**steps)]
        descent = self._run.send(gradient), float(scale), float(lr), EPSILON
        self._run.for_each(
            self._kind, gradient.size, *self._weights, *descent, *self._moments, *more
        )
