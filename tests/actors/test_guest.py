"""Guest actors that join a run, leave it and die."""

import signal

import pytest
from processes import ALONE, ENVS, EXAMPLES, RANKS, Run, free_port, until
from small_runs import PACED, SHORT_ROUNDS, SMALL, assert_ctrl_c_saves


def actors_of(run):
    """Return the numbers of the actors that have finished an episode."""
    return {int(actor) for *_, actor in run.episodes}


def test_guests_join_each_rank_leave_and_die_and_ctrl_c_ends_the_rest(shell):
    command, run = shell.under_way(*RANKS, "layout.bind=127.0.0.1:*", *SMALL, PACED)
    address = command.wait_for(r"join +actor (\S+)")[1]
    leaver = shell.start("actor", address)
    until(lambda: 2 in actors_of(run))
    victim = shell.start("actor", run.path)
    until(lambda: 3 in actors_of(run))

    def groups_of_actors():
        ranks = run.read("live.json")["ranks"]
        return [[actor["groups"] for actor in rank["actors"]] for rank in ranks]

    until(lambda: groups_of_actors() == [[0, 1], [0, 1]])  # each guest has its rank's one group

    leaver.send_signal(signal.SIGINT)
    assert "Left the run" in leaver.finish()
    command.wait_for(r"Actor 2 on \S+ has left")
    victim.kill()
    command.wait_for(r"Restarting. Actor 3 on \S+ died")
    stayer = shell.start("actor", address)
    until(lambda: 4 in actors_of(run))

    assert_ctrl_c_saves(command, run)
    assert "The run has ended" in stayer.finish()
    shell.assert_nothing_left()
    assert run.summary["restarts"] == 1
    assert not (run.path / "live.json").exists()


@pytest.mark.parametrize("is_compiled", [True, False])
def test_roles_start_in_any_order_and_a_guest_changes_no_weight(shell, cli, is_compiled):
    rank = f"127.0.0.1:{free_port()}"
    server = f"127.0.0.1:{free_port()}"
    network = EXAMPLES / "own_network.py"
    (shell.folder / "own_network.py").write_text(network.read_text())
    same = (
        f"agent.network={network}:Residual",
        f"agent.fused={str(is_compiled).lower()}",
        "agent.epochs=1",
        "agent.unroll=16",
        "training.steps=256",
        "environment.count=4",
        "environment.group_size=2",
        "layout.threads=1",
    )
    served = (f"environment.servers=[{server}]", "environment.connect_timeout_s=200")
    gate = shell.folder / "gate"

    join = "actor", rank, "--connect-timeout", 200
    if is_compiled:  # it needs neither the network's file nor torch
        (shell.folder / "bare").mkdir()
        (shell.folder / "bare/torch.py").write_text("raise SystemExit('It imported torch')")
        path = f"{shell.folder / 'bare'}:{shell.environment.get('PYTHONPATH', '')}"
        guest = shell.start(*join, PYTHONPATH=path.rstrip(":"))
    else:
        guest = shell.start(*join, "--import", "own_network.py")
        without_import = shell.start(*join)
    command = shell.start(
        *ALONE, "executor=debug", *same, *served, f"layout.bind={rank}", "run_dir=run"
    )
    shell.serve(f"{ENVS}:Gated", "--kwarg", f"gate={gate}", "--bind", server, "--workers", 1)
    command.wait_for("has joined")
    if not is_compiled:
        assert f"pass --import {network}" in without_import.finish(1)
    gate.touch()
    command.finish()
    guest.finish()

    run = Run(shell.folder / "run")
    alone = cli.train(*same, f"environment.id={ENVS}:Counter")
    assert actors_of(run) == {0, 1}
    assert run.summary["weights_sha256"] == alone.summary["weights_sha256"]


TURNS = """
import os, time
from rollcast.experiments import Callback

class Turns(Callback):
    def on_round(self, run):
        run.set_reset_options({"low": -0.01 * (run.rounds % 3), "high": 0.1})
        if os.path.exists("slow"):
            time.sleep(0.05)
        if os.path.exists("stop"):
            run.stop()
"""


def test_a_guest_joins_and_leaves_an_inline_run_and_changes_no_weight(shell):
    (shell.folder / "turns.py").write_text(TURNS)
    same = *SHORT_ROUNDS, "callbacks=[turns.py:Turns]", "training.target_return=null"
    (shell.folder / "slow").touch()
    command = shell.start(*ALONE, *same, "training.steps=1e9", "run_dir=run")
    run = Run(shell.folder / "run")
    until(lambda: (run.path / "episodes.csv").exists() and run.episodes)
    guest = shell.start("actor", run.path)
    number = int(command.wait_for(r"Actor (\d+) on \S+ has joined")[1])
    until(lambda: number in actors_of(run))
    guest.send_signal(signal.SIGINT)
    assert "Left the run" in guest.finish()
    episodes = len(run.episodes)
    until(lambda: len(run.episodes) > episodes + 20)
    (shell.folder / "stop").touch()
    command.finish()
    assert (run.read("profile.json")["layout"]["envs"], run.summary["restarts"]) == ("inline", 0)

    for name in ("stop", "slow"):
        (shell.folder / name).unlink()
    steps = f"training.steps={run.summary['steps']}", "agent.schedule_steps=1e9"
    assert shell.train(*same, *steps).summary["weights_sha256"] == run.summary["weights_sha256"]


def test_a_guest_goes_on_when_the_actor_with_its_inline_group_dies(shell):
    command, run = shell.under_way(*ALONE, *SMALL, "layout.envs=inline", PACED)
    shell.start("actor", run.path)
    until(lambda: 1 in actors_of(run))
    (own,) = command.descendants("rollcast.actors.actor")
    own.kill()
    command.wait_for("Restarting")
    episodes = len(run.episodes)
    until(lambda: sum(int(actor) == 1 for *_, actor in run.episodes[episodes:]) > 8)
    assert_ctrl_c_saves(command, run)
    assert run.summary["restarts"] == 1


def test_a_guest_or_a_viewer_that_cannot_join_says_why(shell, cli):
    without_a_run = shell.start("actor", f"127.0.0.1:{free_port()}", "--connect-timeout", 0.1)
    _, run = shell.under_way(*ALONE, "executor=debug", *SMALL, PACED)
    (address,) = run.read("live.json")["learner"]["addresses"]
    assert "a learner's address" in cli.run("rollcast", "viewer", address, status=1)
    assert "No run answered within 0.1 s" in without_a_run.finish(1)
