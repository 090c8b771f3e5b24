"""Times communication: copies between the host and a device, and the all-reduce among ranks."""

import subprocess
import sys
import timeit
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

from rollcast.deploy.mpi import launcher_environment, mpiexec_command
from rollcast.deploy.one_machine import without_network
from rollcast.learner.collective import MpiWorld
from rollcast.runtime.errors import RollcastError

_BANDWIDTH_FLOATS = 1 << 20


def _median_seconds(call: Callable[[], Any], times: int) -> float:
    return median(timeit.repeat(call, number=1, repeat=times))


def time_bus(runtime: Any) -> dict[str, float]:
    """Return the latency and bandwidth of a copy to a device, taken as half a round trip."""

    def one_way(count: int) -> float:
        array = np.zeros(count, np.float32)
        return _median_seconds(lambda: runtime.fetch(runtime.send(array), (count,)), 9) / 2

    return {
        "latency_ms": 1000 * one_way(1),
        "gb_per_s": 4e-9 * _BANDWIDTH_FLOATS / one_way(_BANDWIDTH_FLOATS),
    }


def time_all_reduce(ranks: int, floats: int) -> float:
    """Return the seconds to average `floats` numbers, by running this module under MPI."""
    command = *mpiexec_command(ranks), sys.executable, "-P", "-m", __name__, str(floats)
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        env=launcher_environment(),
    )
    if done.returncode:
        raise RollcastError(f"{ranks} ranks would not start: {done.stderr.strip()[-300:]}")
    return float(done.stdout.split()[-1])


if __name__ == "__main__":
    with without_network():
        world = MpiWorld()
    gradient = np.zeros(int(sys.argv[1]), np.float32)
    seconds = _median_seconds(lambda: world.average(gradient), 25)
    if world.rank == 0:
        print(seconds)
