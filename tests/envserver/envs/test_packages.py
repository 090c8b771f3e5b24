"""The presets whose environments come from optional packages."""

import importlib.util
import shlex
import sys

import gymnasium as gym
import numpy as np
import pytest

from rollcast.envserver.envs.minigrid import OneHotView
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.installation.extras import EXTRAS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "agent"),
    [
        ("hopper", "ppo"),
        ("ant", "sac"),
        ("fetch-reach", "tqc"),
        ("minigrid", "ppo"),
        ("minatar", "pqn"),
    ],
)
def test_a_preset_trains(cli, preset, agent):
    sizes = "environment.count=2", "agent.unroll=32", "agent.minibatch=32", "training.steps=128"
    replay = ["agent.warmup_steps=100"] if agent in ("sac", "tqc") else []
    run = cli.train(f"environment={preset}", f"agent={agent}", *sizes, *replay)
    assert run.summary["restarts"] == 0
    assert float(run.progress[-1]["train/n_updates"]) > 0


def test_a_robot_can_be_named_with_its_package(shell):
    """A new process has not had the workaround for MuJoCo that the bare id brings."""
    make = "make_group(Recipe('gymnasium_robotics:FetchPush-v4'), 1).reset([0]); print('made')"
    code = f"from rollcast.envserver.local.factory import Recipe, make_group; {make}"
    assert "made" in shell.run(sys.executable, "-c", code)


def test_minigrids_view_has_a_channel_for_each_object_colour_and_state():
    plain = gym.make("MiniGrid-DoorKey-5x5-v0")
    cells = plain.reset(seed=0)[0]["image"]
    view, _ = OneHotView(plain).reset(seed=0)
    assert (view.sum(axis=2) == 3).all()
    decoded = [part.argmax(axis=2) for part in np.split(view, [11, 17], axis=2)]
    np.testing.assert_array_equal(np.dstack(decoded), cells)


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("Hopper-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("FetchReach-v4", "gymnasium_robotics", "robotics"),
        ("MiniGrid-Empty-5x5-v0", "minigrid", "minigrid"),
        ("MinAtar/Asterix-v1", "minatar", "minatar"),
    ],
)
@pytest.mark.parametrize("has_pip", [True, False])
def test_a_missing_package_gets_the_command_that_installs_it(
    monkeypatch, env_id, module, extra, has_pip
):
    find = importlib.util.find_spec
    known = {module: None, "pip": has_pip}
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: known[x] if x in known else find(x))
    if not env_id.startswith(("Hopper", "Lunar")):
        monkeypatch.delitem(gym.registry, env_id, raising=False)
    with pytest.raises(RollcastError, match=f"needs the package {module}") as error:
        describe(Recipe(env_id))
    with_uv = ["uv", "pip", "install", "--python", sys.executable]
    installer = [sys.executable, "-m", "pip", "install"] if has_pip else with_uv
    assert shlex.split(str(error.value).splitlines()[-1]) == [*installer, *EXTRAS[extra][1]]
