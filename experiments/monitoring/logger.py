"""Rank 0's record of a run: the display, the metrics, every episode, and the summary."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollcast.experiments.config.schema import Config
from rollcast.experiments.monitoring.bottleneck import short_table
from rollcast.experiments.monitoring.display import Display, status
from rollcast.experiments.monitoring.live_status import LiveStatusWriter
from rollcast.experiments.monitoring.origin import record_origin
from rollcast.experiments.monitoring.profile import PROFILE, Profile
from rollcast.experiments.monitoring.scalars import EventFile, ProgressTable, cut_after
from rollcast.experiments.monitoring.summaries import advice_after_ending
from rollcast.experiments.monitoring.trace import MOST_SPANS, Trace
from rollcast.experiments.reports.plots import plot_returns
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.counters import RunCounters
from rollcast.learner.loop import Outcome, Round
from rollcast.runtime.files import append_whole, read_json
from rollcast.runtime.run_files import LOG, PROGRESS, RETURN, SECONDS, STEPS, SUMMARY

# A row of metrics is written after either, so that short rounds do not spend their time on it.
_ROW_EVERY_STEPS = 2048
_ROW_EVERY_S = 5.0
_PROFILE_EVERY_S = 30.0

_ENDINGS = {
    "target_return": "Reached the target return",
    "steps": "Reached the step limit",
    "episodes": "Reached the episode limit",
    "seconds": "Reached the time limit",
    "interrupted": "Interrupted",
    "error": "Failed",
}


class NullLogger:
    """The journal of every rank but the first."""

    def round(self, counters: RunCounters, latest: Round) -> None:
        """Rank 0 has the same figures."""

    def tell(self, text: str, aloud: bool = True) -> None:
        """Rank 0 has the same news."""

    def roll_call(self, ranks: list[dict[str, Any]]) -> None:
        """Rank 0 has the same roll."""


class RunLogger:
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        env_name: str,
        steps: int,
        profile: Profile,
        addresses: dict[str, Any],
    ) -> None:
        """`steps` is where the run starts. Rows that the files hold beyond it are dropped."""
        self._folder = folder
        self._config = config
        self._env_name = env_name
        path = folder.path
        self._table = ProgressTable(path / PROGRESS, steps)
        self._episodes = path / "episodes.csv"
        self._told_of_disk = False
        if self._episodes.exists() and self._episodes.stat().st_size:
            cut_after(self._episodes, steps)
        else:
            self._episodes.write_text("steps,return,length,actor\n")
        folder.write_config(config)
        # A resume with nothing left to do measures no speed of its own.
        self._last_speed = (read_json(path / SUMMARY) or {}).get("steps_per_second")
        (path / SUMMARY).unlink(missing_ok=True)
        self.display = Display(path / LOG, config.training)
        self._events = EventFile(path, steps)
        self._live_status = LiveStatusWriter(path, addresses)
        record_origin(folder, steps)
        self._profile = profile
        self._next_profile_s = 0.0
        self._trace = Trace(path / "trace.json") if config.trace else None
        self._metrics: dict[str, float] = {}
        self._info: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._next_row = (0, 0.0)

    def round(self, counters: RunCounters, latest: Round) -> None:
        if latest.episodes:  # at once, or a kill could lose episodes that a checkpoint has counted
            with self._writing():
                rows = (",".join(map(str, episode)) + "\n" for episode in latest.episodes)
                append_whole(self._episodes, "".join(rows))
        self._metrics = latest.metrics
        self._profile.add(latest)
        if counters.seconds >= self._next_profile_s:
            self._next_profile_s = counters.seconds + _PROFILE_EVERY_S
            self._write_profile()
        if self._trace and self._trace.spans < MOST_SPANS:
            with self._writing():
                self._trace.add(latest)
            if self._trace.spans >= MOST_SPANS:
                self.tell(f"The trace ends here, at its limit of {MOST_SPANS:,} spans.")
        for sums in latest.info:
            for name, (total, count) in sums.items():
                self._info[name][0] += total
                self._info[name][1] += count
        if counters.steps >= self._next_row[0] or counters.seconds >= self._next_row[1]:
            self._write_row(counters)
        self.display.show(counters)

    def tell(self, text: str, aloud: bool = True) -> None:
        headline, _, details = text.partition("\n")
        (self.display.say if aloud else self.display.record)(headline)
        if details:
            self.display.record(details)

    def roll_call(self, ranks: list[dict[str, Any]]) -> None:
        self._live_status.ranks = ranks

    def finish(self, counters: RunCounters, outcome: Outcome, weights: str) -> None:
        if self._metrics:
            self._write_row(counters)
        summary = {
            "steps": counters.steps,
            "episodes": counters.episodes,
            "seconds": counters.seconds,
            "steps_per_second": counters.steps_per_second if outcome.rounds else self._last_speed,
            "mean_return": counters.mean_return,
            "weights_sha256": weights,
            "ranks": self._config.layout.ranks,
            "restarts": counters.restarts,
            "stop_reason": outcome.reason,
        }
        with self._writing():
            self._folder.write_result(SUMMARY, summary)
        self.display.stop_bar()
        self.display.say(
            f"{_ENDINGS[outcome.reason]} in {counters.seconds:.1f} s: {status(counters, None)}"
        )
        if advice := advice_after_ending(counters, outcome, self._folder.path):
            self.display.say(advice)
        if outcome.error:
            self.display.record(outcome.error)
        if (profile := self._write_profile()) and not outcome.error:
            self.display.say(short_table(profile))
        title = f"{self._config.agent.name} on {self._env_name}"
        with self._writing():
            plot_returns(self._episodes, title, self._folder.path / "returns.png")
        self.display.say(f"The run is in {self._folder.path}")

    def close(self) -> None:
        self._live_status.close()
        with self._writing():
            self._events.close()
            if self._trace:
                self._trace.close()
        self.display.stop_bar()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A full disk loses rows of the logs, and not the run."""
        try:
            yield
        except OSError as error:
            if not self._told_of_disk:
                self.display.say(f"Cannot write the logs: {error.strerror}. Free some space.")
            self._told_of_disk = True

    def _write_profile(self) -> dict[str, Any] | None:
        if profile := self._profile.to_data():
            with self._writing():
                self._folder.write_result(PROFILE, profile)
        return profile

    def _write_row(self, counters: RunCounters) -> None:
        info = {name: total / count for name, (total, count) in self._info.items()}
        values = {
            STEPS: counters.steps,
            SECONDS: counters.seconds,
            "time/iterations": counters.rounds,
            "time/episodes": counters.episodes,
            "time/restarts": counters.restarts,
            "time/fps": counters.steps_per_second,
            RETURN: counters.mean_return,
            "rollout/ep_len_mean": counters.mean_length,
            "rollout/success_rate": info.get("final_info/is_success"),
            **self._metrics,
            **info,
        }
        row = {name: x for name, x in values.items() if x is not None and not math.isnan(x)}
        with self._writing():
            self._table.write(row)
            self._events.write(row, counters.steps)
        self._metrics = {}
        self._info.clear()
        self._next_row = counters.steps + _ROW_EVERY_STEPS, counters.seconds + _ROW_EVERY_S
