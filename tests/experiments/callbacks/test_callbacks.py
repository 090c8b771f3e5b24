"""What callbacks see of a run, and what they can do to it."""

import math
import traceback

import levels
import numpy as np
import pytest
from levels import ROUND, TINY, Level, LevelUp
from processes import RANKS, Run

from rollcast.agents import Agent, AgentConfig, Learner, Policy
from rollcast.experiments import Callback, RollcastError, load_policy, train


class PaysItsAction(Level):
    def step(self, action):
        return 0, float(action), True, False, {}


class Fixed(Agent):
    """Always takes the action in its settings."""

    class Config(AgentConfig):
        action: int = 0

    def policy(self, backend, weights):
        return FixedPolicy(self.config.action)

    def learner(self, rank):
        return NoLearning()


class FixedPolicy(Policy):
    def __init__(self, action):
        self.action = action

    def act(self, observation, context):
        return (np.full(len(context.age), self.action),), {}


class NoLearning(Learner):
    def update(self, rollouts, steps):
        return {}

    def weights(self):
        return {"parameters": np.zeros(1, np.float32)}

    state = weights


def hooks(**functions):
    callback = Callback()
    vars(callback).update(functions)
    return callback


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("rollcast.experiments.monitoring.chart_process._plot", lambda *_: None)
    return Run(tmp_path / "run")


def train_in(run, *callbacks, rounds=4, **keys):
    keys = {"environment": Level, "executor": "debug", "run_dir": run.path} | keys
    train(TINY, {"training.steps": rounds * ROUND}, callbacks=callbacks, **keys)


def last_level_of_each_round(run):
    by_steps = {steps: total for steps, total, *_ in run.episodes}
    return [level for steps, level in by_steps.items() if steps % ROUND == 0]


@pytest.mark.slow
def test_each_method_is_called_in_order_with_the_state_of_the_run(run):
    calls = []
    callback = hooks(
        on_start=lambda live: calls.append(("start", live.steps, math.isnan(live.mean_return))),
        on_episode=lambda live, episode: calls.append((episode.total, episode.length)),
        on_round=lambda live: calls.append(("round", live.steps, live.rounds, live.episodes)),
        on_validation=lambda live, result: calls.append((live.steps, result["mean_return"])),
        on_end=lambda live: calls.append(("end", live.path, live.mean_return)),
    )
    validation = {"validation": {"every_steps": ROUND}}
    train_in(run, callback, rounds=2, training=validation)
    episodes = [(0, 1)] * ROUND
    assert calls == [
        ("start", 0, True),
        *[*episodes, ("round", 16, 1, 16), (16, 0)],
        *[*episodes, ("round", 32, 2, 32), (32, 0)],
        ("end", run.path, 0),
    ]


@pytest.mark.parametrize(
    ("lag", "expected"), [(0, [100, 101, 102, 103]), (1, [100, 100, 101, 102])]
)
def test_reset_options_reach_the_rollouts_that_use_that_rounds_weights(run, lag, expected):
    train_in(run, LevelUp, layout={"lag": lag})
    assert last_level_of_each_round(run) == expected
    assert float(run.progress[-1]["level"]) == 104


@pytest.mark.parametrize("envs", ["server", "inline"])
def test_a_named_callback_changes_every_rank_in_the_same_round(shell, envs):
    settings = [f"{key}={value}" for key, value in TINY.items()]
    code = f"environment.id={levels.__file__}:Level", f"callbacks=[{levels.__file__}:LevelUp]"
    run = shell.train(*settings, *code, f"layout.envs={envs}", "training.steps=64", launcher=RANKS)
    at_round_ends = [total for steps, total, *_ in run.episodes if steps % ROUND == 0]
    assert at_round_ends == [level for level in (100, 100, 101, 102) for _ in range(4)]


def test_a_setting_reaches_the_learner(run):
    seen = []

    def on_round(live):
        seen.append(live.metrics["train/learning_rate"])
        live.set("agent.lr", np.float32(0.5) * live.get("agent.lr"))

    train_in(run, hooks(on_round=on_round), agent={"lr": 0.25}, rounds=3)
    assert seen == [0.25, 0.125, 0.0625]


def test_a_setting_reaches_the_actors_policy(tmp_path):
    paid = []
    callback = hooks(
        on_episode=lambda live, episode: paid.append(episode.total),
        on_round=lambda live: live.set("agent.action", 1),
    )
    settings = {"agent.unroll": 1, "environment.count": 1, "training.steps": 4}
    train(
        settings,
        environment=PaysItsAction,
        agent=Fixed,
        callbacks=[callback],
        executor="debug",
        run_dir=tmp_path,
    )
    assert paid == [0, 0, 1, 1]


@pytest.mark.slow
def test_changes_outlast_a_resume_unless_the_setting_is_given_a_new_value(run):
    def on_validation(live, result):  # this comes after the round's checkpoint
        live.set("agent.lr", 0.5)
        live.set("agent.gamma", 0.5)
        live.set_reset_options({"level": 7})
        live.stop()

    first = {"agent": {"lr": 0.1}, "training": {"validation": {"every_steps": ROUND}}}
    train_in(run, hooks(on_validation=on_validation), **first)
    assert (run.summary["stop_reason"], run.summary["steps"]) == ("callback", ROUND)

    with pytest.raises(RollcastError, match=r"<Callback object> from Python.*callbacks=\[\]"):
        train(environment=Level, executor="debug", run_dir=run.path, resume=True)

    seen = []
    look = hooks(on_end=lambda live: seen.extend([live.get("agent.gamma"), live.metrics]))
    train_in(run, look, rounds=2, resume=True, agent={"lr": 0.1, "gamma": 0.9})
    assert (seen[0], seen[1]["train/learning_rate"]) == (0.9, 0.5)

    train_in(run, rounds=3, resume=True)
    assert last_level_of_each_round(run) == [0, 7, 7]


@pytest.mark.slow
def test_a_callback_saves_a_checkpoint_of_the_policy_that_it_is_given(run):
    policies = {}

    def on_round(live):
        if live.rounds == 2:
            policies["live"] = live.policy()
            live.save()

    train_in(run, hooks(on_round=on_round), environment="cartpole", agent={"lr": 0.05})
    observations = np.random.default_rng(0).normal(size=(500, 4))
    live, saved, last = (
        policy.predict(observations)[0].tolist()
        for policy in (
            policies["live"],
            load_policy(run.path, checkpoint=32),
            load_policy(run.path),
        )
    )
    assert live == saved != last


@pytest.mark.slow
@pytest.mark.parametrize(("method", "steps"), [("on_start", 0), ("on_round", 16), ("on_end", 64)])
def test_an_exception_stops_the_run_with_a_checkpoint_and_reaches_the_caller(run, method, steps):
    def go_wrong(live):
        raise LookupError("no such level")

    with pytest.raises(LookupError, match="no such level") as caught:
        train_in(run, hooks(**{method: go_wrong}))
    assert traceback.extract_tb(caught.tb)[-1].name == "go_wrong"
    assert (run.summary["stop_reason"], run.checkpoint.counters.steps) == ("error", steps)
    assert "in go_wrong" in (run.path / "train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda live: live.set("agent.lrr", 1), "Did you mean agent.lr?"),
        (lambda live: live.set("seed", 1), "not one of the agent's settings"),
        (lambda live: live.set("agent.lr", -1), "greater than 0"),
        (lambda live: live.set("agent.unroll", 8), "cannot change during a run"),
        (lambda live: live.set("agent.hidden", [4]), "cannot change during a run"),
        (lambda live: live.set_reset_options(3), "must be a dict"),
        (lambda live: live.set_reset_options({"a": {1: 2}}), "keys are text"),
        (lambda live: live.set_reset_options({"a": math.nan}), "finite numbers"),
        (lambda live: live.set_reset_options({"a": print}), "finite numbers"),
        (lambda live: live.set_reset_options({"a": "x" * 2**21}), "1 MiB"),
        (lambda live: live.log("=SUM(A1)", 1), "cannot name a metric"),
        (lambda live: live.log("time/total_timesteps", 1), "cannot name a metric"),
    ],
)
def test_a_request_that_cannot_be_met_raises_in_the_callback(run, mistake, message):
    with pytest.raises(RollcastError, match=message):
        train_in(run, hooks(on_start=mistake))


def test_what_is_no_callback_is_refused_before_the_run_has_a_folder(run):
    with pytest.raises(RollcastError, match="is no callback"):
        train_in(run, lambda live: None)
    assert not run.path.exists()
