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
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode

from rollcast.accel.graph import build
from rollcast.accel.graph.ir import Graph, Node, View
from rollcast.accel.graph.noise import QuickMode
from rollcast.accel.graph.operations import RULES
from rollcast.accel.graph.pointwise import ARITHMETIC, PREDICATES
from rollcast.accel.graph.serial import DTYPES
from rollcast.accel.graph.simplify import share_equal_nodes
from rollcast.accel.graph.storages import Storages, dtype_of

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_"}
_BLANKS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_BLANKS |= {"_efficientzerotensor"}
_FILLS = {f"{x}{y}" for x in ("zeros", "ones", "full") for y in ("", "_like")}
_FILLS |= {"new_zeros", "new_ones", "new_full", "scalar_tensor"}
_CONSTANTS = {"lift_fresh", "linspace", "logspace", "eye"}
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "__float__", "__index__"}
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
    """Records a block's torch operations. Tensors from before the block are the graph's inputs."""

    def __init__(self, named: dict[str, Tensor], device: torch.device, lowers: bool = True) -> None:
        """Prepare to record. Off the CPU, or without `lowers`, operations are only listed."""
        super().__init__()
        self.obstacle: Obstacle | None = None
        self.before: dict[str, Tensor] = {}
        """The first values of each input that has been written."""
        self.is_paused = False
        self._is_on_cpu = device.type == "cpu"
        self.lowers = lowers and self._is_on_cpu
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
        for name in self.before:
            written = self.arrays[name].data_ptr(), self.arrays[name].nbytes
            if sum(_overlaps(x, *written) for x in self.arrays.values()) > 1:
                self.refuse("changes memory that two arrays share", "Make both from one tensor")

    def graph(self) -> Graph:
        return share_equal_nodes(self._storages.writes())

    def undo(self) -> None:
        for name, values in reversed(self.before.items()):
            self.arrays[name].copy_(values)

    def refuse(self, what: str, fix: str) -> None:
        self.obstacle = self.obstacle or Obstacle(_callers_line(), what, fix)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__ if func.namespace in ("aten", "prims") else str(func)
        if self.is_paused or func.namespace == "profiler":
            return func(*args, **kwargs)
        if _is_composite(func):  # autograd takes these apart, but not inside another mode
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        is_view = func.is_view and name != "lift_fresh"
        if is_view or name in _ALIASES or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name == "native_batch_norm" and self.lowers:  # its schema hides what it changes
            with self:
                return _decomposition(func)(*args, **kwargs)
        changed = _changed_by(func, args, kwargs)
        name = name.removesuffix("_") if changed and name[-2:] != "__" else name
        values = None
        with self._refusing_errors(name):
            for tensor in changed:
                self._remember(tensor)
            if self.lowers and changed and not (self.obstacle or _has_rule(name)):
                values = self._decomposed(func, name, args, kwargs)  # before its arguments change
        result = func(*args, **kwargs)
        if self.obstacle:  # from here on, it only keeps what `undo` needs
            return result
        with self._refusing_errors(name):
            if self._needs_host(func, name, args, changed, result):
                self.refuse(f"reads a tensor's values ({name})", _KEEP_ON_DEVICE)
            elif not self.lowers:
                self._list(name, args, kwargs, changed + _leaves(result))
            elif name.startswith("_foreach_"):
                for number, tensor in enumerate(changed or result):
                    own = [x[number] if _is_sequence(x) else x for x in args]
                    self._record(None, name.removeprefix("_foreach_"), own, kwargs, tensor)
            elif not name.startswith("_assert"):
                self._record(func, name, args, kwargs, result, values)
        return result

    @contextmanager
    def _refusing_errors(self, name: str) -> Iterator[None]:
        """Turn whatever goes wrong in recording an operation into an obstacle."""
        try:
            yield
        except Exception as error:
            reason = error if isinstance(error, NotImplementedError) else f"of {error!r}"
            why = f", because {reason}" if str(reason) else ""
            self.refuse(f"uses {name}, which does not compile{why}", "Use other operations")

    def _remember(self, tensor: Tensor) -> None:
        name = self._storages.input_name(tensor) if tensor.numel() else None
        if name is not None and name not in self.before and self.lowers:
            self.before[name] = self.arrays[name].clone()

    def _needs_host(self, func: Any, name: str, args: Any, changed: Any, result: Any) -> bool:
        """Return whether Python sees a value, or a shape that depends on values."""
        if not self._is_on_cpu:
            tensors = [x for x in _leaves((args, result)) if isinstance(x, Tensor)]
            # A host tensor with no axes is passed to a kernel as a constant, so it may not change.
            is_on_host = any(
                x.is_cpu for x in changed + [x for x in tensors if x.ndim and x.numel()]
            )
            comes_back = name == "_to_copy" and result.device != args[0].device
            if is_on_host or comes_back or name == "lift_fresh":
                return True
        if name in ("index", "index_put", "_index_put_impl"):
            has_mask = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
            return has_mask and (name == "index" or not self.lowers)
        return bool(_READ_VALUES.intersection(func.tags))

    def _list(self, name: str, args: Any, kwargs: Any, results: list[Any]) -> None:
        listed = self._views(_leaves((args, *kwargs.values())))
        inputs = tuple(x for x in listed if isinstance(x, View))
        constants = repr([... if isinstance(x, View) else x for x in listed])
        for number, x in enumerate(results):
            if isinstance(x, Tensor) and x.numel():
                node = Node(name, inputs, tuple(x.shape), dtype_of(x), (number, constants))
                self._storages.write(x, node.whole)

    def _record(
        self, func: Any, name: str, args: Any, kwargs: Any, result: Any, values: Any = None
    ) -> None:
        if result is None:
            raise NotImplementedError
        if not any(x is not None and x.numel() for x in _leaves(result)):
            return
        with torch._C.DisableTorchFunction():  # a rule may read a constant's values
            values = values or self._lowered(func, name, args, kwargs, result)
        values = [values] if isinstance(values, View) else values
        for tensor, value in zip(_leaves(result), values, strict=True):
            if tensor is not None and tensor.numel():
                self._storages.write(tensor, value)

    def _lowered(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        tensors = [x for x in _leaves(args) if isinstance(x, Tensor)]
        if any(x is not None and dtype_of(x) not in DTYPES for x in tensors + _leaves(result)):
            raise NotImplementedError("its type is not a float32, a float64 or an integer")
        if name in _BLANKS or name in _FILLS:
            return build.const(name in _FILLS and result.flatten()[0].item(), dtype_of(result))
        if not _has_rule(name) and name not in _CONSTANTS:
            return self._decomposed(func, name, args, kwargs)
        if name == "lift_fresh" or (name != "arange" and not any(x.numel() for x in tensors)):
            return [build.table(x.detach().numpy()) for x in _leaves(result)]
        views = self._views(args)
        options = dict(zip(kwargs, self._views(kwargs.values()), strict=True))
        options.pop("out", None)
        if name in RULES:
            return RULES[name](result, *views, **options)
        kind = result.dtype if name in ARITHMETIC else torch.result_type(args[0], args[-1])
        dtype = str(kind).removeprefix("torch.")
        others = [build.cast(x, dtype) if isinstance(x, View) else x for x in views[1:]]
        rule = ARITHMETIC.get(name) or PREDICATES[name]
        return rule(build.cast(views[0], dtype), *others, **options)

    def _decomposed(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Record torch's own form of an operation in simpler ones. Return its results' values."""
        plain = getattr(getattr(torch.ops.aten, name, None), func._overloadname or "default", None)
        is_pure = plain in decomposition_table and not plain._schema.is_mutable
        if (
            not is_pure
            or func.namespace != "aten"
            or torch.Tag.nondeterministic_seeded in func.tags
        ):
            raise NotImplementedError
        with self:
            results = _decomposition(plain)(*args, **kwargs)
        return self._views(_leaves(results))

    def _views(self, values: Any) -> list[Any]:
        lists = (self._views(x) if isinstance(x, list) else x for x in values)
        return [self._storages.read(x) if isinstance(x, Tensor) else x for x in lists]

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
    """Watches what dispatch modes miss: values that leave torch, and choices of fused kernels."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if (name in _EXPORTS or _packs_tensors(name, args)) and not self._recorder.is_paused:
            self._recorder.refuse(f"reads a tensor's values ({name})", _KEEP_ON_DEVICE)
        if name in ("backward", "grad"):
            with self:  # a hook or a custom backward pass is watched too
                return _redispatch(func, types, args, kwargs or {})
        if name == "one_hot" and self._recorder.lowers:
            return _one_hot(*args, **kwargs or {})
        if not self._recorder.lowers or (name != "lstm" and "attention" not in name):
            return func(*args, **kwargs or {})
        with ExitStack() as stack:
            backends: Any = torch.backends
            stack.callback(backends.cuda.enable_flash_sdp, backends.cuda.flash_sdp_enabled())
            stack.callback(torch._C._set_mkldnn_enabled, backends.mkldnn.enabled)
            backends.cuda.enable_flash_sdp(False)
            torch._C._set_mkldnn_enabled(False)
            return func(*args, **kwargs or {})


def _redispatch(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a function's own body, though a mode is active that it would hand itself to."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, types, args, kwargs)
    # torch 2.11 has no way to ask for that, so this is a copy of the function that sees no mode.
    unseen = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    body = FunctionType(func.__code__, func.__globals__ | unseen, argdefs=func.__defaults__)
    return body(*args, **kwargs)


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


def _decomposition(func: Any) -> Any:
    """Return torch's decomposition of `func`, without a needless promotion that imports sympy."""
    function = decomposition_table[func]
    return inspect.unwrap(function) if function.__module__.startswith("torch._decomp") else function


def _changed_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    schema = func._schema.arguments
    given = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
    return [x for x in _leaves([given.get(x.name) for x in schema if x.is_write]) if x is not None]


def _leaves(x: Any) -> list[Any]:
    """Flatten an operation's arguments or results. Torch's general form is far slower."""
    return [y for item in x for y in _leaves(item)] if isinstance(x, list | tuple) else [x]


def _is_sequence(x: Any) -> bool:
    return isinstance(x, list) or (isinstance(x, Tensor) and x.ndim > 0)


def _packs_tensors(name: str, args: Any) -> bool:
    """Return whether torch will make a tensor from a list of them, which no mode sees it read."""
    if name in ("__getitem__", "__setitem__"):
        args = args[1] if isinstance(args[1], tuple) else args[1:2]
    elif name not in ("tensor", "as_tensor", "asarray", "new_tensor"):
        return False
    leaves = _leaves([x for x in args if isinstance(x, list | tuple)])
    return any(isinstance(x, Tensor) for x in leaves)


def _has_rule(name: str) -> bool:
    return name in RULES or name in ARITHMETIC or name in PREDICATES or name.startswith("_foreach")


def _overlaps(array: Tensor, start: int, size: int) -> bool:
    return array.data_ptr() < start + size and start < array.data_ptr() + array.nbytes


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Do as `F.one_hot` does, but leave the check of the range to the scatter."""
    size = num_classes if num_classes >= 0 else int(input.max()) + 1
    return input.new_zeros((*input.shape, size)).scatter(-1, input.unsqueeze(-1), 1)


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
