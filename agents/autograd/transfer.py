"""Gives a new learner those of another agent's networks that have the same names."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from rollcast.agents.autograd.loaded import trained_networks, trained_parameters
from rollcast.agents.common.interface import NamedArrays
from rollcast.proto.codec import prefixed
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent


def transferred_state(
    source: NeuralAgent, trained: NamedArrays, agent: NeuralAgent, fresh: NamedArrays
) -> NamedArrays:
    """Return `fresh`, the agent's state, with each network that also fits the source's state.

    Those that the agent acts with must fit. The observations' statistics come along.
    """
    theirs = trained_networks(source, trained)
    ours = trained_parameters(agent, fresh)
    for name, net in ours.nets.items():
        if name in theirs and _shapes(theirs[name]) == _shapes(net):
            net.load_state_dict(theirs[name].state_dict())
        elif name in agent.acts_with:
            raise RollcastError(
                f"{agent.config.name} acts with a network {name!r}, and the {source.config.name} "
                f"run of init_from has none of that shape. It has {', '.join(theirs)}. Choose an "
                "agent that shares one, and leave its network's settings as that run had them."
            )
    tables = agent.features.normalized_inputs.keys()
    if tables != source.features.normalized_inputs.keys():
        raise RollcastError(
            "The run of init_from normalised its observations in another way. Leave "
            "agent.normalize_observations and agent.center_images out."
        )
    state = fresh | {name: trained[name] for name in tables} | {"parameters": ours.flat.numpy()}
    state |= prefixed("buffers", {name: x.numpy() for name, x in ours.buffers().items()})
    return state | ({"target": state["parameters"]} if "target" in fresh else {})


def _shapes(net: torch.nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in net.state_dict().items()}
