"""The interfaces that every backend implements. Tests compare their arithmetic with torch's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

from rollcast.accel.network import Network
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.accel.pytorch.device import TorchDevice

Arrays = Sequence[np.ndarray]
OptimizerKind = Literal["adam", "rmsprop"]
EPSILON = 1e-5
"""The default term that Adam and RMSprop add to their denominators."""


class DeviceError(RollcastError):
    """A device is absent, or cannot run what it was given. There is no fallback to the CPU."""


class NoDeviceError(DeviceError):
    """The machine has no device of the kind wanted, rather than one that cannot be used."""


class Device(NamedTuple):
    """A CUDA or OpenCL device on this machine."""

    name: str
    """The name that a user types, such as `cuda:0`."""
    kind: str
    """`gpu`, `cpu` or `accelerator`."""
    model: str
    memory: int
    """Its memory, in bytes."""
    handle: Any = None
    """PyOpenCL's object for the device."""
    driver: Any = None
    """The OpenCL platform that offers the device."""
    problem: str = ""
    """Why Rollcast cannot use the device, and the fix. It is empty if Rollcast can."""

    @property
    def refusal(self) -> str:
        """The problem, as a message that names the device."""
        return f"{self.name} ({self.model}) cannot be used. {self.problem}"


class Model(Protocol):
    """A network bound to its parameters. It has an input per encoder, and an output per head.

    If a head scores actions, the actions' features are one more input, after the encoders'.

    With a recurrent core, the rows are B sequences of T steps, one sequence after another. Two more
    inputs follow: the [B, state] initial states, and [B * T] flags for the steps that begin an
    episode, where the state is zeroed. One more output, with no gradient, is each step's new state.
    """

    def infer(self, inputs: Arrays) -> Arrays:
        """Return the outputs, keeping nothing for a backward pass."""

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        """Return the outputs, and a tape of activations that is good for one `backward` call."""

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        """Return the parameters' gradient and, if `to_inputs`, that of each encoder's input.

        An image input has None for its gradient.
        """


class Optimizer(Protocol):
    """Adam or RMSprop, bound to the parameters that it updates."""

    state: dict[str, np.ndarray]
    """Everything that a checkpoint needs in order to continue."""

    def step(self, gradient: np.ndarray, lr: float, scale: float = 1.0) -> None:
        """Take one descent step in place, with `scale * gradient` as the gradient."""


class SumTree(Protocol):
    """A tree of priorities that samples in proportion to them in logarithmic time."""

    @property
    def total(self) -> float: ...

    def get(self, leaves: np.ndarray) -> np.ndarray: ...

    def set(self, leaves: np.ndarray, priorities: np.ndarray) -> None: ...

    def find(self, sums: np.ndarray) -> np.ndarray:
        """Return the leaf in which each running sum falls. It is never one of priority 0."""


class Backend(Protocol):
    """Makes models, optimisers and sum trees on one device.

    A device works on its own copy of each array that it is given. `push` and `pull` synchronise
    that copy with the host's.
    """

    times: dict[str, float]
    """Total seconds in `copy in`, `compute` and `copy out`, if the device reports them."""
    learns_in_torch: bool
    """Whether even a built-in agent is faster here as its torch definition than on the kernels."""

    def torch_device(self) -> "TorchDevice":
        """Return this device for torch to compute on. Raise DeviceError if torch cannot."""

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        """Bind a network to `parameters`. Slices of one array share one copy on the device."""

    def optimizer(
        self, kind: OptimizerKind, parameters: np.ndarray, epsilon: float = EPSILON
    ) -> Optimizer: ...

    def sum_tree(self, size: int, fanout: int) -> SumTree: ...

    def soft_update(self, target: np.ndarray, source: np.ndarray, tau: float) -> None:
        """Do `target += tau * (source - target)` on the device."""

    def push(self, *arrays: np.ndarray) -> None:
        """Copy arrays to the device. Call this after changing them on the host."""

    def pull(self, *arrays: np.ndarray) -> None:
        """Copy arrays from the device. Call this before reading any that it may have changed."""
