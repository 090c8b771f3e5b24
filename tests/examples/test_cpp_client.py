"""The C++ client, built with CMake."""

import os
import re
import shutil

import gymnasium as gym
import pytest
from env_servers import thread_server
from other_user import tunnel
from processes import EXAMPLES

from rollcast.envserver.recipe import Recipe
from rollcast.experiments import load_policy


def episode_length(policy):
    """Play CartPole with seed 0, as the client does."""
    env = gym.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    steps = 0
    done = False
    while not done:
        action, _ = policy.predict(observation, deterministic=True)
        observation, _, terminated, truncated, _ = env.step(action)
        steps += 1
        done = terminated or truncated
    return steps


@pytest.mark.needs("cmake", "make", "g++", "cppzmq-dev", "libmsgpack-cxx-dev", "nlohmann-json3-dev")
def test_the_cpp_client_plays_at_random_and_as_the_policy_does(shell, cli):
    shell.run("cmake", "-S", EXAMPLES / "cpp_client", "-B", "build")
    shell.run("cmake", "--build", "build", "--parallel", 2)
    play = shell.folder / "build/play"

    pong = shell.serve(
        "pong",
        "--kwarg=preprocess=false",
        "--kwarg=frameskip=4",
        "--max-episode-steps=200",
        "--wrapper=rollcast.envserver.envs.pong:FrameDifferences",
        "--envs=1",
    )
    assert re.search(r"return -\d+ in 200 steps", shell.run(play, pong.address))
    if os.geteuid() == 0:
        with tunnel(pong.address) as theirs:
            assert "belongs to another user" in shell.run(play, theirs, status=1)
    run = cli.train(
        "agent=reinforce",
        f"environment.servers={pong.address}",
        "agent.hidden=[200]",
        "agent.unroll=4",
        "training.steps=1",
    )
    output = shell.run(play, pong.address, run.checkpoint.path)
    assert re.search(r"libtorch: [\d.]+ us", output)
    assert ("cuda:" in output) == bool(shutil.which("nvcc"))

    run = cli.train("training.steps=1500", "agent.normalize_observations=true")
    steps = episode_length(load_policy(run.path))
    assert steps > 15
    with thread_server(Recipe("CartPole-v1", vectorize="scalar"), capacity=1) as cartpole:
        output = shell.run(play, cartpole, run.checkpoint.path)
    assert f"return {steps} in {steps} steps" in output
    assert "The policy takes 4" in shell.run(play, pong.address, run.checkpoint.path, status=1)
