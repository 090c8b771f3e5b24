"""Starts env servers under another Python, for a simulator that cannot run in Rollcast's own."""

import json
import shutil
import time
from functools import partial
from pathlib import Path

from rollcast.envserver.config import EnvironmentConfig
from rollcast.proto.addresses import Address
from rollcast.runtime.children import Child, started_despite_kills, stop_children
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import START_UP_S

SCRIPT = Path(__file__).with_name("standalone") / "server.py"


class StandaloneServers:
    """Supervises `count` processes of `standalone/server.py`, each listening on an ipc socket."""

    def __init__(
        self,
        environment: EnvironmentConfig,
        capacity: int,
        count: int,
        scratch: Path,
        log: Path | None,
    ) -> None:
        recipe = environment.recipe
        python = shutil.which(environment.python or "")
        if not python:
            raise RollcastError(
                f"There is no program {environment.python}. Check environment.python."
            )
        if recipe.wrappers or recipe.isolate:
            raise RollcastError(
                "environment.python takes no wrappers and no isolate. Wrap the environment in a "
                "function of your own, and give that as environment.id=file.py:make_env."
            )
        self.log = log
        self._name = recipe.id
        self._scratch = scratch
        self.addresses = [Address(path=str(scratch / f"envserver-{n}")) for n in range(count)]
        self._command = [python, "-u", str(SCRIPT), recipe.id, f"--envs={capacity}", "--supervised"]
        self._command += [
            f"--kwargs={json.dumps(recipe.kwargs)}",
            f"--max-episode-steps={recipe.max_episode_steps or 0}",
        ]
        self._children = [self._spawn(address) for address in self.addresses]

    def wait(self, timeout_s: float) -> None:
        """Wait until every server listens. They send no report, so this looks for the sockets."""
        for number in range(len(self.addresses)):
            wait = partial(self._wait_for, number, timeout_s)
            started_despite_kills(wait, partial(self._replace, number))

    def restart_exited(self) -> dict[str, str]:
        """Restart each server that has ended, and return the causes by address."""
        causes = {}
        for number, address in enumerate(self.addresses):
            try:
                self._children[number].report()
            except RollcastError as error:
                causes[str(address)] = str(error)
                self._replace(number)
        return causes

    def close(self) -> None:
        stop_children(self._children)

    def _wait_for(self, number: int, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s + START_UP_S
        while not Path(self.addresses[number].path).exists():
            try:
                self._children[number].report(0.02)
            except RollcastError as error:
                log_tail = self.log.read_text(errors="replace")[-1500:] if self.log else ""
                raise type(error)(
                    f"{error}\n{log_tail}{self._command[0]} needs pyzmq, msgpack, NumPy and "
                    "the environment's own packages."
                ) from None
            if time.monotonic() > deadline:
                raise RollcastError(
                    f"Making {self._name} took over {timeout_s:g} s. If it is only slow, raise "
                    "environment.step_timeout_s."
                )

    def _replace(self, number: int) -> None:
        stop_children([self._children[number]])
        self._children[number] = self._spawn(self.addresses[number])

    def _spawn(self, address: Address) -> Child:
        command = [*self._command, f"--bind={address}"]
        return Child("The env server", command, {}, scratch=self._scratch, log=self.log)
