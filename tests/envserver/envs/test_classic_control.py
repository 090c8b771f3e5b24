"""The compiled classic control tasks, against Gymnasium's."""

import sys
from contextlib import closing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from rollcast.envserver.envs.classic_control import CartPole
from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.step_options import StepOptions
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import register_object

IDS = "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"


def swing(space, observation, rng):
    """Mostly push the way that it is moving, which reaches the goals, walls and speed limits."""
    direction = np.where(rng.random(len(observation)) < 0.9, 1, -1) * np.sign(observation[:, -1])
    if isinstance(space, gym.spaces.Discrete):
        return (direction + 1).astype(np.int64)
    return (direction[:, None] * rng.uniform(0.8, 1.2, (len(direction), 1)) * space.high).astype(
        "f"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs", "limit", "options"),
    [
        ("Acrobot-v1", {}, 100, None),  # it is chaotic, so rounding errors grow
        ("Acrobot-v1", {}, 20, {"low": -9, "high": 9}),
        ("Pendulum-v1", {}, None, None),
        ("Pendulum-v1", {"g": 3.7}, 50, {"x_init": 0.5, "y_init": 4}),
        ("MountainCar-v0", {}, None, None),
        ("MountainCar-v0", {"goal_velocity": 0.05}, None, {"low": -1.1, "high": 0.3}),
        ("MountainCarContinuous-v0", {}, None, None),
        ("MountainCarContinuous-v0", {"goal_velocity": 0.06}, 200, {"low": -1.1}),
    ],
)
def test_a_group_follows_gymnasiums_trajectories(name, kwargs, limit, options):
    compiled = make_group(Recipe(name, kwargs, max_episode_steps=limit), 3)
    python = make_group(Recipe(name, kwargs, max_episode_steps=limit, vectorize="scalar"), 3)
    assert (compiled.description.stepping, python.description.stepping) == ("compiled", "scalar")
    assert compiled.description.interface == python.description.interface
    compiled.set_reset_options(options)
    python.set_reset_options(options)
    (observation,) = python.reset([5, 3, 8])
    np.testing.assert_allclose(compiled.reset([5, 3, 8])[0], observation, atol=1e-6)
    rng = np.random.default_rng(0)
    ends = []
    for _ in range(420):
        action = (swing(python.action_leaves[0], observation, rng),)
        expected = python.step(action)
        step = compiled.step(action)
        for field in ("observation", "reward", "final_observation", "episodes"):
            np.testing.assert_allclose(getattr(step, field), getattr(expected, field), atol=2e-5)
        np.testing.assert_array_equal(step.terminated, expected.terminated)
        np.testing.assert_array_equal(step.truncated, expected.truncated)
        (observation,) = expected.observation
        ends += step.terminated[step.terminated | step.truncated].tolist()
    assert len(ends) >= 6
    assert any(ends) or name == "Pendulum-v1" or kwargs


@pytest.mark.parametrize("sutton_barto_reward", [False, True])
def test_a_cartpole_follows_gymnasiums_trajectory(sutton_barto_reward):
    compiled = CartPole(sutton_barto_reward)
    python = gym.make("CartPole-v1", sutton_barto_reward=sutton_barto_reward)
    rng = np.random.default_rng(0)
    for seed, options in enumerate([None] * 5 + [{"low": 0.1, "high": 0.2}]):
        first, _ = python.reset(seed=seed, options=options)
        np.testing.assert_array_equal(compiled.reset(seed=seed, options=options)[0], first)
        terminated = False
        while not terminated:
            action = rng.integers(2)
            expected, *outcome = python.step(action)
            observation, *rest = compiled.step(action)
            np.testing.assert_allclose(observation, expected, atol=1e-6)
            assert rest == outcome
            terminated = outcome[1]


def test_a_group_of_cartpoles_starts_as_gymnasiums_vector_does():
    expected, _ = gym.make_vec("CartPole-v1", 5, "vector_entry_point").reset(seed=7)
    (observation,) = make_group(Recipe("CartPole-v1"), 5).reset([7, 1, 2, 3, 4])
    np.testing.assert_array_equal(observation, expected)


@pytest.mark.parametrize("name", IDS)
def test_the_picture_is_gymnasiums(name):
    compiled = make_group(Recipe(name), 1)
    python = make_group(Recipe(name, vectorize="scalar"), 1)
    pictures = []
    for group in (compiled, python):
        with closing(group):
            group.reset([4])
            space = group.action_leaves[0]
            for _ in range(5):
                group.step((np.ones((1, *space.shape), space.dtype),))
            (preview,) = group.look([0])
            assert (preview.rendered, preview.length) == (True, 5)
            pictures.append(preview.frames[0])
    np.testing.assert_array_equal(*pictures)


@pytest.mark.parametrize(
    ("recipe", "stepping"),
    [
        (Recipe("CartPole-v0"), "compiled"),
        (Recipe("Pendulum"), "compiled"),
        (Recipe("Pendulum-v1", {"render_mode": "rgb_array"}), "compiled"),
        (Recipe("Pendulum-v1", {"disable_env_checker": False}), "scalar"),
        (Recipe("Pendulum-v1", wrappers=["ClipAction"]), "scalar"),
        (Recipe("CartPole-v1", vectorize="scalar"), "scalar"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_gymnasiums_class_is_used_when_something_needs_it(recipe, stepping):
    assert describe(recipe).stepping == stepping
    assert make_group(recipe, 2).description == describe(recipe)


def test_a_client_that_wants_gymnasiums_own_steps_gets_them():
    assert not make_group(Recipe("CartPole-v1"), 2, StepOptions(raw=True)).description.native


def test_bad_options_and_actions_are_refused():
    group = make_group(Recipe("CartPole-v1"), 2)
    with pytest.raises(RollcastError, match=r"low is 1\. Make it at most high, 0\.05"):
        group.set_reset_options({"low": 1})
    with pytest.raises(RollcastError, match="high of CartPole is 'far'"):
        group.reset([0, 1], {"high": "far"})
    group.reset([0, 1])
    with pytest.raises(RollcastError, match=r"\[0, 2\] are not all in Discrete\(2\)"):
        group.step((np.array([0, 2]),))


def vector_of_cartpoles(num_envs, max_episode_steps=500):
    return CartPoleVectorEnv(num_envs, max_episode_steps)


def trajectory(group):
    observations = [group.reset([5, 6, 7])[0]]
    return observations + [group.step((np.ones(3, np.int64),)).observation[0] for _ in range(40)]


def test_a_factory_of_gymnasiums_vector_cartpole_is_stepped_as_that_vector():
    group = make_group(Recipe(register_object(vector_of_cartpoles)), 3)
    assert group.description.stepping == "native"
    expected = trajectory(make_group(Recipe("CartPole-v1"), 3))
    np.testing.assert_allclose(trajectory(group), expected, atol=1e-5)
    assert [preview.rendered for preview in group.look([2])] == [True]

    group.set_reset_options({"low": 0.01, "high": 0.01})
    while not (step := group.step((np.ones(3, np.int64),))).terminated.any():
        pass
    assert (step.observation[0][step.terminated] == np.float32(0.01)).all()


@pytest.mark.parametrize(
    ("vector", "stepping"), [(None, "scalar"), (vector_of_cartpoles, "native")]
)
def test_an_id_of_ones_own_keeps_its_own_vector_class_or_lack_of_one(monkeypatch, vector, stepping):
    spec = replace(gym.spec("CartPole-v1"), id="Own-v0", vector_entry_point=vector)
    monkeypatch.setitem(gym.registry, "Own-v0", spec)
    assert describe(Recipe("Own-v0")).stepping == stepping


@pytest.mark.parametrize(
    ("name", "stepping"), [("CartPole-v1", "native"), ("Acrobot-v1", "scalar")]
)
def test_a_server_without_numba_uses_gymnasiums_classes(monkeypatch, name, stepping):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert describe(Recipe(name)).stepping == stepping
