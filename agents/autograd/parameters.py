"""An agent's networks as views of one flat buffer, with a span of it for each loss."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from rollcast.accel.pytorch import flat
from rollcast.agents.autograd.networks import buffers_of
from rollcast.agents.common.batch import Networks
from rollcast.agents.common.definitions import is_original, names_used_by
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent


class LossGroup(NamedTuple):
    """The parameters that one loss trains."""

    entries: list[flat.Entry]
    span: slice


class Parameters:
    def __init__(self, agent: NeuralAgent, nets: Networks, device: torch.device) -> None:
        self.nets = dict(nets)
        """The agent's networks and, once `add_targets` is called, its target networks."""
        self.trained = list(nets)
        """The names of the networks that are no targets."""
        self.groups: dict[str, LossGroup] = {}
        """By the name of the loss's method, in the order in which the losses are taken."""
        self.entries: list[flat.Entry] = []
        main = _main_loss(agent)
        by_loss = _networks_by_loss(agent, nets, main)
        in_main = flat.trainable(nets[name] for name in by_loss.get(main, ()))
        for loss, names in by_loss.items():
            # A parameter that several networks share is trained by the main loss, if it has one.
            taken = {id(x.parameter) for x in self.entries + (in_main if loss != main else [])}
            entries = flat.trainable(nets[name] for name in names)
            entries = [entry for entry in entries if id(entry.parameter) not in taken]
            start = flat.size_of(self.entries)
            self.entries += entries
            if entries:
                self.groups[loss] = LossGroup(entries, slice(start, flat.size_of(self.entries)))
        if not self.groups:
            raise RollcastError(f"{type(agent).__name__}'s networks have no parameters to train.")
        if main not in self.groups and not is_original(agent, main):
            raise RollcastError(
                f"{type(agent).__name__}.{main} would train nothing, since each network has a "
                f"loss of its own: {', '.join(self.groups)}. If those are its helpers, rename them."
            )
        self.groups = dict(sorted(self.groups.items(), key=lambda item: item[0] != main))
        self.flat = flat.pack(self.entries).to(device)
        flat.bind(self.entries, self.flat)
        self._views = [(entry.parameter, entry.parameter.data) for entry in self.entries]
        self.target: Tensor | None = None
        """The target networks' parameters, each at the same place as in `flat`."""
        self._followed: list[str] = []
        self._target_spans: list[slice] = []

    def add_targets(self, names: tuple[str, ...]) -> None:
        """Add a copy of each of these networks, as `target_NAME`."""
        if not names:
            return
        self._followed = list(names)
        self.target = self.flat.clone()
        copies = copy.deepcopy([self.nets[name] for name in names])
        originals = flat.trainable(self.nets[name] for name in names)
        pairs = zip(originals, flat.trainable(copies), strict=True)
        copy_of = {id(original.parameter): copied.parameter for original, copied in pairs}
        for entry, view in zip(self.entries, flat.views(self.entries, self.target), strict=True):
            if (parameter := copy_of.get(id(entry.parameter))) is not None:
                parameter.requires_grad_(False).data = view
                self._views.append((parameter, view))
                self._add_target_span(int(view.storage_offset()), view.numel())
        self.nets |= {f"target_{name}": net for name, net in zip(names, copies, strict=True)}

    def rebind(self) -> None:
        """Take back into the buffer any parameter whose `data` the agent's code has replaced."""
        for parameter, view in self._views:
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def check_trainable(self) -> None:
        if not all(entry.parameter.requires_grad for entry in self.entries):
            raise RollcastError(
                "A parameter was frozen during training. Freeze it in networks(), or pause its "
                "learning by detaching what its network returns."
            )

    def move_targets(self, rate: float) -> None:
        """Move the targets' parameters this far towards the learned ones, and copy the buffers."""
        if not rate or self.target is None:
            return
        for span in self._target_spans:
            self.target[span].lerp_(self.flat[span], rate)
        for name in self._followed:
            targets = self.nets[f"target_{name}"].buffers()
            for target, source in zip(targets, self.nets[name].buffers(), strict=True):
                target.copy_(source)

    def buffers(self) -> dict[str, Tensor]:
        """Return every tensor that is saved and is in neither `flat` nor `target`."""
        buffers = buffers_of(self.nets, self.trained)
        in_target = [f"target_{name}" for name in self._followed]
        for name in in_target:
            buffers |= {f"{name}.{key}": x for key, x in self.nets[name].named_buffers()}
            for key, parameter in self.nets[name].named_parameters():
                if f"{name.removeprefix('target_')}.{key}" in buffers:  # it is frozen
                    buffers[f"{name}.{key}"] = parameter.detach()
        return buffers

    def _add_target_span(self, start: int, size: int) -> None:
        spans = self._target_spans
        if spans and spans[-1].stop == start:
            spans[-1] = slice(spans[-1].start, start + size)
        else:
            spans.append(slice(start, start + size))


def _main_loss(agent: NeuralAgent) -> str:
    """Return the name of the loss that trains every network without a loss of its own."""
    found = [name for name in ("loss", "critic_loss") if hasattr(agent, name)]
    if len(found) != 1:
        raise RollcastError(
            f"{type(agent).__name__} must have either `loss` or `critic_loss`, and has "
            f"{' and '.join(found) or 'neither'}. DDPG, TD3 and SAC have `critic_loss` and "
            "`actor_loss`, so a subclass of one overrides those."
        )
    return found[0]


def _networks_by_loss(agent: NeuralAgent, nets: Networks, main: str) -> dict[str, list[str]]:
    by_loss: dict[str, list[str]] = {}
    definitions = (vars(base)[main] for base in type(agent).__mro__ if main in vars(base))
    helpers = {name for x in definitions for name in names_used_by(x)}
    for name in nets:
        own = f"{name}_loss"
        is_separate = hasattr(agent, own) and own not in helpers
        by_loss.setdefault(own if is_separate else main, []).append(name)
    if hasattr(agent, "actor_loss") and "actor" not in nets:
        raise RollcastError(
            f"{type(agent).__name__} has an `actor_loss`, which trains the network named 'actor', "
            f"and its networks are {', '.join(nets)}. Rename the network or the loss."
        )
    return by_loss
