"""IQL's losses and values, and runs that have a table and no environment."""

import math

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from delayed import GAMMA, STATES, Delayed, greedy_values
from gymnasium import spaces
from processes import InProcess
from rollouts import alone
from torch import tensor

from rollcast.accel.devices import load_backend
from rollcast.agents import BC, IQL, Batch, Context, Offline, Rollout
from rollcast.experiments import load_policy
from rollcast.proto.description import Description


def log_of(env, choose, episodes, seed=0):
    rng = np.random.default_rng(seed)
    rows = []
    for episode in range(episodes):
        seen, _ = env.reset(seed=seed + episode)
        ends = [False]
        while not any(ends):
            action = choose(seen, rng)
            following, reward, *ends, _ = env.step(action)
            step = {"episode": episode, "action": np.ravel(action)[0], "reward": reward}
            rows.append(step | {f"obs{n}": x for n, x in enumerate(seen)} | {"terminated": ends[0]})
            seen = following
    return pd.DataFrame(rows)


def test_its_losses_by_hand():
    config = IQL.Config(name="", hidden=[], expectile=0.75, advantage_weight=math.log(2))
    agent = IQL(config, Description("", spaces.Box(-9, 9, (1,)), spaces.Discrete(2)))
    logged = {}
    agent.log = lambda name, value: logged.update({name: value.item()})
    agent.mean_over_ranks = torch.clone
    policy = torch.distributions.Categorical(tensor([0.25, 0.75]))
    nets = {
        "policy": lambda x: policy,
        "state_value": lambda x: 2 * x,
        "critic": lambda x, action: torch.stack([x[:, 0] + action, 3 * x[:, 0]]),
        "target_critic": lambda x, action: torch.stack([5 * x[:, 0] - 7 * action, 4 * x[:, 0]]),
    }
    batch = Batch(
        {},
        observation=tensor([[1.0], [2.0]]),
        action=tensor([0, 1]),
        reward=tensor([1.0, 4.0]),
        discount=tensor([0.5, 0.0]),
        next_observation=tensor([[3.0], [7.0]]),
    )
    loss = agent.loss(nets, batch).item()
    # The lower target critic gives 4 and 3, and the values are 2 and 4.
    value_loss = (0.75 * 2**2 + 0.25 * 1**2) / 2
    # Both targets are 4. The first critic gives 1 and 3, and the second 3 and 6.
    critic_loss = (3**2 + 1**2) / 2 + (1**2 + 2**2) / 2
    # The advantages are standardised to 1 and -1, so the weights are 2 and 1/2.
    policy_loss = -(2 * math.log(0.25) + math.log(0.75) / 2) / 2
    assert list(logged.values()) == pytest.approx([value_loss, critic_loss, policy_loss])
    assert loss == pytest.approx(value_loss + critic_loss + policy_loss)


@pytest.fixture(scope="module")
def poor_log(tmp_path_factory):
    """Each state's best action is taken a quarter of the time, so going on pays 0.35 on average."""
    file = tmp_path_factory.mktemp("data") / "poor.csv"
    choose = lambda seen, rng: int((rng.random() < 0.25) == seen[0])  # noqa: E731
    log_of(Delayed(continuous=False), choose, 2000).to_csv(file, index=False)
    return str(file)


def learned(agent_class, log, **settings):
    """Return the agent, its learner, and its greedy action in each state."""
    settings |= {"hidden": [16], "lr": 1e-2, "gamma": GAMMA, "updates_per_step": 100}
    config = agent_class.Config(name="", dataset=log, schedule_steps=6, **settings)
    agent = agent_class(config, Description("", Delayed.observation_space, spaces.Discrete(2)))
    learner = agent.learner(alone())
    for step in range(6):
        learner.update([Rollout(0, 0, (), None, np.zeros((1, 1)), None, None, (), {})], step)
    policy = agent.policy(load_backend(), learner.weights())
    (action,), _ = policy.act(STATES, Context(None, np.zeros(2), np.zeros(2)))
    return agent, learner, action.tolist()


SHARP = {"expectile": 0.9, "tau": 0.1, "normalize_rewards": False}


def test_it_finds_the_best_actions_in_a_poor_policys_log(poor_log, caplog):
    agent, learner, actions = learned(IQL, poor_log, **SHARP)
    assert actions == [1, 0]
    # An expectile of 0.9 weighs the better action by 0.9 / 4, and the worse by 0.1 * 3 / 4.
    second = 0.75 * 2
    first = 0.75 * GAMMA * second + 0.25 * 0.5
    np.testing.assert_allclose(greedy_values(agent, learner), [first, second], atol=0.08)
    assert "eager" not in caplog.text


@pytest.mark.slow
def test_cloning_does_not_and_nor_do_the_values_of_the_logged_policy(poor_log):
    assert learned(BC, poor_log)[2] == [0, 1]
    assert learned(IQL, poor_log, **SHARP | {"expectile": 0.5})[2] == [0, 0]


def test_held_out_steps_are_never_learned_from(tmp_path):
    class Mean(Offline):
        def loss(self, nets, batch):
            self.log("train/reward", batch.reward)
            return -nets["policy"](batch.observation).log_prob(batch.action).mean()

    rows = pd.DataFrame({"obs": 0, "action": 0, "reward": np.arange(101) % 10 >= 8})
    rows.to_parquet(tmp_path / "log.parquet")
    config = Mean.Config(name="", dataset=f"{tmp_path}/log.parquet", held_out=0.2, fused=False)
    agent = Mean(config, Description("", spaces.Box(-1, 1, (1,)), spaces.Discrete(2)))
    rollout = Rollout(0, 0, (), None, np.zeros((8, 1)), None, None, (), {})
    metrics = agent.learner(alone()).update([rollout], 0)
    assert (metrics["train/reward"], metrics["held_out/reward"]) == (0, 1)


class Oven(gym.Env):
    """A fan, in revolutions a minute, should hold the temperature at 350."""

    observation_space = spaces.Box(0, 1000, (1,), np.float64)

    def __init__(self, fastest=5000):
        self.action_space = spaces.Box(1000, fastest, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.heat = self.np_random.uniform(330, 370, 1)
        return self.heat, {}

    def step(self, action):
        self.steps += 1
        self.heat = self.heat + (3000 - action) / 400
        return self.heat, -abs(self.heat[0] - 350), False, self.steps == 20, {}


OVEN = f"environment.id={__file__}:Oven"
QUICK = "agent=iql", "agent.hidden=[16]", "agent.minibatch=64", "agent.lr=1e-2", "agent.tau=0.1"
HOT_AND_COLD = np.array([[365], [335]], np.float32)


@pytest.fixture(scope="module")
def oven_log(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "oven.csv"
    log = log_of(Oven(), lambda _, rng: rng.uniform(1000, 5000, 1), 100)
    log.to_csv(file, sep=";", decimal=",", encoding="utf-8-sig", index=False)
    return f"agent.dataset={file}"


@pytest.fixture(scope="module")
def oven_run(oven_log, tmp_path_factory):
    cli = InProcess(tmp_path_factory.mktemp("oven"))
    return cli.train(*QUICK, oven_log, "agent.gamma=0.8", "training.steps=1024")


def speeds(run):
    return load_policy(run.path).predict(HOT_AND_COLD, deterministic=True)[0].ravel()


def test_with_no_environment_it_reports_held_out_losses_and_no_return(oven_run):
    assert "environment  none (" in oven_run.output and "1,900 steps in 2,000" in oven_run.output
    assert "held-out value_loss" in oven_run.output and "return" not in oven_run.output
    assert oven_run.summary["mean_return"] is None and oven_run.summary["exact"]
    losses = [float(row["held_out/policy_loss"]) for row in oven_run.progress]
    assert losses[-1] == pytest.approx(oven_run.summary["held_out"]["policy_loss"])
    assert "rollout/ep_rew_mean" not in oven_run.progress[-1]


@pytest.mark.slow
def test_its_policy_acts_in_the_tables_units_loaded_exported_or_tested(cli, oven_run):
    hot, cold = speeds(oven_run)
    assert hot > 4000 and cold < 2000  # where the log's mean is 3,000 at any temperature
    cli.run("rollcast", "export", oven_run.path, "policy.onnx")
    exported = onnxruntime.InferenceSession(cli.folder / "policy.onnx")
    found = exported.run(None, {"observation": HOT_AND_COLD})[0].ravel()
    np.testing.assert_allclose(found, [hot, cold], rtol=1e-4)
    assert "no environment" in cli.run("rollcast", "test", oven_run.path, status=1)
    cli.run("rollcast", "test", oven_run.path, OVEN, "--episodes", 10)
    assert oven_run.read("test-results.json")["mean_return"] > -60  # the log's is about -240


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "sac"])
def test_an_online_agent_goes_on_from_it(cli, oven_run, agent):
    early = ["agent.warmup_steps=32", "agent.critic_warmup_steps=64"] * (agent == "sac")
    words = f"agent={agent}", "agent.unroll=8", "agent.minibatch=64", "agent.gamma=0.8", *early
    run = cli.train(*words, OVEN, f"init_from={oven_run.path}", "training.steps=512")
    assert float(run.progress[-1]["train/n_updates"]) > 0
    assert ("temperature=0.001" in run.output) == (agent == "sac")
    hot, cold = speeds(run)
    assert hot > 4000 and cold < 2000


@pytest.mark.slow
def test_bounds_that_the_log_did_not_show_are_refused_if_they_would_stretch_it(cli, oven_run):
    words = OVEN, "environment.kwargs.fastest=9000", f"init_from={oven_run.path}"
    assert "agent.table.bounds" in cli.train("agent=sac", *words, status=1).output


@pytest.mark.slow
def test_it_resumes_exactly_with_no_environment(cli, oven_log):
    words = *QUICK, oven_log, "agent.unroll=2", "agent.schedule_steps=64", "agent.fused=false"
    part = cli.train(*words, "training.steps=32")
    cli.run("rollcast", "train", "--resume", part.path, "training.steps=64", "executor=debug")
    whole = cli.train(*words, "training.steps=64")
    assert part.summary["weights_sha256"] == whole.summary["weights_sha256"]


def test_what_needs_episodes_is_refused_with_no_environment(cli, oven_log):
    run = cli.train(*QUICK, oven_log, "training.target_return=0", status=1)
    assert "there are no episodes" in run.output
