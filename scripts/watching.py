"""Times Pong unwatched, watched, and with a viewer that has stopped. Use an idle machine."""

import argparse
import json
import signal
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from operator import truediv
from statistics import median
from urllib.parse import urlsplit

from runs import ROLLCAST, finish, summary_of, table_row, training
from workloads import WORKLOADS

FPS = 30


def read_like_the_page(url: str, run: subprocess.Popen, just_one: bool) -> None:
    since = asked = pictures = 0
    started = time.monotonic()
    with closing(HTTPConnection(urlsplit(url).netloc)) as page:
        while run.poll() is None and not (just_one and pictures):
            if asked % (FPS // 2) == 0:
                page.request("GET", "/state")
                page.getresponse().read()
            page.request("GET", f"/frames?since={since}")
            serials = [frame["serial"] for frame in json.load(page.getresponse()).values()]
            since, asked, pictures = max([since, *serials]), asked + 1, pictures + len(serials)
            time.sleep(max(0, started + asked / FPS - time.monotonic()))
    if not pictures:
        sys.exit("The viewer was given no pictures.")
    seconds = time.monotonic() - started
    print(
        f"{asked / seconds:.1f} requests, {pictures / seconds:.0f} pictures a second",
        file=sys.stderr,
    )


def speed(viewer: str) -> float:
    with training(WORKLOADS["pong-ppo"].settings) as (process, run):
        if viewer != "none":
            while not (run / "live.json").exists() and process.poll() is None:
                time.sleep(0.1)
            command = [*ROLLCAST, "viewer", str(run), f"--fps={FPS}"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
                try:
                    url = watcher.stdout.readline().split()[-1]
                    read_like_the_page(url, process, just_one=viewer == "stopped")
                    watcher.send_signal(signal.SIGSTOP)
                    finish(process)
                finally:
                    watcher.kill()
        finish(process)
        return summary_of(run)["steps_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3, help="turns that each takes (3)")
    viewers = "none", "reading", "stopped"
    turns = [list(map(speed, viewers)) for _ in range(parser.parse_args().turns)]
    print(*(" ".join(f"{x:.0f}" for x in turn) for turn in turns), sep="\n", file=sys.stderr)
    unwatched = [turn[0] for turn in turns]
    table_row("Viewer", "Steps per second", "Of unwatched")
    table_row("---", "--:", "--:")
    for viewer, speeds in zip(viewers, zip(*turns, strict=True), strict=True):
        table_row(viewer, f"{median(speeds):.0f}", f"{median(map(truediv, speeds, unwatched)):.0%}")


if __name__ == "__main__":
    main()
