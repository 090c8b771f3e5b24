"""Stopping, and going on."""

import shutil
import signal
from itertools import pairwise

import numpy as np
import pytest
import yaml
from processes import ALONE, ENVS, EXAMPLES, RANKS, Run, until
from rollouts import agent_for, alone, collect, play_and_learn, recipe
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollcast.accel.devices import load_backend
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.monitoring.scalars import cut_after
from rollcast.learner.checkpoints import Checkpoint, Saver, list_checkpoints
from rollcast.learner.collective import SingleRank
from rollcast.learner.counters import RunCounters
from rollcast.learner.restore import continue_from, start_from
from rollcast.runtime.errors import RollcastError

CARTPOLE = Recipe("CartPole-v1")
PENDULUM = Recipe("Pendulum-v1", max_episode_steps=7)
REPLAY = {"warmup_steps": 8, "buffer_size": 90, "minibatch": 8, "unroll": 5, "hidden": [8]}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True, "unroll": 5}
AGENTS = {
    "ppo": (PENDULUM, NORMALIZED | {"lr_schedule": "linear"}),
    "a2c": (CARTPOLE, NORMALIZED),
    "impala": (CARTPOLE, {"recurrent": "gru"}),
    "dqn": (recipe("Counter", ["FrameStackObservation(3)"]), REPLAY | {"target_every": 5}),
    "apex": (CARTPOLE, REPLAY),
    "td3": (PENDULUM, REPLAY | {"prioritized": True}),
    "sac": (PENDULUM, REPLAY),
}


def trained_and_saved(folder, name, **changes):
    made, settings = AGENTS[name]
    agent = agent_for(made, name, schedule_steps=1000, **settings | changes)
    learner, _ = play_and_learn(agent, made, rounds=9)
    steps = 27 * agent.config.unroll
    Saver(folder, 1, agent.description, learner, SingleRank(), range(3))(RunCounters(steps))
    return agent, learner, Checkpoint.open(list_checkpoints(folder)[-1])


@pytest.mark.parametrize("name", AGENTS)
def test_a_restored_learner_goes_on_exactly_as_the_saved_one_would(tmp_path, name):
    agent, saved, checkpoint = trained_and_saved(tmp_path, name)
    restored = agent.learner(alone())
    steps = checkpoint.counters.steps
    continue_from(checkpoint, restored, range(3), 3)
    np.testing.assert_equal(restored.weights(), saved.weights())
    policy = agent.policy(load_backend(), saved.weights())
    for rollout in collect(
        AGENTS[name][0], 3, agent.config.unroll, 2, agent.description.stack, policy, 9
    ):
        np.testing.assert_equal(restored.update([rollout], steps), saved.update([rollout], steps))
        steps += rollout.reward.size
    np.testing.assert_equal(restored.state(), saved.state())
    assert (restored.state()["parameters"] != checkpoint.state["parameters"]).any()


def test_without_its_replay_a_run_refills_before_it_learns(tmp_path):
    agent, _, checkpoint = trained_and_saved(tmp_path, "sac", warmup_steps=20)
    learner = agent.learner(alone())
    steps = checkpoint.counters.steps
    continue_from(checkpoint, learner, [], 3)
    policy = agent.policy(load_backend(), learner.weights())
    rollouts = enumerate(collect(PENDULUM, 3, 5, 2, 1, policy))
    assert [learner.update([r], steps + 15 * n)["train/n_updates"] for n, r in rollouts] == [
        115,
        125,
    ]


def test_a_start_from_weights_keeps_the_normalisers_and_not_the_optimiser(tmp_path):
    agent, saved, checkpoint = trained_and_saved(tmp_path, "ppo")
    start_from(checkpoint, learner := agent.learner(alone(seed=1)))
    np.testing.assert_equal(learner.weights(), saved.weights())
    assert saved.state()["optimizer.steps"] > learner.state()["optimizer.steps"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"hidden": [9]}, "its parameters is"), ({"buffer_size": 600}, "checkpoint.replay=false")],
)
def test_a_checkpoint_that_does_not_fit_says_how(tmp_path, changes, message):
    _, _, checkpoint = trained_and_saved(tmp_path, "sac")
    other = agent_for(PENDULUM, "sac", **REPLAY | changes).learner(alone())
    with pytest.raises(RollcastError, match=message):
        continue_from(checkpoint, other, range(3), 3)


@pytest.mark.parametrize(
    ("before", "after"),
    [(b"s,r\r\n1,5\r\n2,6\r\n3,7\r\n", b"s,r\r\n1,5\r\n2,6\r\n"), (b"s,r\n1,5\n2,", b"s,r\n1,5\n")],
)
def test_rows_past_the_checkpoint_or_half_written_are_dropped(tmp_path, before, after):
    (table := tmp_path / "table.csv").write_bytes(before)
    cut_after(table, 2)
    assert table.read_bytes() == after


def assert_logs_run_on(run):
    steps = [int(row["time/total_timesteps"]) for row in run.progress]
    assert all(a < b for a, b in pairwise(steps)) and steps[-1] == run.summary["steps"]
    assert len(run.episodes) == run.summary["episodes"]
    events = EventAccumulator(str(run.path)).Reload().Scalars("time/total_timesteps")
    assert [event.step for event in events] == steps


def test_a_killed_run_goes_on_from_the_checkpoint_that_was_asked_for(shell):
    command, run = shell.under_way(*ALONE, "layout.ranks=2", "agent.epochs=1")
    assert "still running" in shell.run(*ALONE, "--resume", run.path, "layout.ranks=1", status=1)
    command.send_signal(signal.SIGUSR1)
    command.wait_for("Saved a checkpoint")
    saved = run.checkpoint.counters
    run.goes_on()
    command.descendants("rollcast.cli.main")[-1].kill()
    command.wait(60)
    assert int(run.progress[-1]["time/total_timesteps"]) > saved.steps

    more = f"training.steps={saved.steps + 8192}"
    output = shell.run("mpirun", "-n", 1, "learner", "--resume", run.path, more)
    assert f"resumed      at {saved.steps:,} steps" in output
    assert (run.summary["ranks"], run.summary["steps"]) == (1, saved.steps + 8192)
    assert run.summary["seconds"] > saved.seconds
    assert float(run.progress[-1]["train/n_updates"]) == run.summary["steps"] / 256
    assert_logs_run_on(run)


def test_a_kill_in_the_middle_of_a_save_leaves_a_whole_checkpoint(shell):
    large = f"environment.id={ENVS}:Echo", "environment.kwargs={observes:box,takes:discrete}"
    settings = "agent=dqn", "agent.hidden=[1024,1024]", "checkpoint.every_s=1e-6"
    command, run = shell.under_way(*ALONE, *large, *settings)
    partial = run.path / "checkpoints/.partial"

    def frozen_in_a_save():
        command.send_signal(signal.SIGCONT)
        until(partial.exists)
        command.send_signal(signal.SIGSTOP)
        until(lambda: command.is_stopped)
        return partial.exists() and list_checkpoints(partial.parent)

    until(frozen_in_a_save)
    command.kill()
    command.wait()
    steps = run.checkpoint.counters.steps
    shell.run(*ALONE, "--resume", run.path, f"training.steps={steps + 32}")
    assert run.summary["steps"] == steps + 32 and not partial.exists()


def test_the_same_command_starts_continues_and_extends_a_run_with_its_replay(shell):
    run = Run(shell.folder / "run")
    same = (
        "agent=dqn",
        "environment=cartpole",
        "agent.prioritized=true",
        "run_dir=run",
        "resume=auto",
    )
    shell.run(*ALONE, *same, "training.steps=2048")
    first = run.summary
    before = [run.checkpoint.experience(env) for env in range(8)]
    shell.run(*ALONE, *same, "training.steps=2048")
    assert run.summary | {"seconds": 0} == first | {"seconds": 0}
    (shell.folder / "elsewhere").mkdir()
    apart = (
        "mpirun",
        "-n",
        1,
        "learner",
        *same,
        ":",
        "-n",
        1,
        "-wdir",
        "elsewhere",
        "learner",
        *same,
    )
    assert "see different checkpoints" in shell.run(*apart, status=1)

    assert "raise agent.schedule_steps" in shell.run(*RANKS, *same, "training.steps=4096")
    assert yaml.safe_load((run.path / "config.yaml").read_text())["agent"]["schedule_steps"] == 2048
    assert (run.summary["ranks"], run.summary["steps"]) == (2, 4096)
    assert float(run.progress[-1]["train/n_updates"]) == (4096 - 1000) // 4
    for env, old in enumerate(before):
        frames = run.checkpoint.experience(env)["frames.0"]
        kept = len(old["frames.0"]) - 1
        np.testing.assert_array_equal(frames[:kept], old["frames.0"][:kept])
        assert (frames[kept : kept + 2] != frames[0]).all()  # no stream began again
    assert len(list(run.path.glob("checkpoints/*/replay"))) == 1
    assert_logs_run_on(run)
    assert "has the agent dqn" in shell.run(*ALONE, *same, "agent=ppo", status=1)


def test_more_steps_carry_a_run_past_its_target_and_a_resume_repeats_exactly(shell):
    run = shell.train("training.target_return=10", "agent.epochs=1")
    assert run.summary["stop_reason"] == "target_return"
    twin = Run(shutil.copytree(run.path, shell.folder / "twin"))
    steps = run.summary["steps"] + 512
    for each in (run, twin):
        shell.run(*ALONE, "--resume", each.path, f"training.steps={steps}")
    assert (run.summary["stop_reason"], run.summary["steps"]) == ("steps", steps)
    assert run.summary["weights_sha256"] == twin.summary["weights_sha256"]


def test_a_run_starts_from_anothers_weights_with_an_agent_from_outside(shell):
    lake = f"agent={EXAMPLES}/own_agent.py:QTable", "environment.id=FrozenLake-v1"
    lake += ("environment.kwargs.is_slippery=false",)
    first = shell.train(*lake, "training.steps=10000")
    second = shell.train(*lake, "training.steps=256", "agent.lr=0", f"init_from={first.path}")
    assert first.checkpoint.weights["table"].any() and second.summary["steps"] == 256
    assert second.summary["weights_sha256"] == first.summary["weights_sha256"]
    assert "cannot play" in shell.train(f"init_from={first.path}", status=1).output
