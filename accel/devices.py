"""Finds and chooses devices, and loads their backends. A device's library is imported on use."""

import importlib.util
import logging
import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from rollcast.accel.backend import Backend, Device, DeviceError, NoDeviceError
from rollcast.runtime.installation.extras import install_command
from rollcast.runtime.ownership import undo_on_return

log = logging.getLogger(__name__)
_warned: set[str] = set()


def _parse_device_name(text: str) -> str:
    text = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|(cuda|opencl)(:\d{1,4})?", text, re.A):
        raise DeviceError(f"{text!r:.40} is not a device. Use auto, cpu, cuda[:N] or opencl[:N].")
    return text


DeviceName = Annotated[str, AfterValidator(_parse_device_name)]


def find_devices(family: str) -> list[Device]:
    """List the `cuda` or `opencl` devices. Raise with the reason if there are none.

    The list includes those that have a `problem`, so that numbers match the driver's.
    """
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
        except NoDeviceError:
            return "cpu"
        except DeviceError as error:
            warn_once(f"Using the CPU. {error}", local_rank)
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
        devices = [devices[int(number)]]
    devices = _usable(devices, local_rank)
    # An FPGA runs only prebuilt binaries. For kernels built from source, a GPU is best.
    for kind in ("accelerator", "gpu", "cpu") if binary else ("gpu", "cpu"):
        if candidates := [device for device in devices if device.kind == kind]:
            # Another driver may offer the same hardware again.
            candidates = [device for device in candidates if device.driver == candidates[0].driver]
            return candidates[local_rank % len(candidates)].name
    return devices[0].name


def _usable(devices: list[Device], local_rank: int) -> list[Device]:
    """Return the devices that can be used, and warn of the others. Raise if there are none."""
    refusals = "\n".join(device.refusal for device in devices if device.problem)
    usable = [device for device in devices if not device.problem]
    if not usable:
        raise DeviceError(refusals)
    if refusals:
        warn_once(refusals, local_rank)
    return usable


def warn_once(text: str, local_rank: int) -> None:
    """Warn once on each machine, though each of its ranks chooses several devices."""
    if local_rank == 0 and text not in _warned:
        _warned.add(text)
        log.warning(text)


def load_backend(
    device: str = "cpu", *, threads: int = 1, learns: bool = True, bitstream: str | None = None
) -> Backend:
    """Return the backend for a name from `choose_device`."""
    family, _, number = device.partition(":")
    if family == "cpu":
        if "KMP_DUPLICATE_LIB_OK" not in os.environ:  # importing threadpoolctl sets it
            undo_on_return(os.environ.pop, "KMP_DUPLICATE_LIB_OK", None)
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
        return BitstreamBackend(runtime, Path(bitstream), load_backend(threads=threads))
    return PortableBackend(runtime, learns)


def _cuda_devices() -> list[Device]:
    from rollcast.accel.cuda.discovery import list_gpus

    return list_gpus()


def _opencl_devices() -> list[Device]:
    if not importlib.util.find_spec("pyopencl"):
        raise DeviceError(f"OpenCL needs PyOpenCL. Install it with `{install_command('opencl')}`.")
    import pyopencl as cl

    kinds = {cl.device_type.GPU: "gpu", cl.device_type.CPU: "cpu"}
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:  # PyOpenCL raises when there is no platform
        found = []
    if not found:
        raise NoDeviceError(
            "There is no OpenCL device. Install its vendor's driver, or for one on the CPU, "
            f"`{install_command('opencl')}`."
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
