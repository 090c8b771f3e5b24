"""A network for the cropped picture of Tetris, from which a dense one learns far too slowly."""

from typing import Any

import torch
from torch import Tensor, nn

from rollcast.envserver.envs.tetris.pieces import COLUMNS, ROWS


class ColumnScorer(nn.Module):
    """Scores four moves at each column, with the same weights for every column."""

    def __init__(self, observation_space: Any, width: int = 64) -> None:
        super().__init__()
        self.piece = nn.Linear(16, width)
        self.surface = nn.Linear(7, width)
        self.score = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4))

    def forward(self, picture: Tensor) -> Tensor:
        """Return the scores' log shares left of, at and right of the piece, its shape and row."""
        index = torch.arange(ROWS, device=picture.device)
        rows = index[:, None]
        columns = index[:COLUMNS]
        # Whatever is above an empty row is the piece. Its shape is the 4x4 cells from its corner.
        floats = rows < ((1 - picture.amax(2, keepdim=True)) * rows).amax(1, keepdim=True)
        piece = picture * floats
        top = ROWS - (piece * (ROWS - rows)).amax((1, 2), keepdim=True)
        left = COLUMNS - (piece * (COLUMNS - columns)).amax((1, 2), keepdim=True)
        band = (index == top + rows[:4]).float() @ piece
        shape = (band @ (rows[:COLUMNS] == left + index[:4]).float()).flatten(1)

        heights = (picture * ~floats * (ROWS - rows)).amax(1)
        rises = nn.functional.pad(heights, (1, 4), value=2 * ROWS).diff().clamp(-4, 4)
        windows = [rises[:, start : start + COLUMNS] for start in range(5)]
        above_mean = heights - heights.mean(1, keepdim=True)
        surface = torch.stack([*windows, above_mean, (columns - left[:, 0]) / 2], 2) / 2
        scores = self.score((self.surface(surface) + self.piece(shape)[:, None]).relu())
        sides = torch.cat([columns < left, columns == left, columns > left], 1).float()
        shares = sides @ (4 * scores).flatten(1).softmax(1).view_as(scores)
        return torch.cat([(shares + 1e-4).log().flatten(1) / 2, shape, top[:, 0].clamp(max=3)], 1)
