"""Taking Gymnasium's normalising wrappers off an environment."""

from contextlib import closing

import numpy as np
import pytest
from normalized_envs import FILE, OFFSET

from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError

BOTH = "observations", "rewards"


def recipe(name, *wrappers, **more):
    return Recipe(f"{FILE}:{name}", wrappers=list(wrappers), **more)


def play(recipe):
    """Return a group's description, and the levels that it shows and the rewards that it pays."""
    levels, rewards = set(), set()
    with closing(make_group(recipe, 2)) as group:
        group.reset([0, 1])
        for _ in range(8):
            step = group.step((np.zeros(2, np.int64),))
            levels.update(step.observation[0].ravel().tolist())
            rewards.update(step.reward.tolist())
        return Description.from_data(group.description.to_data()), levels, rewards


@pytest.mark.parametrize(
    "wrapped",
    [
        recipe("Level", "NormalizeReward", "NormalizeObservation", "FrameStackObservation(2)"),
        recipe("both", "StickyAction(0.1)", max_episode_steps=5),
        recipe("as_cleanrl"),
        recipe("OwnWrapper"),
        recipe("OwnSubclass"),
        recipe("vector_wrappers"),
        recipe("vector_wrappers", "TimeLimit(5)"),
        recipe("inside_sync"),
        pytest.param(recipe("inside_async"), marks=pytest.mark.subprocess),
        pytest.param(recipe("both", isolate=True), marks=pytest.mark.subprocess),
    ],
    ids=lambda x: x.id.rpartition(":")[2],
)
def test_a_group_gives_raw_numbers_and_says_what_is_left_to_the_agent(wrapped):
    description, levels, rewards = play(wrapped)
    assert (levels, rewards) == ({OFFSET + 10, OFFSET + 20}, {0, 20})
    assert (description.removed_normalizers, description.kept_normalizers) == (BOTH, ())


def test_a_wrapper_of_the_other_kind_of_number_stays():
    description, levels, rewards = play(recipe("Level", "NormalizeObservation", "ClipReward(0, 1)"))
    assert (levels, rewards) == ({OFFSET + 10, OFFSET + 20}, {0, 1})
    assert description.removed_normalizers == ("observations",)


def test_frozen_statistics_stay():
    description, levels, _ = play(recipe("frozen"))
    assert levels == {-1, 1}
    assert not description.removed_normalizers + description.kept_normalizers


def test_the_wrappers_can_be_kept():
    description, levels, _ = play(recipe("as_cleanrl", keep_normalizers=True))
    assert max(levels) <= 10
    assert (description.removed_normalizers, description.kept_normalizers) == ((), BOTH)


@pytest.mark.parametrize(
    ("wrapped", "name", "user"),
    [
        (recipe("squashed"), "NormalizeObservation", "TransformObservation"),
        (recipe("both", "ClipReward(-1, 1)"), "NormalizeReward", "ClipReward"),
        (recipe("both", f"{FILE}:Shaped"), "NormalizeObservation", "Shaped"),
        (recipe("inside_sync", f"{FILE}:Shaped"), "NormalizeObservation", "Shaped"),
        (recipe("Holder"), "NormalizeObservation", "Holder"),
    ],
)
def test_what_reads_the_normalised_numbers_is_named(wrapped, name, user):
    with pytest.raises(RollcastError, match=f"of {name} .* since {user} may .* agent.normalize_"):
        describe(wrapped)
