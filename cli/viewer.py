"""`viewer`: shows a run, a sweep or an env server in a browser, or records it to a video."""

import getpass
import socket
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path

from rollcast.experiments.monitoring.bottleneck import diagnose
from rollcast.experiments.monitoring.console import find_target, log_to_console
from rollcast.experiments.monitoring.profile import PROFILE
from rollcast.experiments.monitoring.run_sets import open_overview
from rollcast.proto.addresses import Address
from rollcast.proto.previews import MAX_PREVIEWS
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import read_json
from rollcast.runtime.signals import deferred_stop
from rollcast.viewer.dashboard import Dashboard
from rollcast.viewer.run_reader import Bottleneck, RunReader
from rollcast.viewer.site import SingleSite, Site, SweepSite
from rollcast.viewer.web import WebServer


def run(arguments: Namespace) -> int:
    if arguments.envs > MAX_PREVIEWS or not 1 <= arguments.fps <= 60:
        raise RollcastError(f"Give --envs up to {MAX_PREVIEWS}, and --fps from 1 to 60.")
    log_to_console()

    def watch(target: Address | Path) -> Dashboard:
        watched = target if isinstance(target, Address) else _run_reader(target)
        return Dashboard(watched, arguments.envs, arguments.fps)

    if not arguments.record and (overview := open_overview(Path(arguments.target).expanduser())):
        _serve(SweepSite(overview, watch), arguments.port)
        return 0
    target = find_target(arguments.target)
    dashboard = watch(target if isinstance(target, Address) else target.path)
    if arguments.record:
        _record(dashboard, arguments.record, arguments.seconds)
    else:
        _serve(SingleSite(dashboard), arguments.port)
    return 0


def _run_reader(folder: Path) -> RunReader:
    def find_bottleneck() -> Bottleneck | None:
        profile = read_json(folder / PROFILE)
        with suppress(LookupError):  # a damaged profile need not hide the rest of the run
            return diagnose(profile)._asdict() if profile else None
        return None

    return RunReader(folder, find_bottleneck)


def _record(dashboard: Dashboard, file: str, max_seconds: float | None) -> None:
    from rollcast.viewer.recorder import record  # the video encoder is slow to import

    with closing(dashboard), deferred_stop() as stop:
        seconds = record(dashboard, file, max_seconds, stop)
    print(f"Recorded {seconds:.1f} s to {file}")


def _serve(site: Site, port: int) -> None:
    with closing(site), closing(WebServer(site, port)) as web:
        login = f"{getpass.getuser()}@{socket.gethostname()}"
        tunnel = f"ssh -L {web.port}:127.0.0.1:{web.port} {login}"
        print(f"Watch at {web.url}")
        print(f"From another machine, first: {tunnel}", flush=True)
        with suppress(KeyboardInterrupt), deferred_stop(at_once=True):
            while True:
                site.update()
