"""The round loop. Every branch in it depends only on values that all ranks hold alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollcast.actors.messages import Delivery
from rollcast.agents.descent import DivergedError, mean_metrics
from rollcast.agents.interface import Learner
from rollcast.learner.collective import World
from rollcast.learner.config import TrainingConfig
from rollcast.learner.feed import Fault, Feed
from rollcast.learner.tally import Episode, Tally
from rollcast.runtime.signals import StopRequest

_POLL_S = 0.05
_VOTE_EVERY_S = 0.25
"""A rank that is not ready still votes this often, so that a stop is never held up."""


class Round(NamedTuple):
    metrics: dict[str, float]
    """The learner's, averaged over the ranks."""
    episodes: list[Episode]
    info: list[dict[str, list[float]]]
    """Each group's [total, count] of the numbers in `info`."""


class Reporter(Protocol):
    def round(self, tally: Tally, latest: Round) -> None: ...

    def fault(self, cause: str) -> None: ...


class Outcome(NamedTuple):
    reason: str
    error: str | None = None
    signal: int = 0


class _Vote(NamedTuple):
    """Each is the largest over the ranks."""

    waiting: int
    faults: int
    signal: int
    out_of_time: int
    save: int


@dataclass
class Loop:
    learner: Learner
    feed: Feed
    world: World
    reporter: Reporter
    save: Callable[[Tally], None]
    stop: StopRequest
    limits: TrainingConfig
    save_every_s: float | None
    max_restarts: int
    tally: Tally = field(default_factory=Tally)
    _first_fault: str = ""

    def run(self) -> Outcome:
        self._started = self._saved = time.monotonic()
        self.feed.publish(self.learner.weights())
        outcome = None
        while outcome is None:
            outcome = self._turn()
        self.tally.seconds = time.monotonic() - self._started
        self.save(self.tally)
        return outcome

    def _turn(self) -> Outcome | None:
        vote = self._vote()
        if vote.signal:
            return Outcome("interrupted", signal=vote.signal)
        if vote.faults and (error := self._count_faults()):
            return Outcome("error", error)
        if vote.out_of_time:
            return Outcome("seconds")
        if vote.save:
            self.save(self.tally)
            self._saved = time.monotonic()
        if vote.waiting:
            return None
        try:
            self._learn(self.feed.take())
        except DivergedError as error:
            return Outcome("error", str(error))
        reason = self.tally.reached(self.limits)
        return Outcome(reason) if reason else None

    def _vote(self) -> _Vote:
        feed, deadline = self.feed, time.monotonic() + _VOTE_EVERY_S
        while not (feed.ready or feed.faults or self.stop.signal) and time.monotonic() < deadline:
            feed.serve(_POLL_S)
        now, seconds = time.monotonic(), self.limits.seconds
        mine = _Vote(
            waiting=not feed.ready,
            faults=len(feed.faults),
            signal=self.stop.signal,
            out_of_time=seconds is not None and now - self._started >= seconds,
            save=self.save_every_s is not None and now - self._saved >= self.save_every_s,
        )
        return _Vote(*self.world.gather(np.array(mine), feed.serve).max(axis=0).tolist())

    def _count_faults(self) -> str | None:
        """Report every rank's faults, and return why the run must end, if it must."""
        faults = [Fault(*fault) for some in self.world.share(self.feed.faults) for fault in some]
        self.feed.faults = []
        for fault in faults:
            self._first_fault = self._first_fault or fault.cause
            if fault.fatal:
                return fault.cause
            if self.tally.restarts == self.max_restarts:
                return (
                    f"The run has used its {self.max_restarts} restarts. Put the fault right, or "
                    f"raise environment.max_restarts. The first was this:\n{self._first_fault}"
                )
            self.tally.restarts += 1
            self.reporter.fault(fault.cause)
        return None

    def _learn(self, deliveries: Sequence[Delivery]) -> None:
        rollouts, started = [delivery.rollout for delivery in deliveries], time.monotonic()
        lag = self.feed.version - min(rollout.version for rollout in rollouts)
        metrics = self.learner.update(rollouts, self.tally.steps)
        finished = time.monotonic()
        self.feed.publish(self.learner.weights())
        metrics["train/policy_lag"] = lag
        samples = metrics.pop("train/samples", sum(rollout.reward.size for rollout in rollouts))
        metrics["train/samples_per_second"] = self.world.size * samples / (finished - started)

        reports = self.world.share(self._report(deliveries, metrics))
        unroll = len(rollouts[0].reward)
        steps = sum(report["steps"] for report in reports)
        episodes = [
            Episode(self.tally.steps + (t + 1) * steps // unroll, total, length, actor)
            for t, _, total, length, actor in sorted(e for r in reports for e in r["episodes"])
        ]
        self.tally.add_round(steps, episodes, finished - self._started)
        means = mean_metrics([report["metrics"] for report in reports])
        info = [sums for report in reports for sums in report["info"]]
        self.reporter.round(self.tally, Round(means, episodes, info))

    def _report(self, deliveries: Sequence[Delivery], metrics: dict[str, float]) -> dict[str, Any]:
        episodes = []
        for delivery in deliveries:
            actor = self.feed.actor_of(delivery.group) * self.world.size + self.world.rank
            episodes += [(t, delivery.group, *rest, actor) for t, *rest in delivery.notes.episodes]
        return {
            "steps": sum(delivery.rollout.reward.size for delivery in deliveries),
            "metrics": {name: float(value) for name, value in metrics.items()},
            "episodes": episodes,
            "info": [delivery.notes.sums for delivery in deliveries],
        }
