"""The parts of the CUDA runtime that need no GPU."""

import ctypes

import pytest
import torch

from rollcast.accel.cuda.runtime import compile_kernels, pack_arguments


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
