"""Serves the viewer's page over HTTP, on loopback only, and only to the user who started it.

The page asks for each frame, so a page that stops asking costs the run nothing.
"""

import base64
import hashlib
import json
import math
import secrets
import socket
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from rollcast.proto.access.peers import is_own_peer
from rollcast.proto.previews import Numbers
from rollcast.runtime.errors import RollcastError
from rollcast.viewer.dashboard import GRID, Dashboard
from rollcast.viewer.site import Site

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_SCRIPTS = ("elements.js", "charts.js", "tiles.js", "run.js", "overview.js", "page.js")


def _build_page() -> tuple[bytes, str]:
    """Return the HTML with its style and scripts inlined, and a CSP that allows no other script."""
    parts = {
        path.name: path.read_text("utf-8") for path in (Path(__file__).parent / "page").iterdir()
    }
    script = "".join(parts[name] for name in _SCRIPTS)
    page = parts["page.html"].replace("/*style*/", parts["page.css"]).replace("/*script*/", script)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; connect-src 'self'; style-src 'unsafe-inline'"
    return page.encode(), f"{policy}; script-src 'sha256-{digest}'"


def _new_frames(dashboard: Dashboard, since: int, focus: str) -> dict[str, Any]:
    """Return the pictures with a serial above `since`, of the tile `focus` or the whole grid."""
    dashboard.request_pictures(focus)
    return {
        tile_id: {
            "serial": serial,
            "jpeg": base64.b64encode(preview.frames[0].data).decode(),
            "rendered": preview.rendered,
            "numbers": _numbers_as_text(preview.numbers) if preview.numbers else None,
            "step": preview.length,
            "return": preview.episode_return if math.isfinite(preview.episode_return) else None,
        }
        for tile_id, (serial, preview) in dashboard.tiles.copy().items()
        if serial > since and focus in (GRID, tile_id)
    }


def _numbers_as_text(numbers: Numbers) -> dict[str, Any]:
    return {"count": numbers.total, "values": numbers.as_text()}


def _can_tell_users_apart() -> bool:
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        return is_own_peer(client) is not None


class WebServer(ThreadingHTTPServer):
    """Serves `/`, `/state` and `/frames` from background threads, until it is closed.

    Where the system does not say whose a connection is, they are below a secret path. A cookie
    would not do, since browsers send it to every port of a host.
    """

    def __init__(self, site: Site, port: int) -> None:
        self.site = site
        self.root = "/" if _can_tell_users_apart() else f"/{secrets.token_urlsafe(16)}/"
        self.page, self.security_policy = _build_page()
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise RollcastError(
                f"Cannot serve the page on port {port}: {error.strerror}. Give another --port, or "
                "none for any that is free."
            ) from None
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}{self.root}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 30

    def handle(self) -> None:
        self._is_stranger = is_own_peer(self.connection) is False
        with suppress(ConnectionError):  # the browser closed the tab
            super().handle()

    def parse_request(self) -> bool:
        """Parse a request, and refuse another user's, whatever its method and path."""
        if not super().parse_request():
            return False
        root = self.server.root.encode()
        if self._is_stranger:
            self.send_error(HTTPStatus.FORBIDDEN, "This viewer belongs to another user")
        elif not secrets.compare_digest(self.path.encode()[: len(root)], root):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the whole address that the viewer printed")
        else:
            return True
        return False

    def do_GET(self) -> None:
        try:
            url = urlsplit(self.path)
            host = urlsplit(f"//{self.headers['Host']}").hostname
            query = dict(parse_qsl(url.query))
            since = int(query.get("since", 0))
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        route = url.path.removeprefix(self.server.root)
        run = query.get("run", "")
        if host not in _LOOPBACK:  # guards against DNS rebinding by another site
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page at 127.0.0.1 or localhost")
        elif not route:
            self._send("text/html; charset=utf-8", self.server.page)
        elif route == "state" and (state := self.server.site.state(run)):
            self._send("application/json", json.dumps(state).encode())
        elif route == "frames" and (dashboard := self.server.site.dashboard(run)):
            frames = _new_frames(dashboard, since, query.get("focus", GRID))
            self._send("application/json", json.dumps(frames).encode())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, *_: Any) -> None:
        """Log no requests, since the page makes about thirty a second."""

    def _send(self, content_type: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", self.server.security_policy)
        self.end_headers()
        self.wfile.write(body)
