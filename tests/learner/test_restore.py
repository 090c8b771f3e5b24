"""Loading a checkpoint into a learner."""

import numpy as np
import pytest
from rollouts import agent_for, alone, collect, play_and_learn, recipe

from rollcast.accel.devices import load_backend
from rollcast.envserver.recipe import Recipe
from rollcast.learner.checkpoints import Checkpoint, CheckpointSaver, list_checkpoints
from rollcast.learner.collective import SingleRank
from rollcast.learner.counters import RunCounters
from rollcast.learner.restore import init_weights_from, resume_from
from rollcast.runtime.errors import RollcastError

CARTPOLE = Recipe("CartPole-v1")
PENDULUM = Recipe("Pendulum-v1", max_episode_steps=7)
REPLAY = {"warmup_steps": 8, "buffer_size": 90, "minibatch": 8, "unroll": 5, "hidden": [8]}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True, "unroll": 5}
AGENTS = {
    "ppo": (PENDULUM, NORMALIZED | {"lr_schedule": "linear"}),
    "a2c": (CARTPOLE, NORMALIZED),
    "impala": (CARTPOLE, {"recurrent": "gru"}),
    "dqn": (recipe("Counter", ["FrameStackObservation(3)"]), REPLAY | {"target_every": 5}),
    "apex": (CARTPOLE, REPLAY),
    "td3": (PENDULUM, REPLAY | {"prioritized": True}),
    "sac": (PENDULUM, REPLAY),
}


def trained_and_saved(folder, name, **changes):
    environment, settings = AGENTS[name]
    agent = agent_for(environment, name, schedule_steps=1000, **settings | changes)
    learner, _ = play_and_learn(agent, environment, rounds=9)
    steps = 27 * agent.config.unroll
    CheckpointSaver(folder, 1, agent.description, learner, SingleRank(), range(3))(
        RunCounters(steps)
    )
    return agent, learner, Checkpoint.open(list_checkpoints(folder)[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_a_restored_learner_goes_on_exactly_as_the_saved_one_would(tmp_path, name):
    agent, saved, checkpoint = trained_and_saved(tmp_path, name)
    restored = agent.learner(alone())
    steps = checkpoint.counters.steps
    resume_from(checkpoint, restored, range(3), 3)
    np.testing.assert_equal(restored.weights(), saved.weights())
    policy = agent.policy(load_backend(), saved.weights())
    environment, _ = AGENTS[name]
    stack = agent.description.stack
    for rollout in collect(environment, 3, agent.config.unroll, 2, stack, policy, seed=9):
        np.testing.assert_equal(restored.update([rollout], steps), saved.update([rollout], steps))
        steps += rollout.reward.size
    np.testing.assert_equal(restored.state(), saved.state())
    assert (restored.state()["parameters"] != checkpoint.state["parameters"]).any()


def test_without_its_replay_a_run_refills_before_it_learns(tmp_path):
    agent, _, checkpoint = trained_and_saved(tmp_path, "sac", warmup_steps=20)
    learner = agent.learner(alone())
    steps = checkpoint.counters.steps
    resume_from(checkpoint, learner, [], 3)
    policy = agent.policy(load_backend(), learner.weights())
    rollouts = enumerate(collect(PENDULUM, 3, 5, 2, 1, policy))
    updates = [learner.update([r], steps + 15 * n)["train/n_updates"] for n, r in rollouts]
    assert updates == [115, 125]  # 135 - 20 before the save, then none until 20 of 30 new steps


def test_a_start_from_weights_keeps_the_normalisers_and_not_the_optimiser(tmp_path):
    agent, saved, checkpoint = trained_and_saved(tmp_path, "ppo")
    learner = agent.learner(alone(seed=1))
    init_weights_from(checkpoint, learner)
    np.testing.assert_equal(learner.weights(), saved.weights())
    assert saved.state()["optimizer.steps"] > learner.state()["optimizer.steps"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"hidden": [9]}, "its parameters is"), ({"buffer_size": 600}, "checkpoint.replay=false")],
)
def test_a_checkpoint_that_does_not_fit_says_how(tmp_path, changes, message):
    _, _, checkpoint = trained_and_saved(tmp_path, "sac")
    other = agent_for(PENDULUM, "sac", **REPLAY | changes).learner(alone())
    with pytest.raises(RollcastError, match=message):
        resume_from(checkpoint, other, range(3), 3)
