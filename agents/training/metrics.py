"""Sums the metrics that an agent logs in tensors, so that they are read once a round."""

from collections import defaultdict

import torch
from torch import Tensor

from rollcast.accel.graph.recorder import outside


class Metrics:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: list[tuple[str, Tensor]] = []
        self._sums: dict[tuple[str, ...], Tensor] = {}
        """For each set of names that is logged together: their sums, then the sum of weights."""

    def log(self, name: str, value: Tensor | float) -> None:
        if not isinstance(value, Tensor):
            value = torch.full((), float(value), device=self._device)
        self._pending.append((name, value.detach().to(self._device, torch.float32).mean()))

    def drop_pending(self) -> None:
        self._pending.clear()

    def add_pending(self, weight: Tensor | float = 1.0, skipped: Tensor | None = None) -> None:
        """Add what has been logged since the last call to the sums, unless it is `skipped`."""
        if not self._pending:
            return
        names, values = zip(*self._pending, strict=True)
        self._pending.clear()
        if names not in self._sums:
            with outside():
                self._sums[names] = torch.zeros(len(names) + 1, device=self._device).double()
        stacked = torch.stack([*values, values[0].new_ones(())])
        self._sums[names] += weight * (
            stacked if skipped is None else stacked.masked_fill(skipped, 0)
        )

    def sums(self) -> list[Tensor]:
        return list(self._sums.values())

    def take_means(self, sums: list[float]) -> dict[str, float]:
        """Return the means, given the numbers in `sums()`, and start afresh."""
        numbers = iter(sums)
        totals: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        for names, tensor in self._sums.items():
            own = [next(numbers) for _ in names]
            weight = next(numbers)
            tensor.zero_()
            for name, total in zip(names, own, strict=True):
                totals[name] += total
                weights[name] += weight
        return {name: total / weights[name] for name, total in totals.items() if weights[name]}
