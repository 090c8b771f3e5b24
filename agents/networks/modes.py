"""Decides when a module is in training mode, which turns on dropout and batch statistics."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

_paused: dict[nn.Module, list[nn.Module]] = {}
"""The submodules taken out of training mode, by the module that is called without gradients."""


class Modes:
    """Switches networks between training and evaluation mode. It starts them in evaluation mode."""

    def __init__(self, nets: Collection[nn.Module]) -> None:
        self._nets = nets
        modules = dict.fromkeys(_modules_in(nets))
        self._fixed = [x for x in modules if not x.training]
        self._fixed += _modules_in(filter(_is_frozen, modules))
        for module in modules:
            with suppress(RuntimeError):  # TorchScript takes no hooks, and follows its parent
                module.register_forward_pre_hook(_pause)
                module.register_forward_hook(_unpause, always_call=True)
        for net in nets:
            net.eval()

    def has_statistics(self, net: nn.Module) -> bool:
        """Return whether training mode may move a buffer of this network."""
        return any(list(x.buffers(recurse=False)) for x in set(net.modules()) - set(self._fixed))

    @contextmanager
    def training(self, nets: Iterable[nn.Module], but: Iterable[nn.Module] = ()) -> Iterator[None]:
        """Put `nets` in training mode, apart from what was built frozen or in evaluation mode."""
        for net in nets:
            net.train()
        for module in (*self._fixed, *_modules_in(but)):
            module.training = False
        try:
            yield
        finally:
            for net in self._nets:
                net.eval()


def _modules_in(nets: Iterable[nn.Module]) -> Iterator[nn.Module]:
    return (module for net in nets for module in net.modules())


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _pause(module: nn.Module, _: Any) -> None:
    """Leave training mode for a call without gradients, so that a target moves no statistics."""
    if module.training and not torch.is_grad_enabled():
        _paused[module] = [x for x in module.modules() if x.training]
        for inner in _paused[module]:
            inner.training = False


def _unpause(module: nn.Module, *_: Any) -> None:
    for inner in _paused.pop(module, ()):
        inner.training = True
