"""The env server and actor processes that a rank starts on its own machine."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rollcast.actors.simulator_device import SimulatorDevice
from rollcast.deploy.standalone_servers import StandaloneServers
from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.proto.description import Description
from rollcast.runtime.children import Child, started_despite_kills, stop_children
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
        report = started_despite_kills(
            lambda: _report_once_made(self._child, self._name, timeout_s), self._replace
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
            self._replace()
            return {str(self.addresses[0]): str(error)}
        return {}

    def close(self) -> None:
        stop_children([self._child], 2 * GRACE_S)  # it has its own workers to wait for

    def _replace(self) -> None:
        self.close()
        self._child = self._spawn()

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
    """A `Supervisor` that runs each actor as a child process.

    Starting a process takes most of a second, so `prepare` starts actors that stand by while the
    rank sets up. `start` then sets them to work.
    """

    def __init__(self, log_of: Callable[[int], Path], scratch: Path) -> None:
        self._log_of = log_of
        self._scratch = scratch
        self._probe: dict[str, Any] = {}
        self._spec: dict[str, Any] = {}
        self._servers: OwnServers | None = None
        self._actors: dict[int, Child] = {}
        self.tokens: dict[int, str] = {}
        self.simulator: SimulatorDevice | None = None
        """Where the environment of `probe` keeps its tensors, if it is a torch simulator."""

    def prepare(self, actors: Iterable[int]) -> None:
        """Start those of these actors that are not yet standing by."""
        for actor in actors:
            if actor not in self._actors:
                self._spawn(actor)

    def probe(self, actor: int, recipe: Recipe, timed_size: int | None, timeout_s: float) -> None:
        """Have a prepared actor make the environment, and time a group of `timed_size` if given."""
        probe = {"recipe": asdict(recipe), "group_size": timed_size, "step_timeout_s": timeout_s}
        self._probe = {"probe": probe}
        self._actors[actor].channel.send(self._probe)

    def description_from(self, actor: int, name: str, timeout_s: float) -> Description:
        """Wait until the actor of `probe` has made the environment called `name`."""

        def probe_another() -> None:
            self.dismiss(actor)
            self._spawn(actor)
            self._actors[actor].channel.send(self._probe)

        report = started_despite_kills(
            lambda: _report_once_made(self._actors[actor], name, timeout_s), probe_another
        )
        self.simulator = report["device"] and SimulatorDevice(*report["device"])
        return Description.from_data(report["description"])

    def found_cheap(self, actor: int, timeout_s: float) -> bool:
        """Return whether `probe` found the environment cheap to step. A crash or a hang is not."""
        try:
            report = self._actors[actor].report(timeout_s + START_UP_S)
        except RollcastError:
            return False
        return bool(report and report["cheap"])

    def dismiss(self, actor: int) -> None:
        stop_children([self._actors.pop(actor)])

    def start(
        self, actors: Sequence[int], spec: dict[str, Any], servers: OwnServers | None
    ) -> None:
        """Have these actors join the rank, and from now on restart `servers` too."""
        self._spec = spec
        self._servers = servers
        for spare in self._actors.keys() - set(actors):  # one large group needs only one
            self.dismiss(spare)
        self.prepare(actors)
        for actor in sorted(self._actors):
            self._send_spec(actor)

    def exited_actors(self) -> dict[int, str]:
        causes = {}
        for actor, child in self._actors.items():
            try:
                child.report()
            except RollcastError as error:
                causes[actor] = str(error)
        return causes

    def is_rendering(self, actor: int) -> bool:
        return self._render_marker(actor).exists()

    def replace(self, actor: int) -> None:
        stop_children([self._actors[actor]], grace_s=0)
        if self.is_rendering(actor):
            self._render_marker(actor).unlink()
            self._spec = self._spec | {"recipe": self._spec["recipe"] | {"renders": False}}
        self._spawn(actor)
        self._send_spec(actor)

    def restart_servers(self) -> dict[str, str]:
        return self._servers.restart_exited() if self._servers else {}

    def close(self) -> None:
        stop_children(self._actors.values())
        self._actors = {}

    def _spawn(self, actor: int) -> None:
        log = self._log_of(actor)
        self._actors[actor] = Child(
            f"Actor {actor}", "rollcast.actors.actor", {}, scratch=self._scratch, log=log
        )

    def _send_spec(self, actor: int) -> None:
        self.tokens[actor] = secrets.token_hex(8)
        marker = str(self._render_marker(actor))
        own = {"number": actor, "token": self.tokens[actor], "render_marker": marker}
        self._actors[actor].channel.send(self._spec | own)

    def _render_marker(self, actor: int) -> Path:
        return self._scratch / f"actor-{actor}.rendering"


def _report_once_made(child: Child, name: str, timeout_s: float) -> dict[str, Any]:
    """Return the report that a child sends once it has made the environment called `name`."""
    if (report := child.report(timeout_s + START_UP_S)) is None:
        raise RollcastError(
            f"Making {name} took over {timeout_s:g} s. If it is only slow, raise "
            "environment.step_timeout_s."
        )
    return report
