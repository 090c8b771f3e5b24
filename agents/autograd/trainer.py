"""Takes gradient steps on an agent's losses. Within a round, nothing comes back from the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.device import use_threads
from rollcast.agents.autograd.kernels.fused_layers import fuse_layers
from rollcast.agents.autograd.metrics import Metrics
from rollcast.agents.autograd.networks import buffers_of, build_networks
from rollcast.agents.autograd.optimizers import make_optimizer
from rollcast.agents.autograd.parameters import Parameters
from rollcast.agents.autograd.python_state import first_change, python_state, unsaved_state
from rollcast.agents.autograd.reducer import Reducer
from rollcast.agents.common.batch import Batch
from rollcast.agents.common.definitions import changed_for_learning
from rollcast.agents.common.interface import DivergedError, NamedArrays, Rank
from rollcast.agents.common.neural import ACTOR_LR
from rollcast.agents.networks.modules import initializing_from
from rollcast.agents.networks.preprocessor import Preprocessor
from rollcast.proto.codec import prefixed
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import stream

if TYPE_CHECKING:
    from rollcast.agents.autograd.kernels.fused_loss import FusedLoss
    from rollcast.agents.common.neural import NeuralAgent


class Trainer:
    """Holds one rank's networks, optimisers and metrics. The agent's `log` and the like call it."""

    def __init__(self, agent: NeuralAgent, rank: Rank) -> None:
        self._agent = agent
        self._rank = rank
        self._config = agent.config
        self.has_users_code = bool(changed_for_learning(agent))
        self.steps = 0
        self.noise_seed = rank.seed
        """Keys torch's random numbers, such as dropout's."""
        self.device = rank.backend.torch_device()
        if not agent.config.fused:
            self.device.graphs.disable()
        self.kernels = self.device.kernels if agent.config.fused else None
        self.fused_loss: FusedLoss | None = None
        self.reducer = Reducer(rank.collective, self.device)
        self.preprocess = Preprocessor(agent.features).to(self.device.device)
        self._parameters = self._make_parameters()
        self.nets = self._parameters.nets
        self.losses = list(self._parameters.groups)
        """The names of the agent's losses, in the order in which they are taken."""
        config = agent.config
        self._optimizers = {
            loss: make_optimizer(
                config.optimizer,
                self._parameters.flat[group.span],
                config.optimizer_epsilon,
                self.kernels,
            )
            for loss, group in self._parameters.groups.items()
        }
        self.updates = 0
        """The steps of the first loss's optimiser, up to the end of the last round."""
        self.metrics = Metrics(self.device)
        self.errors: Tensor | None = None
        """The TD errors that the agent last gave."""
        self._scheduled: dict[str, Tensor] = {}
        self._halted = torch.zeros((), dtype=torch.bool, device=self.device.device)
        self._diverged = torch.zeros_like(self._halted)
        self._first_unsaved_state: dict[str, Any] | None = None

    # What the agent's methods call.

    def log(self, name: str, value: Tensor | float) -> None:
        self.metrics.log(name, value)

    def scheduled(self, name: str) -> Tensor:
        if name not in self._scheduled:
            value = self._agent.config.scheduled(name, self.steps)
            self._scheduled[name] = torch.full((), float(value), device=self.device.device)
        return self._scheduled[name]

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        return self.reducer.average(tensor.detach().clone(memory_format=torch.contiguous_format))

    def stop_if(self, condition: Tensor) -> None:
        self._halted.logical_or_(condition)

    def set_priorities(self, errors: Tensor) -> None:
        self.errors = errors.detach()

    # What the learners call.

    def describe(self) -> str:
        """Say how the updates are computed."""
        device = self.device
        traits = {
            "with fused layers": self.kernels,
            "as CUDA graphs": device.graphs.enabled,
            "reduced by NCCL": self.reducer.uses_nccl,
        }
        return " ".join([f"torch on {device.device}", *(text for text, x in traits.items() if x)])

    @contextmanager
    def round(self, steps: int) -> Iterator[None]:
        """Set the schedules, the random numbers and the threads for a round's work."""
        agent = self._agent
        agent._training = self
        self.steps = steps
        if self._first_unsaved_state is None:
            self._first_unsaved_state = unsaved_state(agent, self.nets.values())
        use_threads(self.device.threads if agent.heavy else 1)
        if agent.config is not self._config:
            self._config = agent.config
            self.device.graphs.clear()
        elif self.has_users_code:
            self.device.graphs.check_again()
        rng = stream(self.noise_seed, "torch", self._rank.collective.rank, steps)
        with self.device.seeded(int(rng.integers(2**63))), torch.no_grad():
            for name, tensor in self._scheduled.items():
                tensor.fill_(agent.config.scheduled(name, steps))
            self._halted.zero_()
            self._diverged.zero_()
            yield

    def set_training_mode(self, is_training: bool) -> None:
        """Switch dropout and batch statistics on or off. Target networks never use them."""
        for name in self._parameters.trained:
            self.nets[name].train(is_training)

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """Take one minibatch's step, which is the same work whenever `key` is the same."""
        graphs = self.device.graphs
        is_watched = self.has_users_code and graphs.enabled
        changes = []

        def work() -> None:
            self.metrics.drop_pending()  # a failed capture leaves values that were not computed
            before = python_state(self._agent, self.nets.values()) if is_watched else None
            step()
            if before:
                changes.append(first_change(before, python_state(self._agent, self.nets.values())))

        graphs.run(key, work)
        if changed := next(filter(None, changes), None):
            graphs.disable(f"the agent keeps state in Python, in {changed}")

    def minimize(self, batch: Batch, losses: Iterable[str], target_rate: float = 0.0) -> None:
        """Take a step on each of these losses in turn, and then move the target networks."""
        skipped = self._halted.clone()
        for loss in losses:
            self.apply(loss, self.gradient(loss, batch))
        self._parameters.move_targets(target_rate)
        self.metrics.add_pending(skipped=skipped)

    def gradient(self, loss: str, batch: Batch) -> Tensor:
        """Return a loss's gradient for its own parameters, as one flat tensor."""
        entries = self._parameters.groups[loss].entries
        with torch.enable_grad():
            value = getattr(self._agent, loss)(self.nets, batch)
        batch.forget_encodings()
        self._check_loss(loss, value)
        self.log(f"train/{loss}", value)
        parameters = [entry.parameter for entry in entries]
        self._parameters.check_trainable()
        gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        self._parameters.rebind()
        return flat.pack_gradients(entries, gradients)

    def zero_gradient(self, loss: str) -> Tensor:
        return torch.zeros_like(self._optimizers[loss].state["square"])

    def apply(self, loss: str, gradient: Tensor) -> None:
        """Average the gradient across ranks, and apply it unless the round has been halted."""
        gradient = self.reducer.average(gradient)  # one rank's NaN is then in every rank's
        lr = self.scheduled("lr" if loss == self.losses[0] else ACTOR_LR)
        settings = lr, self._agent.config.max_grad_norm
        self._optimizers[loss].step(gradient, *settings, self._halted, self._diverged)

    def has_halted(self) -> bool:
        """Return whether the round's other steps can be left out, if that is free to find out."""
        return self.reducer.all_on_host and bool(self._halted)

    def finish_round(self) -> dict[str, float]:
        """Return the round's mean metrics. Raise if a gradient was not finite."""
        self.set_training_mode(False)
        self._agree_on_buffers()
        self.metrics.add_pending()
        steps = self._optimizers[self.losses[0]].state["steps"]
        parts = steps, self._diverged.view(1), self.metrics.take()
        numbers = self.device.download(torch.cat([part.double() for part in parts]))
        updates, diverged, *sums = numbers.tolist()
        self.updates = int(updates)
        if diverged:
            raise DivergedError
        return self.metrics.means(sums)

    def weights(self) -> NamedArrays:
        names = self._agent.acts_with
        parameters = flat.pack(flat.trainable(self.nets[name] for name in names))
        tensors = {"parameters": parameters} | prefixed("buffers", buffers_of(self.nets, names))
        return {name: self.device.download(tensor).copy() for name, tensor in tensors.items()}

    def state(self) -> NamedArrays:
        return {name: self.device.download(x.contiguous()) for name, x in self._state().items()}

    def has_unsaved_state(self) -> bool:
        """Return whether learning has changed something in Python, which a resume would lose."""
        first = self._first_unsaved_state
        return first is not None and first != unsaved_state(self._agent, self.nets.values())

    def restore(self, state: NamedArrays) -> None:
        for name, tensor in self._state().items():
            tensor.copy_(self.device.upload(state[name]))
        self.updates = int(state[f"{_optimizer_name(self.losses[0])}.steps"][0])

    def _state(self) -> dict[str, Tensor]:
        parameters = self._parameters
        tensors = {"parameters": parameters.flat}
        if parameters.target is not None:
            tensors["target"] = parameters.target
        for loss, optimizer in self._optimizers.items():
            tensors |= prefixed(_optimizer_name(loss), optimizer.state)
        return tensors | prefixed("buffers", parameters.buffers())

    def _make_parameters(self) -> Parameters:
        agent = self._agent
        seed = self._rank.seed
        with initializing_from(stream(seed, "weights")):
            nets = build_networks(agent, self.device, int(stream(seed, "modules").integers(2**63)))
        parameters = Parameters(agent, nets, self.device.device)
        for tensor in (parameters.flat, *parameters.buffers().values()):
            self.reducer.copy_from_rank_zero(tensor)  # another machine may round differently
        parameters.add_targets(getattr(agent, "target_networks", ()))
        if self.kernels:
            fuse_layers(parameters.nets.values(), self.kernels)
            self.preprocess.keeps_pixels = True
        return parameters

    def _agree_on_buffers(self) -> None:
        """Replace each buffer, such as a batch norm's running mean, with its mean across ranks."""
        if self._rank.collective.size == 1:
            return
        buffers = {id(x): x for net in self.nets.values() for x in net.buffers()}.values()
        if buffers:
            # In float64, the mean of equal numbers is exactly that number.
            means = self.reducer.average(torch.cat([x.double().flatten() for x in buffers]))
            for buffer, mean in zip(
                buffers, means.split([x.numel() for x in buffers]), strict=True
            ):
                buffer.copy_((mean if buffer.is_floating_point() else mean.round()).view_as(buffer))

    def _check_loss(self, loss: str, value: Any) -> None:
        name = f"{type(self._agent).__name__}.{loss}"
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise RollcastError(
                f"{name} must return a tensor with one number, and gave {found:.100}. Return the "
                "mean over the batch."
            )
        if not value.requires_grad:
            raise RollcastError(
                f"{name} does not depend on any network's parameters. Compute it from `nets`, "
                "outside torch.no_grad()."
            )


def _optimizer_name(loss: str) -> str:
    return "optimizer" if loss == "loss" else f"optimizer.{loss.removesuffix('_loss')}"
