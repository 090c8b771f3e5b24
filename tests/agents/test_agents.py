"""Every agent on every kind of space, in the test's own process."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from bandit import bandit_recipe, greedy_reward, train
from envs import SPACES
from gymnasium import spaces
from processes import EXAMPLES
from rollouts import agent_for, alone, collect, play_and_learn, recipe
from whole_updates import NORMALIZED, learn

from rollcast.accel.devices import load_backend
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents import Context
from rollcast.agents.acting.step import new_module, to_action
from rollcast.agents.bases.registry import make_agent
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError

ON_POLICY = ["a2c", "impala", "ppo", "reinforce"]
Q = ["apex", "dqn"]
CONTINUOUS = ["ddpg", "sac", "td3"]
RESIDUAL = f"{EXAMPLES}/own_network.py:Residual"


def small_settings(name):
    if name == "reinforce":
        return {"unroll": 8, "episodes_per_update": 1}
    if name in [*ON_POLICY, "pqn"]:
        return {"unroll": 8}
    return {"unroll": 8, "warmup_steps": 40, "minibatch": 4, "buffer_size": 99, "hidden": [8]}


def update_twice(environment, name, **settings):
    agent = agent_for(environment, name, **small_settings(name), **settings)
    before = agent.learner(alone()).state()["parameters"]
    learner, metrics = play_and_learn(agent, environment, rounds=2)
    after = learner.state()["parameters"]
    assert np.isfinite(after).all()
    assert metrics["train/n_updates"] > 0
    return agent, before, after


POLICY_GRADIENT = {"unroll": 4, "entropy_coef": 0.05}
REPLAY = {"unroll": 8, "buffer_size": 2000, "warmup_steps": 0, "updates_per_step": 0.25}
Q_LEARNING = REPLAY | {"minibatch": 32, "hidden": [32], "warmup_steps": 128}
ACTOR_CRITIC = REPLAY | {
    "minibatch": 16,
    "hidden": [64],
    "noise_std": 1.0,
    "critic_warmup_steps": 512,
}
BANDIT_RUNS = {  # rounds, and settings
    "a2c": (20, POLICY_GRADIENT | {"optimizer": "adam"}),
    "impala": (20, POLICY_GRADIENT),
    "ppo": (8, POLICY_GRADIENT | {"epochs": 4}),
    "reinforce": (20, POLICY_GRADIENT),
    "apex": (3, Q_LEARNING),
    "dqn": (3, Q_LEARNING),
    "ddpg": (10, ACTOR_CRITIC),
    "sac": (10, ACTOR_CRITIC | {"temperature": 0.02}),
    "td3": (10, ACTOR_CRITIC),
}


def solve_bandit(name, observes, seed=0):
    """Return the trained agent's mean reward, and its parameters before and after training."""
    bandit = bandit_recipe(observes, takes="box" if name in CONTINUOUS else "discrete")
    rounds, settings = BANDIT_RUNS[name]
    lr = 2e-3
    if observes == "discrete":  # with no CNN, a network needs larger steps
        lr = 2e-2 if name in CONTINUOUS else 5e-3
    if name in CONTINUOUS:  # an actor that outruns its critic saturates its tanh, and is stuck
        settings = settings | {"network_lr": {"actor": 2e-3 if observes == "discrete" else 1e-4}}
    agent = agent_for(bandit, name, lr=lr, **settings)
    before = agent.learner(alone(seed=seed)).state()["parameters"]
    learner, metrics = train(agent, bandit, rounds, seed)
    assert metrics["train/n_updates"] > 0
    return greedy_reward(agent, learner, bandit), before, learner.state()["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize("observes", ["tree", "image", "discrete"])
@pytest.mark.parametrize("name", BANDIT_RUNS)
def test_every_agent_learns_from_images_trees_and_categories(name, observes):
    reward, before, after = solve_bandit(name, observes)
    assert reward > 0.75  # the best is 1, and ignoring the observation gives 1/3
    assert np.isfinite(after).all()
    assert (before[:500] != after[:500]).any()  # the gradient reaches the first layer


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ON_POLICY, *Q, "pqn", "rainbow", "sac"])
@pytest.mark.parametrize(
    "masking",
    [
        recipe("Recall", masked="observation"),
        recipe("Recall", masked="info"),
        recipe("recalls", mode="SameStep"),
        recipe("recalls", mode="Disabled"),
    ],
    ids=["observation", "info", "native info", "native info reset by mask"],
)
def test_no_agent_takes_a_forbidden_action(masking, name):
    agent, _, _ = update_twice(masking, name)  # the environment raises if one does
    assert agent.description.mask_leaf is not None


def test_a_q_target_never_bootstraps_from_a_forbidden_action():
    agent = agent_for(recipe("Recall", masked="info"), "dqn", hidden=[], huber_delta=100)
    trainer = agent.learner(alone()).trainer
    trainer.state()["parameters"][:] = 0
    trainer.state()["target"][:] = 0
    trainer.state()["target"][-4:] = 1, 2, 3, 4
    masks = torch.tensor([[[1, 1, 0, 0]], [[0, 0, 1, 1]]], dtype=torch.int8)
    seen = trainer.preprocess([torch.zeros(2, 1).long(), torch.zeros(2, 1, 1), masks])
    batch = SimpleNamespace(observation=seen, next_observation=seen, action=torch.tensor([0, 2]))
    vars(batch).update(reward=10, discount=0.5, weight=1)
    with trainer.round(0, {}):
        agent.loss(trainer.nets, batch)
    assert trainer.errors.tolist() == [-11, -12]


def evaluated(learner, rollout):
    """Return what `targets` is given for a rollout. The learner's rate must be negligible."""
    learner.update([rollout], 0)
    whole = learner._stored.whole()
    names = "log_prob", "behavior_log_prob", "value", "next_value"
    return SimpleNamespace(**{name: getattr(whole, name).numpy().copy() for name in names})


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_a_recurrent_learner_sees_a_rollout_as_its_actor_did(recurrent):
    agent = agent_for(recipe("Counter"), recurrent=recurrent, unroll=16, lr=1e-20, epochs=1)
    learner = agent.learner(alone())
    parameters = learner.state()["parameters"]
    parameters += np.random.default_rng(0).normal(0, 0.2, len(parameters))
    policy = agent.policy(load_backend(), learner.weights())
    rollout = collect(recipe("Counter"), policy=policy, rounds=2)[1]
    assert rollout.age[0].any()  # so its state was carried in
    seen = evaluated(learner, rollout)
    np.testing.assert_allclose(seen.log_prob, seen.behavior_log_prob, atol=1e-5)
    # A truncated episode's last value equals what it would have been, had the episode gone on.
    t, env = np.argwhere(rollout.truncated)[0]
    frames = rollout.frames[0].copy()
    age = rollout.age.copy()
    frames[t + 1, env] = rollout.final_observations(rollout.truncated)[0][0, 0]
    age[t + 1, env] = age[t, env] + 1
    longer = evaluated(learner, replace(rollout, frames=(frames,), age=age))
    assert seen.next_value[t, env] == pytest.approx(longer.value[t + 1, env], abs=1e-5)


@pytest.mark.parametrize("normalized", [{}, NORMALIZED])
def test_apex_gives_each_environment_an_epsilon_and_its_actors_errors_equal_the_learners(
    normalized,
):
    agent = agent_for(
        recipe("Counter"), "apex", warmup_steps=0, updates_per_step=1e-9, **normalized
    )
    learner, _ = play_and_learn(agent, recipe("Counter"))
    policy = agent.policy(load_backend(), learner.weights())
    epsilons = agent.epsilon_by_env(np.array([0, 0.5, 1]))
    np.testing.assert_allclose(epsilons, [0.4, 0.4**4.5, 0.4**8])
    (rollout,) = collect(recipe("Counter"), policy=policy)
    slots, _ = learner.replay.insert(rollout, np.arange(3))
    with learner.trainer.round(0, learner.statistics.tables):
        learner._tensors.refresh()
        if normalized:
            learner._tensors.scale_rewards(learner.statistics.reward_scale)
        batch = learner._tensors.read(torch.from_numpy(slots.ravel()), 3, 0.99, lambda x: x.reward)
        agent.loss(learner.trainer.nets, batch.replace(weight=1))
    errors = learner.trainer.errors
    np.testing.assert_allclose(rollout.recorded["error"].ravel(), errors, atol=1e-4)


def test_continuous_actions_are_scaled_to_the_box():
    agent = agent_for(recipe("Echo", observes="box", takes="box"), "sac")
    (corners,) = to_action(agent, torch.tensor([[-1.0] * 4, [0.0] * 4, [1.0] * 4]))
    assert corners.reshape(3, 4).tolist() == [[-2] * 4, [-0.5, 0, 0.5, 1], [1, 2, 3, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_users_network_learns_inside_any_agent(name):
    echo = recipe("Echo", observes="multi_discrete", takes="box" if name == "sac" else "discrete")
    own = {"network": RESIDUAL, "network_kwargs": {"width": 5}}
    _, before, after = update_twice(echo, name, **own)
    assert (before[: 14 * 5] != after[: 14 * 5]).any()


def test_centred_images_lose_their_background_for_actor_and_learner_alike():
    echo = recipe("Echo", observes="image", takes="discrete")
    agent = agent_for(echo, unroll=4, epochs=1, center_images=True)
    learner, _ = play_and_learn(agent, echo)
    mean = learner.weights()["image_moments.0"][1].reshape(3, 40, 38)
    (rollout,) = collect(echo, unroll=4, policy=agent.policy(load_backend(), learner.weights()))
    (images,) = rollout.observations()
    module, tensors = new_module(agent, TorchDevice())
    for name, tensor in tensors.items():
        tensor.copy_(torch.from_numpy(learner.weights()[name]))
    centred = module.observe([torch.from_numpy(images)])
    assert mean.std() > 10
    assert (
        abs(centred.numpy() * 255 / 8 - (images[:, 0] - np.moveaxis(mean, 0, 2)) / 2).max() <= 1.001
    )
    with torch.no_grad():
        sample = torch.from_numpy(rollout.recorded["sample"]).flatten()
        log_prob = module.nets["policy"](centred[:12]).log_prob(sample)
    np.testing.assert_allclose(log_prob, rollout.recorded["log_prob"].ravel(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [("ppo", {}), ("dqn", {"dueling": True})])
def test_one_network_scores_every_described_action(name, settings):
    tetris = Recipe("TetrisSim-v0")
    agent = agent_for(tetris, name, unroll=40, hidden=[5], **settings)
    learner, _ = play_and_learn(agent, tetris, steps=2000, rounds=2)
    shapes = [x.shape for x in agent.networks()[agent.acts_with[0]].parameters()]
    assert shapes[:4] == [(5, 12), (5,), (1, 5), (1,)]
    assert learner.state()["optimizer.mean"][:60].any()


class Inspector(torch.nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        assert observation["a"].shape[1:] == (2, 36, 36)
        return torch.cat([observation["z"][0], observation["a"].amax((2, 3))], dim=1)


def test_a_users_network_is_given_the_observations_tree():
    described = Description("", SPACES["tree"], spaces.Discrete(6))
    agent = make_agent({"name": "ppo", "network": f"{__name__}:Inspector"}, described)
    parameters = np.append(np.eye(6), np.zeros(6)).astype("f4")
    observation = (
        np.array([[2]]),
        np.zeros((1, 1, 2, 2), "i1"),
        np.full((1, 1, 2, 36, 36), 255, "u1"),
    )
    policy = agent.policy(load_backend(), {"parameters": parameters})
    _, recorded = policy.act(observation, Context(None, np.zeros(1), np.zeros(1)))
    assert recorded["sample"].tolist() == [2]  # the logits are 0, 0, 1, 0, 1, 1
    assert recorded["log_prob"] == pytest.approx(1 - np.log(3 + 3 * np.e))
    with pytest.raises(RollcastError, match=r"network=.*Inspector failed: .*torch\.nn\.Module"):
        agent_for(recipe("Counter"), network=f"{__name__}:Inspector")


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_normalisers_make_a_replay_agent_blind_to_units(name):
    plain = Recipe("CartPole-v1" if name == "dqn" else "Pendulum-v1", vectorize="scalar")
    agent = agent_for(plain, name, **small_settings(name), **NORMALIZED)
    policy = agent.policy(load_backend(), agent.learner(alone()).weights())
    rollouts = collect(plain, unroll=8, rounds=4, policy=policy)

    def in_other_units(rollout):
        frames, finals = ((1000 * x[0] + 50,) for x in (rollout.frames, rollout.final_frames))
        return replace(rollout, frames=frames, final_frames=finals, reward=100 * rollout.reward)

    learners = [agent.learner(alone()) for _ in range(2)]
    start = learners[0].state()["parameters"].copy()
    learn(learners[0], rollouts)
    learn(learners[1], map(in_other_units, rollouts))
    first, second = (learner.state()["parameters"] - start for learner in learners)
    assert np.linalg.norm(first - second) < 0.01 * np.linalg.norm(first)
    seen = rollouts[0].observations()
    chosen = [
        agent.policy(load_backend(), learner.weights()).act(
            x, Context(None, np.zeros(27), np.zeros(27))
        )[0]
        for learner, x in zip(learners, [seen, (1000 * seen[0] + 50,)], strict=True)
    ]
    np.testing.assert_allclose(*chosen, atol=1e-3)


def test_only_the_critics_learn_in_their_warm_up():
    pendulum = Recipe("Pendulum-v1")
    agent = agent_for(pendulum, "sac", **small_settings("sac"), critic_warmup_steps=32)
    start = agent.learner(alone())
    early, late = (play_and_learn(agent, pendulum, rounds=n)[0] for n in (3, 4))
    assert (early.weights()["parameters"] == start.weights()["parameters"]).all()
    assert early.state()["parameters"][-1] == 0  # the temperature's logarithm
    assert (early.state()["parameters"] != start.state()["parameters"]).any()
    assert (late.weights()["parameters"] != start.weights()["parameters"]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("observes", "settings"),
    [("image", {"cnn": "impala", "lr": 1e-3}), ("board", {"small_cnn": True})],
)
def test_each_cnn_learns(observes, settings):
    bandit = bandit_recipe(observes, takes="discrete")
    agent = agent_for(bandit, **{"lr": 3e-3, "unroll": 4, "epochs": 4} | settings)
    assert agent.features.images
    assert greedy_reward(agent, train(agent, bandit, 6)[0], bandit) > 0.75


@pytest.mark.slow
def test_ppo_learns_every_part_of_a_dict_of_actions():
    bandit = bandit_recipe("discrete", takes="parts")
    agent = agent_for(bandit, lr=1e-2, unroll=8, epochs=4, initial_std=0.5)
    assert greedy_reward(agent, train(agent, bandit, 25)[0], bandit) > 0.95
