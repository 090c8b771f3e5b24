"""A user's own torch module, with its parameters moved into the flat buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollcast.accel.cpu.torch_bridge import as_tensor, differentiate, views
from rollcast.accel.network import Module, Tensor, learned_parameters


class ModuleStage:
    def __init__(self, module: Module, tensors: Sequence[Tensor], parameters: np.ndarray) -> None:
        # The seed is fixed, so that untrained parameters are the same in every process.
        self._module = module.build(0)
        self._weights = learned_parameters(self._module)
        for weight, view in zip(self._weights, views(tensors, parameters), strict=True):
            weight.data = view

    def infer(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self._module(as_tensor(x)).numpy()

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        y = self._module(as_tensor(x))
        return y.detach().numpy(), y

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> None:
        differentiate(tape, d_y, self._weights, d_parameters)
