"""Times one run of Pong while it is in turn unwatched, watched, and watched by a stopped viewer.

Short turns within one run cancel the machine's drift. Use an otherwise idle machine.
"""

import argparse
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
from support.workloads import WORKLOADS

from rollcast.runtime.progress import SECONDS, STEPS, ProgressReader
from rollcast.runtime.run_files import PROGRESS

FPS = 30
VIEWERS = "none", "reading", "stopped"


def read_like_the_page(url: str, got_picture: threading.Event, done: threading.Event) -> None:
    """Poll the viewer as its page does, until `done`. Then print the rates."""
    since = 0
    requests = 0
    pictures = 0
    started = time.monotonic()
    with closing(HTTPConnection(urlsplit(url).netloc)) as page:
        while not done.wait(max(0, started + requests / FPS - time.monotonic())):
            if requests % (FPS // 2) == 0:
                page.request("GET", "/state")
                page.getresponse().read()
            page.request("GET", f"/frames?since={since}")
            serials = [frame["serial"] for frame in json.load(page.getresponse()).values()]
            since = max([since, *serials])
            requests += 1
            pictures += len(serials)
            if pictures:
                got_picture.set()
    seconds = time.monotonic() - started
    rates = f"{requests / seconds:.1f} requests and {pictures / seconds:.0f} pictures a second"
    print(rates, file=sys.stderr)


@contextmanager
def watched(run: Path, stopped: bool) -> Iterator[None]:
    """Watch the run. With `stopped`, freeze the viewer after its first picture."""
    command = [*ROLLCAST, "viewer", run, f"--fps={FPS}"]
    got_picture = threading.Event()
    done = threading.Event()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        url = viewer.stdout.readline().split()[-1]
        page = threading.Thread(target=read_like_the_page, args=[url, got_picture, done])
        page.start()
        try:
            if not got_picture.wait(60):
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
    return [row.by_column() for row in ProgressReader(run / PROGRESS).new_rows()]


def speed(run: Path, process: subprocess.Popen, rows: int) -> float:
    """Return the steps per second over the next `rows` whole rows of `progress.csv`."""
    first = max(1, len(rows_of(run)))
    while len(table := rows_of(run)) <= first + rows:
        if process.poll() is not None:
            sys.exit("The run has ended.")
        time.sleep(0.25)
    start = table[first]
    end = table[first + rows]
    steps = float(end[STEPS]) - float(start[STEPS])
    seconds = float(end[SECONDS]) - float(start[SECONDS])
    return steps / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="turns that each takes (5)")
    turns = parser.parse_args().turns
    speeds = {viewer: [] for viewer in VIEWERS}
    with training([*WORKLOADS["pong-ppo"].settings, "training.seconds=null"]) as (process, run):
        for viewer in VIEWERS * turns:
            with nullcontext() if viewer == "none" else watched(run, viewer == "stopped"):
                speeds[viewer].append(speed(run, process, rows=2))
    table_row("Viewer", "Steps per second", "Of unwatched", "Each turn")
    table_row("---", "--:", "--:", "---")
    for viewer, measured in speeds.items():
        share = median(map(truediv, measured, speeds["none"]))
        each = ", ".join(f"{x:.0f}" for x in measured)
        table_row(viewer, f"{median(measured):.0f}", f"{share:.0%}", each)


if __name__ == "__main__":
    main()
