"""The training loop: wait for a round of rollouts, learn from it, and publish the new weights.

Every branch around a collective call depends only on values that all ranks share, such as the
result of a vote. Otherwise one rank could wait for ever in a call that the others never make.
"""

import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollcast.actors.messages import RolloutResult
from rollcast.agents.common.interface import DivergedError, Learner, NamedArrays, UpdateError
from rollcast.envserver.check.copies import HOW_TO_SEED, CopyWatch
from rollcast.learner.collective import CollectiveError, World
from rollcast.learner.config import TrainingConfig
from rollcast.learner.counters import Episode, RunCounters, mean_metrics
from rollcast.learner.events import Event
from rollcast.learner.feed import Feed
from rollcast.learner.reporting import Outcome, Reporter, Round, Validator
from rollcast.learner.restarts import RestartBudget, announce
from rollcast.learner.steering import Answer, Changes, Steering
from rollcast.learner.trial import Trial
from rollcast.runtime.signals import StopRequest
from rollcast.runtime.stopwatch import Stopwatch

_POLL_S = 0.05
_STATUS_EVERY_S = 1.0
_VOTE_EVERY_S = 0.25
"""The longest time between a rank's votes, so that a stop is never held up."""
_COPIES_WARNING = (
    "Different environments are playing the same sequence of episodes, so their seeds "
    f"seem to be ignored. {HOW_TO_SEED} `rollcast check` tests for this."
)


class _Vote(NamedTuple):
    """What one rank wants to do next. All ranks then act on each field's maximum."""

    waiting: int
    events: int
    signal: int
    out_of_time: int
    save: int
    status_due: int


@dataclass
class Loop:
    """One rank's training loop, with its checkpoints, restart budget and reports."""

    learner: Learner
    feed: Feed
    world: World
    reporter: Reporter
    save: Callable[[RunCounters, Changes], None]
    stop: StopRequest
    limits: TrainingConfig
    save_every_s: float | None
    restarts: RestartBudget
    steering: Steering
    counters: RunCounters
    stopwatch: Stopwatch
    envs: int
    """The number of environments in the whole run."""
    shares_cores: bool = False
    """Whether this is one of several ranks whose inline actors have no core to themselves."""
    has_checkpoint: bool = False
    validate: Validator | None = None
    """Scores checkpoints. Only rank 0 has it."""
    inexact_resume: str = ""
    """Why the resumed run may differ from an unbroken one, or ""."""
    older_weights: Sequence[NamedArrays] = ()
    """The policy versions before the checkpoint's, with which a resumed run's first rounds act."""

    def run(self) -> Outcome:
        """Train until a limit, a callback, a signal or an error, and then save a checkpoint."""
        now = time.monotonic()
        self._last_status = now
        self._last_save = now
        self._started = now - self.counters.seconds
        self._learning_s = 0.0
        self._copies = CopyWatch()
        first_round = self.counters.rounds
        self._trial: Trial | None = None
        outcome = self._obey(self.steering.start(self.counters)) or self._limit_reached()
        if outcome is None:
            if self.inexact_resume:
                self._lose_exactness(self.inexact_resume)
            for weights in self.older_weights:
                self.feed.dispatcher.publish(weights, self.steering.changes)
            self.feed.publish(self.learner.weights(), self.steering.changes)
            self._begin_any_trial()
        while outcome is None:
            outcome = self._iterate()
        self.counters.seconds = time.monotonic() - self._started
        problems = [outcome.error, self._save() if outcome.saves else None]
        if self.limits.validation.interval and self.counters.rounds > first_round:
            problems.append(None if any(problems) else self._validate().error)
        answer = self.steering.report("end", self.counters)
        self.reporter.log_values(answer.logged)
        if error := "\n".join(filter(None, [*problems, answer.error])):
            outcome = Outcome("error", error)
        return outcome._replace(rounds=self.counters.rounds - first_round)

    def _iterate(self) -> Outcome | None:
        """Vote, and learn if every rank has a round. Return the outcome if the run is over."""
        self.reporter.report_activity("waiting")
        with self.stopwatch("waiting"):
            vote = self._vote()
        if vote.signal:
            return Outcome("interrupted", signal=vote.signal)
        if vote.events and (error := self._report_events()):
            return Outcome("error", error)
        if vote.out_of_time:
            return Outcome("seconds")
        if vote.status_due:
            self._report_status()
        if vote.save:
            asked = self.stop.save
            self.stop.save = False
            self._save_and_go_on(aloud=asked)
        if vote.waiting:
            return None
        before = self.counters.steps
        every = self.limits.validation.interval
        results = self.feed.dispatcher.ledger.take()
        try:
            if self._trial:
                return self._try(self._trial, results)
            outcome = self._learn(results)
        except UpdateError as error:
            return self._failure(error)
        if not outcome and every and self.counters.steps // every > before // every:
            if problem := self._save():
                announce(self.reporter, "warning", problem)
            else:
                outcome = _outcome_of(self._validate())
        if not outcome:
            self._begin_any_trial()
        return outcome or self._limit_reached()

    def _failure(self, error: UpdateError) -> Outcome:
        """Return the outcome of a failed update. A diverged state never displaces a checkpoint."""
        self.counters.exact = False  # a part of the round has been learned from
        if not isinstance(error, DivergedError) or (error.is_sound and not self.has_checkpoint):
            return Outcome("error", str(error))
        start = "the last checkpoint" if self.has_checkpoint else "the start"
        advice = f"Nothing more was saved, so a resume goes on from {start}."
        return Outcome("error", f"{error} {advice}", saves=False)

    @property
    def _is_trial_due(self) -> bool:
        counters = self.counters
        may_try = counters.episodes >= counters.next_trial
        return may_try and counters.meets(self.limits.target_return)

    def _begin_any_trial(self) -> None:
        if not self._is_trial_due:
            return
        # A trial is not counted, so this is the checkpoint until it ends, and a resume repeats it.
        self._save_and_go_on(aloud=False)
        assert self.limits.target_return is not None
        # A policy that the learner has kept goes out with the next version.
        version = self.feed.dispatcher.version + bool(self.learner.kept_weights())
        usual_length = self.counters.mean_length or 0.0
        self._trial = Trial(self.limits.target_return, version, self.envs, usual_length)

    def _try(self, trial: Trial, results: Sequence[RolloutResult]) -> Outcome | None:
        """Play a round of a trial, with no learning. Return the outcome if the run is over."""
        self.reporter.report_activity("validating")
        rollouts = [result.rollout for result in results]
        self.learner.observe(rollouts, self.counters.steps)
        dispatcher = self.feed.dispatcher
        own = trial.episodes_in(results), dispatcher.is_recovering
        found, recovering = zip(*self.world.gather_objects(own), strict=True)
        verdict = trial.verdict([x for some in found for x in some], len(rollouts[0].reward))
        kept = self.learner.kept_weights() if verdict is None else None
        self.feed.publish(kept or self.learner.weights(), self.steering.changes)
        if not any(recovering):
            self.restarts.all_are_back(time.monotonic())
        if verdict is None:
            return None
        self._trial = None
        self.reporter.log_message(str(trial), aloud=verdict)
        if verdict:
            return Outcome("target_return")
        self.counters.next_trial = self.counters.episodes + max(1, len(trial.returns))
        return self._limit_reached()

    def _judge_exactness(self, reports: list[dict[str, Any]]) -> None:
        """Lower `exact` from true to null or false, or from null to false, as the ranks report."""
        inexact = max(report["inexact"] for report in reports)
        if inexact and self.counters.exact is not False:
            self._lose_exactness(inexact)
        elif self.counters.exact and (cause := max(report["unknown"] for report in reports)):
            self.counters.exact = None
            announce(
                self.reporter, "news", f"It cannot be known whether the run is exact: {cause}."
            )

    def _lose_exactness(self, cause: str) -> None:
        self.counters.exact = False
        text = f"The run is not exact: {cause}. Its weights may differ from an unbroken run's."
        announce(self.reporter, "warning", text)

    def _limit_reached(self) -> Outcome | None:
        """Return the outcome if a step or episode limit is reached, unless a trial is due first."""
        reason = not self._is_trial_due and self.counters.reached(self.limits)
        return Outcome(reason) if reason else None

    def _obey(self, answer: Answer) -> Outcome | None:
        self.reporter.log_values(answer.logged)
        if answer.save:
            self._save_and_go_on(aloud=False)
        return _outcome_of(answer)

    def _validate(self) -> Answer:
        """Start to score the new checkpoint. Wait if callbacks want the score, so runs repeat."""
        if self.validate:
            self.reporter.report_activity("validating")
            self.validate(self.counters)
        if not self.steering.wants_validations:
            return Answer()
        result = self.validate.take_result() if self.validate else None
        answer = self.steering.report("validation", self.counters, result=result)
        self._obey(answer._replace(save=bool(answer.changes)))  # the rest is already saved
        return answer

    def _vote(self) -> _Vote:
        """Serve the actors until there is something to do, then agree on it with every rank."""
        dispatcher = self.feed.dispatcher
        deadline = time.monotonic() + _VOTE_EVERY_S
        while time.monotonic() < deadline:
            if dispatcher.ledger.ready or dispatcher.events or self.stop.signal:
                break
            self.feed.serve(_POLL_S)
        now = time.monotonic()
        seconds = self.limits.seconds
        mine = _Vote(
            waiting=not dispatcher.ledger.ready,
            events=len(dispatcher.events),
            signal=self.stop.signal,
            out_of_time=seconds is not None and now - self._started >= seconds,
            save=self.stop.save or now - self._last_save >= (self.save_every_s or np.inf),
            status_due=now - self._last_status >= _STATUS_EVERY_S,
        )
        if self.world.size == 1:
            return mine
        votes = self.world.gather(np.array(mine), idle=self.feed.serve)
        return _Vote(*votes.max(axis=0).tolist())

    def _save(self) -> str | None:
        """Save a checkpoint, and return any error's text: a full disk need not end the run."""
        self.reporter.report_activity("saving")
        try:
            self.save(self.counters, self.steering.changes)
            self.has_checkpoint = True
        except CollectiveError as error:
            return str(error)
        finally:
            self._last_save = time.monotonic()
        return None

    def _save_and_go_on(self, aloud: bool) -> None:
        if problem := self._save():
            announce(self.reporter, "warning", problem)
        else:
            news = f"Saved a checkpoint at {self.counters.steps:,} steps."
            self.reporter.log_message(news, aloud=aloud)

    def _report_status(self) -> None:
        now = time.monotonic()
        busy = min(1.0, self._learning_s / (now - self._last_status))
        self._last_status = now
        self._learning_s = 0.0
        mine = {
            "host": socket.gethostname(),
            "learning": busy,
            "actors": self.feed.dispatcher.actor_status(),
            "awaited": self.feed.dispatcher.awaited_groups,
        }
        self.reporter.report_status(self.world.gather_objects(mine))

    def _report_events(self) -> str | None:
        """Report every rank's events and count restarts. Return an error if the run must end."""
        by_rank = self.world.gather_objects(self.feed.dispatcher.take_events())
        events = (Event(*fields) for events in by_rank for fields in events)
        return self.restarts.report(events, self.counters, time.monotonic())

    def _learn(self, results: Sequence[RolloutResult]) -> Outcome | None:
        """Learn from this rank's rollouts, call the callbacks, and publish the new weights."""
        rollouts = [result.rollout for result in results]
        if any(self._copies.sees_copies(x.group, x.frames, x.age) for x in rollouts):
            self.reporter.log_message(_COPIES_WARNING)
            self.reporter.record_event("warning", _COPIES_WARNING)
        started = time.monotonic()
        lag = self.feed.dispatcher.version - min(rollout.version for rollout in rollouts)
        self.reporter.report_activity("learning")
        with self.stopwatch("learning"):
            metrics = self.learner.update(rollouts, self.counters.steps)
        finished = time.monotonic()
        self._learning_s += finished - started
        metrics["train/policy_lag"] = lag
        samples = metrics.pop("train/samples", sum(rollout.reward.size for rollout in rollouts))
        metrics["train/samples_per_second"] = self.world.size * samples / (finished - started)

        reports = self.world.gather_objects(self._rank_report(results, metrics))
        latest = self._count_round(reports, len(rollouts[0].reward), finished - self._started)
        self._judge_exactness(reports)
        answer = self.steering.report(
            "round", self.counters, ended=latest.episodes, metrics=latest.metrics, info=latest.info
        )
        with self.stopwatch("weight delivery"):
            self.feed.publish(self.learner.weights(), self.steering.changes)
        self.reporter.log_values(answer.logged)
        self.reporter.round(self.counters, latest)
        if not any(report["recovering"] for report in reports):
            self.restarts.all_are_back(time.monotonic())
        if self.shares_cores and not self.feed.dispatcher.ledger.free:
            # An actor that interrupts its rank stops every rank, at the next all-reduce. So they
            # all go at once, for about the time that they would take from the ranks anyway.
            cpu_s = sum(result.stats.times["cpu_seconds"] for result in results)
            with self.stopwatch("waiting"):
                self.feed.wait_for_actors(min(2 * cpu_s, _VOTE_EVERY_S))
        return self._obey(answer._replace(logged={}))

    def _count_round(self, reports: list[dict[str, Any]], unroll: int, seconds: float) -> Round:
        """Add every rank's report to the counters, and return them merged."""
        steps = sum(report["steps"] for report in reports)
        # Sorted by step and then group, so that the order does not depend on the layout. Sorting
        # by the return too would put the best episodes last, where the recent mean is taken.
        ended = sorted((x for report in reports for x in report["episodes"]), key=lambda x: x[:2])
        episodes = [
            Episode(self.counters.steps + (t + 1) * steps // unroll, total, length, actor)
            for t, _group, total, length, actor in ended
        ]
        self.counters.add_round(steps, episodes, seconds)
        means = mean_metrics([report["metrics"] for report in reports])
        info = [sums for report in reports for sums in report["info"]]
        times = [(process, taken) for report in reports for process, taken in report["times"]]
        return Round(means, episodes, info, times)

    def _rank_report(
        self, results: Sequence[RolloutResult], metrics: dict[str, float]
    ) -> dict[str, Any]:
        """Return this rank's part of a round's report, as plain data."""
        episodes = []
        times = [(f"Rank {self.world.rank}", self.stopwatch.take())]
        for result in results:
            actor = self.feed.dispatcher.collected_by[result.group]
            times.append((f"Actor {actor}", result.stats.times))
            for t, total, length in result.stats.episodes:
                episodes.append((t, result.group, total, length, actor))
        return {
            "steps": sum(result.rollout.reward.size for result in results),
            "metrics": {name: float(value) for name, value in metrics.items()},
            "episodes": episodes,
            "times": times,
            "info": [result.stats.sums for result in results],
            "recovering": self.feed.dispatcher.is_recovering,
            "inexact": self.feed.dispatcher.ledger.inexact,
            "unknown": self.feed.dispatcher.ledger.unknown,
        }


def _outcome_of(answer: Answer) -> Outcome | None:
    if answer.error:
        return Outcome("error", answer.error)
    return Outcome("callback") if answer.stop else None
