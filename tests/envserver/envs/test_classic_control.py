"""The compiled classic control tasks, against Gymnasium's."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from rollcast.envserver.envs.classic_control import CartPole
from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.step_options import StepOptions
from rollcast.runtime.errors import RollcastError

IDS = "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"


def swing(space, observation, rng):
    """Mostly push the way that it is moving, which reaches the goals, walls and speed limits."""
    direction = np.where(rng.random(len(observation)) < 0.9, 1, -1) * np.sign(observation[:, -1])
    if isinstance(space, gym.spaces.Discrete):
        return (direction + 1).astype(np.int64)
    return (direction[:, None] * rng.uniform(0.8, 1.2, (len(direction), 1)) * space.high).astype(
        "f"
    )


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
