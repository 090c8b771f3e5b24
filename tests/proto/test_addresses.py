"""Addresses as users type them."""

import pytest

from rollcast.proto.addresses import Address
from rollcast.runtime.errors import RollcastError


@pytest.mark.parametrize(
    ("typed", "meant", "private"),
    [
        ("127.0.0.1:5555", "tcp://127.0.0.1:5555", True),
        (" TCP://LocalHost:5555 ", "tcp://127.0.0.1:5555", True),
        ("[::1]:*", "tcp://[::1]:*", True),
        ("ipc://here", "ipc://here", True),
        ("node1:80", "tcp://node1:80", False),
        ("tcp://*:5555", "tcp://*:5555", False),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, meant, private):
    address = Address.parse(typed)
    assert (str(address), address.is_private) == (meant, private)


@pytest.mark.parametrize("typed", ["node1", "5555", "node1:70000", "http://node1:80", "ipc://"])
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(RollcastError, match="HOST:PORT"):
        Address.parse(typed)
