"""The child process that runs passes in the LLVM that `opt` uses, through its C API.

It keeps nothing between requests. Each pass starts from bitcode in a new context, so its result
depends on those bytes alone, and `opt` gives the same. An abort ends only this process.
"""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_void_p, string_at
from functools import cache
from typing import Any

from rollcast.envserver.envs.llvm import features
from rollcast.envserver.envs.llvm.passes import OPTIONS
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import Channel, run_child, set_watchdog

_TARGETS = "X86", "AArch64", "ARM", "PowerPC", "RISCV", "SystemZ", "WebAssembly"


class _Pointer(c_void_p):
    """A pointer that ctypes returns whole. A plain `c_void_p` becomes an int, passed as 32 bits."""


class Llvm:
    """LLVM's shared library."""

    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        for target in _TARGETS:
            for part in ("TargetInfo", "Target", "TargetMC"):
                getattr(self._library, f"LLVMInitialize{target}{part}", lambda: None)()
        words = [word.encode() for word in ("opt", *OPTIONS)]
        self._call("ParseCommandLineOptions", len(words), (c_char_p * len(words))(*words), None)
        self._options = self._call("CreatePassBuilderOptions")
        self._machine = cache(self._make_machine)

    def run(self, bitcode: bytes, pipeline: str) -> tuple[bytes, str | None]:
        """Return the bitcode after `pipeline`, and its text unless the pipeline changed nothing."""
        call = self._call
        context = call("ContextCreate")
        call("ContextSetDiscardValueNames", context, 1)
        module = _Pointer()
        source = call("CreateMemoryBufferWithMemoryRange", bitcode, c_size_t(len(bitcode)), b"", 0)
        call("ParseBitcodeInContext2", context, source, byref(module))  # it exits on an error
        if pipeline:
            machine = self._machine(string_at(call("GetTarget", module)))
            if error := call("RunPasses", module, pipeline.encode(), machine, self._options):
                raise RollcastError(string_at(call("GetErrorMessage", error)).decode())
        written = call("WriteBitcodeToMemoryBuffer", module)
        result = string_at(call("GetBufferStart", written), call("GetBufferSize", written).value)
        text = None
        if result != bitcode or not pipeline:
            printed = call("PrintModuleToString", module)
            text = string_at(printed).decode(errors="replace")
            call("DisposeMessage", printed)
        call("DisposeMemoryBuffer", written)
        call("DisposeMemoryBuffer", source)
        call("ContextDispose", context)
        return result, text

    def _make_machine(self, triple: bytes) -> Any:
        """Return the target whose costs the passes weigh, or null if there is none."""
        target = _Pointer()
        self._call("GetTargetFromTriple", triple, byref(target), None)
        return target and self._call("CreateTargetMachine", target, triple, b"", b"", 0, 0, 0)

    def _call(self, name: str, *arguments: Any) -> Any:
        function = getattr(self._library, f"LLVM{name}")
        function.restype = _Pointer
        return function(*arguments)


def main(spec: dict[str, Any], parent: Channel) -> None:
    """Run each request's pipeline, and reply with the new module and its features, if any."""
    observe = features.autophase if spec["features"] == "autophase" else features.instcount
    llvm = Llvm(spec["library"])
    while True:
        request = parent.receive(None)
        set_watchdog(spec["timeout_s"])
        module, text = llvm.run(**request)
        set_watchdog(0)
        parent.send({"module": module, "features": observe(features.bodies(text))} if text else {})


if __name__ == "__main__":
    run_child(main)
