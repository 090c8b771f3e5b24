"""Serves the page on loopback. The page asks for each frame, so one that stops costs nothing."""

import base64
import hashlib
import json
import math
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from rollcast.runtime.errors import RollcastError
from rollcast.viewer.scene import GRID, Scene

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def _whole_page() -> tuple[bytes, str]:
    """Return it with its style and scripts inside, and a policy that lets nothing else run."""
    parts = {
        path.name: path.read_text("utf-8") for path in (Path(__file__).parent / "page").iterdir()
    }
    script = parts["charts.js"] + parts["page.js"]
    page = parts["page.html"].replace("/*style*/", parts["page.css"]).replace("/*script*/", script)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; connect-src 'self'; style-src 'unsafe-inline'"
    return page.encode(), f"{policy}; script-src 'sha256-{digest}'"


def _frames(scene: Scene, since: int, focus: str) -> dict[str, Any]:
    scene.want(focus)
    return {
        name: {
            "serial": serial,
            "jpeg": base64.b64encode(preview.frames[0].data).decode(),
            "rendered": preview.rendered,
            "step": preview.length,
            "return": preview.total if math.isfinite(preview.total) else None,
        }
        for name, (serial, preview) in scene.tiles.copy().items()
        if serial > since and focus in (GRID, name)
    }


class WebServer(ThreadingHTTPServer):
    def __init__(self, scene: Scene, port: int) -> None:
        self.scene = scene
        self.page, self.policy = _whole_page()
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise RollcastError(
                f"Cannot serve the page on port {port}: {error.strerror}. Give another --port, or "
                "none for any that is free."
            ) from None
        self.port = self.server_address[1]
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
        with suppress(ConnectionError):  # a tab that was closed
            super().handle()

    def do_GET(self) -> None:
        try:
            url = urlsplit(self.path)
            host = urlsplit(f"//{self.headers['Host']}").hostname
            query = dict(parse_qsl(url.query))
            since = int(query.get("since", 0))
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        if host not in _LOOPBACK:  # another site's name may be made to resolve to loopback
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page at 127.0.0.1 or localhost")
        elif url.path == "/":
            self._send("text/html; charset=utf-8", self.server.page)
        elif url.path == "/state":
            self._send("application/json", json.dumps(self.server.scene.state).encode())
        elif url.path == "/frames":
            frames = _frames(self.server.scene, since, query.get("focus", GRID))
            self._send("application/json", json.dumps(frames).encode())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, *_: Any) -> None:
        """Thirty lines a second would help nobody."""

    def _send(self, kind: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", self.server.policy)
        self.end_headers()
        self.wfile.write(body)
