"""Writes one LLVM function as text, with operations that take scalars and vectors alike."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.accel.graph.ir import COMPARISONS, FLOAT_FUNCTIONS

# tanh(x) is within 4e-7 of x * p(x^2) / q(x^2), for x clipped to the limit.
_TANH_LIMIT = 8.0
_TANH_P = 1.0, 1.344685324e-01, 3.574383231e-03, 2.194033632e-05, 1.529430997e-08
_TANH_Q = 1.0, 4.678018256e-01, 2.617506672e-02, 3.415835327e-04, 8.548411789e-07
_EXP_RANGE = -87.0, 88.3
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(8))
_ATANH_SERIES = 2.0, 2 / 3, 2 / 5, 2 / 7, 2 / 9
_LOG_2 = 0.693359375, math.log(2) - 0.693359375
"""Log 2 in two parts, of which the first gives an exact product with any exponent."""
_MANTISSA_BITS = 23
_SQRT_HALF_BITS = 0x3F3504F3
_ELEMENTS = {"bool": "i1", "float32": "float", "float64": "double", "pointer": "ptr"}


class Value(NamedTuple):
    text: str
    dtype: str
    lanes: int = 0
    """The vector's length, or 0 for a scalar, which stands for any vector that repeats it."""

    @property
    def element(self) -> str:
        return _ELEMENTS.get(self.dtype) or f"i{self.dtype.partition('int')[2]}"

    @property
    def kind(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        """This type as it is spelled in an intrinsic's name."""
        element = self.dtype.replace("loat", "") if self.is_float else self.element
        return f"v{self.lanes}{element}" if self.lanes else element

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def sign(self) -> str:
        return "s" if self.dtype.startswith("int") else "u"

    def __str__(self) -> str:
        return f"{self.kind} {self.text}"


def constant(number: Any, dtype: str) -> Value:
    if dtype.startswith("float"):
        return Value("0x" + struct.pack(">d", np.dtype(dtype).type(number)).hex(), dtype)
    return Value(str(bool(number)).lower() if dtype == "bool" else str(int(number)), dtype)


def lane_numbers(numbers: Sequence[int], dtype: str) -> Value:
    element = Value("", dtype).element
    return Value("<" + ", ".join(f"{element} {n}" for n in numbers) + ">", dtype, len(numbers))


class Function:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._block = "entry"

    def emit(self, instruction: str, dtype: str, lanes: int = 0) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(name, dtype, lanes)

    def loop(
        self, count: int, body: Callable[[Value, list[Value]], Any], carried: Sequence[Value] = ()
    ) -> list[Value]:
        """Emit `carried = body(index, carried)` for each index below a count of at least 1."""
        if count == 1:
            return body(constant(0, "int64"), list(carried))
        # From one block to the next, LLVM takes a vector apart unless its lanes are a power of 2.
        lanes = [x.lanes for x in carried]
        padded = [n and 1 << (n - 1).bit_length() for n in lanes]
        starts = constant(0, "int64"), *map(self._resized, carried, padded)
        before = self._block
        self._block = head = f"loop{len(self.lines)}"
        self.lines.append(f"br label %{head}\n{head}:")
        first = len(self.lines)
        index, *values = (self.emit("phi", x.dtype, x.lanes) for x in starts)
        results = body(index, list(map(self._resized, values, lanes))) or []
        results = list(map(self._resized, results, padded))
        following = self.emit(f"add nuw nsw {index}, 1", "int64")
        for line, (start, end) in enumerate(zip(starts, [following, *results], strict=True), first):
            sources = f"[{start.text}, %{before}], [{end.text}, %{self._block}]"
            self.lines[line] += f" {start.kind} {sources}"
        goes_on = self.emit(f"icmp ult {following}, {count}", "bool")
        self._block = f"{head}.end"
        self.lines.append(f"br {goes_on}, label %{head}, label %{self._block}\n{self._block}:")
        return list(map(self._resized, results, lanes))

    def _resized(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        taken = ", ".join(f"i32 {n if n < x.lanes else 'poison'}" for n in range(lanes))
        return self.emit(f"shufflevector {x}, {x}, <{lanes} x i32> <{taken}>", x.dtype, lanes)

    def intrinsic(self, name: str, result: Value | None, *arguments: Value, flag: str = "") -> Any:
        kind = result.kind if result else "void"
        kinds = ", ".join(x.kind for x in arguments)
        self.declarations.add(f"declare {kind} @llvm.{name}({kinds})")
        call = f"call {flag} {kind} @llvm.{name}({', '.join(map(str, arguments))})"
        if result:
            return self.emit(call, result.dtype, result.lanes)
        self.lines.append(call)
        return None

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes or not lanes:
            return x
        if x.text[0] != "%":
            return Value(f"splat ({x})", x.dtype, lanes)
        blank = Value("poison", x.dtype, lanes)
        one = self.emit(f"insertelement {blank}, {x}, i32 0", x.dtype, lanes)
        mask = Value("zeroinitializer", "int32", lanes)
        return self.emit(f"shufflevector {one}, {blank}, {mask}", x.dtype, lanes)

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        return self.emit(f"shufflevector {a}, {b}, {lane_numbers(lanes, 'int32')}", *a[1:])

    def advance(self, pointer: Value, index: Value, step_bytes: int) -> Value:
        if not step_bytes or index.text == "0":
            return pointer
        offset = self.apply("mul", index, step_bytes)
        lanes = pointer.lanes or offset.lanes
        return self.emit(f"getelementptr i8, {pointer}, {offset}", "pointer", lanes)

    def load(self, pointer: Value, dtype: str, lanes: int, step_bytes: int) -> Value:
        """Load elements that are `step_bytes` apart, from one address or from each lane's own."""
        kind = Value("poison", "uint8" if dtype == "bool" else dtype, lanes * bool(step_bytes))
        if pointer.lanes or (kind.lanes and step_bytes != np.dtype(dtype).itemsize):
            kind = kind._replace(lanes=lanes)
            name = f"masked.gather.{kind.suffix}.v{lanes}p0"
            value = self.intrinsic(name, kind, *self._each_lane(pointer, lanes, step_bytes), kind)
        else:
            value = self.emit(f"load {kind.kind}, {pointer}, align 1", *kind[1:])
        return self.cast(value, dtype)

    def store(self, value: Value, pointer: Value, lanes: int, step_bytes: int) -> None:
        value = self.splat(self.cast(value, value.dtype.replace("bool", "uint8")), lanes)
        if lanes and step_bytes != np.dtype(value.dtype).itemsize:
            name = f"masked.scatter.{value.suffix}.v{lanes}p0"
            self.intrinsic(name, None, value, *self._each_lane(pointer, lanes, step_bytes))
        else:
            self.lines.append(f"store {value}, {pointer}, align 1")

    def cast(self, x: Value, dtype: str) -> Value:
        to = x._replace(dtype=dtype)
        if dtype == "bool" != x.dtype:
            return self.apply("ne", x, 0)
        if x.element == to.element:
            return to
        grows = np.dtype(dtype).itemsize >= np.dtype(x.dtype).itemsize
        if x.is_float and not to.is_float:  # a number that does not fit gives any integer
            wide = to._replace(dtype="int32" if to.element in ("i8", "i16") else dtype)
            rounded = self.emit(f"fpto{wide.sign}i {x} to {wide.kind}", *wide[1:])
            return self.cast(self.emit(f"freeze {rounded}", *wide[1:]), dtype)
        if to.is_float:
            how = ("fpext" if grows else "fptrunc") if x.is_float else f"{x.sign}itofp"
        else:
            how = ("sext" if x.sign == "s" else "zext") if grows else "trunc"
        return self.emit(f"{how} {x} to {to.kind}", *to[1:])

    def apply(self, op: str, *operands: Any) -> Value:
        """Emit one of the graph's elementwise operations. Numbers take their neighbour's type."""
        dtype = next(x for x in operands[op == "where" :] if isinstance(x, Value)).dtype
        given = [x if isinstance(x, Value) else constant(x, dtype) for x in operands]
        lanes = max(x.lanes for x in given)
        args = [self.splat(x, lanes) for x in given]
        a = args[0]
        b = args[-1]
        if op == "where":
            return self.emit(f"select {a}, {args[1]}, {b}", dtype, lanes)
        if op in COMPARISONS:
            order = ("u" if op == "ne" else "o") if a.is_float else a.sign * (op[0] == "l")
            return self.emit(f"{'if'[a.is_float]}cmp {order}{op} {a}, {b.text}", "bool", lanes)
        if op in ("max", "min"):  # NaN is kept, for the learner to detect it
            takes_b = self.apply("lt", *(args if op == "max" else args[::-1]))
            if a.is_float and given[1].text[0] == "%":
                takes_b = self.apply("or", takes_b, self.apply("ne", b, b))
            return self.apply("where", takes_b, b, a)
        if op == "relu":
            return self.apply("max", a, 0)
        if op == "relu_grad":
            return self.apply("where", self.apply("le", b, 0), 0, a)
        if op == "neg":
            return self.emit(f"fneg {a}", dtype, lanes) if a.is_float else self.apply("sub", 0, a)
        if op == "abs" and not a.is_float:
            return self.apply("where", self.apply("lt", a, 0), self.apply("neg", a), a)
        if op in ("exp", "log", "tanh") and dtype == "float32":
            return getattr(self, f"_{op}")(a)  # libm's would take a call for each lane
        if op in (*FLOAT_FUNCTIONS, "abs", "pow"):
            return self.intrinsic(f"{op.replace('abs', 'fabs')}.{a.suffix}", a, *args)
        if a.is_float:
            return self.emit(f"f{op} contract {a}, {b.text}", dtype, lanes)
        if op == "div" and not (given[1].text.isdigit() and int(given[1].text)):
            # The CPU traps on a divisor of 0, and on -1 if the quotient overflows.
            is_minus_one = self.apply("and", self.apply("eq", b, -1), a.sign == "s")
            a = self.apply("where", is_minus_one, self.apply("neg", a), a)
            b = self.apply("where", self.apply("or", is_minus_one, self.apply("eq", b, 0)), 1, b)
        most = int(a.element[1:]) - 1
        if op == "shift" and not (given[1].text.isdigit() and int(given[1].text) <= most):
            is_far = self.apply("or", self.apply("lt", b, 0), self.apply("lt", most, b))
            sign_bits = self.apply("neg", self.cast(self.apply("lt", a, 0), dtype))
            a = self.apply("where", is_far, sign_bits, a)
            b = self.apply("where", is_far, 0, b)
        names = {"div": f"{a.sign}div", "shift": "ashr" if a.sign == "s" else "lshr"}
        name = "or" if (op, dtype) == ("add", "bool") else names.get(op, op)
        return self.emit(f"{name} {a}, {b.text}", dtype, lanes)

    def reduce_lanes(self, op: str, x: Value) -> Value:
        """Combine a vector's lanes by `add`, `max` or `min`."""
        if not x.lanes:
            return x
        scalar = x._replace(lanes=0)
        if not x.is_float:
            name = x.sign + op if op != "add" else "or" if x.dtype == "bool" else op
            return self.intrinsic(f"vector.reduce.{name}.{x.suffix}", scalar, x)
        if op != "add":
            return self.intrinsic(f"vector.reduce.f{op}imum.{x.suffix}", scalar, x)
        start = constant(-0.0, x.dtype)
        return self.intrinsic(f"vector.reduce.fadd.{x.suffix}", scalar, start, x, flag="reassoc")

    def _each_lane(self, pointer: Value, lanes: int, step_bytes: int) -> tuple[Value, Value]:
        pointers = self.advance(pointer, lane_numbers(range(lanes), "int64"), step_bytes)
        return pointers, self.splat(constant(True, "bool"), lanes)

    def _bits_as(self, x: Value, dtype: str) -> Value:
        return self.emit(f"bitcast {x} to {x._replace(dtype=dtype).kind}", dtype, x.lanes)

    def _polynomial(self, coefficients: Sequence[float], x: Value) -> Value:
        total: Any = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = self.apply("add", self.apply("mul", x, total), coefficient)
        return total

    def _tanh(self, x: Value) -> Value:
        x = self.apply("max", self.apply("min", x, _TANH_LIMIT), -_TANH_LIMIT)
        square = self.apply("mul", x, x)
        above = self.apply("mul", x, self._polynomial(_TANH_P, square))
        ratio = self.apply("div", above, self._polynomial(_TANH_Q, square))
        return self.apply("max", self.apply("min", ratio, 1), -1)

    def _exp(self, x: Value) -> Value:
        """Emit exp(x), as a power of two times a series in the remainder."""
        apply = self.apply
        low, high = _EXP_RANGE
        power = apply("floor", apply("add", apply("mul", x, 1 / math.log(2)), 0.5))
        rest = x
        for part in _LOG_2:
            rest = apply("add", apply("mul", power, -part), rest)
        bits = apply("mul", apply("add", self.cast(power, "int32"), 127), 1 << _MANTISSA_BITS)
        result = apply("mul", self._bits_as(bits, "float32"), self._polynomial(_EXP_SERIES, rest))
        result = apply("where", apply("lt", x, low), 0, result)
        return apply("where", apply("lt", high, x), math.inf, result)

    def _log(self, x: Value) -> Value:
        """Emit log(x), as the exponent's logarithm plus a series in the mantissa."""
        apply = self.apply
        is_subnormal = apply("lt", x, 2.0**-126)
        bits = self._bits_as(apply("where", is_subnormal, apply("mul", x, 2.0**24), x), "int32")
        power = apply("shift", apply("sub", bits, _SQRT_HALF_BITS), _MANTISSA_BITS)
        bits = apply("sub", bits, apply("mul", power, 1 << _MANTISSA_BITS))
        power = apply("where", is_subnormal, apply("sub", power, 24), power)
        mantissa = self._bits_as(bits, "float32")
        ratio = apply("div", apply("sub", mantissa, 1), apply("add", mantissa, 1))
        series = apply("mul", ratio, self._polynomial(_ATANH_SERIES, apply("mul", ratio, ratio)))
        result = apply("add", apply("mul", self.cast(power, "float32"), math.log(2)), series)
        result = apply("where", apply("lt", x, math.inf), result, x)
        result = apply("where", apply("lt", x, 0), math.nan, result)
        return apply("where", apply("eq", x, 0), -math.inf, result)
