"""An agent's networks as views of one flat buffer, with a span of it for each loss."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from rollcast.accel.pytorch import flat
from rollcast.agents.common.batch import Networks
from rollcast.agents.common.layout import Place
from rollcast.agents.networks.building import buffers_of, named_parameters
from rollcast.agents.networks.modes import Modes
from rollcast.agents.training.losses import main_loss
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.bases.neural import NeuralAgent


class LossGroup(NamedTuple):
    """The parameters that one loss trains."""

    entries: list[flat.Entry]
    span: slice
    nets: list[torch.nn.Module]


class Parameters:
    def __init__(self, agent: NeuralAgent, nets: Networks, device: torch.device) -> None:
        self.nets = dict(nets)
        """The agent's networks and, once `add_targets` is called, its target networks."""
        self.trained = list(nets)
        """The names of the networks that are not target networks."""
        self.modes = Modes(nets.values())
        self.has_buffers = bool(buffers_of(nets, nets))
        self.main = main_loss(agent, nets)
        self.candidates = [
            f"{name}_loss"
            for name in nets
            if hasattr(agent, f"{name}_loss") and f"{name}_loss" != self.main
        ]
        """The methods that each train a network alone, unless the main loss calls them."""
        self._agent = agent
        self._device = device
        self._copies: dict[Tensor, Tensor] = {}
        """Each followed parameter's counterpart in a target network."""
        self._followed: list[str] = []
        self.arrange(())

    def arrange(self, helpers: Collection[str]) -> None:
        """Lay the parameters out by loss, given which `candidates` are the main loss's helpers."""
        self.helpers = set(helpers)
        by_loss: dict[str, list[torch.nn.Module]] = {}
        for name in self.trained:
            is_separate = f"{name}_loss" in set(self.candidates) - self.helpers
            loss = f"{name}_loss" if is_separate else self.main
            by_loss.setdefault(loss, []).append(self.nets[name])
        groups: dict[str, LossGroup] = {}
        self.entries: list[flat.Entry] = []
        in_main = flat.trainable(by_loss.get(self.main, ()))
        for loss, nets in by_loss.items():
            # A parameter that several networks share is trained by the main loss, if it has one.
            taken = {x.parameter for x in self.entries + (in_main if loss != self.main else [])}
            entries = [entry for entry in flat.trainable(nets) if entry.parameter not in taken]
            start = flat.size_of(self.entries)
            self.entries += entries
            if entries:
                groups[loss] = LossGroup(entries, slice(start, flat.size_of(self.entries)), nets)
        if not groups:
            raise RollcastError(
                f"{type(self._agent).__name__}'s networks have no parameters to train."
            )
        self.groups = dict(sorted(groups.items(), key=lambda item: item[0] != self.main))
        """The parameters of each loss, by its method's name, in the order of the updates."""
        self.flat = flat.pack(self.entries).to(self._device)
        flat.bind(self.entries, self.flat)
        self._views: list[tuple[Tensor, Tensor]] = [(x, x.data) for x, _ in self.entries]
        acting = flat.trainable(self.nets[name] for name in self._agent.acts_with)
        self._acting_spans = _spans(entry.parameter for entry in acting)
        self._bind_targets()

    def add_targets(self, names: tuple[str, ...]) -> None:
        """Add a copy of each of these networks, as `target_NAME`."""
        self._followed = list(names)
        originals = [self.nets[name] for name in names]
        copies = copy.deepcopy(originals)
        pairs = zip(flat.trainable(originals), flat.trainable(copies), strict=True)
        self._copies = {a.parameter: b.parameter.requires_grad_(False) for a, b in pairs}
        self.nets |= {f"target_{name}": net for name, net in zip(names, copies, strict=True)}
        self._bind_targets()

    def layout(self) -> dict[str, Place]:
        axes: dict[Tensor, tuple[int, ...]] = dict(self.entries)
        return {
            name: Place(start=int(x.storage_offset()), shape=list(x.shape), axes=list(axes[x]))
            for name, x in named_parameters(self.nets).items()
            if x in axes
        }

    def acting(self) -> Tensor:
        """Return the parameters of the networks that act, as the actors have them."""
        parts = [self.flat[span] for span in self._acting_spans]
        return parts[0] if len(parts) == 1 else torch.cat([self.flat[:0], *parts])

    def own_rates(self, entries: list[flat.Entry], rates: dict[str, float]) -> Tensor | None:
        """Return each of these parameters' `network_lr` or 0, if any has one."""
        if unknown := [name for name in rates if name not in self.trained]:
            raise RollcastError(
                f"agent.network_lr has {unknown[0]!r}, and {type(self._agent).__name__}'s networks "
                f"are {', '.join(self.trained)}. Use one of those."
            )
        # A parameter that several networks share belongs to the first.
        rate_of = {
            x: rates.get(name, 0.0)
            for name in self.trained[::-1]
            for x in self.nets[name].parameters()
        }
        if not any(rate_of[entry.parameter] for entry in entries):
            return None
        return flat.pack(entries, [torch.full_like(x, rate_of[x]) for x, _ in entries])

    def check_main_loss(self) -> None:
        is_users = not getattr(self._agent, self.main).__module__.startswith("rollcast.")
        if self.main not in self.groups and is_users:
            raise RollcastError(
                f"{type(self._agent).__name__}.{self.main} would train nothing, since each network "
                f"has a loss of its own: {', '.join(self.groups)}. Remove one of them."
            )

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

    def move_targets(self, rate: Tensor) -> None:
        """Move the targets' parameters this far towards the learned ones, and copy the buffers."""
        if self.target is None:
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

    def _bind_targets(self) -> None:
        self.target: Tensor | None = None
        """The target networks' parameters, each at the same place as in `flat`."""
        if not self._followed:
            return
        parameters = [entry.parameter for entry in self.entries]
        self.target = flat.pack(self.entries, [self._copies.get(x, x).detach() for x in parameters])
        for parameter, view in zip(parameters, flat.views(self.entries, self.target), strict=True):
            if parameter in self._copies:
                self._copies[parameter].data = view
                self._views.append((self._copies[parameter], view))
        self._target_spans = _spans(x for x in parameters if x in self._copies)


def _spans(parameters: Iterable[Tensor]) -> list[slice]:
    """Return where bound parameters lie in their buffer, with neighbours joined."""
    spans: list[slice] = []
    for parameter in parameters:
        start = int(parameter.storage_offset())
        stop = start + parameter.numel()
        spans.append(slice(spans.pop().start if spans and spans[-1].stop == start else start, stop))
    return spans
