"""IMPALA's residual network (Espeholt et al., 2018), for large images."""

import math

from torch import Tensor, nn

_CHANNELS = 16, 32, 32
RESIDUAL_WIDTH = 256


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


def residual_network(shape: tuple[int, ...]) -> nn.Module:
    """Return the network for images of (channels, height, width)."""
    channels, *sides = shape
    layers: list[nn.Module] = []
    for size in _CHANNELS:
        layers += [nn.Conv2d(channels, size, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
        layers += [_ResidualBlock(size), _ResidualBlock(size)]
        channels = size
        sides = [math.ceil(side / 2) for side in sides]
    dense = nn.Linear(channels * math.prod(sides), RESIDUAL_WIDTH)
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), dense, nn.ReLU())
