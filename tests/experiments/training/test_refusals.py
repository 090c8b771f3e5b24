"""Mistakes that end a run with one clear message, before it has begun."""

import re
import socket

import pytest
from processes import ALONE, ENVS, RANKS
from small_runs import FEW_PROCESSES

from rollcast.envserver.config import EnvironmentConfig

DEBUG = (*ALONE, "executor=debug")


def refused(terminal, *command):
    """Run a command that must fail, and return its one message."""
    output = terminal.run(*command, status=1)
    assert output.startswith("error: ")
    assert output.count("error: ") == 1
    assert "Traceback" not in output
    assert not list(terminal.folder.glob("runs/*"))
    return output


@pytest.fixture
def dead_address():
    """An address that is reserved for the test, and that nothing listens on."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize("launcher", [ALONE, RANKS], ids=["alone", "ranks"])
def test_an_unknown_environment_ends_in_one_message(shell, launcher):
    message = refused(shell, *launcher, *FEW_PROCESSES, "environment.id=CartPol-v1")
    assert "Did you mean CartPole-v1?" in message


def test_an_unknown_key_ends_in_one_message(cli):
    assert "Did you mean agent.epochs?" in refused(cli, *ALONE, "agent.epoch=3")


def test_an_unknown_key_ends_in_one_message_from_all_ranks(shell):
    assert "Did you mean agent.epochs?" in refused(shell, *RANKS, "agent.epoch=3")


@pytest.mark.parametrize("spaces", ["observes:text,takes:discrete", "observes:box,takes:tree"])
def test_an_unsupported_space_is_named(cli, spaces):
    message = refused(
        cli, *DEBUG, f"environment.id={ENVS}:Echo", f"environment.kwargs={{{spaces}}}"
    )
    assert re.search(r"(Text|Dict)\(.* not supported.*wrapper", message)


def test_a_server_that_is_not_there_is_named(cli, dead_address):
    servers = f"environment.servers=[{dead_address}]"
    message = refused(cli, *ALONE, servers, "environment.connect_timeout_s=0.1")
    assert f"No env server answered at tcp://{dead_address} within 0.1 s" in message


def test_a_server_that_is_not_there_is_named_once_by_all_ranks(shell, dead_address):
    servers = f"environment.servers=[{dead_address}]"
    message = refused(shell, *RANKS, servers, "environment.connect_timeout_s=0.1")
    assert f"No env server answered at tcp://{dead_address} within 0.1 s" in message


def test_outside_slurm_a_server_is_given_five_seconds_to_answer(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert EnvironmentConfig().patience_s == 5


def test_servers_whose_spaces_differ_are_both_named(shell, cli):
    first = shell.serve("cartpole", "--workers", 1).address
    second = shell.serve("acrobot", "--workers", 1).address
    message = refused(cli, *ALONE, f"environment.servers=[{first},{second}]")
    assert f"{first} serves CartPole-v1" in message
    assert f"{second} serves Acrobot-v1" in message


def test_settings_that_servers_would_ignore_are_refused(cli, dead_address):
    message = refused(
        cli, *ALONE, f"environment.servers=[{dead_address}]", "environment.kwargs.g=2"
    )
    assert "Give it to `envserver`" in message


def test_a_buffer_too_large_for_the_machine_is_refused(cli):
    message = refused(cli, *DEBUG, "agent=dqn", "agent.buffer_size=1e13")
    assert re.search(r"needs [\d,.]+ GB.*agent.buffer_size=\d+", message)


def test_sizes_that_do_not_divide_come_with_overrides_that_work(shell):
    three_ranks = ("mpirun", "-n", 3, "learner")
    fixes = refused(shell, *three_ranks).split("This works:")[1].split()
    assert fixes == ["environment.count=9", "agent.minibatch=258"]
    quick = (*FEW_PROCESSES, "agent.epochs=1", "training.steps=1")
    assert shell.train(*fixes, *quick, launcher=three_ranks).summary["steps"] == 9 * 32
