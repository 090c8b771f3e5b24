"""A callback that notes when each round ends, and the CPU time that rank 0 has used by then."""

import time
from pathlib import Path

from rollcast.experiments import Callback


class RoundClock(Callback):
    def on_round(self, run):
        with Path("rounds.txt").open("a") as rounds:
            print(time.monotonic(), time.process_time(), run.steps, file=rounds)
