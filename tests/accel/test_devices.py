"""Agents on OpenCL and CUDA, and what is said of a device that will not do."""

import ctypes
import re

import numpy as np
import pytest
import torch
from backends import backend_named, needs_gpu, on
from processes import ALONE, EXAMPLES, RANKS
from rollouts import agent_for, alone, collect

from rollcast.accel import devices
from rollcast.accel.backend import DeviceError
from rollcast.accel.cuda.runtime import compile_kernels, pack_arguments
from rollcast.accel.devices import Device, choose_device, load_backend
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
    "td3": (PENDULUM, REPLAY),
    "sac": (PENDULUM, REPLAY | {"temperature": 0.5}),
}


@on("opencl", "cuda")
@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_learns_on_a_device_what_it_does_on_the_cpu_and_resumes_there(backend, name):
    made, settings = AGENTS[name]
    agent = agent_for(made, name, **settings)
    rank = Rank(backend_named(backend), SingleRank(), 0, 3)
    on_cpu = agent.learner(alone())
    on_device = agent.learner(rank)
    steps = 0
    start = on_cpu.state()["parameters"].copy()
    policy = agent.policy(load_backend(), on_cpu.weights())
    for rollout in collect(made, 3, agent.config.unroll, 3, 1, policy):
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


def test_steady_work_allocates_nothing_and_is_timed_by_its_events():
    backend = load_backend(choose_device("opencl", False))
    agent = agent_for(CARTPOLE, "apex", **REPLAY)
    learner = agent.learner(Rank(backend, SingleRank(), 0, 3))
    blocks = []
    (rollout,) = collect(CARTPOLE, 3, 16, 1, 1, agent.policy(backend, learner.weights()))
    for turn in range(8):
        learner.update([rollout], 48 * turn)
        collect(CARTPOLE, 3, 16, 1, 1, agent.policy(backend, learner.weights()))
        blocks.append(backend.runtime.pool.held_blocks + backend.runtime.pool.active_blocks)
    assert blocks[3] == blocks[-1]
    assert (
        list(backend.times) == ["copy in", "compute", "copy out"]
        and min(backend.times.values()) > 0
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


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_kernels_compile_for_cuda(architecture):
    cubin = compile_kernels(architecture)
    assert cubin.startswith(b"\x7fELF") and b"tree_find\0" in cubin and b"convolve\0" in cubin


def test_cuda_is_given_a_pointer_to_each_argument():
    slots, pointers = pack_arguments((-3, 0.5, tensor := torch.zeros(1)))
    kinds = ctypes.c_int32, ctypes.c_float, ctypes.c_uint64
    read = [kind.from_address(at).value for kind, at in zip(kinds, pointers.tolist(), strict=True)]
    assert read == [-3, 0.5, tensor.data_ptr()] and len(slots) == 3


def test_auto_takes_gpus_in_turn_for_images_only(monkeypatch):
    monkeypatch.setattr(
        devices, "_cuda_devices", lambda: [Device(f"cuda:{n}", "gpu", "", 0) for n in (0, 1)]
    )
    assert [choose_device("auto", True, rank) for rank in range(3)] == [
        "cuda:0",
        "cuda:1",
        "cuda:0",
    ]
    assert (choose_device("auto", False), choose_device("CUDA:1", False)) == ("cpu", "cuda:1")
    with pytest.raises(DeviceError, match=r"no device cuda:2. Choose from cuda:0"):
        choose_device("cuda:2", False)


def test_ranks_share_out_one_drivers_devices_and_not_the_same_hardware_twice(monkeypatch):
    offered = [Device(f"opencl:{n}", "gpu", "", 0, driver=name) for n, name in enumerate("aabb")]
    monkeypatch.setattr(devices, "_opencl_devices", lambda: offered)
    assert [choose_device("opencl", False, rank)[-1] for rank in range(4)] == list("0101")


def test_devices_are_listed_and_an_absent_one_is_an_error(shell):
    listed = shell.run("rollcast", "devices", CUDA_VISIBLE_DEVICES="")
    assert re.search(r"(?s)^cpu .*\ncuda +There is no CUDA device.*\nopencl:0 ", listed)
    for setting, message in [
        ("layout.learning=cuda", "There is no CUDA device"),
        ("layout.inference=opencl:99", "Choose from opencl:0"),
        ("layout.replay=opencl", "agent.prioritized=true"),
        ("layout.inference=gpu", "not a device"),
    ]:
        assert message in shell.run(*ALONE, setting, status=1, CUDA_VISIBLE_DEVICES="")
    assert not list(shell.folder.glob("runs/*"))


@pytest.mark.parametrize(("role", "launcher"), [("inference", ALONE), ("learning", RANKS)], ids=str)
def test_a_network_that_a_device_cannot_run_is_an_error(shell, role, launcher):
    run = shell.train("agent.recurrent=gru", f"layout.{role}=opencl", launcher=launcher, status=1)
    assert run.output.count("error: ") == 1 and "Restarting" not in run.output
    assert re.search(rf"no kernel for a recurrent core.*layout.{role}=cpu", run.output)


@on("opencl", "cuda")
def test_dqn_learns_with_everything_on_the_device(shell, backend):
    everything = [f"layout.{role}={backend}" for role in ("inference", "learning", "replay")]
    run = shell.train("agent=dqn", "agent.prioritized=true", "training.steps=12000", *everything)
    assert re.search(
        rf"inference {backend}:\d, learning {backend}:\d, replay {backend}:\d", run.output
    )
    assert shell.score(run) > 100  # at random it is 22


@on("opencl", "cuda")
def test_pongs_cnn_acts_on_the_device_as_on_the_cpu(shell, backend):
    short = "environment=pong", "environment.count=2", "agent.unroll=8", "training.steps=32"
    run = shell.train(*short, f"layout.inference={backend}")
    there = f"layout.inference={backend}", "environment.max_episode_steps=40", "--episodes", 1
    assert "of actions the CPU's" in shell.run("rollcast", "test", run.path, *there)
    inference = run.read("test-results.json")["inference"]
    assert inference["agreement"] > 0.9 and inference["latency_ms"] > 0


@needs_gpu
def test_cuda_is_taken_unasked_for_images_on_two_ranks(shell):
    run = shell.train("environment=pong", "agent.unroll=32", "training.steps=1024", launcher=RANKS)
    assert "inference cuda:0, learning cuda:0" in run.output and run.summary["restarts"] == 0
