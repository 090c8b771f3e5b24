"""A test's results are kept, and are reused only if nothing can have changed them."""

import json
import shutil

import pytest
from processes import ALONE

from rollcast.experiments.evaluation import evaluator
from rollcast.experiments.evaluation.results import kept_results
from rollcast.experiments.run_folder import RunFolder

pytestmark = pytest.mark.slow

TINY = "training.steps=32", "environment.count=2", "agent.unroll=8", "testing.episodes=2"
PAYING = {
    "paying.py": (
        "import gymnasium as gym, pathlib, wages\n"
        "class Paying(gym.Env):\n"
        "    observation_space = action_space = gym.spaces.Discrete(2)\n"
        "    def reset(self, *, seed=None, options=None):\n"
        "        return 0, {}\n"
        "    def step(self, action):\n"
        "        tip = int(pathlib.Path(__file__).with_name('tip.txt').read_text())\n"
        "        return 0, wages.WAGE + tip + 1, True, False, {}\n"
    ),
    "wages.py": "WAGE = 1",
    "tip.txt": " 1",
    "bonus.py": (
        "import gymnasium as gym\n"
        "class Bonus(gym.RewardWrapper):\n"
        "    def reward(self, reward):\n"
        "        return reward + 1\n"
    ),
}


def train_paying(cli, folder):
    folder.mkdir()
    for name, text in PAYING.items():
        (folder / name).write_text(text)
    wrappers = f"environment.wrappers=[{folder}/bonus.py:Bonus]"
    return cli.train(*TINY, f"environment.id={folder}/paying.py:Paying", wrappers)


def reported(cli, *runs):
    (row,) = json.loads(cli.run("rollcast", "info", *(run.path for run in runs), "--format=json"))
    return {key: x for key, x in row.items() if key.startswith("test") and "ci95" not in key}


def test_an_edit_to_anything_of_the_users_changes_the_score(cli):
    run = train_paying(cli, cli.folder / "code")
    scores = [cli.score(run, 2)]
    for name, text in PAYING.items():
        (cli.folder / "code" / name).write_text(text.replace(" 1", " 2"))
        scores.append(cli.score(run, 2))
    assert scores == [4, 5, 6, 7, 8]


def test_runs_that_are_tested_together_each_import_their_own_modules(cli):
    runs = [train_paying(cli, cli.folder / name) for name in "ab"]
    (cli.folder / "b/wages.py").write_text("WAGE = 10")
    cli.run("rollcast", "test", *(run.path for run in runs))
    assert [run.read("test-results.json")["mean_return"] for run in runs] == [4, 13]


@pytest.mark.parametrize(
    "own", ["agent=exact_agents:NoisyPPO", "agent.network=own_networks:Regularized"]
)
def test_a_result_of_the_users_agent_or_network_is_never_reused(cli, own):
    run = cli.train(*TINY, own)
    assert not any("already" in cli.run("rollcast", "test", run.path) for _ in range(2))


def test_a_result_of_known_code_is_reused_until_the_release_changes(cli, monkeypatch):
    run = cli.train(*TINY)

    def is_reused(*words):
        return "already" in cli.run("rollcast", "test", run.path, *words)

    assert [is_reused(), is_reused("seed=1"), is_reused()] == [False, False, True]
    assert run.read("test-results.json")["overrides"] == {}
    monkeypatch.setattr(evaluator, "release", lambda: "another")
    assert not is_reused()


def test_tests_with_other_settings_are_all_kept_and_reported_apart(cli):
    run = cli.train(*TINY)
    scores = {}
    for title, words in {
        "test": [],
        "test (max_episode_steps=3)": ["environment.max_episode_steps=3"],
        "test (testing.episodes=1)": ["--episodes=1"],
        "test (seed=7)": ["seed=7"],
    }.items():
        cli.run("rollcast", "test", run.path, *words)
        scores[title] = run.read("test-results.json")["mean_return"]
    assert scores["test"] > scores["test (max_episode_steps=3)"] == 3
    assert reported(cli, run) == scores

    cli.run(*ALONE, "--resume", run.path, "executor=debug", "training.steps=64")
    cli.run("rollcast", "test", run.path, "--checkpoint=32")
    latest = cli.score(run, 2)
    assert reported(cli, run) == {"test": latest, "test (checkpoint=32)": scores["test"]}


def test_an_override_that_every_test_has_is_not_in_the_title(cli):
    runs = [cli.train(*TINY, f"seed={seed}") for seed in (0, 1)]
    scores = [cli.score(run, 3) for run in runs]
    assert reported(cli, *runs) == {"test": pytest.approx(sum(scores) / 2)}


def test_a_result_that_is_only_in_the_latest_file_is_kept_too(cli):
    run = cli.train(*TINY)
    first = cli.score(run, 2)
    shutil.rmtree(run.path / "test-results")
    cli.run("rollcast", "test", run.path, "environment.max_episode_steps=3")
    assert {results["mean_return"] for results in kept_results(RunFolder(run.path))} == {first, 3}
