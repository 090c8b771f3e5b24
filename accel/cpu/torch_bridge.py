"""Lets torch work on the flat buffer and on NumPy's arrays, without copying them."""

from collections.abc import Sequence

import numpy as np
import torch

from rollcast.accel.network import Tensor
from rollcast.runtime.ownership import may_change_process, undo_on_return


def views(tensors: Sequence[Tensor], parameters: np.ndarray) -> list[torch.Tensor]:
    """Return a trainable torch view of each tensor in the flat buffer."""
    return [
        torch.from_numpy(parameters[t.start : t.stop].reshape(t.shape)).requires_grad_()
        for t in tensors
    ]


def as_tensor(array: np.ndarray) -> torch.Tensor:
    # The backend splits a batch among its own threads, so torch must not start more. The setting
    # is per thread, so it is made here, where every use of torch begins.
    if may_change_process():
        if (threads := torch.get_num_threads()) > 1:
            undo_on_return(torch.set_num_threads, threads)
        torch.set_num_threads(1)
    return torch.from_numpy(np.require(array, None, ["W"]))


def differentiate(
    y: torch.Tensor,
    d_y: np.ndarray,
    weights: Sequence[torch.Tensor],
    d_weights: np.ndarray,
    x: torch.Tensor | None = None,
) -> np.ndarray | None:
    """Write the weights' gradients into `d_weights`, and return that of `x` if it is given."""
    wanted = [*weights] if x is None else [*weights, x]
    if not wanted:
        return None
    gradients = torch.autograd.grad(y, wanted, as_tensor(d_y), materialize_grads=True)
    if weights:
        flat = [gradient.reshape(-1) for gradient in gradients[: len(weights)]]
        torch.cat(flat, out=torch.from_numpy(d_weights))
    return None if x is None else gradients[-1].numpy()
