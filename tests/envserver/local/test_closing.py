"""Environments whose `close` raises."""

import pytest

from rollcast.envserver.local.factory import make_group
from rollcast.envserver.recipe import Recipe


@pytest.mark.parametrize("name", ["WillNotClose", "will_not_close"], ids=["scalar", "native"])
def test_every_environment_is_closed_and_each_failure_is_logged(tmp_path, caplog, name):
    make_group(Recipe(f"odd_envs:{name}", {"record": tmp_path / "closed"}), 3).close()
    assert (tmp_path / "closed").read_text() == "xxx"
    assert caplog.text.count("WillNotClose failed to close: OSError('the licence") == 3


@pytest.mark.slow
def test_it_is_still_checked_trained_and_tested(cli, caplog, monkeypatch):
    monkeypatch.setattr("rollcast.envserver.check.random_play._MAX_STEPS", 10)
    assert "repeats" in cli.run("rollcast", "check", "odd_envs:WillNotClose", "--kwarg=record=x")
    environment = "environment.id=odd_envs:WillNotClose", "environment.kwargs.record=x"
    run = cli.train(*environment, "agent.unroll=4", "training.steps=32")
    assert run.summary["restarts"] == 0
    assert cli.score(run, 2) == 0
    assert "failed to close" in caplog.text


def test_environments_are_closed_if_a_wrapper_cannot_be_made(tmp_path):
    recipe = Recipe("odd_envs:WillNotClose", {"record": tmp_path / "closed"}, ["TimeLimit()"])
    with pytest.raises(TypeError, match="max_episode_steps"):
        make_group(recipe, 1)
    assert (tmp_path / "closed").read_text() == "x"
