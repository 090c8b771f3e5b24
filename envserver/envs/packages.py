"""Environments that optional packages provide. Their ids work with no package in front."""

import contextlib
import importlib
import io
import re
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollcast.runtime.installation.extras import require

_EXTRA_BY_ENTRY_POINT = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}


def register_package_of(env_id: str) -> None:
    """Register the environments of the optional package that provides `env_id`, if any."""
    if env_id.startswith("MiniGrid-"):
        require("minigrid", env_id)
        importlib.import_module("minigrid")
    elif env_id.startswith("popgym-"):
        require("popgym", env_id)
        importlib.import_module("popgym")
    elif env_id.startswith("MinAtar/"):
        require("minatar", env_id)
        _register_minatar()
    elif re.match(r"Fetch(Reach|Push|Slide|PickAndPlace)", env_id):
        require("robotics", env_id)
        _register_robotics()


def require_simulator(spec: EnvSpec) -> None:
    """Prepare the simulator of one of Gymnasium's environments. Raise if it is not installed."""
    if str(spec.entry_point).startswith("gymnasium_robotics"):
        _register_robotics()
    for prefix, extra in _EXTRA_BY_ENTRY_POINT.items():
        if str(spec.entry_point).startswith(prefix):
            require(extra, spec.id)


def _register_minatar() -> None:
    if "MinAtar/Breakout-v1" not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()


@cache
def _register_robotics() -> None:
    import mujoco

    with contextlib.redirect_stderr(io.StringIO()):  # a notice about other environments
        importlib.import_module("gymnasium_robotics")
    # Gymnasium-Robotics 1.4 compares joint types with NumPy's integers, which never equal them in
    # MuJoCo 4.2.
    joint_type: Any = mujoco.mjtJoint
    is_equal = joint_type.__eq__
    joint_type.__eq__ = lambda self, x: is_equal(self, int(x) if isinstance(x, np.integer) else x)
