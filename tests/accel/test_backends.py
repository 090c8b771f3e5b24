"""The conformance suite: every backend that is here, against plain torch and its autograd."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from backends import KERNELS, MODELS, backend_named, on
from hypothesis import given
from hypothesis import strategies as st
from torch_reference import assert_close, reference

from rollcast.accel.network import Conv, Core, Dense, Encoder, Head, Network, initial_parameters

TOWER = (Dense(64, "tanh"), Dense(33, "tanh"))
CONVS = (Conv(8, 8, 4), Conv(6, 3, 2))
IMAGE = Encoder((3, 38, 45), CONVS, (Dense(20, "relu"),), scale=1 / 255)
NETWORKS = {
    "towers": Network((Encoder((4,)),), (Head((*TOWER, Dense(2)), 2), Head((*TOWER, Dense(1))))),
    "wide": Network((Encoder((9,)),), (Head((Dense(256, "relu"), Dense(256, "relu"), Dense(3))),)),
    "unbiased": Network(
        (Encoder((7,)),), (Head((Dense(9, "relu", bias=False), Dense(1, bias=False))),)
    ),
    "scorer": Network(
        (Encoder((5,), layers=TOWER),),
        (Head((*TOWER, Dense(1)), action_features=6), Head((Dense(1),))),
    ),
    "mixed": Network((Encoder((5,), layers=TOWER), IMAGE), (Head((Dense(4),)), Head((Dense(1),)))),
}


def check_against_torch(network, inputs, name, rng):
    parameters = initial_parameters(network, rng) + rng.normal(0, 0.02, network.size).astype("f4")
    has_convs = any(encoder.convs for encoder in network.encoders)
    learns = name != "torch" and not (name in ("opencl", "cuda") and has_convs)
    model = backend_named(name, learns).model(network, parameters)
    outputs, tape = model.forward(inputs) if learns else (model.infer(inputs), None)
    d_outputs = [rng.standard_normal(output.shape, np.float32) for output in outputs]

    leaves = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (parameters, *inputs)
    ]
    expected = reference(network, leaves[0], leaves[1:])
    torch.autograd.backward(expected, [torch.tensor(d, dtype=torch.float64) for d in d_outputs])
    for output, inferred, right in zip(outputs, model.infer(inputs), expected, strict=True):
        assert_close(output, right)
        assert_close(inferred, right)
    if not learns:
        return
    d_parameters, d_inputs = model.backward(tape, d_outputs, to_inputs=True)
    np.testing.assert_equal(model.backward(model.forward(inputs)[1], d_outputs)[0], d_parameters)
    for tensor in network.tensors:
        span = slice(tensor.start, tensor.stop)
        assert_close(d_parameters[span], leaves[0].grad[span])
    assert_close(d_inputs[0], leaves[1].grad)


def random_inputs(network, rows, rng):
    return [
        rng.integers(256, size=(rows, *encoder.shape), dtype=np.uint8)
        if encoder.convs
        else rng.standard_normal((rows, *encoder.shape), np.float32)
        for encoder in network.encoders
    ] + [
        rng.standard_normal((rows, 7, h.action_features), np.float32)
        for h in network.heads
        if h.action_features
    ]


@on(*MODELS)
@pytest.mark.parametrize("rows", [1, 2, 130, 300])
@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_outputs_and_gradients_equal_autograd(network, rows, backend):
    rng = np.random.default_rng(rows)
    check_against_torch(network, random_inputs(network, rows, rng), backend, rng)


@on(*MODELS)
@pytest.mark.parametrize(("rows", "dtype"), [(2, "u1"), (150, "u1"), (70, "i1"), (5, "f4")])
@pytest.mark.parametrize("convs", [CONVS, (Conv(5, 3, 2), Conv(4, 2, 3)), (Conv(4, 4, 6),)])
def test_images_that_repeat_themselves_give_the_same_answer(convs, rows, dtype, backend):
    network = replace(NETWORKS["mixed"], encoders=(Encoder((5,)), replace(IMAGE, convs=convs)))
    rng = np.random.default_rng(0)
    vectors, noise = random_inputs(network, rows, rng)
    background = np.where(np.arange(45) < 20, noise[0], 7)
    images = np.where(rng.random(noise.shape) < 0.001, noise, background).astype(dtype)
    check_against_torch(network, [vectors, images], backend, rng)


@on(*KERNELS)
def test_tanh_is_accurate_everywhere_and_lets_nan_through(backend):
    network = Network((Encoder((1,)),), (Head((Dense(1, "tanh"),)),))
    x = np.append(np.linspace(-12, 12, 100_001), [1e30, -1e30, np.nan]).astype("f4")[:, None]
    (y,) = backend_named(backend).model(network, np.array([1, 0], "f4")).infer([x])
    np.testing.assert_allclose(y, np.tanh(x.astype("f8")), rtol=0, atol=4e-7)


@on(*KERNELS)
@pytest.mark.parametrize(
    ("kind", "torch_optimizer"), [("adam", torch.optim.Adam), ("rmsprop", torch.optim.RMSprop)]
)
def test_optimizers_equal_torchs(kind, torch_optimizer, backend):
    rng = np.random.default_rng(0)
    ours = rng.standard_normal(107, np.float32)[7:]
    backend = backend_named(backend)
    theirs = torch.tensor(ours, requires_grad=True)
    optimizer = backend.optimizer(kind, ours)
    expected = torch_optimizer([theirs], 0.01, eps=1e-5)
    for gradient in rng.standard_normal((30, 100), np.float32):
        optimizer.step(gradient, 0.01, scale=0.5)
        theirs.grad = torch.tensor(0.5 * gradient)
        expected.step()
    backend.pull(ours)
    assert_close(ours, theirs)


@on("cpu", "threads")
@pytest.mark.parametrize(("kind", "layer"), [("gru", torch.nn.GRU), ("lstm", torch.nn.LSTM)])
def test_a_core_equals_torchs_run_on_each_episode_alone(kind, layer, backend):
    rng = np.random.default_rng(0)
    core = Core(kind, 6)
    network = Network((Encoder((4,)),), (Head((Dense(2),)),), core)
    parameters = rng.normal(0, 0.5, network.size).astype("f4")
    x = rng.standard_normal((3 * 5, 4), np.float32)
    d_y = rng.standard_normal((3 * 5, 2), np.float32)
    start = rng.standard_normal((3, core.state_size), np.float32)
    first = np.zeros(15, bool)
    first[[2, 5, 13]] = True
    model = backend_named(backend).model(network, parameters)
    (y, states), tape = model.forward([x, start, first])
    d_parameters, _ = model.backward(tape, [d_y])

    leaf = torch.tensor(parameters, requires_grad=True)
    rnn = layer(4, 6)
    outputs = []
    *own, weight, bias = (leaf[t.start : t.stop].view(t.shape) for t in network.tensors)
    own = dict(zip(dict(rnn.named_parameters()), own, strict=True))
    for begin, end in pairwise([0, 2, 5, 10, 13, 15]):
        state = torch.tensor(start[begin // 5][None] * ~first[begin])
        arguments = torch.tensor(x[begin:end]), state if kind == "gru" else state.chunk(2, 1)
        output, last = torch.func.functional_call(rnn, own, arguments)
        assert_close(states[end - 1], (last if kind == "gru" else torch.cat(last, 1))[0])
        outputs.append(output @ weight + bias)
    torch.cat(outputs).backward(torch.tensor(d_y))
    assert_close(y, torch.cat(outputs))
    assert_close(d_parameters, leaf.grad)


@on(*KERNELS)
@given(st.integers(0, 2**32), st.integers(1, 70), st.integers(2, 9))
def test_a_sum_tree_finds_what_a_running_sum_does(backend, seed, size, fanout):
    rng = np.random.default_rng(seed)
    tree = backend_named(backend).sum_tree(size, fanout)
    priorities = np.zeros(size)
    for _ in range(4):
        leaves = rng.permutation(size)[: size // 2 + 1]
        priorities[leaves] = [1, *rng.integers(3, size=len(leaves) - 1)]
        tree.set(np.tile(leaves, 2), np.append(leaves + 9.0, priorities[leaves]))  # the last counts
        assert tree.get(np.arange(size)).tolist() == priorities.tolist()
        assert tree.total == priorities.sum()
        sums = np.arange(0, tree.total, 0.5)
        expected = np.searchsorted(priorities.cumsum(), sums, "right")
        assert tree.find(sums).tolist() == expected.tolist()
        assert tree.find(np.array([tree.total + 1e-9])) == np.flatnonzero(priorities)[-1]


@on(*MODELS)
@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_the_acting_slice_gives_the_first_head_for_each_version_of_the_weights(network, backend):
    rng = np.random.default_rng(0)
    acting = network.first_head()
    parameters = initial_parameters(network, rng)
    inputs = random_inputs(network, 5, rng)
    backend = backend_named(backend, learns=False)
    model = backend.model(acting, parameters[: acting.size])
    before = parameters
    parameters = initial_parameters(network, rng)
    older = model
    model = backend.model(acting, parameters[: acting.size])
    for _ in range(5):  # enough for a graph to be captured
        model.infer(random_inputs(network, 5, rng))
    for version, weights in ((model, parameters), (older, before)):
        expected = reference(network, torch.tensor(weights), [torch.tensor(x) for x in inputs])
        assert_close(version.infer(inputs)[0], expected[0])
