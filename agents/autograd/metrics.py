"""Sums the metrics that an agent logs on the device, so that they come back once a round."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.pytorch.device import TorchDevice


class Metrics:
    def __init__(self, device: TorchDevice) -> None:
        self._device = device.device
        self._is_host = device.is_host
        self._pending: list[tuple[str, Any]] = []
        self._one = torch.ones((), device=device.device)
        self._sums: dict[tuple[str, ...], Any] = {}
        """For each set of names that is logged together: their sums, then the sum of weights."""

    def log(self, name: str, value: Tensor | float) -> None:
        if isinstance(value, Tensor):
            value = value.detach().to(self._device, torch.float32)
            value = value.mean() if value.ndim else value
        if self._is_host:  # where Python's numbers are quicker than tensors
            value = float(value)
        elif not isinstance(value, Tensor):
            value = self._one * float(value)
        self._pending.append((name, value))

    def drop_pending(self) -> None:
        self._pending.clear()

    def add_pending(self, weight: float = 1.0, skipped: Tensor | None = None) -> None:
        """Add what has been logged since the last call to the sums, unless it is `skipped`."""
        if not self._pending:
            return
        names, values = zip(*self._pending, strict=True)
        self._pending.clear()
        if self._is_host:
            if not skipped:
                self._sums[names] = self._sums.get(names, 0) + weight * np.array([*values, 1.0])
            return
        stacked = torch.stack([*values, self._one])
        if names not in self._sums:
            self._sums[names] = torch.zeros_like(stacked)
        if skipped is not None:
            stacked = stacked.masked_fill(skipped, 0)
        self._sums[names].add_(stacked, alpha=weight)

    def take(self) -> Tensor:
        """Return all the sums as one tensor for `means`, and zero them."""
        parts = [torch.as_tensor(sums) for sums in self._sums.values()]
        taken = torch.cat([self._one.new_empty(0), *parts])
        for sums in parts:
            sums.zero_()
        return taken

    def means(self, taken: list[float]) -> dict[str, float]:
        numbers = iter(taken)
        totals: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        for names in self._sums:
            sums = [next(numbers) for _ in names]
            weight = next(numbers)
            for name, total in zip(names, sums, strict=True):
                totals[name] += total
                weights[name] += weight
        return {name: total / weights[name] for name, total in totals.items() if weights[name]}
