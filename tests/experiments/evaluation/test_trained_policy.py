"""A loaded policy's module, values and action probabilities."""

import numpy as np
import pytest
import torch
from processes import ENVS, EXAMPLES

from rollcast.experiments import load_policy
from rollcast.runtime.errors import RollcastError

SHORT = "training.steps=256", "agent.unroll=16", "agent.hidden=[8]", "agent.lr=0.01"
REPLAY = "agent.warmup_steps=64", "agent.minibatch=16", "agent.updates_per_step=0.1"
OBSERVATIONS = np.random.default_rng(0).normal(0, 1, (200, 4)).astype("f4")


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["agent.normalize_observations=true", "agent.network=own_networks:Regularized"]
)
def test_a_stochastic_policy_gives_its_module_values_and_probabilities(cli, setting):
    policy = load_policy(cli.train(*SHORT, setting).path)
    probabilities = policy.action_probabilities(OBSERVATIONS)
    greedy, _ = policy.predict(OBSERVATIONS, deterministic=True)
    assert probabilities.argmax(1).tolist() == greedy.tolist()
    sampled, _ = policy.predict(np.repeat(OBSERVATIONS[:1], 4000, 0))
    assert sampled.mean() == pytest.approx(probabilities[0, 1], abs=0.03)
    assert policy.values(OBSERVATIONS[0]) == pytest.approx(policy.values(OBSERVATIONS)[0], 1e-4)
    assert policy.values(OBSERVATIONS / 20).mean() > 0.2  # every step pays 1

    assert isinstance(policy.module, torch.nn.Module)
    observations = torch.tensor(OBSERVATIONS, requires_grad=True)
    distribution = policy.module(observations)
    np.testing.assert_allclose(distribution.probs.detach(), probabilities, atol=1e-6)
    distribution.probs[:, 0].sum().backward()
    assert observations.grad.any()
    assert set(policy.networks) == {"policy", "value"}


@pytest.mark.slow
def test_a_recurrent_policy_with_masks_takes_its_state(cli):
    recall = f"environment.id={ENVS}:Recall", "environment.kwargs.masked=info"
    policy = load_policy(cli.train(*SHORT, *recall, "agent.recurrent=gru").path)
    policy.observation_space.seed(0)
    observation = policy.observation_space.sample()
    mask = np.array([0, 1, 1, 0])
    _, state = policy.predict(observation, action_masks=mask)
    first, second = (policy.action_probabilities(observation, x, mask) for x in (None, state))
    assert first[[0, 3]].tolist() == [0, 0]
    assert abs(first - second).max() > 1e-4


def test_a_q_policy_gives_each_actions_value(cli):
    policy = load_policy(cli.train("agent=dqn", *SHORT, *REPLAY).path)
    greedy, _ = policy.predict(OBSERVATIONS, deterministic=True)
    assert policy.values(OBSERVATIONS).argmax(1).tolist() == greedy.tolist()
    assert policy.action_probabilities(OBSERVATIONS).tolist() == np.eye(2)[greedy].tolist()


def test_a_continuous_policy_has_values_and_no_probabilities(cli):
    policy = load_policy(cli.train("agent=sac", "environment=pendulum", *SHORT, *REPLAY).path)
    observations = OBSERVATIONS[:, :3]
    assert policy.values(observations).shape == (200,)
    greedy, _ = policy.predict(observations, deterministic=True)
    mode = policy.module(torch.tensor(observations)).mode.detach()
    np.testing.assert_allclose(2 * mode, greedy, atol=1e-5)
    with pytest.raises(RollcastError, match="no probabilities"):
        policy.action_probabilities(observations)


def test_an_agent_without_torch_says_what_it_lacks(cli):
    table = f"agent={EXAMPLES}/own_agent.py:QTable", "environment.id=FrozenLake-v1"
    policy = load_policy(cli.train(*table, "training.steps=256").path)
    with pytest.raises(RollcastError, match="QTable is not defined in torch"):
        policy.values(0)
