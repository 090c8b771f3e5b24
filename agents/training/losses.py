"""Finds an agent's losses among its methods, and calls them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.interface import NamedArrays
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.training.parameters import Parameters


def main_loss(agent: Any, nets: Networks) -> str:
    """Return the name of the loss that trains every network without a loss of its own."""
    found = [name for name in ("loss", "critic_loss") if hasattr(agent, name)]
    if len(found) != 1:
        raise RollcastError(
            f"{type(agent).__name__} must have either `loss` or `critic_loss`, and has "
            f"{' and '.join(found) or 'neither'}. DDPG, TD3 and SAC have `critic_loss` and "
            "`actor_loss`, so a subclass of one overrides those."
        )
    if hasattr(agent, "actor_loss") and "actor" not in nets:
        raise RollcastError(
            f"{type(agent).__name__} has an `actor_loss`, which trains the network named 'actor', "
            f"and its networks are {', '.join(nets)}. Rename the network or the loss."
        )
    return found[0]


def helpers_called(agent: Any, parameters: Parameters, batch: Batch) -> set[str]:
    """Call the main loss, and return the `NAME_loss` methods that it reaches in any way."""
    by_code = {
        getattr(inspect.unwrap(vars(owner)[name]), "__code__", None): name
        for owner in (*type(agent).__mro__, agent)
        for name in parameters.candidates
        if name in vars(owner) and callable(vars(owner)[name])
    }
    called = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, *_: called.add(by_code.get(frame.f_code)))
    try:
        with torch.enable_grad():
            getattr(agent, parameters.main)(parameters.nets, batch)
    finally:
        sys.setprofile(before if callable(before) else None)
    return {name for name in called if name}


def helpers_in(state: NamedArrays, candidates: Collection[str]) -> set[str]:
    """Return the `NAME_loss` methods that had no optimiser of their own in a checkpoint."""
    has_optimizers = any(name.startswith("optimizer.") for name in state)
    return {x for x in candidates if has_optimizers and f"{state_prefix(x)}.steps" not in state}


def state_prefix(loss: str) -> str:
    return "optimizer" if loss == "loss" else f"optimizer.{loss.removesuffix('_loss')}"


def loss_value(agent: Any, loss: str, nets: Networks, batch: Batch) -> Tensor:
    with torch.enable_grad():
        value = getattr(agent, loss)(nets, batch)
    batch.forget_encodings()
    name = f"{type(agent).__name__}.{loss}"
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise RollcastError(
            f"{name} must return a tensor with one number, and gave {found:.100}. Return the "
            "mean over the batch."
        )
    if not value.requires_grad:
        raise RollcastError(
            f"{name} does not depend on any network's parameters. Compute it from `nets`, "
            "outside torch.no_grad()."
        )
    return value
