"""Mistakes, faults and interruptions, against real processes."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest
from processes import ALONE, ENVS, RANKS, free_port, until

FRAGILE = f"environment.id={ENVS}:Fragile", "agent.unroll=16", "training.steps=512"
both_ways = pytest.mark.parametrize("launcher", [ALONE, RANKS], ids=["alone", "ranks"])


def refused(shell, launcher, *overrides):
    """Return the one message that a run ends with, before it has begun."""
    output = shell.run(*launcher, *overrides, status=1)
    assert output.startswith("error: ") and output.count("error: ") == 1
    assert "Traceback" not in output
    assert not list(shell.folder.glob("runs/*"))
    return output


@both_ways
def test_a_mistake_ends_in_one_message(shell, launcher):
    assert "Did you mean CartPole-v1?" in refused(shell, launcher, "environment.id=CartPol-v1")
    assert "Did you mean agent.epochs?" in refused(shell, launcher, "agent.epoch=3")


@pytest.mark.parametrize("spaces", ["observes:text,takes:discrete", "observes:box,takes:tree"])
def test_an_unsupported_space_is_named(shell, spaces):
    echo = f"environment.id={ENVS}:Echo", f"environment.kwargs={{{spaces}}}"
    assert re.search(r"(Text|Dict)\(.* not supported.*wrapper", refused(shell, ALONE, *echo))


@both_ways
def test_a_server_that_is_not_there_is_named(shell, launcher):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        message = refused(shell, launcher, f"environment.servers=[{address}]")
    assert f"No env server answered at tcp://{address} within 5 s" in message


def test_servers_whose_spaces_differ_are_both_named(shell):
    first, second = (shell.serve(name, "--workers", 1).address for name in ("cartpole", "acrobot"))
    message = refused(shell, ALONE, f"environment.servers=[{first},{second}]")
    assert f"{first} serves CartPole-v1" in message and f"{second} serves Acrobot-v1" in message


def test_settings_that_servers_would_ignore_are_refused(shell):
    both = "environment.servers=[127.0.0.1:5555]", "environment.kwargs.g=2"
    assert "Give it to `envserver`" in refused(shell, ALONE, *both)


def test_a_buffer_too_large_for_the_machine_is_refused(shell):
    message = refused(shell, ALONE, "agent=dqn", "agent.buffer_size=1e13")
    assert re.search(r"needs [\d,.]+ GB.*agent.buffer_size=\d+", message)


def test_sizes_that_do_not_divide_come_with_overrides_that_work(shell):
    three = "mpirun", "-n", 3, "learner"
    fixes = refused(shell, three).split("This works:")[1].split()
    assert fixes == ["environment.count=9", "agent.minibatch=258"]
    assert shell.train(*fixes, "training.steps=1", launcher=three).summary["steps"] == 9 * 32


@pytest.mark.parametrize(
    ("fault", "envs", "cause"),
    [
        ("raise", "server", "ZeroDivisionError: the simulator fell over"),
        ("not_finite", "server", "a reward with NaN"),
        ("shape", "server", "observation of shape (1,)"),
        ("crash", "server", "worker died"),
        ("hang", "server", "step took over 3 s"),
        ("hang", "inline", "overran environment.step_timeout_s"),
    ],
)
def test_a_fault_is_counted_and_training_goes_on(shell, fault, envs, cause):
    kwargs = f"environment.kwargs={{fault:{fault},marker:failed}}"
    timeout = f"environment.step_timeout_s={3 if fault == 'hang' else 60}"
    run = shell.train(*FRAGILE, kwargs, timeout, "environment.group_size=8", f"layout.envs={envs}")
    assert cause in run.output
    assert (run.summary["restarts"], run.summary["steps"]) == (1, 512)
    assert run.summary["mean_return"] == 5  # the episode that was cut short is not one


@both_ways
def test_when_restarts_run_out_the_run_saves_and_shows_the_first_error(shell, launcher):
    always = "environment.kwargs.fault=raise", "environment.max_restarts=1"
    run = shell.train(*FRAGILE, *always, launcher=launcher, status=1)
    assert re.search(r'(?s)error: .*max_restarts.*envs.py", line.*fell over', run.output)
    assert run.summary["stop_reason"] == "error"
    assert run.checkpoint.counters.steps == run.summary["steps"]


def test_one_ranks_bad_gradient_stops_them_all_before_it_is_applied(shell):
    once = "environment.kwargs={fault:huge,marker:failed}"
    run = shell.train(*FRAGILE, once, launcher=RANKS, status=1)
    assert run.output.count("error: A gradient was not finite") == 1
    assert abs(run.checkpoint.weights["parameters"]).max() < 10


def test_an_error_on_one_rank_ends_them_all_with_its_traceback(shell):
    (shell.folder / "buggy.py").write_text(
        "from rollcast.agents import ppo\n"
        "from rollcast.cli.main import learner\n"
        "def gae(**arguments): raise OverflowError('only on this rank')\n"
        "ppo.gae = gae\n"
        "learner()\n"
    )
    command = shell.start("mpirun", "-n", 1, "learner", ":", "-n", 1, "python", "buggy.py")
    assert command.wait(120) != 0
    assert re.search(r"(?s)Rank 1 failed.*Traceback.*only on this rank", command.output)


@pytest.mark.parametrize("launcher", [ALONE, RANKS, (*ALONE, "layout.ranks=2")], ids=str)
def test_ctrl_c_saves_a_checkpoint_and_leaves_nothing_behind(shell, launcher):
    command, run = shell.under_way(*launcher)
    os.killpg(command.pid, signal.SIGINT)  # the whole group, as a terminal does
    assert "Traceback" not in command.finish(130) and "--resume run" in command.output
    shell.assert_nothing_left()
    assert run.summary["stop_reason"] == "interrupted"
    assert run.checkpoint.counters.steps == run.summary["steps"] > 0


ON_A_TERMINAL = "python", "-c", "import pty, sys; pty.spawn(sys.argv[1:])"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_whose_terminal_closes_saves_a_checkpoint(shell, ranks):
    shell.environment["TERM"] = "dumb"
    terminal, run = shell.under_way(*ON_A_TERMINAL, *ALONE, f"layout.ranks={ranks}")
    terminal.kill()
    until((run.path / "returns.png").exists)
    assert run.summary["stop_reason"] == "interrupted"
    assert run.checkpoint.counters.steps == run.summary["steps"] > 0


@pytest.mark.parametrize("launcher", [ALONE, RANKS, (*ALONE, "layout.ranks=2")], ids=str)
def test_a_killed_run_leaves_nothing_behind(shell, launcher):
    command, _ = shell.under_way(*launcher)
    assert command.descendants("rollcast.envserver.server.worker")
    command.kill()
    shell.assert_nothing_left()


def test_a_run_under_nohup_outlives_a_hangup_and_a_killed_actor_is_replaced(shell):
    command, run = shell.under_way("nohup", *ALONE)
    command.send_signal(signal.SIGHUP)
    command.descendants("rollcast.actors.actor")[0].kill()
    command.wait_for("Restarting. Actor 0 was killed by signal 9")
    until(lambda: run.progress[-1]["time/restarts"] == "1")
    command.terminate()
    command.finish(143)


def test_a_server_is_held_by_one_run_until_that_run_dies(shell):
    servers = f"environment.servers=[{shell.serve('CartPole-v1').address}]"
    first, _ = shell.under_way(*ALONE, servers)
    assert "Another run holds" in refused(shell, ALONE, servers, "environment.connect_timeout_s=4")
    first.kill()
    assert shell.train(servers, "training.steps=256").summary["steps"] == 256


def test_a_run_whose_server_has_gone_saves_and_says_so(shell):
    server = shell.serve("CartPole-v1")
    command, run = shell.under_way(*ALONE, f"environment.servers=[{server.address}]")
    server.kill()
    error = command.finish(1).partition("error: ")[2]
    assert f"Nothing is left to collect from. No env server answered at {server.address}" in error
    assert re.search("The first fault was this: Group 0 failed", error)
    assert run.checkpoint.counters.steps == run.summary["steps"]


def test_a_killed_rank_takes_everything_with_it(shell):
    command, _ = shell.under_way(*RANKS)
    (rank, _) = [p for p in command.descendants("learner") if "python" in p.exe()]
    rank.kill()
    assert command.wait(60) != 0
    shell.assert_nothing_left()


@pytest.mark.parametrize("victim", ["worker", "control"])
def test_the_death_of_a_runs_own_server_or_its_worker_is_one_restart(shell, victim):
    command, run = shell.under_way(*ALONE, "environment.group_size=2", "layout.workers=1")
    command.descendants(f"rollcast.envserver.server.{victim}")[0].kill()
    command.wait_for("Restarting")
    run.goes_on()
    command.terminate()
    command.finish(143)
    assert run.summary["restarts"] == 1


@pytest.mark.parametrize(
    ("launcher", "agent"), [(RANKS, "ppo"), (ALONE, "dqn"), (ALONE, "reinforce")], ids=str
)
def test_training_goes_on_without_one_server_and_takes_it_back(shell, launcher, agent):
    counter = f"{ENVS}:Counter", "--envs", 4, "--workers", 1
    lasting = shell.serve(*counter)
    dying = shell.serve(*counter)
    servers = f"environment.servers=[{lasting.address},{dying.address}]"
    sizes = "environment.group_size=2", "agent.unroll=32", "agent.hidden=[8]"
    command, run = shell.under_way(*launcher, servers, f"agent={agent}", *sizes)
    dying.kill()
    for group in (2, 3):
        command.wait_for(f"Going on without group {group} until {dying.address} answers")
    run.goes_on()
    if launcher == RANKS:  # a guest needs only the servers that are there
        shell.start("actor", run.path)
        command.wait_for("has joined")
    returned = shell.serve(*counter, "--bind", dying.address)
    command.wait_for("Group 3 is back")
    returned.wait_for("Serving a run")
    lasting.kill()  # so that whatever follows can only have come from the one that returned
    command.wait_for("(?s)(Going on without group [01].*){2}")
    run.goes_on()
    command.terminate()
    command.finish(143)
    assert run.summary["restarts"] == 2
    assert all(total == length * (length + 1) / 2 for _, total, length, _ in run.episodes)


def test_a_step_of_twenty_seconds_is_slow_and_not_dead(shell):
    slow = f"{ENVS}:Fragile", "--kwarg", "fault=slow", "--kwarg", "marker=was-slow"
    servers = f"environment.servers=[{shell.serve(*slow).address}]"  # TCP has heartbeats
    summary = shell.train(servers, *FRAGILE[1:]).summary
    assert summary["seconds"] > 20 and (summary["restarts"], summary["steps"]) == (0, 512)


def test_isolated_environments_share_nothing_and_are_made_anew_after_a_crash(shell):
    selfish = f"environment.id={ENVS}:Selfish", "environment.count=2", *FRAGILE[1:]
    assert "one instance a process" in shell.train(*selfish, status=1).output
    crash = f"environment.kwargs={{fault:crash,marker:{shell.folder}/failed}}"
    run = shell.train(*selfish, crash, "environment.isolate=true")
    assert "An environment's process was killed by signal 9" in run.output
    assert (run.summary["restarts"], run.summary["mean_return"]) == (1, 5)
    # One to describe it, two for the group and two more after the fault.
    assert (run.path / "logs/envserver-0.log").read_text().count("a word on stderr") == 5


def test_an_isolated_environment_that_freezes_is_ended_too(shell):
    frozen = f"environment.kwargs={{fault:freeze,marker:{shell.folder}/failed}}"
    settings = "environment.isolate=true", "environment.count=1", "environment.step_timeout_s=15"
    assert shell.train(*FRAGILE, frozen, *settings).summary["restarts"] == 1


def test_a_full_disk_loses_rows_of_the_logs_and_not_the_run(shell):
    constant = f"environment.id={ENVS}:Constant", "agent.hidden=[2]", "agent.epochs=1"
    limited = "bash", "-c", 'ulimit -f 24; PYTHONDONTWRITEBYTECODE=1 exec "$@"', "-", *ALONE
    run = shell.train(*constant, "training.steps=20000", launcher=limited)
    assert run.output.count("Cannot write the logs") == 1 and "Traceback" not in run.output
    assert run.checkpoint.counters.episodes > len(run.episodes) > 1000
    assert {len(episode) for episode in run.episodes} == {4}
    too_large = shell.train("training.steps=256", launcher=limited, status=1)
    assert "error: Cannot save a checkpoint" in too_large.output
    assert not list((too_large.path / "checkpoints").iterdir())


def test_ranks_that_are_waiting_for_a_server_can_be_stopped(shell):
    waiting = f"environment.servers=[127.0.0.1:{free_port()}]", "environment.connect_timeout_s=1000"
    command = shell.start(*ALONE, "layout.ranks=2", *waiting)
    until(lambda: len(list(Path(shell.environment["TMPDIR"]).glob("rollcast-*"))) == 2)
    command.terminate()
    assert command.wait(60) != 0 and "Traceback" not in command.output


LOSES_A_SIGNAL = """
import signal, time
from rollcast.runtime.signals import deferred_stop
class Finalised:
    def __del__(self): signal.raise_signal(signal.SIGTERM)
try:
    with deferred_stop(at_once=True):
        Finalised()
        time.sleep(20)
except KeyboardInterrupt:
    print("stopped")
"""


def test_a_signal_that_lands_in_a_finaliser_still_stops(shell):
    assert shell.run("python", "-c", LOSES_A_SIGNAL) == "stopped\n"
