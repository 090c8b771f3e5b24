"""The compact replay and the keeper of returns, against lists of whole transitions."""

import itertools
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollouts import agent_for, alone, collect, play_and_learn, recipe

from rollcast.accel.devices import load_backend
from rollcast.agents import Rollout
from rollcast.agents.monte_carlo import ReturnAccumulator
from rollcast.agents.priorities import Priorities
from rollcast.agents.replay import Replay
from rollcast.deploy.layout import check_memory
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError

seeds = st.integers(0, 2**32)


class Story:
    """Random episodes of numbered frames and steps, told both as rollouts and the long way."""

    def __init__(self, seed, envs, stack):
        self.rng = np.random.default_rng(seed)
        self.stack = stack
        self.numbers = itertools.count(1)
        self.episodes = [self._begin() for _ in range(envs)]
        self.steps = {}

    def _begin(self):
        return {"frames": [next(self.numbers)], "rewards": [], "end": None}

    def stacked(self, episode, t):
        return [episode["frames"][max(0, t - back)] for back in reversed(range(self.stack))]

    def rollout(self, unroll):
        if self.rng.random() < 0.2:
            for episode in self.episodes:
                episode["end"] = "fault"
            self.episodes = [self._begin() for _ in self.episodes]
        shape = unroll, len(self.episodes)
        frames = np.transpose([self.stacked(e, len(e["rewards"])) for e in self.episodes]).tolist()
        age = [[len(e["rewards"]) for e in self.episodes]]
        finals = []
        reward = self.rng.integers(-2, 3, shape).astype("f4")
        terminated, truncated = self.rng.random((2, *shape)) < 0.15
        action = np.array([next(self.numbers) for _ in range(reward.size)]).reshape(shape)
        for t in range(unroll):
            for env, episode in enumerate(self.episodes):
                self.steps[action[t, env]] = episode, len(episode["rewards"])
                episode["rewards"].append(reward[t, env])
                episode["frames"].append(next(self.numbers))
                if terminated[t, env] or truncated[t, env]:
                    episode["end"] = "terminated" if terminated[t, env] else "truncated"
                    finals.append(episode["frames"][-1])
                    self.episodes[env] = self._begin()
            frames.append([e["frames"][-1] for e in self.episodes])
            age.append([len(e["rewards"]) for e in self.episodes])
        seen = (np.array(frames),)
        last = (np.array(finals, int),)
        return Rollout(
            0, 0, seen, np.array(age), reward, terminated, truncated, last, {"action": action}
        )


@given(seeds, st.integers(1, 4), st.integers(1, 5), st.integers(0, 12), st.integers(1, 4))
def test_every_step_in_the_replay_reads_as_it_happened(seed, stack, unroll, spare_rows, n):
    rows = Replay.min_rows(unroll, stack) + spare_rows
    rng = np.random.default_rng(seed)
    replay = Replay(rows, 4, stack)
    stories = [Story(seed + group, 2, stack) for group in (0, 1)]
    held = {}
    for group in rng.integers(2, size=40):  # enough to go round the rings several times
        rollout = stories[group].rollout(unroll)
        slots, emptied = replay.insert(rollout, np.arange(2) + 2 * group)
        fresh = dict(zip(slots.ravel(), rollout.recorded["action"].ravel(), strict=True))
        assert not fresh.keys() & set(emptied)
        held = {slot: action for slot, action in (held | fresh).items() if slot not in emptied}
        assert set(replay.sample(50, rng)) <= held.keys()

        batch = replay.read(np.array(list(held)), n, gamma=0.5)
        for row, (slot, action) in enumerate(held.items()):
            story = stories[slot % 4 // 2]
            episode, t = story.steps[action]
            rewards = episode["rewards"][t : t + n]
            terminal = episode["end"] == "terminated" and t + len(rewards) == len(
                episode["rewards"]
            )
            assert batch.action[row] == action
            assert batch.observation[0][row].tolist() == story.stacked(episode, t)
            assert batch.reward[row] == sum(0.5**k * reward for k, reward in enumerate(rewards))
            assert batch.discount[row] == (0 if terminal else 0.5 ** len(rewards))
            assert batch.next_observation[0][row].tolist() == story.stacked(
                episode, t + len(rewards)
            )
    assert set(replay.sample(5000, rng)) == held.keys()


def test_uniform_draws_are_even():
    replay = Replay(30, 2, 2)
    story = Story(0, 2, 2)
    for _ in range(20):
        replay.insert(story.rollout(3), np.arange(2))
    _, counts = np.unique(replay.sample(200_000, np.random.default_rng(0)), return_counts=True)
    assert len(counts) > 35
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.06)


@pytest.mark.parametrize("fanout", [2, 3, 16])
def test_draws_follow_the_priorities_and_weights_undo_that(fanout):
    priorities = Priorities(load_backend().sum_tree(40, fanout), 0.5)
    rng = np.random.default_rng(0)
    priorities.insert(np.array([1, 7, 20, 39]), np.array([], int), np.array([1.0, -16, 9, 25]))
    priorities.update(np.array([20]), np.array([4.0]))
    priorities.insert(np.array([8]), np.array([39]), None)  # it takes the largest so far, 5
    slots, weights = map(
        np.concatenate, zip(*(priorities.sample(16, rng, 1) for _ in range(2000)), strict=True)
    )
    drawn, counts = np.unique(slots, return_counts=True)
    assert drawn.tolist() == [1, 7, 8, 20]
    np.testing.assert_allclose(counts / len(slots), np.array([1, 4, 5, 2]) / 12, atol=0.005)
    np.testing.assert_allclose(np.bincount(slots, weights)[drawn], len(slots) / 12, rtol=0.04)


@given(seeds, st.integers(1, 5), st.booleans())
def test_kept_returns_are_whole_and_skip_episodes_that_a_fault_cut(seed, unroll, by_points):
    story = Story(seed, 2, 1)
    keeper = ReturnAccumulator(0.9, by_points)
    found = {}
    for turn in range(15):
        rollout = story.rollout(unroll)
        keeper.add(rollout, {"action": rollout.recorded["action"].ravel()})
        if turn % 2 == 0:
            batch = keeper.take_finished()
            assert not found.keys() & set(batch["action"])
            found |= dict(zip(batch["action"], batch["return"], strict=True))
    expected = {}
    for action, (episode, t) in story.steps.items():
        rewards = episode["rewards"][t:]
        whole = episode["end"] in ("terminated", "truncated")
        if by_points and any(rewards):
            rewards = rewards[: np.flatnonzero(rewards)[0] + 1]
            whole = True
        if whole:
            expected[action] = sum(0.9**k * float(reward) for k, reward in enumerate(rewards))
    assert found == pytest.approx(expected)


def test_a_million_atari_steps_take_under_eight_gigabytes_as_the_check_expects():
    pong = Recipe("PongNoFrameskip-v4")
    settings = {"prioritized": True, "warmup_steps": 10**6, "hidden": []}
    (rollout,) = collect(pong, size=2, unroll=4, stack=4)
    taken = []
    load_backend().sum_tree(2, 2)
    for size in (10_000, 10_000, 110_000):  # the first loads the libraries
        agent = agent_for(pong, "dqn", buffer_size=size, **settings)
        tracemalloc.start()
        learner = agent.learner(alone(envs=2))
        learner.update([rollout], 0)
        taken.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    per_step = (taken[2] - taken[1]) / 100_000
    assert 84 * 84 < per_step <= agent.buffer_bytes() / size < 8000


def test_a_buffer_that_cannot_fit_is_refused_with_a_size_that_can():
    def check(size):
        check_memory(agent_for(recipe("Counter"), "dqn", buffer_size=size), 1, available=10**9)

    with pytest.raises(RollcastError, match=r"needs 30\.0 GB.*has 1\.0 GB") as error:
        check(10**9)
    check(int(re.search(r"buffer_size=(\d+)", str(error.value))[1]))


@pytest.mark.parametrize(("unroll", "rounds"), [(1, 40), (8, 5), (40, 1)])
def test_updates_follow_from_steps_however_they_arrive(unroll, rounds):
    settings = {"unroll": unroll, "warmup_steps": 20, "updates_per_step": 0.25}
    agent = agent_for(recipe("Counter"), "dqn", **settings)
    learner, _ = play_and_learn(agent, recipe("Counter"), rounds=rounds)
    assert learner.state()["optimizer.steps"] == (120 - 20) / 4
