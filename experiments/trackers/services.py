"""The calls to each tracker's library. Any of them may be slow, or raise."""

import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from rollcast.runtime.progress import STEPS

Metrics = dict[str, float]
_MLFLOW_BATCH = 1000
_MLFLOW_PARAMS = 100


class Service(Protocol):
    """A run in a tracker, made from the run's folder, its flat settings and any id that it has.

    If the tracker no longer has that run, `run_id` is a new one.
    """

    run_id: str

    def is_deleted(self) -> bool: ...

    def log(self, rows: Sequence[Metrics]) -> None: ...

    def finish(self, summary: dict[str, Any], files: Sequence[Path]) -> None: ...


def _title(folder: Path) -> str:
    return "/".join(folder.parts[-4:] if folder.name.startswith("replica-") else folder.parts[-1:])


class Wandb:
    def __init__(self, folder: Path, settings: dict[str, Any], run_id: str | None) -> None:
        import wandb

        self._artifact = wandb.Artifact
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "rollcast"),
            group=os.environ.get("WANDB_RUN_GROUP", settings["experiment"]),
            name=os.environ.get("WANDB_NAME", _title(folder)),
            id=run_id,
            resume="allow",
            dir=folder,
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(settings, allow_val_change=True)
        self.run_id = self._run.id

    def is_deleted(self) -> bool:
        return False  # its library queues rows and does not say

    def log(self, rows: Sequence[Metrics]) -> None:
        for row in rows:
            self._run.log(row, step=int(row[STEPS]), commit=True)

    def finish(self, summary: dict[str, Any], files: Sequence[Path]) -> None:
        self._run.summary.update(summary)
        artifact = self._artifact(f"policy-{self.run_id}", type="model")
        for file in files:
            artifact.add_file(str(file))
        self._run.log_artifact(artifact)
        self._run.finish(exit_code=int(summary.get("stop_reason") == "error"))


class Mlflow:
    def __init__(self, folder: Path, settings: dict[str, Any], run_id: str | None) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        client = self._client = MlflowClient()
        if run_id is None or not self._has_run(run_id):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", f"rollcast-{settings['experiment']}")
            run_id = client.create_run(self._experiment(name), run_name=_title(folder)).info.run_id
        self.run_id = str(run_id)
        client.update_run(self.run_id, "RUNNING")
        # A parameter can never change, so one that a resume has changed becomes a tag.
        logged = client.get_run(self.run_id).data.params
        texts = [(_mlflow_name(key), str(value)[:6000]) for key, value in settings.items()]
        for first in range(0, len(texts), _MLFLOW_PARAMS // 2):
            part = texts[first : first + _MLFLOW_PARAMS // 2]
            params = [Param(key, x) for key, x in part if key not in logged]
            tags = [RunTag(f"resumed.{key}", x) for key, x in part if logged.get(key, x) != x]
            client.log_batch(self.run_id, params=params, tags=tags)

    def is_deleted(self) -> bool:
        return not self._has_run(self.run_id)

    def _experiment(self, name: str) -> str:
        """Return the id of `name` or else of `name-2` and so on, since a deleted name stays taken.

        To restore that experiment would bring back the runs that were deleted with it.
        """
        from mlflow import MlflowException

        number = 1
        while True:
            numbered = name if number == 1 else f"{name}-{number}"
            if not (known := self._client.get_experiment_by_name(numbered)):
                try:
                    return self._client.create_experiment(numbered)
                except MlflowException:  # another run of a sweep may just have made it
                    if not (known := self._client.get_experiment_by_name(numbered)):
                        raise
            if known.lifecycle_stage == "active":
                return known.experiment_id
            number += 1

    def _has_run(self, run_id: str) -> bool:
        from mlflow import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def log(self, rows: Sequence[Metrics]) -> None:
        from mlflow.entities import Metric

        now_ms = int(1000 * time.time())
        metrics = [
            Metric(_mlflow_name(name), value, now_ms, int(row[STEPS]))
            for row in rows
            for name, value in row.items()
        ]
        for first in range(0, len(metrics), _MLFLOW_BATCH):
            self._client.log_batch(self.run_id, metrics[first : first + _MLFLOW_BATCH])

    def finish(self, summary: dict[str, Any], files: Sequence[Path]) -> None:
        for file in files:
            self._client.log_artifact(self.run_id, str(file), "policy")
        for key, value in summary.items():
            self._client.set_tag(self.run_id, f"summary.{key}", value)
        statuses = {"error": "FAILED", "interrupted": "KILLED"}
        self._client.set_terminated(self.run_id, statuses.get(summary["stop_reason"], "FINISHED"))


def _mlflow_name(name: str) -> str:
    """Return a name as a plain relative path, since MLflow refuses a batch with any other."""
    parts = (re.sub(r"[^\w. -]", "_", part).strip(".") or "_" for part in name.split("/"))
    return "/".join(parts)[:240]


SERVICES: dict[str, Callable[[Path, dict[str, Any], str | None], Service]] = {
    "wandb": Wandb,
    "mlflow": Mlflow,
}
