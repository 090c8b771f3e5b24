"""Settings that are short to write and vast once expanded are refused, by name."""

import pytest
from configs import make_config

from rollcast.experiments.config.overrides import parse, sweep_points
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError

pytestmark = pytest.mark.timeout(30)


def doubling(first, each):
    """Return YAML for `environment.kwargs`, whose 40 keys each hold the one before twice."""
    lines = [f"a0: {first}", *(f"a{n + 1}: {each.format(n=n, next=n + 1)}" for n in range(40))]
    return "environment:\n  kwargs:\n" + "".join(f"    {line}\n" for line in lines)


VAST = {
    "aliases": (doubling("&a0 [x]", "&a{next} [*a{n}, *a{n}]"), r"mine.yaml, line \d+"),
    "merge keys": (doubling("&a0 {x: 1}", "&a{next} {{<<: [*a{n}, *a{n}]}}"), "mine.yaml, line"),
    "an alias of itself": ("seed: &a [*a]", "mine.yaml, line 1"),
    "brackets": (f"seed: {'[' * 100}{']' * 100}", "mine.yaml, line 1"),
    "very many brackets": (f"seed: {'[' * 600}{']' * 600}", "mine.yaml"),
    "references": (doubling("x", "${{.a{n}}}${{.a{n}}}"), r"environment.kwargs.a\d+ "),
    "a reference to itself": ("seed: ${seed}", "seed refers to itself"),
}


@pytest.mark.parametrize("case", VAST)
def test_a_small_file_that_expands_without_end_is_refused(tmp_path, case):
    text, message = VAST[case]
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(RollcastError, match=message):
        make_config({"config_path": str(tmp_path / "mine.yaml")})


def test_values_that_are_written_out_do_not_count(monkeypatch, tmp_path):
    monkeypatch.setattr("rollcast.experiments.config.limits.MAX_VALUES", 10)
    RunFolder(tmp_path).write_config(make_config({"environment.kwargs.grid": [[0] * 20] * 20}))
    resumed = make_config({"run_dir": str(tmp_path), "resume": True})
    assert len(resumed.environment.kwargs["grid"]) == 20


def test_aliases_and_references_in_moderation_are_read(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "agent: {hidden: &sizes [8, 8]}\n"
        "environment: {kwargs: {a: *sizes, b: '${.a}', c: {b: '${environment.kwargs.b[0]}'}}}"
    )
    kwargs = make_config({"config_path": str(tmp_path / "mine.yaml")}).environment.kwargs
    assert kwargs == {"a": [8, 8], "b": [8, 8], "c": {"b": 8}}
    assert make_config({"experiment": r"\${experiment}"}).experiment == "${experiment}"


@pytest.mark.parametrize("read", [parse, sweep_points])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ("{a:", "}"), ("int(", ")")])
def test_an_override_of_a_thousand_brackets_is_refused(read, opening, closing):
    with pytest.raises(RollcastError, match=r"agent\.hidden has brackets more than 32 deep"):
        read([f"agent.hidden={opening * 1000}1{closing * 1000}"])


@pytest.mark.parametrize(
    "overrides",
    [
        "environment.count=1000000000",
        "environment.count=1000000 environment.group_size=1",
        "agent.hidden=[1000000,1000000]",
        "agent.unroll=1000000000",
        "layout.threads=1000000000",
        "testing.episodes=1000000000",
        "training.validation.episodes_per_task=1000000000",
        f"training.steps={10**30}",
        f"environment.kwargs.size={10**30}",
    ],
)
@pytest.mark.parametrize("executor", ["debug", "noop"])
def test_a_size_past_its_limit_is_refused_by_a_run_and_a_dry_run(cli, overrides, executor):
    output = cli.run("rollcast", "train", *overrides.split(), f"executor={executor}", status=1)
    assert overrides.partition("=")[0] in output


@pytest.mark.parametrize(
    "overrides",
    [
        "agent.hidden=[100000000]",
        "agent.recurrent_size=1000000 agent.recurrent=gru",
        "agent.unroll=30000000",
        "agent.minibatch=1e12 agent=dqn",
        "agent.n_step=1e12 agent=dqn",
    ],
)
def test_a_size_that_cannot_fit_is_refused_before_any_of_it_is_made(cli, overrides):
    output = cli.run("rollcast", "train", *overrides.split(), "executor=debug", status=1)
    assert output.startswith("error: ")
    assert overrides.partition("=")[0] in output


def test_too_many_ranks_are_refused_before_they_are_started(cli, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    assert "among 5000 ranks" in cli.run("rollcast", "train", "layout.ranks=5000", status=1)


def test_a_runs_own_config_has_the_same_limits(tmp_path):
    (tmp_path / "config.yaml").write_text(f"format: 1\n{VAST['aliases'][0]}")
    with pytest.raises(RollcastError, match=r"config\.yaml, line"):
        make_config({"run_dir": str(tmp_path), "resume": True})
