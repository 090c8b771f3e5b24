"""Grouping runs, and comparing the groups."""

import csv
import io

import pytest
from configs import make_config

from rollcast.experiments.reports.comparison import caveats, compare, find_studies
from rollcast.experiments.reports.tables import as_csv, as_latex
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError


def fake_run(path, seed, lr, curve, workers=1):
    path.mkdir()
    run = RunFolder(path)
    run.write_config(make_config({"seed": seed, "agent.lr": lr, "layout.workers": workers}))
    run.write_result("summary.json", {"stop_reason": "steps" if curve else "error"})
    (path / "train.log").touch()
    rows = [f"{steps},{steps * lr},{value}" for steps, value in curve or [(1, -999)]]
    (path / "progress.csv").write_text(
        "\n".join(["time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean", *rows])
    )


def test_runs_that_differ_in_seed_are_averaged_at_equal_steps_or_seconds(tmp_path):
    fake_run(tmp_path / "a", 0, 1.0, [(0, 0), (100, 10), (200, 99)])
    fake_run(tmp_path / "b", 1, 1.0, [(0, 0), (100, 14)])
    fake_run(tmp_path / "c", 2, 1.0, None)
    fake_run(tmp_path / "d", 0, 0.25, [(0, 0), (200, 40)])
    studies = find_studies([str(tmp_path)])
    both, one = compare(studies, "steps", None)
    assert (
        both["configuration"] == "ppo on CartPole-v1 agent.lr=1.0"
        and both["state"] == "2 done, 1 failed"
    )
    assert (both["steps"], both["return"], one["return"], one["return ci95"]) == (100, 12, 20, None)
    assert both["return ci95"] == pytest.approx(
        12.706 * 2, rel=1e-4
    )  # t of one degree, times the error
    assert [row["return"] for row in compare(studies, "seconds", None)] == [6, 40]

    for name, limit, mean in [("a", None, 60), ("b", 5, 5), ("c", None, 0)]:
        how = {"environment_settings": {"max_episode_steps": limit}, "stochastic": False}
        results = how | {"mean_return": mean, "geometric_means": {}}
        RunFolder(tmp_path / name).write_result("test-results.json", results)
    both, _ = compare(studies, "steps", None)
    assert (both["test"], both["test (max_episode_steps=5)"]) == (60, 5)


def test_a_row_is_named_by_what_is_unusual_and_a_short_run_is_pointed_out(tmp_path):
    for name, lr, workers, end in [("a", 1.0, 1, 10), ("b", 1.0, None, 90), ("c", 0.5, 1, 90)]:
        fake_run(tmp_path / name, 0, lr, [(0, 0), (end, 1)], workers)
    rows = compare(studies := find_studies([str(tmp_path)]), "steps", None)
    labels = [row["configuration"].removeprefix("ppo on CartPole-v1") for row in rows]
    assert labels == ["", " layout.workers=null", " agent.lr=0.5"]
    assert "much further" in caveats(studies, rows, "steps")[0]
    assert "left out" in caveats(studies, compare(studies, "steps", 80), "steps")[0]


@pytest.mark.parametrize("damage", [b"", b"seed: [", b"format: 99", bytes(64), b"\xff\x00x"])
def test_a_damaged_run_is_named_and_hides_no_other(tmp_path, caplog, damage):
    for seed, name in enumerate("ab"):
        fake_run(tmp_path / name, seed, 1.0, [(0, 0), (100, 10 + seed)])
    (tmp_path / "a/config.yaml").write_bytes(damage)
    (row,) = compare(find_studies([str(tmp_path)]), "steps", None)
    assert (row["runs"], row["return"]) == (1, 11) and "a/config.yaml" in caplog.text
    with pytest.raises(RollcastError, match=r"a/config\.yaml"):
        find_studies([str(tmp_path / "a")])


@pytest.mark.parametrize(("written", "saved"), [(",", ";"), ("\n2000,", '\n"2,000",')])
def test_progress_that_a_spreadsheet_has_changed_is_named_once(tmp_path, caplog, written, saved):
    for seed, name in enumerate("ab"):
        fake_run(tmp_path / name, seed, 1.0, [(0, ""), (500, 1), (2000, 10 + seed)])
    table = tmp_path / "a/progress.csv"
    table.write_text(table.read_text().replace(written, saved))
    (row,) = rows = compare(studies := find_studies([str(tmp_path)]), "steps", None)
    assert (row["runs"], row["return"], caveats(studies, rows, "steps")) == (1, 11, [])
    assert caplog.text.count("progress.csv is left out") == 1


def test_replicas_stay_together_when_a_resumed_sweep_ran_them_differently(tmp_path):
    for seed, (lr, workers) in enumerate([(1.0, 1), (1.0, 2), (0.5, 1)]):
        fake_run(tmp_path / f"replica-{seed}", seed, lr, [(0, 0)], workers)
    assert [len(study.runs) for study in find_studies([str(tmp_path)])] == [2, 1]


def test_text_stays_text_in_a_spreadsheet_and_in_latex():
    rows = [{"name": "=1+1 a_b 5% \\input{x}", "return": -2.5, "return ci95": 0.5}]
    assert list(csv.reader(io.StringIO(as_csv(rows))))[1] == ["'" + rows[0]["name"], "-2.5", "0.5"]
    assert r"a\_b 5\% \textbackslash{}input\{x\} & -2.500 $\pm$ 0.500" in as_latex(rows)
