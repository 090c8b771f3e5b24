"""Infos and options as plain data."""

import msgpack
from hypothesis import given
from hypothesis import strategies as st

from rollcast.proto.plain import from_plain, to_plain

PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(PLAIN)
def test_an_info_survives_the_wire(value):
    assert from_plain(msgpack.unpackb(msgpack.packb(to_plain({"a": value})))) == {"a": value}
