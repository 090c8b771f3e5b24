"""A shared network for games that are won by a line of stones, such as Connect Four."""

from typing import Any

from torch import Tensor, nn


class Board(nn.Sequential):
    """Reads each square of `line` cells a side with the same weights, since every line is in one.

    The board is the [rows, columns, planes] `observation` of a Dict, as PettingZoo gives it.
    """

    def __init__(self, space: Any, line: int = 4, width: int = 384) -> None:
        rows, columns, planes = space["observation"].shape
        squares = (rows - line + 1) * (columns - line + 1)
        super().__init__(
            *(nn.Conv2d(planes, 128, line), nn.ReLU(), nn.Conv2d(128, 48, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(48 * squares, width), nn.ReLU()),
        )

    def forward(self, observation: Any) -> Tensor:
        features: Tensor = super().forward(observation["observation"].movedim(3, 1))
        return features
