"""An episode's end means the same however the environment is vectorised."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Counter
from rollouts import agent_for, alone, collect, recipe

from rollcast.accel.devices import load_backend
from rollcast.agents.common.rollout import concatenate_rollouts
from rollcast.envserver.local.factory import describe
from rollcast.envserver.local.group import Group
from rollcast.envserver.recipe import Recipe
from rollcast.experiments import load_policy

MODES = ["NextStep", "SameStep", "Disabled"]
VECTORIZATIONS = {
    "scalar": (recipe("Counter"), False),
    **{mode: (recipe("counters", mode=mode), True) for mode in MODES},
    **{f"{m} one by one": (recipe("counters", vectorize="scalar", mode=m), False) for m in MODES},
    "another's SameStep": (recipe("counters", mode="SameStep", opaque=True), True),
    "another's SameStep one by one": (
        recipe("counters", vectorize="scalar", mode="SameStep", opaque=True),
        False,
    ),
    "NextStep with no reset mask": (recipe("counters", mode="NextStep", opaque=True), False),
}
each_vectorization = pytest.mark.parametrize(
    ("counting", "native"), VECTORIZATIONS.values(), ids=VECTORIZATIONS
)


@each_vectorization
def test_no_stored_step_spans_two_episodes(counting, native):
    assert describe(counting).native == native
    for rollout in collect(counting, rounds=3):
        before = rollout.frames[0][:-1]
        after = rollout.frames[0][1:].copy()
        assert rollout.terminated.any() and rollout.truncated.any()
        assert (after[rollout.ended][:, 1] == 0).all()
        after[rollout.ended] = rollout.final_frames[0]
        np.testing.assert_array_equal(after, before + np.array([0, 1, 0]))
        _, t, length = np.moveaxis(after, -1, 0)
        np.testing.assert_array_equal(rollout.reward, t)
        np.testing.assert_array_equal(rollout.age[:-1], t - 1)
        np.testing.assert_array_equal(rollout.terminated, (t == length) & (length % 2 == 1))
        np.testing.assert_array_equal(rollout.truncated, (t == length) & (length % 2 == 0))


@pytest.mark.slow
@each_vectorization
def test_no_advantage_crosses_an_episode_end(counting, native):
    agent = agent_for(counting, unroll=16, epochs=1, lr=1e-12, gamma=1, gae_lambda=1)
    learner = agent.learner(alone(envs=6))
    policy = agent.policy(load_backend(), learner.weights())
    rollouts = [collect(counting, policy=policy, seed=seed)[0] for seed in (0, 10)]
    learner.update(rollouts, 0)
    stored = learner._stored.whole()
    advantage = (stored.target - stored.value).numpy()

    def value(*observation):
        batch = learner.trainer.preprocess([torch.tensor([[observation]]).float()])
        return learner.trainer.nets["value"](batch).item()

    frames = concatenate_rollouts(rollouts).frames[0]
    for t, env in np.ndindex(advantage.shape):
        episode, now, length = frames[t, env].astype(int)
        last = min(length, now + len(advantage) - t)
        bootstrap = 0 if last == length and length % 2 else value(episode, last, length)
        expected = sum(range(now + 1, last + 1)) + bootstrap - value(episode, now, length)
        assert advantage[t, env] == pytest.approx(expected, abs=1e-4)


@each_vectorization
def test_an_episode_reports_its_return_and_its_last_info(counting, native):
    group = Group(counting, 3)
    count = 0
    group.reset([0, 1, 2])
    for _ in range(12):
        step = group.step((np.zeros(3, np.int64),))
        for env, total, length in step.episodes:
            assert (total, step.info["t"][env]) == (length * (length + 1) / 2, length)
            count += 1
    assert count >= 6


def test_native_cartpole_steps_as_the_scalar_one_does_across_resets():
    cartpoles = Recipe("CartPole-v1", max_episode_steps=9)
    assert describe(cartpoles).native
    (rollout,) = collect(cartpoles, size=8, unroll=40)
    assert rollout.terminated.any() and (rollout.truncated & ~rollout.terminated).any()
    np.testing.assert_array_equal(rollout.truncated, rollout.age[:-1] == 8)
    assert (rollout.reward == 1).all()
    assert (abs(rollout.frames[0][rollout.age == 0]) <= 0.05).all()
    after = rollout.frames[0][1:].copy()
    after[rollout.ended] = rollout.final_frames[0]
    scalar = gym.make("CartPole-v1").unwrapped
    for t, env in np.ndindex(rollout.reward.shape):
        scalar.reset()
        scalar.state = rollout.frames[0][t, env]
        observation, _, terminated, _, _ = scalar.step(0)
        np.testing.assert_allclose(after[t, env], observation, atol=1e-5)
        assert rollout.terminated[t, env] == terminated


def test_stacks_made_from_single_frames_equal_gymnasiums():
    stacked = recipe("Counter", wrappers=["FrameStackObservation(3)"])
    assert (describe(stacked).stack, describe(stacked).observation_space.shape) == (3, (3,))
    copied = gym.wrappers.TransformObservation(Counter(), np.copy, None)
    reference = gym.wrappers.FrameStackObservation(copied, 3)
    expected, _ = reference.reset(seed=0)
    for rollout in collect(stacked, size=1, unroll=5, rounds=6, stack=3):
        finals = iter(rollout.final_observations(rollout.ended)[0])
        for acted_on, learned_from in zip(
            rollout.recorded["seen"][:, 0], rollout.observations()[0][:-1], strict=True
        ):
            np.testing.assert_array_equal(acted_on, expected)
            np.testing.assert_array_equal(learned_from, expected)
            expected, _, terminated, truncated, _ = reference.step(0)
            if terminated or truncated:
                np.testing.assert_array_equal(next(finals), expected)
                expected, _ = reference.reset()


@pytest.mark.slow
@pytest.mark.parametrize(("terminates", "value"), [(False, 1 / (1 - 0.9)), (True, 25 / 7)])
def test_the_learned_value_of_a_constant_reward(cli, terminates, value):
    # Were one step in five terminal, the one value v would be 1 + 0.9 * 0.8 * v.
    run = cli.train(
        f"environment.id={recipe('Constant').id}",
        f"environment.kwargs.terminates={terminates}",
        "agent={gamma:0.9,gae_lambda:0,unroll:20,lr:0.01,lr_schedule:linear}",
        "agent={epochs:5,normalize_observations:false,normalize_rewards:false}",
        "training.steps=6000",
    )
    assert load_policy(run.path).values(np.ones(2, np.float32)) == pytest.approx(value, rel=0.01)
