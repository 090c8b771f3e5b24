"""Grouping runs, and comparing the groups."""

import csv
import io

import numpy as np
import pytest
from configs import make_config
from scipy.stats import sem

from rollcast.experiments.reports import plots
from rollcast.experiments.reports.comparison import caveats, compare
from rollcast.experiments.reports.methods import name_methods
from rollcast.experiments.reports.studies import Study, find_studies, label_studies
from rollcast.experiments.reports.tables import as_csv, as_latex
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError


def fake_run(path, seed, lr, curve, workers=1, failed=False):
    path.mkdir()
    run = RunFolder(path)
    run.write_config(make_config({"seed": seed, "agent.lr": lr, "layout.workers": workers}))
    run.write_result("summary.json", {"stop_reason": "error" if failed else "steps"})
    (path / "train.log").touch()
    rows = [f"{steps},{steps * lr},{value}" for steps, value in curve]
    (path / "progress.csv").write_text(
        "\n".join(["time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean", *rows])
    )


def fake_test(path, mean, limit=None, **geometric_means):
    how = {"environment_settings": {"max_episode_steps": limit}, "stochastic": False}
    results = how | {"mean_return": mean, "geometric_means": geometric_means}
    RunFolder(path).write_result("test-results.json", results)


def test_runs_that_differ_in_seed_are_averaged_at_equal_steps_or_seconds(tmp_path):
    fake_run(tmp_path / "a", 0, 1.0, [(0, 0), (100, 10), (200, 99)])
    fake_run(tmp_path / "b", 1, 1.0, [(0, 0), (100, 14)])
    fake_run(tmp_path / "d", 0, 0.25, [(0, 0), (200, 40)])
    studies = find_studies([str(tmp_path)])
    both, one = compare(studies, "steps", None)
    assert (both["configuration"], both["state"]) == ("ppo on CartPole-v1 agent.lr=1.0", "2 done")
    assert (both["steps"], both["return"], one["return"], one["return ci95"]) == (100, 12, 20, None)
    assert both["return ci95"] == pytest.approx(
        12.706 * 2, rel=1e-4
    )  # t of one degree, times the error
    assert [row["return"] for row in compare(studies, "seconds", None)] == [6, 40]

    fake_test(tmp_path / "a", 60)
    fake_test(tmp_path / "b", 5, limit=5)
    both, _ = compare(studies, "steps", None)
    assert (both["test"], both["test (max_episode_steps=5)"]) == (60, 5)


@pytest.mark.parametrize(
    ("curve", "counts_as"),
    [
        ([(0, 5), (20, 30)], 30),
        ([(0, 5), (20, 300)], 90),
        ([(0, 5), (200, 15)], 10),
        ([], -6),
    ],
    ids=["its last return", "no more than the worst", "it failed later", "the lowest logged"],
)
def test_a_failed_run_counts_in_the_table_and_the_curve(tmp_path, monkeypatch, curve, counts_as):
    fake_run(tmp_path / "a", 0, 1.0, [(0, 0), (100, 90)])
    fake_run(tmp_path / "b", 1, 1.0, [(0, 0), (100, 110)])
    fake_run(tmp_path / "c", 2, 1.0, curve, failed=True)
    fake_run(tmp_path / "d", 0, 0.5, [(0, -6), (100, 1)])
    row, _ = rows = compare(studies := find_studies([str(tmp_path)]), "steps", None)
    returns = [90, 110, counts_as]
    assert (row["state"], row["steps"], row["runs"]) == ("2 done, 1 failed", 100, 3)
    assert row["return"] == pytest.approx(np.mean(returns))
    assert row["return ci95"] == pytest.approx(4.303 * sem(returns), rel=1e-3)
    assert "1 failed" in caveats(studies, rows, "steps")[0]
    assert compare(studies, "steps", 1000)[0]["return"] is None

    figures = []
    monkeypatch.setattr(plots, "_save", lambda figure, _: figures.append(figure))
    plots.plot_curves(studies, tmp_path / "curves.png")
    assert figures[0].axes[0].lines[0].get_xydata()[-1] == pytest.approx([100, row["return"]])


def test_runs_that_all_failed_are_compared_where_the_last_did(tmp_path):
    fake_run(tmp_path / "a", 0, 1.0, [(0, 0), (10, 4)], failed=True)
    fake_run(tmp_path / "b", 1, 1.0, [(0, 0), (50, 8)], failed=True)
    (row,) = compare(find_studies([str(tmp_path)]), "steps", None)
    assert (row["steps"], row["runs"], row["return"]) == (50, 2, 6)


@pytest.mark.parametrize(("ratios", "mean"), [({}, (120 + 20) / 2), ({"size_ratio": 3}, 3 / 2)])
def test_a_failed_run_counts_in_the_test_score_with_or_without_a_test(tmp_path, ratios, mean):
    fake_run(tmp_path / "a", 0, 1.0, [(0, 0), (100, 90)])
    fake_run(tmp_path / "b", 1, 1.0, [(0, 0), (10, 20)], failed=True)
    fake_test(tmp_path / "a", 120, **ratios)
    studies = find_studies([str(tmp_path)])
    assert compare(studies, "steps", None)[0]["test"] == mean
    fake_test(tmp_path / "a", 120)
    fake_test(tmp_path / "b", 40)
    assert compare(studies, "steps", None)[0]["test"] == 80


def test_naming_ten_times_the_configurations_takes_ten_times_the_work():
    def comparisons_for(count):
        made = []

        class Rate(float):
            __hash__ = float.__hash__

            def __eq__(self, other):
                made.append("eq")
                return float(self) == float(other)

            def __repr__(self):
                made.append("repr")
                return repr(float(self))

        studies = [Study({"agent.name": "ppo", "agent.lr": Rate(n)}) for n in range(count)]
        label_studies(studies)
        assert len({study.label for study in studies}) == len({*name_methods(studies)}) == count
        return len(made)

    assert comparisons_for(100) <= 10 * comparisons_for(10)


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


def test_columns_are_found_by_name_and_a_short_row_lacks_the_last_ones(tmp_path):
    fake_run(tmp_path / "a", 0, 1.0, [])
    header = "time/time_elapsed,other,time/total_timesteps,rollout/ep_rew_mean,teams/a/ep_rew_mean"
    rows = "1,x,10", "2,x,20,5", "3,x,30,6,7,extra", "4,x,,8,9"
    (tmp_path / "a/progress.csv").write_text("\n".join([header, *rows]))
    (progress,) = find_studies([str(tmp_path)])[0].progress.values()
    expected = [[20, 30], [2, 3], [5, 6], [np.nan, 7], [np.nan, np.nan]]
    np.testing.assert_array_equal(list(progress.values()), expected)


def test_replicas_stay_together_when_a_resumed_sweep_ran_them_differently(tmp_path):
    for seed, (lr, workers) in enumerate([(1.0, 1), (1.0, 2), (0.5, 1)]):
        fake_run(tmp_path / f"replica-{seed}", seed, lr, [(0, 0)], workers)
    assert [len(study.runs) for study in find_studies([str(tmp_path)])] == [2, 1]


def test_text_stays_text_in_a_spreadsheet_and_in_latex():
    rows = [{"name": "=1+1 a_b 5% \\input{x}", "return": -2.5, "return ci95": 0.5}]
    assert list(csv.reader(io.StringIO(as_csv(rows))))[1] == ["'" + rows[0]["name"], "-2.5", "0.5"]
    assert r"a\_b 5\% \textbackslash{}input\{x\} & -2.500 $\pm$ 0.500" in as_latex(rows)
