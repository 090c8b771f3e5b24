"""Convolutions of bytes, which share their repeated windows, against torch."""

import pytest
import torch
from compiling import assert_close, assert_compiles, record, run, with_parameters
from torch import nn

from rollcast.accel.graph.batching import with_rows

NATURE = (32, 8, 4), (64, 4, 2), (64, 3, 1)
"""These take the kernels' whole squares and panels."""
SMALL = (5, 4, 4), (3, 3, 2)


def encoder(layers):
    torch.manual_seed(0)
    modules = []
    channels = 3
    for outputs, kernel, stride in layers:
        modules += nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()
        channels = outputs
    return nn.Sequential(*modules, nn.Flatten())


def frames(count, is_channels_last=False, dtype=torch.uint8):
    images = torch.randint(256, (count, 3, 52, 44)).to(dtype)
    images[1:, :, :30] = images[0, :, :30]
    return images.permute(0, 2, 3, 1).contiguous() if is_channels_last else images


def passes_of(program):
    """Return the names of the stack's passes that a program calls, and its number of products."""
    kernels = program._plan.kernels
    products = sum(step.op == "dot" for kernel in kernels for step in kernel.steps)
    return [x.call.function.__name__ for x in kernels if x.call], products


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "count", "is_channels_last", "dtype"),
    [
        (NATURE, 3, False, torch.uint8),
        (NATURE, 1, True, torch.uint8),
        (((72, 8, 4), (130, 3, 1)), 3, False, torch.int8),
        (SMALL, 37, True, torch.uint8),
        (((4, 5, 3),), 37, False, torch.uint8),
    ],
)
def test_outputs_and_gradients_equal_autograd(layers, count, is_channels_last, dtype):
    def features(network, images):
        return network((images.permute(0, 3, 1, 2) if is_channels_last else images) / 255)

    function, own = with_parameters(encoder(layers), features)
    inputs = [frames(count, is_channels_last, dtype), *own]
    program = assert_compiles(function, inputs, threads=(1, 2, 3), tolerance=1e-4)
    assert passes_of(program) == (["forward", "backward"], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "features",
    [
        lambda network, x: network(x - 0.5),
        lambda network, x: (hidden := network[:2](x), network[2:](hidden)),
        lambda network, x: network[2:](network[:2](x).reshape(-1, 5, 11, 13)),
        lambda network, x: (network(x), network(x.flip(0)[1:]), network(x * 0)),
    ],
    ids=["shifted", "inner output used", "reshaped between", "several passes"],
)
def test_networks_that_are_nearly_a_stack_are_still_right(features):
    function, own = with_parameters(encoder(SMALL), lambda network, x: features(network, x / 255))
    assert_compiles(function, [frames(3), *own], tolerance=1e-4)


@pytest.mark.parametrize(("rows", "is_channels_last"), [(1, False), (5, True), (40, False)])
@torch.no_grad()
def test_an_acting_graph_shares_windows_across_its_rows(rows, is_channels_last):
    network = encoder(SMALL)

    def features(images):
        return network((images.permute(0, 3, 1, 2) if is_channels_last else images).float() / 255)

    images = frames(rows, is_channels_last)
    expected = features(images)
    one = {"x": images[:1].clone(), "y": expected[:1].clone()}
    recorder = record(lambda: one["y"].copy_(features(one["x"])), one)
    batch = {"x": images, "y": torch.zeros_like(expected)}
    program = run(with_rows(recorder.graph(), rows, one), recorder.arrays | batch, threads=2)
    assert_close(batch["y"], expected)
    assert passes_of(program) == (["forward"], 0)
