"""The defaults for each kind of environment, and the runs that must keep their own settings."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from configs import make_config
from envs import SPACES
from processes import ENVS, ROOT, Run

from rollcast.agents import DQN
from rollcast.experiments.config.defaults import with_defaults
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.config.presets import presets
from rollcast.proto.description import Description

OWN = {"environment.id": "mine:Env"}
SHORT = f"environment.id={ENVS}:Counter", "agent.unroll=4", "training.steps=32"


def chosen(settings, observes="unbounded", takes="discrete"):
    description = Description("mine:Env", SPACES[observes], SPACES[takes])
    config, text = with_defaults(make_config(settings), settings, description)
    return config.agent, text


def saved_agent(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())["agent"]


def test_the_kind_of_observations_and_actions_chooses():
    dqn = OWN | {"agent": "dqn"}
    assert [chosen(dqn, x)[0].lr for x in ("unbounded", "discrete", "image")] == [1e-3, 1e-3, 1e-4]
    assert not chosen(dqn, "discrete")[0].normalize_observations
    assert [chosen(OWN, x)[0].small_cnn for x in ("board", "image")] == [True, False]
    sac = OWN | {"agent": "sac"}
    assert [chosen(sac, takes=x)[0].temperature for x in ("discrete", "box")] == [0.1, 1]
    expected = (
        "for vectors and continuous actions: normalize_observations=true normalize_rewards=true"
    )
    assert chosen(OWN, takes="parts")[1] == expected


class Slow(DQN):
    class Config(DQN.Config):
        lr: float = 1e-5
        normalize_observations: bool = False


def test_what_is_typed_or_tuned_or_a_subclasss_own_comes_first():
    agent, text = chosen(OWN | {"agent": "dqn", "agent.lr": 1e-4})
    assert agent.lr == 1e-4 and "lr=" not in text
    assert chosen({"environment": "cartpole"})[1] == ""
    assert chosen({"environment": "pendulum", "agent": "a2c"})[0].normalize_observations
    agent, _ = chosen(OWN | {"agent": f"{__name__}:Slow"})
    assert (agent.lr, agent.normalize_observations, agent.double) == (1e-5, False, True)


@pytest.mark.slow
def test_a_run_prints_and_stores_what_was_chosen(cli):
    run = cli.train(*SHORT)
    assert (
        "defaults     for vectors and discrete actions: normalize_observations=true" in run.output
    )
    assert saved_agent(run)["normalize_observations"]
    assert "observation_moments" in run.checkpoint.weights


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--resume", "--config-path", "init_from"])
def test_a_run_from_before_these_defaults_keeps_its_settings(cli, how):
    old = shutil.copytree(ROOT / "tests/compatibility/format-1/dqn-replay", cli.folder / "old")
    config = yaml.safe_load((old / "config.yaml").read_text())
    assert "normalize_observations" not in config["agent"]
    config["environment"]["id"] = f"gymnasium:{config['environment']['id']}"  # with no preset
    (old / "config.yaml").write_text(yaml.safe_dump(config))
    if how == "--resume":
        cli.run("rollcast", "train", how, old, "training.steps=160", "executor=debug")
        agent = yaml.safe_load((old / "config.yaml").read_text())["agent"]
    elif how == "--config-path":
        agent = saved_agent(cli.train(how, old))
    else:
        words = f"init_from={old} agent=dqn environment.id={config['environment']['id']}".split()
        agent = saved_agent(cli.train(*words, "training.steps=32"))
    assert not (agent["normalize_observations"] or agent["normalize_rewards"])
    kept = ["hidden", "dueling"] if how == "init_from" else config["agent"]
    assert {key: agent[key] for key in kept} == {key: config["agent"][key] for key in kept}


FIRST_RELEASES_DQN = "compatibility/format-1/dqn-replay/config.yaml"


def as_an_older_release_wrote_it(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    first = yaml.safe_load((Path(__file__).parents[2] / FIRST_RELEASES_DQN).read_text())
    config |= {"format": 1, "agent": {key: config["agent"][key] for key in first["agent"]}}
    (run / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.slow
def test_an_older_sweeps_queued_job_is_trained_and_reported_as_its_finished_one_is(cli):
    old = ["agent.lr=1e-4", "agent.double=false", "agent.n_step=1"]
    old += ["agent.normalize_observations=false", "agent.normalize_rewards=false"]
    cli.run(
        "rollcast",
        "train",
        *SHORT,
        *old,
        "agent=dqn",
        "num_replicas=2",
        "run_dir=sweep",
        "executor=debug",
    )
    listed = json.loads((cli.folder / "sweep/sweep.json").read_text())
    for job in listed["jobs"]:
        job["settings"] = {k: x for k, x in job["settings"].items() if k not in parse(old)}
        as_an_older_release_wrote_it(cli.folder / "sweep" / job["folder"])
    (cli.folder / "sweep/sweep.json").write_text(json.dumps(listed))
    queued = Run(cli.folder / "sweep/config-0/replica-1")
    weights = queued.summary["weights_sha256"]
    config = (queued.path / "config.yaml").read_text()
    shutil.rmtree(queued.path)
    queued.path.mkdir()
    (queued.path / "config.yaml").write_text(config)
    cli.run("rollcast", "train", "--resume", "sweep")
    assert queued.summary["weights_sha256"] == weights
    assert saved_agent(queued)["lr"] == 1e-4
    (row,) = json.loads(cli.run("rollcast", "info", "sweep", "--format=json"))
    assert row["state"] == "2 done"


@pytest.mark.slow
def test_another_agent_keeps_the_scale_of_rewards_that_a_critic_has_learned(cli):
    source = cli.train(*SHORT, "agent=dqn", "agent.normalize_rewards=false", "agent.dueling=true")
    assert not saved_agent(cli.train(*SHORT, "agent=apex", f"init_from={source.path}"))[
        "normalize_rewards"
    ]


def test_every_tuning_and_every_default_is_valid():
    for name, preset in presets().items():
        for agent in preset.get("agents", ()):
            assert make_config({"environment": name, "agent": agent}).agent.name == agent
    entries = yaml.safe_load((ROOT / "experiments/config/defaults.yaml").read_text())
    for entry in entries:
        for agent, keys in entry["agents"].items():
            typed = OWN | {"agent": agent} | {f"agent.{key}": x for key, x in keys.items()}
            assert keys.items() <= dict(make_config(typed).agent).items()
