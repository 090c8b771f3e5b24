"""Dropout and batch statistics act where they are meant to, and nowhere else."""

import numpy as np
import pytest
from torch import nn
from whole_updates import agent_of, fingerprint, learn, learner_of, rollouts_of

REGULARIZED = "own_networks:Regularized"


def learned(agent, case):
    learner = learner_of(agent)
    history = learn(learner, rollouts_of(case, agent=agent))
    return learner, history


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo", "reinforce", "dqn", "sac"])
def test_batch_norm_and_dropout_train_are_saved_and_repeat(case):
    agent = agent_of(case, network=REGULARIZED)
    learners = [learner_of(agent_of(case, network=REGULARIZED)) for _ in range(3)]
    learners[2].trainer.noise_seed = 1
    rollouts = rollouts_of(case, agent=agent)
    for learner in learners:
        learn(learner, rollouts)
    assert fingerprint(learners[0]) == fingerprint(learners[1])
    drops_out = not np.array_equal(*(x.state()["parameters"] for x in learners[1:]))
    assert drops_out == (case not in ("ppo", "reinforce"))
    state = learners[0].state()
    means = {key: array for key, array in state.items() if key.endswith("running_mean")}
    assert len(means) == {"dqn": 2, "sac": 3}.get(case, 1)
    assert all(array.any() for array in means.values())
    weights = learners[0].weights()
    (acting,) = (key for key in weights if key.endswith("running_mean"))
    np.testing.assert_array_equal(weights[acting], means[acting])
    restored = learner_of(agent)
    restored.restore(state, 0)
    assert fingerprint(restored) == fingerprint(learners[0])


@pytest.mark.parametrize("fused", [True, False])
def test_ppos_ratio_is_one_until_the_weights_move(fused):
    agent = agent_of("ppo", network=REGULARIZED, lr=1e-12, clip=1e-4, fused=fused)
    for metrics in learned(agent, "ppo")[1]:
        assert metrics["train/clip_fraction"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("case", "settings"), [("dqn", {"double": True}), ("sac", {})])
def test_only_a_networks_own_loss_moves_its_statistics_and_not_for_a_target(case, settings):
    learner, _ = learned(agent_of(case, network=REGULARIZED, **settings), case)
    counts = {k: x for k, x in learner.state().items() if "batches" in k and "target" not in k}
    assert set(map(int, counts.values())) == {learner.trainer.updates}


def backbone(space, how):
    body = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, affine=how != "eval"))
    body.requires_grad_(how == "eval").train(how != "eval")
    return nn.Sequential(body, nn.LazyLinear(5))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["eval", "frozen"])
@pytest.mark.parametrize("case", ["ppo", "dqn"])
def test_a_backbone_that_is_frozen_or_in_evaluation_mode_keeps_its_statistics(case, how):
    own = agent_of(case, network=f"{__file__}:backbone", network_kwargs={"how": how})
    state = learned(own, case)[0].state()
    means = [x for key, x in state.items() if key.endswith("running_mean")]
    assert means
    assert not np.any(means)
