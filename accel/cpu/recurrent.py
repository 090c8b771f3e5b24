"""A recurrent core, run by torch on views of the flat buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollcast.accel.cpu.torch_bridge import as_tensor, differentiate, views
from rollcast.accel.network import Core, Tensor
from rollcast.accel.pytorch.recurrent import unroll


class RecurrentCore:
    def __init__(self, core: Core, tensors: Sequence[Tensor], parameters: np.ndarray) -> None:
        self._core = core
        self._weights = views(tensors, parameters)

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
        return differentiate(y, d_y, self._weights, d_parameters, inputs)

    def _unroll(self, x: torch.Tensor, start: np.ndarray, first: np.ndarray) -> torch.Tensor:
        return unroll(self._core, self._weights, x, as_tensor(start), as_tensor(first))
