"""Compressed arrays come back whole, and a message cannot expand past its limit."""

import re
import tracemalloc

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from processes import ROOT

from rollcast.proto import codec
from rollcast.proto.codec import DTYPES, Message, ProtocolError, decode, encode

any_array = arrays.arrays(
    st.sampled_from(list(DTYPES.values())), arrays.array_shapes(min_dims=0, min_side=0, max_side=20)
)


@given(st.lists(any_array, max_size=3))
def test_arrays_come_back_bit_for_bit_and_never_larger(sent):
    message = Message("step", {}, {str(n): x.T for n, x in enumerate(sent)})
    frames = list(map(bytes, encode(message, compress=True)))
    assert sum(map(len, frames[2:])) <= sum(x.nbytes for x in sent)
    received = decode(frames)
    assert dict(received.fields) == {"id": 0}
    for name, array in message.arrays.items():
        assert received.array(name, array.dtype, array.shape).tobytes() == array.tobytes()


def frames_of(shape, frame, places=(0,)):
    header = {"kind": "step", "arrays": [["x", "|u1", shape]], "zstd": list(places)}
    return [b"\x01", msgpack.packb(header), frame]


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        (frames_of([100], zstandard.compress(bytes(1 << 26))), "states 67,108,864 bytes"),
        (frames_of([1 << 29], b""), "at most 268,435,456 bytes"),
        (frames_of([300], zstandard.compress(bytes(range(150)) * 2)[:-9]), "does not expand"),
        (frames_of([300], b"no frame"), "does not expand"),
        (frames_of([300], b"", [1]), "must list places"),
        (frames_of([300], b"", [0, 0]), "must list places"),
        (frames_of([300], b"", [[0]]), "must list places"),
    ],
    ids=range(7),
)
def test_a_wrong_frame_is_refused_before_it_takes_memory(frames, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match=cause):
            decode(frames)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_what_would_expand_past_the_limit_is_sent_as_it_is(monkeypatch):
    monkeypatch.setattr(codec, "MAX_EXPANDED_BYTES", 1500)
    message = Message("step", {}, dict.fromkeys("ab", np.zeros(1000, np.uint8)))
    frames = list(map(bytes, encode(message, compress=True)))
    assert len(frames[2]) < len(frames[3]) == 1000
    assert decode(frames).arrays["a"].shape == (1000,)


def test_the_manuals_vector_expands():
    page = (ROOT / "docs/protocol.md").read_text()
    vector = re.search(r"### A compressed array.*?```text\n(.*?)```", page, re.S)[1]
    message = decode([bytes.fromhex(frame) for frame in re.split(r"(?m)^\d: ", vector)[1:]])
    assert message.arrays["observation.0"].tolist() == [[1.0, -2.0] * 32]
