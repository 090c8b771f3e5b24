"""A real env server, spoken to over real sockets."""

import signal
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np
import psutil
import pytest
from envs import SPACES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from processes import ENVS, free_port, until
from rollouts import recipe

from rollcast.envserver.client.links import ServedLink
from rollcast.envserver.client.servers import query_servers
from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.local.group import Group
from rollcast.envserver.local.observations import ObservationReader
from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.proto.codec import MAX_HEADER_BYTES, Message, encode
from rollcast.proto.connection import Connection, NoReplyError, wait_for
from rollcast.proto.sockets import Listener, RefusalError
from rollcast.runtime.errors import RollcastError


def link_to(server, size=2):
    (offer,) = query_servers([Address.parse(server.address)], 30)
    return closing(ServedLink(offer.address, offer.description, "run", 0, 0, size, 30, 30))


def ask(connection, kind, arrays=None, **fields):
    return wait_for(connection.ask(Message(kind, fields, arrays or {}), 30))


def refusal(*arguments, **fields):
    with pytest.raises(RefusalError) as error:
        ask(*arguments, **fields)
    return error.value.code


def test_a_group_that_was_idle_while_its_worker_was_replaced_reports_a_lost_link(shell):
    """Otherwise one death would cost a restart for each such group."""
    bind = f"ipc://{shell.environment['TMPDIR']}/server"
    server = shell.serve(f"{ENVS}:Constant", "--envs", 4, "--workers", 1, "--bind", bind)
    with link_to(server) as idle:
        wait_for(idle.reset([0, 1]))
        server.descendants("rollcast.envserver.server.worker")[0].kill()
        server.wait_for("Starting another")
        with closing(replace(idle, group=1, _worker=None)) as other:
            wait_for(other.reset([0, 1]))
        with pytest.raises(NoReplyError, match="worker died"):
            wait_for(idle.step((np.zeros(2, np.int64),), 1))


def test_no_action_is_applied_twice_or_in_an_old_epoch(shell):
    address = Address.parse(shell.serve(f"{ENVS}:Constant", "--workers", 1).address)
    group = {"run": "run", "group": 0}
    action = {"action.0": np.zeros(1, np.int64)}
    with closing(Connection(address)) as server:
        port = ask(server, "open", **group, epoch=0, size=1).fields["port"]
        assert port != address.port
        with closing(Connection(Address(address.host, port))) as worker:
            ask(worker, "reset", **group, epoch=0, seq=0, seeds=[0])
            replies = [ask(worker, "step", action, **group, epoch=0, seq=n) for n in (1, 1, 2)]
            assert [reply.arrays["info"][0, 0] for reply in replies] == [1, 1, 2]
            assert refusal(worker, "step", action, **group, epoch=0, seq=9) == "bad_seq"
            assert refusal(worker, "step", **group, epoch=0, seq=3) == "bad_request"
            ask(server, "open", **group, epoch=1, size=1)
            assert refusal(worker, "step", action, **group, epoch=0, seq=3) == "old_epoch"
        assert refusal(server, "open", **group, epoch=0, size=1) == "old_epoch"
        assert refusal(server, "open", run="run", group=1, epoch=0, size=10**12) == "full"
        assert refusal(server, "dance") == "bad_request"
        server.socket.send_multipart([b"not", b"a message"])
        assert until(server.receive).fields["code"] == "bad_request"
        assert ask(server, "hello").fields["capacity"] == 8


JUNK = st.recursive(
    st.none() | st.booleans() | st.floats() | st.binary(max_size=8),
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@st.composite
def spoiled(draw, message):
    """Return the frames of a message that has been truncated, oversized or mistyped."""
    version, packed, *buffers = map(bytes, encode(message))
    header = msgpack.unpackb(packed)
    match draw(st.sampled_from(["cut", "few", "many", "huge", "claims", "field", "array"])):
        case "cut":
            frames = [version, packed, *buffers]
            index = draw(st.integers(0, len(frames) - 1))
            frames[index] = frames[index][: draw(st.integers(0, len(frames[index]) - 1))]
            return frames
        case "few":
            return [version, packed, *buffers][: draw(st.integers(1, 1 + len(buffers)))]
        case "many":
            return [version, packed, *buffers, *[b"x"] * draw(st.sampled_from([1, 2000]))]
        case "huge":
            header["padding"] = bytes(MAX_HEADER_BYTES)
        case "claims":
            header["arrays"] = [["action.0", "<i8", [2 ** draw(st.integers(20, 63))]]]
            buffers = [b""]
        case "field":
            name = draw(st.sampled_from(["kind", "id", *message.fields]))
            header[name] = draw(JUNK.filter(lambda value: (name, value) != ("seeds", [None])))
        case "array":
            header["arrays"] = [["action.0", "<i8", [1]]]
            buffers = [bytes(8)]
            header["arrays"][0][draw(st.integers(0, 2))] = draw(JUNK)
    return [version, msgpack.packb(header), *buffers]


def test_every_spoiled_message_gets_an_error_and_the_server_serves_on(shell):
    address = Address.parse(shell.serve(f"{ENVS}:Counter", "--workers", 1).address)
    seat = {"run": "run", "group": 0, "epoch": 0}
    action = {"action.0": np.zeros(1, np.int64)}
    with ExitStack() as stack:
        server = stack.enter_context(closing(Connection(address)))
        port = ask(server, "open", **seat, size=1).fields["port"]
        worker = stack.enter_context(closing(Connection(Address(address.host, port))))
        ask(worker, "reset", **seat, seq=0, seeds=[0])
        requests = [
            (server, Message("open", seat | {"size": 1})),
            (worker, Message("step", seat | {"seq": 1}, action)),
            (worker, Message("reset", seat | {"seq": 1, "seeds": [0]})),
            (worker, Message("look", {"group": 0, "envs": [0], "side": 64})),
        ]

        @settings(max_examples=250, suppress_health_check=list(HealthCheck))
        @given(st.data())
        def refuses(data):
            peer, message = requests[data.draw(st.integers(0, len(requests) - 1))]
            peer.socket.send_multipart(data.draw(spoiled(message)))
            assert peer.socket.poll(30_000)
            reply = peer.receive()
            assert (reply.kind, reply.fields.get("code")) == ("error", "bad_request")

        refuses()
        assert ask(worker, "step", action, **seat, seq=1).arrays["reward"] == [1]
        assert ask(server, "hello").kind == "welcome"


def test_workers_keep_to_their_ports(shell):
    port = free_port()
    server = shell.serve("cartpole", "--workers", 1, "--worker-ports", f"{port}-{port}")
    with closing(Connection(Address.parse(server.address))) as door:
        assert ask(door, "open", run="run", group=0, epoch=0, size=1).fields["port"] == port
    taken = "envserver", "cartpole", "--worker-ports", port
    assert f"No port from {port} to {port} is free" in shell.run(*taken, "--workers", 1, status=1)
    assert "each of the 2 workers" in shell.run(*taken, "--workers", 2, status=1)


@pytest.mark.parametrize("name", ["Counter", "Recall"])
def test_an_isolated_group_steps_as_a_plain_one_does(name):
    plain = recipe(name, **({"masked": "info"} if name == "Recall" else {}))
    with closing(make_group(replace(plain, isolate=True), 2)) as apart:
        together = make_group(plain, 2)
        np.testing.assert_equal(seen := apart.reset([3, 4]), together.reset([3, 4]))
        assert apart.description == together.description
        for _ in range(12):
            action = (seen[-1].argmax(axis=1) if name == "Recall" else np.zeros(2, np.int64),)
            ours = apart.step(action)
            theirs = together.step(action)
            np.testing.assert_equal(ours[:6], theirs[:6])
            np.testing.assert_equal(ours.episodes, theirs.episodes)
            seen = ours.observation
        np.testing.assert_equal(tuple(apart.look([1])[0]), tuple(together.look([1])[0]))


def test_an_error_reply_carries_the_environments_traceback(shell):
    with link_to(shell.serve(f"{ENVS}:Fragile", "--kwarg", "fault=raise")) as link:
        wait_for(link.reset([0, 1]))
        with pytest.raises(RefusalError, match=r'(?s)Traceback.*envs.py", line.*fell over'):
            for seq in range(1, 21):
                wait_for(link.step((np.zeros(2, np.int64),), seq))


def test_an_atari_server_sends_single_frames_on_loopback_without_torch(shell):
    server = shell.serve("pong", "--workers", 2)
    with link_to(server) as link:
        assert (link.description.stack, link.description.native) == (4, True)
        assert wait_for(link.reset([0, 1]))[0].shape == (2, 84, 84)
    processes = [psutil.Process(server.pid), *server.descendants("worker")]
    assert len(processes) == 3
    for process in processes:
        assert not [part.path for part in process.memory_maps() if "libtorch" in part.path]
        assert {socket.laddr.ip for socket in process.net_connections()} == {"127.0.0.1"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_server_takes_its_workers_with_it(shell, number):
    server = shell.serve("CartPole-v1", "--bind", "ipc://door", "--workers", 2)
    server.send_signal(number)
    server.finish(0 if number == signal.SIGINT else -number)
    shell.assert_nothing_left()
    assert (shell.folder / "door").exists() == (number == signal.SIGKILL)


def test_a_server_refuses_an_address_that_is_taken_or_open_to_others(shell):
    taken = shell.serve("CartPole-v1", "--workers", 1).address
    (shell.folder / "thesis").write_text("precious")
    for address in (taken, "ipc://thesis"):
        assert "already in use" in shell.run("envserver", "cartpole", "--bind", address, status=1)
    assert (shell.folder / "thesis").read_text() == "precious"
    assert "--insecure" in shell.run("envserver", "cartpole", "--bind", "tcp://*:*", status=1)


@pytest.mark.parametrize("name", ["envs:Constant", "envs:Registered-v0", f"{ENVS}:Constant"])
def test_environments_are_found_by_each_kind_of_name(name):
    group = Group(Recipe(name, wrappers=["gymnasium.wrappers:ClipReward(max_reward=0.5)"]), 1)
    group.reset([0])
    assert group.step((np.zeros(1, np.int64),)).reward == [0.5]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Recipe("cartpole-v1"), "Did you mean CartPole-v1"),
        (Recipe("no_such_module:Env"), "Cannot import no_such_module"),
        (Recipe("nowhere.py:make_env"), f"no file {Path.cwd()}/nowhere.py"),
        (Recipe("builtins:object"), "not a gymnasium.Env"),
        (Recipe("Acrobot-v1", {"colour": 1}), "unexpected keyword argument 'colour'"),
        (Recipe("Acrobot-v1", wrappers=["TimeLimt(5)"]), "Did you mean TimeLimit"),
        (Recipe("Acrobot-v1", wrappers=["TimeLimit(exit())"]), "Python literals"),
    ],
)
def test_a_recipe_that_cannot_be_made_says_why(broken, message):
    with pytest.raises(RollcastError, match=message):
        describe(broken)


def test_a_category_outside_its_space_is_a_fault():
    observer = ObservationReader(SPACES["multi_discrete"], SPACES["discrete"])
    assert observer([[1, 3], [-2, 4]], {})[0].tolist() == [[1, 3], [-2, 4]]
    for outside in ([[2, 3], [-2, 4]], [[1, 0], [-2, 4]]):
        with pytest.raises(RollcastError, match="outside MultiDiscrete"):
            observer(outside, {})


def test_one_process_can_connect_to_hundreds_of_groups():
    with ExitStack() as stack:
        listener = stack.enter_context(closing(Listener(Address("127.0.0.1"))))
        many = [stack.enter_context(closing(Connection(listener.address))) for _ in range(400)]
        many[-1].send(Message("hello"))
        assert until(listener.receive).message.kind == "hello"
