"""Agents that act and learn on OpenCL and CUDA, against the same agents on the CPU."""

import re
from datetime import timedelta

import numpy as np
import pytest
import torch
from backends import backend_named, needs_gpu, on
from bandit import BANDIT_OVERRIDES
from whole_updates import (
    agent_of,
    assert_same_learning,
    each_case,
    fingerprint,
    keyed_noise,
    learn,
    learner_of,
    rollouts_of,
)

from rollcast.accel.cuda.device import CudaDevice
from rollcast.agents.common.interface import UpdateError
from rollcast.deploy.device_check import check_inference, check_learning

ON_OPENCL = ["ppo box normalized", "ppo small images", "reinforce", "apex", "td3", "pqn"]


@on("opencl")
@pytest.mark.parametrize("case", ON_OPENCL)
def test_opencl_learns_what_the_torch_definition_does(backend, case):
    learner = learner_of(agent_of(case), backend_named(backend))
    with keyed_noise():
        reference = learner_of(agent_of(case, fused=False))
        assert_same_learning(learner, reference, rollouts_of(case, rounds=3))


@on("opencl", "cuda")
@pytest.mark.parametrize("case", ["ppo box normalized", "apex", "sac"])
def test_a_checkpoint_of_the_cpu_loads_on_a_device(backend, case):
    on_cpu = learner_of(agent_of(case))
    learn(on_cpu, rollouts_of(case, rounds=2))
    on_device = learner_of(agent_of(case), backend_named(backend))
    on_device.restore(on_cpu.state(), getattr(on_cpu, "steps", 0))
    np.testing.assert_equal(on_device.weights(), on_cpu.weights())
    np.testing.assert_equal(on_device.state(), on_cpu.state())


@needs_gpu
@each_case
def test_cuda_graphs_learn_what_the_cpu_does(case, caplog):
    learner = learner_of(agent_of(case), backend_named("cuda"))
    with keyed_noise():
        reference = learner_of(agent_of(case, fused=False))
        assert_same_learning(learner, reference, rollouts_of(case, rounds=5), 0.05)
    assert "eager torch" not in caplog.text


@needs_gpu
@pytest.mark.parametrize("case", ["rainbow", "tqc", "ppo images"])
def test_cuda_graphs_repeat_bit_for_bit_among_dead_ones(case, caplog):
    """Each learner is garbage by the time that the next one captures."""
    changes = {"atoms": 51, "minibatch": 512} if case == "rainbow" else {}
    rollouts = rollouts_of(case, rounds=5, agent=agent_of(case, **changes))
    found = []
    for _ in range(3):
        learner = learner_of(agent_of(case, **changes), backend_named("cuda"))
        learn(learner, rollouts)
        found.append(fingerprint(learner))
    assert found[0] == found[1] == found[2]
    assert "eager torch" not in caplog.text


@needs_gpu
def test_a_debug_run_acts_and_captures_on_cuda_in_one_process(shell):
    on_cuda = "layout.learning=cuda", "layout.inference=cuda"
    run = shell.train("executor=debug", *on_cuda, "training.steps=4096")
    assert "as CUDA graphs" in run.output
    assert "eager torch" not in run.output


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two CUDA devices")
def test_nccl_reduces_on_a_cuda_device_that_is_not_the_ranks_number():
    group = CudaDevice(1).process_group(torch.distributed.HashStore(), 0, 1, timedelta(minutes=1))
    tensor = torch.ones(3, device="cuda:1")
    group.allreduce([tensor]).wait()
    assert tensor.tolist() == [1, 1, 1]


@needs_gpu
def test_a_users_module_acts_and_learns_on_cuda():
    agent = agent_of("ppo", network="own_networks:Regularized")
    assert check_learning(agent, backend_named("cuda")) is None
    assert check_inference(agent, backend_named("cuda", learns=False)) is None


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two CUDA devices")
def test_ranks_with_a_cuda_device_each_learn_through_nccl(shell):
    run = shell.train("layout.ranks=2", "layout.learning=cuda", "training.steps=20000")
    assert "reduced by NCCL" in run.output
    assert shell.score(run) > 100


@on("opencl")
def test_opencl_refuses_eager_torch(backend):
    with pytest.raises(UpdateError, match=r"needs compiled learning.* layout\.learning=cpu"):
        learner_of(agent_of("ppo", fused=False), backend_named(backend))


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
