"""The system packages that some tests need, by their Debian names, and how to look for each."""

import os
import shutil
from functools import cache
from pathlib import Path

_INCLUDE_FOLDERS = "/usr/include", "/usr/local/include", *os.environ.get("CPATH", "").split(":")


def _programs(*names):
    return lambda: all(map(shutil.which, names))


def _header(pattern):
    return lambda: any(any(Path(folder).glob(pattern)) for folder in _INCLUDE_FOLDERS if folder)


PACKAGES = {
    "chromium": lambda: shutil.which("chromium") or shutil.which("chromium-browser"),
    "clang": _programs("clang"),
    "cmake": _programs("cmake"),
    "cppzmq-dev": _header("zmq.hpp"),
    "csmith": _programs("csmith"),
    "g++": _programs("g++"),
    "git": _programs("git"),
    "iproute2": _programs("ip"),
    "libcsmith-dev": _header("csmith*/csmith.h"),
    "libmsgpack-cxx-dev": _header("msgpack.hpp"),
    "llvm": _programs("opt", "llvm-stress"),
    "make": _programs("make"),
    "munge": _programs("munged"),
    "nlohmann-json3-dev": _header("nlohmann/json.hpp"),
    "openmpi-bin": _programs("mpirun.openmpi"),
    "pocl-opencl-icd": lambda: any(Path("/etc/OpenCL/vendors").glob("*.icd")),
    "slurm-wlm": _programs("slurmctld", "slurmd", "sbatch"),
}


@cache
def is_installed(package):
    return bool(PACKAGES[package]())
