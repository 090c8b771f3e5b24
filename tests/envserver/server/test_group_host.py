"""A worker's replies, against the test vectors in docs/protocol.md."""

import re

from processes import ENVS, EXAMPLES

from rollcast.envserver.recipe import Recipe
from rollcast.envserver.server.group_host import GroupHost
from rollcast.proto.codec import Message, decode, encode


def test_the_pages_bytes_are_those_that_a_worker_takes_and_gives():
    page = (EXAMPLES.parent / "docs/protocol.md").read_text().partition("## Test vectors")[2]
    page = page.partition("### A game")[0]
    messages = [
        [bytes.fromhex(frame) for frame in re.split(r"(?m)^\d: ", block)[1:]]
        for block in re.findall(r"(?s)```text\n(.*?)```", page)
    ]
    hello, *exchanges = messages
    assert list(map(bytes, encode(Message("hello"), 1))) == hello
    assert len(exchanges) == 4
    host = GroupHost(Recipe(f"{ENVS}:Constant", max_episode_steps=1))
    host.admit("r", 0, 0, 1)
    for frames, expected in zip(exchanges[::2], exchanges[1::2], strict=True):
        request = decode(frames)
        assert list(map(bytes, encode(host.handle(request), request.fields["id"]))) == expected
