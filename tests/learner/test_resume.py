"""Stopping a run and resuming it, through the commands."""

import shutil
import signal
from itertools import pairwise

import numpy as np
import pytest
import yaml
from processes import ALONE, ENVS, EXAMPLES, RANKS, Run, until
from small_runs import SMALL, kill_debug_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollcast.learner.checkpoints import list_checkpoints

pytestmark = pytest.mark.slow

REPEATABLE = ENVS.with_name("repeatable.py")
REPLAY_AGENT = (
    "agent=dqn",
    "agent.prioritized=true",
    "agent.n_step=3",
    "agent.target_every=5",
    # No exploration, since a resume draws from new random streams.
    "agent.warmup_steps=0",
    "agent.exploration_fraction=0",
    "agent.final_epsilon=0",
)
ON_POLICY_AGENT = (
    f"agent={REPEATABLE}:FixedNoisePPO",
    "agent.epochs=2",
    "agent.normalize_observations=true",
    "agent.normalize_rewards=true",
    "agent.clip_schedule=linear",
)


@pytest.mark.parametrize("agent", [REPLAY_AGENT, ON_POLICY_AGENT], ids=["dqn", "ppo"])
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(cli, agent):
    settings = (
        *agent,
        f"environment.id={REPEATABLE}:Walk",
        "environment.count=4",
        "environment.group_size=2",
        "agent.unroll=8",  # one episode, so that the resume's reset cuts none short
        "layout.lag=0",  # or the unbroken run would act with weights that were never saved
        "agent.hidden=[8]",
        "agent.minibatch=16",
        "agent.lr=0.01",
        "agent.lr_schedule=linear",
        "agent.schedule_steps=256",
    )
    unbroken = cli.train(*settings, "training.steps=192")
    resumed = cli.train(*settings, "training.steps=96")
    halfway = resumed.checkpoint.state
    output = cli.run(*ALONE, "--resume", resumed.path, "executor=debug", "training.steps=192")
    assert "resumed      at 96 steps" in output

    state = resumed.checkpoint.state
    assert state["optimizer.steps"] == 2 * halfway["optimizer.steps"] > 0
    assert (state["parameters"] != halfway["parameters"]).any()
    np.testing.assert_equal(state, unbroken.checkpoint.state)
    assert resumed.episodes == unbroken.episodes


def assert_logs_are_continuous(run):
    steps = [int(row["time/total_timesteps"]) for row in run.progress]
    assert all(a < b for a, b in pairwise(steps))
    assert steps[-1] == run.summary["steps"]
    assert len(run.episodes) == run.summary["episodes"]
    events = EventAccumulator(str(run.path)).Reload().Scalars("time/total_timesteps")
    assert [event.step for event in events] == steps


def test_a_killed_rank_ends_a_run_with_no_restarts_which_resumes_from_any_checkpoint(shell, cli):
    command, run = shell.under_way(*ALONE, "layout.ranks=2", "environment.max_restarts=0", *SMALL)
    assert "still running" in cli.run(*ALONE, "--resume", run.path, "layout.ranks=1", status=1)
    command.send_signal(signal.SIGUSR1)
    command.wait_for("Saved a checkpoint")
    saved = run.checkpoint.counters
    until(lambda: int(run.progress[-1]["time/total_timesteps"]) > saved.steps)
    command.descendants("rollcast.cli.main")[-1].kill()
    assert command.wait(60) != 0
    shell.assert_nothing_left()

    steps = saved.steps + 64
    output = shell.run(
        "mpirun", "-n", 1, "learner", "--resume", run.path, f"training.steps={steps}"
    )
    assert f"resumed      at {saved.steps:,} steps" in output
    assert (run.summary["ranks"], run.summary["steps"]) == (1, steps)
    assert run.summary["seconds"] > saved.seconds
    assert float(run.progress[-1]["train/n_updates"]) == steps / 32
    assert_logs_are_continuous(run)


def test_a_kill_in_the_middle_of_a_save_leaves_a_whole_checkpoint(shell, cli):
    command, run = shell.under_way(
        *ALONE,
        "executor=debug",
        f"environment.id={ENVS}:Echo",
        "environment.kwargs={observes:box,takes:discrete}",
        "agent=dqn",
        "agent.hidden=[256,256]",
        "checkpoint.every_s=1e-6",
    )
    partial = run.path / "checkpoints/.partial"

    def freeze_in_a_save():
        command.send_signal(signal.SIGCONT)
        until(partial.exists)
        command.send_signal(signal.SIGSTOP)
        until(lambda: command.is_stopped)
        return partial.exists() and list_checkpoints(partial.parent)

    until(freeze_in_a_save)
    kill_debug_run(command, run)
    steps = run.checkpoint.counters.steps + 32
    cli.run(*ALONE, "--resume", run.path, "executor=debug", f"training.steps={steps}")
    assert run.summary["steps"] == steps
    assert not partial.exists()


def test_the_same_command_starts_continues_and_extends_a_run_with_its_replay(shell, cli):
    run = Run(shell.folder / "run")
    same = (
        "agent=dqn",
        "environment=cartpole",
        "agent.prioritized=true",
        "agent.hidden=[8]",
        "layout.actors=1",
        "layout.workers=1",
        "run_dir=run",
        "resume=auto",
    )
    cli.run(*ALONE, *same, "executor=debug", "training.steps=2048")
    first = run.summary
    replay_before = [run.checkpoint.experience(env) for env in range(8)]
    cli.run(*ALONE, *same, "executor=debug", "training.steps=2048")
    assert run.summary | {"seconds": 0} == first | {"seconds": 0}

    (shell.folder / "elsewhere").mkdir()
    here = ("-n", 1, "learner", *same)
    elsewhere = ("-n", 1, "-wdir", "elsewhere", "learner", *same)
    assert "see different checkpoints" in shell.run("mpirun", *here, ":", *elsewhere, status=1)

    shell.run(*RANKS, *same, "training.steps=4096")
    assert yaml.safe_load((run.path / "config.yaml").read_text())["agent"]["schedule_steps"] == 4096
    assert (run.summary["ranks"], run.summary["steps"]) == (2, 4096)
    assert float(run.progress[-1]["train/n_updates"]) == (4096 - 1000) // 4
    for env, old in enumerate(replay_before):
        frames = run.checkpoint.experience(env)["frames.0"]
        kept = len(old["frames.0"]) - 1
        np.testing.assert_array_equal(frames[:kept], old["frames.0"][:kept])
        assert (frames[kept : kept + 2] != frames[0]).all()  # no random stream began again
    assert len(list(run.path.glob("checkpoints/*/replay"))) == 1
    assert_logs_are_continuous(run)
    assert "has the agent dqn" in cli.run(*ALONE, *same, "agent=ppo", status=1)


def test_more_steps_carry_a_run_past_its_target_and_a_resume_repeats_exactly(cli):
    run = cli.train("training.target_return=10", "agent.epochs=1")
    assert run.summary["stop_reason"] == "target_return"
    twin = Run(shutil.copytree(run.path, cli.folder / "twin"))
    steps = run.summary["steps"] + 512
    for each in (run, twin):
        cli.run(*ALONE, "--resume", each.path, "executor=debug", f"training.steps={steps}")
    assert (run.summary["stop_reason"], run.summary["steps"]) == ("steps", steps)
    assert run.summary["weights_sha256"] == twin.summary["weights_sha256"]


def test_a_run_starts_from_anothers_weights_with_an_agent_from_outside(cli):
    lake = (
        f"agent={EXAMPLES}/own_agent.py:QTable",
        "environment.id=FrozenLake-v1",
        "environment.kwargs.is_slippery=false",
    )
    first = cli.train(*lake, "training.steps=4096")
    assert first.checkpoint.weights["table"].any()
    second = cli.train(*lake, "training.steps=256", "agent.lr=0", f"init_from={first.path}")
    assert second.summary["steps"] == 256
    assert second.summary["weights_sha256"] == first.summary["weights_sha256"]
    assert "cannot play" in cli.train(f"init_from={first.path}", status=1).output
