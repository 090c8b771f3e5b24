"""What a first environment gets wrong, and what Rollcast says to it."""

from contextlib import ExitStack

import pytest
from processes import EXAMPLES
from rollouts import agent_for, alone

from rollcast.accel.devices import load_backend
from rollcast.envserver.check.random_play import play_randomly
from rollcast.envserver.config import EnvironmentConfig
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.evaluation.episodes import open_evaluation_envs, play
from rollcast.experiments.monitoring.display import LongTestLines
from rollcast.learner.config import EpisodesConfig
from rollcast.runtime.errors import RollcastError


def example_with(folder, right, wrong):
    text = (EXAMPLES / "my_env.py").read_text()
    assert right in text
    (folder / "my_env.py").write_text(text.replace(right, wrong))
    return f"{folder}/my_env.py:Corridor"


def test_the_example_is_sound():
    trial = play_randomly(Recipe(f"{EXAMPLES}/my_env.py:Corridor"))
    assert trial.differs_at is None and not trial.outside
    assert min(trial.returns) >= -100 and max(trial.returns) <= -8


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


def test_a_long_test_says_how_far_it_has_got(capsys, monkeypatch):
    monkeypatch.setattr("rollcast.experiments.monitoring.display._LINE_EVERY_S", 0)
    agent = agent_for(Recipe("CartPole-v1"), "ppo")
    policy = agent.policy(load_backend(), agent.learner(alone()).weights())
    with ExitStack() as stack:
        envs = open_evaluation_envs(
            EnvironmentConfig(id="CartPole-v1", max_episode_steps=2), "", stack
        )
        play(envs, policy, EpisodesConfig(episodes=11), 0, "test", progress=LongTestLines())
    assert capsys.readouterr().err.splitlines()[1::2] == [
        "Testing: 6 of 11 episodes, 12 steps",
        "Testing: 11 of 11 episodes, 24 steps",
    ]


def test_a_test_says_when_no_episode_ends(tmp_path, caplog):
    endless = example_with(tmp_path, "terminated, truncated, {}", "False, False, {}")
    agent = agent_for(Recipe(endless), "ppo")
    environment = {"max_episode_steps": 10_001}
    policy = agent.policy(load_backend(), agent.learner(alone()).weights())
    with ExitStack() as stack:
        envs = open_evaluation_envs(EnvironmentConfig(id=endless, **environment), "", stack)
        play(envs, policy, EpisodesConfig(episodes=1), 0, "test")
    assert caplog.text.count("environment.max_episode_steps") == 1
