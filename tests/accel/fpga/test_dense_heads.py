"""Finding a policy's dense heads in its graph."""

import numpy as np
import pytest
import torch
from fpga_designs import dense_graph, dense_outputs, graph_of, layer_sizes
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from rollcast.accel.fpga.manifest import Layer, layers_of
from rollcast.accel.graph.batching import with_rows
from rollcast.accel.graph.dense import dense_heads

SIZES = st.integers(1, 3)
ACTIVATIONS = st.sampled_from(["linear", "tanh", "relu"])
HIDDEN = st.builds(Layer, units=SIZES, activation=ACTIVATIONS, bias=st.booleans())
LAST = st.builds(Layer, units=SIZES, bias=st.booleans())
HEAD = st.builds(lambda hidden, last: [*hidden, last], st.lists(HIDDEN, max_size=2), LAST)


@given(SIZES, st.lists(HEAD, min_size=1, max_size=2), SIZES)
def test_dense_heads_are_found_as_they_were_built(inputs, heads, rows):
    graph = dense_graph(inputs, heads)
    starts = np.cumsum([0, *layer_sizes(inputs, heads)])[:-1].tolist()
    for found in dense_heads(graph), dense_heads(with_rows(graph, rows, {"x", "y"}), batched=True):
        assert layers_of(found) == (inputs, heads)
        assert [layer.start for head in found.heads for layer in head] == starts


def layer(parameters, number, x):
    return dense_outputs([[Layer(units=4)]], parameters[20 * number :], x)


def test_what_follows_the_last_layer_is_no_part_of_a_head():
    def act(w, x):
        return (layer(w, 0, x) + w[20:24].exp()).tanh() @ torch.ones(4, 1)

    assert layers_of(dense_heads(graph_of(4, 60, act))) == (4, [[Layer(units=4)]])


OTHERS = {
    "no layers": lambda w, x: x + w[:4],
    "another activation": lambda w, x: layer(w, 1, functional.elu(layer(w, 0, x))),
    "a norm": lambda w, x: layer(w, 1, functional.layer_norm(layer(w, 0, x), [4])),
    "a skip": lambda w, x: layer(w, 1, y := layer(w, 0, x).relu()) + y,
    "a shared trunk": lambda w, x: layer(w, 1, y := layer(w, 0, x).relu()) + layer(w, 2, y),
    "two inputs": lambda w, x: layer(w, 0, x) + layer(w, 1, x.exp()),
    "torch's own layout": lambda w, x: layer(w, 1, x) + x @ w[:16].view(4, 4).T,
    "noisy weights": lambda w, x: layer(w, 0, x) @ (w[20:36] + w[40:56]).view(4, 4),
    "a row for each action": lambda w, x: layer(w, 0, torch.cat([x, -x])),
}


@pytest.mark.parametrize("act", OTHERS.values(), ids=OTHERS)
def test_any_other_policy_has_no_dense_heads(act):
    assert dense_heads(graph_of(4, 60, act)) is None
