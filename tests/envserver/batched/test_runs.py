"""Whole runs on batched simulators."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from processes import ENVS
from rollouts import collect, recipe

from rollcast.agents.common.rollout import without_idle_steps
from rollcast.envserver import RemoteVectorEnv
from rollcast.envserver.local.factory import make_group
from rollcast.envserver.recipe import Recipe
from rollcast.experiments import load_policy
from rollcast.proto.step_options import StepOptions
from rollcast.runtime.errors import RollcastError

SIMULATORS = ENVS.with_name("batched_envs.py")
SMALL = "agent={unroll:4,epochs:1,hidden:[8]}", "layout.threads=1"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_wage_of_one_is_worth_two_across_time_outs(cli, mode):
    # 1 + 1/2 + 1/4 + ... A step that only resets, were it learned from, would make that 1.5.
    run = cli.train(
        f"environment={{id:'{SIMULATORS}:Wages',count:12,kwargs:{{mode:{mode}}}}}",
        "agent={gamma:0.5,unroll:10,lr:0.02,lr_schedule:linear,epochs:5,hidden:[8]}",
        "agent={normalize_observations:false,normalize_rewards:false}",
        "training.steps=4800",
    )
    assert "12 in 1 group of 12, native" in run.output
    assert {tuple(x[1:3]) for x in run.episodes} == {(2, 2), (3, 3), (4, 4)}
    assert load_policy(run.path).values(np.ones(2, np.float32)) == pytest.approx(2, rel=0.02)


@pytest.mark.slow
def test_an_agent_that_learns_from_whole_episodes_gets_no_step_that_only_resets(cli):
    wages = f"environment={{id:'{SIMULATORS}:Wages',count:12,kwargs:{{mode:NextStep}}}}"
    run = cli.train(wages, "agent=reinforce", "agent.unroll=10", "training.steps=240")
    assert sum(length for _, _, length, _ in run.episodes) == 240


@pytest.mark.parametrize("has_memory", [False, True])
@pytest.mark.parametrize("has_starts", [False, True])
def test_a_step_that_only_resets_is_replaced_by_a_real_one(has_memory, has_starts):
    counters = recipe("counters", mode="NextStep", opaque=True)
    (raw,) = collect(counters, unroll=40, options=StepOptions(idle_steps=True))
    idle = raw.reward == 0
    assert idle.sum() > 10
    raw = raw if has_starts else replace(raw, age=np.ones_like(raw.age))
    rollout = without_idle_steps(raw, idle, has_memory, np.random.default_rng(0))
    before = rollout.frames[0][:-1]
    assert before[idle][:, 1].any() != (has_memory and has_starts)
    after = rollout.frames[0][1:].copy()
    after[rollout.ended] = rollout.final_frames[0]
    np.testing.assert_array_equal(after, before + np.array([0, 1, 0]))
    np.testing.assert_array_equal(rollout.recorded["seen"][:, :, 0], before)
    _, t, length = np.moveaxis(after, -1, 0)
    np.testing.assert_array_equal(rollout.reward, t)
    np.testing.assert_array_equal(rollout.terminated, (t == length) & (length % 2 == 1))


@pytest.mark.parametrize("vectorize", ["auto", "scalar"])
@pytest.mark.parametrize(("gives_final", "last_age"), [(True, 2), (False, 1)])
def test_a_time_out_has_the_best_observation_there_is(vectorize, gives_final, last_age):
    ages = Recipe(f"{SIMULATORS}:Ages", {"gives_final": gives_final}, vectorize=vectorize)
    with closing(make_group(ages, 1)) as group:
        group.reset([0])
        last = [group.step((np.zeros(1, int),)) for _ in range(4)][-1]
    assert (last.final_observation[0].tolist(), last.observation[0].tolist()) == ([last_age], [0])


@pytest.mark.slow
def test_a_simulator_of_a_fixed_size_sets_the_count_and_can_be_tested(cli):
    run = cli.train(f"environment.id={SIMULATORS}:six_clocks", *SMALL, "training.steps=24")
    assert "6 in 1 group of 6" in run.output
    # Row 0 earns 1 + 2, and the other two that are counted 1 + 2 + 3.
    assert cli.score(run, episodes=3) == pytest.approx(5)


@pytest.mark.subprocess
def test_a_simulator_is_made_once_and_resumes_exactly(cli, tmp_path):
    record = tmp_path / "made"
    clocks = f"environment.id={SIMULATORS}:Clock", f"environment.kwargs.record={record}"
    whole = cli.train(*clocks, *SMALL, "environment.count=64", "training.steps=1024")
    assert [line.split()[1] for line in record.read_text().splitlines()] == ["64"]
    half = cli.train(*clocks, *SMALL, "environment.count=64", "training.steps=512")
    cli.run("rollcast", "train", "--resume", half.path, "training.steps=1024")
    assert len(record.read_text().splitlines()) == 3
    assert half.summary["weights_sha256"] == whole.summary["weights_sha256"]


def test_the_actor_that_reads_the_spaces_trains_on_that_simulator(shell, tmp_path):
    record = tmp_path / "made"
    clocks = f"environment.id={SIMULATORS}:Clock", f"environment.kwargs.record={record}"
    run = shell.train(*clocks, *SMALL, "environment.count=64", "training.steps=256")
    assert "64 in 1 group of 64, native, inline" in run.output
    assert [line.split()[1] for line in record.read_text().splitlines()] == ["64"]


def test_a_server_makes_it_once_for_all_its_clients(shell, cli, tmp_path):
    record = tmp_path / "made"
    server = shell.serve(f"{SIMULATORS}:Clock", "--envs=32", f"--kwarg=record={record}")
    run = cli.train(f"environment.servers={server.address}", *SMALL, "training.steps=256")
    assert "32 in 1 group of 32" in run.output
    assert cli.score(run, episodes=3) == pytest.approx(5)
    assert "keeps to the protocol" in cli.run("rollcast", "check", server.address)
    with closing(RemoteVectorEnv(server.address)) as remote, pytest.raises(RollcastError) as error:
        remote.reset()
    error.match("SAME_STEP")
    with closing(RemoteVectorEnv(server.address, autoreset_mode="SameStep")) as remote:
        assert remote.reset(seed=0)[0]["critic"].shape == (32, 2)
    assert [line.split()[1] for line in record.read_text().splitlines()] == ["32"]
