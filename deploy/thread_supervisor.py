"""Runs one actor on a thread of the rank's process, where a debugger or a notebook can see it."""

import secrets
import threading
from typing import Any

from rollcast.actors import actor
from rollcast.runtime.errors import explain
from rollcast.runtime.lifeline import GRACE_S


class ThreadSupervisor:
    """The `Supervisor` for `executor=debug`. It has one actor, number 0, and no env server."""

    def __init__(self, spec: dict[str, Any]) -> None:
        # A render that crashed would take the rank with it, so a viewer is shown observations.
        recipe = spec["recipe"] and spec["recipe"] | {"renders": False}
        self._spec = spec | {"number": 0, "recipe": recipe}
        self.tokens: dict[int, str] = {}
        self.replace(0)

    def exited_actors(self) -> dict[int, str]:
        return {} if self._thread.is_alive() else {0: self._exit_cause}

    def is_rendering(self, actor: int) -> bool:
        return False

    def replace(self, actor: int) -> None:
        self.tokens[actor] = secrets.token_hex(8)
        self._exit_cause = "The actor ended."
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
            self._exit_cause = explain(error)
