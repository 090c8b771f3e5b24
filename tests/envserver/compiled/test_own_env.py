"""A user's own compiled environment."""

import shutil
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from numba import njit
from processes import ROOT

from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import load_object, register_object

EXAMPLE = f"{ROOT}/examples/compiled_env.py:WindyCorridor"
RIGHT = (np.ones(3, np.int64),)


def variant(**members):
    """Return the recipe of the example with some members replaced."""
    return Recipe(register_object(type("Variant", (load_object(EXAMPLE),), members)))


def test_the_example_is_a_gymnasium_environment():
    check_env(load_object(EXAMPLE)(), skip_render_check=True)


@pytest.mark.parametrize("limit", [None, 9])
def test_a_group_steps_exactly_as_single_environments_do(limit):
    recipe = Recipe(EXAMPLE, {"wind": 0.1}, max_episode_steps=limit)
    compiled = make_group(recipe, 3)
    scalar = make_group(replace(recipe, vectorize="scalar"), 3)
    assert (compiled.description.stepping, scalar.description.stepping) == ("compiled", "scalar")
    rng = np.random.default_rng(0)
    truncations = 0
    for seeds in ([1, 2, 3], [None, 9, None]):  # None continues an environment's stream
        np.testing.assert_equal(compiled.reset(seeds), scalar.reset(seeds))
        for _ in range(150):
            action = (rng.random(3) < [0.1, 0.5, 0.9]).astype(np.int64)
            step = compiled.step((action,))
            np.testing.assert_equal(step[:7], scalar.step((action,))[:7])
            truncations += step.truncated.sum()
    assert truncations


def test_a_registered_id_is_compiled_with_its_arguments_and_time_limit(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Windy-v0", load_object(EXAMPLE), max_episode_steps=2, kwargs={"wind": 0, "stride": 0.25}
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    group = make_group(Recipe(spec.id), 3)
    assert group.description.compiled
    group.reset([0, 1, 2], {"furthest_start": 0})
    group.step(RIGHT)
    step = group.step(RIGHT)
    assert step.truncated.all()
    assert step.final_observation[0].tolist() == [[0.5]] * 3


def test_it_renders_the_environment_that_is_asked_for():
    group = make_group(Recipe(EXAMPLE), 3)
    (positions,) = group.reset([0, 1, 2], {"furthest_start": 1})
    lefts = [preview.frames[0][0, :, 0].argmax() for preview in group.look([2, 0])]
    assert lefts == np.round(224 * positions[[2, 0], 0]).tolist()


def test_a_step_written_in_python_is_not_skipped():
    def step(self, action):
        return self._observation(), 7.0, False, False, {}

    group = make_group(variant(step=step), 3)
    group.reset([0, 1, 2])
    assert group.step(RIGHT).reward.tolist() == [7] * 3


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"observation_space": spaces.Discrete(3)}, r"Box of float32, not Discrete\(3\)"),
        ({"action_space": spaces.MultiBinary(2)}, "a Box of floats, not MultiBinary"),
        ({"state_size": None}, "needs a state_size"),
        ({"observe": lambda *_: None}, "Define Variant.observe under @staticmethod and @numba"),
        (
            {"step_state": staticmethod(njit(lambda s, p, a, r: 1.0))},
            "cannot compile Variant.step_state",
        ),
        ({"observe": staticmethod(njit(lambda s, p, o: s.no))}, "cannot compile Variant.observe"),
        ({"observe": staticmethod(njit(lambda s: None))}, "cannot compile Variant.observe"),
    ],
)
def test_a_mistake_is_named_before_training(members, message):
    with pytest.raises(RollcastError, match=message):
        describe(variant(**members))


def test_nan_and_exceptions_are_faults():
    @njit
    def step_state(state, parameters, action, rng):
        if action[0] == 0:
            raise ValueError("Walked into the wall")
        return np.nan if state[0] > 0.5 else 0.0, False

    group = make_group(variant(step_state=staticmethod(step_state)), 3)
    (positions,) = group.reset([2, 0, 3], {"furthest_start": 1})
    assert (positions[:, 0] > 0.5).tolist() == [False, True, False]
    with pytest.raises(RollcastError, match=r"At step 1, environment 1 .* a reward with NaN"):
        group.step(RIGHT)
    with pytest.raises(ValueError, match="Walked into the wall"):
        group.step((np.zeros(3, np.int64),))


def test_code_that_was_cached_from_a_file_loads_as_a_module(shell):
    shutil.copy(EXAMPLE.rpartition(":")[0], shell.folder / "windy.py")
    for name in ("windy.py", "windy"):
        assert "compiled" in shell.run("rollcast", "check", f"{name}:WindyCorridor")
        assert list(shell.folder.glob("__pycache__/windy.*.nbc"))


@pytest.mark.slow
def test_the_example_is_learned(cli):
    run = cli.train(
        f"environment.id={EXAMPLE}", "agent.unroll=32", "agent.lr=3e-3", "training.steps=9000"
    )
    assert run.summary["mean_return"] > -10  # random play gets about -55
