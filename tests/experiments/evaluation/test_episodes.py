"""What playing test episodes tells the user along the way."""

from contextlib import ExitStack

from rollouts import agent_for, alone

from rollcast.accel.devices import load_backend
from rollcast.envserver.config import EnvironmentConfig
from rollcast.experiments.evaluation.episodes import open_evaluation_envs, play
from rollcast.experiments.monitoring.display import EvaluationProgress
from rollcast.learner.config import EpisodesConfig


def play_untrained(environment, episodes, **options):
    agent = agent_for(environment.recipe, "ppo")
    policy = agent.policy(load_backend(), agent.learner(alone()).weights())
    with ExitStack() as stack:
        envs = open_evaluation_envs(environment, "", stack)
        play(envs, policy, EpisodesConfig(episodes=episodes), 0, "test", **options)


def test_a_long_test_says_how_far_it_has_got(capsys, monkeypatch):
    monkeypatch.setattr("rollcast.experiments.monitoring.display._LINE_EVERY_S", 0)
    environment = EnvironmentConfig(id="CartPole-v1", max_episode_steps=2)
    play_untrained(environment, episodes=11, progress=EvaluationProgress())
    assert capsys.readouterr().err.splitlines()[1::2] == [
        "Testing: 6 of 11 episodes, 12 steps",
        "Testing: 11 of 11 episodes, 24 steps",
    ]


def test_a_test_says_when_no_episode_ends(caplog, monkeypatch):
    monkeypatch.setattr("rollcast.experiments.evaluation.episodes._WARN_AFTER_STEPS", 100)
    # The pendulum itself never ends an episode.
    endless = EnvironmentConfig(id="Pendulum-v1", max_episode_steps=250)
    play_untrained(endless, episodes=1)
    assert caplog.text.count("environment.max_episode_steps") == 1
