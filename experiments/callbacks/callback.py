"""The class that users' callbacks extend."""

from typing import Any

from rollcast.experiments.callbacks.live_run import LiveRun
from rollcast.learner.counters import Episode


class Callback:
    """The base class of callbacks, which a run calls as it trains. Override any of its methods."""

    def on_start(self, run: LiveRun) -> None:
        """Called before the first rollout, in a new run and in a resumed one."""

    def on_episode(self, run: LiveRun, episode: Episode) -> None:
        """Called for each episode that ended in a round, in order, before `on_round`."""

    def on_round(self, run: LiveRun) -> None:
        """Called after each round's update."""

    def on_validation(self, run: LiveRun, result: dict[str, Any]) -> None:
        """Called with each validation's result. If this is defined, training waits for each."""

    def on_end(self, run: LiveRun) -> None:
        """Called after the last checkpoint is saved, unless a callback has raised."""
