"""TD7's updates, against arithmetic and the paper's equations, and its policy checkpoints."""

import math
from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from processes import ENVS
from rollouts import alone
from torch import tensor
from torch.nn.functional import elu, relu
from whole_updates import agent_of, learn, learner_of, rollouts_of

from rollcast.agents import TD7, Batch, Rank, Rollout
from rollcast.agents.data.assessment import Assessment, kept_in
from rollcast.agents.training.from_replay import ReplayLearner
from rollcast.experiments import load_policy
from rollcast.learner.collective import SingleRank
from rollcast.proto.description import Description


def trainer_of(observations, actions, **settings):
    boxes = spaces.Box(-9, 9, (observations,)), spaces.Box(-1, 1, (actions,))
    agent = TD7(TD7.Config(name="", buffer_size=99, **settings), Description("", *boxes))
    return agent.learner(alone()).trainer


def update(trainer, batch):
    """Take the next update on this batch. Return its metrics and its errors."""

    def work(losses, moves_targets, given):
        trainer.minimize(Batch({}, **batch), losses, given["rate"] if moves_targets else None)
        given["errors"].copy_(trainer.errors)

    errors = torch.zeros(1, len(batch["reward"]))
    with trainer.round(0, {}):
        steps, rates = trainer.plan(1, work)
        trainer.run(steps, {"rate": torch.from_numpy(rates), "errors": errors})
        return trainer.finish_round(), errors[0]


def test_its_losses_by_hand(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 5))
    trainer = trainer_of(1, 1, hidden=[], embedding_size=1, bias=False, lr=1e-20, policy_delay=1)
    # With one feature, AvgL1Norm gives the sign. So each z^s is that of x, or its opposite.
    weights = {
        "encoder": [1, 2, 1],  # z^sa = 2 z^s + a
        "fixed_encoder": [1, 1, 2],  # z^s + 2a
        "fixed_target_encoder": [-1, 1, 1],  # z^s + a
        "actor": [1, 0, math.atanh(0.5)],  # z^s / 2
        "target_actor": [1, 0, math.atanh(0.25)],  # z^s / 4
        # Each projection is the sign p of x. Then come the weights of p, z^sa and z^s.
        "critic": [1, 0, 1, 0, 1, 1, 0, 0, 2, 1],  # p + z^sa, and 2 z^sa + z^s
        "target_critic": [1, 0, 1, 0, 4, 4, 0, 9, 0, 0],  # 4p + 4 z^sa, and 9p
    }
    for name, numbers in weights.items():
        for parameter in trainer.nets[name].parameters():
            parameter.data.copy_(tensor([[numbers.pop(0) for _ in range(parameter.numel())]]))
    trainer.nets["target_critic"].seen[:] = tensor([-4.0, 8.0])
    batch = {
        "observation": tensor([[2.0], [-3.0]]),
        "action": tensor([[0.5], [1.0]]),
        "reward": tensor([3.0, 2.5]),
        "discount": tensor([0.5, 0.5]),
        "next_observation": tensor([[4.0], [-1.0]]),
    }
    update(trainer, batch)
    metrics, errors = update(trainer, batch)  # which is the compiled program's alone
    # It predicts 2.5 and -1, for next embeddings of 1 and -1.
    assert metrics["train/encoder_loss"] == pytest.approx(1.5**2 / 2)
    # The noise of 1 is clipped to 0.5, so the next actions are 0.25 and 0.75, and their z^sa -0.75
    # and 1.75. The lower values are 4 - 3 and -9, which is clipped to -4.
    assert trainer.nets["critic"].seen.tolist() == pytest.approx([2.5 - 4 / 2, 3 + 1 / 2])
    # The z^sa are 2 and 1. The first critic gives 3 and 0, and the second 5 and 1.
    first, second = (0.5**2 / 2 + 0.5**2 / 2) / 2, ((1.5 - 0.5) + 0.5**2 / 2) / 2
    assert metrics["train/critic_loss"] == pytest.approx(first + second)
    assert errors.tolist() == pytest.approx([1.5, 1])
    # Where both x are positive, the actor's z^sa is 2, and the critics give 3 and 5.
    batch["observation"].abs_()
    assert update(trainer, batch)[0]["train/actor_loss"] == pytest.approx(-4)


class Paper:
    """The paper's equations, with each layer whole and torch's own Adam."""

    def __init__(self, nets):
        self.nets = {name: deepcopy(nets[name]) for name in ("encoder", "actor", "critic")}
        self.adam = {k: torch.optim.Adam(x.parameters(), 1e-2) for k, x in self.nets.items()}
        self.past = deepcopy(self.nets)
        self.older_encoder = self.past["encoder"]
        self.targets = []
        self.bounds = 0, 0

    def mlp(self, layers, activation, *inputs):
        weight = torch.cat([part.weight for part in layers.parts], 1)
        x = torch.cat(inputs, 1) @ weight.T + layers.parts[0].bias
        return layers.rest[3](activation(layers.rest[1](activation(x))))

    def norm(self, x):
        return x * x.shape[1] / x.norm(p=1, dim=1, keepdim=True)

    def f(self, encoder, s):
        return self.norm(self.mlp(encoder.embed.layers, elu, s))

    def pi(self, actor, encoder, s):
        return self.mlp(actor.layers, relu, self.norm(actor.project(s)), self.f(encoder, s)).tanh()

    def q(self, critic, encoder, s, a):
        z = self.f(encoder, s)
        embeddings = self.mlp(encoder.predict, elu, z, a), z
        own = (self.norm(layer(torch.cat([s, a], 1))) for layer in critic.projections)
        return [self.mlp(x, elu, next(own), *embeddings)[:, 0] for x in critic.heads]

    def descend(self, name, loss):
        self.adam[name].zero_grad()
        loss.backward()
        self.adam[name].step()

    def update(self, number, s, a, r, discount, later):
        encoder, actor, critic = self.nets.values()
        fixed, past_actor, past_critic = self.past.values()
        error = self.mlp(encoder.predict, elu, self.f(encoder, s), a)
        self.descend("encoder", ((error - self.f(encoder, later).detach()) ** 2).mean())
        next_action = (self.pi(past_actor, self.older_encoder, later) + 0.2).clip(-1, 1)
        value = torch.minimum(*self.q(past_critic, self.older_encoder, later, next_action))
        y = (r + discount * value.clip(*self.bounds)).detach()
        self.targets += y.tolist()
        errors = [abs(q - y) for q in self.q(critic, fixed, s, a)]
        self.descend("critic", sum(torch.where(x < 1, x**2 / 2, x).mean() for x in errors))
        if number % 2 == 0:
            values = self.q(critic, fixed, s, self.pi(actor, fixed, s))
            self.descend("actor", -sum(values).mean() / 2)
        if number % 3 == 0:
            self.older_encoder = fixed
            self.past = deepcopy(self.nets)
            self.bounds = min(self.targets), max(self.targets)
        return torch.maximum(*errors).clip(min=1)


@pytest.mark.slow
def test_its_compiled_updates_follow_the_papers_through_several_copies(monkeypatch, caplog):
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    trainer = trainer_of(3, 2, hidden=[7, 6], embedding_size=5, lr=1e-2, target_every=3)
    paper = Paper(trainer.nets)
    generator = torch.Generator().manual_seed(0)
    shapes = {"observation": (3,), "action": (2,), "reward": (), "discount": ()}
    batch = {k: torch.zeros(16, *x) for k, x in (shapes | {"next_observation": (3,)}).items()}
    for number in range(1, 17):
        for values in batch.values():
            values.uniform_(-1, 1, generator=generator)
        batch["reward"].add_(2)
        batch["discount"].abs_()
        errors = update(trainer, batch)[1]
        torch.testing.assert_close(errors, paper.update(number, *batch.values()), rtol=0, atol=1e-3)
    assert "eager" not in caplog.text
    seen = batch["observation"]
    expected = paper.pi(paper.nets["actor"], paper.past["encoder"], seen)
    torch.testing.assert_close(trainer._agent.act(trainer.nets, seen), expected, rtol=0, atol=1e-3)


class Judged:
    """An assessment of policies that are numbered by the round in which they were the latest."""

    def __init__(self, envs=1, lag=0):
        self.round = 0
        self.age = np.zeros(envs, int)
        rank = Rank(None, SingleRank(), 0, envs, lag=lag)
        self.assessment = Assessment(lambda: {"number": np.array([self.round])}, rank, 1)

    def play(self, *rewards, wanted=1, ended=True):
        """Take one step. Return the policy that acts next, and the one that is kept."""
        self.round += 1
        ended = np.broadcast_to(ended, (1, len(rewards)))
        ages = np.stack([self.age, (self.age + 1) * ~ended[0]])
        self.age = ages[1]
        self.assessment.add([Rollout(0, 0, (), ages, np.array([rewards]), ended, ended, (), {})])
        self.assessment.judge(wanted)
        kept = kept_in(self.assessment.state()).get("number", [None])[0]
        return self.assessment.acting_weights()["number"][0], kept


def test_a_policy_is_kept_only_if_its_whole_episode_is_the_best_so_far():
    play = Judged().play
    assert play(99, wanted=0) == (1, None)  # the warm-up
    assert play(99) == (2, None)
    assert play(2, ended=False) == (2, None)
    assert play(3) == (4, 2)
    assert play(4) == (5, 2)
    assert play(5) == (6, 5)


def test_a_long_assessment_goes_by_the_worst_episode_and_ends_at_a_bad_one():
    play = Judged().play
    play(0)
    assert play(-10, wanted=3) == (2, 1)  # and the return to beat is eased to -11
    assert [play(x, wanted=3) for x in (50, -10.5, 50)] == [(2, 1), (2, 1), (5, 2)]
    assert [play(x, wanted=3) for x in (90, -10.6)] == [(5, 2), (7, 2)]


def test_episodes_that_an_earlier_policy_played_do_not_count():
    play = Judged(lag=1).play
    play(0)
    assert [play(x) for x in (99, 1, 99, 0)] == [(1, None), (3, 1), (3, 1), (5, 1)]
    play = Judged().play
    play(99, ended=False)
    assert [play(x) for x in (0, 1)] == [(1, None), (3, 1)]


def test_several_environments_follow_the_learner_until_each_can_play_a_whole_episode():
    play = Judged(envs=2).play
    assert [play(1, 1) for _ in range(2)] == [(1, None), (2, None)]
    play(1, 1, wanted=2)
    assert [play(1, 1, wanted=2, ended=[True, False]) for _ in range(2)] == [(3, None)] * 2
    assert play(1, 1, wanted=2) == (6, 3)


def test_an_episode_that_never_ends_is_judged_in_pieces(monkeypatch):
    monkeypatch.setattr("rollcast.agents.data.assessment._LONGEST_EPISODE", 2)
    play = Judged().play
    assert [play(x, ended=False) for x in (0, 0, 1, 1, 0, 0)][3:] == [(4, 1), (4, 1), (6, 1)]


SMALL = (
    *("agent=td7", f"environment.id={ENVS.with_name('worsening.py')}:Worsening"),
    *("environment.max_episode_steps=20", "agent.unroll=2", "agent.warmup_steps=20"),
    *("agent.hidden=[8]", "agent.embedding_size=4", "agent.minibatch=8", "agent.lr=1e-2"),
    *("agent.target_every=10", "agent.normalize_observations=true"),
)


@pytest.mark.slow
def test_the_kept_policy_is_the_one_that_is_tested_loaded_and_exported(cli):
    seen = np.ones((1, 1), "f4")
    untrained = load_policy(cli.train(*SMALL, "training.steps=20").path)
    first = untrained.predict(seen, deterministic=True)[0].item()
    run = cli.train(*SMALL, "training.steps=200")
    policy = load_policy(run.path)
    assert policy.predict(seen, deterministic=True)[0].item() == first
    assert policy.module(torch.ones(1, 1)).item() == pytest.approx(first, abs=1e-6)
    cli.run("rollcast", "export", run.path, run.path / "policy.onnx")
    exported = onnxruntime.InferenceSession(run.path / "policy.onnx")
    assert exported.run(None, {"observation": seen})[0].item() == pytest.approx(first, abs=1e-6)
    latest = load_policy(
        cli.train(*SMALL, "training.steps=200", "agent.assessment_episodes=0").path
    )
    assert abs(latest.predict(seen, deterministic=True)[0].item() - first) > 0.1


@pytest.mark.slow
def test_a_trial_of_the_target_return_is_played_by_the_kept_policy(cli, monkeypatch):
    """The kept policy acts at about 0, and the latest near 1."""
    actions = []
    observe = ReplayLearner.observe

    def spy(self, rollouts, steps):
        actions.append(rollouts[0].recorded["action"].mean())
        observe(self, rollouts, steps)

    monkeypatch.setattr(ReplayLearner, "observe", spy)
    words = "environment.max_episode_steps=2", "agent.noise_std=0", "training.target_return=-1e6"
    run = cli.train(*SMALL, *words, "training.steps=999")
    assert run.summary["stop_reason"] == "target_return"
    kept = load_policy(run.path).predict(np.ones(1), deterministic=True)[0].item()
    assert abs(actions[0] - kept) > 0.1
    np.testing.assert_allclose(actions[2:], kept, atol=1e-6)


def test_two_ranks_keep_one_policy_and_one_range_of_values(shell):
    """A checkpoint is saved only if the ranks hold the same state."""
    words = "layout.ranks=2", "layout.envs=inline", "agent.quick_assessment_updates=0"
    run = shell.train(*SMALL, *words, "agent.assessment_episodes=2", "training.steps=200")
    assert "environments 2 in 2 groups" in run.output and "eager" not in run.output
    assert float(run.progress[-1]["train/kept_return"]) > -400  # from an early episode
    low, high = run.checkpoint.state["buffers.critic.seen"]
    assert low < -20 < high < 0


@pytest.mark.slow
def test_a_new_step_gets_the_largest_priority_that_is_still_stored():
    rollouts = rollouts_of("td7")
    learner = learner_of(agent_of("td7", target_every=1))
    learn(learner, rollouts[:1])
    learner.priorities.update(learner.replay.filled_slots(0)[:1], np.array([1e9]))
    learn(learner, rollouts[1:], rollouts[0].steps)
    assert 1 <= learner.experience(0)["largest_priority"][0] < 100
