"""RemoteVectorEnv and RemoteEnv, compared with the same environments in this process."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from env_servers import thread_server
from envs import SPACES, Chores, Counter, Echo
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from processes import ENVS
from rollouts import recipe

from rollcast.envserver import RemoteEnv, RemoteVectorEnv
from rollcast.runtime.errors import RollcastError

MODES = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


def assert_same_play(remote, local, steps=12, parts=slice(None), **start):
    start = start or {"seed": 5}
    assert remote.observation_space == local.observation_space
    assert remote.action_space == local.action_space
    assert data_equivalence(remote.reset(**start)[parts], local.reset(**start)[parts], exact=True)
    local.action_space.seed(0)
    for _ in range(steps):
        action = local.action_space.sample()
        ours = remote.step(action)[parts]
        theirs = local.step(action)[parts]
        assert data_equivalence(ours, theirs, exact=True), (ours, theirs)


@pytest.mark.parametrize("name", [name for name in SPACES if name != "text"])
def test_a_trajectory_equals_the_local_one_for_every_space(name):
    with thread_server(recipe("Echo", observes=name), capacity=3) as address:
        for mode in MODES:
            # In same-step mode the infos hold arrays of objects, so they are left out.
            parts = slice(4) if mode is AutoresetMode.SAME_STEP else slice(None)
            local = SyncVectorEnv([lambda: Echo(name)] * 3, autoreset_mode=mode)
            with closing(RemoteVectorEnv(address, autoreset_mode=mode)) as remote:
                assert_same_play(remote, local, parts=parts)


def test_several_servers_give_stacks_final_observations_and_infos_as_one_vector_does(shell):
    def stacked():
        return gym.wrappers.FrameStackObservation(
            gym.wrappers.TransformObservation(Counter(), np.copy, None), 3
        )

    options = f"{ENVS}:Counter", "--wrapper=FrameStackObservation(3)"
    servers = (
        shell.serve(*options, "--envs=3", "--workers=2"),
        shell.serve(*options, "--envs=2", "--workers=1", "--isolate"),
    )
    for mode in MODES:
        with closing(RemoteVectorEnv([s.address for s in servers], autoreset_mode=mode)) as remote:
            assert_same_play(
                remote,
                SyncVectorEnv([stacked] * 5, autoreset_mode=mode),
                30,
                seed=[9, 3, 4, 1, 2**40],
            )


def test_cartpole_takes_gymnasiums_wrappers_renders_and_passes_its_checker(shell):
    def wrapped(env):
        return wrappers.NormalizeReward(
            wrappers.NormalizeObservation(wrappers.FlattenObservation(env))
        )

    address = shell.serve("CartPole-v1", "--envs=4", "--workers=2").address
    local = gym.make_vec("CartPole-v1", 4, "sync", render_mode="rgb_array")
    with closing(RemoteVectorEnv(address)) as remote:
        start = {"seed": 3, "options": {"low": -0.1, "high": 0.1}}
        assert_same_play(wrapped(remote), wrapped(local), 60, **start)
        assert np.array_equal(remote.render(), local.render())
        counted = wrappers.RecordEpisodeStatistics(remote)
        counted.reset(seed=0)
        for _ in range(15):
            counted.step(np.zeros(4, int))
        assert list(counted.return_queue) == list(counted.length_queue) != []
        with pytest.raises(RollcastError, match="shapes"):
            remote.step(np.zeros(3, int))
        with pytest.raises(RollcastError, match="whole numbers"):
            remote.step([0.9] * 4)
        with pytest.raises(RollcastError, match="Another run holds"):
            RemoteEnv(address, connect_timeout_s=0.2)
    with pytest.raises(gym.error.ClosedEnvironmentError):
        remote.render()
    with pytest.raises(RollcastError, match="offer 4"):
        RemoteVectorEnv(address, 5, autoreset_mode="SAME_STEP")
    with RemoteEnv(address) as one:
        check_env(one)


def test_one_environment_takes_options_and_recovers_from_an_error():
    with thread_server(recipe("Chores"), capacity=1) as address, RemoteEnv(address) as remote:
        options = {"task": 2, "more": {"array": np.eye(2), "text": "é"}}
        assert_same_play(remote, Chores(), 2, seed=1, options=options)
        with pytest.raises(gym.error.ResetNeeded):
            remote.step(0)
        with pytest.raises(RollcastError, match="ValueError"):
            remote.reset(options={"task": "no number"})
        assert remote.reset()[0] == 50
