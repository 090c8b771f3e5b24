"""Checking observations against their spaces."""

import re
from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest
from envs import SPACES

from rollcast.envserver.local.factory import make_group
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError

KINDS = ["scalar", "SameStep", "Disabled"]
CHANGED = [
    ("bytes", [0.5, 0.25], "with 0.5 in it"),
    ("bytes", np.array([0.5, 0.25]), "with 0.5 in it"),
    ("bytes", np.array([3, 300]), "with 300 in it"),
    ("bytes", np.array([-1, 3], np.int8), "with -1 in it"),
    ("bytes", [np.nan, 1], "with nan in it"),
    ("flags", [2, 1], "with 2 in it"),
    ("discrete", 1.5, "with 1.5 in it"),
    ("discrete", 4, "with 4 in it, which is outside Discrete(4)"),
    ("discrete", "1", "of '1'"),
    ("floats", np.array([0, 1e300]), "with 1e+300 in it"),
    ("image", np.eye(64) * 1e300, "with 1e+300 in it"),
    ("halves", np.array([0, 70000]), "with 70000"),
    ("floats", np.float32([0, np.nan]), "with NaN in it"),
    ("floats", [None, 1], "of [None, 1]"),
    ("floats", np.array(["1", "2"]), "of array(['1', '2']"),
]


def observe(kind, space, value, at, isolate=False):
    """Return observations 0 to 3 of the second of two environments."""
    kwargs = {"space": space, "value": value, "at": at}
    recipe = Recipe("odd_envs:Returns", kwargs, isolate=isolate)
    if kind != "scalar":
        recipe = Recipe("odd_envs:ReturnsVector", kwargs | {"mode": kind})
    with closing(make_group(recipe, 2)) as group:
        assert group.description.native == (kind != "scalar")
        start = group.reset([0, 1])
        first, last = (group.step((np.zeros(2, np.int64),)) for _ in range(2))
    batches = start, first.observation, last.final_observation, last.observation
    return [batch[0][1] for batch in batches]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("space", "value", "problem"), CHANGED)
def test_a_value_that_its_space_cannot_hold_is_named_with_its_source(kind, space, value, problem):
    for at, step in enumerate([0, 1, 2, 2]):
        source = rf"At step {step}\b.* environment 1 of a group of odd_envs:Returns\w* returned"
        with pytest.raises(RollcastError, match=f"{source} an observation {re.escape(problem)}"):
            observe(kind, space, value, at)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("space", "value"),
    [
        ("floats", np.array([0.1, 3e38])),
        ("image", np.eye(64) / 3),
        ("floats", [1e-60, Fraction(1, 3)]),
        ("bytes", np.array([3.0, 255.0])),
        ("bytes", np.array([3, 255])),
        ("bytes", [True, False]),
        ("flags", (1, 0.0)),
        ("discrete", 3.0),
    ],
)
def test_a_harmless_cast_passes(kind, space, value):
    for at in range(4):
        observed = observe(kind, space, value, at)
        np.testing.assert_array_equal(observed[at], np.array(value, observed[at].dtype))
        assert len({observation.dtype for observation in observed}) == 1
        assert sum(observation.any() for observation in observed) == 1


def test_a_large_integer_is_not_rounded_on_its_way_to_an_unsigned_space():
    assert observe("scalar", "hashes", [2**60 + 1, 0], 1)[1].tolist() == [2**60 + 1, 0]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"arm": {"angle": [1]}, "cue": 0}, "an observation['arm']['angle'] of shape (1,)"),
        ({"arm": {"angle": [1, np.inf]}, "cue": 0}, "an observation['arm']['angle'] with inf"),
        ({"arm": {"angle": [1, [2]]}, "cue": 0}, "an observation['arm']['angle'] of [1, [2]]"),
        ({"arm": {"angle": [1, 2]}, "cue": 9}, "an observation['cue'] with 9 in it"),
        ({"arm": {"angle": [1, 2]}, "cue": 0.5}, "an observation['cue'] with 0.5 in it"),
        ({"arm": {"angle": [1, 2]}}, "no observation['cue'], but only the keys ['arm']"),
        (None, "no observation['arm']['angle'], but only None"),
    ],
)
def test_an_error_names_the_dict_key(value, problem):
    expected = f"At step 1, environment 1 of a group of odd_envs:Returns returned {problem}"
    with pytest.raises(RollcastError, match=re.escape(expected)):
        observe("scalar", "dict", value, 1)


@pytest.mark.subprocess
def test_an_isolated_environment_has_its_number_in_the_group(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests/support"))
    with pytest.raises(RollcastError, match=r"At step 2, environment 1 of .* with 300 in it"):
        observe("scalar", "bytes", [300, -1], 2, isolate=True)


def test_a_category_outside_its_space_is_a_fault(monkeypatch):
    monkeypatch.setattr("odd_envs.SPACES", SPACES)
    inside = [[1, 3], [-2, 4]]
    monkeypatch.setattr("odd_envs.zeros", lambda _: inside)
    assert observe("scalar", "multi_discrete", inside, 1)[1].tolist() == inside
    for outside in ([[2, 3], [-2, 4]], [[1, 0], [-2, 4]]):
        with pytest.raises(RollcastError, match="outside MultiDiscrete"):
            observe("scalar", "multi_discrete", outside, 1)
