"""Who may read the viewer."""

import socket
from contextlib import closing, nullcontext
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from other_user import as_another_user, needs_root

from rollcast.viewer import web
from rollcast.viewer.dashboard import Dashboard
from rollcast.viewer.run_reader import RunReader
from rollcast.viewer.site import SingleSite

ROUTES = "", "state", "frames"


@pytest.fixture
def site(tmp_path):
    with closing(SingleSite(Dashboard(RunReader(tmp_path), max_envs=1, fps=1))) as site:
        yield site


def status_of(url, method="GET", user=nullcontext):
    address = urlsplit(url)
    with closing(HTTPConnection(address.netloc)) as client:
        with user():
            client.sock = socket.socket()
        client.sock.connect((address.hostname, address.port))
        client.request(method, address.path)
        return client.getresponse().status


@needs_root
def test_another_user_is_refused_everything_and_its_own_needs_only_the_port(site):
    with closing(web.WebServer(site, 0)) as server:
        url = f"http://127.0.0.1:{server.port}/"
        assert server.url == url
        assert {status_of(url + route) for route in ROUTES} == {200}
        for method in ("GET", "HEAD", "POST"):
            refusals = {status_of(url + x, method, as_another_user) for x in (*ROUTES, "absent")}
            assert refusals == {403}


def test_where_the_system_cannot_tell_users_apart_the_address_has_a_secret(site, monkeypatch):
    monkeypatch.setattr(web, "is_own_peer", lambda _: None)
    with closing(web.WebServer(site, 0)) as server, closing(web.WebServer(site, 0)) as other:
        assert {status_of(server.url + route) for route in ROUTES} == {200}
        for root in ("/", other.root, f"{server.root[:-2]}/"):
            url = f"http://127.0.0.1:{server.port}{root}"
            assert {status_of(url + route) for route in ROUTES} == {403}
