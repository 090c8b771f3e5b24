"""A rank that only averages one array. With `hang`, rank 1 first waits for a file."""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from rollcast.deploy.mpi import join_world
from rollcast.learner import silent_ranks

with ExitStack() as stack:
    world = join_world(stack)
    if sys.argv[1] == "hang":
        silent_ranks.NOTICE_AFTER_S = 0.01
        silent_ranks.REPORT_AFTER_S = 2.0
        if world.rank == 1:
            os.write(1, f"hanging as {os.getpid()}\n".encode())
            while not Path("go-on").exists():
                time.sleep(0.05)
    gradient = np.full(1 << 20, world.rank, np.float32)
    world.average(gradient)
    assert (gradient == (world.size - 1) / 2).all()
    os.write(1, b"averaged\n")
