"""An agent's networks with trained weights in them, to act, export or start another run from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.device import TorchDevice, as_tensor
from rollcast.agents.autograd.networks import buffers_of, build_networks, load_statistics
from rollcast.agents.autograd.parameters import Parameters
from rollcast.agents.common.batch import Networks
from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.networks.observation import context_of
from rollcast.agents.networks.preprocessor import Preprocessor
from rollcast.proto.codec import prefixed
from rollcast.proto.spaces import Leaves, flatten, mask_size
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent


class _ActingNetworks(dict):
    def __missing__(self, name: str) -> NoReturn:
        raise RollcastError(
            f"Acting needs the network {name!r}, and the actors have only {', '.join(self)}. Add "
            "it to the agent's acts_with."
        )


class PolicyModule(nn.Module):
    """The networks that an agent acts with. It takes raw observations to what `act` returns."""

    def __init__(self, agent: NeuralAgent, nets: Networks, device: TorchDevice) -> None:
        super().__init__()
        self.agent = agent
        self.nets = _ActingNetworks((name, nets[name]) for name in agent.acts_with)
        self.preprocess = Preprocessor(agent.features).to(device.device)
        for name, net in self.nets.items():
            self.add_module(f"{name}_network", net)
        self.eval()

    @torch.no_grad()
    def load(self, weights: NamedArrays, device: TorchDevice) -> None:
        """Copy in what a learner's `weights` returned. Raise ValueError if that does not fit."""
        _load(flat.trainable(self.nets.values()), buffers_of(self.nets, self.nets), weights, device)
        load_statistics(self.preprocess, weights, device)

    def observe(
        self, leaves: Sequence[Tensor], state: Tensor | None = None, first: Tensor | None = None
    ) -> Any:
        """Return the observation for [N, stack, ...] leaves. A recurrent state starts as zeros."""
        rows = leaves[0].shape[0]
        device = leaves[0].device
        if size := state_size(self.agent):
            state = torch.zeros(rows, size, device=device) if state is None else state
            first = torch.zeros(rows, dtype=torch.bool, device=device) if first is None else first
        return self.preprocess(leaves, state, first)

    def forward(
        self, observation: Any, action_mask: Tensor | None = None, state: Tensor | None = None
    ) -> Any:
        """Take a batch of observations as the environment gives them, in tensors.

        A recurrent policy takes one step from `state`, and also returns its next state.
        """
        description = self.agent.description
        leaves = flatten(description.observation_space, observation)
        if description.stack == 1:
            leaves = [leaf.unsqueeze(1) for leaf in leaves]
        if description.masked:
            if action_mask is None:
                raise TypeError('This policy needs action_mask, a batch of info["action_mask"].')
            leaves.append(action_mask.unsqueeze(1).expand(-1, description.stack, -1))
        observed = self.observe(leaves, state)
        chosen = self.agent.act(self.nets, observed)
        return (chosen, next_state(observed)) if state_size(self.agent) else chosen


def trained_networks(agent: NeuralAgent, state: NamedArrays) -> Networks:
    """Return all of an agent's networks on the CPU, from a learner's `state`."""
    return trained_parameters(agent, state).nets


def trained_parameters(agent: NeuralAgent, state: NamedArrays) -> Parameters:
    device = TorchDevice()
    parameters = Parameters(agent, build_networks(agent, device), device.device)
    with torch.no_grad():
        _load(parameters.entries, parameters.buffers(), state, device)
    return parameters


def transferred_state(
    source: NeuralAgent, trained: NamedArrays, agent: NeuralAgent, fresh: NamedArrays
) -> NamedArrays:
    """Return `fresh`, the agent's state, with each network that also fits the source's state.

    Those that the agent acts with must fit. The normalisers' statistics come along.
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
    statistics = {*tables, "return_moments"} & trained.keys() & fresh.keys()
    state = fresh | {name: trained[name] for name in statistics} | {"parameters": ours.flat.numpy()}
    state |= prefixed("buffers", {name: x.numpy() for name, x in ours.buffers().items()})
    return state | ({"target": state["parameters"]} if "target" in fresh else {})


def _shapes(net: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in net.state_dict().items()}


def trained_policy_module(agent: NeuralAgent, nets: Networks, state: NamedArrays) -> PolicyModule:
    """Return the module for `trained_networks`, with the normalisers of the same `state`."""
    device = TorchDevice()
    module = PolicyModule(agent, nets, device)
    load_statistics(module.preprocess, state, device)
    return module


@torch.no_grad()
def call_on_leaves(
    module: Any,
    nets: Networks,
    function: Callable[[Networks, Any], Tensor],
    leaves: Leaves,
    state: np.ndarray | None,
) -> np.ndarray:
    """Return `function(nets, observation)` for [N, stack, ...] arrays, where the module is."""
    device = next(module.parameters()).device
    for net in nets.values():
        net.to(device)
    tensors = [as_tensor(leaf).to(device) for leaf in leaves]
    observation = module.observe(tensors, None if state is None else as_tensor(state).to(device))
    return function(nets, observation).cpu().numpy()


def action_probabilities(agent: NeuralAgent, nets: Networks, observation: Any) -> Tensor:
    """A policy that gives actions and not a distribution is certain of them."""
    space = agent.description.action_space
    if isinstance(space, spaces.Box | spaces.Dict | spaces.Tuple):
        raise RollcastError(
            f"Actions in a {type(space).__name__} have no probabilities. Call `policy.module` for "
            "their distribution."
        )
    chosen = agent.act(nets, observation)
    if isinstance(chosen, Tensor):
        return nn.functional.one_hot(chosen, mask_size(space)).float()
    return chosen.probs


def state_size(agent: NeuralAgent) -> int:
    """Return the size of a recurrent agent's state, or 0."""
    kind = getattr(agent.config, "recurrent", None)
    return agent.config.recurrent_size * (2 if kind == "lstm" else 1) if kind else 0


def next_state(observation: Any) -> Tensor | None:
    """Return the state after a recurrent network has been called on the observation."""
    context = context_of(observation)
    return context.states if context else None


def _load(
    entries: list[flat.Entry], buffers: dict[str, Tensor], saved: NamedArrays, device: TorchDevice
) -> None:
    parameters = saved["parameters"]
    if parameters.shape != (size := flat.size_of(entries),):
        raise ValueError(f"The network has {size} parameters, not {parameters.shape}")
    flat.load(entries, device.upload(parameters))
    if any(name.startswith("buffers.") for name in saved):  # the first release saved none
        for name, buffer in buffers.items():
            array = saved[f"buffers.{name}"]
            if array.shape != buffer.shape:
                raise ValueError(f"{name} is {tuple(buffer.shape)}, not {array.shape}")
            buffer.copy_(device.upload(array))
