"""IMPALA's residual network (Espeholt et al., 2018), for large images."""

import math

from torch import Tensor, nn

from rollcast.accel.network import Module
from rollcast.accel.pytorch.device import TorchDevice

_CHANNELS = 16, 32, 32
_WIDTH = 256


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


def residual_module(shape: tuple[int, ...]) -> Module:
    """Describe the network for images of (channels, height, width)."""

    def build(seed: int) -> nn.Module:
        channels, *sides = shape
        layers: list[nn.Module] = []
        with TorchDevice().seeded(seed):
            for size in _CHANNELS:
                layers += [nn.Conv2d(channels, size, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
                layers += [_ResidualBlock(size), _ResidualBlock(size)]
                channels = size
                sides = [math.ceil(side / 2) for side in sides]
            dense = nn.Linear(channels * math.prod(sides), _WIDTH)
        return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), dense, nn.ReLU())

    return Module(build, tuple(tuple(x.shape) for x in build(0).parameters()), _WIDTH)
