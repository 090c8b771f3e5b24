"""Actors that come and go."""

import json
import signal

from processes import ALONE, ENVS, EXAMPLES, RANKS, Run, free_port, until


def actors_of(run):
    return {int(actor) for *_, actor in run.episodes}


def test_guests_join_each_rank_leave_and_die(shell):
    command, run = shell.under_way(*RANKS, "layout.bind=127.0.0.1:*", "agent.epochs=1")
    address = command.wait_for(r"join +actor (\S+)")[1]
    leaver = shell.start("actor", address)
    until(lambda: 2 in actors_of(run))
    victim = shell.start("actor", run.path)
    until(lambda: 3 in actors_of(run))
    ranks = until(lambda: [r for r in run.read("live.json")["ranks"] if len(r["actors"]) == 2][1:])
    assert [actor["groups"] for actor in ranks[0]["actors"]] == [0, 1]

    leaver.send_signal(signal.SIGINT)
    assert "Left the run" in leaver.finish()
    command.wait_for(r"Actor 2 on \S+ has left")
    victim.kill()
    command.wait_for(r"Restarting. Actor 3 on \S+ died")
    stayer = shell.start("actor", address)
    until(lambda: 4 in actors_of(run))
    command.terminate()
    command.finish(143)
    assert "The run has ended" in stayer.finish()
    assert run.summary["restarts"] == 1 and not (run.path / "live.json").exists()


def test_roles_start_in_any_order_and_a_guest_changes_no_weight(shell):
    door = f"127.0.0.1:{free_port()}"
    server = f"127.0.0.1:{free_port()}"
    network = EXAMPLES / "own_network.py"
    (shell.folder / "own_network.py").write_text(network.read_text())
    guest = shell.start("actor", door, "--import", "own_network.py", "--connect-timeout", 200)
    unasked = shell.start("actor", door, "--connect-timeout", 200)
    same = f"agent.network={network}:Residual", "agent.epochs=1", "training.steps=2048"
    same += "environment.count=4", "environment.group_size=2", "layout.actors=1"
    served = f"environment.servers=[{server}]", "environment.connect_timeout_s=200"
    command = shell.start(*ALONE, *same, *served, f"layout.bind={door}", "run_dir=run")
    gate = shell.folder / "gate"
    shell.serve(f"{ENVS}:Gated", "--kwarg", f"gate={gate}", "--bind", server)
    command.wait_for("has joined")
    assert f"pass --import {network}" in unasked.finish(1)
    gate.touch()
    command.finish(), guest.finish()

    run = Run(shell.folder / "run")
    alone = shell.train(*same, f"environment.id={ENVS}:Counter", "layout.envs=inline")
    assert actors_of(run) == {0, 1}
    assert run.summary["weights_sha256"] == alone.summary["weights_sha256"]


def test_an_actor_that_cannot_help_says_why(shell):
    nobody = "actor", f"127.0.0.1:{free_port()}", "--connect-timeout", 0.1
    assert "No run answered within 0.1 s" in shell.run(*nobody, status=1)
    _, run = shell.under_way(*ALONE, "layout.envs=inline")
    assert "layout.envs=inline" in shell.run("actor", run.path, status=1)
    (address,) = json.loads((run.path / "live.json").read_text())["learner"]["addresses"]
    assert "a learner's address" in shell.run("viewer", address, status=1)
