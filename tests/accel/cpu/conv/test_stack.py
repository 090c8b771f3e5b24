"""The Nature CNN's own sizes, which take the kernels' whole squares and panels, against torch."""

import numpy as np
import pytest
import torch
from torch_reference import assert_close, reference

from rollcast.accel.cpu.model import CpuModel
from rollcast.accel.network import Conv, Dense, Encoder, Head, Network, initial_parameters

NATURE = Conv(32, 8, 4), Conv(64, 4, 2), Conv(64, 3, 1)


@pytest.mark.parametrize("convs", [NATURE, (Conv(72, 8, 4), Conv(130, 3, 1))])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_outputs_and_gradients_equal_autograd(convs, dtype):
    rng = np.random.default_rng(0)
    network = Network((Encoder((3, 52, 44), convs, scale=1 / 255),), (Head((Dense(2),)),))
    parameters = initial_parameters(network, rng)
    images = rng.integers(256, size=(3, 3, 52, 44)).astype(dtype)
    images[1, :, :30] = images[0, :, :30]
    d_y = rng.standard_normal((3, 2), np.float32)
    model = CpuModel(network, parameters)
    (y,), tape = model.forward([images])

    leaf = torch.tensor(parameters, dtype=torch.float64, requires_grad=True)
    (expected,) = reference(network, leaf, [torch.tensor(images.astype("f8"))])
    expected.backward(torch.tensor(d_y, dtype=torch.float64))
    assert_close(y, expected)
    gradient = model.backward(tape, [d_y])[0]
    for tensor in network.tensors:
        assert_close(gradient[tensor.start : tensor.stop], leaf.grad[tensor.start : tensor.stop])
