"""Settings that come from files: users' presets, and earlier runs."""

from unittest.mock import Mock

import pytest
from configs import make_config

from rollcast.experiments.config import files, resolve
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.release import release


@pytest.mark.needs("git")
def test_a_run_is_repeated_from_its_folder_and_records_its_origin(shell, cli):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    shell.run(*git, "init")
    shell.run(*git, "commit", "--allow-empty", "--no-gpg-sign", "-m", "Start")
    first = cli.train("agent=a2c", "seed=4", "agent.lr=0.01", "training.steps=512")
    (origin,) = first.read("origin.json")["starts"]
    assert origin["git"] == {
        "commit": shell.run("git", "rev-parse", "HEAD").strip(),
        "modified": False,
    }
    assert "gymnasium" in origin["packages"]
    assert origin["packages"]["rollcast"] == release()
    assert (
        cli.train("--config-path", first.path).summary["weights_sha256"]
        == first.summary["weights_sha256"]
    )
    longer = make_config({"config_path": str(first.path), "training.steps": 9000})
    assert (longer.seed, longer.agent.lr, longer.agent.schedule_steps) == (4, 0.01, None)
    assert make_config({"config_path": str(first.path), "agent": "dqn"}).agent.n_step == 20


def test_users_keep_presets_of_their_own(tmp_path):
    files = {
        "environment/heavy.yaml": "\ufeffextends: pendulum\r\nkwargs: {g: 20}\r\n",
        "agent/careful.yml": "extends: sac\nlr: 1e-5\ntau: 0.5",
        "training/short.yaml": "# @package _global_\ntraining: {steps: 7}\nseed: 3",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    typed = "environment=heavy", "agent=careful", "training=short", "testing=all", "agent.tau=0.1"
    config = make_config(parse(typed) | {"config_dir": str(tmp_path)})
    assert (config.environment.id, config.environment.kwargs) == ("Pendulum-v1", {"g": 20})
    assert (config.agent.name, config.agent.lr, config.agent.tau, config.agent.gamma) == (
        "sac",
        1e-5,
        0.1,
        0.98,
    )
    assert (config.training.steps, config.seed, config.testing.tasks) == (7, 3, ["*/test"])
    assert make_config({"agent": str(tmp_path / "agent/careful.yml")}).agent.name == "sac"
    with pytest.raises(RollcastError, match="Did you mean csmith"):
        make_config({"training": "csmth"})


@pytest.mark.parametrize(
    ("group", "shipped"), [("agent", "td3"), ("environment", "acrobot"), ("executor", "debug")]
)
def test_a_users_preset_is_offered_for_a_slip_and_hides_no_shipped_one(tmp_path, group, shipped):
    (tmp_path / group).mkdir()
    (tmp_path / group / f"my_{shipped}.yaml").write_text(f"extends: {shipped}")
    with pytest.raises(RollcastError, match=f"Did you mean my_{shipped}"):
        make_config({group: f"my-{shipped}", "config_dir": str(tmp_path)})
    own = make_config({group: shipped, "config_dir": str(tmp_path)})
    assert own == make_config({group: shipped})


def test_a_users_own_file_keeps_what_it_says_under_a_preset(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "agent: {gamma: 0.5}\ntraining: {steps: 1e5}\nlayout:"
    )
    config = make_config({"config_path": str(file), "agent": "a2c"})
    assert (config.agent.gamma, config.training.steps) == (0.5, 100_000)
    file.write_text("environment: {id: CartPole-v1}\ntraining: {target_return: 7}")
    assert (
        make_config({"config_path": str(file), "environment": "acrobot"}).training.target_return
        != 7
    )
    for text, words in [
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("7", "mine.yaml"),
        ("[]", "key"),
    ]:
        file.write_text(text)
        with pytest.raises(RollcastError, match=words):
            make_config({"config_path": str(file)})


@pytest.mark.parametrize("typed", [r"A=\${HOME}", r"A=\\\${HOME} \n \${B}"])
def test_a_literal_dollar_and_brace_comes_back_from_a_run(tmp_path, typed):
    config = make_config({"environment.kwargs.line": typed})
    run = RunFolder(tmp_path)
    assert "${HOME}" in config.environment.kwargs["line"]
    run.write_config(config)
    for again in (
        for_test(run, {}),
        make_config({"run_dir": str(tmp_path), "resume": True}),
        make_config({"config_path": str(tmp_path)}),
    ):
        assert again.environment.kwargs == config.environment.kwargs


def test_a_preset_may_extend_another_file_or_the_built_in_one_that_it_hides(tmp_path):
    (tmp_path / "agent").mkdir()
    (tmp_path / "base.yaml").write_text("extends: a2c\nlr: 0.5\ngamma: 0.5")
    (tmp_path / "agent/mine.yaml").write_text(f"extends: {tmp_path}/base.yaml\nlr: 0.25")
    (tmp_path / "agent/ppo.yaml").write_text("extends: ppo\nepochs: 3")
    agent = make_config({"agent": "mine", "config_dir": str(tmp_path)}).agent
    assert (agent.name, agent.lr, agent.gamma) == ("a2c", 0.25, 0.5)
    assert make_config({"agent": "ppo", "config_dir": str(tmp_path)}).agent.epochs == 3
    (tmp_path / "base.yaml").write_text(f"extends: {tmp_path}/base.yaml")
    with pytest.raises(RollcastError, match=r"base\.yaml extends itself"):
        make_config({"agent": "mine", "config_dir": str(tmp_path)})


def test_a_run_reads_each_file_once_and_merges_its_settings_once(cli, monkeypatch):
    (cli.folder / "mine.yaml").write_text("extends: a2c")
    (cli.folder / "mapping.json").write_text('{"threads": 1}')
    spies = [
        Mock(wraps=files.read_text),
        Mock(wraps=files.read_mapping),
        Mock(wraps=resolve.apply),
    ]
    monkeypatch.setattr(files, "read_text", spies[0])
    monkeypatch.setattr(files, "read_mapping", spies[1])
    monkeypatch.setattr(resolve, "apply", spies[2])
    cli.train("agent=mine.yaml", "layout.mapping=mapping.json", "training.steps=1")
    assert [spy.call_count for spy in spies] == [1, 1, 1]


@pytest.mark.parametrize("executor", ["debug", "slurm", "noop"])
def test_a_repeated_run_takes_the_executor_that_is_typed(tmp_path, executor):
    RunFolder(tmp_path).write_config(make_config({"executor.cpus": 3}))
    repeated = make_config({"config_path": str(tmp_path), "executor": executor}).executor
    assert (repeated.type, repeated.cpus) == (executor, 3)
