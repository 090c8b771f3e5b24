"""Builds an agent's networks, and finds the tensors in them that are saved but not trained."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.common.batch import Networks
from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.networks.own_network import UnflattenObservation
from rollcast.agents.networks.preprocessor import Preprocessor
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent

_BEHAVIOR = "forward", "distribution"
"""Attributes that change what a built-in module computes."""


def build_networks(agent: NeuralAgent, device: TorchDevice, seed: int = 0) -> Networks:
    """Return the agent's networks on the device, in evaluation mode. Raise if they cannot work."""
    with device.seeded(seed):
        nets = agent.networks()
    owner = type(agent).__name__
    if not isinstance(nets, dict) or not all(isinstance(x, nn.Module) for x in nets.values()):
        raise RollcastError(
            f"{owner}.networks() must return a dict of torch.nn.Module, not {nets!r:.200}. Put a "
            "lone parameter in a torch.nn.ParameterList."
        )
    if not getattr(agent, "acts_with", None):
        raise RollcastError(
            f'{owner} does not say which networks it acts with. Give it acts_with = ("NAME",).'
        )
    for attribute in ("acts_with", "target_networks"):
        names = getattr(agent, attribute, ())
        if isinstance(names, str) or set(names) - set(nets):
            raise RollcastError(
                f"{owner}.{attribute} is {names!r}, and must be a tuple of names from its "
                f"networks(): {', '.join(nets)}."
            )
    for name, net in nets.items():
        for parameter, _ in flat.trainable([net]):
            if nn.parameter.is_lazy(parameter) or parameter.dtype != torch.float32:
                raise RollcastError(
                    f"{owner}'s network {name!r} has a parameter that is lazy or not float32. Give "
                    "each layer its sizes, and leave the parameters in float32."
                )
        net.to(device.device).eval()
    return nets


def buffers_of(nets: Networks, names: Iterable[str]) -> dict[str, Tensor]:
    """Return these networks' buffers and frozen parameters by name. One that is shared comes once.

    The parameters that `agent.network` itself freezes are left out: every process builds them
    alike, and they may be a large pretrained model.
    """
    found: dict[int, tuple[str, Tensor]] = {}
    for name in names:
        net = nets[name]
        own_networks = [x for x in net.modules() if isinstance(x, UnflattenObservation)]
        rebuilt = {
            id(x) for own in own_networks for key, x in own.named_parameters() if key in own.frozen
        }
        frozen = [
            (key, parameter)
            for key, parameter in net.named_parameters()
            if not parameter.requires_grad and id(parameter) not in rebuilt
        ]
        for key, tensor in [*net.named_buffers(), *frozen]:
            found.setdefault(id(tensor), (f"{name}.{key}", tensor))
    return {key: tensor.detach() for key, tensor in found.values()}


def load_statistics(preprocess: Preprocessor, tables: NamedArrays, device: TorchDevice) -> None:
    """Give a preprocessor the normalisers' current statistics."""
    for name, array in preprocess.statistics(tables).items():
        preprocess.get_buffer(name).copy_(device.upload(array))


def acts_as_built_in(agent: NeuralAgent, base: type) -> bool:
    """Return whether the agent's `networks` leaves the acting ones as the class `base` has them."""
    return are_as_built_in(agent, base, build_networks(agent, TorchDevice()), agent.acts_with)


def are_as_built_in(agent: NeuralAgent, base: Any, nets: Networks, names: Iterable[str]) -> bool:
    with TorchDevice().seeded(0):
        theirs = base.networks(agent)
    return all(
        name in nets and name in theirs and _structure(nets[name]) == _structure(theirs[name])
        for name in names
    )


def _structure(net: nn.Module) -> list[Any]:
    parts = [
        (
            type(module),
            module.extra_repr(),
            bool(module._forward_hooks or module._forward_pre_hooks),
            {name: value for name, value in vars(module).items() if name in _BEHAVIOR},
        )
        for module in net.modules()
    ]
    return [parts, [(x.shape, x.requires_grad) for x in net.parameters()], len(list(net.buffers()))]
