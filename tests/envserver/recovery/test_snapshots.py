"""A group that is restored from a snapshot goes on just as the one that was saved."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import ENVS

from rollcast.envserver.check.random_play import random_action, step_fingerprint
from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery import journal, turns
from rollcast.proto.step_options import StepOptions

EXACT_ENVS = ENVS.with_name("exact_envs.py")


def new_group(recipe, limit=1000):
    group = make_group(recipe, 2, StepOptions(recovery_steps=limit), seeds=[3, 4])
    return group, group.reset([3, 4])


def assert_goes_on_alike(recipe, gaps):
    """After each gap of steps, hand over to a new group by a snapshot."""
    description = describe(recipe)
    rng = np.random.default_rng(0)
    unbroken, observation = new_group(recipe)
    group, _ = new_group(recipe)
    for gap in gaps:
        for _ in range(gap):
            action = random_action(description, observation, rng)
            expected = unbroken.step(action)
            step = group.step(action)
            assert step_fingerprint(step) == step_fingerprint(expected)
            assert step.episodes == expected.episodes
            observation = step.observation
        with closing(group):
            snapshot = group.snapshot()
        assert snapshot.data, snapshot.problem
        group, _ = new_group(recipe)
        restoring = group.restore(snapshot.data)
        while not restoring.done:
            restoring = group.restore(None)
        assert restoring[:3] == (True, "", "")
    group.close()
    unbroken.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("CartPole-v1"),
        Recipe("CartPole-v1", vectorize="scalar"),
        Recipe("Taxi-v4", max_episode_steps=30),
        Recipe("LunarLander-v3"),
        Recipe("Hopper-v5"),
        Recipe("ALE/Breakout-v5", max_episode_steps=70),
        Recipe("rollcast.envserver.envs.tetris.simulator:TetrisSimulator"),
        Recipe("MiniGrid-DoorKey-5x5-v0", wrappers=["minigrid.wrappers:ImgObsWrapper"]),
        Recipe("mpe2.simple_spread_v4:raw_env"),
        Recipe(f"{EXACT_ENVS}:Wander", {"noise": "global"}),
        Recipe(f"{EXACT_ENVS}:Saving", max_episode_steps=9),
        Recipe(f"{EXACT_ENVS}:SavingToFiles"),
        pytest.param(Recipe(f"{EXACT_ENVS}:Wander", isolate=True), marks=pytest.mark.subprocess),
    ],
    ids=lambda recipe: recipe.id.rpartition(":")[2],
)
def test_each_kind_of_group_is_restored(recipe):
    assert_goes_on_alike(recipe, [7, 130, 40])


def test_two_wrappers_of_one_class_each_get_their_own_generator_back():
    wrappers = [f"{EXACT_ENVS}:Jitter({seed})" for seed in (1, 2)]
    assert_goes_on_alike(Recipe(f"{EXACT_ENVS}:Wander", wrappers=wrappers), [30, 30, 5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kwargs", "wrappers", "gaps"),
    [
        ({}, [], [1, 140, 3, 3]),
        ({"continuous": True}, [], [20, 3]),
        ({}, ["ClipReward(-1, 1)"], [70, 10]),
        ({"obs_type": "ram"}, [], [70, 10]),
    ],
    ids=["saved", "continuous", "wrapped", "raw"],
)
def test_an_atari_game_keeps_its_sticky_actions(kwargs, wrappers, gaps):
    kwargs = kwargs | {"repeat_action_probability": 0.8}
    limit = 30 if gaps[0] == 70 else None  # these are played again, from a later episode's start
    assert_goes_on_alike(Recipe("ALE/Freeway-v5", kwargs, wrappers, limit), gaps)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.integers(0, 30), min_size=2, max_size=5), st.sampled_from(["own", "global"]))
def test_snapshots_may_come_at_any_step_and_be_restored_in_any_number_of_turns(gaps, noise):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "_MAX_RECENT_STEPS", 5)
        patch.setattr(turns, "_TURN_S", 1e-4)
        assert_goes_on_alike(Recipe(f"{EXACT_ENVS}:Wander", {"noise": noise, "length": 11}), gaps)


def test_an_episode_past_the_limit_cannot_be_saved_until_it_ends():
    group, _ = new_group(Recipe(f"{ENVS}:Constant"), limit=3)
    problems = []
    for _ in range(6):
        group.step((np.zeros(2, np.int64),))
        problems.append(bool(group.snapshot().problem))
    assert problems == [False, False, False, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        (["LunarLander-v3"], "exact, in"),
        ([f"{EXACT_ENVS}:Saving"], "exact, in"),
        ([f"{EXACT_ENVS}:Forgetful"], "NOT exact, since the same start and actions gave other"),
        ([f"{EXACT_ENVS}:Tiring"], "NOT exact, since Tiring.episodes was not the same"),
        ([f"{EXACT_ENVS}:TiringUnsaved"], "NOT exact, since TiringUnsaved.episodes was not"),
        *(
            ([f"{EXACT_ENVS}:Tallying", f"--kwarg=kind={x}"], "NOT exact, since Tallying.tally")
            for x in ("list", "count")
        ),
        (["BipedalWalker-v3", "--max-episode-steps=20"], "NOT exact, since its Box2D world"),
    ],
)
def test_check_says_whether_an_environment_can_be_recovered(cli, words, verdict):
    assert f"recovery      {verdict}" in cli.run("rollcast", "check", *words)


@pytest.mark.slow
def test_check_says_when_a_run_could_not_be_sure(cli):
    said = [cli.run("rollcast", "check", f"{EXACT_ENVS}:{name}") for name in ("Wander", "Saving")]
    assert ["cannot be sure" in output for output in said] == [True, False]
