"""The env server and actor processes that a rank starts on its own machine."""

import secrets
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rollcast.deploy.standalone_servers import StandaloneServers
from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import GRACE_S, START_UP_S


class LocalServer:
    """A rank's own env server. It listens on ipc and, if given a `host`, there too for guests."""

    def __init__(
        self, recipe: Recipe, capacity: int, workers: int, host: str, scratch: Path, log: Path
    ) -> None:
        self._spec = {"recipe": asdict(recipe), "capacity": capacity, "workers": workers}
        self._name = recipe.id
        self._scratch = scratch
        self.log = log
        self.addresses = [Address(path=str(scratch / "envserver"))]
        if host:
            self.addresses.append(Address(host))
        self._binds = self.addresses
        self._child = self._spawn()

    def wait(self, timeout_s: float) -> None:
        """Wait until the server listens, and learn which ports it took."""
        if (report := self._child.report(timeout_s + START_UP_S)) is None:
            raise RollcastError(
                f"Making {self._name} took over {timeout_s:g} s. If it is only slow, raise "
                "environment.step_timeout_s."
            )
        bound = [Address.parse(text) for text in report["addresses"]]
        # A restart takes the same port, with the host as typed, which decides if a key is needed.
        pairs = zip(self.addresses, bound, strict=True)
        self._binds = [replace(asked, port=given.port) for asked, given in pairs]
        self.addresses = bound

    def restart_exited(self) -> dict[str, str]:
        """Restart the server if it has ended, and return the cause by address."""
        try:
            self._child.report()
        except RollcastError as error:
            self.close()
            self._child = self._spawn()
            return {str(self.addresses[0]): str(error)}
        return {}

    def close(self) -> None:
        stop_children([self._child], 2 * GRACE_S)  # it has its own workers to wait for

    def _spawn(self) -> Child:
        spec = self._spec | {"binds": list(map(str, self._binds))}
        return Child(
            "The env server",
            "rollcast.envserver.server.control",
            spec,
            scratch=self._scratch,
            log=self.log,
        )


OwnServers = LocalServer | StandaloneServers


class ProcessSupervisor:
    """A `Supervisor` that runs each actor as a child process."""

    def __init__(
        self, spec: dict[str, Any], logs: dict[int, Path], servers: OwnServers | None, scratch: Path
    ) -> None:
        """Start one actor for each entry of `logs`, which maps actor numbers to log files."""
        self._spec = spec
        self._logs = logs
        self._servers = servers
        self._scratch = scratch
        self.tokens: dict[int, str] = {}
        self._actors = {actor: self._spawn(actor) for actor in logs}

    def exited_actors(self) -> dict[int, str]:
        causes = {}
        for actor, child in self._actors.items():
            try:
                child.report()
            except RollcastError as error:
                causes[actor] = str(error)
        return causes

    def replace(self, actor: int) -> None:
        stop_children([self._actors[actor]], grace_s=0)
        self._actors[actor] = self._spawn(actor)

    def restart_servers(self) -> dict[str, str]:
        return self._servers.restart_exited() if self._servers else {}

    def close(self) -> None:
        stop_children(self._actors.values())

    def _spawn(self, actor: int) -> Child:
        self.tokens[actor] = secrets.token_hex(8)
        spec = {**self._spec, "token": self.tokens[actor]}
        log = self._logs[actor]
        return Child(
            f"Actor {actor}", "rollcast.actors.actor", spec, scratch=self._scratch, log=log
        )
