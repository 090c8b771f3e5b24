"""Every agent on every kind of space, in the test's own process."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from configs import make_config
from envs import SPACES
from gymnasium import spaces
from rollouts import agent_for, alone, collect, play_and_learn, recipe

from rollcast.accel.devices import load_backend
from rollcast.actors.job import Job
from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.agents import Context
from rollcast.agents.registry import built_in_agents, make_agent
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError

ON_POLICY = ["a2c", "impala", "ppo", "reinforce"]
Q = ["apex", "dqn"]
CONTINUOUS = ["ddpg", "sac", "td3"]
RESIDUAL = f"{Path(__file__).parents[2]}/examples/own_network.py:Residual"


def quick(name):
    if name in ON_POLICY:
        return {"unroll": 8} | ({"episodes_per_update": 1} if name == "reinforce" else {})
    return {"unroll": 8, "warmup_steps": 40, "minibatch": 4, "buffer_size": 99, "hidden": [8]}


def assert_it_learns_something(environment, name, **settings):
    agent = agent_for(environment, name, **quick(name), **settings)
    before = agent.learner(alone()).state()["parameters"]
    learner, metrics = play_and_learn(agent, environment, rounds=2)
    after = learner.state()["parameters"]
    assert np.isfinite(after).all() and metrics["train/n_updates"] > 0
    return agent, before, after


def test_these_are_all_the_agents():
    assert sorted(built_in_agents()) == sorted(ON_POLICY + Q + CONTINUOUS)


@pytest.mark.parametrize("observes", ["tree", "image", "discrete"])
@pytest.mark.parametrize("name", ON_POLICY + Q + CONTINUOUS)
def test_every_agent_learns_from_images_trees_and_categories(name, observes):
    echo = recipe("Echo", observes=observes, takes="box" if name in CONTINUOUS else "discrete")
    _, before, after = assert_it_learns_something(echo, name)
    assert (before[:500] != after[:500]).any()  # the gradient reaches the first layer


@pytest.mark.parametrize("name", [*ON_POLICY, *Q])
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
    agent, _, _ = assert_it_learns_something(masking, name)  # the environment raises if one does
    assert agent.description.mask_leaf is not None


def test_a_q_target_never_bootstraps_from_a_forbidden_action():
    agent = agent_for(recipe("Recall", masked="info"), "dqn", hidden=[])
    learner = agent.learner(alone())
    learner.state()["target"][:] = 0
    learner.state()["target"][-4:] = 1, 2, 3, 4
    masks = np.array([[[1, 1, 0, 0]], [[0, 0, 1, 1]]], np.int8)
    after = np.zeros((2, 1), int), np.zeros((2, 1, 1), "f4"), masks
    batch = type("Batch", (), {"next_observation": after, "reward": 10, "discount": 0.5})
    assert learner.targets(batch).tolist() == [11, 12]


@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_a_recurrent_learner_sees_a_rollout_as_its_actor_did(recurrent):
    agent = agent_for(recipe("Counter"), recurrent=recurrent)
    learner = agent.learner(alone())
    learner.parameters += np.random.default_rng(0).normal(0, 0.2, agent.network.size)
    policy = agent.policy(load_backend(), learner.weights())
    rollout = collect(recipe("Counter"), policy=policy, rounds=2)[1]
    assert rollout.age[0].any()  # so its state was carried in
    seen = learner.prepare([rollout])
    np.testing.assert_allclose(seen.log_ratio, 0, atol=1e-5)
    # A truncated episode's last value equals what it would have been, had the episode gone on.
    t, env = np.argwhere(rollout.truncated)[0]
    frames = rollout.frames[0].copy()
    age = rollout.age.copy()
    frames[t + 1, env] = rollout.final_observations(rollout.truncated)[0][0, 0]
    age[t + 1, env] = age[t, env] + 1
    longer = learner.prepare([replace(rollout, frames=(frames,), age=age)])
    assert seen.next_value[t, env] == pytest.approx(longer.value[t + 1, env], abs=1e-5)


def test_reinforce_learns_from_an_episode_that_never_ends():
    endless = Recipe("Pendulum-v1", max_episode_steps=10**6)
    agent = agent_for(endless, "reinforce", gamma=0.5)
    assert play_and_learn(agent, endless)[1]["train/n_updates"] == 0
    assert play_and_learn(agent, endless, steps=250_000)[1]["train/n_updates"] == 1


def test_apex_explores_by_a_ladder_and_its_actors_give_the_learners_own_errors():
    agent = agent_for(recipe("Counter"), "apex", warmup_steps=0, updates_per_step=1e-9)
    learner = agent.learner(alone())
    policy = agent.policy(load_backend(), learner.weights())
    ladder = policy.epsilon(Context(None, None, np.array([0, 0.5, 1])))
    np.testing.assert_allclose(ladder, [0.4, 0.4**4.5, 0.4**8])
    (rollout,) = collect(recipe("Counter"), policy=policy)
    slots, _ = learner._replay.insert(rollout, np.arange(3))
    batch = learner._replay.read(slots.ravel(), 3, agent.config.gamma)
    _, errors = learner.learn(batch, np.ones(slots.size, "f4"), 0.0, None)
    np.testing.assert_allclose(rollout.recorded["error"].ravel(), errors, atol=1e-4)


def test_continuous_actions_are_scaled_to_the_box():
    agent = agent_for(recipe("Echo", observes="box"), "ddpg")
    corners = agent.scale_to_bounds(np.array([[-1.0] * 4, [0.0] * 4, [1.0] * 4]))
    assert corners.reshape(3, 4).tolist() == [[-2] * 4, [-0.5, 0, 0.5, 1], [1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("name", "space", "able"),
    [
        ("dqn", "box", "a2c, ddpg, impala, ppo, reinforce, sac, td3."),
        ("sac", "discrete", "a2c, apex, dqn, impala, ppo, reinforce."),
        ("td3", "unbounded", "a2c, impala, ppo, reinforce."),
        ("apex", "multi_binary", "a2c, impala, ppo, reinforce."),
    ],
)
def test_a_mismatched_agent_is_refused_with_those_that_fit(name, space, able):
    with pytest.raises(RollcastError, match=f"{name} cannot act in .* These agents can: {able}"):
        make_agent({"name": name}, Description("", SPACES["box"], SPACES[space]))


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_users_network_learns_inside_any_agent(name):
    echo = recipe("Echo", observes="multi_discrete", takes="box" if name == "sac" else "discrete")
    own = {"network": RESIDUAL, "network_kwargs": {"width": 5}}
    _, before, after = assert_it_learns_something(echo, name, **own)
    assert (before[: 14 * 5] != after[: 14 * 5]).any()


class Inspector(torch.nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        assert observation["a"].shape[1:] == (2, 36, 36)
        return torch.cat([observation["z"][0], observation["a"].amax((2, 3))], dim=1)


def test_centred_images_lose_their_background_for_actor_and_learner_alike():
    echo = recipe("Echo", observes="image", takes="discrete")
    agent = agent_for(echo, unroll=4, epochs=1, center_images=True)
    learner, _ = play_and_learn(agent, echo)
    mean = learner.weights()["image_moments.0"][1].reshape(3, 40, 38)
    (rollout,) = collect(echo, unroll=4, policy=agent.policy(load_backend(), learner.weights()))
    (images,) = agent.features(rollout.observations())
    (centred,) = learner.inputs(rollout.observations())
    assert mean.std() > 10 and abs(centred - (images - mean) / 2).max() <= 1
    acted = rollout.recorded["params"].reshape(12, 3)
    np.testing.assert_allclose(learner.model.infer([centred])[0][:12], acted, atol=1e-5)


@pytest.mark.parametrize(("name", "settings"), [("ppo", {}), ("dqn", {"dueling": True})])
def test_one_network_scores_every_described_action(name, settings):
    tetris = Recipe("TetrisSim-v0")
    agent = agent_for(tetris, name, unroll=40, hidden=[5], **settings)
    learner, _ = play_and_learn(agent, tetris, steps=2000, rounds=2)
    assert [t.shape for t in agent.network.tensors_in("head.0")] == [(12, 5), (5,), (5, 1), (1,)]
    assert learner.state()["optimizer.mean"][:60].any()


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
    _, recorded = policy.act(observation, Context(None, np.zeros(1), None))
    assert recorded["params"].tolist() == [[0, 0, 1, 0, 1, 1]]
    with pytest.raises(RollcastError, match=r"network=.*Inspector failed: .*torch\.nn\.Module"):
        agent_for(recipe("Counter"), network=f"{__name__}:Inspector")


def test_an_actor_imports_nothing_on_a_ranks_word(tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    job = Job.model_construct(agent={"name": "ppo", "network": f"{tmp_path}/trap.py:Net"})
    with pytest.raises(RollcastError, match="imports nothing unasked"):
        RolloutWorker(job, load_backend(), None, trusted=[])


def test_the_classic_pong_policy_is_6400_200_1_on_frame_differences():
    config = make_config({"agent": "reinforce", "environment": "pong"})
    pong = config.environment.recipe
    agent = make_agent(config.agent.model_dump() | {"episodes_per_update": 1}, describe(pong))
    assert [tensor.shape for tensor in agent.network.tensors] == [(6400, 200), (200, 1)]
    learner = agent.learner(alone(envs=1))
    before = learner.parameters.copy()
    policy = agent.policy(load_backend(), learner.weights())
    (rollout,) = collect(pong, size=1, unroll=1500, policy=policy)
    changed = np.count_nonzero(rollout.frames[0], axis=2)
    assert set(np.unique(rollout.frames[0])) == {-1, 0, 1} and 0 < np.median(changed) < 60
    assert learner.update([rollout], 0)["train/n_updates"] == 1
    assert learner.state().keys() == {"parameters", "optimizer.square", "optimizer.steps"}
    assert (learner.parameters != before).any()
