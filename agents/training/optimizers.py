"""Applies a loss's gradient: by Adam or RMSprop on the flat buffer, or by an agent's optimiser.

A step is given a flag that says whether to take it. So a KL limit, or a gradient that is not
finite, stops the updates without Python having to look.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollcast.accel.graph.noise import QuickMode
from rollcast.accel.graph.recorder import current_recorder
from rollcast.accel.pytorch import flat
from rollcast.agents.common.settings import NeuralConfig

_ADAM_DECAYS = 0.9, 0.999
_RMSPROP_DECAY = 0.99
_ADAMW_WEIGHT_DECAY = 0.01
_NEGLIGIBLE = 1e-30
"""The size below which a moment is zeroed, since subnormal numbers can be very slow."""


class FlatOptimizer:
    """Adam, AdamW and RMSprop, with torch's formulas and its default decay rates."""

    def __init__(self, kind: str, parameters: Tensor, own_rates: Tensor | None) -> None:
        """Start with zero moments. `own_rates` has each parameter's `network_lr`, or 0."""
        self._parameters = parameters
        self._own_rates = own_rates
        names = ("square",) if kind == "rmsprop" else ("mean", "square")
        self.state = {name: torch.zeros_like(parameters) for name in names}
        self.state["steps"] = parameters.new_zeros(1, dtype=torch.int64)

    def step(self, gradient: Tensor, lr: Tensor, is_taken: Tensor, config: NeuralConfig) -> None:
        parameters = self._parameters
        taken = is_taken.float()
        rate = taken * lr
        if self._own_rates is not None:
            rate = (self._own_rates * (rate / config.lr)).where(self._own_rates > 0, rate)
        decay = config.weight_decay
        shrinking = None
        if config.optimizer == "adamw":
            shrinking = rate * (_ADAMW_WEIGHT_DECAY if decay is None else decay)
        elif decay:
            gradient = gradient.add(parameters, alpha=decay)
        gradient = gradient.where(is_taken, 0)
        steps = self.state["steps"].add_(is_taken)
        if config.optimizer == "rmsprop":
            square = self._average("square", gradient.square(), taken * (1 - _RMSPROP_DECAY))
            change = gradient * rate / (square.sqrt() + config.optimizer_epsilon)
        else:
            mean_decay, square_decay = _ADAM_DECAYS
            mean = self._average("mean", gradient, taken * (1 - mean_decay))
            square = self._average("square", gradient.square(), taken * (1 - square_decay))
            count = steps.clamp(min=1).double()
            unbiased = [(1 / (1 - x**count)).float() for x in _ADAM_DECAYS]
            spread = (square * unbiased[1]).sqrt() + config.optimizer_epsilon
            change = mean * (rate * unbiased[0]) / spread
        parameters.sub_(change if shrinking is None else change + shrinking * parameters)

    def _average(self, name: str, latest: Tensor, weight: Tensor) -> Tensor:
        moment = self.state[name]
        moved = moment + weight * (latest - moment)
        return moment.copy_(moved.masked_fill(moved.abs() < _NEGLIGIBLE, 0))


class OwnOptimizer:
    """Runs an agent's `torch.optim.Optimizer`, with its rates scaled by `agent.lr`'s schedule."""

    def __init__(self, optimizer: Any, entries: list[flat.Entry], first_lr: float) -> None:
        self.optimizer = optimizer
        self._entries = entries
        self._first_lr = first_lr
        parameters = [entry.parameter for entry in entries]
        self._steps = parameters[0].new_zeros(1, dtype=torch.int64)
        # An optimiser makes its state in its first step, so one is taken on zeros and undone.
        with _Undoing():
            for parameter in parameters:
                parameter.zero_().grad = torch.zeros_like(parameter)
            optimizer.step()
        optimizer.zero_grad()
        for state in optimizer.state.values():
            state |= {key: 0 for key, value in state.items() if type(value) is int}
        self._numbers = {
            (parameter, key): torch.zeros(1, dtype=torch.float64)
            for parameter, state in optimizer.state.items()
            for key, value in state.items()
            if isinstance(value, int | float)
        }
        """The optimiser's Python numbers, such as its count of steps, as tensors to checkpoint."""
        self._note_numbers()

    @property
    def state(self) -> dict[str, Tensor]:
        found = {"steps": self._steps}
        for number, (parameter, _) in enumerate(self._entries):
            for key, value in self.optimizer.state.get(parameter, {}).items():
                tensor = self._numbers.get((parameter, key), value)
                found |= {f"own.{number}.{key}": tensor} if isinstance(tensor, Tensor) else {}
        return found

    def step(self, gradient: Tensor, lr: Tensor, is_taken: Tensor, _: NeuralConfig) -> None:
        is_recorded = gradient.is_cpu and current_recorder() is not None and not self._numbers
        if not (is_recorded or is_taken):
            return
        changed = [*(entry.parameter for entry in self._entries), *self.state.values()]
        before = [tensor.clone() for tensor in changed] if is_recorded else []
        for entry, part in zip(self._entries, flat.views(self._entries, gradient), strict=True):
            entry.parameter.grad = part
        for (parameter, key), number in self._numbers.items():
            state = self.optimizer.state[parameter]
            state[key] = type(state[key])(number.item())
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        factor = lr / self._first_lr if is_recorded else lr.item() / self._first_lr
        for group in groups:
            group["lr"] = group["lr"] * factor
        with _NumbersAsTensors() if is_recorded else nullcontext():
            self.optimizer.step()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self.optimizer.zero_grad()
        self._note_numbers()
        self._steps += 1
        for tensor, old in zip(changed, before, strict=False):
            tensor.copy_(tensor.where(is_taken, old))

    def _note_numbers(self) -> None:
        for (parameter, key), number in self._numbers.items():
            number.fill_(self.optimizer.state[parameter][key])


class _Undoing(QuickMode):
    """Undoes every in-place change to a tensor at the end of its block."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        changed = (kwargs or {}).get("out", args[0] if func._schema.is_mutable else [])
        self._saved += (
            (x, x.clone()) for x in (changed if isinstance(changed, list) else [changed])
        )
        return func(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for tensor, values in reversed(self._saved):
            tensor.detach().copy_(values)


class _NumbersAsTensors(TorchFunctionMode):
    """Keeps an optimiser's rate and count of steps in tensors, where a recording follows them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.item:
            return args[0].reshape(()).double()
        for key in ("alpha", "value"):
            if isinstance(kwargs.get(key), Tensor) and len(args) > 1:
                args = args[0], args[1] * kwargs.pop(key), *args[2:]
        return func(*args, **kwargs)
