"""Adds up the time that a run's processes spend in each stage, for `profile.json`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rollcast.agents.common.interface import Agent
from rollcast.deploy.network.routes import Route
from rollcast.experiments.config.schema import Config
from rollcast.learner.reporting import Round

if TYPE_CHECKING:  # it loads torch, which a reader of profiles does not need
    from rollcast.deploy.placement import Placement

PROFILE = "profile.json"


def describe_layout(
    config: Config,
    agent: Agent,
    placement: "Placement",
    cores: int,
    workers: int,
    routes: Sequence[Route] = (),
) -> dict[str, Any]:
    """Return the `layout` of `profile.json`, from which `bottleneck` works out its advice.

    Counts are for each rank, except `busy_workers`, which is for the whole run.
    """
    partition = config.partition
    parameters = getattr(agent, "policy_size", int)()
    minibatch = config.agent.minibatch or partition.count * config.agent.unroll
    return {
        **config.layout.model_dump(include={"ranks", "actors", "workers", "threads", "envs"}),
        **placement._asdict(),
        "lag": config.layout.lag_for(config.agent),
        "cores": cores,
        "heavy": agent.heavy,
        "products": parameters * minibatch // partition.ranks,
        "groups": partition.groups // partition.ranks,
        "group_size": partition.group_size,
        "batched": bool(agent.description.batch),
        "given_servers": bool(config.environment.servers),
        "needs_servers": bool(config.environment.python or config.environment.isolate),
        "busy_workers": min(workers, partition.groups),
        "unroll": config.agent.unroll,
        "link": _worst_link(routes),
    }


def _worst_link(routes: Sequence[Route]) -> dict[str, Any] | None:
    """Return the longest round trip and the lowest rate among rank 0's links."""
    if not (over_tcp := [route for route in routes if route.speed.round_trip_s]):
        return None
    longest = max(over_tcp, key=lambda route: route.speed.round_trip_s)
    rate = min(route.speed.bytes_per_s for route in over_tcp)
    return {
        "round_trip_ms": 1000 * longest.speed.round_trip_s,
        "mbit_per_s": 8e-6 * rate if math.isfinite(rate) else None,
        "acts_at": "server" if longest.acts_there else "learner",
        "hindrance": longest.hindrance,
    }


@dataclass
class _Totals:
    """The seconds in each stage, over some rounds."""

    rounds: int = 0
    ranks: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    actors: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class Profile:
    """Sums the rounds' stage times and policy lag.

    Like `steps_per_second`, it leaves out the first round, which includes start-up, as soon as
    there is a second. What the rounds around a fault take beyond the usual is the stage `faults`.
    """

    def __init__(self, layout: dict[str, Any]) -> None:
        self._layout = layout
        self._rounds = 0
        self._last_disturbed_round = 0
        self._clear()

    def _clear(self) -> None:
        self._usual = _Totals()
        self._disturbed = _Totals()
        self._bytes = 0
        self._total_lag = 0.0
        self._max_lag = 0.0

    def note_fault(self) -> None:
        """Mark the rounds that a fault disturbs: those being collected, and the next."""
        self._last_disturbed_round = self._rounds + self._layout["lag"] + 2

    def add(self, latest: Round) -> None:
        self._rounds += 1
        if self._rounds == 2:
            self._clear()
        totals = self._disturbed if self._rounds <= self._last_disturbed_round else self._usual
        totals.rounds += 1
        # These actors had to wait for the first update, which is recorded and compiled.
        follows_first_update = self._rounds == self._layout["lag"] + 2
        for process, times in latest.times:
            self._bytes += times.get("bytes", 0)
            stages = totals.ranks if process.startswith("Rank") else totals.actors
            for stage, seconds in times["seconds"].items():
                if not (follows_first_update and stage == "waiting for the learner"):
                    stages[stage] += seconds
        lag = latest.metrics["train/policy_lag"]
        self._total_lag += lag
        self._max_lag = max(self._max_lag, lag)

    def to_data(self) -> dict[str, Any] | None:
        """Return the contents of `profile.json`, or None before the first round."""
        if not self._rounds:
            return None
        rounds = max(1, self._rounds - 1)
        seconds = self._by_role(self._usual)
        if self._disturbed.rounds:
            scale = self._disturbed.rounds / max(1, self._usual.rounds)
            for role, disturbed in self._by_role(self._disturbed).items():
                delayed = ["waiting"] if role == "ranks" else list(disturbed)
                seconds[role] = _with_faults(seconds[role], disturbed, scale, delayed)
        lag = {"mean": self._total_lag / rounds, "most": self._max_lag}
        data = {"rounds": rounds, "seconds": seconds, "policy_lag": lag, "layout": self._layout}
        if self._layout.get("link"):
            sizes = (self._layout[key] for key in ("ranks", "groups", "group_size", "unroll"))
            data["bytes_per_step"] = self._bytes / rounds / math.prod(sizes)
        return data

    def _by_role(self, totals: _Totals) -> dict[str, dict[str, float]]:
        actors = dict(totals.actors)
        # Workers report their time for steps to the actors, which count it under this name.
        worker_step_s = actors.pop("served", 0.0)
        _split_inference(actors)
        seconds = {"ranks": dict(totals.ranks), "actors": actors}
        if workers := self._layout["busy_workers"]:
            # Workers have no stopwatch. Each is taken to have run for as long as an average rank.
            worker_total_s = workers * sum(totals.ranks.values()) / self._layout["ranks"]
            seconds["workers"] = {
                "environment": worker_step_s,
                "waiting and wire": max(0, worker_total_s - worker_step_s),
            }
        return seconds


def _with_faults(
    usual: dict[str, float], disturbed: dict[str, float], scale: float, delayed: list[str]
) -> dict[str, float]:
    """Add up two sets of rounds' seconds, with any excess of the `delayed` stages as `faults`.

    `scale` is the number of disturbed rounds for each usual one.
    """
    stages = defaultdict(float, usual)
    for stage, seconds in disturbed.items():
        excess = max(0.0, seconds - scale * usual.get(stage, 0.0)) if stage in delayed else 0.0
        stages[stage] += seconds - excess
        stages["faults"] += excess
    return dict(stages)


def _split_inference(stages: dict[str, float]) -> None:
    """Replace the stage `inference` with its parts: copies to and from a device, and compute."""
    copy_s = 0.0
    for copy in ("copy in", "copy out"):
        if seconds := stages.pop(copy, 0.0):
            stages[f"inference: {copy}"] = seconds
            copy_s += seconds
    stages["inference: compute"] = max(0.0, stages.pop("inference", 0.0) - copy_s)
