"""Choosing a device, and the errors for one that is absent or cannot run the agent."""

import re

import pytest
import torch
from backends import needs_gpu
from processes import ALONE, RANKS

from rollcast.accel import devices
from rollcast.accel.backend import Device, DeviceError
from rollcast.accel.devices import choose_device


def test_auto_takes_gpus_in_turn_for_images_only(monkeypatch):
    gpus = [Device(f"cuda:{n}", "gpu", "", 0) for n in (0, 1)]
    monkeypatch.setattr(devices, "_cuda_devices", lambda: gpus)
    chosen = [choose_device("auto", True, rank) for rank in range(3)]
    assert chosen == ["cuda:0", "cuda:1", "cuda:0"]
    assert choose_device("auto", False) == "cpu"
    assert choose_device("CUDA:1", False) == "cuda:1"
    with pytest.raises(DeviceError, match=r"no device cuda:2. Choose from cuda:0"):
        choose_device("cuda:2", False)


def test_ranks_share_out_one_drivers_devices_and_not_the_same_hardware_twice(monkeypatch):
    offered = [Device(f"opencl:{n}", "gpu", "", 0, driver=name) for n, name in enumerate("aabb")]
    monkeypatch.setattr(devices, "_opencl_devices", lambda: offered)
    assert [choose_device("opencl", False, rank)[-1] for rank in range(4)] == list("0101")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_devices_are_listed(cli, no_gpu):
    listed = cli.run("rollcast", "devices")
    assert re.search(r"(?s)^cpu .*\ncuda +There is no CUDA device.*\nopencl:0 ", listed)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("layout.learning=cuda", "There is no CUDA device"),
        ("layout.inference=opencl:99", "Choose from opencl:0"),
        ("layout.replay=opencl", "agent.prioritized=true"),
        ("layout.inference=gpu", "not a device"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused_before_a_run_is_made(
    cli, no_gpu, setting, message
):
    assert message in cli.run(*ALONE, "executor=debug", setting, status=1)
    assert not list(cli.folder.glob("runs/*"))


READS_VALUES = """
from rollcast.agents.ppo import PPO

class Reader(PPO):
    def act(self, nets, observation):
        return super().act(nets, observation * observation.max().item())

    def loss(self, nets, batch):
        return super().loss(nets, batch) * batch.observation.max().item()
"""


@pytest.mark.parametrize(("role", "launcher"), [("inference", ALONE), ("learning", RANKS)], ids=str)
def test_code_that_a_device_cannot_run_is_an_error(shell, role, launcher):
    (shell.folder / "own.py").write_text(READS_VALUES)
    settings = "agent=own.py:Reader", f"layout.{role}=opencl", "layout.envs=inline"
    run = shell.train(*settings, launcher=launcher, status=1)
    assert run.output.count("error: ") == 1
    assert "Restarting" not in run.output
    assert re.search(r"opencl:\d needs compiled .*own.py:\d+ reads a tensor's values", run.output)


@needs_gpu
def test_cuda_is_taken_unasked_for_images_on_two_ranks(shell):
    run = shell.train("environment=pong", "agent.unroll=32", "training.steps=1024", launcher=RANKS)
    assert "inference cuda:0, learning cuda:0" in run.output
    assert run.summary["restarts"] == 0
