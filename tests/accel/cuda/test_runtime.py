"""The parts of the CUDA runtime that need no GPU."""

import ctypes
from unittest.mock import MagicMock, create_autospec

import pytest
import torch

from rollcast.accel.cuda.device import CudaCapturer
from rollcast.accel.cuda.runtime import architecture_for, compile_kernels, pack_arguments


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_kernels_compile_for_cuda(architecture):
    cubin = compile_kernels(architecture)
    assert cubin.startswith(b"\x7fELF")
    assert b"tree_find\0" in cubin
    assert b"convolve\0" in cubin


def test_cuda_is_given_a_pointer_to_each_argument():
    tensor = torch.zeros(1)
    slots, pointers = pack_arguments((-3, 0.5, tensor))
    kinds = ctypes.c_int32, ctypes.c_float, ctypes.c_uint64
    read = [kind.from_address(at).value for kind, at in zip(kinds, pointers.tolist(), strict=True)]
    assert read == [-3, 0.5, tensor.data_ptr()]
    assert len(slots) == 3


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    assert architecture_for(90) == "sm_90"
    ptx = compile_kernels(architecture_for(990))
    assert b".entry tree_find" in ptx
    assert ptx.endswith(b"\0")  # the driver reads PTX as a C string


def test_a_capture_lets_other_threads_use_the_gpu(monkeypatch):
    cuda = MagicMock(graph=create_autospec(torch.cuda.graph))
    monkeypatch.setattr(torch, "cuda", cuda)
    CudaCapturer(torch.device("cuda:0")).capture(list)
    assert cuda.graph.call_args.kwargs["capture_error_mode"] == "thread_local"
