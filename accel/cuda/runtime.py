"""Compiles the portable kernels with NVRTC, and launches them on torch's stream and tensors."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

from rollcast.accel.backend import DeviceError
from rollcast.accel.cuda.memory import TorchMemory
from rollcast.accel.portable.runtime import SOURCE, Runtime
from rollcast.runtime.ownership import undo_on_return


def architecture_for(capability: int) -> str:
    """Return what to compile for. A GPU that NVRTC does not know gets PTX for an earlier one."""
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    earlier = [number for number in known if number < capability]
    return f"sm_{capability}" if capability in known or not earlier else f"compute_{max(earlier)}"


def compile_kernels(architecture: str) -> bytes:
    """Return the cubin for a name such as sm_90, or the PTX for compute_90. This needs no GPU."""
    get_size, get_code = (
        (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        if architecture.startswith("sm_")
        else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    )
    (program,) = _checked(nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), b"kernels.cu", 0, [], []))
    try:
        option = f"--gpu-architecture={architecture}".encode()
        if nvrtc.nvrtcCompileProgram(program, 1, [option])[0].value:
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise DeviceError(f"The kernels do not compile for {architecture}:\n{log.decode()}")
        code = bytearray(*_checked(get_size(program)))
        _checked(get_code(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def pack_arguments(arguments: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return an 8-byte slot for each argument, and the pointers to them that a launch takes."""
    slots = np.zeros(len(arguments), np.uint64)
    for index, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            slots[index] = argument.data_ptr()
        else:
            slots.view(np.int32 if type(argument) is int else np.float32)[2 * index] = argument
    return slots, np.uint64(slots.ctypes.data) + 8 * np.arange(len(slots), dtype=np.uint64)


class CudaRuntime(TorchMemory, Runtime):
    def __init__(self, number: int) -> None:
        super().__init__(f"cuda:{number}")
        self._kernels: dict[str, Any] = {}
        undo_on_return(torch.cuda.set_device, torch.cuda.current_device())
        torch.cuda.set_device(self.device)
        torch.zeros(1, device=self.device)  # makes torch's context the current one

    def launch(
        self, kernel: str, groups: tuple[int, int], lanes: tuple[int, int], *arguments: Any
    ) -> None:
        torch.cuda.set_device(self.device)  # a rank may learn on one GPU and replay on another
        if kernel not in self._kernels:
            (self._kernels[kernel],) = _checked(
                driver.cuModuleGetFunction(self._module, kernel.encode())
            )
        _slots, pointers = pack_arguments(arguments)  # the slots must outlive the launch call
        stream = driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        shape = *groups, 1, *lanes, 1
        _checked(
            driver.cuLaunchKernel(self._kernels[kernel], *shape, 0, stream, pointers.ctypes.data, 0)
        )

    @cached_property
    def _module(self) -> Any:
        major, minor = torch.cuda.get_device_capability(self.device)
        code = np.frombuffer(compile_kernels(architecture_for(10 * major + minor)), np.uint8)
        return _checked(driver.cuModuleLoadData(code.ctypes.data))[0]


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Raise if a CUDA call's status is an error, and otherwise return its other results."""
    if result[0].value:
        raise DeviceError(f"CUDA failed with {result[0].name}. Check the driver, or use cpu.")
    return result[1:]
