"""What the CUDA device asks of torch, with a stand-in for `torch.cuda`."""

import gc
import threading
import weakref
from datetime import timedelta
from unittest.mock import MagicMock, create_autospec

import pytest
import torch

from rollcast.accel.cuda.device import CudaDevice


@pytest.fixture
def device(monkeypatch):
    cuda = MagicMock(graph=create_autospec(torch.cuda.graph))
    monkeypatch.setattr(torch, "cuda", cuda)
    return CudaDevice(1)


def test_a_capture_lets_other_threads_use_the_gpu(device):
    device.capturer.capture(list)
    assert torch.cuda.graph.call_args.kwargs["capture_error_mode"] == "thread_local"


def test_dead_graphs_are_not_collected_during_a_capture(device):
    class DeadLearner:
        def __init__(self):
            self.itself = self

    survived = []

    def work():
        dead = weakref.ref(DeadLearner())
        garbage = [[] for _ in range(10 * gc.get_threshold()[0])]
        survived.append(bool(garbage and dead()))

    device.capturer.capture(work)
    assert survived == [True]
    assert gc.isenabled()


def test_two_threads_capture_in_turn(device):
    order = []
    other = threading.Thread(target=CudaDevice(0).capturer.capture, args=[lambda: order.append(2)])

    def work():
        other.start()
        other.join(0.2)
        order.append(1)

    device.capturer.capture(work)
    other.join()
    assert order == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("callers", "inside"), [(0, 1), (2, 2)], ids=["unset", "strict"])
def test_a_round_uses_kernels_that_repeat_and_leaves_the_callers_choice(device, callers, inside):
    torch.set_deterministic_debug_mode(callers)
    try:
        with device.seeded(0):
            assert torch.get_deterministic_debug_mode() == inside
            assert not torch.utils.deterministic.fill_uninitialized_memory
        assert torch.get_deterministic_debug_mode() == callers
        assert torch.utils.deterministic.fill_uninitialized_memory
    finally:
        torch.set_deterministic_debug_mode(0)


class OldNccl:
    """As in torch 2.11, where the first tensor decides the GPU."""

    Options = MagicMock

    def __init__(self, store, rank, size, options):
        self.bound_device_id = None


class NewNccl(OldNccl):
    """As in torch 2.16, on machines that have two GPUs."""

    def __init__(self, store, rank, size, options, device_id=None):
        self.bound_device_id = device_id or torch.device("cuda", rank % 2)


@pytest.mark.parametrize(("nccl", "bound"), [(OldNccl, None), (NewNccl, torch.device("cuda:1"))])
def test_nccl_is_bound_to_the_ranks_own_gpu(device, monkeypatch, nccl, bound):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", nccl, raising=False)
    assert device.process_group(None, 2, 3, timedelta(1)).bound_device_id == bound
