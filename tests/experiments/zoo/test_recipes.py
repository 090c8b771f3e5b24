"""`--from-zoo`, and Stable-Baselines3's names typed as keys."""

import math

import numpy as np
import pytest
from processes import ALONE
from rollouts import agent_for

from rollcast.accel.devices import load_backend
from rollcast.agents import Context
from rollcast.envserver.recipe import Recipe
from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.presets import presets
from rollcast.experiments.config.resolve import resolve
from rollcast.experiments.zoo.names import DEFAULTS
from rollcast.runtime.errors import RollcastError

PPO = """
atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  policy: CnnPolicy
  n_envs: 6
  n_steps: 64
Hopper-v4: &legs
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  n_timesteps: !!float 3e5
  n_steps: 256
  learning_rate: lin_4e-4  # falls to 0
  clip_range: lin_0.3
  use_sde: False
  policy_kwargs: "dict(
      log_std_init=-1, ortho_init=False, activation_fn=nn.ReLU,
      net_arch=dict(pi=[48, 32], vf=[48, 32]),
    )"
CartPole-v1:
  <<: *legs
  n_timesteps: 512
  n_envs: 2
  frame_stack: 2
  env_wrapper:
    - gymnasium.wrappers.TimeLimit: {max_episode_steps: 7}
    - rl_zoo3.wrappers.HistoryWrapper
  callback: [rl_zoo3.callbacks.RawStatisticsCallback]
"""


@pytest.fixture
def read(tmp_path, capsys):
    def read(text, name="ppo.yml", env_id="Pendulum-v1", **typed):
        file = tmp_path / name
        file.write_bytes(text.encode() if isinstance(text, str) else text)
        config = resolve(expand_files({"from_zoo": file, "environment.id": env_id, **typed}))
        return config, capsys.readouterr().err

    return read


@pytest.mark.parametrize(
    "saved", [PPO, "\ufeff" + PPO.replace("\n", "\r\n")], ids=["plain", "notepad"]
)
def test_a_recipe_is_carried_over_on_top_of_stable_baselines3s_defaults(read, saved):
    config, note = read(saved, env_id="Hopper-v5", **{"agent.gamma": 0.5})
    agent = config.agent
    assert (config.environment.count, config.training.steps) == (1, 300_000)
    assert (agent.lr, agent.lr_schedule, agent.clip, agent.clip_schedule) == (
        4e-4,
        "linear",
        0.3,
        "linear",
    )
    assert (agent.unroll, agent.minibatch, agent.epochs, agent.gamma) == (256, 64, 10, 0.5)
    assert (agent.normalize_observations, agent.normalize_rewards) == (True, False)
    assert (agent.hidden, agent.activation, agent.initial_std) == ((48, 32), "relu", math.exp(-1))
    assert "Using Hopper-v4 of" in note and note.endswith("Not carried over: ortho_init=False.\n")


def test_atari_needs_nothing_but_its_sizes_and_loses_the_presets_tuning(read):
    config, note = read(PPO, env_id="PongNoFrameskip-v4")
    assert (config.environment.count, config.environment.wrappers) == (6, [])
    assert (config.agent.center_images, config.agent.lr_schedule) == (False, "constant")
    assert "Not carried over" not in note


@pytest.mark.slow
def test_a_run_trains_with_a_recipes_wrappers_and_says_what_it_lacks(cli):
    (cli.folder / "ppo.yml").write_text(PPO)
    run = cli.train("--from-zoo", "ppo.yml", "environment=cartpole")
    assert run.summary["steps"] == 512 and run.summary["mean_return"] == 7
    assert run.checkpoint.description.stack == 2
    assert "HistoryWrapper; callback=" in run.output


@pytest.mark.parametrize(
    ("name", "entry", "expected"),
    [
        (
            "dqn.yml",
            "train_freq: 256, gradient_steps: 128, target_update_interval: 10, n_envs: 2",
            {"unroll": 256, "updates_per_step": 0.25, "target_every": 128, "double": False},
        ),
        ("dqn.yml", "", {"updates_per_step": 0.25, "target_every": 2500, "warmup_steps": 100}),
        ("sac.yml", "ent_coef: 0.2", {"temperature": 0.2, "learn_temperature": False}),
        ("sac.yml", "ent_coef: auto_0.1, n_steps: 3", {"temperature": 0.1, "n_step": 3}),
        (
            "td3.yml",
            "noise_type: normal, noise_std: 0.3, train_freq: [1, episode], gradient_steps: -1",
            {"noise_std": 0.3, "updates_per_step": 1, "hidden": (400, 300), "max_grad_norm": None},
        ),
        (
            "tqc.yml",
            "replay_buffer_class: HerReplayBuffer, policy_kwargs: 'dict(n_critics=1)', "
            "replay_buffer_kwargs: \"dict(goal_selection_strategy='final', n_sampled_goal=2)\"",
            {"hindsight": "final", "hindsight_goals": 2, "critics": 1},
        ),
        ("a2c.yml", "n_envs: 4", {"minibatch": 20, "optimizer": "rmsprop", "gae_lambda": 1}),
        (
            "ppo_lstm.yml",
            "policy: MlpLstmPolicy, n_steps: 8",
            {"recurrent": "lstm", "minibatch": 8},
        ),
        ("crossq.yml", "policy_kwargs: 'dict(net_arch=[8])'", {"critic_hidden": (8,)}),
        ("dqn.yml", "gamma: 0.9", {"huber_delta": 1}),
        ("dqn.yml", "policy: MultiInputPolicy", {"hidden": (64, 64)}),
        ("ppo.yml", "policy_kwargs: 'dict(activation_fn=nn.GELU)'", {"activation": "gelu"}),
        ("ppo.yml", "normalize: {}", {"normalize_observations": True}),
        ("td3.yml", "noise_type: 'ornstein-uhlenbeck ', noise_std: 0.1", {"noise": "ou"}),
        ("ppo_lstm.yml", "policy: MlpLstmPolicy", {"unroll": 128, "minibatch": 128}),
        (
            "crossq.yml",
            "policy_kwargs: 'dict(net_arch=dict(pi=[8],\xa0qf=[9]))'",  # as copied from a page
            {"critic_hidden": (9,)},
        ),
    ],
)
def test_each_algorithms_settings_get_rollcasts_meaning(read, name, entry, expected):
    config, note = read(f"default: {{{entry}}}", name)
    assert {key: getattr(config.agent, key) for key in expected} == expected
    assert ("Not carried over" in note) == ("episode" in entry)


def test_nothing_in_the_file_is_evaluated(read, tmp_path):
    code = f"open(r'{tmp_path}/ran', 'w')"
    _, note = read(f'default: {{policy_kwargs: "dict(activation_fn={code})"}}')
    assert "activation_fn=open(" in note
    with pytest.raises(RollcastError, match="must be a dict"):
        read(f'default: {{normalize: "{code}"}}')
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("Pendulun-v1: {}", "ppo.yml", "no entry for Pendulum-v1. Did you mean Pendulun-v1"),
        ("default: {}", "qrdqn.yml", "Add agent=NAME"),
        ("default: {learning_rate: 'lin_1,5'}", "ppo.yml", "learning_rate is '1,5'"),
        ("default: {train_freq: 0}", "sac.yml", "train_freq is 0"),
        ("default:\nn_envs: 4", "ppo.yml", "Indent them"),
        ("default: [", "ppo.yml", "not valid YAML"),
        ("", "ppo.yml", "an entry for each environment"),
        ("default: {}".encode("utf-16"), "ppo.yml", "must be UTF-8"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(read, text, name, message):
    with pytest.raises(RollcastError, match=message):
        read(text, name)


@pytest.mark.parametrize(
    ("words", "ours"),
    [
        (["n_steps=8"], "agent.unroll"),
        (["agent.learning_rate=1"], "agent.lr"),
        (["agent.ent_coef=0"], "agent.entropy_coef"),
        (["agent=sac", "agent.ent_coef=0.1"], "agent.temperature"),
        (["agent.policy_kwargs.net_arch=[8]"], "agent.hidden"),
    ],
)
def test_a_stable_baselines3_name_is_answered_with_rollcasts(cli, words, ours):
    assert f" is {ours} " in cli.run(*ALONE, *words, status=1)


def test_an_lstms_minibatch_is_raised_to_whole_sequences(read):
    config, note = read("default: {policy: MlpLstmPolicy, n_envs: 4, n_steps: 256}", "ppo_lstm.yml")
    assert (config.agent.minibatch, "batch_size=128, which is raised" in note) == (256, True)


@pytest.mark.slow
@pytest.mark.parametrize("agent", DEFAULTS)
def test_no_preset_changes_a_recipe(read, agent):
    def learning(env_id):
        config, _ = read("default: {n_timesteps: 99}", f"{agent}.yml", env_id)
        kept = {"wrappers", "kwargs", "max_episode_steps", "count"}
        limits = config.training.steps, config.training.target_return
        learner = config.agent.model_dump(exclude={"self_play"})  # the Zoo has no games
        return learner, limits, config.environment.model_dump(include=kept)

    ids = {preset["common"].get("environment", {}).get("id") for preset in presets().values()}
    plain = learning("Taxi-v4")
    for env_id in sorted(ids - {None, "PongNoFrameskip-v4"}):
        assert learning(env_id) == plain, env_id


@pytest.mark.slow
def test_minigrid_has_the_recipes_wrapper_under_its_old_name_too_and_no_cnn(cli):
    wrapper = "gym_minigrid.wrappers.ImgObsWrapper"
    (cli.folder / "a2c.yml").write_text(f"default: {{env_wrapper: {wrapper}, n_timesteps: 5}}")
    run = cli.train("--from-zoo", "a2c.yml", "environment.id=MiniGrid-Empty-5x5-v0")
    assert run.checkpoint.description.observation_space.shape == (7, 7, 3)
    assert "small_cnn=true" not in run.output and "Not carried over" not in run.output


@pytest.mark.parametrize(
    ("env_id", "more", "lost"),
    [
        ("Pong-v4", "", "frameskip=(2, 5)"),
        ("ALE/Pong-v5", "", "frameskip=4"),
        ("ALE/Pong-v5", "env_kwargs: {frameskip: 1}", None),
        ("PongNoFrameskip-v4", "normalize: true", "norm_obs"),
    ],
)
def test_every_atari_id_gets_the_atari_entry_and_four_frames_a_step(read, env_id, more, lost):
    text = PPO.replace("atari:\n", f"default: {{}}\natari:\n  {more}\n")
    config, note = read(text, env_id=env_id)
    assert "Using atari of" in note
    assert config.environment.kwargs == {}
    assert f"Not carried over: {lost}" in note if lost else "Not carried over" not in note


def test_atari_without_its_wrapper_is_reported(read):
    _, note = read("default: {}", env_id="PongNoFrameskip-v4")
    assert "Not carried over: the raw screen" in note


@pytest.mark.parametrize(
    ("name", "entry", "lost"),
    [
        ("ddpg.yml", "policy_kwargs: 'dict(n_critics=2)'", "n_critics=2"),
        ("td3.yml", "train_freq: [1, episode], gradient_steps: 7", "gradient_steps=7"),
        ("td3.yml", "noise_type: pink, noise_std: 0.3", "noise_std=0.3"),
        ("ppo.yml", "policy: CnnPolicy, normalize: true", "norm_obs"),
        ("ppo.yml", "", "layout.lag=0"),
        ("ppo.yml", "frame_stack: 2", "first frame"),
        ("ppo_lstm.yml", "policy: MlpLstmPolicy", "one LSTM"),
        ("crossq.yml", "", "no batch normalisation"),
    ],
)
def test_what_differs_is_said(read, name, entry, lost):
    assert lost in read(f"default: {{{entry}}}", name)[1]


def test_a2cs_batch_is_the_whole_round_with_typed_sizes_too(read):
    config, _ = read("default: {}", "a2c.yml", **{"environment.count": 3, "agent.unroll": 7})
    assert config.agent.minibatch == 21


def test_ornstein_uhlenbeck_noise_grows_from_zero_as_stable_baselines3s_does(read):
    config, _ = read("default: {noise_type: ornstein-uhlenbeck, noise_std: 0.5}", "ddpg.yml")
    settings = config.agent.model_dump(exclude={"name"}) | {"hidden": [2]}
    agent = agent_for(Recipe("Pendulum-v1"), "ddpg", **settings)
    weights = {"parameters": np.zeros(agent.policy_size(), "f4"), "warming_up": np.array([False])}
    policy = agent.policy(load_backend(), weights)
    context = Context(np.random.default_rng(0), None, np.zeros(20_000))
    for age in (0, 1, 2, 3, 0):
        context.age = np.full(20_000, age)
        _, recorded = policy.act((np.zeros((20_000, 1, 3), "f4"),), context)
        # Each step adds a variance of sigma^2 dt, and then decays by theta dt.
        variance = sum(0.5**2 * 0.01 * (1 - 0.15 * 0.01) ** (2 * n) for n in range(age + 1))
        assert recorded["action"].std() == pytest.approx(variance**0.5, rel=0.03)
