"""The round loop. Every branch in it depends only on values that all ranks hold alike."""

import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollcast.actors.messages import RolloutResult
from rollcast.agents.interface import Learner
from rollcast.agents.synced_optimizer import DivergedError, mean_metrics
from rollcast.learner.collective import CollectiveError, World
from rollcast.learner.config import TrainingConfig
from rollcast.learner.counters import Episode, RunCounters
from rollcast.learner.events import Event, FaultDeduplicator
from rollcast.learner.feed import Feed
from rollcast.runtime.signals import StopRequest
from rollcast.runtime.stopwatch import Stopwatch

_POLL_S = 0.05
_ROLL_CALL_EVERY_S = 1.0
_VOTE_EVERY_S = 0.25
"""A rank that is not ready still votes this often, so that a stop is never held up."""


class Round(NamedTuple):
    metrics: dict[str, float]
    """The learner's, averaged over the ranks."""
    episodes: list[Episode]
    info: list[dict[str, list[float]]]
    """Each group's [total, count] of the numbers in `info`."""
    times: list[tuple[str, dict[str, Any]]]
    """What the stopwatches have counted, with each one's process."""


class Reporter(Protocol):
    def round(self, counters: RunCounters, latest: Round) -> None: ...

    def tell(self, text: str, aloud: bool = True) -> None: ...

    def roll_call(self, ranks: list[dict[str, Any]]) -> None: ...


class Outcome(NamedTuple):
    reason: str
    error: str | None = None
    signal: int = 0
    rounds: int = 0
    """Those since the run was started or resumed."""


class _Vote(NamedTuple):
    """Each is the largest over the ranks."""

    waiting: int
    events: int
    signal: int
    out_of_time: int
    save: int
    roll_call: int


@dataclass
class Loop:
    learner: Learner
    feed: Feed
    world: World
    reporter: Reporter
    save: Callable[[RunCounters], None]
    stop: StopRequest
    limits: TrainingConfig
    save_every_s: float | None
    max_restarts: int
    """Each start or resume of a run has this budget."""
    fault_deduplicator: FaultDeduplicator
    counters: RunCounters
    stopwatch: Stopwatch
    validate: Callable[[RunCounters], None] | None = None
    """Rank 0's, which is called after the checkpoints that are to be validated."""

    def run(self) -> Outcome:
        self._called = self._saved = time.monotonic()
        self._started = self._saved - self.counters.seconds
        self._learning_s = 0.0
        self._faults: list[str] = []
        first_round = self.counters.rounds
        reason = self.counters.reached(self.limits)
        outcome = Outcome(reason) if reason else None
        if outcome is None:
            self.feed.publish(self.learner.weights())
        while outcome is None:
            outcome = self._turn()
        self.counters.seconds = time.monotonic() - self._started
        if problem := self._save():
            outcome = Outcome("error", "\n".join(filter(None, [outcome.error, problem])))
        elif self.validate and not outcome.error and self.counters.rounds > first_round:
            self.validate(self.counters)
        return outcome._replace(rounds=self.counters.rounds - first_round)

    def _turn(self) -> Outcome | None:
        with self.stopwatch("waiting"):
            vote = self._vote()
        if vote.signal:
            return Outcome("interrupted", signal=vote.signal)
        if vote.events and (error := self._take_events()):
            return Outcome("error", error)
        if vote.out_of_time:
            return Outcome("seconds")
        if vote.roll_call:
            self._call_the_roll()
        if vote.save:
            asked = self.stop.save
            self.stop.save = False
            problem = self._save()
            news = problem or f"Saved a checkpoint at {self.counters.steps:,} steps."
            self.reporter.tell(news, aloud=asked or bool(problem))
        if vote.waiting:
            return None
        before = self.counters.steps
        every = self.limits.validation.interval
        try:
            self._learn(self.feed.take())
        except DivergedError as error:
            return Outcome("error", str(error))
        if every and self.counters.steps // every > before // every:
            if problem := self._save():
                self.reporter.tell(problem)
            elif self.validate:
                self.validate(self.counters)
        reason = self.counters.reached(self.limits)
        return Outcome(reason) if reason else None

    def _vote(self) -> _Vote:
        feed = self.feed
        deadline = time.monotonic() + _VOTE_EVERY_S
        while not (feed.ready or feed.events or self.stop.signal) and time.monotonic() < deadline:
            feed.serve(_POLL_S)
        now = time.monotonic()
        seconds = self.limits.seconds
        mine = _Vote(
            waiting=not feed.ready,
            events=len(feed.events),
            signal=self.stop.signal,
            out_of_time=seconds is not None and now - self._started >= seconds,
            save=self.stop.save or now - self._saved >= (self.save_every_s or np.inf),
            roll_call=now - self._called >= _ROLL_CALL_EVERY_S,
        )
        return _Vote(*self.world.gather(np.array(mine), feed.serve).max(axis=0).tolist())

    def _save(self) -> str | None:
        """Return what went wrong. A full disk need not end a run, as it may be freed in time."""
        try:
            self.save(self.counters)
        except CollectiveError as error:
            return str(error)
        finally:
            self._saved = time.monotonic()
        return None

    def _call_the_roll(self) -> None:
        now = time.monotonic()
        busy = min(1.0, self._learning_s / (now - self._called))
        self._called = now
        self._learning_s = 0.0
        mine = {"host": socket.gethostname(), "learning": busy, "actors": self.feed.roll_call()}
        self.reporter.roll_call(self.world.share(mine))

    def _take_events(self) -> str | None:
        """Report every rank's, and return why the run must end, if it must."""
        mine = self.feed.events
        self.feed.events = []
        for event in (Event(*event) for some in self.world.share(mine) for event in some):
            if event.kind == "fatal":
                return self._with_first_fault(event.text)
            if event.kind == "news" or not self.fault_deduplicator.is_new(
                event, self.counters.rounds
            ):
                # How a server ended says more than the lost connection, which may have come first.
                self.reporter.tell(event.text, event.kind == "news" or event.symptom == "ended")
                continue
            self._faults.append(event.text)
            if len(self._faults) > self.max_restarts:
                self.reporter.tell(event.text, aloud=False)
                return self._with_first_fault(
                    f"The run has used its {self.max_restarts} restarts. Put the fault right, or "
                    "raise environment.max_restarts."
                )
            self.counters.restarts += 1
            self.reporter.tell(f"Restarting. {event.text}")
        return None

    def _with_first_fault(self, text: str) -> str:
        return "\nThe first fault was this: ".join([text, *self._faults[:1]])

    def _learn(self, deliveries: Sequence[RolloutResult]) -> None:
        rollouts = [delivery.rollout for delivery in deliveries]
        started = time.monotonic()
        lag = self.feed.version - min(rollout.version for rollout in rollouts)
        with self.stopwatch("learning"):
            metrics = self.learner.update(rollouts, self.counters.steps)
        finished = time.monotonic()
        self._learning_s += finished - started
        with self.stopwatch("weight delivery"):
            self.feed.publish(self.learner.weights())
        metrics["train/policy_lag"] = lag
        samples = metrics.pop("train/samples", sum(rollout.reward.size for rollout in rollouts))
        metrics["train/samples_per_second"] = self.world.size * samples / (finished - started)

        reports = self.world.share(self._report(deliveries, metrics))
        unroll = len(rollouts[0].reward)
        steps = sum(report["steps"] for report in reports)
        episodes = [
            Episode(self.counters.steps + (t + 1) * steps // unroll, total, length, actor)
            for t, _, total, length, actor in sorted(e for r in reports for e in r["episodes"])
        ]
        self.counters.add_round(steps, episodes, finished - self._started)
        means = mean_metrics([report["metrics"] for report in reports])
        info = [sums for report in reports for sums in report["info"]]
        times = [(process, taken) for report in reports for process, taken in report["times"]]
        self.reporter.round(self.counters, Round(means, episodes, info, times))

    def _report(
        self, deliveries: Sequence[RolloutResult], metrics: dict[str, float]
    ) -> dict[str, Any]:
        episodes = []
        times = [(f"Rank {self.world.rank}", self.stopwatch.take())]
        for delivery in deliveries:
            actor = self.feed.actor_of[delivery.group]
            times.append((f"Actor {actor}", delivery.notes.times))
            episodes += [(t, delivery.group, *rest, actor) for t, *rest in delivery.notes.episodes]
        return {
            "steps": sum(delivery.rollout.reward.size for delivery in deliveries),
            "metrics": {name: float(value) for name, value in metrics.items()},
            "episodes": episodes,
            "times": times,
            "info": [delivery.notes.sums for delivery in deliveries],
        }
