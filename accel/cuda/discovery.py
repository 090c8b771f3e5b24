"""Lists the GPUs that torch sees, and says why any of them cannot be used."""

import re
from pathlib import Path

import torch

from rollcast.accel.backend import Device, DeviceError, NoDeviceError

_DRIVER_FILE = Path("/dev/nvidiactl")
"""A file that exists where NVIDIA's driver is loaded."""
_NO_GPU = "no NVIDIA driver", "No CUDA GPUs"
"""The words in torch's errors on a machine that simply has no GPU."""


def list_gpus() -> list[Device]:
    """Return every GPU that torch sees. If there are none, raise with the reason."""
    if not torch.cuda.is_available():
        raise _why_unavailable()
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        Device(
            f"cuda:{n}",
            "gpu",
            card.name,
            card.total_memory,
            problem=_why_unusable(10 * card.major + card.minor),
        )
        for n, card in enumerate(cards)
    ]


def runs_on(target: str, capability: int) -> bool:
    """Return whether code for a target such as `sm_86` runs on a GPU of a capability such as 89.

    Machine code (`sm_`) runs on later GPUs of the same major version, and PTX (`compute_`) on all
    later ones. The suffix `f` limits either to that major version, and `a` to that one capability.
    """
    kind, version = target.split("_")[:2]
    built_for = int(version.rstrip("af"))
    if version.endswith("a"):
        return capability == built_for
    is_portable = kind == "compute" and not version.endswith("f")
    return capability >= built_for and (is_portable or capability // 10 == built_for // 10)


def _why_unusable(capability: int) -> str:
    if torch.version.hip:
        return (
            f"torch {torch.__version__} is built for AMD's ROCm, and the cuda backend needs an "
            "NVIDIA GPU. Use opencl or cpu."
        )
    targets = torch.cuda.get_arch_list()
    if not targets or any(runs_on(target, capability) for target in targets):
        return ""
    return (
        f"It is sm_{capability}, and torch {torch.__version__} has kernels only for "
        f"{', '.join(targets)}. Install a build of torch that has them for this GPU, or use cpu."
    )


def _why_unavailable() -> DeviceError:
    ours = f"torch {torch.__version__}"
    if not torch.version.cuda:
        kind = DeviceError if _DRIVER_FILE.exists() else NoDeviceError
        return kind(
            f"There is no CUDA device: {ours} was built without CUDA. Install a build that has "
            "it, or use cpu."
        )
    try:
        torch.cuda.init()  # unlike `is_available`, it raises with the cause
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if too_old := re.search(r"too old \(found version (\d+)\)", cause):
            major, minor = divmod(int(too_old[1]) // 10, 100)
            return DeviceError(
                f"The NVIDIA driver is too old: it supports CUDA {major}.{minor}, and {ours} is "
                f"built for {torch.version.cuda}. Update the driver, install a build of torch for "
                f"CUDA {major}.{minor}, or use cpu."
            )
        if not any(words in cause for words in _NO_GPU):
            return DeviceError(f"CUDA cannot start: {cause.rstrip('.')}. Mend that, or use cpu.")
    return NoDeviceError(
        f"There is no CUDA device: no GPU is visible to {ours}. Check the driver and "
        "CUDA_VISIBLE_DEVICES, or use cpu."
    )
