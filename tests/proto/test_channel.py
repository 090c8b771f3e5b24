"""Both ends of a shared-memory channel, in one process."""

import os
import resource
import socket
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest
from envs import SPACES
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

from rollcast.proto.codec import ProtocolError, decode, encode
from rollcast.proto.description import Description
from rollcast.proto.shared import channel
from rollcast.proto.shared.channel import (
    ChannelClosedError,
    DeclinedError,
    GroupShape,
    Offer,
    WorkerChannel,
)
from rollcast.proto.shared.layout import StepBlock
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step, read_info_columns, step_from_message, step_to_message

SHAPE = GroupShape(Description("test", SPACES["box"], SPACES["discrete"]), 2, StepOptions())
ACTION = (np.array([1, -1]),)


def sample(leaves, rows, rng):
    return tuple(rng.integers(0, 2, (rows, *leaf.shape)).astype(leaf.dtype) for leaf in leaves)


def random_step(shape, rng):
    description, size, options = shape
    terminated, truncated = rng.random((2, size)) < 0.2
    ended = (terminated | truncated).nonzero()[0].tolist()
    resets = 0 if options.next_step else len(ended)
    info = {name: rng.normal(size=size) for name in ["lives", "é"][: rng.integers(3)]}
    infos = [{}, {"n": 2**40}, {"array": np.eye(2), "more": {"text": "é"}}][: rng.integers(1, 4)]

    def some_infos(rows):
        return [infos[n] for n in rng.integers(len(infos), size=rows)] if options.infos else ()

    step = Step(
        sample(description.observation_leaves, size, rng),
        rng.normal(size=size),
        terminated,
        truncated,
        sample(description.observation_leaves, resets, rng) if resets else (),
        info,
        [(env, rng.normal(), env + 1) for env in ended],
        some_infos(size),
        some_infos(resets),
    )
    if options.infos and not resets and rng.random() < 0.3:
        columns = {"n": list(range(size)), "x": [0.5] * size, "flag": [True] * size}
        return step._replace(info={}, infos=(), info_columns=columns)
    return step


def as_lists(step):
    episodes = list(map(list, step.episodes))
    return (*step[:6], episodes, list(step.infos), list(step.reset_infos), step.info_columns)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def offer():
    with closing(Offer()) as offer:
        yield offer


def take_up(offer, stack, **changes):
    worker = WorkerChannel.connect(list(offer.fields["share"]._replace(**changes)), SHAPE)
    return worker and stack.enter_context(closing(worker))


@pytest.fixture
def ends(offer, stack):
    worker = take_up(offer, stack)
    return stack.enter_context(closing(offer.accept(SHAPE))), worker


@given(
    st.sampled_from([name for name in SPACES if name != "text"]),
    st.integers(1, 9),
    st.builds(StepOptions, next_step=st.booleans(), infos=st.booleans(), hindsight=st.just(())),
    st.integers(0, 2**32),
)
def test_a_block_gives_the_steps_that_messages_do(name, size, options, seed):
    rng = np.random.default_rng(seed)
    description = Description(name, SPACES[name], SPACES[name])
    shape = GroupShape(description, size, options)
    memory = bytearray(shape.block_bytes)
    writer = StepBlock(memory, *shape)
    reader = StepBlock(memory, *shape)
    pairs = []
    for _ in range(4):
        action = sample(description.action_leaves, size, rng)
        assert writer.write_action(action)
        pairs.append((reader.read_action(), action))
        step = random_step(shape, rng)
        message = decode(list(map(bytes, encode(step_to_message(step)))))
        sent = step_from_message(message, description.observation_leaves, size, options.next_step)
        pairs.append((as_lists(reader.read_step(*writer.write_step(step))), as_lists(sent)))
    # Only now, since what was read must outlast later steps.
    for shared, expected in pairs:
        assert data_equivalence(shared, expected, exact=True), (shared, expected)


@given(st.binary(min_size=1, max_size=40), st.integers(0, 2**32 - 1), st.integers(0, 40))
def test_any_bytes_in_a_block_give_a_step_or_a_protocol_error(junk, episodes, extra_bytes):
    memory = bytearray((junk * SHAPE.block_bytes)[: SHAPE.block_bytes])
    block = StepBlock(memory, *SHAPE)
    for counts in [(episodes, 0), (1, 0), (0, extra_bytes), (0, episodes)]:
        try:
            step = block.read_step(*counts)
        except ProtocolError:
            continue
        assert len(step.episodes) == counts[0]
        assert all(env in (0, 1) for env, _, _ in step.episodes)


def test_a_step_goes_there_and_back(ends):
    client, worker = ends
    assert worker.receive_action() is None
    client.send_action(ACTION, 7, 2.5)
    assert data_equivalence(worker.receive_action(), (ACTION, 7, 2.5))
    assert client.receive_step(7) is None
    step = random_step(SHAPE, np.random.default_rng(0))
    worker.send_step(step, 7, 0.25, 100.0)
    received, seconds, began = client.receive_step(7)
    assert data_equivalence(as_lists(received), as_lists(step), exact=True)
    assert (seconds, began) == (0.25, 100.0)
    worker.send_step(step, 7, 0.25, 100.0)
    with pytest.raises(ProtocolError, match="seq 7, not 8"):
        client.receive_step(8)
    worker.close()
    with pytest.raises(ChannelClosedError):
        client.receive_step(8)


def test_what_does_not_fit_is_left_to_zeromq(ends):
    client, worker = ends
    for action in [(np.zeros(1, int),), (np.zeros(2),), ()]:
        with pytest.raises(DeclinedError):
            client.send_action(action, 1, 0)
    step = random_step(SHAPE, np.random.default_rng(0))
    for text in ("x" * 100_000, "\ud800"):
        worker.send_step(step._replace(infos=[{"text": text}, {}]), 1, 0, 0)
        with pytest.raises(DeclinedError):
            client.receive_step(1)


def test_a_client_refuses_a_peer_without_the_workers_token(offer, stack):
    assert take_up(offer, stack, worker=bytes(16))
    assert offer.accept(SHAPE) is None


def test_a_worker_refuses_a_peer_without_the_clients_token(offer, stack):
    worker = take_up(offer, stack, client=bytes(16))
    stack.enter_context(closing(offer.accept(SHAPE))).send_action(ACTION, 1, 0)
    with pytest.raises(ChannelClosedError):
        worker.receive_action()


def test_a_client_refuses_a_block_of_another_size(offer, stack):
    assert take_up(offer, stack)
    assert offer.accept(SHAPE._replace(size=3)) is None


def test_a_client_refuses_a_block_that_could_shrink(offer, stack):
    tokens = offer.fields["share"]
    memory = os.memfd_create("unsealed")
    stack.callback(os.close, memory)
    os.ftruncate(memory, SHAPE.block_bytes)
    peer = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    peer.connect(tokens.address)
    socket.send_fds(peer, [tokens.worker], [memory])
    assert offer.accept(SHAPE) is None


@pytest.mark.parametrize("field", ["text", [], [b"a", b"b", b"c"], [1, 2, 3], {"a": 1}])
def test_a_malformed_offer_is_turned_down(field):
    assert WorkerChannel.connect(field, SHAPE) is None


def test_an_offer_that_is_out_of_reach_is_turned_down(offer, stack):
    offer.close()
    assert take_up(offer, stack) is None


def test_a_worker_without_room_for_the_block_turns_the_offer_down(offer, stack, monkeypatch):
    files = psutil.Process().num_fds()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with ExitStack() as limited:
        limited.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        worker = take_up(offer, stack)
    assert worker is None
    assert offer.accept(SHAPE) is None
    assert psutil.Process().num_fds() <= files
    monkeypatch.setattr(channel, "MAX_BLOCK_BYTES", SHAPE.block_bytes - 1)
    assert take_up(offer, stack) is None


def test_the_switch_turns_off_both_ends(offer, stack, monkeypatch):
    monkeypatch.setenv("ROLLCAST_SHARED_MEMORY", "0")
    assert take_up(offer, stack) is None
    assert not Offer().fields


@pytest.mark.parametrize("columns", [[1, 2], {"a": [1]}, {"a": [1, "2"]}, {"a": b"12"}, None])
def test_malformed_info_columns_are_refused(columns):
    with pytest.raises(ProtocolError, match="must map each name to 2 numbers"):
        read_info_columns({"info_columns": columns}, 2)
