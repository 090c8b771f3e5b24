"""What a device must offer. PyTorch is the reference for every backend's arithmetic."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np

from rollcast.accel.network import Network
from rollcast.runtime.errors import RollcastError

Arrays = Sequence[np.ndarray]
OptimizerKind = Literal["adam", "rmsprop"]
EPSILON = 1e-5
"""Of both optimisers."""


class DeviceError(RollcastError):
    """A device that is absent, or cannot do what it was asked. Nothing falls back to the CPU."""


class Model(Protocol):
    """A network bound to its parameters. There is one input per encoder, one output per head.

    A scorer's input follows the encoders'.

    With a core, the rows are B sequences of T steps, one sequence after another. Two more inputs
    follow: the [B, state] that they start from, and [B * T] flags for the steps that begin an
    episode, where the state is zeroed. One more output, with no gradient, is each step's new state.
    """

    def infer(self, inputs: Arrays) -> Arrays: ...

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        """Return the outputs, and a tape for one call of `backward`."""

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        """Return the parameters' gradient and, on request, the encoders' inputs' but images'."""


class Optimizer(Protocol):
    state: dict[str, np.ndarray]
    """Everything that a checkpoint needs in order to continue."""

    def step(self, gradient: np.ndarray, lr: float, scale: float = 1.0) -> None:
        """Move the parameters in place, against `scale * gradient`."""


class SumTree(Protocol):
    """Priorities, kept so that drawing in proportion to them takes logarithmic time."""

    @property
    def total(self) -> float: ...

    def get(self, leaves: np.ndarray) -> np.ndarray: ...

    def set(self, leaves: np.ndarray, priorities: np.ndarray) -> None: ...

    def find(self, sums: np.ndarray) -> np.ndarray:
        """Return the leaf in which each running sum falls. It is never one of priority 0."""


class Backend(Protocol):
    """A device keeps its own copy of each array that it is given, and works on that."""

    times: dict[str, float]
    """Seconds so far in `copy in`, `compute` and `copy out`, if the device reports them."""

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        """Models and optimisers of slices of one array share it."""

    def optimizer(self, kind: OptimizerKind, parameters: np.ndarray) -> Optimizer: ...

    def sum_tree(self, size: int, fanout: int) -> SumTree: ...

    def blend(self, target: np.ndarray, source: np.ndarray, share: float) -> None:
        """Move `target` that share of the way to `source`."""

    def push(self, *arrays: np.ndarray) -> None:
        """Call after changing these, for the change to take effect."""

    def pull(self, *arrays: np.ndarray) -> None:
        """Call before reading these, if the device may have changed them."""
