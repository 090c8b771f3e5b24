"""The `rollcast devices` command: lists the CPU, CUDA and OpenCL devices."""

import platform
from argparse import Namespace

import psutil

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import find_devices
from rollcast.runtime.machine import usable_cores


def run(_arguments: Namespace) -> int:
    memory = psutil.virtual_memory().total
    print(f"{'cpu':<10}{platform.machine()}, {len(usable_cores())} cores, {memory / 1e9:.1f} GB")
    for family in ("cuda", "opencl"):
        try:
            for device in find_devices(family):
                print(
                    f"{device.name:<10}{device.model} ({device.kind}), {device.memory / 1e9:.1f} GB"
                )
                if device.problem:
                    print(f"{'':<10}It cannot be used. {device.problem}")
        except DeviceError as absence:
            print(f"{family:<10}{absence}")
    return 0
