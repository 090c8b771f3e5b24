"""Attention (Vaswani et al., 2017), and the encoder that reads a set with it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rollcast.agents.common.observation import FORBIDDEN

_HEADS = 4


class Linear(nn.Linear):
    weight_axes = (1, 0)
    """The order of the weight's axes in the flat buffer."""


class AttentionLayer(nn.Module):
    """Attention and then two dense layers, each added to its input."""

    def __init__(self, size: int, power: float = 0.5) -> None:
        """Make the layer, whose scores are divided by a head's width to this `power`."""
        super().__init__()
        self.heads = math.gcd(size, _HEADS)
        self.divisor = (size // self.heads) ** power
        self.query, self.key, self.value, self.output = (Linear(size, size) for _ in range(4))
        self.dense = nn.Sequential(Linear(size, 2 * size), nn.ReLU(), Linear(2 * size, size))

    def forward(self, x: Tensor, seen: Tensor, is_visible: Tensor, bias: Any = 0) -> Tensor:
        """Attend from [B, T, D] `x` to [B, S, D] `seen`, which ends in `x`, by [B, T, S] flags."""
        query, key, value = (
            y.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for y in (self.query(seen[:, -x.shape[1] :]), self.key(seen), self.value(seen))
        )
        scores = query @ key.transpose(2, 3) / self.divisor + bias
        weights = scores.where(is_visible.unsqueeze(1), FORBIDDEN).softmax(3)
        x = x + self.output((weights @ value).transpose(1, 2).flatten(2))
        return x + self.dense(normalized(x))


class SetEncoder(nn.Module):
    """Encodes a set's elements by self-attention, and pools them whatever their order."""

    def __init__(self, inputs: int, size: int, layers: int) -> None:
        super().__init__()
        self.embedding = Linear(inputs, size)
        self.layers = nn.ModuleList(AttentionLayer(size) for _ in range(layers))
        self.width = 2 * size + 1

    def forward(self, elements: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Return a [N, width] summary and [N, M, size] encodings of [N, M, inputs] elements."""
        x = self.embedding(elements)
        for layer in self.layers:
            x = layer(x, normalized(x), present.unsqueeze(1))
        kept = x.relu() * present.unsqueeze(2)
        count = present.float().sum(1, keepdim=True)
        return torch.cat([kept.sum(1) / count.clamp(min=1), kept.amax(1), count.log1p()], 1), x


def normalized(x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:])
