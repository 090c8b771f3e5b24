"""The interfaces that every backend implements. Tests compare their arithmetic with torch's."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from rollcast.accel.graph.ir import Graph, Node
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.accel.pytorch.device import TorchDevice

INDEX_OUT_OF_RANGE = "An index was out of range. With agent.fused=false, torch says which."


class DeviceError(RollcastError):
    """A device is absent, or cannot run what it was given. There is no fallback to the CPU."""


class NoDeviceError(DeviceError):
    """The machine has no device of the kind wanted, rather than one that cannot be used."""


class Device(NamedTuple):
    """A CUDA or OpenCL device on this machine."""

    name: str
    """The name that a user types, such as `cuda:0`."""
    kind: str
    """The kind of device: `gpu`, `cpu` or `accelerator`."""
    model: str
    memory: int
    """The device's memory, in bytes."""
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


class Program(Protocol):
    """A compiled graph."""

    def bind(self, arrays: Mapping[str, np.ndarray], by_update: bool = False) -> None:
        """Set the host arrays that the program reads and writes, by name. Others are ignored.

        With `by_update`, each has one more axis first, and update n of a run uses its item n.
        """


class SumTree(Protocol):
    """A tree of priorities that samples in proportion to them in logarithmic time."""

    @property
    def total(self) -> float: ...

    def get(self, leaves: np.ndarray) -> np.ndarray: ...

    def set(self, leaves: np.ndarray, priorities: np.ndarray) -> None: ...

    def find(self, sums: np.ndarray) -> np.ndarray:
        """Return the leaf in which each running sum falls. It is never one of priority 0."""


class Backend(Protocol):
    """Runs graphs, and holds sum trees, on one device."""

    name: str
    times: dict[str, float]
    """Total seconds in `copy in`, `compute` and `copy out`, if the device reports them."""

    def compile(self, graph: Graph, stop: str | None = None) -> Program:
        """Compile a graph. A run ends before any update that finds the flag named `stop` set."""

    def run(self, programs: Sequence[Any], first: int = 0) -> None:
        """Run programs in turn, as updates numbered from `first`, on their bound arrays.

        All their writes are in the host's arrays on return. Raise IndexError for a bad index.
        """

    def rows_changed(self, array: np.ndarray, rows: np.ndarray) -> None:
        """Mark rows of a large array as changed. From then on, only marked rows are copied."""

    def torch_device(self) -> "TorchDevice":
        """Return the device for torch's tensors. Raise DeviceError if this backend cannot learn."""

    def sum_tree(self, size: int, fanout: int) -> SumTree: ...


def check_array(node: Node, array: np.ndarray, by_update: bool) -> None:
    """Raise ValueError unless the array is the one that a graph's `input` describes."""
    size = math.prod(array.shape[by_update:])
    if size != node.size or array.dtype != node.dtype or not array.flags.c_contiguous:
        raise ValueError(
            f"{node.attribute} should be {node.size} contiguous numbers of {node.dtype}, and is "
            f"{size} of {array.dtype}"
        )
