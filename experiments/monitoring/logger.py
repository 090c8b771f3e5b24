"""Logs a run on rank 0: the console, the metrics, every episode, and the final summary."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollcast.experiments.config.schema import Config
from rollcast.experiments.monitoring.bottleneck import short_table
from rollcast.experiments.monitoring.display import Display, held_out_text, progress_line
from rollcast.experiments.monitoring.event_log import WorkerExits, append_event
from rollcast.experiments.monitoring.live_status import LiveStatusWriter
from rollcast.experiments.monitoring.origin import record_origin
from rollcast.experiments.monitoring.profile import PROFILE, Profile
from rollcast.experiments.monitoring.scalars import EventFile, ProgressTable, drop_rows_after
from rollcast.experiments.monitoring.stalls import StallDetector, stopped_descendants
from rollcast.experiments.monitoring.summaries import advice_after_ending
from rollcast.experiments.monitoring.trace import MAX_SPANS, Trace
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.counters import RunCounters
from rollcast.learner.events import LoggedKind
from rollcast.learner.reporting import Activity, Outcome, Round
from rollcast.proto.text import escape_surrogates, has_surrogates
from rollcast.runtime.files import append_whole, read_json
from rollcast.runtime.progress import RETURN, SECONDS, STEPS
from rollcast.runtime.run_files import LOG, PROGRESS, STOP_MESSAGES, SUMMARY

# A row of metrics waits for one of these, so that short rounds are not slowed by logging.
_ROW_EVERY_STEPS = 2048
_ROW_EVERY_S = 5.0
_PROFILE_EVERY_S = 30.0
_FIRST_PROFILE_GAP_S = 2.0
"""The first gap between writes of the profile. Each later gap is twice as long."""


class NullLogger:
    """The silent logger of every rank but rank 0, which has the same information and logs it."""

    def round(self, counters: RunCounters, latest: Round) -> None:
        pass

    def log_values(self, values: dict[str, float]) -> None:
        pass

    def log_message(self, text: str, aloud: bool = True) -> None:
        pass

    def record_event(self, kind: LoggedKind, text: str) -> None:
        pass

    def report_status(self, ranks: list[dict[str, Any]]) -> None:
        pass

    def report_activity(self, activity: Activity) -> None:
        pass


class RunLogger:
    """Receives the round loop's reports, and writes them to the console and the run's folder."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        steps: int,
        profile: Profile,
        live_status: LiveStatusWriter,
        addresses: dict[str, Any],
    ) -> None:
        """Open the logs of a run that starts from `steps`, and drop any rows beyond that count."""
        self._folder = folder
        self._config = config
        path = folder.path
        self._progress = ProgressTable(path / PROGRESS, steps)
        self._episodes_csv = path / "episodes.csv"
        self._warned_of_disk = False
        if self._episodes_csv.exists() and self._episodes_csv.stat().st_size:
            drop_rows_after(self._episodes_csv, steps)
        else:
            append_whole(self._episodes_csv, "steps,return,length,actor\n")
        folder.write_config(config)
        # A resume with nothing left to do measures no speed of its own.
        self._last_speed = (read_json(path / SUMMARY) or {}).get("steps_per_second")
        (path / SUMMARY).unlink(missing_ok=True)
        self.display = Display(path / LOG, config.training)
        self._tensorboard = EventFile(path, steps)
        self._steps = steps
        self._worker_exits = WorkerExits(path / "logs")
        self.record_event("start", f"Resumed at {steps:,} steps." if steps else "Started.")
        self._addresses = addresses
        self._ranks: list[dict[str, Any]] = []
        self._stalls = StallDetector(self._log_stall, stopped_descendants, time.monotonic())
        self._live_status = live_status
        live_status.follow(self._describe_live)
        record_origin(folder, steps)
        self._profile = profile
        self._next_profile_s = 0.0
        self._profile_gap_s = _FIRST_PROFILE_GAP_S
        self._trace = Trace(path / "trace.json") if config.trace else None
        self._metrics: dict[str, float] = {}
        self._held_out: dict[str, float] = {}
        self._logged: dict[str, float] = {}
        # The [total, count] of each number in `info`, since the last row.
        self._info_sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._next_row_steps = 0
        self._next_row_s = 0.0

    def round(self, counters: RunCounters, latest: Round) -> None:
        """Log one finished round."""
        if latest.episodes:  # unbuffered, or a kill could lose episodes that a checkpoint counted
            with self._tolerating_full_disk():
                rows = (",".join(map(str, episode)) + "\n" for episode in latest.episodes)
                append_whole(self._episodes_csv, "".join(rows))
        self._steps = counters.steps
        self._metrics = latest.metrics
        self._held_out = {
            k.partition("/")[2]: x for k, x in latest.metrics.items() if k.startswith("held_out/")
        }
        self._profile.add(latest)
        if counters.seconds >= self._next_profile_s:
            self._next_profile_s = counters.seconds + self._profile_gap_s
            self._profile_gap_s = min(2 * self._profile_gap_s, _PROFILE_EVERY_S)
            self._write_profile()
        if self._trace and self._trace.spans < MAX_SPANS:
            with self._tolerating_full_disk():
                self._trace.add(latest)
            if self._trace.spans >= MAX_SPANS:
                self.log_message(f"The trace ends here, at its limit of {MAX_SPANS:,} spans.")
        for sums in latest.info:
            for name, (total, count) in sums.items():
                self._info_sums[name][0] += total
                self._info_sums[name][1] += count
        if counters.steps >= self._next_row_steps or counters.seconds >= self._next_row_s:
            self._write_row(counters)
        self.display.show(counters, self._held_out)

    def log_message(self, text: str, aloud: bool = True) -> None:
        """Write `text` to the log file. With `aloud`, also print its first line."""
        headline, _, details = text.partition("\n")
        if aloud:
            self.display.say(headline)
        else:
            self.display.record(headline)
        if details:
            self.display.record(details)

    def log_values(self, values: dict[str, float]) -> None:
        """Add a callback's numbers to the next row of metrics."""
        self._logged |= values

    def warn(self, text: str) -> None:
        """Log a problem that the run survives, and add it to the run's events."""
        self.log_message(text)
        self.record_event("warning", text)

    def record_event(self, kind: LoggedKind, text: str) -> None:
        """Add an entry to `events.jsonl`."""
        if kind == "fault":
            self._profile.note_fault()
        if kind in ("recovery", "error"):  # by now a server has logged how its worker ended
            for cause in self._worker_exits.take():
                append_event(self._folder.path, "cause", cause, self._steps)
        append_event(self._folder.path, kind, text, self._steps)

    def report_status(self, ranks: list[dict[str, Any]]) -> None:
        """Store the state of every rank and its actors, for `live.json` and the stall detector."""
        self._ranks = ranks
        self._stalls.ranks_reported(ranks, time.monotonic())

    def report_activity(self, activity: Activity) -> None:
        self._stalls.begin(activity, time.monotonic())

    def report_end_of_training(self) -> None:
        """Take the servers out of `live.json`, so that a viewer does not report them lost."""
        self.report_activity("finishing")
        self._addresses = self._addresses | {"servers": []}
        self._ranks = []
        self._live_status.follow(self._describe_live)

    def finish(self, counters: RunCounters, outcome: Outcome, weights_sha256: str) -> None:
        """Write the summary and the profile, and print how the run ended."""
        reason = STOP_MESSAGES[outcome.reason]
        self.record_event("error" if outcome.error else "end", outcome.error or f"{reason}.")
        if self._metrics or self._logged:
            self._write_row(counters)
        summary = {
            "steps": counters.steps,
            "episodes": counters.episodes,
            "seconds": counters.seconds,
            "steps_per_second": counters.steps_per_second if outcome.rounds else self._last_speed,
            "mean_return": counters.mean_return,
            "weights_sha256": weights_sha256,
            "exact": counters.exact,
            "ranks": self._config.layout.ranks,
            "restarts": counters.restarts,
            "stop_reason": outcome.reason,
        } | ({"held_out": self._held_out} if self._held_out else {})
        with self._tolerating_full_disk():
            self._folder.write_result(SUMMARY, summary)
        self.display.stop_bar()
        self.display.say(f"{reason} in {counters.seconds:.1f} s: {progress_line(counters, None)}")
        if self._held_out:
            self.display.say(held_out_text(self._held_out))
        plays = bool(self._config.environment.id or self._config.environment.servers)
        if advice := advice_after_ending(counters, outcome, self._folder.path, plays):
            self.display.say(advice)
        if outcome.error:
            self.display.record(outcome.error)
        profile = self._write_profile()
        if profile and not outcome.error:
            self.display.say(short_table(profile))
        self.display.say(f"The run is in {self._folder.path}")

    def close(self) -> None:
        self._live_status.close()  # after an exception too, this comes before the servers close
        with self._tolerating_full_disk():
            self._tensorboard.close()
            if self._trace:
                self._trace.close()
        self.display.stop_bar()

    @contextmanager
    def _tolerating_full_disk(self) -> Iterator[None]:
        """Warn once if a write fails, and carry on: a full disk must not end the run."""
        try:
            yield
        except OSError as error:
            if not self._warned_of_disk:
                self.display.say(f"Cannot write the logs: {error.strerror}. Free some space.")
            self._warned_of_disk = True

    def _describe_live(self) -> dict[str, Any]:
        activity = self._stalls.check(time.monotonic())
        return {**self._addresses, "steps": self._steps, "ranks": self._ranks, "activity": activity}

    def _log_stall(self, kind: LoggedKind, text: str) -> None:
        self.display.record(text)
        append_event(self._folder.path, kind, text, self._steps)

    def _write_profile(self) -> dict[str, Any] | None:
        if profile := self._profile.to_data():
            with self._tolerating_full_disk():
                self._folder.write_result(PROFILE, profile)
        return profile

    def _write_row(self, counters: RunCounters) -> None:
        info = {name: total / count for name, (total, count) in self._info_sums.items()}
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
            **self._logged,
        }
        row = {name: x for name, x in values.items() if x is not None and not math.isnan(x)}
        if has_surrogates("".join(row)):
            row = escape_surrogates(row)
        with self._tolerating_full_disk():
            self._progress.write(row)
            self._tensorboard.write(row, counters.steps)
        self._metrics = {}
        self._logged = {}
        self._info_sums.clear()
        self._next_row_steps = counters.steps + _ROW_EVERY_STEPS
        self._next_row_s = counters.seconds + _ROW_EVERY_S
