"""A graph for one row, run on many, against torch on each row in turn."""

import pytest
import torch
from compiling import assert_close, record, run
from torch import nn

from rollcast.accel.graph.batching import with_rows
from rollcast.accel.graph.noise import KeyedNoise
from rollcast.accel.graph.serial import from_bytes, to_bytes


@pytest.mark.parametrize("rows", [1, 3, 150])
@torch.no_grad()
def test_each_row_is_treated_as_it_would_be_alone(rows):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.ELU(), nn.Flatten(), nn.LayerNorm(27))
    core = nn.GRUCell(27, 5)

    def act(image, state, key, action, constant):
        state.copy_(core(encoder(image - image.mean()), state))
        state[:, ::2] *= nn.functional.conv2d(image, image).tanh().view(1)
        with KeyedNoise(key):
            action.copy_(torch.multinomial(torch.cat([state, -state], 1).softmax(1), 1))
        constant.copy_(core.bias_hh[:2] * 2)

    batch = {
        "image": torch.randn(rows, 1, 2, 5, 6) / 4,
        "state": torch.randn(rows, 1, 5),
        "key": torch.randint(2**62, (rows,)),
        "action": torch.zeros(rows, 1, 1, dtype=torch.int64),
        "constant": torch.zeros(rows, 2),
    }
    expected = {name: x.clone() for name, x in batch.items()}
    for row in zip(*expected.values(), strict=True):
        act(*row)
    one = {name: torch.zeros_like(x[0]) for name, x in batch.items()}
    recorder = record(lambda: act(**one), one)
    graph = with_rows(from_bytes(to_bytes(recorder.graph())), rows, one)
    run(graph, recorder.arrays | batch, threads=2)
    for name, found in batch.items():
        assert_close(found, expected[name])
