"""What a search draws and prunes, with trials whose curves are a known function of their values."""

from contextlib import closing, suppress

import pytest

from rollcast.experiments.config.resolve import resolve
from rollcast.experiments.launch import executors
from rollcast.experiments.launch.jobs import Ending
from rollcast.experiments.search.config import TuneConfig
from rollcast.experiments.search.folder import Search
from rollcast.experiments.search.sampling import search_by_sampling
from rollcast.experiments.search.space import Range
from rollcast.experiments.search.trials import TrialRunner
from rollcast.runtime.signals import StopRequest


class KilledError(Exception):
    pass


@pytest.fixture
def run_search(monkeypatch):
    """Run a search in which the return is gamma at every step, and a gamma over 0.7 fails."""

    def run(search, killed_in=None):
        def train(pending, _stop):
            gamma = pending.config.agent.gamma
            if pending.job.folder == killed_in:
                raise KilledError
            rows = [f"{steps},1,{gamma * steps}\n" for steps in range(1, 11)]
            header = "time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean\n"
            if gamma <= 0.7:
                (pending.run.path / "progress.csv").write_text(header + "".join(rows))
            return Ending(pending, int(gamma > 0.7), "It diverged.")

        monkeypatch.setattr(executors, "start_from_here", train)
        runner = TrialRunner(search, resolve(search.settings), StopRequest())
        with closing(runner), suppress(KilledError):
            search_by_sampling(runner, seed=0)
        return search.trials

    return run


def new_search(folder, **tune):
    folder.mkdir()
    settings = {"executor": "debug", "training.steps": 10, "agent.gamma": 0.5}
    space = {"agent.gamma": Range("uniform", [0.1, 1.0])}
    return Search(folder, TuneConfig(best=0, **tune), settings, space, str(folder))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tpe", "random"])
def test_a_search_that_is_killed_draws_and_prunes_as_if_it_was_not(tmp_path, run_search, method):
    whole = run_search(new_search(tmp_path / "whole", method=method, trials=18))
    run_search(new_search(tmp_path / "cut", method=method, trials=18), killed_in="trial-3")
    run_search(Search.open(tmp_path / "cut"), killed_in="trial-14")
    assert run_search(Search.open(tmp_path / "cut")) == whole
    assert {len(trial.curve) for trial in whole if trial.state == "pruned"} == {3}


@pytest.mark.slow
def test_a_search_learns_to_avoid_values_that_fail(tmp_path, run_search):
    trials = run_search(new_search(tmp_path / "search", trials=40, prune=False))
    assert [trial.state for trial in trials[20:]].count("failed") < 10
