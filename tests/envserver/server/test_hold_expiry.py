"""How long a run's hold on a server lasts, with no socket or clock."""

import pytest

from rollcast.envserver.server.allocator import GroupAllocator
from rollcast.proto.sockets import RefusalError


def test_a_hold_lasts_while_it_is_renewed_and_lapses_when_it_is_not():
    allocator = GroupAllocator(capacity=4, workers=2)
    allocator.hold("first", now=0)
    assert [allocator.assign_worker(group, 0, 2) for group in (0, 1)] == [0, 1]
    with pytest.raises(RefusalError, match="0 of its 4"):
        allocator.assign_worker(2, 0, 1)
    allocator.hold("first", now=100)
    with pytest.raises(RefusalError, match="Another run"):
        allocator.hold("second", now=101)
    allocator.hold("second", now=104)
    assert allocator.assign_worker(7, 0, 4) == 0
    allocator.expire(now=1000)
    assert allocator.run is None
