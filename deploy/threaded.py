"""One actor on a thread of the rank's own process, where a debugger or a notebook can reach it."""

import secrets
import threading
from typing import Any

from rollcast.actors import actor
from rollcast.runtime.errors import explain
from rollcast.runtime.lifeline import GRACE_S


class ThreadSupervisor:
    def __init__(self, spec: dict[str, Any]) -> None:
        self._spec = spec
        self.tokens: dict[int, str] = {}
        self.replace(0)

    def exited_actors(self) -> dict[int, str]:
        return {} if self._thread.is_alive() else {0: self._fate}

    def replace(self, actor: int) -> None:
        self.tokens[actor] = secrets.token_hex(8)
        self._fate = "The actor ended."
        self._thread = threading.Thread(target=self._act, args=[self.tokens[actor]], daemon=True)
        self._thread.start()

    def restart_servers(self) -> dict[str, str]:
        return {}

    def close(self) -> None:
        self._thread.join(GRACE_S)

    def _act(self, token: str) -> None:
        try:
            actor.main(self._spec | {"token": token}, None)
        except Exception as error:
            self._fate = explain(error)
