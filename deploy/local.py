"""The env server and actors that a rank starts beside itself."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import GRACE_S


@contextmanager
def local_server(
    recipe: Recipe, capacity: int, workers: int, scratch: Path, log: Path, timeout_s: float
) -> Iterator[Address]:
    address = Address(path=str(scratch / "envserver"))
    spec = {
        "recipe": asdict(recipe),
        "capacity": capacity,
        "workers": workers,
        "bind": str(address),
    }
    server = Child("The env server", "rollcast.envserver.server", spec, scratch=scratch, log=log)
    try:
        if server.report(timeout_s) is None:
            raise RollcastError(
                f"Making {recipe.id} took over {timeout_s:g} s. If it is only slow, raise "
                "environment.step_timeout_s."
            )
        yield address
    finally:
        stop_children([server], 2 * GRACE_S)  # it has its own workers to wait for


class LocalActors:
    def __init__(
        self,
        logs: dict[int, Path],
        rank: Address,
        inline: Recipe | None,
        trusted: list[str],
        scratch: Path,
    ) -> None:
        """`logs` has a file for each actor, by its number in the whole run."""
        self._logs, self._scratch = list(logs.items()), scratch
        self._spec = {"rank": str(rank), "recipe": inline and asdict(inline), "trusted": trusted}
        self.tokens = [""] * len(logs)
        self._children = [self._spawn(actor) for actor in range(len(logs))]

    def losses(self) -> list[tuple[int, str]]:
        losses = []
        for actor, child in enumerate(self._children):
            try:
                child.report()
            except RollcastError as fate:
                losses.append((actor, str(fate)))
        return losses

    def replace(self, actor: int) -> None:
        stop_children([self._children[actor]], grace_s=0)
        self._children[actor] = self._spawn(actor)

    def close(self) -> None:
        stop_children(self._children)

    def _spawn(self, actor: int) -> Child:
        number, log = self._logs[actor]
        self.tokens[actor] = secrets.token_hex(8)
        spec = {**self._spec, "token": self.tokens[actor]}
        return Child(
            f"Actor {number}", "rollcast.actors.actor", spec, scratch=self._scratch, log=log
        )
