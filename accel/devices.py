"""Finds and chooses devices, and loads their backends. A device's library is imported on use."""

import importlib.util
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from rollcast.accel.backend import Backend, Device, DeviceError


def _parse_device_name(text: str) -> str:
    text = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|(cuda|opencl)(:\d{1,4})?", text, re.A):
        raise DeviceError(f"{text!r:.40} is not a device. Use auto, cpu, cuda[:N] or opencl[:N].")
    return text


DeviceName = Annotated[str, AfterValidator(_parse_device_name)]


def find_devices(family: str) -> list[Device]:
    """List the `cuda` or `opencl` devices. If there are none, raise with the reason."""
    return _cuda_devices() if family == "cuda" else _opencl_devices()


def choose_device(wanted: str, heavy: bool, local_rank: int = 0, binary: bool = False) -> str:
    """Resolve a user's device setting to `cpu`, `cuda:N` or `opencl:N`.

    `auto` takes a GPU only for a `heavy` agent. `local_rank` is the rank's number on its machine,
    which spreads ranks over the devices. `binary` says that the device must run a bitstream.
    """
    wanted = _parse_device_name(wanted)
    if wanted == "auto" and not binary:
        if not heavy:  # a small dense network runs on the CPU faster than it is copied to a GPU
            return "cpu"
        try:
            return choose_device("cuda", heavy, local_rank)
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
            choices = ", ".join(f"{device.name} ({device.model})" for device in devices)
            raise DeviceError(f"There is no device {wanted}. Choose from {choices}.")
        return devices[int(number)].name
    # An FPGA runs only prebuilt binaries. For kernels built from source, a GPU is best.
    for kind in ("accelerator", "gpu", "cpu") if binary else ("gpu", "cpu"):
        if candidates := [device for device in devices if device.kind == kind]:
            # Another driver may offer the same hardware again.
            candidates = [device for device in candidates if device.driver == candidates[0].driver]
            return candidates[local_rank % len(candidates)].name
    return devices[0].name


def load_backend(
    device: str = "cpu", *, threads: int = 1, learns: bool = True, bitstream: str | None = None
) -> Backend:
    """Return the backend for a name from `choose_device`. Kernels compile on their first use."""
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
    if bitstream:
        return BitstreamBackend(runtime, Path(bitstream))
    return PortableBackend(runtime, learns)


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
    except cl.Error:  # PyOpenCL raises when there is no platform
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
