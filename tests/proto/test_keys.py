"""Who is let in. The interface name `lo` is loopback, but is treated as outward like any other."""

import stat
import time
from contextlib import closing

import pytest
import zmq
from processes import ALONE, free_port

from rollcast.envserver.client.links import ServedLink
from rollcast.envserver.client.servers import query_servers
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, encode
from rollcast.proto.connection import Connection, wait_for
from rollcast.proto.keys import BadKeyError, load_key, make_key


@pytest.fixture
def key(shell, monkeypatch):
    path = shell.folder / "key"
    monkeypatch.setenv("ROLLCAST_KEY", str(path))
    make_key(path)
    return path


def test_keygen_makes_one_private_file_and_never_replaces_it(shell):
    path = shell.folder / "new/key"
    assert f"Made the key {path}" in shell.run("rollcast", "keygen", ROLLCAST_KEY=path)
    made = path.read_text()
    assert "Kept" in shell.run("rollcast", "keygen", ROLLCAST_KEY=path)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == made
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_pasted_key_is_the_same_key_and_a_damaged_one_is_named(key):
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
    "command", [("envserver", "cartpole", "--bind=lo:*"), (*ALONE, "layout.bind=lo:*")]
)
def test_listening_outward_needs_a_key(shell, command):
    message = shell.run(*command, status=1)
    assert "rollcast keygen" in message and "--insecure" in message
    assert not list(shell.folder.glob("runs/*"))


def test_a_missing_or_wrong_key_is_named_at_once(shell, key):
    address = shell.serve("cartpole", "--bind", "lo:*", "--workers", 1).address
    make_key(shell.folder / "wrong")
    served = f"environment.servers=[{address}]", "environment.connect_timeout_s=1000"
    for command in (
        (*ALONE, *served),
        ("viewer", address),
        ("actor", address, "--connect-timeout=1000"),
    ):
        assert "needs a key, and there is none" in shell.run(
            *command, status=1, ROLLCAST_KEY="none"
        )
        assert "refused the key in wrong" in shell.run(*command, status=1, ROLLCAST_KEY="wrong")
    assert shell.train(*served, "training.steps=256").summary["steps"] == 256


@pytest.mark.parametrize("client", ["right", "own", "none"])
def test_neither_a_server_nor_its_worker_answers_without_the_secret(shell, key, client):
    address = Address("127.0.0.1", free_port())
    shell.serve("cartpole", "--bind", f"*:{address.port}", "--workers", 1)
    with closing(Connection(address)) as server:
        seat = Message("open", {"run": "run", "group": 0, "epoch": 0, "size": 1})
        worker = wait_for(server.ask(seat, 30)).fields["port"]
    for port in (address.port, worker):
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            if client != "none":  # "own" knows the server's public key, which CURVE alone accepts
                socket.curve_serverkey = load_key().public
                pair = load_key() if client == "right" else zmq.curve_keypair()
                socket.curve_publickey, socket.curve_secretkey = pair
            socket.connect(f"tcp://127.0.0.1:{port}")
            socket.send_multipart(encode(Message("hello")))
            assert bool(socket.poll(30_000 if client == "right" else 1000)) == (client == "right")


def test_a_request_made_after_the_handshake_has_failed_does_not_block(shell, key):
    address = shell.serve("cartpole", "--bind", "lo:*", "--workers", 1).address
    with closing(Connection(Address.parse(address))) as server:  # on loopback it begins keyless
        time.sleep(0.5)
        assert wait_for(server.ask(Message("hello"), 30)).kind == "welcome"


def test_workers_need_the_key_wherever_their_server_does(shell, key, monkeypatch):
    server = shell.serve("cartpole", "--bind", "lo:*", "--workers", 1)
    server.wait_for("lo is loopback here")
    monkeypatch.setattr(Address, "is_private", False)  # as for a host's name that is loopback
    (offer,) = query_servers([Address.parse(server.address)], 30)
    with closing(ServedLink(offer.address, offer.description, "run", 0, 0, 1, 30, 30)) as link:
        assert wait_for(link.reset([0]))[0].shape == (1, 4)


def test_a_key_holder_does_not_trust_a_keyless_server_unless_told_to(shell, key, monkeypatch):
    address = shell.serve("cartpole", "--bind", "lo:*", "--insecure", "--workers", 1).address
    monkeypatch.setattr(Address, "is_private", False)
    with pytest.raises(BadKeyError, match="uses no key"):
        query_servers([Address.parse(address)], 30)
    monkeypatch.setenv("ROLLCAST_INSECURE", "1")
    assert query_servers([Address.parse(address)], 30)[0].capacity == 8
