"""Another user of this machine, at either end of a connection that has no key."""

import os
import socket
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
import zmq
from env_servers import RUN, ask, connected
from other_user import as_another_user, needs_root, tunnel
from processes import ALONE, EXAMPLES, until
from small_runs import PACED, SMALL

from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, decode, encode
from rollcast.proto.connection import Connection, NoReplyError, wait_for
from rollcast.proto.keys import BadKeyError, make_key
from rollcast.proto.sockets import Listener

pytestmark = [needs_root, pytest.mark.subprocess]
LOOPBACK = Address("127.0.0.1")
OUTCOMES = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["tcp", "ipc"])
def free_address(request, stack):
    """A port on loopback, or a socket file that any user may make and open."""
    if request.param == "tcp":
        return LOOPBACK
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    folder.chmod(0o1777)
    stack.callback(os.umask, os.umask(0))
    return Address(path=str(folder / "socket"))


def plain_socket(stack, kind):
    made = stack.enter_context(zmq.Context.instance().socket(kind))
    made.linger = 0
    made.rcvtimeo = 30_000
    return made


def gets_in(stack, address, kind=zmq.DEALER, patience_ms=20_000):
    """Return whether a plain client finishes its handshake. It has a request ready to go."""
    client = plain_socket(stack, kind)
    client.handshake_ivl = patience_ms
    with client, client.get_monitor_socket(OUTCOMES) as events:
        client.connect(str(address))
        client.send_multipart(encode(Message("hold", {"run": "theirs"})), zmq.DONTWAIT)
        assert events.poll(30_000)
        outcome = int.from_bytes(events.recv_multipart()[0][:2], sys.byteorder)
        client.disable_monitor()
    return outcome == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_a_listener_hears_its_own_users_tunnel_and_not_another_users(stack, free_address):
    listener = stack.enter_context(closing(Listener(free_address)))
    assert not gets_in(stack, stack.enter_context(tunnel(listener.address)))
    own = plain_socket(stack, zmq.DEALER)
    own.connect(str(stack.enter_context(tunnel(listener.address, os.getuid()))))
    own.send_multipart(encode(Message("hello")))
    assert until(listener.receive).message.kind == "hello"


READY = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
HANDSHAKES = {
    "ZMTP 3": b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0") + READY,
    "ZMTP 2, which has no authentication": b"\xff" + bytes(8) + b"\x7f\x01\x05\0\0",
    "silence": b"",
}


@pytest.mark.parametrize("handshake", HANDSHAKES.values(), ids=HANDSHAKES)
def test_strangers_who_speak_for_themselves_are_not_heard_and_hold_nobody_up(stack, handshake):
    listener = stack.enter_context(closing(Listener(LOOPBACK)))
    version, header = encode(Message("hold"))
    request = b"\x01\x01" + version + bytes([0, len(header)]) + header
    with as_another_user():
        strangers = [stack.enter_context(socket.socket()) for _ in range(20)]
    for number, stranger in enumerate(strangers):
        own = plain_socket(stack, zmq.DEALER)
        own.connect(str(listener.address))
        own.send_multipart(encode(Message("hello")))
        stranger.connect((listener.address.host, listener.address.port))
        stranger.send(handshake)
        assert listener.socket.poll(30_000)
        assert listener.receive().message.kind == "hello"
        with suppress(OSError):
            stranger.send(handshake and request)
        if number % 2:
            stranger.close()
    assert listener.receive() is None


def test_a_client_tells_another_users_server_nothing(stack, free_address):
    server = plain_socket(stack, zmq.ROUTER)
    server.bind(str(LOOPBACK))
    theirs = stack.enter_context(tunnel(server.last_endpoint.decode(), at=free_address))
    with closing(Connection(theirs)) as client, pytest.raises(BadKeyError, match="another user"):
        wait_for(client.ask(Message("hello"), 5))
    assert not server.poll(0)


def test_a_port_that_another_user_takes_over_is_not_used_again(stack):
    server = plain_socket(stack, zmq.ROUTER)
    server.bind(str(LOOPBACK))
    target = server.last_endpoint.decode()
    with tunnel(target, os.getuid()) as address:
        client = stack.enter_context(closing(Connection(address)))
        client.send(Message("hello"))
        until(lambda: client.check() or server.poll(0))
        assert decode(server.recv_multipart()[1:]).kind == "hello"
    stack.enter_context(tunnel(target, at=address))
    with pytest.raises(NoReplyError, match="was lost"):
        until(client.check)
    with pytest.raises(BadKeyError, match="another user"):
        wait_for(client.ask(Message("hello"), 5))
    assert not server.poll(0)


@pytest.mark.parametrize("host", ["127.0.0.1", "lo"], ids=["--insecure", "a key"])
def test_users_can_share_a_server_on_purpose(stack, monkeypatch, tmp_path, host):
    make_key(tmp_path / "key")
    monkeypatch.setenv("ROLLCAST_KEY", str(tmp_path / "key"))
    monkeypatch.setenv("ROLLCAST_INSECURE", str(int(host != "lo")))
    listener = stack.enter_context(closing(Listener(Address(host))))
    client = stack.enter_context(closing(Connection(stack.enter_context(tunnel(listener.address)))))
    asking = client.ask(Message("hello"), 30)
    assert until(lambda: next(asking) and listener.receive()).message.kind == "hello"


def test_neither_an_env_server_nor_its_worker_lets_another_user_in(shell, cli, stack):
    server = shell.serve("CartPole-v1", "--vectorize=scalar", "--workers=1")
    theirs = stack.enter_context(tunnel(server.address))
    assert not gets_in(stack, theirs)
    assert "belongs to another user" in cli.run("rollcast", "check", theirs, status=1)
    with connected(server.address) as own:
        port = ask(own, "open", run=RUN, group=0, epoch=0, size=1).fields["port"]
        assert not gets_in(stack, stack.enter_context(tunnel(Address("127.0.0.1", port))))
    server.wait_for("Refused a client: It belongs to another user")


def test_another_user_reaches_neither_the_rank_nor_the_actor_of_a_run_on_loopback(shell, stack):
    layout = "layout.bind=127.0.0.1:*", "layout.envs=inline", "executor=debug"
    _, run = shell.under_way(*ALONE, *SMALL, PACED, *layout)
    live = until(lambda: (run.path / "live.json").exists() and run.read("live.json"))
    rank, actor = (process["addresses"][-1] for process in (live["learner"], *live["servers"]))
    for address in (rank, actor):
        assert not gets_in(stack, stack.enter_context(tunnel(address)))
        assert gets_in(stack, stack.enter_context(tunnel(address, os.getuid())))


def test_another_user_can_neither_use_a_cpprl_server_nor_keep_its_owner_off(shell, stack):
    address = shell.serve("CartPole-v1", "--dialect=cpprl", "--bind=127.0.0.1:*").address
    theirs = stack.enter_context(tunnel(address))
    assert not gets_in(stack, theirs, zmq.PAIR)
    plain_socket(stack, zmq.PAIR).connect(str(theirs))  # which goes on trying
    own = plain_socket(stack, zmq.PAIR)
    own.connect(address)
    assert own.recv() == b"Connection established"


def test_the_standalone_server_lets_only_its_own_user_in(shell, stack, free_address):
    (shell.folder / "mine.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv")
    script = EXAMPLES / "standalone_server.py"
    server = shell.start(sys.executable, script, "mine.py:CartPoleEnv", f"--bind={free_address}")
    address = server.wait_for(r"Serving \S+ at (\S+) ")[1]
    assert not gets_in(stack, stack.enter_context(tunnel(address)))
    with connected(address) as own:
        assert ask(own, "hold", run=RUN).kind == "held"


def test_a_stranger_who_cannot_be_judged_is_not_let_in(stack, monkeypatch):
    monkeypatch.setattr("rollcast.proto.access.gate._DROP_TIMEOUT_S", 0)
    monkeypatch.setattr("rollcast.proto.access.gate.Monitor.is_own", lambda *_: None)
    listener = stack.enter_context(closing(Listener(LOOPBACK)))
    assert not gets_in(stack, stack.enter_context(tunnel(listener.address)), patience_ms=300)
    assert listener.receive() is None
