"""Compiled acting does what the agent's torch code says, or is not used."""

import gc

import numpy as np
import pytest
import torch
from envs import SPACES
from gymnasium import spaces
from rollouts import collect
from whole_updates import CASES, ENVS, agent_of, each_case, learner_of, rollouts_of

from rollcast.accel.devices import load_backend
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents import DQN, PPO, Context
from rollcast.agents.acting.step import new_module
from rollcast.agents.bases.registry import make_recorded_agent
from rollcast.proto.description import Description
from rollcast.proto.spaces import sample_leaves

COLLECTIONS = []
OBSERVED = {name: space for name, space in SPACES.items() if name != "text"} | {
    "wide integers": spaces.Box(0, 60_000, (3,), np.uint16),
    "doubles": spaces.Box(-3, 5, (2, 2), np.float64),
    "gray image": spaces.Box(0, 255, (36, 40), np.uint8),
    "float image": spaces.Box(0, 1, (2, 36, 36)),
}


@pytest.mark.slow
@each_case
def test_a_compiled_policy_acts_as_the_eager_one_does(case, caplog):
    agents = agent_of(case), agent_of(case, fused=False)
    weights = learner_of(agents[1]).weights()
    (rollout,) = rollouts_of(case, rounds=1)
    rng = np.random.default_rng(0)
    weights["parameters"] += rng.normal(0, 0.02, len(weights["parameters"])).astype("f4")
    observation = tuple(leaf[:7] for leaf in rollout.observations())
    results = []
    for agent in agents:
        policy = agent.policy(load_backend(), weights)
        context = Context(None, np.ones(7, int), np.zeros(7))
        policy.act(observation, context)
        action, _ = policy.act(observation, context)  # with a recurrent state
        results.append([*action, *context.memory.values(), *policy.review(rollout).values()])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("name", OBSERVED)
def test_every_kind_of_observation_is_normalised_alike(name, stack, caplog):
    description = Description("", OBSERVED[name], spaces.Discrete(4), stack, masked=True)
    flags = dict.fromkeys(["normalize_observations", "center_images", "rescale_observations"], True)
    rng = np.random.default_rng(0)
    leaves = sample_leaves(description.observation_leaves, (8, stack), rng)
    agents = [PPO(PPO.Config(name="ppo", hidden=[], fused=x, **flags), description) for x in (1, 0)]
    weights = {"parameters": rng.normal(0, 0.03, agents[0].policy_size()).astype("f4")}
    for key, size in agents[0].features.table_sizes.items():
        weights[key] = rng.uniform(0.5, 250 if "image" in key else 2, (3, size))
    context = Context(None, np.ones(8, int), np.zeros(8))
    found, expected = (x.policy(load_backend(), weights).act(leaves, context)[1] for x in agents)
    np.testing.assert_allclose(found["log_prob"], expected["log_prob"], rtol=1e-3, atol=1e-4)
    assert not caplog.text


def test_a_float64_keeps_its_spread_under_a_large_offset():
    description = Description("", spaces.Box(0, 2e9, (1,), np.float64), spaces.Discrete(2))
    agent = PPO(PPO.Config(name="ppo", normalize_observations=True), description)
    module, weights = new_module(agent, TorchDevice())
    weights["observation_moments"][1:, 0] = torch.tensor([1e9, 4], dtype=torch.float64)
    leaf = torch.tensor([[[1e9 + 1]], [[1e9 - 3]]], dtype=torch.float64)
    assert module.observe([leaf]).tolist() == [[0.5], [-1.5]]


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("case", ["ppo masks", "ppo box normalized", "ppo lstm", "ppo parts"])
def test_a_policy_samples_by_its_stream_and_records_what_the_learner_finds(case, fused):
    def targets(self, nets, rollout):
        self.log("gap", (rollout.log_prob - rollout.behavior_log_prob).abs().max())
        return PPO.targets(self, nets, rollout)

    child = type("Child", (PPO,), {"targets": targets})
    agent = agent_of(case, child, normalize_observations=False, fused=fused)
    learner = learner_of(agent)
    policy = agent.policy(load_backend(), learner.weights())
    before = torch.get_rng_state()
    first, again = (collect(CASES[case][1], ENVS, 8, 2, 1, policy)[1] for _ in range(2))
    np.testing.assert_array_equal(first.recorded["sample"], again.recorded["sample"])
    assert len(np.unique(first.recorded["sample"])) > 1
    assert learner.update([first], 0)["gap"] < 1e-5
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo lstm", "apex", "rainbow", "ppo images"])
def test_an_actor_needs_only_the_recording(case):
    agent = agent_of(case)
    weights = learner_of(agent).weights() | {"epsilon": np.array([0.3])}
    settings = agent.config.model_dump() | {"name": "no_such_file.py:Agent"}
    stand_in = make_recorded_agent(settings, agent.description)
    policies = (
        agent.policy(load_backend(), weights),
        stand_in.policy(load_backend(), weights | agent.recorded_acting()),
    )
    ours, theirs = (collect(CASES[case][1], ENVS, 8, policy=x)[0].recorded for x in policies)
    np.testing.assert_equal(ours, theirs)


class Centred(DQN):
    def act(self, nets, observation):
        return nets["q"](observation - observation.mean(0)).argmax(1)


class FollowsTheFirst(DQN):
    def act(self, nets, observation):
        return nets["q"](observation[:1] + observation).argmax(1)


class CountsTheRows(DQN):
    def act(self, nets, observation):
        return (nets["q"](observation).argmax(1) + torch.arange(len(observation))) % 2


class Counting(DQN):
    calls = 0

    def act(self, nets, observation):
        self.calls += 1
        return (nets["q"](observation).argmax(1) + self.calls) % 2


class Squeezing(DQN):
    def act(self, nets, observation):
        return nets["q"](observation).argmax(1, keepdim=True).squeeze()


@pytest.mark.parametrize(
    ("agent_class", "reason"),
    [
        (Centred, "mixes the rows of a batch"),
        (FollowsTheFirst, "mixes the rows of a batch"),
        (CountsTheRows, "gives a row another result in a batch"),
        (Counting, f"{__file__}:{Counting.act.__code__.co_firstlineno + 1} changes Counting.calls"),
        (Squeezing, "fails on a batch of one"),
    ],
)
def test_acting_that_a_recording_would_get_wrong_stays_eager(agent_class, reason, caplog):
    agent = agent_of("dqn", agent_class)
    assert agent.recorded_acting() is None
    assert "Acting runs in eager torch" in caplog.text
    assert reason in caplog.text
    assert len(rollouts_of("dqn", 1, agent)[0].recorded["action"]) == agent.config.unroll


def test_a_callback_of_the_garbage_collector_is_not_taken_for_the_agents_code(caplog):
    def count(*_):
        COLLECTIONS.append(1)

    thresholds = gc.get_threshold()
    gc.callbacks.append(count)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        rollouts_of("ppo", rounds=1)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(count)
    assert COLLECTIONS
    assert not caplog.text
