"""Starts a process for each of a run's trackers, and gives them a bounded time to finish."""

import time
from collections.abc import Callable

from rollcast.experiments.config.overrides import flatten
from rollcast.experiments.config.schema import Config
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.installation.extras import require

_FINISH_S = 60.0
_FINISH_AFTER_SIGNAL_S = 10.0
"""How long trackers get after a signal, when a scheduler will soon kill the job."""


def check_trackers(config: Config) -> None:
    for name in config.trackers:
        require(name, f"trackers=[{name}]")


class Trackers:
    def __init__(self, config: Config, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        spec = {
            "folder": str(folder.path.absolute()),
            "settings": flatten(config.model_dump(mode="json")),
        }
        self._children = {
            name: Child(
                "Its process",
                "rollcast.experiments.trackers.follower",
                spec | {"name": name},
                log=folder.log_path(name),
            )
            for name in dict.fromkeys(config.trackers)
        }

    def finish(self, was_interrupted: bool) -> None:
        """Wait for the last rows and the policy to be sent. Call it once the summary is written."""
        deadline = time.monotonic() + (_FINISH_AFTER_SIGNAL_S if was_interrupted else _FINISH_S)
        for child in self._children.values():
            child.channel.send({"is_over": True})
        for name, child in self._children.items():
            if problem := _wait_until_sent(child, deadline):
                queued = "`wandb sync` in the run's folder, and " if name == "wandb" else ""
                self._warn(
                    f"{name} does not have all of the run: {problem.splitlines()[0]} See "
                    f"{self._folder.log_path(name)}. To send the rest, give {queued}"
                    "`rollcast train --resume`."
                )

    def close(self) -> None:
        stop_children(self._children.values())


def _wait_until_sent(child: Child, deadline: float) -> str:
    """Wait until a tracker's process has sent everything. Return what went wrong, or ""."""
    problem = ""
    try:
        while report := child.report(max(0, deadline - time.monotonic())):
            if "sent" in report:
                return ""
            problem = report["problem"]
    except RollcastError as error:
        return problem or str(error)
    return problem or "It did not answer in time."
