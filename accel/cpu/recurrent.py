"""A GRU or LSTM core in torch, whose state is zeroed wherever an episode begins."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollcast.accel.cpu.torch_bridge import as_tensor, differentiate, views
from rollcast.accel.network import Core, Tensor


class RecurrentCore:
    """An LSTM's state is its output and then its cell."""

    def __init__(self, core: Core, tensors: Sequence[Tensor], parameters: np.ndarray) -> None:
        self._core, self._weights = core, views(tensors, parameters)

    def infer(
        self, x: np.ndarray, state: np.ndarray, first: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        with torch.no_grad():
            states = self._unroll(as_tensor(x), state, first).numpy()
        return states[:, : self._core.units], states

    def forward(
        self, x: np.ndarray, state: np.ndarray, first: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        inputs = as_tensor(x).requires_grad_()
        states = self._unroll(inputs, state, first)
        y = states[:, : self._core.units]
        return y.detach().numpy(), states.detach().numpy(), (inputs, y)

    def backward(self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray) -> Any:
        inputs, y = tape
        return differentiate([y], [as_tensor(d_y)], self._weights, d_parameters, inputs)

    def _unroll(self, x: torch.Tensor, start: np.ndarray, first: np.ndarray) -> torch.Tensor:
        sequences, state, states = len(start), as_tensor(start), []
        keep = as_tensor(~first).reshape(sequences, -1, 1)
        steps = x.reshape(sequences, -1, x.shape[1])
        for step, kept in zip(steps.unbind(1), keep.unbind(1), strict=True):
            state = state * kept
            if self._core.kind == "gru":
                state = torch.gru_cell(step, state, *self._weights)
            else:
                state = torch.cat(torch.lstm_cell(step, state.chunk(2, 1), *self._weights), 1)
            states.append(state)
        return torch.stack(states, 1).flatten(0, 1)
