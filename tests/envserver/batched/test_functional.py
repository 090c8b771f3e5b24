"""JAX environments in gymnax's and Brax's forms."""

from contextlib import closing

import numpy as np
import pytest

from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import register_object

pytestmark = pytest.mark.slow

SEEDS = [5, 6, 7]


def play(recipe, actions):
    with closing(make_group(recipe, 3, seeds=SEEDS)) as group:
        return group.reset(SEEDS), [group.step((action,)) for action in actions]


def test_gymnaxs_cartpole_plays_as_it_does_alone():
    gymnax = pytest.importorskip("gymnax")
    from jax import jit
    from jax.random import PRNGKey, split

    actions = np.random.default_rng(0).integers(2, size=(45, 3))
    actions[:, 0] = 1  # so that it falls before the limit
    (first,), steps = play(Recipe("gymnax:CartPole-v1", {"max_steps_in_episode": 12}), actions)
    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=99)
    step_env = jit(env.step_env)
    for row, seed in enumerate(SEEDS):
        key, reset_key = split(PRNGKey(seed))
        observation, state = env.reset(reset_key, params)
        np.testing.assert_allclose(first[row], observation, atol=1e-6)
        for action, step in zip(actions[:, row], steps, strict=True):
            key, step_key = split(key)
            observation, state, reward, fell, _ = step_env(step_key, state, action, params)
            is_late = int(state.time) == 12 and not fell
            assert [x[row] for x in step[1:4]] == [float(reward), bool(fell), is_late]
            if (ended := step.terminated | step.truncated)[row]:
                final = step.final_observation[0][ended[:row].sum()]
                np.testing.assert_allclose(final, observation, atol=1e-5)
                key, reset_key = split(key)
                observation, state = env.reset(reset_key, params)
            np.testing.assert_allclose(step.observation[0][row], observation, atol=1e-5)
    assert any(x.terminated.any() for x in steps) and any(x.truncated.any() for x in steps)


def wrapped_pendulum():
    import gymnax
    from gymnax.wrappers import LogWrapper

    env, params = gymnax.make("Pendulum-v1")
    return LogWrapper(env), params.replace(max_steps_in_episode=2)


def test_a_wrapped_gymnax_task_times_out_from_its_last_observation():
    pytest.importorskip("gymnax")
    _, steps = play(Recipe(register_object(wrapped_pendulum)), np.zeros((2, 3, 1), np.float32))
    assert steps[1].truncated.all() and not steps[1].terminated.any()
    np.testing.assert_array_equal(steps[1].final_observation, steps[0].observation)


def drift():
    """Starts at random and moves by its action. It ends past 5, and Brax times it out at 3."""
    import jax
    from brax.envs import State
    from brax.envs.wrappers.training import wrap

    class Drift:
        action_size = 1

        def reset(self, key):
            return State(None, {"x": jax.random.uniform(key, (1,))}, 0.0, jax.numpy.zeros(()))

        def step(self, state, action):
            x = state.obs["x"] + action
            return state.replace(obs={"x": x}, reward=x[0], done=(x[0] > 5) * 1.0)

    return wrap(Drift(), episode_length=3)


def test_brax_episodes_keep_their_final_observations_and_start_afresh():
    pytest.importorskip("brax")
    speeds = np.array([[1], [1], [3]], np.float32)
    (first,), steps = play(Recipe(register_object(drift)), [speeds] * 3)
    assert steps[1].terminated.tolist() == [False, False, True] and not steps[1].truncated.any()
    assert steps[2].truncated.tolist() == [True, True, False] and not steps[2].terminated.any()
    np.testing.assert_allclose(steps[1].final_observation[0], first[2:] + 6, rtol=1e-6)
    np.testing.assert_allclose(steps[2].final_observation[0], first[:2] + 3, rtol=1e-6)
    assert len({*first[:, 0], *steps[2].observation[0][:2, 0]}) == 5


def test_a_snapshot_brings_back_the_state_and_the_keys():
    pytest.importorskip("gymnax")
    recipe = Recipe("gymnax:Pendulum-v1", max_episode_steps=2)
    action = (np.ones((3, 1), np.float32),)
    with closing(make_group(recipe, 3, seeds=SEEDS)) as group:
        group.reset(SEEDS)
        group.step(action)
        snapshot = group.snapshot()
        expected = group.step(action)
        group.reset([1, 2, 3])
        assert group.restore(snapshot.data).done
        np.testing.assert_equal(group.step(action), expected)
    assert expected.truncated.all()


def test_a_step_that_cannot_be_traced_is_shown_as_the_environment_is_made():
    pytest.importorskip("brax")

    def broken():
        env = drift()
        env.env.env.env.step = lambda state, action: action[0, 0]
        return env

    with pytest.raises(RollcastError, match=r"(?s)Cannot make.*IndexError.*action\[0, 0\]"):
        describe(Recipe(register_object(broken)))
