"""Finding the environments and wrappers that users name."""

from pathlib import Path

import numpy as np
import pytest
from processes import ENVS

from rollcast.envserver.local.factory import describe
from rollcast.envserver.local.group import Group
from rollcast.envserver.recipe import Recipe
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
