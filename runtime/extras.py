"""The optional packages, and how one that is missing gets installed."""

import importlib.util
import inspect
import os
import shlex
import subprocess
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from rollcast.runtime.errors import RollcastError

EXTRAS = {
    "box2d": (["Box2D"], ["gymnasium[box2d]"]),
    "llvm": (["llvmlite"], ["llvmlite>=0.45"]),
    "minari": (["minari", "h5py"], ["minari[hdf5]>=0.6"]),
    "minatar": (["minatar"], ["minatar>=1.0.15"]),
    "minigrid": (["minigrid"], ["minigrid>=3"]),
    "mlflow": (["mlflow"], ["mlflow-skinny>=3", "alembic", "sqlalchemy"]),
    "mpe": (["mpe2"], ["mpe2>=1.2"]),
    "mujoco": (["mujoco", "imageio"], ["gymnasium[mujoco]"]),
    "onnx": (["onnx", "onnxscript"], ["onnx>=1.17", "onnxscript>=0.3"]),
    "opencl": (["pyopencl"], ["pyopencl[pocl]>=2025.1"]),
    "pettingzoo": (["pettingzoo"], ["pettingzoo>=1.28"]),
    "robotics": (["gymnasium_robotics"], ["gymnasium-robotics>=1.4"]),
    "tune": (["optuna"], ["optuna>=4"]),
    "wandb": (["wandb"], ["wandb>=0.19"]),
}
"""Each extra's modules, and its requirements as `pyproject.toml` has them."""


def install_command(extra: str) -> str:
    """Return the command that installs an extra for this Python. One that uv made has no pip."""
    requirements = EXTRAS[extra][1]
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirements])


def require(extra: str, user: str) -> None:
    """Raise unless an extra is installed. `user` is what needs it, to begin the message."""
    for module in EXTRAS[extra][0]:
        if not importlib.util.find_spec(module):
            raise RollcastError(
                f"{user} needs the package {module}. Install it with:\n  {install_command(extra)}"
            )


class _Installer:
    """The last finder of imports. It has `scripts/setup` install what is missing."""

    def __init__(self, setup: str) -> None:
        self._setup = setup
        self._parts = {
            module: extra for extra, (modules, _) in EXTRAS.items() for module in modules
        }
        self._parts["torch"] = "torch"

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._parts or _is_imported_by_library():
            return None
        subprocess.run([self._setup, self._parts.pop(name)], stdin=subprocess.DEVNULL)
        importlib.invalidate_caches()
        return PathFinder.find_spec(name)


def _is_imported_by_library() -> bool:
    """Libraries look for many packages that they can do without."""
    files = (frame.filename for frame in inspect.stack(0))
    importer = next(x for x in files if "importlib" not in x and x != __file__)
    return importer.startswith(sys.prefix + os.sep)


def install_on_demand() -> None:
    """Under `scripts/rollcast`, have torch and each extra installed when it is first needed."""
    if setup := os.environ.get("ROLLCAST_SETUP"):
        sys.meta_path.append(_Installer(setup))
