"""Which GPUs are used, and what is said of the others. torch's view of them is mocked."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from rollcast.accel import devices
from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device

TARGETS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def install(monkeypatch):
    """Return a function that gives torch cards of these capabilities, or an error at start-up."""

    def install(*capabilities, targets=TARGETS, hip=None, error=None):
        cards = [
            SimpleNamespace(name=f"card {n}", major=n // 10, minor=n % 10, total_memory=1)
            for n in capabilities
        ]
        monkeypatch.setattr(torch.version, "cuda", None if hip else "13.2")
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
        monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(error)))

    monkeypatch.setattr(devices, "_warned", set())
    return install


@pytest.mark.parametrize(
    ("target", "usable"),
    [
        ("sm_86", [86, 89]),
        ("compute_86", [86, 89, 90, 100, 103, 120]),
        ("sm_100a", [100]),
        ("compute_100a", [100]),
        ("compute_100f", [100, 103]),
    ],
)
def test_ranks_share_out_only_the_cards_that_torch_has_kernels_for(install, target, usable):
    cards = [61, 70, 80, 86, 89, 90, 100, 103, 120]
    install(*cards, targets=[target])
    chosen = {choose_device("auto", True, rank) for rank in range(len(cards))}
    assert chosen == {f"cuda:{cards.index(card)}" for card in usable}


@pytest.mark.parametrize(
    ("cards", "options", "reason"),
    [
        ([70], {}, "cuda:0 (card 70) cannot be used. It is sm_70"),
        ([90], {"hip": "6.4", "targets": ["gfx90a"]}, "ROCm"),
        (
            [],
            {"error": "The NVIDIA driver on your system is too old (found version 12020). Please"},
            "driver is too old: it supports CUDA 12.2",
        ),
        ([], {"error": "Error 803: unsupported display driver"}, "CUDA cannot start: Error 803"),
    ],
)
def test_auto_says_once_why_it_leaves_a_gpu_and_cuda_is_an_error(
    install, caplog, cards, options, reason
):
    install(*cards, **options)
    assert [choose_device("auto", True, rank) for rank in (0, 0, 1)] == ["cpu"] * 3
    (warning,) = caplog.messages
    assert reason in warning
    for name in ("cuda", "cuda:0"):
        with pytest.raises(DeviceError, match=r"cpu\.$") as error:
            choose_device(name, True)
        assert reason in str(error.value)


@pytest.mark.parametrize("error", ["Found no NVIDIA driver on your", "No CUDA GPUs are available"])
def test_auto_says_nothing_where_there_is_no_gpu(install, caplog, error):
    install(error=error)
    assert choose_device("auto", True) == "cpu"
    assert not caplog.messages


def test_an_unusable_card_beside_a_usable_one_is_listed_with_its_reason(install, cli, caplog):
    install(61, 90)
    assert choose_device("auto", True) == "cuda:1"
    assert "cuda:0 (card 61) cannot be used" in caplog.text
    assert cli.run("rollcast", "devices").count("It cannot be used. It is sm_") == 1
