"""Hindsight replay, from the environment's `compute_reward` to a batch."""

from pathlib import Path

import goal_envs
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import ENVS
from rollouts import agent_for, alone, collect
from torch_devices import DeviceBackend
from whole_updates import learner_of

from rollcast.agents import DQN
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.step_options import StepOptions
from rollcast.runtime.errors import RollcastError

FILE = Path(goal_envs.__file__)
GAMMA = 0.5


def stored_walks(strategy, seed=0, stack=1, unroll=4, size=90, backend=None):
    wrappers = [f"FrameStackObservation({stack})"] if stack > 1 else []
    walk = Recipe(f"{FILE}:Walk", {"longest": 14}, wrappers)
    keys = {"hindsight": strategy, "hindsight_goals": 2, "unroll": unroll, "buffer_size": size}
    learner = learner_of(agent_for(walk, "dqn", hidden=[], **keys), backend)
    options = StepOptions(infos=True, hindsight=(strategy, 2))
    for rollout in collect(walk, 3, unroll, 48 // unroll, stack, seed=seed, options=options):
        learner._store(rollout)
        if backend:
            learner._tensors.refresh()
    return learner


def read(learner, slots, choice, n_step=1):
    """Return a batch as arrays, with each observation as its raw [N, stack, ...] leaves."""
    learner.trainer.preprocess = lambda leaves: [leaf.numpy() for leaf in leaves]
    learner._tensors.refresh()
    given = torch.from_numpy(slots), n_step, GAMMA, lambda x: x.reward, torch.from_numpy(choice)
    batch = learner._tensors.read(*given)
    return batch.replace(reward=batch.reward.numpy(), discount=batch.discount.numpy())


def assert_relabelled_rightly(learner, strategy, n_step=1):
    """Return the relabelled steps' goals, counted in steps from what each led to."""
    replay = learner.replay
    slots = np.concatenate([replay.filled_slots(env) for env in range(3)]).repeat(3)
    choice = np.tile([-1, 0, 1], len(slots) // 3)
    batch = read(learner, slots, choice, n_step)
    before, goal, length = (leaf[:, -1, 0] for leaf in batch.observation)
    after = batch.next_observation[0][:, -1, 0]
    assert (batch.observation[1] == goal[:, None, None]).all()
    assert (batch.next_observation[1] == goal[:, None, None]).all()
    new = goal >= 0
    assert not new[choice < 0].any()
    latest = [replay.rings()["frames.0"][:, env].max() // 100 for env in slots % 3]
    if strategy != "episode":  # whose goals may be from steps that the ring has lost
        assert new[(choice >= 0) & (before // 100 < latest)].all()  # every episode that has ended
    assert (after[new] == before[new] + 1).all()
    assert (goal[new] // 100 == before[new] // 100).all()
    assert ((goal % 100 >= 1) & (goal % 100 <= length))[new].all()
    np.testing.assert_allclose(batch.reward[new], (after % 100 / 8 - abs(after - goal))[new])
    assert (batch.discount[new] == GAMMA * (after != goal)[new]).all()
    if strategy != "episode":
        assert (goal >= after)[new].all()
    if strategy == "final":
        assert (goal % 100 == length)[new].all()
    return (goal - after)[new]


@settings(max_examples=30)
@given(
    st.sampled_from(["future", "final", "episode"]),
    st.integers(0, 1000),
    st.integers(1, 3),
    st.integers(1, 6),
    st.integers(1, 120),
    st.integers(1, 3),
)
def test_a_relabelled_step_has_a_goal_of_its_episode_and_the_environments_reward(
    strategy, seed, stack, unroll, size, n_step
):
    assert_relabelled_rightly(stored_walks(strategy, seed, stack, unroll, size), strategy, n_step)


def test_the_strategies_differ():
    future, episode = (assert_relabelled_rightly(stored_walks(x), x) for x in ("future", "episode"))
    assert episode.min() < future.min() == 0 < future.max()


@pytest.mark.parametrize("n_step", [1, 3])
def test_goals_are_relabelled_rightly_on_a_device(n_step):
    learner = stored_walks("episode", stack=2, backend=DeviceBackend())
    assert learner.is_on_device
    assert len(assert_relabelled_rightly(learner, "episode", n_step)) > 50


def test_one_step_in_a_goal_more_keeps_its_own_goal():
    class Counting(DQN):
        def loss(self, nets, batch):
            self.log("own", (batch.observation["desired_goal"] < 0).float())
            return super().loss(nets, batch)

    walk = Recipe(f"{FILE}:Walk", {"longest": 4})
    config = Counting.Config(name="", hindsight="future", hindsight_goals=2, warmup_steps=0)
    learner = learner_of(Counting(config, describe(walk)))
    rollouts = collect(walk, unroll=200, options=StepOptions(infos=True, hindsight=("future", 2)))
    assert learner.update(rollouts, 0)["own"] == pytest.approx(1 / 3, abs=0.03)


def test_a_fixed_goal_does_not_make_the_normaliser_clip_the_relabelled_ones():
    walk = Recipe(f"{FILE}:Walk")
    keys = {"hindsight": "future", "normalize_observations": True, "buffer_size": 200}
    learner = learner_of(agent_for(walk, "dqn", **keys))
    options = StepOptions(infos=True, hindsight=("future", 4))
    learner.update(collect(walk, unroll=30, options=options), 0)
    slots = torch.from_numpy(learner.replay.filled_slots(0))
    learner._tensors.refresh()
    with learner.trainer.round(0, learner.statistics.tables):
        batch = learner._tensors.read(slots, 1, GAMMA, lambda x: x.reward, 0 * slots)
    goals = batch.observation["desired_goal"].numpy().ravel()
    assert abs(goals).max() < 5 and len(set(goals)) > 5


def assert_saved_replay_is_right(run):
    walk = Recipe(f"{FILE}:Walk")
    learner = agent_for(
        walk, "dqn", hindsight="future", hindsight_goals=2, buffer_size=300
    ).learner(alone())
    for env in range(3):
        learner.restore_experience(env, run.checkpoint.experience(env))
    assert len(assert_relabelled_rightly(learner, "future")) > 200


WALKS = "agent=dqn agent.hindsight=future agent.hindsight_goals=2 agent.buffer_size=300"
WALKS += " training.steps=180 environment.count=3"


def test_rewards_are_right_when_only_a_server_has_the_environment(shell):
    server = shell.serve(f"{FILE}:Walk", "--envs", 3, "--workers", 1, "--bind", "127.0.0.1:*")
    run = shell.train(*WALKS.split(), f"environment.servers=[{server.address}]", "layout.actors=1")
    assert run.summary["restarts"] == 0
    assert_saved_replay_is_right(run)


@pytest.mark.slow
@pytest.mark.parametrize(("hindsight", "is_solved"), [("future", True), ("null", False)])
def test_bit_flipping_is_solved_only_with_hindsight(cli, hindsight, is_solved):
    run = cli.train(
        f"environment.id={FILE}:BitFlip",
        *["environment.kwargs.bits=10", "environment.count=16", "environment.group_size=16"],
        *f"agent=dqn agent.hindsight={hindsight} agent.hidden=[128] agent.minibatch=128".split(),
        *["agent.lr=3e-3", "agent.target_every=20", "agent.gamma=0.9", "training.steps=12000"],
        *["agent.n_step=1", "agent.normalize_rewards=false"],
    )
    cli.score(run, 100)
    success = run.read("test-results.json")["metrics"]["is_success"]
    assert success > 0.8 if is_solved else success < 0.4


@pytest.mark.slow
def test_what_cannot_be_relabelled_is_refused_at_the_start(cli):
    run = cli.train(
        f"environment.id={ENVS}:Constant", "agent=dqn", "agent.hindsight=final", status=1
    )
    assert "cannot relabel" in run.output and "compute_reward" in run.output


def test_a_reward_that_compute_reward_does_not_give_is_an_error():
    scaled = Recipe(f"{FILE}:BitFlip", {"bits": 6, "scale": 0.1})
    with pytest.raises(RollcastError, match="compute_reward differs from the reward of step"):
        collect(scaled, options=StepOptions(infos=True, hindsight=("final", 1)))


def test_replay_without_relabelled_goals_does_not_fit_a_run_with_them():
    walk = Recipe(f"{FILE}:Walk")
    plain = learner_of(agent_for(walk, "dqn", buffer_size=90))
    plain._store(collect(walk, unroll=4)[0])
    with pytest.raises(ValueError, match=r"agent\.hindsight"):
        stored_walks("future").restore_experience(0, plain.experience(0))


@pytest.mark.parametrize("option", [["future"], ["soon", 4], ["final", 0], ["final", 65], "final"])
def test_a_server_refuses_a_wrong_option(option):
    with pytest.raises(ProtocolError, match="hindsight"):
        StepOptions.from_message(Message("reset", {"hindsight": option}), 1)
