"""What a run on one machine listens on."""

import socket
import sys

import psutil
import pytest
from processes import ALONE, ENVS
from small_runs import PACED, SMALL

RANK = (sys.executable, ENVS.with_name("bare_rank.py"))
OPEN_MPI = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe")


def listening(command):
    """Return the TCP and UDP addresses that a command's processes listen on, by process."""
    root = psutil.Process(command.pid)
    return {
        process: [held.laddr for held in process.net_connections("inet") if not held.raddr]
        for process in [root, *root.children(recursive=True)]
    }


def test_a_run_of_two_ranks_with_their_servers_opens_no_port(shell):
    command, _ = shell.under_way(*ALONE, "layout.ranks=2", *SMALL, PACED)
    assert len(command.descendants("envserver.server.worker")) >= 2
    assert not any(listening(command).values())


@pytest.mark.parametrize(
    "launcher", [("mpirun",), pytest.param(OPEN_MPI, marks=pytest.mark.needs("openmpi-bin"))]
)
def test_ranks_under_a_users_launcher_open_no_port(shell, launcher):
    command = shell.start(*launcher, "-n", 2, *RANK, "hang")
    command.wait_for("has kept the other ranks waiting")
    ports = listening(command)
    ranks = [process for process in command.descendants("bare_rank") if "python" in process.name()]
    assert [ports[rank] for rank in ranks] == [[], []]
    if launcher == ("mpirun",):
        ((_, port),) = ports[psutil.Process(command.pid)]
        with pytest.raises(TimeoutError):
            socket.create_connection(("127.0.0.1", port), 0.3)
    (shell.folder / "go-on").touch()
    assert command.finish().count("averaged") == 2
