"""`actor`."""

import socket
from argparse import Namespace
from functools import partial

from rollcast.accel.devices import choose_device, load_backend
from rollcast.actors.guest import run_guest
from rollcast.cli.console import find_target, log_to_console
from rollcast.envserver.config import SLURM_PATIENCE_S
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.addresses import Address
from rollcast.proto.connection import NoReplyError
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import under_slurm
from rollcast.runtime.run_files import read_live
from rollcast.viewer.runs import reachable

_PATIENCE_S = 60.0


def run(arguments: Namespace) -> int:
    log_to_console()
    timeout_s = arguments.connect_timeout or (SLURM_PATIENCE_S if under_slurm() else _PATIENCE_S)
    device = choose_device(arguments.inference, heavy=False, binary=bool(arguments.bitstream))
    backend = load_backend(device, learns=False, bitstream=arguments.bitstream)
    run_guest(
        partial(_address_of, find_target(arguments.target)), backend, arguments.imports, timeout_s
    )
    return 0


def _address_of(target: Address | RunFolder) -> Address:
    if isinstance(target, Address):
        return target
    if (live := read_live(target.path)) is None:
        raise NoReplyError(f"The run in {target.path} is not running.")
    if address := reachable(live["learner"]):
        return address
    if live["learner"]["host"] == socket.gethostname():
        raise NoReplyError(f"The run in {target.path} has been killed, or is another user's.")
    raise RollcastError(
        f"The run listens only on its own machine, {live['learner']['host']}. Start the actor "
        "there, or start the run with 'layout.bind=*:*'."
    )
