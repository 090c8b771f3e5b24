"""The fused kernels do what the agents' torch definitions say, over whole rounds of updates."""

import numpy as np
import pytest
import torch
from rollouts import collect
from whole_updates import (
    CASES,
    ENVS,
    agent_of,
    assert_same_learning,
    each_case,
    learner_of,
    numpy_noise,
    rollouts_of,
)

from rollcast.accel.devices import load_backend
from rollcast.agents import Context
from rollcast.agents.common.checksums import CHECKSUMS
from rollcast.agents.common.definitions import checksum


def test_the_checksums_are_those_of_the_definitions():
    """If this fails, every run of an edited agent takes the slower path through torch."""
    stale = {
        file: f"0x{checksum(file):08X}" for file in CHECKSUMS if checksum(file) != CHECKSUMS[file]
    }
    assert not stale, "Make the fused kernels match, and put these in agents/common/checksums.py"


@each_case
def test_a_fused_update_is_the_torch_one(case):
    fused = learner_of(agent_of(case))
    definition = learner_of(agent_of(case, fused=False))
    assert "kernels" in fused.update_path
    assert definition.update_path == "torch on cpu, since agent.fused is false"
    with numpy_noise():
        assert_same_learning(definition, fused, rollouts_of(case))


@each_case
def test_an_overridden_loss_that_calls_its_parent_changes_nothing(case):
    parent = type(agent_of(case))
    name = "loss" if hasattr(parent, "loss") else "critic_loss"
    child = type("Child", (parent,), {name: lambda *given: getattr(parent, name)(*given)})
    learner = learner_of(agent_of(case, child))
    assert learner.update_path == f"torch on cpu with fused layers, since Child defines {name}"
    with numpy_noise():
        assert_same_learning(learner, learner_of(agent_of(case)), rollouts_of(case))


@each_case
def test_the_kernels_act_as_the_torch_definition_does(case):
    agent = agent_of(case)
    parent = type(agent)
    in_torch = agent_of(case, type("Child", (parent,), {"act": lambda *x: parent.act(*x)}))
    assert agent.acting_network and not in_torch.acting_network
    learner = learner_of(agent)
    (rollout,) = rollouts_of(case, rounds=1)
    learner.update([rollout], 0)  # for the normalisers
    weights = learner.weights()
    rng = np.random.default_rng(0)
    weights["parameters"] += rng.normal(0, 0.02, len(weights["parameters"])).astype("f4")
    observation = rollout.observations()
    rows = len(observation[0])
    results = []
    for each in (agent, in_torch):
        policy = each.policy(load_backend(), weights)
        context = Context(None, np.ones(rows, int), np.zeros(rows))
        policy.act(observation, context)
        action, _ = policy.act(observation, context)  # with a recurrent state
        results.append([*action, *context.memory.values(), *policy.review(rollout).values()])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    "case", ["ppo masks", "ppo box normalized", "ppo lstm", "ppo multi-binary"]
)
def test_a_torch_policy_samples_by_its_stream_and_records_what_the_learner_finds(case):
    parent = type(agent_of(case))
    seen = {}

    def targets(self, nets, rollout):
        seen.update(now=rollout.log_prob, then=rollout.behavior_log_prob)
        return parent.targets(self, nets, rollout)

    child = type("Child", (parent,), {"act": lambda *x: parent.act(*x), "targets": targets})
    agent = agent_of(case, child, normalize_observations=False)
    learner = learner_of(agent)
    policy = agent.policy(load_backend(), learner.weights())
    before = torch.get_rng_state()
    first, again = (collect(CASES[case][1], ENVS, 8, 2, 1, policy)[1] for _ in range(2))
    np.testing.assert_array_equal(first.recorded["sample"], again.recorded["sample"])
    assert len(np.unique(first.recorded["sample"])) > 1
    learner.update([first], 0)
    np.testing.assert_allclose(seen["now"], seen["then"], atol=1e-5)
    assert torch.equal(torch.get_rng_state(), before)
