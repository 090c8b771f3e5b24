"""Where a run's time went, added up over its rounds."""

from collections import Counter
from typing import Any

from rollcast.agents.interface import Agent
from rollcast.deploy.placement import Placement
from rollcast.experiments.config.schema import Config
from rollcast.learner.loop import Round

PROFILE = "profile.json"


def describe_layout(
    config: Config, agent: Agent, placement: Placement, cores: int, workers: int
) -> dict[str, Any]:
    """Return the `layout` of `profile.json`, from which `bottleneck` works out its advice.

    Counts are for each rank, except `busy_workers`, which is for the whole run.
    """
    partition = config.partition
    network = getattr(agent, "acting_network", None)
    minibatch = config.agent.minibatch or partition.count * config.agent.unroll
    return {
        **config.layout.model_dump(include={"ranks", "actors", "workers", "threads", "envs"}),
        **placement._asdict(),
        "lag": config.layout.lag_for(config.agent),
        "cores": cores,
        "heavy": agent.heavy,
        "products": (network.size if network else 0) * minibatch // partition.ranks,
        "groups": partition.groups // partition.ranks,
        "group_size": partition.group_size,
        "given_servers": bool(config.environment.servers),
        "busy_workers": min(workers, partition.groups),
    }


class Profile:
    """Like `steps_per_second`, it leaves the first round out once there is a second."""

    def __init__(self, layout: dict[str, Any]) -> None:
        self._layout = layout
        self._rounds = 0
        self._seconds: dict[str, Any] = {}
        self._lags: list[float] = []

    def add(self, latest: Round) -> None:
        self._rounds += 1
        if self._rounds <= 2:
            self._seconds = {"ranks": Counter(), "actors": Counter()}
            self._lags = [0.0, 0.0]
        for process, times in latest.times:
            self._seconds["ranks" if process.startswith("Rank") else "actors"].update(
                times["seconds"]
            )
        lag = latest.metrics["train/policy_lag"]
        self._lags = [self._lags[0] + lag, max(self._lags[1], lag)]

    def to_data(self) -> dict[str, Any] | None:
        if not self._rounds:
            return None
        actors = dict(self._seconds["actors"])
        rounds = max(1, self._rounds - 1)
        served = actors.pop("served", 0.0)
        copies = {p: actors.pop(p, 0.0) for p in ("copy in", "copy out")}
        actors |= {f"inference: {phase}": seconds for phase, seconds in copies.items() if seconds}
        compute = max(0.0, actors.pop("inference", 0.0) - sum(copies.values()))
        actors["inference: compute"] = compute
        seconds = {"ranks": dict(self._seconds["ranks"]), "actors": actors}
        if workers := self._layout["busy_workers"]:
            whole = (
                workers * sum(actors.values()) / (self._layout["actors"] * self._layout["ranks"])
            )
            seconds["workers"] = {"environment": served, "waiting and wire": max(0, whole - served)}
        lag = {"mean": self._lags[0] / rounds, "most": self._lags[1]}
        return {"rounds": rounds, "seconds": seconds, "policy_lag": lag, "layout": self._layout}
