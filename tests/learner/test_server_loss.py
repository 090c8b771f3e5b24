"""Runs on env servers that they did not start, which are busy, die or come back."""

import pytest
from processes import ALONE, ENVS, RANKS
from small_runs import (
    PACED_WRAPPER,
    SHORT_ROUNDS,
    kill_debug_run,
    wait_for_progress,
)

COUNTERS = (f"{ENVS}:Counter", "--wrapper", PACED_WRAPPER, "--envs", 4, "--workers", 1)
ONE_PROCESS = (*ALONE, "executor=debug")
IMPATIENT = "environment.connect_timeout_s=2"


def test_a_server_is_held_by_one_run_until_that_run_dies(shell, cli):
    server = shell.serve(*COUNTERS)
    servers = f"environment.servers=[{server.address}]"
    first, run = shell.under_way(*ONE_PROCESS, servers, *SHORT_ROUNDS)
    # Longer than the 3 s after which a hold that is not renewed would be given away.
    message = cli.run(*ALONE, servers, "environment.connect_timeout_s=4", status=1)
    assert message.startswith("error: Another run holds")
    assert message.count("error: ") == 1
    assert not list(cli.folder.glob("runs/*"))
    kill_debug_run(first, run)
    assert cli.train(servers, *SHORT_ROUNDS, "training.steps=32").summary["steps"] == 32


def test_a_run_whose_server_has_gone_saves_and_says_so(shell):
    server = shell.serve(*COUNTERS)
    servers = f"environment.servers=[{server.address}]"
    command, run = shell.under_way(*ONE_PROCESS, servers, *SHORT_ROUNDS, IMPATIENT)
    server.kill()
    error = command.finish(1).partition("error: ")[2]
    assert f"Nothing is left to collect from. No env server answered at {server.address}" in error
    assert "The first fault was this: Group 0 failed" in error
    assert run.checkpoint.counters.steps == run.summary["steps"]


@pytest.mark.parametrize(
    ("launcher", "agent"),
    [(RANKS, "ppo"), (ONE_PROCESS, "dqn"), (ONE_PROCESS, "reinforce")],
    ids=["ppo on ranks", "dqn", "reinforce"],
)
def test_training_goes_on_without_one_server_and_takes_it_back(shell, launcher, agent):
    lasting = shell.serve(*COUNTERS)
    dying = shell.serve(*COUNTERS)
    settings = [
        f"environment.servers=[{lasting.address},{dying.address}]",
        "environment.group_size=2",
        "layout.actors=1",
        f"agent={agent}",
        *SHORT_ROUNDS,
        # A guest that gives up within 3 s of the server's last answer is taken to be cut off.
        "environment.connect_timeout_s=4" if launcher == RANKS else IMPATIENT,
    ]
    if agent == "dqn":
        settings.append("agent.warmup_steps=32")
    command, run = shell.under_way(*launcher, *settings)

    dying.kill()
    for group in (2, 3):
        command.wait_for(f"Going on without group {group} until {dying.address} answers")
    wait_for_progress(run)
    if launcher == RANKS:  # a guest needs only the servers that are there
        shell.start("actor", run.path)
        command.wait_for("has joined")

    returned = shell.serve(*COUNTERS, "--bind", dying.address)
    for group in (2, 3):
        command.wait_for(f"Group {group} is back")
    returned.wait_for("Serving a run")
    lasting.kill()  # so that whatever follows can only have come from the one that returned
    command.wait_for("(?s)(Going on without group [01].*){2}")
    wait_for_progress(run)

    command.terminate()
    command.finish(143)
    assert run.summary["restarts"] == 2
    assert all(total == length * (length + 1) / 2 for _, total, length, _ in run.episodes)
