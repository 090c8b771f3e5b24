"""Atari's preprocessing, in this process and on a server."""

import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
from env_servers import link_to
from processes import EXAMPLES

from rollcast.envserver import RemoteVectorEnv
from rollcast.envserver.local.group import Group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.connection import wait_for


@pytest.fixture(scope="module")
def pong(module_shell):
    limit = "--kwarg=max_num_frames_per_episode=160"
    return module_shell.serve("pong", "--envs=3", "--workers=2", limit)


def test_a_server_sends_single_frames_on_loopback_without_torch(pong):
    with link_to(pong.address) as link:
        assert link.description.stack == 4
        assert link.description.native
        assert wait_for(link.reset([0, 1]))[0].shape == (2, 84, 84)
    processes = [psutil.Process(pong.pid), *pong.descendants("worker")]
    assert len(processes) == 3
    for process in processes:
        assert not [part.path for part in process.memory_maps() if "libtorch" in part.path]
        assert {socket.laddr.ip for socket in process.net_connections()} == {"127.0.0.1"}


def test_served_pong_equals_ale_pys_vector(pong):
    from ale_py.vector_env import AtariVectorEnv

    local = AtariVectorEnv(
        "pong", 3, stack_num=1, reward_clipping=False, max_num_frames_per_episode=160
    )
    with closing(RemoteVectorEnv(pong.address)) as remote:
        assert np.array_equal(remote.reset(seed=7)[0][:, -1:], local.reset(seed=7)[0])
        truncations = 0
        for action in np.random.default_rng(0).integers(6, size=(90, 3)):
            stacks, reward, terminated, truncated, info = remote.step(action)
            frames, *expected, _ = local.step(action)
            assert np.array_equal(stacks[:, -1:], frames)
            assert np.array_equal([reward, terminated, truncated], expected)
            truncations += truncated.sum()
    assert truncations
    assert info["lives"].dtype.kind == "i"


def test_the_example_shows_a_game(module_shell, pong):
    example = EXAMPLES / "random_pong.py"
    output = module_shell.run(sys.executable, example, pong.address, SDL_VIDEODRIVER="dummy")
    assert "return" in output


@pytest.mark.slow
@pytest.mark.parametrize("vectorize", ["auto", "scalar"])
def test_atari_keeps_raw_returns_apart_from_clipped_rewards_and_lost_lives(vectorize):
    group = Group(Recipe("SpaceInvadersNoFrameskip-v4", vectorize=vectorize), 2)
    assert group.description.native == (vectorize == "auto")
    assert group.description.stack == 4
    assert group.reset([1, 2])[0].shape == (2, 84, 84)
    rng = np.random.default_rng(0)
    steps = []
    while not (steps and steps[-1].episodes):
        steps.append(group.step((rng.integers(6, size=2),)))
    env, total, length = steps[-1].episodes[0]
    hits = sum(step.reward[env] for step in steps)
    assert max(step.reward.max() for step in steps) == 1
    assert total >= 5 * hits > 0  # the least that an invader is worth
    assert length == len(steps)
    assert sum(step.terminated[env] for step in steps) == 3
    assert not np.array_equal(steps[-1].final_observation[0][0], steps[-1].observation[0][env])
    # The step after the end is a real one, and not a second reset.
    frames = [group.step((np.zeros(2, np.int64),)).info["frame_number"][env] for _ in range(2)]
    assert frames[1] - frames[0] == 4
    group.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("BreakoutNoFrameskip-v4"),
        Recipe("BreakoutNoFrameskip-v4", vectorize="scalar"),
        Recipe("ALE/Breakout-v5", {"full_action_space": True, "life_loss_terminates": False}),
        Recipe("ALE/Breakout-v5", {"continuous": True}),
    ],
    ids=["native", "scalar", "sticky", "continuous"],
)
def test_breakout_ends_though_the_player_never_fires(recipe):
    with closing(Group(recipe, 2)) as group:
        group.reset([1, 2])
        (space,) = group.action_leaves
        idle = np.zeros((2, *space.shape), space.dtype)
        steps = [group.step((idle,)) for _ in range(350)]
    # A ball that is missed takes about 25 steps, and there are five. So each plays two games.
    assert sorted(env for step in steps for env, _, _ in step.episodes)[:3] == [0, 0, 1]
    assert not idle.any()
