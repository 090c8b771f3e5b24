"""The parts of the CUDA runtime that need no GPU."""

import ctypes
from unittest.mock import MagicMock

import pytest
import torch
from every_operation import arithmetic, gradients

from rollcast.accel.cuda.runtime import architecture_for, compile_kernels, pack_arguments
from rollcast.accel.portable.program import PortableProgram
from rollcast.accel.portable.runtime import read_source


@pytest.mark.slow
@pytest.mark.parametrize(("case", "architecture"), [(arithmetic, "sm_80"), (gradients, "sm_90")])
def test_every_operation_compiles_for_cuda(case, architecture):
    runtime = MagicMock(has_doubles=True)
    PortableProgram(runtime, case()[0], None, learns=False)
    source, name = runtime.function.call_args.args
    cubin = compile_kernels(source, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert f".text.{name}\0".encode() in cubin


def test_cuda_is_given_a_pointer_to_each_argument():
    tensor = torch.zeros(1)
    slots, pointers = pack_arguments((-3, tensor))
    kinds = ctypes.c_int32, ctypes.c_uint64
    read = [kind.from_address(at).value for kind, at in zip(kinds, pointers.tolist(), strict=True)]
    assert read == [-3, tensor.data_ptr()]
    assert len(slots) == 2


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    assert architecture_for(90) == "sm_90"
    ptx = compile_kernels(read_source("sum_tree.cl"), architecture_for(990))
    assert b".entry tree_find" in ptx
    assert ptx.endswith(b"\0")  # the driver reads PTX as a C string
