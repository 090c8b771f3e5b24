"""The launcher of ranks on one machine."""

import signal
import sys

import pytest

from rollcast.deploy.mpi import mpiexec_command

STARTED = "from mpi4py.MPI import COMM_WORLD as world; import os, sys, time; "
RANK_ONE = "os.environ['PMI_RANK'] == '1'"


def launch(shell, code, ranks=2):
    return shell.start(*mpiexec_command(ranks), sys.executable, "-c", code)


def test_ranks_make_one_world_and_the_worst_status_is_the_launchers(shell):
    code = STARTED + "os.write(1, b'%d ' % world.allreduce(world.rank)); sys.exit(world.rank)"
    assert launch(shell, code, 3).finish(2) == "3 3 3 "


@pytest.mark.parametrize(
    ("code", "status"),
    [
        pytest.param(f"{STARTED}{RANK_ONE} and world.Abort(4)", 4, id="aborts"),
        pytest.param(f"{STARTED}{RANK_ONE} and os._exit(0)", 137, id="vanishes"),
        pytest.param(f"import os; {RANK_ONE} and os._exit(1); {STARTED}0", 137, id="never joins"),
    ],
)
def test_one_rank_that_leaves_ends_the_others(shell, code, status):
    launch(shell, f"{code}; time.sleep(600)").finish(status)


def test_a_second_ctrl_c_kills_ranks_that_the_first_did_not_stop(shell):
    code = "import os, signal, time; signal.signal(2, lambda *_: os.write(1, b'deaf '));"
    command = launch(shell, code + "os.write(1, b'up '); time.sleep(600)")
    for word in ("up", "deaf"):
        command.wait_for(f"{word} {word}")
        command.send_signal(signal.SIGINT)
    command.finish(130)
