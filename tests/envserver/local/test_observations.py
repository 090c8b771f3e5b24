"""Checking observations against their spaces."""

import pytest
from envs import SPACES

from rollcast.envserver.local.observations import ObservationReader
from rollcast.runtime.errors import RollcastError


def test_a_category_outside_its_space_is_a_fault():
    reader = ObservationReader(SPACES["multi_discrete"], SPACES["discrete"])
    assert reader([[1, 3], [-2, 4]], {})[0].tolist() == [[1, 3], [-2, 4]]
    for outside in ([[2, 3], [-2, 4]], [[1, 0], [-2, 4]]):
        with pytest.raises(RollcastError, match="outside MultiDiscrete"):
            reader(outside, {})
