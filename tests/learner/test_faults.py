"""Runs whose environments, learners or disks fail."""

import re

import pytest
from processes import ALONE, ENVS, RANKS
from small_runs import FEW_PROCESSES, FRAGILE, RankInProcess

ALWAYS_RAISES = (*FRAGILE, "environment.kwargs.fault=raise", "environment.max_restarts=1")


def assert_one_restart(run, cause):
    assert cause in run.output
    assert (run.summary["restarts"], run.summary["steps"]) == (1, 512)
    assert run.summary["mean_return"] == 5  # the episode that was cut short is not counted


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "ZeroDivisionError: the simulator fell over"),
        ("not_finite", "a reward with NaN"),
        ("shape", "observation of shape (1,)"),
        ("crash", "worker died"),
    ],
)
def test_a_fault_on_a_server_is_counted_and_training_goes_on(shell, cli, fault, cause):
    once = ("--kwarg", f"fault={fault}", "--kwarg", "marker=failed")
    server = shell.serve(f"{ENVS}:Fragile", *once, "--envs", 8, "--workers", 1)
    sizes = ("environment.group_size=8", "agent.unroll=16", "training.steps=512")
    assert_one_restart(cli.train(f"environment.servers=[{server.address}]", *sizes), cause)


@pytest.mark.parametrize(
    ("envs", "cause"),
    [("server", "step took over 3 s"), ("inline", "overran environment.step_timeout_s")],
)
def test_a_step_that_hangs_is_counted_and_training_goes_on(shell, envs, cause):
    run = RankInProcess(shell).train(
        *FRAGILE,
        "environment.kwargs={fault:hang,marker:failed}",
        "environment.step_timeout_s=3",
        "environment.group_size=8",
        f"layout.envs={envs}",
    )
    assert_one_restart(run, cause)


def test_a_step_of_twenty_seconds_is_slow_and_not_dead(shell):
    slow = ("--kwarg", "fault=slow", "--kwarg", "marker=was-slow")
    server = shell.serve(f"{ENVS}:Fragile", *slow, "--workers", 1)  # on TCP, which has heartbeats
    sizes = ("agent.unroll=16", "training.steps=512")
    summary = RankInProcess(shell).train(f"environment.servers=[{server.address}]", *sizes).summary
    assert summary["seconds"] > 20
    assert (summary["restarts"], summary["steps"]) == (0, 512)


def assert_saved_and_shows_the_first_error(run):
    assert re.search(r'(?s)error: .*max_restarts.*envs.py", line.*fell over', run.output)
    assert run.summary["stop_reason"] == "error"
    assert run.checkpoint.counters.steps == run.summary["steps"]


def test_when_restarts_run_out_the_run_saves_and_shows_the_first_error(cli):
    assert_saved_and_shows_the_first_error(cli.train(*ALWAYS_RAISES, status=1))


def test_when_restarts_run_out_all_ranks_stop_together(shell):
    run = shell.train(*ALWAYS_RAISES, *FEW_PROCESSES, launcher=RANKS, status=1)
    assert_saved_and_shows_the_first_error(run)


def test_one_ranks_bad_gradient_stops_them_all_before_it_is_applied(shell):
    once = ("environment.kwargs={fault:huge,marker:failed}", "layout.envs=inline")
    raw = "agent.normalize_rewards=false"
    run = shell.train(*FRAGILE, *FEW_PROCESSES, *once, raw, launcher=RANKS, status=1)
    assert run.output.count("error: A gradient was not finite") == 1
    assert abs(run.checkpoint.weights["parameters"]).max() < 10


BUGGY_RANK = """
from rollcast.agents import ppo
from rollcast.cli.main import learner
def loss(*arguments): raise OverflowError('only on this rank')
ppo.PPO.loss = loss
learner()
"""


def test_an_error_on_one_rank_ends_them_all_with_its_traceback(shell):
    (shell.folder / "buggy.py").write_text(BUGGY_RANK)
    sound = ("-n", 1, "learner", *FEW_PROCESSES)
    buggy = ("-n", 1, "python", "buggy.py", *FEW_PROCESSES)
    command = shell.start("mpirun", *sound, ":", *buggy)
    assert command.wait(120) != 0
    assert re.search(r"(?s)Rank 1 failed.*Traceback.*only on this rank", command.output)


def test_isolated_environments_share_nothing_and_are_made_anew_after_a_crash(shell):
    rank = RankInProcess(shell)
    selfish = (f"environment.id={ENVS}:Selfish", "environment.count=2")
    sizes = ("agent.unroll=16", "training.steps=128")
    assert "one instance a process" in rank.train(*selfish, *sizes, status=1).output

    crash = f"environment.kwargs={{fault:crash,marker:{shell.folder}/failed}}"
    run = rank.train(*selfish, *sizes, crash, "environment.isolate=true")
    assert "An environment's process was killed by signal 9" in run.output
    assert (run.summary["restarts"], run.summary["mean_return"]) == (1, 5)
    # One to describe it, two for the group and two more after the fault.
    assert (run.path / "logs/envserver-0.log").read_text().count("a word on stderr") == 5


def test_an_isolated_environment_that_freezes_is_ended_too(shell):
    run = RankInProcess(shell).train(
        f"environment.id={ENVS}:Fragile",
        f"environment.kwargs={{fault:freeze,marker:{shell.folder}/failed}}",
        "environment.isolate=true",
        "environment.count=1",
        "environment.step_timeout_s=6",  # it also covers starting the environment's process
        "agent.unroll=16",
        "training.steps=32",
    )
    assert run.summary["restarts"] == 1


def test_a_full_disk_loses_rows_of_the_logs_and_not_the_run(shell, cli):
    constant = (f"environment.id={ENVS}:Constant", "agent.hidden=[2]", "agent.epochs=1")
    # Compiled kernels cannot be cached under the limit, so have them there already.
    cli.run(*ALONE, "executor=debug", *constant, "training.steps=1")
    limit = 'ulimit -f 24; PYTHONDONTWRITEBYTECODE=1 exec "$@"'
    limited = ("bash", "-c", limit, "-", *ALONE, "executor=debug")

    small_checkpoint = "environment.recovery_steps=0"
    run = shell.train(*constant, small_checkpoint, "training.steps=12000", launcher=limited)
    assert run.output.count("Cannot write the logs") == 1
    assert "Traceback" not in run.output
    assert run.checkpoint.counters.episodes > len(run.episodes) > 1000
    assert {len(episode) for episode in run.episodes} == {4}

    wide = "agent.hidden=[1024]"
    too_large = shell.train(*constant, wide, "training.steps=1", launcher=limited, status=1)
    assert "error: Cannot save a checkpoint" in too_large.output
    assert not list((too_large.path / "checkpoints").iterdir())
