"""A policy and a critic that read different keys of a Dict observation."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from configs import make_config
from gymnasium import spaces
from rollouts import alone, play_and_learn

from rollcast.accel.graph.ir import arrays_of
from rollcast.agents import PPO
from rollcast.agents.bases.registry import make_agent
from rollcast.agents.networks.preprocessor import Preprocessor
from rollcast.agents.training.trained import trained_networks
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.experiments import load_policy
from rollcast.experiments.config.defaults import with_defaults
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError

SMALL = {"hidden": [8], "unroll": 4, "normalize_observations": True, "fused": False}
REPLAY = {"warmup_steps": 0, "minibatch": 4, "buffer_size": 100, "updates_per_step": 0.2}


class Secret(gym.Env):
    """One step. `seen` says which action earns 1, and `luck` is added whatever is done."""

    def __init__(self, box=False, masked=False):
        parts = {key: spaces.Box(-9, 9, (1,), np.float64) for key in ("luck", "noise", "seen")}
        mask = {"action_mask": spaces.MultiBinary(2)} if masked == "key" else {}
        self.observation_space = spaces.Dict(parts | mask)
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)
        self._info = {"action_mask": np.ones(2, np.int8)} if masked == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._shown = {
            key: self.np_random.choice([-1.0, 1.0], 1) for key in ("luck", "noise", "seen")
        }
        return self._shown | {"action_mask": np.ones(2, np.int8)}, self._info

    def step(self, action):
        is_right = (np.sum(action) > 0) == (self._shown["seen"][0] > 0)
        return self._shown, is_right + self._shown["luck"][0], True, False, self._info


class EveryKey(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(len(space), 4)

    def forward(self, observation):
        return self.layer(torch.cat(list(observation.values()), 1))


def secret(wrappers=(), **kwargs):
    return Recipe(f"{__file__}:Secret", kwargs, list(wrappers))


def agent_with(recipe, name="ppo", **settings):
    return make_agent({"name": name, **SMALL, **settings}, describe(recipe))


def keys_that_matter(agent, compute):
    """Return the keys on which the result has a gradient."""
    stack = agent.description.stack
    leaves = [torch.ones(2, stack, *x.shape) for x in agent.description.observation_leaves]
    memory = (torch.zeros(2, 64), torch.zeros(2, dtype=bool))
    result = compute(Preprocessor(agent.features)([x.requires_grad_() for x in leaves], *memory))
    gradients = torch.autograd.grad(result.sum(), leaves, materialize_grads=True)
    return [
        k for k, x in zip(agent.description.observation_space, gradients, strict=False) if x.any()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "settings"),
    [
        ("ppo", secret(masked="info"), {"recurrent": "gru"}),
        ("a2c", secret(["FrameStackObservation(2)"]), {}),
        ("impala", secret(box=True), {"network": f"{__file__}:EveryKey"}),
        ("sac", secret(), REPLAY),
        ("td3", secret(box=True), REPLAY | {"network": f"{__file__}:EveryKey"}),
        ("crossq", secret(box=True), REPLAY | {"critic_hidden": [8]}),
    ],
)
def test_each_network_reads_its_own_keys_and_no_others(name, recipe, settings):
    agent = agent_with(recipe, name, policy_keys="seen", critic_keys=["noise", "luck"], **settings)
    nets = trained_networks(agent, play_and_learn(agent, recipe, rounds=2)[0].state())

    def policy(observation):
        if "actor" in nets:
            return nets["actor"](observation)[:, 0]
        chosen = nets["policy"](observation)
        return chosen.log_prob(torch.ones_like(chosen.mode))

    def critic(observation):
        if "value" in nets:
            return nets["value"](observation)
        is_box = agent.description.action_space.shape
        return nets["critic"](observation, torch.zeros(2, 1) if is_box else None)

    assert keys_that_matter(agent, policy) == ["seen"]
    assert keys_that_matter(agent, critic) == ["luck", "noise"]


@pytest.mark.parametrize("name", ["ppo", "reinforce", "pqn", "dqn", "rainbow", "sac"])
def test_the_acting_graph_has_no_input_for_another_key(name):
    agent = agent_with(secret(), name, policy_keys="seen", fused=True)
    inputs = [x for x in arrays_of(agent.acting_graph()) if x.startswith("observation.")]
    assert inputs == ["observation.2"]


@pytest.mark.slow
def test_a_privileged_critic_explains_what_the_policy_cannot_see(cli):
    run = cli.train(
        f"environment.id={__file__}:Secret",
        *("agent.policy_keys=[seen]", "agent.hidden=[8]", "agent.unroll=16", "agent.lr=0.02"),
        *("agent.normalize_rewards=false", "training.steps=1500", "executor=debug"),
    )
    policy = load_policy(run.path)
    assert list(policy.observation_space) == ["seen"]
    seen = np.array([[-1], [1]], np.float32)
    whole = {"seen": seen, "luck": -seen, "noise": seen}
    assert policy.predict({"seen": seen}, deterministic=True)[0].tolist() == [0, 1]
    assert policy.predict(whole, deterministic=True)[0].tolist() == [0, 1]
    assert policy.module({"seen": torch.from_numpy(seen)}).mode.tolist() == [0, 1]
    assert policy.action_probabilities({"seen": seen[1]})[1] > 0.9
    np.testing.assert_allclose(policy.values(whole), [2, 0], atol=0.3)
    with pytest.raises(RollcastError, match=r"takes Dict\('seen'.*given the keys \['luck'\]"):
        policy.predict({"luck": seen})


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        (secret(), {"policy_keys": "sen"}, "policy_keys has 'sen'.* are luck, noise, seen"),
        (secret(), {"critic_keys": ["seen", "x"]}, "critic_keys has 'x'.* are luck, noise, seen"),
        (Recipe("CartPole-v1", {}, []), {"policy_keys": "seen"}, "keys of a Dict observation"),
        (secret(masked="key"), {"policy_keys": "seen"}, "needs action_mask"),
        (secret(), {"name": "dqn", "critic_keys": "luck"}, "DQN has no critic apart"),
    ],
)
def test_keys_that_cannot_work_are_refused(recipe, settings, message):
    with pytest.raises(RollcastError, match=message):
        agent_with(recipe, **settings).learner(alone())


def test_defaults_follow_what_the_policy_reads():
    space = spaces.Dict(state=spaces.Box(0, 1, (2,)), pixels=spaces.Box(0, 255, (40, 40), np.uint8))
    description = Description("", space, spaces.Discrete(2))
    for key, kind in {"state": "vectors", "pixels": "large images"}.items():
        settings = {"environment.id": "mine:Env", "agent.policy_keys": key}
        assert kind in with_defaults(make_config(settings), settings, description).text


def test_a_subclass_cannot_act_on_another_key():
    class Peeking(PPO):
        def act(self, nets, observation):
            return self.distribution(observation["luck"].expand(-1, 2), None)

    agent = Peeking(PPO.Config(name="ppo", policy_keys="seen"), describe(secret()))
    with pytest.raises(RollcastError, match=r"reads the observation's 'luck'.* has only seen"):
        agent.acting_graph()
