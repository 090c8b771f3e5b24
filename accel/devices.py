"""Which devices there are, and the backend for each. Libraries load only when asked for."""

import importlib.util
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from rollcast.accel.backend import Backend, DeviceError


def _checked(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|(cuda|opencl)(:\d{1,4})?", text := text.strip().lower(), re.A):
        raise DeviceError(f"{text!r:.40} is not a device. Use auto, cpu, cuda[:N] or opencl[:N].")
    return text


DeviceName = Annotated[str, AfterValidator(_checked)]


class Device(NamedTuple):
    name: str
    """As a user types it."""
    kind: str
    model: str
    memory: int
    handle: Any = None
    driver: Any = None


def find_devices(family: str) -> list[Device]:
    """Raise, with the reason, if there is none of `cuda` or `opencl`."""
    return _cuda_devices() if family == "cuda" else _opencl_devices()


def choose_device(wanted: str, heavy: bool, neighbour: int = 0, binary: bool = False) -> str:
    """Return `cpu`, `cuda:N` or `opencl:N`. Ranks on one machine, by `neighbour`, take turns."""
    if (wanted := _checked(wanted)) == "auto" and not binary:
        try:  # a small dense network is quicker on the CPU than its copies to a GPU would be
            return choose_device("cuda", heavy, neighbour) if heavy else "cpu"
        except DeviceError:
            return "cpu"
    family, _, number = ("opencl" if wanted == "auto" else wanted).partition(":")
    if binary and family != "opencl":
        raise DeviceError(f"A bitstream needs layout.inference=opencl, not {wanted}.")
    if family == "cpu":
        return family
    devices = find_devices(family)
    if number:
        if int(number) >= len(devices):
            here = ", ".join(f"{device.name} ({device.model})" for device in devices)
            raise DeviceError(f"There is no device {wanted}. Choose from {here}.")
        return devices[int(number)].name
    # An FPGA runs only binaries, and a GPU is the best at kernels that are built here.
    for kind in ("accelerator", "gpu", "cpu") if binary else ("gpu", "cpu"):
        if best := [device for device in devices if device.kind == kind]:
            # Another driver may offer the same hardware again.
            best = [device for device in best if device.driver == best[0].driver]
            return best[neighbour % len(best)].name
    return devices[0].name


def load_backend(
    device: str = "cpu", *, threads: int = 1, learns: bool = True, bitstream: str | None = None
) -> Backend:
    """`device` is one that `choose_device` gave. Kernels are compiled on their first use ever."""
    family, _, number = device.partition(":")
    if family == "cpu":
        from rollcast.accel.cpu.backend import CpuBackend

        return CpuBackend(threads)
    if family == "cuda":
        from rollcast.accel.cuda.backend import CudaBackend

        return CudaBackend(int(number), learns)
    from rollcast.accel.opencl.bitstream import BitstreamBackend
    from rollcast.accel.opencl.runtime import OpenClRuntime
    from rollcast.accel.portable.backend import PortableBackend

    runtime = OpenClRuntime(_opencl_devices()[int(number)])
    return (
        BitstreamBackend(runtime, Path(bitstream))
        if bitstream
        else PortableBackend(runtime, learns)
    )


def _cuda_devices() -> list[Device]:
    import torch

    if not torch.cuda.is_available():
        why = "no GPU is visible to it" if torch.version.cuda else "it was built without CUDA"
        raise DeviceError(
            f"There is no CUDA device: torch is {torch.__version__}, and {why}. Check the driver "
            "and CUDA_VISIBLE_DEVICES, or use cpu."
        )
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        Device(f"cuda:{n}", "gpu", card.name, card.total_memory) for n, card in enumerate(cards)
    ]


def _opencl_devices() -> list[Device]:
    if not importlib.util.find_spec("pyopencl"):
        raise DeviceError("OpenCL needs PyOpenCL. Install it with `pip install 'pyopencl[pocl]'`.")
    import pyopencl as cl

    kinds = {cl.device_type.GPU: "gpu", cl.device_type.CPU: "cpu"}
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:  # how it says that there is no platform
        found = []
    if not found:
        raise DeviceError(
            "There is no OpenCL device. Install its vendor's driver, or for one on the CPU, "
            "`pip install 'pyopencl[pocl]'`."
        )
    return [
        Device(
            f"opencl:{n}",
            next((name for flag, name in kinds.items() if device.type & flag), "accelerator"),
            f"{device.name.strip()}, {device.platform.name.strip()}",
            device.global_mem_size,
            device,
            device.platform,
        )
        for n, device in enumerate(found)
    ]
