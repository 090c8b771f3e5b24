"""A replay agent's memory, and its number of updates."""

import re
import tracemalloc

import pytest
from rollouts import agent_for, alone, collect, play_and_learn, recipe

from rollcast.accel.devices import load_backend
from rollcast.deploy.layout import EnvPartition
from rollcast.deploy.memory import check_memory
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError


@pytest.mark.slow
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
        check_memory(
            agent_for(recipe("Counter"), "dqn", buffer_size=size),
            EnvPartition(8, 8, 1),
            1,
            available=10**9,
        )

    with pytest.raises(RollcastError, match=r"needs 30\.0 GB.*has 1\.0 GB") as error:
        check(10**9)
    check(int(re.search(r"buffer_size=(\d+)", str(error.value))[1]))


@pytest.mark.parametrize(("unroll", "rounds"), [(1, 40), (8, 5), (40, 1)])
def test_updates_follow_from_steps_however_they_arrive(unroll, rounds):
    settings = {"unroll": unroll, "warmup_steps": 20, "updates_per_step": 0.25}
    agent = agent_for(recipe("Counter"), "dqn", **settings)
    learner, _ = play_and_learn(agent, recipe("Counter"), rounds=rounds)
    assert learner.state()["optimizer.steps"] == (120 - 20) / 4
