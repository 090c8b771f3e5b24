"""Rank 0's record of a run: the display, the metrics, every episode, and the summary."""

import math
from collections import defaultdict

from rollcast.experiments.display import Display, status
from rollcast.experiments.plots import plot_returns
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.scalars import EventFile, ProgressTable
from rollcast.learner.config import TrainingConfig
from rollcast.learner.loop import Outcome, Round
from rollcast.learner.tally import Tally

# A row of metrics is written after either, so that short rounds do not spend their time on it.
_ROW_EVERY_STEPS, _ROW_EVERY_S = 2048, 5.0

_ENDINGS = {
    "target_return": "Reached the target return",
    "steps": "Reached the step limit",
    "episodes": "Reached the episode limit",
    "seconds": "Reached the time limit",
    "interrupted": "Interrupted",
    "error": "Failed",
}


class Silence:
    """The journal of every rank but the first."""

    def round(self, tally: Tally, latest: Round) -> None:
        """Rank 0 has the same figures."""

    def fault(self, cause: str) -> None:
        """Rank 0 has the same faults."""


class Journal:
    def __init__(self, folder: RunFolder, limits: TrainingConfig) -> None:
        self._folder = folder
        self.display = Display(folder.path / "train.log", limits)
        self._table = ProgressTable(folder.path / "progress.csv")
        self._events = EventFile(folder.path)
        self._episodes = (folder.path / "episodes.csv").open("w")
        self._episodes.write("steps,return,length,actor\n")
        self._metrics: dict[str, float] = {}
        self._info: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._next_row = (0, 0.0)

    def round(self, tally: Tally, latest: Round) -> None:
        self._episodes.writelines(",".join(map(str, episode)) + "\n" for episode in latest.episodes)
        self._metrics = latest.metrics
        for sums in latest.info:
            for name, (total, count) in sums.items():
                self._info[name][0] += total
                self._info[name][1] += count
        if tally.steps >= self._next_row[0] or tally.seconds >= self._next_row[1]:
            self._write_row(tally)
        self.display.show(tally)

    def fault(self, cause: str) -> None:
        headline, _, details = cause.partition("\n")
        self.display.say(f"Restarting. {headline}")
        if details:
            self.display.record(details)

    def finish(self, tally: Tally, outcome: Outcome, title: str, weights: str, ranks: int) -> None:
        if self._metrics:
            self._write_row(tally)
        summary = {
            "steps": tally.steps,
            "episodes": tally.episodes,
            "seconds": tally.seconds,
            "steps_per_second": tally.steps_per_second,
            "mean_return": tally.mean_return,
            "weights_sha256": weights,
            "ranks": ranks,
            "restarts": tally.restarts,
            "stop_reason": outcome.reason,
        }
        self._folder.write_result("summary.json", summary)
        self.display.stop_bar()
        self.display.say(
            f"{_ENDINGS[outcome.reason]} in {tally.seconds:.1f} s: {status(tally, None)}"
        )
        if outcome.error:
            self.display.record(outcome.error)
        self._episodes.flush()
        plot_returns(self._folder.path / "episodes.csv", title, self._folder.path / "returns.png")
        self.display.say(f"The run is in {self._folder.path}")

    def close(self) -> None:
        self._episodes.close()
        self._events.close()
        self.display.close()

    def _write_row(self, tally: Tally) -> None:
        info = {name: total / count for name, (total, count) in self._info.items()}
        values = {
            "time/total_timesteps": tally.steps,
            "time/time_elapsed": tally.seconds,
            "time/iterations": tally.rounds,
            "time/episodes": tally.episodes,
            "time/restarts": tally.restarts,
            "time/fps": tally.steps_per_second,
            "rollout/ep_rew_mean": tally.mean_return,
            "rollout/ep_len_mean": tally.mean_length,
            "rollout/success_rate": info.get("final_info/is_success"),
            **self._metrics,
            **info,
        }
        row = {name: x for name, x in values.items() if x is not None and not math.isnan(x)}
        self._table.write(row)
        self._events.write(row, tally.steps)
        self._episodes.flush()
        self._metrics = {}
        self._info.clear()
        self._next_row = tally.steps + _ROW_EVERY_STEPS, tally.seconds + _ROW_EVERY_S
