"""What the recorder makes of writes in place, of other devices, and of code it cannot compile."""

import copy

import numpy as np
import pytest
import torch
from compiling import assert_close, assert_compiles, record, run
from torch import nn

from rollcast.accel.graph.noise import KeyedNoise
from rollcast.accel.graph.operations import RULES
from rollcast.accel.graph.recorder import call_on_host, outside
from rollcast.accel.graph.serial import to_bytes


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def by_lists(a, b):
    torch._foreach_lerp_([a, b], [b, a], 0.25)
    torch._foreach_addcdiv_([a[0], b[0]], [a[1], b[1]], [a[2], b[2]], torch.tensor([2.0, 3.0]))
    return torch._foreach_mul([a, b], [2.0, 3.0]), torch._foreach_norm([a, b])


WRITES = {
    "swap": swap,
    "old values are still needed": lambda a, b: (a @ b, a.mul_(2), b.add_(a.T)),
    "a view sees its base change": lambda a, b: (a[1:], a.add_(1), a.diagonal().zero_(), a[0] * 1),
    "overlapping writes": lambda a, b: (a[:90].fill_(1), a[40:].copy_(b[40:] * 2), a[60].neg_()),
    "reversed": lambda a, b: a.copy_(a.flip(0) + 1),
    "reversed and kept": lambda a, b: (kept := a.flip(0).sin(), a.copy_(kept + 1), kept * b),
    "product with itself": lambda a, b: a.copy_(a @ a),
    "reshaped in place": lambda a, b: (a + b).t_().unsqueeze_(0).relu_(),
    "out": lambda a, b: (torch.add(a, b, out=torch.empty(0)), torch.sum(a, 0, out=b[0])),
    "without a rule of its own": lambda a, b: nn.functional.silu(a[1], inplace=True),
    "narrower type": lambda a, b: (a.long().add_(3), a.lt_(b), b.copy_(b.to(torch.int8))),
    "by index": lambda a, b: a.index_put_((torch.tensor([3, -1, 3]),), b[:3], accumulate=True),
    "lists": by_lists,
    "on the host": lambda a, b: (a * 2, call_on_host(lambda x: x.sort(), a), a + b),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_in_place_equal_torchs(name):
    def function(a, b):
        results = torch.utils._pytree.tree_leaves(WRITES[name](a, b))
        return [x for x in results if x is not None]

    torch.manual_seed(0)
    assert_compiles(function, [torch.randn(128, 128), torch.randn(128, 128)], threads=(1, 3))


def test_updates_follow_on_from_each_other_after_the_recording_is_undone():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 9, bias=False), nn.BatchNorm1d(9), nn.ELU(), nn.Linear(9, 1))
    theirs = copy.deepcopy(ours)
    x = torch.randn(20, 3)

    def update(network):
        gradients = torch.autograd.grad(network(x).square().mean(), list(network.parameters()))
        with torch.no_grad():
            torch._foreach_sub_(list(network.parameters()), gradients, alpha=0.1)

    recorder = record(lambda: update(ours))
    recorder.undo()
    run(recorder.graph(), recorder.arrays, updates=5)
    for _ in range(5):
        update(theirs)
    for name, expected in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], expected)


def test_a_tensor_that_is_made_outside_the_recording_is_an_input():
    total = torch.zeros(2)

    def work():
        with outside():
            step = torch.ones(2)
        total.add_(step.mul_(2))

    recorder = record(work)
    run(recorder.graph(), recorder.arrays)
    assert total.tolist() == [6, 6]  # 2 + 4


def through_numpy_in_backward(x):
    y = x.requires_grad_() * 2
    y.register_hook(lambda gradient: torch.from_numpy(gradient.numpy() * 2))
    return y.square().sum()


OBSTACLES = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: 1 if x.sum() > 0 else 2,
    "numpy": lambda x: np.asarray(x),
    "list": lambda x: x.tolist(),
    "tensor of tensors": lambda x: torch.tensor([x.sum(), x.mean()]),
    "old constructor": lambda x: torch.Tensor([x.sum()]),
    "index of tensors": lambda x: x[:, [x.argmax() % 3, x.argmin() % 3]],
    "fill by a value": lambda x: torch.full((3,), x.sum()),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "unknown": lambda x: torch.linalg.inv(x),
    "unknown in place": lambda x: x.atan_(),
    "unknown option": lambda x: x.scatter(0, x.argsort(0), 2.0, reduce="multiply"),
    "unkeyed noise": lambda x: x + torch.randn(3),
    "half precision": lambda x: x.half().float(),
    "bits": lambda x: (x * 2).view(torch.int32) + 1,
    "bits written": lambda x: (x * 2).view(torch.int32).fill_(1),
    "resized": lambda x: (x * 2).resize_(50).zero_(),
    "sparse": lambda x: x.to_sparse() * 2,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", OBSTACLES)
def test_an_obstacle_names_the_users_line_and_the_code_runs_on(name):
    function = OBSTACLES[name]
    x = torch.eye(3) + 0.5
    expected = x.clone()
    function(expected)
    recorder = record(lambda: (function(x), x.add_(1)))
    assert recorder.obstacle.place == f"{__file__}:{function.__code__.co_firstlineno}"
    assert torch.equal(x, expected + 1)


@pytest.mark.parametrize("backward", [torch.autograd.grad, lambda loss, _: loss.backward()])
def test_values_that_leave_torch_in_a_backward_pass_are_an_obstacle(backward):
    x = torch.ones(2)
    assert "numpy" in record(lambda: backward(through_numpy_in_backward(x), x)).obstacle.what


def test_a_write_to_memory_that_two_arrays_share_is_an_obstacle():
    memory = np.zeros(4, np.float32)
    whole = torch.from_numpy(memory)
    part = torch.from_numpy(memory[2:])
    assert not record(lambda: whole.sum() + part.sum()).obstacle
    assert "share" in record(lambda: whole.add_(1).sum() + part.sum()).obstacle.what


def test_an_error_in_a_rule_is_an_obstacle_and_the_users_own_is_raised(monkeypatch):
    monkeypatch.setitem(RULES, "cumsum", lambda *_: {}["oops"])
    x = torch.ones(3)
    assert "oops" in record(lambda: x.copy_(x.cumsum(0))).obstacle.what
    assert x.tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match="must match"):
        record(lambda: x + torch.ones(2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.gather(0, index),
        lambda x, index: x[index],
        lambda x, index: x.scatter_add(0, index, x),
        lambda x, index: x.index_put((index,), x),
        lambda x, index: nn.functional.one_hot(index, 3)[0],
    ],
)
def test_an_index_that_is_out_of_range_raises(function):
    x = torch.ones(3)
    index = torch.arange(3)
    recorder = record(lambda: x.copy_(function(x, index)))
    index[0] = 3
    with pytest.raises(IndexError):
        run(recorder.graph(), recorder.arrays)


def recorded_on_meta(loss):
    network = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU()).to("meta")
    x = torch.empty(5, 3, device="meta")
    key = torch.empty((), dtype=torch.int64, device="meta")

    def update():
        with KeyedNoise(key):
            loss(network(x + torch.randn_like(x))).backward()
        with torch.no_grad():
            parameters = list(network.parameters())
            torch._foreach_sub_(parameters, [x.grad for x in parameters])

    return record(update, device="meta")


def test_on_another_device_equal_code_gives_equal_bytes():
    losses = [
        lambda y: y.bfloat16().atan().mean(),
        lambda y: y.bfloat16().atan().mean(),
        lambda y: (y * 2).mean(),
        lambda y: (y * 3).mean(),
        lambda y: y.mul(torch.aminmax(y.detach())[0]).mean(),
        lambda y: y.mul(torch.aminmax(y.detach())[1]).mean(),
    ]
    recorders = list(map(recorded_on_meta, losses))
    assert [x.obstacle for x in recorders] == [None] * len(losses)
    listings = [to_bytes(x.graph()) for x in recorders]
    assert listings[0] == listings[1]
    assert len(set(listings)) == len(losses) - 1


def test_on_another_device_work_on_the_host_is_an_obstacle():
    count = torch.zeros(())
    assert recorded_on_meta(lambda y: y.mean() * count.add_(1)).obstacle
    assert recorded_on_meta(lambda y: (y * torch.ones(4).to("meta")).mean()).obstacle
