"""What a subclass can change, and what it is told when it errs."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from whole_updates import (
    agent_of,
    assert_same_learning,
    fingerprint,
    keyed_noise,
    learn,
    learner_of,
    rollouts_of,
)

from rollcast.agents import DQN, PPO, SAC, Reinforce, Schedule
from rollcast.runtime.errors import RollcastError

REGULARIZED = "own_networks:Regularized"


class WithPredictor(PPO):
    class Config(PPO.Config):
        bonus: float = 0.1
        bonus_schedule: Schedule = "linear"

    def networks(self):
        return super().networks() | {"predictor": nn.Linear(4, 1)}

    def loss(self, nets, batch):
        error = (nets["predictor"](batch.observation) - 1).square().mean()
        self.log("train/predictor_error", error)
        self.log("train/bonus", self.scheduled("bonus"))
        return super().loss(nets, batch) + self.scheduled("bonus") * error


def test_an_added_network_is_trained_and_saved_and_is_not_sent_to_the_actors():
    agent = agent_of("ppo", WithPredictor, lr=0.03)
    learner = learner_of(agent)
    plain = learner_of(agent_of("ppo"))
    assert len(learner.state()["parameters"]) == len(plain.state()["parameters"]) + 5
    np.testing.assert_array_equal(learner.weights()["parameters"], plain.weights()["parameters"])
    history = learn(learner, rollouts_of("ppo"))
    assert history[-1]["train/predictor_error"] < history[0]["train/predictor_error"] / 4
    assert history[1]["train/bonus"] == pytest.approx(0.1 * (1 - 24 / 200))


@pytest.mark.slow
def test_a_network_with_a_loss_of_its_own_has_its_own_optimiser():
    class Separate(PPO):
        networks = lambda self: PPO.networks(self) | {"predictor": nn.Linear(4, 1)}  # noqa: E731

        def predictor_loss(self, nets, batch):
            return 1000 * nets["predictor"](batch.observation).square().mean()

    learner = learner_of(agent_of("ppo", Separate))
    plain = learner_of(agent_of("ppo"))
    for each in (learner, plain):
        learn(each, rollouts_of("ppo"))
    state = learner.state()
    assert state["optimizer.predictor.mean"].shape == (5,)
    np.testing.assert_allclose(state["parameters"][:-5], plain.state()["parameters"], atol=1e-4)


class InParts(PPO):
    def policy_loss(self, nets, batch):
        return super().loss(nets, batch) / 2

    def value_loss(self, nets, batch):
        return super().loss(nets, batch) / 2

    def loss(self, nets, batch):
        return self.policy_loss(nets, batch) + self.value_loss(nets, batch)


class Nested(InParts):
    def loss(self, nets, batch):
        return self.total(nets, batch)

    def total(self, nets, batch):
        return sum(getattr(self, f"{name}_loss")(nets, batch) for name in nets)


class ThroughTheParent(InParts):
    def loss(self, nets, batch):
        return InParts.policy_loss(self, nets, batch) + super().value_loss(nets, batch)


@pytest.mark.slow
@pytest.mark.parametrize("agent_class", [InParts, Nested, ThroughTheParent])
def test_methods_that_the_loss_reaches_in_any_way_are_its_helpers(agent_class):
    learners = learner_of(agent_of("ppo", agent_class)), learner_of(agent_of("ppo"))
    for learner in learners:
        learn(learner, rollouts_of("ppo"))
    found, expected = (learner.state() for learner in learners)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5)
    resumed = learner_of(agent_of("ppo", agent_class))
    resumed.expect(found)
    resumed.restore(found, 0)
    assert fingerprint(resumed) == fingerprint(learners[0])


@pytest.mark.slow
def test_a_checkpoint_that_gave_a_helper_its_own_optimiser_goes_on_with_its_moments():
    class Apart(InParts):
        def loss(self, nets, batch):
            return self.policy_loss(nets, batch)

    apart = learner_of(agent_of("ppo", Apart))
    learn(apart, rollouts_of("ppo", 1))
    state = {name: array.copy() for name, array in apart.state().items()}
    squares = np.concatenate([state["optimizer.square"], state["optimizer.value.square"]])
    joined = learner_of(agent_of("ppo", Nested, epochs=1, minibatch=None))
    joined.expect(state)
    joined.restore(state, 24)
    assert learn(joined, rollouts_of("ppo", 1))[0]["train/n_updates"] == 10
    assert (joined.state()["optimizer.square"] >= 0.998 * squares).all()


@pytest.mark.slow
def test_an_encoder_that_the_actor_shares_is_trained_by_the_critics_loss():
    class Shared(SAC):
        def networks(self):
            nets = super().networks()
            nets["actor"].encoder.trunk.encoders[0] = nets["critic"].encoder.trunk.encoders[0]
            return nets

        def is_due(self, network, update):
            return False

    agent = agent_of("sac", Shared, network=REGULARIZED)
    learner = learner_of(agent)
    before = learner.weights()["parameters"]
    learn(learner, rollouts_of("sac", agent=agent))
    is_changed = learner.weights()["parameters"] != before
    assert is_changed[:47].all()  # the encoder comes first
    assert not is_changed[47:].any()


def test_an_encoder_that_a_subclass_freezes_reaches_the_actors():
    class Frozen(PPO):
        def networks(self):
            nets = super().networks()
            nets["policy"].encoder.requires_grad_(False)
            return nets

    agent = agent_of("ppo", Frozen, network=REGULARIZED)
    learner = learner_of(agent)
    (rollout,) = rollouts_of("ppo", rounds=1, agent=agent)
    observation = torch.from_numpy(rollout.frames[0][0])
    with torch.no_grad():
        policy = learner.trainer.nets["policy"](observation)
    expected = policy.log_prob(torch.from_numpy(rollout.recorded["sample"][0]))
    np.testing.assert_allclose(rollout.recorded["log_prob"][0], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
def test_replacing_a_parameters_data_is_the_same_as_changing_it_in_place(fused):
    def clamping(in_place):
        def loss(self, nets, batch):
            for x in nets["policy"].parameters():
                x.data = x.data.clamp_(-0.1, 0.1) if in_place else x.data.clamp(-0.1, 0.1)
            return PPO.loss(self, nets, batch)

        return learner_of(agent_of("ppo", type("Clamping", (PPO,), {"loss": loss}), fused=fused))

    assert_same_learning(clamping(False), clamping(True), rollouts_of("ppo"))


@pytest.mark.slow
def test_built_in_networks_can_be_initialised_and_copied():
    class Usual(PPO):
        def networks(self):
            nets = super().networks()
            for module in nets["policy"].modules():
                if isinstance(module, nn.Conv2d | nn.Linear):
                    nn.init.orthogonal_(module.weight)
            return nets

        def targets(self, nets, rollout):
            self.old = copy.deepcopy(nets["policy"])
            return super().targets(nets, rollout)

        def loss(self, nets, batch):
            drift = self.old(batch.observation).probs - nets["policy"](batch.observation).probs
            self.log("drift", drift.abs())
            return super().loss(nets, batch)

    (metrics,) = learn(learner_of(agent_of("ppo images", Usual)), rollouts_of("ppo images", 1))
    assert metrics["drift"] > 1e-5


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda self, nets, x: nets["value"](x), "network 'value'.* acts_with"),
        (lambda self, nets, x: self.steps, r"self\.steps works only in the learner"),
    ],
)
def test_what_an_actor_lacks_is_explained(act, message):
    with pytest.raises(RollcastError, match=message):
        rollouts_of("ppo", agent=agent_of("ppo", type("Mine", (PPO,), {"act": act})))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo", "ppo lstm", "reinforce", "dqn masks", "td3"])
def test_rewards_replace_each_steps_own(case):
    """The agent shapes its rewards, and its parent is given rollouts that were shaped alike."""
    parent = type(agent_of(case))

    def rewards(self, nets, batch):
        return 2 * batch.reward - 3 * batch.terminated + 0.5

    learner = learner_of(agent_of(case, type("Shaped", (parent,), {"rewards": rewards})))
    reference = learner_of(agent_of(case, fused=False))
    update = reference.update

    def update_shaped(rollouts, steps):
        (rollout,) = rollouts
        shaped = (2 * rollout.reward - 3 * rollout.terminated + 0.5).astype("f4")
        return update([type(rollout)(**vars(rollout) | {"reward": shaped})], steps)

    reference.update = update_shaped
    with keyed_noise():
        assert_same_learning(learner, reference, rollouts_of(case))


def test_the_next_observation_is_what_a_step_led_to_before_any_reset():
    seen = []

    class Watching(PPO):
        def targets(self, nets, rollout):
            seen.append(rollout.next_observation.unflatten(0, rollout.reward.shape))
            return super().targets(nets, rollout)

    rollout = rollouts_of("ppo")[1]
    learner_of(agent_of("ppo", Watching)).update([rollout], 0)
    expected = rollout.frames[0][1:].copy()
    assert rollout.ended.any()
    expected[rollout.ended] = rollout.final_frames[0]
    np.testing.assert_array_equal(seen[0], expected)


def test_a_changed_acting_network_is_the_one_that_acts():
    class Normed(DQN):
        def networks(self):
            nets = super().networks()
            nets["q"].heads[0].layers[1] = nn.LayerNorm(16)
            return nets

    agent = agent_of("dqn", Normed)
    eager = learner_of(agent_of("dqn", Normed, fused=False))
    assert_same_learning(learner_of(agent), eager, rollouts_of("dqn", agent=agent))


@pytest.mark.parametrize("case", ["ppo", "ppo images"])
def test_a_compiled_loss_follows_a_changed_observation_and_a_gradient_of_a_gradient(case):
    class Smooth(PPO):
        def loss(self, nets, batch):
            observation = (0.5 * batch.observation).requires_grad_()
            value = nets["value"](observation)
            (slope,) = torch.autograd.grad(value.sum(), observation, create_graph=True)
            batch.observation.mul_(0.9)
            return super().loss(nets, batch) + 10 * slope.square().sum()

    eager = learner_of(agent_of(case, Smooth, fused=False))
    assert_same_learning(learner_of(agent_of(case, Smooth)), eager, rollouts_of(case, rounds=2))


def scaled(self, nets, batch):
    return PPO.loss(self, nets, batch).square() + nets["value"](batch.observation).mean()


def reweighted(self, nets, batch):
    return PPO.loss(self, nets, batch.replace(advantage=batch.advantage.clamp(min=0)))


def through_the_target(self, nets, batch):
    return PPO.loss(self, nets, batch.replace(target=0.5 * nets["value"](batch.observation) + 1))


def penalized(self, nets, batch):
    loss = PPO.loss(self, nets, batch)
    slopes = torch.autograd.grad(loss, list(nets["value"].parameters()), create_graph=True)
    return loss + sum(slope.square().sum() for slope in slopes)


def hooked(self, nets, batch):
    with nets["value"].register_forward_hook(lambda module, given, value: 3 * value):
        return PPO.loss(self, nets, batch)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [scaled, reweighted, penalized, through_the_target, hooked])
def test_whatever_is_done_around_a_parents_loss_is_compiled(loss, caplog):
    child = type("Child", (PPO,), {"loss": loss})
    learner = learner_of(agent_of("ppo", child))
    eager = learner_of(agent_of("ppo", child, fused=False))
    assert_same_learning(learner, eager, rollouts_of("ppo", rounds=2))
    assert not caplog.text


@pytest.mark.slow
def test_a_replaced_observation_keeps_its_mask():
    class Augmented(DQN):
        def loss(self, nets, batch):
            copied = {key: x.clone() for key, x in batch.observation.items()}
            with pytest.raises(RollcastError, match=r"batch\.replace\(observation="):
                nets["q"](copied)
            return super().loss(nets, batch.replace(observation=copied))

    learner = learner_of(agent_of("dqn masks", Augmented))
    assert_same_learning(learner, learner_of(agent_of("dqn masks")), rollouts_of("dqn masks"))


def test_sacs_temperature_learns_under_another_actor_loss():
    class Greedy(SAC):
        def actor_loss(self, nets, batch):
            return -self.values(nets, batch.observation).mean()

    learner = learner_of(agent_of("sac", Greedy))
    learn(learner, rollouts_of("sac"))
    assert learner.state()["parameters"][-1] < np.log(0.5) - 0.01


@pytest.mark.parametrize(
    ("parent", "methods", "message"),
    [
        (PPO, {"loss": lambda self, nets, batch: None}, "loss must return a tensor .* gave None"),
        (PPO, {"loss": lambda s, nets, b: nets["value"](b.observation)}, r"the shape \(10,\)"),
        (PPO, {"loss": lambda self, nets, batch: batch.reward.mean()}, "does not depend on any"),
        (PPO, {"rewards": lambda s, n, batch: batch.reward[:, None]}, r"\[24, 1\].*shape \[24\]"),
        (Reinforce, {"rewards": lambda self, nets, batch: 1.0}, "rewards gave a float"),
        (PPO, {"targets": lambda s, n, x: {"a": x.reward.flatten()}}, r"shape \[8, 3\]"),
        (PPO, {"networks": lambda self: [nn.Linear(1, 1)]}, "must return a dict"),
        (PPO, {"networks": lambda self: {"mine": nn.Linear(1, 1)}}, "names from its networks"),
        (PPO, {"networks": lambda s: PPO.networks(s) | {"x": nn.LazyLinear(1)}}, "'x' .* lazy"),
        (PPO, {"actor_loss": lambda *given: None}, "trains the network named 'actor'"),
        (PPO, {"rewards": lambda s, n, b: n["value"].requires_grad_(False) and b.reward}, "frozen"),
        (SAC, {"loss": lambda *given: None}, "either `loss` or `critic_loss`"),
        (DQN, {"set_priorities": lambda self, errors: None}, r"Call self\.set_priorities"),
    ],
)
def test_a_mistake_in_a_subclass_is_explained(parent, methods, message):
    case = parent.__name__.lower()
    settings = {"prioritized": True} if parent is DQN else {}
    rollouts = rollouts_of(case)
    with pytest.raises(RollcastError, match=message):
        agent = agent_of(case, type("Mine", (parent,), methods), **settings)
        learn(learner_of(agent), rollouts)


def test_a_batch_lists_what_it_has():
    mine = type("Mine", (PPO,), {"loss": lambda self, nets, batch: batch.advantages})
    with pytest.raises(AttributeError, match=r"no 'advantages'\. It has action, advantage, "):
        learn(learner_of(agent_of("ppo", mine)), rollouts_of("ppo"))
