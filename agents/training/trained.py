"""Loads trained weights into an agent's networks, to act, export or start another run."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.device import TorchDevice, as_tensor
from rollcast.agents.acting.step import PolicyModule
from rollcast.agents.common.batch import Networks
from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.layout import Place, parameter_at
from rollcast.agents.data.assessment import kept_in
from rollcast.agents.networks.building import build_networks, copy_into, named_parameters
from rollcast.agents.networks.encoders import ObservationEncoder
from rollcast.agents.networks.modules import PolicyNetwork
from rollcast.agents.training.losses import helpers_in
from rollcast.agents.training.parameters import Parameters
from rollcast.proto.codec import prefixed, unprefixed
from rollcast.proto.spaces import Leaves, mask_size
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.bases.neural import NeuralAgent


def trained_networks(agent: NeuralAgent, state: NamedArrays) -> Networks:
    """Return all of an agent's networks on the CPU, from a learner's `state`.

    If it has kept a policy, those that act are that one's.
    """
    kept = kept_in(state)
    nets = trained_parameters(agent, state | kept | {"parameters": state["parameters"]}).nets
    if kept:
        acting = flat.trainable(nets[name] for name in agent.acts_with)
        flat.load(acting, as_tensor(kept["parameters"]))
    return nets


@torch.no_grad()
def trained_parameters(agent: NeuralAgent, state: NamedArrays) -> Parameters:
    device = TorchDevice()
    parameters = Parameters(agent, build_networks(agent, device), device.device)
    parameters.arrange(helpers_in(state, parameters.candidates))
    tensors = {"parameters": parameters.flat} | prefixed("buffers", parameters.buffers())
    copy_into(tensors, state, device)
    return parameters


def transferred_state(
    source: NeuralAgent,
    trained: NamedArrays,
    layout: dict[str, Place],
    agent: NeuralAgent,
    fresh: NamedArrays,
    whole: bool,
) -> NamedArrays:
    """Return the agent's `fresh` state, with the source's weights in each network that fits.

    Those that the agent acts with must fit or, if `whole`, all. The normalisers come along.
    """
    if source.policy_leaves != agent.policy_leaves:
        raise RollcastError(
            "The policy of init_from read other keys of the observation. Leave agent.policy_keys "
            "out, or teach a policy with new keys by agent=distill."
        )
    theirs = _by_name(source, trained, layout) if layout else trained_networks(source, trained)
    scales = [getattr(x, "action_scale", None) for x in (source, agent)]
    if any(scales) and isinstance(policy := theirs.get("policy"), PolicyNetwork):
        _change_units(policy.head, *(x or (0, 1) for x in scales))
    ours = trained_parameters(agent, fresh)
    for name, net in ours.nets.items():
        if name in theirs and _form(theirs[name]) == _form(net):
            net.load_state_dict(theirs[name].state_dict())
        elif whole or name in agent.acts_with:
            raise RollcastError(
                f"The {source.config.name} run of init_from does not fit this agent: it has no "
                f"network {name!r} of that shape. It has {', '.join(theirs)}. Choose an agent that "
                "shares one, and leave its network's settings as that run had them."
            )
    tables = agent.features.table_sizes.keys()
    if tables != source.features.table_sizes.keys():
        raise RollcastError(
            "The run of init_from normalised its observations in another way. Leave "
            "agent.normalize_observations and agent.center_images out."
        )
    statistics = {*tables, "return_moments", "return_peak"} & trained.keys() & fresh.keys()
    state = fresh | {name: trained[name] for name in statistics} | {"parameters": ours.flat.numpy()}
    state |= prefixed("buffers", {name: x.numpy() for name, x in ours.buffers().items()})
    targets = (name for name in fresh if name.startswith("buffers.target_"))
    state |= {name: state.get(name.replace("target_", "", 1), fresh[name]) for name in targets}
    return state | ({"target": state["parameters"]} if "target" in fresh else {})


@torch.no_grad()
def _change_units(head: Any, old: Any, new: Any) -> None:
    """Have a Gaussian's head give the same actions under another `action_scale`."""
    factor = torch.tensor(old[1] / new[1])
    last = head.layers[-1]
    last.weight.mul_(factor.unsqueeze(1))
    if last.bias is not None:
        last.bias.mul_(factor).add_(torch.tensor((old[0] - new[0]) / new[1]))
    head.constants[0].add_(factor.log())


@torch.no_grad()
def _by_name(agent: NeuralAgent, state: NamedArrays, layout: dict[str, Place]) -> Networks:
    """Return the networks with their weights loaded by name, whatever their code now freezes."""
    device = TorchDevice()
    nets = build_networks(agent, device)
    tensors = named_parameters(nets)
    tensors |= {key: x for name, net in nets.items() for key, x in net.named_buffers(name)}
    arrays = {
        name: parameter_at(place, state["parameters"]).copy() for name, place in layout.items()
    }
    for name, array in arrays.items():
        if name not in tensors or tensors[name].shape != array.shape:
            raise RollcastError(
                f"The run of init_from does not fit this agent: its code no longer has {name}, of "
                f"the shape {list(array.shape)}. Restore that code."
            )
    arrays |= unprefixed("buffers", state)
    copy_into({name: x for name, x in tensors.items() if name in arrays}, arrays, device)
    return nets


def _form(net: nn.Module) -> tuple[dict[str, torch.Size], list[Any]]:
    """Return the shapes of a network's tensors, and the keys that its encoders read."""
    keys = [x.keys_read for x in net.modules() if isinstance(x, ObservationEncoder)]
    return {name: tensor.shape for name, tensor in net.state_dict().items()}, keys


def trained_policy_module(agent: NeuralAgent, nets: Networks, state: NamedArrays) -> PolicyModule:
    """Return the module for `trained_networks`, with the normalisers of the same `state`."""
    device = TorchDevice()
    module = PolicyModule(agent, nets, device)
    copy_into(module.preprocess.tables(), state | kept_in(state), device)
    return module


@torch.no_grad()
def call_on_leaves(
    module: Any,
    nets: Networks,
    function: Callable[[Networks, Any], Tensor],
    leaves: Leaves,
    state: np.ndarray | None,
    whole: bool = False,
) -> np.ndarray:
    """Return `function(nets, observation)` for [N, stack, ...] arrays, on the module's device."""
    device = next(module.parameters()).device
    for net in nets.values():
        net.to(device)
    tensors = [as_tensor(leaf).to(device) for leaf in leaves]
    memory = None if state is None else as_tensor(state).to(device)
    return function(nets, module.observe(tensors, memory, whole=whole)).cpu().numpy()


def action_probabilities(agent: NeuralAgent, nets: Networks, observation: Any) -> Tensor:
    """Return each action's probability. A deterministic policy gives its own action 1."""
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
