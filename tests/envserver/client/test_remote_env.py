"""RemoteVectorEnv and RemoteEnv, compared with the same environments in this process."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from env_servers import thread_server
from envs import SPACES, Chores, Counter, Echo
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from processes import ENVS, until
from rollouts import recipe

from rollcast.envserver import RemoteEnv, RemoteVectorEnv
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.errors import RollcastError

STEPPED_ENVS = Path(ENVS).with_name("stepped_envs.py")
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


@pytest.mark.slow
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


def test_a_step_runs_between_send_and_recv_and_misuse_loses_nothing(shell):
    began = shell.folder / "began"
    options = f"--kwarg=began={began}", "--envs=2", "--workers=2"
    address = shell.serve(f"{STEPPED_ENVS}:Stamper", *options).address
    with closing(RemoteVectorEnv(address)) as envs:
        with pytest.raises(ResetNeeded):
            envs.send([0, 0])
        envs.reset()
        for first in range(3):  # the first step goes by ZeroMQ, and the rest by shared memory
            with pytest.raises(NoAsyncCallError, match=r"Call send\(\) first"):
                envs.recv()
            with pytest.raises(RollcastError, match="shapes"):
                envs.send([0])
            began.unlink(missing_ok=True)
            actions = np.array([first, 5])
            envs.send(actions)
            actions[:] = 7
            until(began.exists)
            for call in (envs.reset, envs.render, lambda: envs.send([0, 0])):
                with pytest.raises(AlreadyPendingCallError, match=r"Call recv\(\) first"):
                    call()
            observations, rewards, *_ = envs.recv()
            assert observations.tolist() == [first, 5]
            assert rewards.tolist() == [1 / (9 - first), 1 / 4]
        envs.send([9, 0])
        with pytest.raises(RollcastError, match="ZeroDivisionError"):
            envs.recv()
        with pytest.raises(ResetNeeded):
            envs.send([0, 0])
        envs.reset()
        assert envs.step([1, 2])[0].tolist() == [1, 2]
        envs.send([1, 2])
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.recv()


def test_a_native_vectors_infos_are_the_same_as_columns_or_as_maps(shell):
    options = "--kwarg=mode=NextStep", "--envs=4", "--workers=2"
    address = shell.serve(f"{STEPPED_ENVS}:Scores", *options).address
    with closing(RemoteVectorEnv(address)) as envs:
        envs.reset()
        for row in [[0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 2, 1], [0, 0, 0, 0]]:
            actions = np.array(row)
            info = envs.step(actions)[4]
            if 2 in row:  # only the second group has it
                assert info.pop("_pair").tolist() == [False, False, True, True]
                assert info.pop("pair")[2:].tolist() == [[2, 2], [1, 1]]
            numbers = {"lives": actions, "half": actions / 2, "idle": actions == 0}
            masks = {f"_{key}": np.ones(4, bool) for key in numbers}
            assert data_equivalence(info, numbers | masks, exact=True)
    with RemoteEnv(address) as one:
        one.reset()
        assert one.step(0)[4] == {"lives": 0, "half": 0, "idle": True}


def test_a_reset_within_a_step_keeps_a_native_vectors_final_info():
    scores = Recipe(f"{STEPPED_ENVS}:Scores", kwargs={"mode": "Disabled"})
    with (
        thread_server(scores, capacity=2) as address,
        closing(RemoteVectorEnv(address, autoreset_mode="SAME_STEP")) as envs,
    ):
        envs.reset()
        assert envs.step([0, 0])[4]["idle"].tolist() == [True, True]
        observations, *_, info = envs.step([0, 1])
        assert observations.tolist() == [[1], [0]]
        assert info["final_obs"][1].tolist() == [2]
        assert info["final_info"]["lives"].tolist() == [0, 1]
        assert info["_lives"].tolist() == [True, False]
