"""Served environments as Gymnasium's own, held equal to the same ones in this process."""

import sys
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from envs import SPACES, Chores, Counter, Echo
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from processes import ENVS, EXAMPLES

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
def test_a_trajectory_equals_the_local_one_for_every_space(shell, name):
    server = shell.serve(f"{ENVS}:Echo", f"--kwarg=observes={name}", "--envs=3", "--workers=1")
    for mode in MODES:
        with closing(RemoteVectorEnv(server.address, autoreset_mode=mode)) as remote:
            local = SyncVectorEnv([lambda: Echo(name)] * 3, autoreset_mode=mode)
            assert_same_play(remote, local, parts=slice(4) if mode is MODES[1] else slice(None))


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


def test_one_environment_takes_options_and_recovers_from_an_error(shell):
    with RemoteEnv(shell.serve(f"{ENVS}:Chores", "--workers=1").address) as remote:
        options = {"task": 2, "more": {"array": np.eye(2), "text": "é"}}
        assert_same_play(remote, Chores(), 2, seed=1, options=options)
        with pytest.raises(gym.error.ResetNeeded):
            remote.step(0)
        with pytest.raises(RollcastError, match="ValueError"):
            remote.reset(options={"task": "no number"})
        assert remote.reset()[0] == 50


def test_served_pong_equals_ale_pys_vector_and_the_example_shows_a_game(shell):
    from ale_py.vector_env import AtariVectorEnv

    limit = "--kwarg=max_num_frames_per_episode=160"
    address = shell.serve("pong", "--envs=3", "--workers=2", limit).address
    local = AtariVectorEnv(
        "pong", 3, stack_num=1, reward_clipping=False, max_num_frames_per_episode=160
    )
    with closing(RemoteVectorEnv(address)) as remote:
        assert np.array_equal(remote.reset(seed=7)[0][:, -1:], local.reset(seed=7)[0])
        ends = 0
        for action in np.random.default_rng(0).integers(6, size=(90, 3)):
            seen, *ours, info = remote.step(action)
            frames, *theirs, _ = local.step(action)
            assert np.array_equal(seen[:, -1:], frames) and np.array_equal(ours, theirs)
            ends += ours[2].sum()
        assert ends and info["lives"].dtype.kind == "i"
    dummies = {"SDL_VIDEODRIVER": "dummy"}
    assert "return" in shell.run(sys.executable, EXAMPLES / "random_pong.py", address, **dummies)


def test_stable_baselines_learns_against_a_server(shell):
    address = shell.serve("cartpole", "--workers=1").address
    output = shell.run(
        sys.executable, EXAMPLES / "stable_baselines.py", 7000, address, OMP_NUM_THREADS=1
    )
    returns = [float(line.split("|")[2]) for line in output.splitlines() if "ep_rew_mean" in line]
    assert returns[-1] > 1.5 * returns[0]
