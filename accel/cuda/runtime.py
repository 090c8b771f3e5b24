"""Compiles emitted kernels with NVRTC, and launches them on torch's stream and tensors."""

import time
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

from rollcast.accel.backend import DeviceError
from rollcast.accel.portable.runtime import Buffer, Function, Runtime
from rollcast.runtime.ownership import undo_on_return


def architecture_for(capability: int) -> str:
    """Return what to compile for. A GPU that NVRTC does not know gets PTX for an earlier one."""
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    earlier = [number for number in known if number < capability]
    return f"sm_{capability}" if capability in known or not earlier else f"compute_{max(earlier)}"


def compile_kernels(source: str, architecture: str) -> bytes:
    """Return the cubin for a name such as sm_90, or the PTX for compute_90. This needs no GPU."""
    get_size, get_code = (
        (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        if architecture.startswith("sm_")
        else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    )
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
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
            slots.view(np.int32)[2 * index] = argument
    return slots, np.uint64(slots.ctypes.data) + 8 * np.arange(len(slots), dtype=np.uint64)


class CudaRuntime(Runtime):
    """Copies through pinned buffers, which torch pools. Copies to the device are asynchronous.

    Its `times` are the host's. For a copy in, that is only staging and queueing it.
    """

    def __init__(self, number: int) -> None:
        super().__init__(f"cuda:{number}", "copy in", "copy out")
        self.device = torch.device(self.name)
        undo_on_return(torch.cuda.set_device, torch.cuda.current_device())
        torch.cuda.set_device(self.device)
        torch.zeros(1, device=self.device)  # makes torch's context the current one

    def allocate(self, size: int) -> Buffer:
        return torch.empty(max(1, size), dtype=torch.uint8, device=self.device)

    def write(self, buffer: Buffer, array: np.ndarray, offset: int = 0) -> None:
        started = time.perf_counter()
        staged = torch.empty(array.nbytes, dtype=torch.uint8, pin_memory=True)
        staged.numpy()[:] = array.reshape(-1).view(np.uint8)
        buffer[offset : offset + array.nbytes].copy_(staged, non_blocking=True)
        self.times["copy in"] += time.perf_counter() - started

    def read(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        # Wait here, so that earlier kernels are not timed as part of the copy.
        torch.cuda.current_stream(self.device).synchronize()
        started = time.perf_counter()
        staged = torch.empty(out.nbytes, dtype=torch.uint8, pin_memory=True)
        staged.copy_(buffer[offset : offset + out.nbytes])
        out.reshape(-1).view(np.uint8)[:] = staged.numpy()
        self.times["copy out"] += time.perf_counter() - started

    def build(self, source: str) -> Any:
        torch.cuda.set_device(self.device)
        major, minor = torch.cuda.get_device_capability(self.device)
        code = np.frombuffer(compile_kernels(source, architecture_for(10 * major + minor)), "u1")
        return _checked(driver.cuModuleLoadData(code.ctypes.data))[0]

    def function_of(self, module: Any, name: str) -> Function:
        return _checked(driver.cuModuleGetFunction(module, name.encode()))[0]

    def launch(self, function: Function, groups: int, group_size: int, *arguments: Any) -> None:
        torch.cuda.set_device(self.device)  # a rank may learn on one GPU and replay on another
        _slots, pointers = pack_arguments(arguments)  # the slots must outlive the launch call
        stream = driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        shape = groups, 1, 1, group_size, 1, 1
        _checked(driver.cuLaunchKernel(function, *shape, 0, stream, pointers.ctypes.data, 0))


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Raise if a CUDA call's status is an error, and otherwise return its other results."""
    if result[0].value:
        raise DeviceError(f"CUDA failed with {result[0].name}. Check the driver, or use cpu.")
    return result[1:]
