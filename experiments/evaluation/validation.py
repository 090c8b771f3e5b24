"""Scores checkpoints while training goes on, and keeps the best."""

import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollcast.experiments.config.resolve import for_validation
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation.evaluator import score
from rollcast.experiments.monitoring.scalars import drop_rows_after
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint, list_checkpoints
from rollcast.learner.counters import RunCounters
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError, explain
from rollcast.runtime.files import append_whole, read_json, write_atomically, write_json
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.signals import StopRequest

_POLL_S = 0.1


class Validator:
    """Scores one checkpoint at a time, in a child process so that a crash cannot stop the run."""

    def __init__(
        self,
        config: Config,
        run: RunFolder,
        steps: int,
        stop: StopRequest,
        log: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self._config = config
        self._run = run
        self._stop = stop
        self._log = log
        self._warn = warn
        self._table = run.path / "validation.csv"
        self._candidate = run.checkpoints / ".candidate"
        if self._table.exists():
            drop_rows_after(self._table, steps)
        else:
            write_atomically(self._table, b"steps,seconds,mean_return\n")
        self._thread: threading.Thread | None = None
        self._latest = -1
        self._result: dict[str, Any] | None = None
        self._closing = False

    def __call__(self, counters: RunCounters) -> None:
        """Wait for the previous validation, and start one on the checkpoint that was just saved."""
        self.wait()
        if self._stop.signal or counters.steps == self._latest:
            return
        self._latest = counters.steps
        try:
            shutil.rmtree(self._candidate, ignore_errors=True)
            newest = list_checkpoints(self._run.checkpoints)[-1]
            shutil.copytree(
                newest, self._candidate, ignore=shutil.ignore_patterns("replay", "recovery")
            )
        except OSError as error:
            self._warn(f"Cannot validate: {error}. Free some space.")
            return
        self._thread = threading.Thread(
            target=self._validate, args=[counters.steps, counters.seconds]
        )
        self._thread.start()

    def wait(self) -> None:
        while self._thread and self._thread.is_alive() and not self._stop.signal:
            self._thread.join(_POLL_S)

    def take_result(self) -> dict[str, Any] | None:
        """Wait for the validation under way. Return its result, unless that was taken before."""
        self.wait()
        result = self._result
        self._result = None
        return result

    def close(self) -> None:
        self._closing = True
        if self._thread:
            self._thread.join()
        shutil.rmtree(self._candidate, ignore_errors=True)

    def _validate(self, steps: int, seconds: float) -> None:
        try:
            if results := self._score():
                mean = results["mean_return"]
                append_whole(self._table, f"{steps},{seconds},{mean}\n")
                verdict = ", the best yet" if self._keep_if_best(steps, results) else ""
                self._log(f"Validation at {steps:,} steps: return {mean:,.3f}{verdict}")
                self._result = results
        except Exception as error:
            self._warn(f"Validation at {steps:,} steps failed: {explain(error)}")

    def _score(self) -> dict[str, Any] | None:
        spec = {"config": self._config.model_dump(), "checkpoint": str(self._candidate)}
        if self._config.executor.type == "debug":
            return _score(spec)
        log_file = self._run.log_path("validation")
        results = None
        child = Child("Its process", __name__, spec, log=log_file)
        try:
            while not (results or self._closing):
                results = child.report(_POLL_S)
            return results
        finally:
            stop_children([child])

    def _keep_if_best(self, steps: int, results: dict[str, Any]) -> bool:
        """Keep the candidate as `best-N` if it ties or beats the best. Return whether it does."""
        older = list_checkpoints(self._run.checkpoints, "best")
        best = read_json(older[-1] / "validation.json") if older else None
        if best and results["mean_return"] < best["mean_return"]:
            return False
        write_json(self._candidate / "validation.json", {"format": 1, **results})
        kept = self._run.checkpoints / f"best-{steps:012d}"
        if not kept.exists():
            self._candidate.rename(kept)
        for old in set(older) - {kept}:
            shutil.rmtree(old.rename(self._run.checkpoints / ".outdone"))
        return True


def check_validation(config: Config) -> None:
    """Raise if validation is wanted, and has neither an environment to make nor a server."""
    validation = config.training.validation
    if validation.interval and not (config.environment.id or validation.servers):
        raise RollcastError(
            "Validation needs environments of its own, and this run cannot make any. Start another "
            "server, and give it in training.validation.servers."
        )


def _score(spec: dict[str, Any]) -> dict[str, Any]:
    config = for_validation(spec["config"])
    checkpoint = Checkpoint.open(Path(spec["checkpoint"]))
    return score(config, checkpoint, config.training.validation, "validation")


def main(spec: dict[str, Any], parent: Channel) -> None:
    parent.send(_score(spec))


if __name__ == "__main__":
    run_child(main)
