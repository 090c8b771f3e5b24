"""Compiles kernels for this CPU, each once in a process."""

import threading
from collections.abc import Iterable
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from rollcast.accel.cpu.code.loops import Loops, Vectors, emit_loops

_addresses: dict[Loops, int] = {}
_numbers = count()
_lock = threading.Lock()


def vectors_for(triple: str, features: str) -> Vectors:
    flags = features.split(",")
    if "+avx512f" in flags:
        return Vectors(16, 4)
    if "+avx" in flags:
        return Vectors(8, 2)
    return Vectors(4, 4 if triple.startswith(("aarch64", "arm64")) else 2)


def addresses_of(kernels: Iterable[Loops]) -> dict[Loops, int]:
    """Return a table that has the address of each kernel's function."""
    with _lock:
        engine, vectors = _engine()
        new = [loops for loops in dict.fromkeys(kernels) if loops not in _addresses]
        names = [f"kernel{next(_numbers)}" for _ in new]
        if new:
            text = module_text(dict(zip(names, new, strict=True)), vectors)
            engine.add_module(llvm.parse_assembly(text))
            engine.finalize_object()
            _addresses.update(zip(new, map(engine.get_function_address, names), strict=True))
        return _addresses


def module_text(kernels: dict[str, Loops], vectors: Vectors) -> str:
    parts = []
    declarations: set[str] = set()
    for name, loops in kernels.items():
        function = emit_loops(loops, vectors)
        declarations |= function.declarations
        body = "\n".join(function.lines)
        parts.append(f"define void @{name}(ptr %args) nounwind {{\nentry:\n{body}\nret void\n}}")
    return "\n".join([*parts, *sorted(declarations)])


@cache
def _engine() -> tuple[Any, Vectors]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    return engine, vectors_for(target.triple, features)
