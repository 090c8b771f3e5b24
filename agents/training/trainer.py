"""Takes gradient steps on an agent's losses. Within a round, nothing comes back from the device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.graph.recorder import outside
from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.device import use_threads
from rollcast.agents.common.batch import Batch
from rollcast.agents.common.interface import DivergedError, NamedArrays, Rank
from rollcast.agents.common.layout import Place
from rollcast.agents.common.python_state import unsaved_state
from rollcast.agents.common.settings import ACTOR_LR
from rollcast.agents.networks.building import buffers_of, build_networks, copy_into
from rollcast.agents.networks.layers import initializing_from
from rollcast.agents.networks.preprocessor import Preprocessor
from rollcast.agents.training.losses import helpers_called, helpers_in, loss_value, state_prefix
from rollcast.agents.training.metrics import Metrics
from rollcast.agents.training.optimizers import FlatOptimizer, OwnOptimizer
from rollcast.agents.training.parameters import Parameters
from rollcast.agents.training.reducer import Reducer
from rollcast.agents.training.steps import Step, Steps, Tensors
from rollcast.proto.codec import prefixed
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import random_words, stream

if TYPE_CHECKING:
    from rollcast.agents.bases.critics import WithCritics
    from rollcast.agents.bases.neural import NeuralAgent

_ADAPTIVE_FACTOR = 1.5
_ADAPTIVE_RANGE = 1e-5, 1e-2
"""The adaptive learning rate's factor and bounds, which are rsl_rl's."""
_MOST_GROWTH = 1e5
"""The growth in the weights' norm that counts as divergence, even with finite gradients."""


class _HelpersFound(Exception):  # noqa: N818
    """Ends the trial of a step, once its main loss has been called."""


class Trainer:
    """Holds one rank's networks, optimisers and metrics. The agent's `log` and the like call it."""

    def __init__(self, agent: NeuralAgent, rank: Rank) -> None:
        self._agent = agent
        self._rank = rank
        self._config = agent.config
        self.steps = 0
        self.noise_seed = rank.seed
        """The seed of learning's random numbers, such as dropout's."""
        self.device = rank.backend.torch_device()
        device = self.device.device
        self._halted = torch.zeros((), dtype=torch.bool, device=device)
        self._diverged = torch.zeros_like(self._halted)
        self._parameters = self._make_parameters()
        self.metrics = Metrics(device)
        self.runner = Steps(agent, rank, self.device, self._halted, self._parameters, self.metrics)
        self.reducer = Reducer(rank.collective, self.device, self.runner.disable)
        self.runner.sees_halts = self.reducer.all_on_host
        self.preprocess = Preprocessor(agent.features).to(device)
        for tensor in (self._parameters.flat, *self._parameters.buffers().values()):
            self.reducer.copy_from_rank_zero(tensor)  # another machine may round differently
        self._parameters.add_targets(getattr(agent, "target_networks", ()))
        self.nets = self._parameters.nets
        self.modes = self._parameters.modes
        self.as_they_act: list[torch.nn.Module] = []
        """The networks that are in evaluation mode in every loss."""
        self._first_norm = self._parameters.flat.norm().view(1)
        self._optimizers: dict[str, FlatOptimizer | OwnOptimizer] = {}
        self._make_optimizers()
        self._knows_helpers = not self._parameters.candidates
        self._is_trial = False
        self.updates = 0
        """The number of updates by the first loss's optimiser, up to the end of the last round."""
        self.errors: Tensor | None = None
        """The TD errors that the agent last gave."""
        self._scheduled: dict[str, Tensor] = {}
        self._adapted_lr = None
        if agent.config.lr_schedule == "adaptive":
            self._adapted_lr = torch.full((1,), agent.config.lr, device=device)
        self._has_adapted = False
        self._buffers_found_at = -1
        self._first_unsaved_state: dict[str, Any] | None = None

    # What the agent's methods call.

    def log(self, name: str, value: Tensor | float) -> None:
        self.metrics.log(name, value)

    def scheduled(self, name: str) -> Tensor:
        if name == "lr" and self._adapted_lr is not None:
            return self._adapted_lr[0]
        if name not in self._scheduled:
            value = float(self._config.scheduled(name, self.steps))
            with outside():
                self._scheduled[name] = torch.full((), value, device=self.device.device)
        return self._scheduled[name]

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        return self.reducer.average(tensor.detach().clone(memory_format=torch.contiguous_format))

    def max_over_ranks(self, tensor: Tensor) -> Tensor:
        ranks = self._rank.collective
        rows = [tensor.detach() * (ranks.size * (n == ranks.rank)) for n in range(ranks.size)]
        return self.reducer.average(torch.stack(rows)).amax(0)

    def stop_if(self, condition: Tensor) -> None:
        self._halted.logical_or_(condition)

    def adapt_rate(self, kl: Tensor) -> None:
        if (lr := self._adapted_lr) is not None:
            target = self._agent.config.target_kl
            low, high = _ADAPTIVE_RANGE
            raised = (lr * _ADAPTIVE_FACTOR).clamp(max=high).where((kl < target / 2) & (kl > 0), lr)
            lr.copy_((lr / _ADAPTIVE_FACTOR).clamp(min=low).where(kl > 2 * target, raised))
            self._has_adapted = True

    def set_priorities(self, errors: Tensor) -> None:
        self.errors = errors.detach()

    # What the learners call.

    @property
    def losses(self) -> list[str]:
        """The names of the agent's losses, in the order in which they are taken."""
        return list(self._parameters.groups)

    def describe(self) -> str:
        """Say how the updates are computed."""
        nccl = ", reduced by NCCL" * self.reducer.uses_nccl
        if not self.runner.is_enabled:
            return f"eager torch on {self.device.device}{nccl}"
        form = "" if self.device.is_host else " as CUDA graphs"
        return f"compiled for {self._rank.backend.name}{form}{nccl}"

    @contextmanager
    def round(self, steps: int, tables: NamedArrays) -> Iterator[None]:
        """Set the schedules, the normalisers' tables and the random numbers for a round's work."""
        agent = self._agent
        agent._training = self
        self.steps = steps
        self._config = agent.config
        if self._first_unsaved_state is None:
            self._first_unsaved_state = unsaved_state(agent, self.nets.values())
        use_threads(self.device.threads if agent.heavy else 1)
        self.runner.begin_round()
        self._draws = 0
        with self.device.seeded(self._draw_keys(1).item()), torch.no_grad():
            copy_into(self.preprocess.tables(), tables, self.device)
            for name, tensor in self._scheduled.items():
                tensor.fill_(agent.config.scheduled(name, steps))
            self._halted.zero_()
            self._diverged.zero_()
            yield

    def run(self, steps: Sequence[Step], given: Tensors) -> None:
        """Take these steps of learning. Each tensor in `given` has one item for each step."""
        given = given | {"key": self.device.upload(self._draw_keys(len(steps)))}
        if steps and steps[0].is_update and not self._knows_helpers:
            self.find_helpers(steps[0].work, {name: x[0].clone() for name, x in given.items()})
        self.runner.run(steps, given)

    def plan(self, count: int, work: Callable[..., None]) -> tuple[list[Step], np.ndarray]:
        """Return the next updates of an agent with critics, and how far its targets move in each.

        An update is `work(losses, moves_targets, given)`.
        """
        agent = cast("WithCritics", self._agent)
        first, *others = self.losses
        numbers = range(self.updates + 1, self.updates + count + 1)
        rates = [float(agent.target_rate(number)) for number in numbers]
        keys = [
            ((first, *(x for x in others if agent.is_due(x.removesuffix("_loss"), n))), bool(rate))
            for n, rate in zip(numbers, rates, strict=True)
        ]
        kinds = {key: Step(key, partial(work, *key)) for key in set(keys)}
        return [kinds[key] for key in keys], np.array(rates, np.float32)

    def minimize(
        self, batch: Batch, losses: Iterable[str], target_rate: Tensor | None = None
    ) -> None:
        """Take a step on each of these losses in turn, and then move the target networks."""
        skipped = None if self.runner.sees_halts else self._halted.clone()
        for loss in losses:
            if loss in self._parameters.groups:  # the trial may have found it to be a helper
                self.apply(loss, self.gradient(loss, batch))
        if target_rate is not None:
            self._parameters.move_targets(target_rate)
            cast("WithCritics", self._agent).after_target_update(self.nets)
        self.metrics.add_pending(skipped=skipped)

    def gradient(self, loss: str, batch: Batch) -> Tensor:
        """Return a loss's gradient for its own parameters, as one flat tensor."""
        if self._is_trial:
            with self.modes.training(self.nets[name] for name in self._parameters.trained):
                raise _HelpersFound(helpers_called(self._agent, self._parameters, batch))
        entries, _, nets = self._parameters.groups[loss]
        with self.modes.training(nets, but=self.as_they_act):
            value = loss_value(self._agent, loss, self.nets, batch)
            self.log(f"train/{loss}", value)
            self._parameters.check_trainable()
            parameters = [entry.parameter for entry in entries]
            gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        self._parameters.rebind()
        return flat.pack(entries, gradients)

    def sizes(self) -> dict[str, int]:
        """Return the number of parameters that each loss trains."""
        return {loss: flat.size_of(x.entries) for loss, x in self._parameters.groups.items()}

    def apply(self, loss: str, gradient: Tensor) -> None:
        """Average the gradient across ranks, clip it, and apply it unless the round is halted."""
        config = self._agent.config
        if self._adapted_lr is not None and not self._has_adapted:
            name = type(self._agent).__name__
            raise RollcastError(
                f"agent.lr_schedule=adaptive needs a KL divergence, and {name} gave none. "
                "Call self.adapt_rate(self.mean_over_ranks(kl)) in its loss."
            )
        gradient = self.reducer.average(gradient)  # one rank's NaN is then in every rank's
        norm = torch.linalg.vector_norm(gradient)
        self._diverged.logical_or_(~((norm < torch.inf) | self._halted))
        self._halted.logical_or_(self._diverged)
        if config.max_grad_norm:
            gradient = gradient * (config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        is_plain = loss == self.losses[0] or self._adapted_lr is not None
        lr = self.scheduled("lr" if is_plain else ACTOR_LR)
        self._optimizers[loss].step(gradient, lr, ~self._halted, config)

    def finish_round(self) -> dict[str, float]:
        """Return the round's mean metrics. Raise if learning has diverged."""
        self._agree_on_buffers()
        self.metrics.add_pending()
        steps = self._optimizers[self.losses[0]].state["steps"]
        weights = self._parameters.flat
        scalars = self._diverged, weights.dot(weights), self.scheduled("lr")
        parts = [steps, self._first_norm, *(x.view(1) for x in scalars), *self.metrics.sums()]
        numbers = self.device.download(torch.cat(parts)).tolist()
        updates, first_norm, diverged, square, lr, *sums = numbers
        self.updates = int(updates)
        if not square**0.5 < _MOST_GROWTH * (1 + first_norm):
            raise DivergedError("The weights have grown without bound", is_sound=False)
        if diverged:
            is_sound = not any(x.isnan().any() for x in self._parameters.buffers().values())
            raise DivergedError("A gradient was not finite, and was not applied", is_sound)
        adapted = {} if self._adapted_lr is None else {"train/learning_rate": lr}
        return self.metrics.take_means(sums) | adapted

    def weights(self) -> NamedArrays:
        if self._buffers_found_at != self.runner.eager_steps:  # only Python can replace a buffer
            self._buffers_found_at = self.runner.eager_steps
            self._acting_buffers = prefixed("buffers", buffers_of(self.nets, self._agent.acts_with))
        tensors = {"parameters": self._parameters.acting()} | self._acting_buffers
        return {name: self.device.download(tensor).copy() for name, tensor in tensors.items()}

    def state(self) -> NamedArrays:
        return {name: self.device.download(x.contiguous()) for name, x in self._state().items()}

    def layout(self) -> dict[str, Place]:
        return self._parameters.layout()

    def has_unsaved_state(self) -> bool:
        """Return whether learning has changed something in Python, which a resume would lose."""
        first = self._first_unsaved_state
        return first is not None and first != unsaved_state(self._agent, self.nets.values())

    def expect(self, state: NamedArrays) -> None:
        self._regroup(helpers_in(state, self._parameters.candidates))

    @torch.no_grad()
    def restore(self, state: NamedArrays) -> None:
        copy_into(self._state(), state, self.device)
        self.updates = int(state[f"{state_prefix(self.losses[0])}.steps"][0])

    def _draw_keys(self, count: int) -> np.ndarray:
        self._draws += 1
        place = self._rank.collective.rank, self.steps, self._draws
        return random_words(count, self.noise_seed, "torch", *place)

    def _state(self) -> Tensors:
        parameters = self._parameters
        tensors = {"parameters": parameters.flat}
        if parameters.target is not None:
            tensors["target"] = parameters.target
        if self._adapted_lr is not None:
            tensors["optimizer.lr"] = self._adapted_lr
        for loss, optimizer in self._optimizers.items():
            tensors |= prefixed(state_prefix(loss), optimizer.state)
        return tensors | prefixed("buffers", parameters.buffers())

    def _make_parameters(self) -> Parameters:
        agent = self._agent
        seed = self._rank.seed
        with initializing_from(stream(seed, "weights")):
            nets = build_networks(agent, self.device, int(stream(seed, "modules").integers(2**63)))
        return Parameters(agent, nets, self.device.device)

    @torch.no_grad()
    def _make_optimizers(self) -> None:
        config = self._agent.config
        self._optimizers = {}
        for loss, (entries, span, _) in self._parameters.groups.items():
            own_rates = self._parameters.own_rates(entries, config.network_lr)
            own = self._agent.optimizer(loss.removesuffix("_loss"), [x.parameter for x in entries])
            if own is None:
                parameters = self._parameters.flat[span]
                self._optimizers[loss] = FlatOptimizer(config.optimizer, parameters, own_rates)
            elif isinstance(own, torch.optim.Optimizer) and own_rates is None:
                self._optimizers[loss] = OwnOptimizer(own, entries, config.lr)
            else:
                raise RollcastError(
                    f"{type(self._agent).__name__}.optimizer gave {own!r:.60} for {loss}. It must "
                    "give None, or a torch.optim.Optimizer for networks without agent.network_lr."
                )

    def find_helpers(self, work: Callable[[Tensors], None], given: Tensors) -> None:
        """Try a step as far as its main loss, to see which `NAME_loss` methods that calls."""
        if self._knows_helpers:
            return
        changed = [self._halted, *self._state().values()]
        before = [tensor.clone() for tensor in changed]
        self._is_trial = True
        try:
            with self.device.seeded(0):
                work(given)
        except _HelpersFound as found:
            for tensor, values in zip(changed, before, strict=True):
                tensor.copy_(values)
            self.metrics.drop_pending()
            self._regroup(found.args[0])
            self._parameters.check_main_loss()
        finally:
            self._is_trial = False
        self._knows_helpers = True

    def _regroup(self, helpers: Collection[str]) -> None:
        """Give the main loss its helpers' networks. Each parameter keeps its moments."""
        parameters = self._parameters
        if set(helpers) == parameters.helpers:
            return

        def moments() -> Iterator[tuple[Any, Tensor]]:
            for loss, (entries, *_) in parameters.groups.items():
                state = self._optimizers[loss].state
                for name in state.keys() & {"mean", "square"}:
                    keys = ((entry.parameter, name) for entry in entries)
                    yield from zip(keys, flat.views(entries, state[name]), strict=True)

        old = dict(moments())
        parameters.arrange(helpers)
        self._make_optimizers()
        for key, moment in moments():
            moment.copy_(old.get(key, moment))
        for optimizer in self._optimizers.values():
            optimizer.state["steps"].fill_(self.updates)
        self.runner.clear()

    def _agree_on_buffers(self) -> None:
        """Replace each buffer, such as a batch norm's running mean, with its mean across ranks."""
        if self._rank.collective.size == 1 or not self._parameters.has_buffers:
            return
        buffers = {id(x): x for net in self.nets.values() for x in net.buffers()}.values()
        if buffers:
            # In float64, the mean of equal numbers is exactly that number.
            means = self.reducer.average(torch.cat([x.double().flatten() for x in buffers]))
            parts = means.split([x.numel() for x in buffers])
            for buffer, mean in zip(buffers, parts, strict=True):
                buffer.copy_((mean if buffer.is_floating_point() else mean.round()).view_as(buffer))
