"""`auto` tries a GPU before it uses one. These GPUs are stand-ins that compute on the CPU."""

import pytest
from backends import backend_named, needs_gpu
from torch_devices import DeviceBackend
from whole_updates import agent_of

from rollcast.accel import devices
from rollcast.deploy import device_check
from rollcast.deploy.layout import LayoutConfig
from rollcast.deploy.placement import choose_placement

CASES = ["ppo images", "ppo lstm", "reinforce", "apex", "td3", "sac"]


class Crashing(DeviceBackend):
    def torch_device(self, *_):
        raise RuntimeError("CUDA error: no kernel image is available\nand much more")

    run = torch_device


class Scrambling(DeviceBackend):
    """Its copies to the device come out in the wrong order, and its kernels do nothing."""

    def run(self, programs):
        pass

    def torch_device(self):
        device = super().torch_device()
        upload = device.upload
        device.upload = lambda x: upload(x[::-1] if x.ndim and x.dtype in ("f4", "u1") else x)
        return device


def placement_with(backend, monkeypatch, **layout):
    monkeypatch.setattr(devices, "_warned", set())
    monkeypatch.setattr(device_check, "choose_device", lambda *_: "cuda:0")
    load = devices.load_backend
    monkeypatch.setattr(device_check, "load_backend", lambda *x, **_: backend if x else load())
    return choose_placement(LayoutConfig(**layout), agent_of("dqn images", prioritized=True), 0)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_sound_device_passes(case):
    backend = DeviceBackend()
    assert device_check.check_learning(agent_of(case), backend) is None
    assert backend.device.capturer.replays or case == "reinforce"
    assert device_check.check_inference(agent_of(case), backend) is None


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"network": "own_networks:Regularized"}])
def test_noise_does_not_hide_a_wrong_update(settings):
    agent = agent_of("sac", **settings)
    assert device_check.check_learning(agent, DeviceBackend()) is None
    assert "off by" in device_check.check_learning(agent, Scrambling())


@needs_gpu
@pytest.mark.parametrize("case", CASES)
def test_cuda_passes(case):
    assert device_check.check_learning(agent_of(case), backend_named("cuda")) is None
    assert device_check.check_inference(agent_of(case), backend_named("cuda", False)) is None


def test_auto_takes_a_gpu_that_passes_and_keeps_replay_there(monkeypatch, caplog):
    assert placement_with(DeviceBackend(), monkeypatch)[:3] == ("cuda:0",) * 3
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (Crashing(), "RuntimeError: CUDA error: no kernel image is available. To"),
        (Scrambling(), "off by"),
    ],
)
def test_auto_falls_back_and_says_why(backend, cause, monkeypatch, caplog):
    assert placement_with(backend, monkeypatch)[:3] == ("cpu",) * 3
    assert "Using the CPU for learning, since cuda:0 failed a trial" in caplog.text
    assert cause in caplog.text


def test_a_gpu_that_is_named_is_not_tried(monkeypatch):
    placement = placement_with(Crashing(), monkeypatch, inference="cuda", learning="cuda")
    assert placement.learning == "cuda:0"
