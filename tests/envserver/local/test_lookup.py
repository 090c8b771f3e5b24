"""Finding the environments and wrappers that users name."""

import shlex
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
from processes import ENVS

from rollcast.envserver.local.factory import describe
from rollcast.envserver.local.group import Group
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.config.overrides import parse
from rollcast.runtime.errors import RollcastError


@pytest.mark.parametrize("name", ["envs:Constant", "envs:Registered-v0", f"{ENVS}:Constant"])
def test_environments_are_found_by_each_kind_of_name(name):
    group = Group(Recipe(name, wrappers=["gymnasium.wrappers:ClipReward(max_reward=0.5)"]), 1)
    group.reset([0])
    assert group.step((np.zeros(1, np.int64),)).reward == [0.5]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Recipe("cartpole-v1"), "Did you mean CartPole-v1"),
        (Recipe("TinyMaze-5-v0"), "in front, as PACKAGE:TinyMaze-5-v0"),
        (Recipe("no_such_module:Env"), "Cannot import no_such_module"),
        (Recipe("nowhere.py:make_env"), f"no file {Path.cwd()}/nowhere.py"),
        (Recipe("builtins:object"), "not a gymnasium.Env"),
        (Recipe("Acrobot-v1", {"colour": 1}), "unexpected keyword argument 'colour'"),
        (Recipe("Acrobot-v1", wrappers=["TimeLimt(5)"]), "Did you mean TimeLimit"),
        (Recipe("Acrobot-v1", wrappers=["TimeLimit(exit())"]), "Python literals"),
    ],
)
def test_a_recipe_that_cannot_be_made_says_why(broken, message):
    with pytest.raises(RollcastError, match=message):
        describe(broken)


MAZES = """
import gymnasium as gym
from gymnasium import spaces

class Maze(gym.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {"it's lit": spaces.Discrete(2), "mission": spaces.Text(5), "room": spaces.Discrete(4)}
    )
    def reset(self, *, seed=None, options=None):
        return {"it's lit": 0, "mission": "go", "room": 1}, {}

for size in (5, 9):
    gym.register(f"TinyMaze-{size}-v0", Maze)
"""


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """A folder on the path, whose modules and registered ids are forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    import_module("ale_py")  # it registers its games only once
    with patch.dict(gym.registry):
        yield tmp_path
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def test_an_unsupported_key_comes_with_a_wrapper_that_works_when_pasted(packages):
    (packages / "mazes.py").write_text(MAZES)
    recipe = Recipe("mazes:TinyMaze-5-v0", wrappers=["TimeLimit(9)"])
    with pytest.raises(RollcastError, match=r"at \['mission'\] is not supported") as refusal:
        describe(recipe)
    _, override, flag = str(refusal.value).splitlines()
    wrappers = parse(shlex.split(override))["environment.wrappers"]
    assert wrappers == ["TimeLimit(9)", *shlex.split(flag.partition("--wrapper")[2])]
    space = describe(Recipe(recipe.id, wrappers=wrappers)).observation_space
    assert list(space) == ["it's lit", "room"]
