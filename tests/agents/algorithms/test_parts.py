"""The maths of TQC, CrossQ, Rainbow, PQN and discrete SAC, against answers reached another way."""

import ast
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT
from rollouts import agent_for, play_and_learn, recipe
from whole_updates import CARTPOLE, PENDULUM, agent_of, learn, learner_of, rollouts_of

from rollcast import agents
from rollcast.agents import Batch, Rainbow
from rollcast.agents.crossq import BatchRenorm
from rollcast.agents.rainbow import project
from rollcast.agents.tqc import quantile_loss
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError

seeds = st.integers(0, 2**32)


@pytest.mark.parametrize(
    "name", ["tqc", "crossq", "rainbow", "pqn", "td7", "distill", "offline/bc", "offline/iql"]
)
def test_an_agent_uses_only_the_public_interface(name):
    source = (ROOT / f"agents/{name}.py").read_text()
    nodes = list(ast.walk(ast.parse(source)))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rollcast"):
            assert node.module == "rollcast.agents"
            assert {alias.name for alias in node.names} <= set(agents.__all__)
    own = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    attributes = [x for x in nodes if isinstance(x, ast.Attribute) and x.attr.startswith("_")]
    own |= {x.attr for x in attributes if isinstance(x.ctx, ast.Store)}
    assert {x.attr for x in attributes} <= own


@given(seeds)
def test_the_quantile_loss_is_the_papers_sum(seed):
    rng = np.random.default_rng(seed)
    quantiles = rng.normal(0, 2, (2, 3, 4))
    target = rng.normal(0, 2, (3, 5))
    expected = np.zeros(3)
    for critic, row, m, i in np.ndindex(2, 3, 4, 5):
        error = target[row, i] - quantiles[critic, row, m]
        huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
        expected[row] += abs((2 * m + 1) / 8 - (error < 0)) * huber / 40
    np.testing.assert_allclose(
        quantile_loss(*map(torch.tensor, (quantiles, target))), expected, 1e-5
    )


def test_tqc_leaves_the_highest_quantiles_out_of_its_target():
    agent = agent_for(PENDULUM, "tqc", quantiles=3, dropped_quantiles=1, temperature=1e-9)
    trainer = learner_of(agent).trainer
    nets = trainer.nets | {
        "critic": lambda *_: torch.zeros(2, 1, 3),
        "target_critic": lambda *_: torch.tensor([[[1.0, 2, 3]], [[90, 6, 50]]]),
    }
    seen = torch.zeros(1, 3)
    ones = torch.ones(1)
    steps = {"observation": seen, "next_observation": seen, "action": None}
    with trainer.round(0, {}):
        agent.critic_loss(nets, Batch({}, **steps, reward=ones, discount=ones / 2, weight=ones))
    assert trainer.errors.item() == pytest.approx(-(1 + (1 + 2 + 3 + 6) / 4 / 2))


def test_batch_renorm_trains_on_the_running_statistics_after_its_warm_up():
    layer = BatchRenorm(3, warmup=1)
    x = 1.5 * torch.randn(64, 3, generator=torch.Generator().manual_seed(0)) + 1
    np.testing.assert_allclose(layer(x).mean(0).detach(), 0, atol=1e-5)
    np.testing.assert_allclose(layer.mean, 0.01 * x.mean(0), atol=1e-6)
    running = layer.eval()(x).detach()
    assert running.mean() > 0.5
    np.testing.assert_allclose(layer.train()(x).detach(), running, atol=1e-5)


@pytest.mark.slow
def test_crossq_has_no_targets_and_only_its_critics_loss_moves_their_statistics():
    agent = agent_for(PENDULUM, "crossq", critic_hidden=[4], warmup_steps=0, minibatch=8)
    learner, metrics = play_and_learn(agent, PENDULUM)
    state = learner.state()
    assert "target" not in state
    assert state["buffers.critic.heads.0.0.batches"] == metrics["train/n_updates"] == 12
    assert state["optimizer.actor.steps"] == 4


def test_a_return_between_two_atoms_is_shared_by_them():
    returns = torch.tensor([[-9, 0.5, 2.0]])
    projected = project(returns, torch.tensor([[0.2, 0.4, 0.4]]), -2, 2)
    np.testing.assert_allclose(projected, [[0.2, 0.3, 0.1 + 0.4]])


@given(seeds, st.integers(2, 20))
def test_projection_keeps_the_mass_and_the_mean(seed, atoms):
    rng = np.random.default_rng(seed)
    returns = torch.tensor(rng.integers(-12, 20, (4, atoms)) / 2)  # many are exactly on an atom
    probs = torch.tensor(rng.dirichlet(np.ones(atoms), 4))
    projected = project(returns, probs, -3, 7)
    assert projected.min() >= -1e-12
    np.testing.assert_allclose(projected.sum(1), 1)
    mean = projected @ torch.linspace(-3, 7, atoms, dtype=torch.float64)
    np.testing.assert_allclose(mean, (probs * returns.clamp(-3, 7)).sum(1), atol=1e-9)


@pytest.mark.parametrize("noisy", [True, False])
def test_rainbow_explores_by_noise_or_by_epsilon_and_not_when_greedy(noisy):
    agent = agent_for(CARTPOLE, "rainbow", noisy=noisy, schedule_steps=1000, initial_noise=5)
    nets = learner_of(agent).trainer.nets
    torch.manual_seed(0)
    seen = torch.randn(1, 4)
    assert len({agent.act(nets, seen).sample().item() for _ in range(40)}) == 1 + noisy
    assert len({agent.act(nets, seen).mode.item() for _ in range(10)}) == 1
    assert agent.epsilon(0) == (0 if noisy else 1)


@pytest.mark.slow
@pytest.mark.parametrize("normalized", [False, True])
def test_rainbow_says_when_returns_leave_its_atoms_and_normalised_ones_do_not(normalized, caplog):
    agent = agent_of("dqn", Rainbow, normalize_rewards=normalized, lr=0.02, gamma=0.5)
    rollouts = [replace(x, reward=x.reward * 50) for x in rollouts_of("dqn", 6, agent)]
    clipped = learn(learner_of(agent), rollouts)[-1]["train/clipped_returns"]
    assert clipped == (0 if normalized else 1)
    assert caplog.text.count("Returns fall outside the atoms") == (not normalized)


def test_pqns_targets_are_pengs_q_lambda_returns():
    agent = agent_for(CARTPOLE, "pqn", gamma=0.5, q_lambda=0.25, schedule_steps=1000)
    trainer = learner_of(agent).trainer
    never = torch.zeros(3, 1, dtype=torch.bool)
    rollout = Batch(
        {},
        reward=torch.tensor([[1.0], [2], [4]]),
        value=torch.tensor([[99.0], [8], [16]]),
        next_value=torch.tensor([[8.0], [16], [32]]),
        terminated=never,
        truncated=never,
    )
    with trainer.round(50, {}):
        target = agent.targets(trainer.nets, rollout)["target"]
    last = 4 + 32 / 2
    middle = 2 + (0.75 * 16 + 0.25 * last) / 2
    assert target.flatten().tolist() == [1 + (0.75 * 8 + 0.25 * middle) / 2, middle, last]
    probs = agent.act(trainer.nets, torch.zeros(1, 4)).probs
    assert probs.min().item() == pytest.approx((0.99 + 0.05) / 2 / 2)  # half-way down


@pytest.mark.slow
def test_discrete_sac_aims_for_a_share_of_the_entropy_that_a_mask_allows():
    masking = recipe("Recall", masked="info")
    agent = agent_for(masking, "sac", warmup_steps=0, minibatch=8, temperature=math.e)
    learner, _ = play_and_learn(agent, masking)
    trainer = learner.trainer
    allowed = torch.tensor([[[1, 1, 0, 0]], [[1, 0, 0, 0]]])
    seen = trainer.preprocess([torch.zeros(2, 1, dtype=int), torch.zeros(2, 1, 1), allowed])
    loss = agent.temperature_loss(trainer.nets, Batch({}, observation=seen, entropy=0))
    assert (loss / trainer.nets["temperature"]().log()).item() == pytest.approx(
        -0.3 * math.log(2) / 2
    )


@pytest.mark.parametrize("name", ["rainbow", "pqn"])
def test_an_agent_that_cannot_score_described_actions_says_so(name):
    with pytest.raises(RollcastError, match=r"cannot score actions.*Use ppo"):
        learner_of(agent_for(Recipe("TetrisSim-v0"), name))
