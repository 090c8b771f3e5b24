"""Starts, watches and stops the processes of a run in network namespaces."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from support.namespaces import inside
from support.runs import process_tree

TIMED_ROUNDS = 8
PATIENCE_S = 240
KINDS = {
    "rollcast.envserver.server.worker": "a worker",
    "rollcast.actors.resident": "a resident",
    "rollcast.actors.actor": "an actor",
    "envserver": "a server",
    "learner": "another rank",
}
"""The kind of process that has each word in its command."""


class RunFailedError(Exception):
    """A run did not come through."""


class Round(NamedTuple):
    seconds: float
    cpu_seconds: float
    steps: float


class Job:
    """The processes of one size. Each writes to a log, and has the cluster's key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._running: dict[str, subprocess.Popen] = {}
        # Namespaces share /dev/shm, through which steps could go round the link.
        own = {"ROLLCAST_KEY": str(folder / "key"), "ROLLCAST_SHARED_MEMORY": "0"}
        self._variables = os.environ | own

    def start(self, name: str, namespace: str, *command: object) -> None:
        with (self.folder / f"{name}.log").open("w") as log:
            self._running[name] = subprocess.Popen(
                inside(namespace, *command),
                cwd=self.folder,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def finish(self, name: str, interrupt: bool = False) -> str:
        """Wait for a process to end, and return its output."""
        process = self._running[name]
        if interrupt:
            process.terminate()
        if process.wait(PATIENCE_S) and not interrupt:
            raise RunFailedError(f"{name} failed:\n{self.read(f'{name}.log')}")
        del self._running[name]
        return self.read(f"{name}.log")

    def read(self, path: str) -> str:
        with suppress(FileNotFoundError):
            return (self.folder / path).read_text()
        return ""

    def wait_until(self, what: str, is_done: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not is_done():
            for name, process in self._running.items():
                if process.poll() is not None:
                    raise RunFailedError(f"{name} ended before {what}:\n{self.read(f'{name}.log')}")
            if time.monotonic() > deadline:
                raise RunFailedError(
                    f"{PATIENCE_S} s passed before {what}:\n{self.read('learner.log')}"
                )
            time.sleep(0.2)

    def rounds(self) -> list[Round]:
        lines = self.read("rounds.txt").split("\n")[:-1]
        return [Round(*map(float, line.split())) for line in lines]

    def mean_round(self, skipped: int) -> Round:
        """Wait for `skipped` rounds from now and then the timed ones, and return their mean."""
        first = len(self.rounds()) + skipped - 1
        self.wait_until("the timed rounds", lambda: len(self.rounds()) > first + TIMED_ROUNDS)
        ends = zip(self.rounds()[first], self.rounds()[first + TIMED_ROUNDS], strict=True)
        return Round(*((after - before) / TIMED_ROUNDS for before, after in ends))

    def events(self, kind: str) -> int:
        lines = self.read("run/events.jsonl").split("\n")[:-1]
        return sum(json.loads(line).get("kind") == kind for line in lines)

    def megabytes(self) -> dict[str, float]:
        """Return the most private memory (USS) that a process of each kind has."""
        rank_zero = json.loads(self.read("run/live.json"))["process"]["pid"]
        most: dict[str, float] = {}
        for process in (x for top in self._running.values() for x in process_tree(top.pid)):
            words = process.cmdline()
            kind = next((kind for word, kind in KINDS.items() if word in words), None)
            if kind := "rank 0" if process.pid == rank_zero else kind:
                most[kind] = max(most.get(kind, 0), process.memory_full_info().uss / 1e6)
        return most

    def close(self) -> None:
        for process in self._running.values():
            process.terminate()
        for process in self._running.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
