"""A real env server, spoken to over real sockets."""

import signal
from contextlib import ExitStack, closing
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from env_servers import RUN, ask, connected, link_to, refusal_code
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from processes import ENVS, free_port, until

from rollcast.proto.addresses import Address
from rollcast.proto.codec import MAX_HEADER_BYTES, Message, encode
from rollcast.proto.connection import Connection, NoReplyError, wait_for
from rollcast.proto.sockets import RefusalError

GROUP = {"run": RUN, "group": 0}
ACTION = {"action.0": np.zeros(1, np.int64)}


@pytest.fixture(scope="module")
def worker_port():
    return free_port()


@pytest.fixture(scope="module")
def address(module_shell, worker_port):
    """A server of environments that pay 1 a step, and raise on their 20th."""
    options = "--kwarg=fault=raise", "--workers=1", f"--worker-ports={worker_port}-{worker_port}"
    return module_shell.serve(f"{ENVS}:Fragile", *options).address


def test_a_group_that_was_idle_while_its_worker_was_replaced_reports_a_lost_link(shell):
    """Otherwise one death would cost a restart for each such group."""
    bind = f"ipc://{shell.environment['TMPDIR']}/server"
    server = shell.serve(f"{ENVS}:Constant", "--envs", 4, "--workers", 1, "--bind", bind)
    with link_to(server.address) as idle:
        wait_for(idle.reset([0, 1]))
        server.descendants("rollcast.envserver.server.worker")[0].kill()
        server.wait_for("Starting another")
        with closing(replace(idle, group=1, _worker=None)) as other:
            wait_for(other.reset([0, 1]))
        with pytest.raises(NoReplyError, match="worker died"):
            wait_for(idle.step((np.zeros(2, np.int64),), 1))


def test_no_action_is_applied_twice_or_in_an_old_epoch(address):
    with connected(address) as server:
        port = ask(server, "open", **GROUP, epoch=0, size=1).fields["port"]
        assert port != server.address.port
        with closing(Connection(Address(server.address.host, port))) as worker:
            ask(worker, "reset", **GROUP, epoch=0, seq=0, seeds=[0])
            replies = [ask(worker, "step", ACTION, **GROUP, epoch=0, seq=n) for n in (1, 1, 2)]
            assert [reply.arrays["info"][0, 0] for reply in replies] == [1, 1, 2]
            assert refusal_code(worker, "step", ACTION, **GROUP, epoch=0, seq=9) == "bad_seq"
            assert refusal_code(worker, "step", **GROUP, epoch=0, seq=3) == "bad_request"
            ask(server, "open", **GROUP, epoch=1, size=1)
            assert refusal_code(worker, "step", ACTION, **GROUP, epoch=0, seq=3) == "old_epoch"
        assert refusal_code(server, "open", **GROUP, epoch=0, size=1) == "old_epoch"


def test_a_server_refuses_what_it_cannot_do_and_serves_on(address):
    with connected(address) as server:
        assert refusal_code(server, "open", **GROUP, epoch=0, size=10**12) == "full"
        assert refusal_code(server, "dance") == "bad_request"
        server.socket.send_multipart([b"not", b"a message"])
        assert until(server.receive).fields["code"] == "bad_request"
        assert ask(server, "hello").fields["capacity"] == 8


JUNK = st.recursive(
    st.none() | st.booleans() | st.floats() | st.binary(max_size=8),
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@st.composite
def corrupted(draw, message):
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


def test_every_corrupt_message_gets_an_error_and_the_server_serves_on(address):
    group = GROUP | {"epoch": 0}
    with ExitStack() as stack:
        server = stack.enter_context(connected(address))
        port = ask(server, "open", **group, size=1).fields["port"]
        worker = stack.enter_context(closing(Connection(Address(server.address.host, port))))
        ask(worker, "reset", **group, seq=0, seeds=[0])
        requests = [
            (server, Message("open", group | {"size": 1})),
            (worker, Message("step", group | {"seq": 1}, ACTION)),
            (worker, Message("reset", group | {"seq": 1, "seeds": [0]})),
            (worker, Message("look", {"group": 0, "envs": [0], "side": 64})),
        ]

        @settings(max_examples=250, suppress_health_check=list(HealthCheck))
        @given(st.data())
        def refuses(data):
            peer, message = requests[data.draw(st.integers(0, len(requests) - 1))]
            peer.socket.send_multipart(data.draw(corrupted(message)))
            assert peer.socket.poll(30_000)
            reply = peer.receive()
            assert (reply.kind, reply.fields.get("code")) == ("error", "bad_request")

        refuses()
        assert ask(worker, "step", ACTION, **group, seq=1).arrays["reward"] == [1]
        assert ask(server, "hello").kind == "welcome"


def test_workers_keep_to_their_ports(shell, cli, address, worker_port):
    with connected(address) as server:
        assert ask(server, "open", **GROUP, epoch=0, size=1).fields["port"] == worker_port
    same_port = "envserver", "cartpole", f"--worker-ports={worker_port}"
    output = shell.run(*same_port, "--workers=1", status=1)
    assert f"No port from {worker_port} to {worker_port} is free" in output
    assert "each of the 2 workers" in cli.run("rollcast", *same_port, "--workers=2", status=1)


def test_an_error_reply_carries_the_environments_traceback(address):
    with link_to(address) as link:
        wait_for(link.reset([0, 1]))
        with pytest.raises(RefusalError, match=r'(?s)Traceback.*envs.py", line.*fell over'):
            for seq in range(1, 21):
                wait_for(link.step((np.zeros(2, np.int64),), seq))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_server_takes_its_workers_with_it(shell, number):
    server = shell.serve("CartPole-v1", "--bind", "ipc://door", "--workers", 2)
    server.send_signal(number)
    server.finish(0 if number == signal.SIGINT else -number)
    shell.assert_nothing_left()
    assert (shell.folder / "door").exists() == (number == signal.SIGKILL)


def test_a_server_refuses_an_address_that_is_taken_or_open_to_others(cli, address, monkeypatch):
    def error_for(bind):
        return cli.run("rollcast", "envserver", "cartpole", "--bind", bind, status=1)

    monkeypatch.setenv("ROLLCAST_KEY", str(cli.folder / "absent"))
    (cli.folder / "thesis").write_text("precious")
    assert "already in use" in error_for(address)
    assert "already in use" in error_for("ipc://thesis")
    assert (cli.folder / "thesis").read_text() == "precious"
    assert "--insecure" in error_for("tcp://*:*")


@pytest.mark.parametrize("flag", ["--envs", "--workers"])
def test_an_absurd_size_is_refused(cli, flag):
    # The address is refused too, so that no server starts if the size is let through.
    words = "envserver", "cartpole", f"{flag}=1000000000", "--bind=nonsense"
    assert f"{flag} is 1,000,000,000, and the limit" in cli.run("rollcast", *words, status=1)
