"""The examples that change an agent or add one, and what a subclass gets from its parent."""

import shutil

import numpy as np
import onnxruntime
import pytest
from configs import make_config
from processes import EXAMPLES, Run

from rollcast.experiments import load_policy
from rollcast.viewer.run_reader import RunReader

MAZE = f"environment.id={EXAMPLES}/curiosity.py:Maze", "training.steps=80000"
PREDICTIVE = (
    f"agent={EXAMPLES}/auxiliary_loss.py:Predictive",
    f"agent.network={EXAMPLES}/auxiliary_loss.py:Encoder",
)


@pytest.mark.slow
def test_curiosity_solves_the_maze_and_plain_ppo_does_not(cli):
    curious = cli.train(f"agent={EXAMPLES}/curiosity.py:Curious", *MAZE, "training.target_return=8")
    assert curious.summary["stop_reason"] == "target_return"
    same_settings = "agent.entropy_coef=0.01", "agent.lr=1e-3", "agent.epochs=4", "agent.gamma=0.95"
    assert cli.train("agent=ppo", *same_settings, *MAZE).summary["mean_return"] < 0.5


@pytest.mark.slow
def test_a_new_algorithm_learns(cli):
    agent = f"agent={EXAMPLES}/quantile_dqn.py:QuantileDQN"
    run = cli.train(agent, "training.steps=20000", "training.target_return=100")
    assert run.summary["stop_reason"] == "target_return"
    assert load_policy(run.path).values(np.zeros(4)).min() > 10


@pytest.mark.slow
def test_a_lagrangian_keeps_the_cost_near_its_limit(cli):
    file = f"{EXAMPLES}/lagrangian_ppo.py"
    run = cli.train(
        f"agent={file}:Lagrangian", f"environment.id={file}:Road", "training.steps=60000"
    )
    assert "eager" not in run.output
    # The best speed under a cost of 0.25 is a half, which makes 25. Full speed makes 49.
    assert 20 < run.summary["mean_return"] < 28
    assert float(run.progress[-1]["info/cost"]) == pytest.approx(0.25, abs=0.07)


def test_a_missing_info_key_is_named(cli):
    output = cli.run("rollcast", "train", "agent.info_keys=[cost]", "executor=debug", status=1)
    assert "agent.info_keys has 'cost', and a step's info had no finite number" in output


@pytest.mark.slow
def test_simba_learns(cli):
    small = "agent.actor_width=16", "agent.critic_width=32", "agent.minibatch=64", "agent.tau=0.02"
    agent = f"agent={EXAMPLES}/simba.py:SimBa"
    run = cli.train(agent, "environment=pendulum", *small, "agent.lr=2e-3", "training.steps=8000")
    assert "eager" not in run.output
    cli.run("rollcast", "test", run.path, "--episodes", 10)
    assert run.read("test-results.json")["mean_return"] > -500  # at random it is -1200


def test_a_subclass_has_its_parents_preset():
    own = make_config({"agent": PREDICTIVE[0].partition("=")[2]}).agent.model_dump()
    parents = make_config({"agent": "ppo"}).agent.model_dump()
    assert parents["gamma"] != 0.99
    assert own == parents | {"name": own["name"], "prediction_coef": 10}


def test_an_auxiliary_loss_learns_on_two_ranks_and_resumes_tests_and_exports(shell, cli):
    sizes = (
        "layout.ranks=2",
        "layout.actors=1",
        "agent.normalize_rewards=true",
        "agent.schedule_steps=100000",
    )
    run = shell.train(*PREDICTIVE, *sizes, "training.steps=5000")
    assert "compiled for cpu" in run.output and "eager" not in run.output
    resumed = Run(shutil.copytree(run.path, cli.folder / "resumed"))
    one_rank = "layout.ranks=1", "executor=debug"
    cli.run("rollcast", "train", "--resume", resumed.path, "training.steps=10000", *one_rank)
    errors = [float(row["train/prediction_error"]) for row in resumed.progress]
    assert errors[-1] < errors[0] / 5
    cli.run("rollcast", "test", resumed.path, "--episodes", 10)
    assert resumed.read("test-results.json")["mean_return"] > 100
    assert RunReader(resumed.path).read()["health"]["headline"] == "Reached the step limit."

    shell.run("rollcast", "export", resumed.path, "policy.onnx")
    observation = np.random.default_rng(0).normal(0, 0.1, (50, 4)).astype("f4")
    session = onnxruntime.InferenceSession(shell.folder / "policy.onnx")
    (actions,) = session.run(None, {"observation": observation})
    expected, _ = load_policy(resumed.path).predict(observation, deterministic=True)
    assert actions.tolist() == expected.tolist()
    assert np.mean(actions) == pytest.approx(0.5, abs=0.4)
