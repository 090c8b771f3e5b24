"""Runs that meet a fault or are resumed, against the same runs unbroken. All are in process."""

import shutil

import exact_envs
import numpy as np
import pytest
from processes import ALONE, ENVS, EXAMPLES

from rollcast.actors import recovery
from rollcast.experiments.training import continuation
from rollcast.runtime.release import VERSION

SIZES = "environment.count=4", "environment.group_size=2", "agent.unroll=8"
SMALL = *SIZES, "agent.hidden=[8]", "agent.schedule_steps=640"
WANDER = "environment.id=exact_envs:Wander"
CONTINUOUS = WANDER, "environment.kwargs.continuous=true"
REPLAY = "agent.warmup_steps=64", "agent.minibatch=8", "agent.buffer_size=200"
NORMALIZED = "agent.normalize_observations=true", "agent.normalize_rewards=true"
PPO = "agent.epochs=1", "agent.minibatch=16"
GAME = "environment=tictactoe", *PPO, "agent.self_play.every_steps=100"


@pytest.fixture(params=[0], autouse=True)
def snapshot_gap(request, monkeypatch):
    """Timing never decides when snapshots are taken here. By default, it is at every rollout."""
    monkeypatch.setattr(recovery, "_MIN_SNAPSHOT_GAP_S", request.param)
    monkeypatch.setattr(recovery, "_GAP_PER_SNAPSHOT_SECOND", 0)


with_and_without_snapshots = pytest.mark.parametrize("snapshot_gap", [0, 1e9], indirect=True)


@pytest.fixture
def train_with_faults(cli, monkeypatch):
    def train(faults, *settings, status=0):
        with monkeypatch.context() as patch:
            patch.setattr(exact_envs, "TAKEN", [0])
            patch.setattr(exact_envs, "FAULTS", faults)
            return cli.train(*SMALL, "training.steps=640", *settings, status=status)

    return train


def resume(cli, run, *overrides):
    return cli.run(*ALONE, "--resume", run.path, "executor=debug", *overrides)


def assert_same(run, unbroken, exact=True):
    assert unbroken.summary["exact"] is True
    assert run.summary["exact"] is exact
    assert run.episodes == unbroken.episodes
    np.testing.assert_equal(run.checkpoint.state, unbroken.checkpoint.state)


def assert_inexact(run, cause):
    lines = (run.path / "train.log").read_text().splitlines()
    (said,) = [line for line in lines if "not exact" in line]
    assert cause in said
    assert run.summary["exact"] is False


def assert_unknown(run, cause):
    lines = (run.path / "train.log").read_text().splitlines()
    (said,) = [line for line in lines if "cannot be known" in line]
    assert cause in said
    assert run.summary["exact"] is None


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


TD7 = "agent.embedding_size=4", "agent.target_every=6", "agent.assessment_episodes=2"
RESUMED = {
    "ppo": (WANDER, *PPO, *NORMALIZED),
    "ppo with no lag": (WANDER, *PPO, "layout.lag=0"),
    "ppo in torch": (*CONTINUOUS, *PPO, *NORMALIZED, "agent.fused=false"),
    "recurrent ppo": (WANDER, *PPO, "agent.recurrent=lstm"),
    "transformer": (WANDER, *PPO, "agent.recurrent=transformer", "agent.recurrent_size=8"),
    "recurrent rainbow": (
        *(WANDER, "agent=rainbow", *REPLAY, "agent.recurrent=gru", "agent.sequence_length=3"),
        *("agent.burn_in=2", "agent.recurrent_size=4"),
    ),
    "a subclass": (WANDER, *PPO, "agent=exact_agents:NoisyPPO"),
    "a2c": (WANDER, "agent=a2c"),
    "reinforce": (WANDER, "agent=reinforce", "agent.episodes_per_update=3"),
    "reinforce in torch": (WANDER, "agent=reinforce", "agent.fused=false"),
    "dqn": (WANDER, "agent=dqn", *REPLAY, *NORMALIZED, "agent.prioritized=true", "agent.n_step=3"),
    "rainbow": (WANDER, "agent=rainbow", *REPLAY),
    "pqn": (WANDER, "agent=pqn", *PPO),
    "ddpg": (*CONTINUOUS, "agent=ddpg", *REPLAY, "agent.noise=ou"),
    "td3": (*CONTINUOUS, "agent=td3", *REPLAY),
    "td7": (*CONTINUOUS, "agent=td7", *REPLAY, *TD7, "agent.quick_assessment_updates=10"),
    "sac": (*CONTINUOUS, "agent=sac", *REPLAY),
    "tqc": (*CONTINUOUS, "agent=tqc", *REPLAY, "agent.updates_per_step=0.1"),
    "crossq": (*CONTINUOUS, "agent=crossq", *REPLAY, "agent.updates_per_step=0.1"),
    "hindsight": (
        f"environment.id={ENVS.with_name('goal_envs.py')}:BitFlip",
        *("agent=dqn", *REPLAY, "agent.hindsight=future", "environment.kwargs.bits=6"),
    ),
    "self-play": GAME,
    "compiled": ("environment=cartpole", *PPO),
    "box2d": ("environment=lunarlander", *PPO),
    "mujoco": ("environment=hopper", *PPO),
    "stacked frames": (WANDER, *PPO, "environment.wrappers=['FrameStackObservation(3)']"),
    "save_state": ("environment.id=exact_envs:Saving", *PPO),
}


KNOWN = "self-play", "compiled", "box2d", "mujoco", "save_state"
"""The other environments are the user's own, and have no `save_state`."""


@pytest.mark.slow
@pytest.mark.parametrize("case", RESUMED)
def test_a_run_that_is_resumed_twice_mid_episode_ends_as_an_unbroken_one(cli, case):
    settings = RESUMED[case]
    unbroken = cli.train(*settings, *SMALL, "training.steps=640")
    run = cli.train(*settings, *SMALL, "training.steps=288")
    resume(cli, run, "training.steps=320")
    resume(cli, run, "training.steps=640")
    assert_same(run, unbroken, case in KNOWN or None)


@pytest.mark.slow
@with_and_without_snapshots
def test_a_run_that_is_stopped_more_often_than_its_episodes_end_sees_them_end(cli):
    settings = (
        *SMALL,
        *PPO,
        f"environment.id={ENVS}:Constant",
        "agent.unroll=2",
        "agent.minibatch=8",
    )
    run = cli.train(*settings, "training.steps=8")
    for steps in (16, 24):
        resume(cli, run, f"training.steps={steps}")
    assert [length for _, _, length, _ in run.episodes] == [5] * 4


@pytest.mark.slow
def test_a_learner_of_ones_own_resumes_exactly(cli):
    table = f"agent={EXAMPLES}/own_agent.py:QTable", "environment.id=FrozenLake-v1", *SIZES
    run = cli.train(*table, "training.steps=320")
    resume(cli, run, "training.steps=640")
    assert_same(run, cli.train(*table, "training.steps=640"))


@pytest.mark.slow
@with_and_without_snapshots
@pytest.mark.parametrize("env", ["Wander", "Saving"])
def test_faults_change_nothing_even_in_the_middle_of_a_recovery(train_with_faults, env):
    settings = f"environment.id=exact_envs:{env}", *PPO, *NORMALIZED
    run = train_with_faults({3, 150, 160, 500}, *settings)
    assert run.summary["restarts"] == 4
    assert_same(run, train_with_faults((), *settings), env == "Saving" or None)


def test_reset_options_are_played_again_as_they_were_given(train_with_faults, cli):
    (cli.folder / "moving.py").write_text(
        "from rollcast.experiments import Callback\n"
        "class Moving(Callback):\n"
        "    def on_round(self, run):\n"
        "        run.set_reset_options({'start': run.steps / 1000})\n"
    )
    settings = WANDER, *PPO, "callbacks=[moving.py:Moving]"
    assert_same(train_with_faults({300, 700}, *settings), train_with_faults((), *settings), None)


@pytest.mark.slow
def test_any_number_of_faults_are_survived_unless_a_limit_is_set(train_with_faults):
    settings = "environment.id=exact_envs:Saving", *PPO, "training.steps=1600"
    faults = range(50, 10_000, 131)
    assert train_with_faults(faults, *settings).summary["restarts"] > 12
    limited = train_with_faults(faults, *settings, "environment.max_restarts=10", status=1)
    assert "used its 10 restarts" in limited.output


def test_faults_with_no_progress_between_them_end_a_run(train_with_faults):
    run = train_with_faults(range(100, 10**6), WANDER, *PPO, status=1)
    assert "11 faults in a row with no progress" in run.output
    assert run.checkpoint.counters.steps == run.summary["steps"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ((WANDER, "environment.kwargs.noise=unseeded"), "gave other observations"),
        (("environment.id=exact_envs:Forgetful",), "gave other observations"),
        (("environment.id=exact_envs:Tiring",), "Tiring.episodes was not the same"),
        ((WANDER, "environment.recovery_steps=0"), "recovery_steps is 0"),
        (
            (WANDER, "environment.kwargs.length=1000", "environment.recovery_steps=2"),
            "an episode is past environment.recovery_steps, 2",
        ),
        ((WANDER, "agent=impala", "agent.epochs=1"), "runs free"),
    ],
)
def test_a_fault_that_cannot_be_undone_is_reported_once(train_with_faults, settings, cause):
    run = train_with_faults({350, 520}, *settings)
    assert_inexact(run, cause)
    assert (run.summary["restarts"], run.summary["steps"]) == (2, 640)


def test_a_step_that_fails_again_cuts_the_episodes_and_counts_once(train_with_faults):
    run = train_with_faults((), WANDER, *PPO, "environment.kwargs.fails_at=20")
    assert_inexact(run, "failed again at the same step")
    log = (run.path / "train.log").read_text()
    assert run.summary["restarts"] == log.count("The same step failed again") > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "overrides", "cause"),
    [
        (PPO, ["agent.lr=0.1"], "agent.lr has changed"),
        (PPO, ["seed=5"], "seed has changed"),
        (PPO, ["layout.lag=0"], "layout.lag has changed"),
        (PPO, ["environment.kwargs.length=9"], "cut, since environment.kwargs has changed"),
        (PPO, ["environment.group_size=4"], "cut, since environment.group_size has changed"),
        ((*PPO, "environment.kwargs.noise=unseeded"), [], "gave other observations"),
        (("agent=dqn", *REPLAY), ["checkpoint.replay=false"], "replay buffer was not restored"),
        (("agent=impala",), [], "runs free"),
    ],
)
def test_a_resume_that_cannot_be_exact_says_why_and_is_remembered(cli, settings, overrides, cause):
    run = cli.train(*SMALL, WANDER, *settings, "training.steps=96")
    assert run.summary["exact"]
    resume(cli, run, "training.steps=160", *overrides)
    assert_inexact(run, cause)
    resume(cli, run, "training.steps=192")
    assert run.summary["exact"] is False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(
            (("environment.id=exact_envs:Hiding", f"environment.kwargs.place={x}"), "no save_state")
            for x in ("global", "tensor", "slot")
        ),
        (("agent=exact_agents:CountingPPO",), "state that checkpoints do not hold"),
        (("agent=exact_agents:NoisyPPO", "agent.fused=false"), "checkpoints do not hold"),
        (("callbacks=[rollcast.experiments:Callback]",), "callbacks' own state"),
    ],
)
def test_a_resume_is_not_called_exact_if_state_may_be_hidden(cli, settings, cause):
    run = cli.train(
        *SMALL, *PPO, "environment.id=exact_envs:Saving", *settings, "training.steps=96"
    )
    resume(cli, run, "training.steps=160")
    resume(cli, run, "training.steps=192")
    assert_unknown(run, cause)
    resume(cli, run, "training.steps=224", "seed=5")
    assert_inexact(run, "seed has changed")


OWN_CODE = {
    "own_loss.py": (
        "from rollcast.agents import PPO\n"
        "from loss_scale import SCALE\n"
        "class Scaled(PPO):\n"
        "    def loss(self, nets, batch):\n"
        "        return super().loss(nets, batch) * SCALE * 1\n"
    ),
    "loss_scale.py": "SCALE = 1\n",
    "own_env.py": (
        "import exact_envs, late_bonus\n"
        "class Late(exact_envs.Saving):\n"
        "    def step(self, action):\n"
        "        observation, reward, *rest = super().step(action)\n"
        "        return observation, reward + (self.age > 99) * late_bonus.BONUS * 1, *rest\n"
    ),
    "late_bonus.py": "BONUS = 1\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("snapshot_gap", [1e9], indirect=True)
@pytest.mark.parametrize("edited", OWN_CODE)
def test_a_resume_is_exact_until_the_users_code_is_edited(cli, edited):
    for name, text in OWN_CODE.items():
        (cli.folder / name).write_text(text)
    own = "agent=own_loss.py:Scaled", "environment.id=own_env.py:Late"
    run = cli.train(*SMALL, *PPO, *own, "training.steps=96")
    resume(cli, run, "training.steps=160")
    assert run.summary["exact"] is True
    edit(cli.folder / edited, " 1", " 2")
    resume(cli, run, "training.steps=224")
    assert_inexact(run, f"the code of {edited.removesuffix('.py')}")


def test_a_resume_by_another_build_is_not_exact(cli, monkeypatch):
    run = cli.train(*SMALL, *PPO, "environment=cartpole", "training.steps=96")
    monkeypatch.setattr(continuation, "release", lambda: f"{VERSION}+another")
    resume(cli, run, "training.steps=160")
    assert_inexact(run, "the release of rollcast has changed")


def test_a_path_to_another_folder_is_a_change(cli):
    settings = *SMALL, WANDER, *PPO, "environment.kwargs.fault=/data/2023/prices"
    run = cli.train(*settings, "training.steps=96")
    resume(cli, run, "training.steps=160", "environment.kwargs.fault=/data/2024/prices")
    assert_inexact(run, "environment.kwargs has changed")


@pytest.mark.slow
def test_a_recovery_file_that_is_damaged_is_named_and_one_that_is_gone_is_done_without(cli):
    run = cli.train(*SMALL, WANDER, *PPO, "training.steps=96")
    (file,) = run.checkpoint.path.glob("recovery/*")
    file.write_bytes(file.read_bytes()[:-1])
    assert "rank-0.msgpack does not match its checksum" in cli.run(
        *ALONE, "--resume", run.path, "executor=debug", "training.steps=160", status=1
    )
    shutil.rmtree(file.parent)
    resume(cli, run, "training.steps=160")
    assert_inexact(run, "the checkpoint does not have them")
