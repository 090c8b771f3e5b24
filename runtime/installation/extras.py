"""The optional packages, and how one that is missing gets installed."""

import importlib.util
import os
import shlex
import subprocess
import sys

from rollcast.runtime.errors import RollcastError

_POCL = "pocl-binary-distribution>=3; sys_platform == 'linux' and platform_machine == 'x86_64'"
EXTRAS = {
    "box2d": (["Box2D"], ["gymnasium[box2d]"]),
    "envpool": (["envpool"], ["envpool>=1.2.7"]),
    "gymnax": (["gymnax"], ["gymnax>=0.0.9"]),
    "llvm": (["llvmlite"], ["llvmlite>=0.50"]),
    "minari": (["minari", "h5py"], ["minari[hdf5]>=0.6"]),
    "minatar": (["minatar"], ["minatar>=1.0.15"]),
    "minigrid": (["minigrid"], ["minigrid>=3.1"]),
    "mlflow": (["mlflow"], ["mlflow-skinny>=3.7", "alembic>=1.13", "sqlalchemy>=2"]),
    "mpe": (["mpe2"], ["mpe2>=1.2"]),
    "mujoco": (["mujoco", "imageio"], ["gymnasium[mujoco]"]),
    "onnx": (["onnx", "onnxscript"], ["onnx>=1.17", "onnxscript>=0.7"]),
    "opencl": (["pyopencl"], ["pyopencl>=2025.1", _POCL]),
    "pettingzoo": (["pettingzoo"], ["pettingzoo>=1.28"]),
    "popgym": (["popgym"], ["popgym>=1.0.7"]),
    "robotics": (["gymnasium_robotics"], ["gymnasium-robotics>=1.4"]),
    "tables": (["pandas", "pyarrow"], ["pandas>=3", "pyarrow>=18"]),
    "tune": (["optuna"], ["optuna>=4"]),
    "wandb": (["wandb"], ["wandb>=0.21"]),
}
"""Each extra's modules, and its requirements as `pyproject.toml` has them.

Some have no marker here, so that where there is no wheel the installer says why.
"""


def install_command(extra: str) -> str:
    """Return the pip or uv command that installs an extra for this Python."""
    requirements = EXTRAS[extra][1]
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirements])


def require(extra: str, user: str) -> None:
    """Raise unless an extra is installed, or `scripts/rollcast` can install it now.

    `user` is what needs it, to begin the message.
    """

    def missing() -> list[str]:
        return [module for module in EXTRAS[extra][0] if not importlib.util.find_spec(module)]

    if missing() and (setup := os.environ.get("ROLLCAST_SETUP")):
        subprocess.run([setup, extra], stdin=subprocess.DEVNULL)
        importlib.invalidate_caches()
    if modules := missing():
        raise RollcastError(
            f"{user} needs the package {modules[0]}. Install it with:\n  {install_command(extra)}"
        )
