"""`rollcast check ENV`, and what it says about the usual mistakes in a first environment."""

import pytest
from processes import ENVS, EXAMPLES

from rollcast.envserver.check.random_play import play_randomly
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError


@pytest.fixture(autouse=True)
def short_play(monkeypatch):
    monkeypatch.setattr("rollcast.envserver.check.random_play._MAX_STEPS", 300)


def example_with(folder, right, wrong):
    text = (EXAMPLES / "my_env.py").read_text()
    assert right in text
    (folder / "my_env.py").write_text(text.replace(right, wrong))
    return f"{folder}/my_env.py:Corridor"


def test_the_example_is_sound():
    report = play_randomly(Recipe(f"{EXAMPLES}/my_env.py:Corridor"))
    assert report.differs_at is None
    assert not report.outside
    assert -100 <= min(report.returns) <= max(report.returns) <= -8


def test_a_sound_environment_is_described(cli):
    output = cli.run("rollcast", "check", "cartpole")
    assert "seed          repeats" in output
    assert "steps/s" in output
    assert "Discrete(2)" in output


def test_an_environment_that_ignores_its_seed_and_its_space_fails(cli):
    output = cli.run("rollcast", "check", f"{ENVS}:Unruly", status=1)
    assert "DOES NOT repeat" in output
    assert "OUTSIDE: [" in output


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("terminated, truncated, {}", "terminated, {}", "step must return .*terminated, truncated"),
        ("-1.0", "None", "one number for the reward.*None"),
        ("*, seed: int | None = None, ", "", "takes no seed"),
        ("self._observe(), {}", "self._observe()", r"reset must return \(observation, info"),
    ],
)
def test_a_mistake_is_named(tmp_path, right, wrong, message):
    with pytest.raises(RollcastError, match=message):
        play_randomly(Recipe(example_with(tmp_path, right, wrong)))


def test_a_file_without_a_name_in_it_is_told_from_an_unknown_id():
    with pytest.raises(RollcastError, match=r"my_env.py:NAME"):
        play_randomly(Recipe(f"{EXAMPLES}/my_env.py"))
