"""A GRU or LSTM in torch, whose state is zeroed wherever an episode begins."""

from collections.abc import Sequence

import torch

from rollcast.accel.network import Core


def unroll(
    core: Core,
    weights: Sequence[torch.Tensor],
    x: torch.Tensor,
    state: torch.Tensor,
    first: torch.Tensor,
) -> torch.Tensor:
    """Run the core over B sequences of T steps, and return the state after each of the B * T rows.

    `first` flags the rows that begin an episode. An LSTM's state is its output and then its cell.
    """
    steps = x.reshape(state.shape[0], -1, x.shape[1])
    keep = ~first.reshape(state.shape[0], -1, 1)
    states = []
    for step, kept in zip(steps.unbind(1), keep.unbind(1), strict=True):
        state = state * kept
        if core.kind == "gru":
            state = torch.gru_cell(step, state, *weights)
        else:
            state = torch.cat(torch.lstm_cell(step, state.chunk(2, 1), *weights), 1)
        states.append(state)
    return torch.stack(states, 1).flatten(0, 1)
