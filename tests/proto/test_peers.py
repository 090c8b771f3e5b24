import socket
import struct
from contextlib import ExitStack, nullcontext

import pytest
from other_user import as_another_user, needs_root

from rollcast.proto.access import peers
from rollcast.proto.access.peers import is_own_peer


@pytest.fixture(params=["127.0.0.1", "::1", "unix"])
def connect(request):
    """Return a function that makes a connection, and returns the server's end and the client's."""
    family, address = {
        "127.0.0.1": (socket.AF_INET, ("127.0.0.1", 0)),
        "::1": (socket.AF_INET6, ("::1", 0)),
        "unix": (socket.AF_UNIX, ""),
    }[request.param]

    def connected(serving=nullcontext, calling=nullcontext):
        with serving():
            try:
                server = stack.enter_context(socket.create_server(address, family=family))
            except OSError:
                pytest.skip(f"This machine cannot listen on {request.param}.")
        with calling():
            client = stack.enter_context(socket.socket(family))
            client.connect(server.getsockname())
        with serving():
            return stack.enter_context(server.accept()[0]), client

    with ExitStack() as stack:
        yield connected


def test_both_ends_of_a_users_own_connection_are_recognised(connect):
    assert [is_own_peer(end) for end in connect()] == [True, True]


@needs_root
def test_another_users_client_and_server_are_strangers(connect):
    assert is_own_peer(connect(calling=as_another_user)[0]) is False
    assert is_own_peer(connect(serving=as_another_user)[1]) is False


@needs_root
@pytest.mark.parametrize("reset", [False, True])
def test_a_stranger_that_has_hung_up_is_not_taken_for_root(connect, reset):
    accepted, client = connect(calling=as_another_user)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
    client.close()
    assert is_own_peer(accepted) is False


def test_without_netlink_the_users_processes_are_searched(connect, monkeypatch):
    monkeypatch.delattr(socket, "AF_NETLINK", raising=False)
    monkeypatch.setattr(peers, "_working_lookup", peers._working_lookup.__wrapped__)
    accepted, client = connect()
    assert is_own_peer(accepted) is True
    client.close()
    assert is_own_peer(accepted) is (accepted.family == socket.AF_UNIX)
