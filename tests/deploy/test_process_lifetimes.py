"""Runs that are interrupted or killed, and runs whose child processes are killed."""

import re
import signal
from pathlib import Path
from socket import gethostname

import pytest
from processes import ALONE, RANKS, free_port, until
from small_runs import (
    PACED,
    SMALL,
    assert_ctrl_c_saves,
    assert_saved_when_interrupted,
    wait_for_progress,
)

LAUNCHED_RANKS = (*ALONE, "layout.ranks=2")
ON_A_TERMINAL = ("python", "-c", "import pty, sys; pty.spawn(sys.argv[1:])")


def shared_memory_files(command):
    """Return the files of MPICH's that the command's processes use, whether or not they exist."""
    maps = [Path(f"/proc/{child.pid}/maps").read_text() for child in command.descendants("learner")]
    return set(map(Path, re.findall(r"/dev/shm/mpich_\w+", "".join(maps))))


# One rank gets Ctrl-C in the nohup test, and ranks under mpirun in tests/actors/test_guest.py.
def test_ctrl_c_saves_a_checkpoint_and_leaves_nothing_behind(shell):
    command, run = shell.under_way(*LAUNCHED_RANKS, *SMALL, PACED)
    assert_ctrl_c_saves(command, run)
    shell.assert_nothing_left()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_whose_terminal_closes_saves_a_checkpoint(shell, ranks):
    shell.environment["TERM"] = "dumb"
    terminal, run = shell.under_way(*ON_A_TERMINAL, *ALONE, f"layout.ranks={ranks}", *SMALL, PACED)
    terminal.kill()
    until((run.path / "returns.png").exists)
    assert_saved_when_interrupted(run)


@pytest.mark.parametrize(
    "launcher", [ALONE, RANKS, LAUNCHED_RANKS], ids=["alone", "mpirun", "launched ranks"]
)
def test_a_killed_run_leaves_nothing_behind(shell, launcher):
    command, _ = shell.under_way(*launcher, *SMALL, PACED)
    assert command.descendants("rollcast.envserver.server.worker")
    files = shared_memory_files(command)
    command.kill()
    shell.assert_nothing_left()
    assert bool(files) == (launcher != ALONE)
    assert not any(file.exists() for file in files)


def test_a_killed_rank_is_named_and_leaves_nothing_behind(shell):
    once = "layout.envs=inline", "environment.max_restarts=0"
    command, run = shell.under_way(*LAUNCHED_RANKS, *SMALL, PACED, *once)
    files = shared_memory_files(command)
    ranks = command.descendants("rollcast.cli.main")
    (victim,) = [rank for rank in ranks if rank.environ().get("PMI_RANK") == "1"]
    victim.kill()
    assert command.wait(120) != 0
    shell.assert_nothing_left()
    (report,) = re.findall("error: Rank.*", command.output)
    assert f"Rank 1 (process {victim.pid} on {gethostname()}) was killed" in report
    assert f"error: {(run.path / 'failure.txt').read_text()}" == f"{report}\n"
    assert not any(file.exists() for file in files)


def test_a_run_under_nohup_outlives_a_hangup_and_replaces_each_child_with_one_restart(shell):
    command, run = shell.under_way("nohup", *ALONE, *SMALL, PACED, "environment.group_size=2")
    command.send_signal(signal.SIGHUP)
    children = ["actors.actor", "envserver.server.worker", "envserver.server.control"]
    for deaths, child in enumerate(children, start=1):
        command.descendants(f"rollcast.{child}")[0].kill()
        command.wait_for(f"(?s)(Restarting.*){{{deaths}}}")
        wait_for_progress(run)
        assert command.output.count("Restarting") == deaths  # however many groups noticed
    assert "Restarting. Actor 0 was killed by signal 9" in command.output
    assert_ctrl_c_saves(command, run)
    shell.assert_nothing_left()
    assert run.summary["restarts"] == 3
    assert run.progress[-1]["time/restarts"] == "3"


def test_ranks_that_are_waiting_for_a_server_can_be_stopped(shell):
    servers = f"environment.servers=[127.0.0.1:{free_port()}]"
    command = shell.start(*LAUNCHED_RANKS, servers, "environment.connect_timeout_s=1000")
    until(lambda: len(list(Path(shell.environment["TMPDIR"]).glob("rollcast-*"))) == 2)
    command.terminate()
    assert command.wait(60) != 0
    assert "Traceback" not in command.output
