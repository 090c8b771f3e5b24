"""Standing reset options reach every reset, in each kind of group and through each kind of link."""

from contextlib import closing

import numpy as np
import pytest
from env_servers import link_to, thread_server
from gymnasium.envs.classic_control import MountainCarEnv
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from rollouts import recipe

from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.local.factory import make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.connection import wait_for
from rollcast.proto.step_options import StepOptions
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import register_object

COAST = (np.ones(2, np.int64),)
AT_A_QUARTER = {"low": 0.25, "high": 0.25}


def vector_of_cars(num_envs):
    return SyncVectorEnv([lambda: TimeLimit(MountainCarEnv(), 1)] * num_envs)


def cars(**settings):
    """Every step ends an episode, so every observation is the start of one."""
    return Recipe("MountainCar-v0", max_episode_steps=1, **settings)


def is_usual(observation):
    return bool((abs(observation[0][:, 0] + 0.5) <= 0.1).all())


def positions(observation):
    return observation[0][:, 0].tolist()


@pytest.mark.parametrize(
    ("env", "stepping"),
    [
        (cars(), "compiled"),
        (cars(vectorize="scalar"), "scalar"),
        (Recipe(register_object(vector_of_cars)), "native"),
        pytest.param(cars(isolate=True), "scalar", marks=pytest.mark.subprocess),
    ],
    ids=["compiled", "scalar", "native", "isolated"],
)
def test_a_group_uses_its_options_until_they_are_cleared(env, stepping):
    with closing(make_group(env, 2)) as group:
        assert group.description.stepping == stepping
        group.set_reset_options(AT_A_QUARTER)
        assert positions(group.reset([0, 1])) == [0.25, 0.25]
        assert positions(group.step(COAST).observation) == [0.25, 0.25]

        # One reset's own options are laid over the standing ones, for that reset only.
        assert all(0.25 < x <= 0.5 for x in positions(group.reset([0, 1], {"high": 0.5})))
        assert positions(group.step(COAST).observation) == [0.25, 0.25]

        group.set_reset_options(None)
        assert is_usual(group.step(COAST).observation)


def test_a_reset_on_the_next_step_gets_the_options():
    group = make_group(cars(), 2, StepOptions(next_step=True))
    group.reset([0, 1])
    group.set_reset_options(AT_A_QUARTER)
    assert group.step(COAST).truncated.all()
    assert positions(group.step(COAST).observation) == [0.25, 0.25]


def test_a_vector_that_resets_itself_refuses_options():
    group = make_group(recipe("counters", mode="SameStep", opaque=True), 2)
    group.set_reset_options(None)
    with pytest.raises(RollcastError, match=r"resets its environments by itself.*vectorize=scalar"):
        group.set_reset_options({"level": 2})


@pytest.fixture(params=["inline", "served"])
def link(request):
    if request.param == "inline":
        with closing(InlineLink(cars(), 2)) as inline:
            yield inline
    else:
        with thread_server(cars(), capacity=2) as address, link_to(address) as served:
            yield served


def test_a_link_passes_options_on_from_before_its_first_reset(link):
    link.set_reset_options(AT_A_QUARTER)
    assert positions(wait_for(link.reset([0, 1]))) == [0.25, 0.25]
    assert positions(wait_for(link.step(COAST, 1)).observation) == [0.25, 0.25]
    link.set_reset_options({"low": -1, "high": -1})
    assert positions(wait_for(link.step(COAST, 2)).observation) == [-1, -1]
    link.set_reset_options(None)
    assert is_usual(wait_for(link.step(COAST, 3)).observation)
