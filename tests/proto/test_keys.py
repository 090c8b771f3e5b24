"""Which clients a server admits.

The interface name `lo` is loopback, but Rollcast treats it as reachable from outside, like any
other name.
"""

import stat
import time
from contextlib import closing, suppress

import pytest
import zmq
from env_servers import RUN, ask, connected, link_to
from processes import free_port, until

from rollcast.envserver.client.servers import query_servers
from rollcast.proto.access.refusals import RefusalLog
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, encode
from rollcast.proto.connection import Connection, wait_for
from rollcast.proto.keys import BadKeyError, load_key, make_key
from rollcast.proto.sockets import Listener


@pytest.fixture
def key(tmp_path, monkeypatch):
    """The path of this process's key, which has not been made yet."""
    path = tmp_path / "new/key"
    monkeypatch.setenv("ROLLCAST_KEY", str(path))
    return path


@pytest.fixture(scope="module")
def keyed_server(module_shell):
    make_key(module_shell.folder / "key")
    return module_shell.serve("cartpole", "--bind=lo:*", "--workers=1")


@pytest.fixture
def server(keyed_server, module_shell, monkeypatch):
    """A server that needs a key, which this process has."""
    monkeypatch.setenv("ROLLCAST_KEY", str(module_shell.folder / "key"))
    return keyed_server


def test_keygen_makes_one_private_file_and_never_replaces_it(cli, key):
    assert f"Made the key {key}" in cli.run("rollcast", "keygen")
    made = key.read_text()
    assert "Kept" in cli.run("rollcast", "keygen")
    assert list(key.parent.iterdir()) == [key]
    assert key.read_text() == made
    assert stat.S_IMODE(key.stat().st_mode) == 0o600


def test_a_pasted_key_is_the_same_key_and_a_damaged_one_is_named(key):
    make_key(key)
    text = key.read_text()
    clean = load_key()
    for pasted in (
        text.strip(),
        f"\ufeff  {text.upper().strip()} \r\n\r\n",
        text.replace(" ", "\n"),
    ):
        key.write_text(pasted, "utf-8")
        assert load_key() == clean
    for damaged in (b"", text[:-2].encode(), text.encode("utf-16"), 2 * text.encode()):
        key.write_bytes(damaged)
        with pytest.raises(BadKeyError, match="is not a key"):
            load_key()


@pytest.mark.parametrize(
    "command",
    [("envserver", "cartpole", "--bind=lo:*"), ("train", "layout.bind=lo:*", "executor=debug")],
)
def test_listening_outward_needs_a_key(cli, key, command):
    message = cli.run("rollcast", *command, status=1)
    assert "rollcast keygen" in message
    assert "--insecure" in message
    assert not list(cli.folder.glob("runs/*"))


def test_a_missing_or_wrong_key_is_named_at_once(cli, server, monkeypatch):
    make_key(cli.folder / "wrong")
    served = f"environment.servers=[{server.address}]", "environment.connect_timeout_s=1000"
    for command in (
        ("train", *served, "executor=debug"),
        ("viewer", server.address),
        ("actor", server.address, "--connect-timeout=1000"),
    ):
        monkeypatch.setenv("ROLLCAST_KEY", "none")
        assert "needs a key, and there is none" in cli.run("rollcast", *command, status=1)
        monkeypatch.setenv("ROLLCAST_KEY", "wrong")
        assert "refused the key in wrong" in cli.run("rollcast", *command, status=1)
    server.wait_for("Refused a client: It has the wrong key")
    assert server.output.count("wrong key") == 1


def test_a_run_with_the_key_trains_on_the_server(module_shell, server):
    served = f"environment.servers=[{server.address}]"
    run = module_shell.train(served, "layout.actors=1", "training.steps=256")
    assert run.summary["steps"] == 256


def say_hello(context, port, key_pair):
    socket = context.socket(zmq.DEALER)
    if key_pair:
        socket.curve_serverkey = load_key().public
        socket.curve_publickey, socket.curve_secretkey = key_pair
    socket.connect(f"tcp://127.0.0.1:{port}")
    socket.send_multipart(encode(Message("hello")))
    return socket


def test_neither_a_server_nor_its_worker_answers_without_the_secret(shell, key):
    make_key(key)
    port = free_port()
    command = shell.start(
        "envserver", "cartpole", f"--bind=*:{port}", "--workers=1", ROLLCAST_KEY=key
    )
    command.wait_for("Serving")
    with connected(f"127.0.0.1:{port}") as server:
        ports = port, ask(server, "open", run=RUN, group=0, epoch=0, size=1).fields["port"]
    with zmq.Context() as context:
        context.linger = 0
        keyless = [say_hello(context, port, None) for port in ports]
        # These know the server's public key, which is all that CURVE alone asks for.
        strangers = [say_hello(context, port, zmq.curve_keypair()) for port in ports]
        members = [say_hello(context, port, load_key()) for port in ports]
        answered = [bool(socket.poll(30_000)) for socket in members]
        wrongly_answered, _, _ = zmq.select(keyless + strangers, [], [], timeout=1)
        context.destroy()
    assert answered == [True, True]
    assert not wrongly_answered
    command.wait_for("(?s)It has the wrong key.*It has the wrong key")  # the server and its worker


@pytest.mark.slow
def test_a_missing_key_is_logged_unless_the_client_then_presents_it(key, caplog):
    make_key(key)
    for lacks_key in (False, True):
        with closing(Listener(Address("lo"), refusals=RefusalLog())) as listener:
            if lacks_key:
                key.unlink()
            with closing(Connection(listener.address)) as client, suppress(BadKeyError):
                until(lambda: client.check() or client.is_connected)
                client.send(Message("hello"))
                until(listener.receive)
            if lacks_key:
                until(lambda: caplog.messages)
        assert ["It has no key" in line for line in caplog.messages] == [True] * lacks_key


def test_a_request_made_after_the_handshake_has_failed_does_not_block(server):
    with connected(server.address) as connection:  # on loopback it begins without the key
        time.sleep(0.5)
        assert ask(connection, "hello").kind == "welcome"


def test_workers_need_the_key_wherever_their_server_does(server, monkeypatch):
    server.wait_for("lo is loopback here")
    monkeypatch.setattr(Address, "is_private", False)  # as for a host's name that is loopback
    with link_to(server.address, size=1) as link:
        assert wait_for(link.reset([0]))[0].shape == (1, 4)


def test_a_key_holder_does_not_trust_a_keyless_server_unless_told_to(shell, key, monkeypatch):
    make_key(key)
    address = shell.serve("cartpole", "--bind", "lo:*", "--insecure", "--workers", 1).address
    monkeypatch.setattr(Address, "is_private", False)
    with pytest.raises(BadKeyError, match="uses no key"):
        query_servers([Address.parse(address)], 30)
    monkeypatch.setenv("ROLLCAST_INSECURE", "1")
    assert query_servers([Address.parse(address)], 30)[0].capacity == 8


def test_a_user_with_no_home_has_no_key(monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "ROLLCAST_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert load_key() is None
