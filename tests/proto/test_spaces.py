"""Spaces as plain data."""

import json

import numpy as np
import pytest
from envs import SPACES
from hypothesis import given
from hypothesis import strategies as st

from rollcast.proto.codec import ProtocolError
from rollcast.proto.spaces import flatten, space_from_data, space_to_data, unflatten


@pytest.mark.parametrize("name", sorted(SPACES.keys() - {"text"}))
def test_a_space_survives_strict_json_and_its_values_survive_flattening(name):
    space = SPACES[name]
    copy = space_from_data(json.loads(json.dumps(space_to_data(space), allow_nan=False)))
    assert copy == space
    assert repr(copy) == repr(space)  # equality ignores the order of a Dict's keys
    space.seed(0)
    value = space.sample()
    np.testing.assert_equal(unflatten(copy, iter(flatten(space, value))), value)


any_data = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=8,
)


@given(st.sampled_from(["type", "dtype", "shape", "low"]), any_data)
def test_a_wrongly_described_space_is_refused(key, nonsense):
    with pytest.raises(ProtocolError):
        space_from_data(space_to_data(SPACES["box"]) | {key: {"": nonsense}})


def test_a_huge_space_is_refused_before_its_bounds_are_made():
    with pytest.raises(ProtocolError, match="over the limit"):
        space_from_data(space_to_data(SPACES["unbounded"]) | {"shape": [10**9]})
