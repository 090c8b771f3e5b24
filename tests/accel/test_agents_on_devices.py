"""Agents that act and learn on OpenCL and CUDA, against the same agents on the CPU."""

import re

import numpy as np
import pytest
from backends import backend_named, on
from bandit import BANDIT_OVERRIDES
from processes import EXAMPLES
from rollouts import agent_for, alone, collect

from rollcast.accel.devices import load_backend
from rollcast.accel.network import initial_parameters
from rollcast.agents import Rank
from rollcast.envserver.recipe import Recipe
from rollcast.learner.collective import SingleRank

CARTPOLE = Recipe("CartPole-v1")
PENDULUM = Recipe("Pendulum-v1")
REPLAY = {"warmup_steps": 8, "minibatch": 16, "hidden": [16], "buffer_size": 300}
AGENTS = {
    "ppo": (PENDULUM, {"unroll": 8, "epochs": 2, "normalize_observations": True}),
    "a2c": (CARTPOLE, {}),
    "dqn": (CARTPOLE, REPLAY | {"dueling": True, "target_every": 3}),
    "apex": (CARTPOLE, REPLAY),
    "td3": (PENDULUM, REPLAY),
    "sac": (PENDULUM, REPLAY | {"temperature": 0.5}),
}


@on("opencl", "cuda")
@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_learns_on_a_device_what_it_does_on_the_cpu_and_resumes_there(backend, name):
    recipe, settings = AGENTS[name]
    agent = agent_for(recipe, name, **settings)
    rank = Rank(backend_named(backend), SingleRank(), 0, 3)
    on_cpu = agent.learner(alone())
    on_device = agent.learner(rank)
    steps = 0
    start = on_cpu.state()["parameters"].copy()
    policy = agent.policy(load_backend(), on_cpu.weights())
    for rollout in collect(recipe, 3, agent.config.unroll, 3, 1, policy):
        expected = on_cpu.update([rollout], steps)
        metrics = on_device.update([rollout], steps)
        steps += rollout.reward.size
        assert metrics == pytest.approx(expected, rel=1e-2, abs=1e-4)
    resumed = agent.learner(rank)
    resumed.restore(on_device.state(), steps)
    assert abs(on_cpu.state()["parameters"] - start).max() > 2e-4
    for learner in (on_device, resumed):
        for part in ("weights", "state"):
            for key, array in getattr(learner, part)().items():
                np.testing.assert_allclose(
                    array, getattr(on_cpu, part)()[key], 1e-2, 3e-5, err_msg=key
                )


@on("torch", "cuda")
def test_a_users_module_runs_through_torch_as_on_the_cpu(backend):
    network = agent_for(CARTPOLE, network=f"{EXAMPLES}/own_network.py:Residual").network
    rng = np.random.default_rng(0)
    parameters = initial_parameters(network, rng)
    x = rng.random((5, 4), np.float32)
    results = []
    for name in ("cpu", backend):
        model = backend_named(name).model(network, parameters)
        outputs, tape = model.forward([x])
        results.append([*outputs, model.backward(tape, [np.ones_like(y) for y in outputs])[0]])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


@on("opencl", "cuda")
def test_dqn_learns_with_everything_on_the_device(shell, backend):
    everything = [f"layout.{role}={backend}" for role in ("inference", "learning", "replay")]
    dqn = "agent=dqn agent.prioritized=true agent.lr=0.01 agent.hidden=[32] agent.warmup_steps=128"
    short = "training.steps=512", "layout.envs=inline", "layout.actors=1"
    run = shell.train(*BANDIT_OVERRIDES, *dqn.split(), *short, *everything)
    placement = rf"inference {backend}:\d, learning {backend}:\d, replay {backend}:\d"
    assert re.search(placement, run.output)
    assert shell.score(run, 50) > 0.95  # at random it is a third


@on("opencl", "cuda")
def test_pongs_cnn_acts_on_the_device_as_on_the_cpu(cli, backend):
    short = "environment=pong", "environment.count=2", "agent.unroll=4", "training.steps=16"
    run = cli.train(*short, f"layout.inference={backend}")
    on_device = f"layout.inference={backend}", "environment.max_episode_steps=40"
    output = cli.run("rollcast", "test", run.path, *on_device, "--episodes", 1)
    assert "of actions the CPU's" in output
    inference = run.read("test-results.json")["inference"]
    assert inference["agreement"] > 0.9
    assert inference["latency_ms"] > 0
