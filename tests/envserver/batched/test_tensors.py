"""Torch simulators with rsl_rl's contract, and in Isaac Lab's form."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from processes import ENVS, EXAMPLES
from rollouts import agent_for, alone, collect

from rollcast.accel.devices import load_backend
from rollcast.envserver.batched.kept import close_kept
from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.local.lookup import find_environment
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError


def recipe(name, **kwargs):
    return Recipe(f"{ENVS.with_name('batched_envs.py')}:{name}", kwargs)


def test_a_trajectory_equals_the_simulators_own():
    hover = Recipe(f"{EXAMPLES}/batched_torch_env.py:Hover", {"max_episode_length": 5})
    actions = np.random.default_rng(0).normal(size=(12, 4, 4)).astype(np.float32)
    with closing(make_group(hover, 4, seeds=[9, 1, 2, 3])) as group:
        (first,) = group.reset([9, 1, 2, 3])
        steps = [group.step((action,)) for action in actions]
    torch.manual_seed(9)
    own = find_environment(hover.id)(4, **hover.kwargs)
    np.testing.assert_array_equal(first, own.get_observations()["policy"])
    torch.manual_seed(9)
    for action, step in zip(actions, steps, strict=True):
        observations, rewards, dones, extras = own.step(torch.from_numpy(action))
        np.testing.assert_array_equal(step.observation[0], observations["policy"])
        np.testing.assert_array_equal(step.reward, rewards)
        np.testing.assert_array_equal(step.truncated, extras["time_outs"])
        np.testing.assert_array_equal(step.terminated | step.truncated, dones)
        assert (step.info["distance"] == extras["log"]["/distance"].item()).all()
    assert steps[4].truncated.all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("clocks", "last_seen"),
    [
        (recipe("Clock"), 2),
        (recipe("Clock", final_obs=True), 3),
        (recipe("IsaacClock"), 3),
        (recipe("IsaacClock", is_finite_horizon=True), None),
    ],
    ids=["no final observation", "final observation", "Isaac Lab", "finite horizon"],
)
def test_returns_across_a_fall_and_a_time_out(clocks, last_seen):
    settings = {"unroll": 4, "epochs": 1, "lr": 1e-12, "gamma": 0.5, "gae_lambda": 1}
    agent = agent_for(clocks, critic_keys=["policy"], **settings)
    learner = agent.learner(alone(envs=2))
    rollouts = collect(clocks, 2, 4, policy=agent.policy(load_backend(), learner.weights()))
    learner.update(rollouts, 0)
    returns = learner._stored.whole().target.numpy()

    def value(age):
        leaves = [torch.full((1, 1, 1), float(age)), torch.zeros(1, 1, 2)]
        return learner.trainer.nets["value"](learner.trainer.preprocess(leaves)).item()

    assert abs(value(2) - value(3)) > 0.01 < abs(value(2))
    assert returns[:, 0] == pytest.approx([1 + 2 / 2, 2, 1 + 2 / 2, 2], abs=1e-5)
    last = 3 + (value(last_seen) / 2 if last_seen else 0)
    expected = [1 + 2 / 2 + last / 4, 2 + last / 2, last, 1 + value(1) / 2]
    assert returns[:, 1] == pytest.approx(expected, abs=1e-5)


def test_observation_groups_become_a_dict_of_float32():
    space = describe(recipe("Clock")).observation_space
    assert [(key, x.shape, x.dtype.name) for key, x in space.items()] == [
        ("policy", (1,), "float32"),
        ("critic", (2,), "float32"),
    ]


def test_later_groups_reuse_the_simulator_and_begin_as_their_seeds_say(tmp_path):
    clocks = recipe("Clock", record=str(tmp_path / "made"))
    assert describe(replace(clocks, batch=5)).batch == 5

    def start(seed):
        with closing(make_group(clocks, 5, seeds=[seed] * 5)) as group:
            age, noise = group.reset([seed] * 5)
            group.step((np.zeros((5, 1), np.float32),))
        assert not age.any()
        return noise.tolist()

    assert start(1) != start(2) == start(2)
    assert len((tmp_path / "made").read_text().splitlines()) == 1


@pytest.mark.parametrize("library", ["torch", "numpy", "legacy"])
def test_a_new_simulators_own_generator_follows_the_seed(library):
    def start(seed):
        close_kept()
        with closing(make_group(recipe("OwnNoise", library=library), 2, seeds=[seed] * 2)) as group:
            return group.reset([seed] * 2)[1].tolist()

    assert start(1) != start(2) == start(2)


def test_a_simulator_that_cannot_start_again_is_replaced(tmp_path):
    clocks = recipe("Clock", record=str(tmp_path / "made"))
    with closing(make_group(clocks, 2, seeds=[1, 2])) as group, pytest.raises(TypeError):
        group.vector._env.draw = None
        group.reset([3, 4])
    with closing(make_group(clocks, 2, seeds=[1, 2])) as group:
        group.reset([3, 4])
    assert len((tmp_path / "made").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (recipe("Blind"), "Blind has no get_observations or num_actions. rsl_rl's contract is"),
        (replace(recipe("Clock"), wrappers=["ClipAction"]), "cannot have environment.wrappers"),
        (replace(recipe("Clock"), max_episode_steps=2), "max_episode_steps"),
        (recipe("six_clocks"), "made 6 environments, and a group has 1. Have it take a `num_envs`"),
    ],
)
def test_what_cannot_work_is_named(wrong, message):
    with pytest.raises(RollcastError, match=message):
        make_group(wrong, 1)
