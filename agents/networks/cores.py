"""The recurrent cores: a GRU, an LSTM, and a transformer over a window of steps.

Each takes the [B * T, width] inputs of B sequences, their [B, size] states, and [B * T] flags for
the rows that begin an episode, where all is forgotten. It gives each row's output and next state.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rollcast.agents.common.observation import FORBIDDEN
from rollcast.agents.networks.attention import AttentionLayer, Linear, normalized

_LAG_GAIN = 4.0
"""The scale of each lag's learned score, so that a head can settle in hundreds of updates."""


def make_core(config: Any, width: int) -> nn.Module:
    if config.recurrent == "transformer":
        sizes = config.recurrent_size, config.attention_window, config.attention_layers
        return Transformer(width, *sizes)
    return (GRU if config.recurrent == "gru" else LSTM)(width, config.recurrent_size)


def _unroll(core: Any, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Run a cell over the sequences. An LSTM's state is its output and then its cell.

    The inputs' share of the gates is one product for all the steps.
    """
    sequences = state.shape[0]
    keep = (~first).float().view(sequences, -1, 1)
    output, *cell = state.split(core.hidden_size, 1)
    bias = core.bias_ih + core.bias_hh if cell else core.bias_ih
    gates = nn.functional.linear(x, core.weight_ih, bias).unflatten(0, (sequences, -1))
    weight = core.weight_hh.t()
    steps = []
    for given, kept in zip(gates.unbind(1), keep.unbind(1), strict=True):
        output = output * kept
        if cell:
            write, forget, candidate, read = torch.addmm(given, output, weight).chunk(4, 1)
            cell = [forget.sigmoid() * (cell[0] * kept) + write.sigmoid() * candidate.tanh()]
            output = read.sigmoid() * cell[0].tanh()
        else:
            recalled = torch.addmm(core.bias_hh, output, weight)
            reset, update, fresh = zip(given.chunk(3, 1), recalled.chunk(3, 1), strict=True)
            new = (fresh[0] + (reset[0] + reset[1]).sigmoid() * fresh[1]).tanh()
            output = new + (update[0] + update[1]).sigmoid() * (output - new)
        steps.append((output, *cell))
    states = [torch.stack(part, 1).flatten(0, 1) for part in zip(*steps, strict=True)]
    return states[0], torch.cat(states, 1)


class GRU(nn.GRUCell):
    forward = _unroll  # type: ignore[assignment]


class LSTM(nn.LSTMCell):
    forward = _unroll  # type: ignore[assignment]


class Transformer(nn.Module):
    """Each layer attends over its latest `window` inputs, as in Transformer-XL (Dai et al., 2019).

    The state has the earlier steps of the window: each layer's input, and then a 1 if that step is
    in this episode. So one step at a time gives what a whole sequence does.
    """

    def __init__(self, width: int, size: int, window: int, layers: int) -> None:
        super().__init__()
        self.size = size
        self.earlier = window - 1
        self.embedding = Linear(width, size)
        self.layers = nn.ModuleList(_TransformerLayer(size, window) for _ in range(layers))

    def forward(self, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        *past, is_held = state.unflatten(1, (self.earlier, -1)).split(self.size, 2)
        own_episode = first.unflatten(0, (state.shape[0], -1)).float().cumsum(1)
        episode = torch.cat([is_held[:, :, 0] - 1, own_episode], 1)
        is_visible = episode.unsqueeze(1) == own_episode.unsqueeze(2)
        x = self.embedding(x).unflatten(0, (state.shape[0], -1))
        inputs = []
        for layer, before in zip(self.layers, past, strict=True):
            inputs.append(torch.cat([before, normalized(x)], 1))
            x = layer(x, inputs[-1], is_visible)
        kept = [self._windows(seen.detach()) for seen in inputs]
        is_held = self._windows(episode.unsqueeze(2)) == own_episode[:, :, None, None]
        states = torch.cat([*kept, is_held.float()], 3)
        return normalized(x).flatten(0, 1), states.flatten(2).flatten(0, 1)

    def _windows(self, x: Tensor) -> Tensor:
        """Return each step's window of [B, earlier + T, size] `x`, as [B, T, earlier, size]."""
        return x[:, 1:].unfold(1, self.earlier, 1).transpose(2, 3)


class _TransformerLayer(nn.Module):
    """Attention with a learned score for each lag in the window."""

    def __init__(self, size: int, window: int) -> None:
        super().__init__()
        # Soft scores keep noisy gradients from fixing a head early on the wrong steps.
        self.attention = AttentionLayer(size, power=1)
        self.lag_scores = nn.Parameter(torch.zeros(self.attention.heads * window))

    def forward(self, x: Tensor, seen: Tensor, is_visible: Tensor) -> Tensor:
        _, steps, span = is_visible.shape
        # Rows of span + 1, when read as rows of span, each lie one further to the right.
        by_lag = _LAG_GAIN * self.lag_scores.view(self.attention.heads, -1)
        band = nn.functional.pad(by_lag, (0, steps), value=FORBIDDEN).repeat(1, steps)
        band = band[:, : steps * span].unflatten(1, (steps, span))
        return self.attention(x, seen, is_visible, band)
