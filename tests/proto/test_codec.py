"""Messages as frames."""

import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rollcast.proto.codec import DTYPES, Message, ProtocolError, decode, encode

any_array = arrays.arrays(
    st.sampled_from(list(DTYPES.values())), arrays.array_shapes(min_dims=0, min_side=0)
)
any_data = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=8,
)


def wire(message, request_id=0):
    return [bytes(frame) for frame in encode(message, request_id)]


def test_the_bytes_of_a_message_are_fixed():
    frames = wire(Message("step", {"seq": 2}, {"action.0": np.array([1, 258], "<i2")}), 7)
    header = (
        b"\x84\xa4kind\xa4step\xa2id\x07\xa3seq\x02\xa6arrays\x91\x93\xa8action.0\xa3<i2\x91\x02"
    )
    assert frames == [b"\x01", header, b"\x01\x00\x02\x01"]


@given(st.dictionaries(st.text(max_size=5), any_array, max_size=4))
def test_arrays_come_back_as_they_were(sent):
    sent = {name: array.T for name, array in sent.items()}  # not contiguous
    received = decode(wire(Message("any", {"note": "é"}, sent), 3))
    assert (received.kind, received.fields) == ("any", {"id": 3, "note": "é"})
    assert list(received.arrays) == list(sent)
    for name, array in sent.items():
        np.testing.assert_array_equal(received.arrays[name], array, strict=True)


@given(any_array, st.data())
def test_a_message_cut_short_is_refused(array, data):
    frames = wire(Message("any", {}, {"x": array}))
    index = data.draw(st.sampled_from([index for index, frame in enumerate(frames) if frame]))
    frames[index] = frames[index][: data.draw(st.integers(0, len(frames[index]) - 1))]
    with pytest.raises(ProtocolError):
        decode(frames)


@given(any_data, st.integers(0, 2))
def test_nonsense_in_an_array_listing_is_refused(nonsense, position):
    spec = ["x", "<f4", [7, 11]]
    spec[position] = [nonsense]
    with pytest.raises(ProtocolError):
        decode([b"\x01", msgpack.packb({"kind": "any", "arrays": [spec]}), bytes(308)])


@pytest.mark.parametrize(
    ("dtype", "shape", "frame", "cause"),
    [
        ("|O", [1], bytes(8), "dtype"),
        (">f4", [1], bytes(4), "dtype"),
        ("<f4", [-1], bytes(4), "shape"),
        ("<f4", [2**40, 2**40], b"", "too large"),
        ("<f4", [0, 2**62], b"", "too large"),
        ("<f4", [2**27], bytes(4), "needs 536,870,912 bytes"),
    ],
)
def test_sizes_and_dtypes_are_checked_before_anything_is_allocated(dtype, shape, frame, cause):
    frames = [b"\x01", msgpack.packb({"kind": "any", "arrays": [["x", dtype, shape]]}), frame]
    tracemalloc.start()
    with pytest.raises(ProtocolError, match=cause):
        decode(frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_another_version_is_named():
    with pytest.raises(ProtocolError, match="version 2, and this release speaks 1"):
        decode([b"\x02", b"\x80"])
