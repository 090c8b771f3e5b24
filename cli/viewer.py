"""`viewer`."""

import getpass
import socket
from argparse import Namespace
from contextlib import closing, suppress

from rollcast.cli.console import find_target, log_to_console
from rollcast.proto.addresses import Address
from rollcast.proto.previews import MAX_PREVIEWS
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.signals import deferred_stop
from rollcast.viewer.runs import RunReader
from rollcast.viewer.scene import Scene
from rollcast.viewer.web import WebServer


def run(arguments: Namespace) -> int:
    if arguments.envs > MAX_PREVIEWS or not 1 <= arguments.fps <= 60:
        raise RollcastError(f"Give --envs up to {MAX_PREVIEWS}, and --fps from 1 to 60.")
    log_to_console()
    target = find_target(arguments.target)
    subject = target if isinstance(target, Address) else RunReader(target.path)
    with closing(Scene(subject, arguments.envs, arguments.fps)) as scene:
        if arguments.record:
            from rollcast.viewer.recorder import record  # it loads the encoder

            with deferred_stop() as stop:
                seconds = record(scene, arguments.record, arguments.seconds, stop)
            print(f"Recorded {seconds:.1f} s to {arguments.record}")
            return 0
        with closing(WebServer(scene, arguments.port)) as web:
            port = web.port
            login = f"{getpass.getuser()}@{socket.gethostname()}"
            print(f"Watch at http://127.0.0.1:{port}/")
            print(
                f"From another machine, first: ssh -L {port}:127.0.0.1:{port} {login}", flush=True
            )
            with suppress(KeyboardInterrupt), deferred_stop(at_once=True):
                while True:
                    scene.turn()
    return 0
