"""Times one run of Pong while it is in turn unwatched, watched, and held by a stopped viewer.

Short turns within one run cancel the machine's drift. Use an otherwise idle machine.
"""

import argparse
import csv
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from http.client import HTTPConnection
from operator import truediv
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from support.runs import ROLLCAST, table_row, training
from workloads import WORKLOADS

FPS = 30
VIEWERS = "none", "reading", "stopped"


def read_like_the_page(url: str, seen: threading.Event, done: threading.Event) -> None:
    since = asked = pictures = 0
    started = time.monotonic()
    with closing(HTTPConnection(urlsplit(url).netloc)) as page:
        while not done.wait(max(0, started + asked / FPS - time.monotonic())):
            if asked % (FPS // 2) == 0:
                page.request("GET", "/state")
                page.getresponse().read()
            page.request("GET", f"/frames?since={since}")
            serials = [frame["serial"] for frame in json.load(page.getresponse()).values()]
            since = max([since, *serials])
            asked = asked + 1
            pictures = pictures + len(serials)
            if pictures:
                seen.set()
    rates = (count / (time.monotonic() - started) for count in (asked, pictures))
    print("{:.1f} requests and {:.0f} pictures a second".format(*rates), file=sys.stderr)


@contextmanager
def watched(run: Path, stopped: bool) -> Iterator[None]:
    command = [*ROLLCAST, "viewer", run, f"--fps={FPS}"]
    seen = threading.Event()
    done = threading.Event()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        url = viewer.stdout.readline().split()[-1]
        (page := threading.Thread(target=read_like_the_page, args=[url, seen, done])).start()
        try:
            if not seen.wait(60):
                sys.exit("The viewer was given no pictures.")
            if stopped:
                done.set()
                page.join()
                viewer.send_signal(signal.SIGSTOP)
            yield
        finally:
            done.set()
            page.join()
            viewer.kill()


def rows_of(run: Path) -> list[dict[str, str]]:
    table = run / "progress.csv"
    return list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []


def speed(run: Path, process: subprocess.Popen, rows: int) -> float:
    """Over the next whole rows of the run's own log."""
    first = max(1, len(rows_of(run)))
    while len(table := rows_of(run)) <= first + rows:
        if process.poll() is not None:
            sys.exit("The run has ended.")
        time.sleep(0.25)
    steps, seconds = (
        float(table[first + rows][name]) - float(table[first][name])
        for name in ("time/total_timesteps", "time/time_elapsed")
    )
    return steps / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="turns that each takes (5)")
    turns = parser.parse_args().turns
    speeds = {viewer: [] for viewer in VIEWERS}
    with training([*WORKLOADS["pong-ppo"].settings, "training.steps=null"]) as (process, run):
        for viewer in VIEWERS * turns:
            with nullcontext() if viewer == "none" else watched(run, viewer == "stopped"):
                speeds[viewer].append(speed(run, process, rows=2))
    table_row("Viewer", "Steps per second", "Of unwatched", "Each turn")
    table_row("---", "--:", "--:", "---")
    for viewer, turns in speeds.items():
        share = median(map(truediv, turns, speeds["none"]))
        each = ", ".join(f"{x:.0f}" for x in turns)
        table_row(viewer, f"{median(turns):.0f}", f"{share:.0%}", each)


if __name__ == "__main__":
    main()
