"""Runs the built-in layers on the CPU's kernels, inside a loss that autograd differentiates."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rollcast.accel.backend import Backend, Model
from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.network import Layers


def fuse_layers(nets: Iterable[nn.Module], backend: Backend) -> None:
    """Hand each stack of layers that is as it was built to the kernels. It must be bound first."""
    for layers in {inner for net in nets for inner in net.modules() if isinstance(inner, Layers)}:
        parameters = list(layers.parameters())
        if layers.network and (buffer := buffer_of(parameters, layers.network.size)) is not None:
            model = backend.model(layers.network, buffer.numpy())
            layers.kernels = _Kernels(layers, parameters, model)


class _Kernels:
    def __init__(self, layers: Layers, parameters: list[nn.Parameter], model: Model) -> None:
        assert layers.network
        self.layers = layers
        self.parameters = parameters
        self.model = model
        self._has_convs = bool(layers.network.encoders[0].convs)
        self._hooks = hooks_of(layers)
        self._slots = [
            (part._parameters, name, parameter, parameter.data_ptr())
            for part in layers
            for name, parameter in part.named_parameters()
        ]
        self.split = flat.splitter(entries) if (entries := flat.trainable([layers])) else None
        """Divides a gradient among the parameters. A target network's have none."""

    def __call__(self, x: Tensor) -> Tensor | None:
        if self._has_convs:
            given = getattr(x, "rollcast_pixels", None)
        else:
            given = x if x.ndim == 2 and x.dtype == torch.float32 else None
        if given is None or not len(given) or self.was_changed():
            return None
        if torch.is_grad_enabled() and (x.requires_grad or self.parameters[0].requires_grad):
            return _FusedFunction.apply(self, given, x, *self.parameters)
        return torch.from_numpy(self.model.infer([given.detach().numpy()])[0])

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the layers has parameters of its own, so it runs in torch."""

    def was_changed(self) -> bool:
        """Return whether a layer or a parameter has been replaced, or has been given a hook."""
        return (
            tuple(self.layers) != self.layers.built_with
            or any(
                owner.get(name) is not x or x.data_ptr() != at for owner, name, x, at in self._slots
            )
            or any(self._hooks)
        )


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: _Kernels, given: Tensor, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        (y,), ctx.tape = kernels.model.forward([given.detach().numpy()])
        ctx.kernels = kernels
        ctx.save_for_backward(x)
        return torch.from_numpy(y.copy())  # the tape must survive a change to the output

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        kernels = ctx.kernels
        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a gradient of a gradient, which only torch can give
            wanted = [tensor for tensor in (x, *kernels.parameters) if tensor.requires_grad]
            y = nn.Sequential.forward(kernels.layers, x)
            found = iter(torch.autograd.grad(y, wanted, d_y, create_graph=True))
            gradients = (next(found) if t.requires_grad else None for t in (x, *kernels.parameters))
            return None, None, *gradients
        to_input = ctx.needs_input_grad[2]
        d_parameters, d_inputs = kernels.model.backward(ctx.tape, [d_y.numpy()], to_inputs=to_input)
        d_x = torch.from_numpy(d_inputs[0]) if to_input else None
        if not kernels.split:
            return None, None, d_x, *[None] * len(kernels.parameters)
        return None, None, d_x, *kernels.split(torch.from_numpy(d_parameters))


def hooks_of(modules: Iterable[nn.Module]) -> list[dict]:
    """Return the modules' live tables of hooks. The kernels would skip any hook in them."""
    return [
        hooks
        for x in modules
        for hooks in (x._forward_hooks, x._forward_pre_hooks, x._backward_hooks)
    ]


def buffer_of(parameters: list[nn.Parameter], size: int) -> Tensor | None:
    """Return the span of a flat buffer that holds just these parameters in order, if one does."""
    if not parameters or len({parameter.requires_grad for parameter in parameters}) > 1:
        return None
    first = parameters[0].detach()
    end = first.data_ptr()
    for parameter in parameters:
        is_in_buffer = parameter.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not is_in_buffer or parameter.data_ptr() != end:
            return None
        end += parameter.nbytes
    return first.as_strided((size,), (1,)) if end - first.data_ptr() == 4 * size else None
