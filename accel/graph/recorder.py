"""Runs torch code once, and records what it does as a graph.

The code always runs to its end, with real values. So a recording that cannot be compiled has still
done the work, and one that can is the reference for its compiled form.
"""

import inspect
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rollcast.accel.graph import build
from rollcast.accel.graph.ir import Graph, Node, View, share_equal_nodes
from rollcast.accel.graph.noise import QuickMode
from rollcast.accel.graph.operations import RULES
from rollcast.accel.graph.pointwise import ARITHMETIC, PREDICATES
from rollcast.accel.graph.serial import DTYPES
from rollcast.accel.graph.storages import Storages, dtype_of

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_"}
_BLANKS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLS = {f"{x}{y}" for x in ("zeros", "ones", "full") for y in ("", "_like")}
_FILLS |= {"new_zeros", "new_ones", "new_full", "scalar_tensor"}
_DECOMPOSED = {"native_batch_norm"}
"""These change their arguments, and their schemas do not say so."""
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_KEEP_ON_DEVICE = "Keep values in tensors, and choose between them with torch.where"


class Obstacle(NamedTuple):
    """Why code cannot be compiled, where, and the way round."""

    place: str
    what: str
    fix: str

    def __str__(self) -> str:
        return f"{self.place} {self.what}. {self.fix}"


class _Active(threading.local):
    recorder: "Recorder | None" = None


_active = _Active()


class Recorder(QuickMode):
    """Records the block. The graph's inputs are the tensors that were there before it."""

    def __init__(self, named: dict[str, Tensor], device: torch.device) -> None:
        """Off the CPU, operations are only listed, since torch itself will capture them."""
        super().__init__()
        self.obstacle: Obstacle | None = None
        self.before: dict[str, Tensor] = {}
        """The first values of each input that has been written."""
        self.is_paused = False
        self._device = device
        self._storages = Storages(named)
        self.arrays = self._storages.arrays

    @contextmanager
    def recording(self) -> Iterator[None]:
        _active.recorder = self
        try:
            with _FunctionWatcher(self), without_distribution_checks(), self:
                yield
        finally:
            _active.recorder = None

    def graph(self) -> Graph:
        return share_equal_nodes(self._storages.writes())

    def undo(self) -> None:
        for name, values in self.before.items():
            self.arrays[name].copy_(values)

    def refuse(self, what: str, fix: str) -> None:
        self.obstacle = self.obstacle or Obstacle(_callers_line(), what, fix)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        is_alias = (func.is_view and name != "lift_fresh") or name in _ALIASES
        if self.obstacle or self.is_paused or name.startswith("_record_function"):
            return func(*args, **kwargs)
        if _is_composite(func):  # autograd takes these apart, but not inside another mode
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if is_alias or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name in _DECOMPOSED and self._device.type == "cpu":
            with self:
                return decomposition_table[func](*args, **kwargs)
        changed = kwargs.get("out", args[0] if func._schema.is_mutable and args else None)
        for tensor in tree_leaves(changed) if changed is not None else ():
            self._remember(tensor)
        name = name.removesuffix("_") if changed is not None and name[-2:] != "__" else name
        values = None
        if self._device.type == "cpu" and changed is not None and not _has_rule(name):
            values = self._decomposed(func, name, args, kwargs)  # before its arguments change
        result = func(*args, **kwargs)
        if self._needs_host(func, name, args, result):
            self.refuse(f"reads a tensor's values ({name})", _KEEP_ON_DEVICE)
            return result
        try:
            self._record(func, name, args, kwargs, result, values, changed is not None)
        except NotImplementedError as error:
            why = f", as {error}" if str(error) else ""
            self.refuse(f"uses {name}, which does not compile{why}", "Use other operations")
        return result

    def _remember(self, tensor: Tensor) -> None:
        name = self._storages.input_name(tensor)
        if name is not None and name not in self.before and self._device.type == "cpu":
            self.before[name] = self.arrays[name].clone()

    def _needs_host(self, func: Any, name: str, args: Any, result: Any) -> bool:
        """Return whether Python sees a value, or a shape that depends on values."""
        if self._device.type != "cpu":
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
            # A host tensor with no axes is passed to a kernel as a constant.
            is_on_host = any(x.device.type == "cpu" and x.ndim and x.numel() for x in tensors)
            comes_back = name == "_to_copy" and result.device != args[0].device
            if is_on_host or comes_back or name == "lift_fresh":
                return True
        if name in ("index", "index_put", "_index_put_impl"):
            return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
        return bool(_READ_VALUES.intersection(func.tags))

    def _record(
        self, func: Any, name: str, args: Any, kwargs: Any, result: Any, values: Any, in_place: bool
    ) -> None:
        results = list(result) if isinstance(result, tuple | list) else [result]
        if self._device.type != "cpu":
            listed = self._views(tree_leaves((args, kwargs)) if name not in _FILLS else args[1:])
            inputs = tuple(x for x in listed if isinstance(x, View))
            constants = repr([x for x in listed if not isinstance(x, View)])
            results = tree_leaves(args[0] if in_place else results)
            values = [
                x if x is None else Node(name, inputs, tuple(x.shape), dtype_of(x), constants).whole
                for x in results
            ]
        elif any(x is not None and dtype_of(x) not in DTYPES for x in results):
            raise NotImplementedError("its type is not a float32, a float64 or an integer")
        elif not any(x is not None and x.numel() for x in results):
            if result is None and not name.startswith("_assert"):
                raise NotImplementedError
            return
        elif values is None and not self.obstacle:
            values = self._lowered(func, name, args, kwargs, result)
        if self.obstacle:
            return
        values = [values] if isinstance(values, View) else values
        for tensor, value in zip(results, values, strict=True):
            if tensor is not None and tensor.numel():
                shape = tuple(tensor.shape)
                value = value.reshape(shape) if value.size == tensor.numel() else value
                store = self._storages.write if in_place else self._storages.create
                store(tensor, build.cast(value, dtype_of(tensor)))

    def _lowered(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        kwargs = {key: x for key, x in kwargs.items() if key != "out"}
        if name in _BLANKS or name in _FILLS:
            return build.const(name in _FILLS and result.flatten()[0].item(), dtype_of(result))
        if name in ("lift_fresh", "linspace", "eye"):
            return build.table(result.numpy())
        if not _has_rule(name):
            return self._decomposed(func, name, args, kwargs)
        views = self._views(args)
        options = dict(zip(kwargs, self._views(kwargs.values()), strict=True))
        if name in RULES:
            rule = RULES[name]
            views.insert(0, result)
        else:
            rule = ARITHMETIC.get(name) or PREDICATES[name]
            kind = result.dtype if name in ARITHMETIC else torch.result_type(args[0], args[-1])
            dtype = str(kind).removeprefix("torch.")
            views = [build.cast(x, dtype) if isinstance(x, View) else x for x in views]
            if not isinstance(views[0], View):
                views[0] = build.const(views[0], dtype)
        try:
            return rule(*views, **options)
        except TypeError:
            raise NotImplementedError("it has options that are not supported") from None

    def _decomposed(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Record torch's own form of an operation in simpler ones. Return its results' values."""
        plain = getattr(getattr(torch.ops.aten, name, None), func._overloadname, func)
        decomposition = decomposition_table.get(plain)
        if not decomposition or torch.Tag.nondeterministic_seeded in func.tags or "out" in kwargs:
            self.refuse(f"uses {name}, which does not compile", "Use other operations")
            return None
        with self:
            results = decomposition(*args, **kwargs)
        return None if self.obstacle else self._views(tree_leaves(results))

    def _views(self, values: Any) -> list[Any]:
        return [
            self._storages.read(x)
            if isinstance(x, Tensor)
            else self._views(x)
            if isinstance(x, list)
            else x
            for x in values
        ]

    def call(self, function: Callable[[np.ndarray], None], tensor: Tensor) -> None:
        def copy_and_call(given: np.ndarray, result: np.ndarray) -> None:
            result[...] = given
            function(result.reshape(-1))

        with outside():
            if not self.obstacle:
                self._remember(tensor)
                value = self._storages.read(tensor)
                node = Node("call", (value,), value.shape, value.dtype, copy_and_call)
                self._storages.write(tensor, node.whole)
            function(tensor.numpy().reshape(-1))


class _FunctionWatcher(TorchFunctionMode):
    """Sees what no dispatch mode does: values that leave torch, and choices of a fused kernel."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("tolist", "numpy", "__array__") and not self._recorder.is_paused:
            self._recorder.refuse(f"reads a tensor's values ({name})", _KEEP_ON_DEVICE)
        if name != "lstm" and "attention" not in name:
            return func(*args, **kwargs or {})
        with ExitStack() as stack:
            backends: Any = torch.backends
            if args[0].device.type == "cpu":
                stack.callback(backends.cuda.enable_flash_sdp, backends.cuda.flash_sdp_enabled())
                stack.callback(setattr, backends.mkldnn, "enabled", backends.mkldnn.enabled)
                backends.cuda.enable_flash_sdp(False)
                backends.mkldnn.enabled = False
            return func(*args, **kwargs or {})


def current_recorder() -> Recorder | None:
    return _active.recorder


@contextmanager
def outside() -> Iterator[None]:
    """Leave this block out of any recording. The tensors that it makes are then inputs."""
    recorder = _active.recorder
    if not recorder or recorder.is_paused:
        yield
        return
    recorder.is_paused = True
    try:
        yield
    finally:
        recorder.is_paused = False


def call_on_host(function: Callable[[np.ndarray], None], tensor: Tensor) -> None:
    """Have a function change a contiguous CPU tensor's flat array, now and in any compiled form."""
    if recorder := _active.recorder:
        recorder.call(function, tensor)
    else:
        function(tensor.numpy().reshape(-1))


@contextmanager
def without_distribution_checks() -> Iterator[None]:
    """Turn off the checks of `torch.distributions`, since they branch on values."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)


@cache
def _is_composite(func: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def _has_rule(name: str) -> bool:
    return name in RULES or name in ARITHMETIC or name in PREDICATES


def _callers_line() -> str:
    """Return the innermost `file:line` that is not in torch or in the compiler."""
    frame = inspect.currentframe()
    while frame and frame.f_back:
        file = frame.f_code.co_filename
        is_standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
        if not (is_standard or file.startswith(_LIBRARIES)):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the code"
