"""The interquartile mean across environments."""

import json

import numpy as np
import pytest
from configs import make_config
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

from rollcast.experiments.reports.aggregate import bootstrap_interval, interquartile_mean
from rollcast.experiments.run_folder import RunFolder

RETURNS = {
    ("ppo", "cartpole"): [500, 400],
    ("ppo", "acrobot"): [-100, -300],
    ("a2c", "cartpole"): [100, 200],
    ("a2c", "acrobot"): [-500, -400],
    ("a2c", "pendulum"): [-900],
}


def methods_in(output):
    """The notes come first."""
    return json.loads(output[output.index("[") :])


def write_run(path, value, **settings):
    run = RunFolder(path)
    run.path.mkdir(parents=True)
    run.write_config(make_config(settings))
    run.write_result("summary.json", {"stop_reason": "steps"})
    (run.path / "train.log").touch()
    header = "time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean"
    (run.path / "progress.csv").write_text(f"{header}\n0,0,0\n10,1,{value}\n")


@pytest.fixture
def info(cli):
    for (agent, environment), returns in RETURNS.items():
        for seed, value in enumerate(returns):
            path = cli.folder / f"runs/{agent}-{environment}-{seed}"
            write_run(path, value, agent=agent, environment=environment, seed=seed)
    return lambda *words, status=0: cli.run("rollcast", "info", *words, status=status)


@pytest.mark.slow
@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=40))
def test_the_interquartile_mean_is_scipys_trimmed_mean(scores):
    assert interquartile_mean(np.array(scores)) == pytest.approx(trim_mean(scores, 0.25), abs=1e-6)


def test_runs_are_redrawn_only_within_their_environment():
    assert bootstrap_interval([np.zeros(5), np.ones(5)]) == (0.5, 0.5)
    low, high = bootstrap_interval([np.linspace(0, 1, 50)] * 2)
    assert (low, high) == (pytest.approx(0.42, abs=0.02), pytest.approx(0.58, abs=0.02))


@pytest.mark.slow
def test_methods_are_compared_on_the_environments_that_they_share(info):
    a2c, ppo = methods_in(info("--iqm", "--format", "json"))
    assert (ppo["method"], ppo["environments"], ppo["runs"]) == ("ppo", 2, 4)
    assert (a2c["iqm"], ppo["iqm"]) == (0.125, 0.875)  # of 0, 0, 0.25, 0.25 and 0.5, 0.75, 1, 1
    assert ppo["low"] < ppo["iqm"] < ppo["high"]
    assert "0.875" in info()
    notes = info("--iqm")
    assert "ppo has no return on Pendulum-v1" in notes and "compared at 10 steps" in notes


def test_a_method_gains_nothing_by_failing(info, cli):
    for name in "ppo-cartpole-0", "ppo-acrobot-0", "ppo-acrobot-1":
        (cli.folder / "runs" / name / "progress.csv").unlink()
        (cli.folder / "runs" / name / "failure.txt").touch()
    output = info("--iqm", "--format", "json")
    a2c, ppo = methods_in(output)
    assert (ppo["environments"], ppo["runs"]) == (2, 4) and "3 failed" in output
    assert (a2c["iqm"], ppo["iqm"]) == (0.375, 0)  # of 0, 0.25, 0.5, 1 and 0, 0, 0, 1


@pytest.mark.parametrize(
    ("rates", "names"),
    [
        ([None, 0.005], ["ppo", "ppo agent.lr=0.005"]),
        ([0.001, 0.0003], ["ppo agent.lr=0.001", "ppo agent.lr=0.0003"]),  # each is one preset's
    ],
)
def test_a_method_is_the_same_on_environments_whose_presets_differ(cli, rates, names):
    for number, rate in enumerate(rates):
        for environment in "cartpole", "acrobot":
            settings = {"environment": environment} | ({"agent.lr": rate} if rate else {})
            write_run(cli.folder / f"runs/{number}-{environment}", number, **settings)
    methods = methods_in(cli.run("rollcast", "info", "--iqm", "--format", "json"))
    assert [(x["method"], x["environments"], x["iqm"]) for x in methods] == [
        (names[0], 2, 0),
        (names[1], 2, 1),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "environment,low,high\nCartPole-v1,0,1000\nAcrobot-v1,-500.0,500\n",
        "\ufeffHigh; Low; Environment\r\n1000;0;CartPole-v1\r\n\r\n500;-500,0;Acrobot-v1 \r\n",
        "Scores, May, 2024\n\nenvironment,low,high\nCartPole-v1,0,1e3\nAcrobot-v1,-500,500",
    ],
)
def test_a_file_gives_each_environment_a_fixed_scale(info, cli, text):
    (cli.folder / "scales.csv").write_text(text)
    _, ppo = methods_in(info("--iqm", "--scales", "scales.csv", "--format", "json"))
    assert ppo["iqm"] == 0.4  # of 0.2, 0.4, 0.4 and 0.5
    (cli.folder / "scales.csv").write_text(text.replace("Acrobot", "Other"))
    assert "no line for Acrobot-v1" in info("--iqm", "--scales", "scales.csv", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--iqm",)])
def test_charts_are_written_for_a_paper(info, cli, flags):
    info(*flags, "--plot", "chart.pdf")
    pdf = (cli.folder / "chart.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"Type3" not in pdf
    info(*flags, "--plot", "chart.svg")
    assert "<svg" in (cli.folder / "chart.svg").read_text()
