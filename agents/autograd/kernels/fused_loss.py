"""Computes a built-in actor-critic loss on the CPU's kernels, when a subclass calls its parent's.

Adding a term to the parent's loss is the commonest change to an agent. To autograd, the parent's
part is then one operation, whose gradient the kernels have already found.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rollcast.accel.pytorch import flat
from rollcast.agents.acting.action_parts import has_parts
from rollcast.agents.autograd.kernels.fused_layers import buffer_of, hooks_of
from rollcast.agents.autograd.networks import are_as_built_in
from rollcast.agents.common import definitions
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.interface import Rank
from rollcast.agents.fused.distributions import distribution_for
from rollcast.agents.fused.programs.actor_critic import Gradient, RoundEvaluation
from rollcast.agents.networks import architectures

if TYPE_CHECKING:
    from rollcast.agents.common.on_policy import OnPolicy

_NAMES = "policy", "value"
_DEFINITIONS = {"PPO.loss": "agents/ppo.py", "actor_critic_loss": "agents/a2c.py"}
_NO_PARAMS = np.zeros(0, np.float32)


def make_fused_loss(agent: OnPolicy, rank: Rank, nets: Networks) -> FusedLoss | None:
    """Return None unless the policy and the value are the built-in dense ones, of one space."""
    if has_parts(agent.description.action_space) or agent.description.critic_state is not None:
        return None
    acting = agent.acting_network
    base = definitions.built_in_base(agent)
    if not (acting and acting.is_plain and are_as_built_in(agent, base, nets, _NAMES)):
        return None
    entries = flat.trainable(nets[name] for name in _NAMES)
    buffer = buffer_of([entry.parameter for entry in entries], flat.size_of(entries))
    return None if buffer is None else FusedLoss(agent, rank, nets, entries, buffer)


class FusedLoss:
    def __init__(
        self, agent: OnPolicy, rank: Rank, nets: Networks, entries: list[flat.Entry], buffer: Tensor
    ) -> None:
        self.agent: Any = agent
        self.rank = rank
        self.network = architectures.policy_and_value(agent)
        self.parameters = buffer.numpy()
        space = agent.description.action_space
        self.distribution = distribution_for(space)(space)
        self.tensors = [entry.parameter for entry in entries]
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.split = flat.splitter(entries)
        self._nets: list[Any] = [nets[name] for name in _NAMES]
        self._hooks = hooks_of(module for net in self._nets for module in net.modules())
        self._program_for = lru_cache(4)(partial(Gradient, self))
        self._evaluation_for = lru_cache(2)(partial(RoundEvaluation, self))
        self._acts_as_built_in = not definitions.changed_for_acting(agent)

    def evaluate(
        self, nets: Networks, observation: Any, action: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Return the actions' log-probabilities and the values, or None if the kernels cannot."""
        if not (self._acts_as_built_in and self._stands_for_networks(nets)):
            return None
        given = self._read(observation) | {"sample": action}
        arrays = {name: tensor.numpy() for name, tensor in given.items()}
        program = self._evaluation_for(len(action))
        value, log_prob, _ = torch.from_numpy(program(**arrays, params=_NO_PARAMS))
        return log_prob, value

    def __call__(self, loss: Callable[..., Tensor], nets: Networks, batch: Batch) -> Tensor | None:
        """Return what `loss(agent, nets, batch)` would, or None if the kernels cannot."""
        file = _DEFINITIONS.get(loss.__qualname__)
        if not (
            file and definitions.is_unedited_in(loss, file) and self._stands_for_networks(nets)
        ):
            return None
        agent = self.agent
        is_ppo = loss.__qualname__ == "PPO.loss"
        steps = {"advantage": batch.advantage, "target": batch.target}
        steps |= {"old_log_prob": batch.log_prob} if is_ppo else {}
        given = steps | self._read(batch.observation) | {"sample": batch.action}
        rows = len(given["inputs"])
        is_plain_data = all(len(x) == rows and not x.requires_grad for x in given.values())
        if not (rows and is_plain_data and all(x.ndim == 1 for x in steps.values())):
            return None
        settings = {"entropy_coef": float(agent.scheduled("entropy_coef"))}
        settings |= {"clip": float(agent.scheduled("clip"))} if is_ppo else {}
        gradient, metrics = self._program_for(rows, is_ppo)(
            settings | {"value_coef": agent.config.value_coef},
            **{name: tensor.numpy() for name, tensor in given.items()},
        )
        value = metrics.pop("train/loss")
        for name, metric in metrics.items():
            agent.log(name, metric)
        if is_ppo and agent.config.target_kl:
            kl = agent.mean_over_ranks(torch.tensor(metrics["train/approx_kl"]))
            agent.stop_if(kl > 1.5 * agent.config.target_kl)
        in_torch = partial(loss, agent, nets, batch.replace())
        return _KnownGradient.apply(self, value, gradient, in_torch, *self.tensors)

    def _read(self, observation: Any) -> dict[str, Tensor]:
        encoder = self._nets[0].encoder
        allowed = encoder.context(observation).allowed
        mask = {} if allowed is None else {"mask": allowed}
        return {"inputs": encoder.inputs(observation)[0]} | mask

    def _stands_for_networks(self, nets: Networks) -> bool:
        return (
            [nets.get(name) for name in _NAMES] == self._nets
            and [tensor.data_ptr() for tensor in self.tensors] == self._addresses
            and not any(self._hooks)
            and not any(net.head.layers.kernels.was_changed() for net in self._nets)
        )


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fused: FusedLoss, value: float, gradient: Any, in_torch: Any, *tensors: Tensor
    ) -> Tensor:
        ctx.fused = fused
        ctx.gradient = torch.from_numpy(gradient)
        ctx.in_torch = in_torch
        return torch.tensor(value)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        fused = ctx.fused
        if torch.is_grad_enabled():  # for a gradient of a gradient, which only torch can give
            found = torch.autograd.grad(ctx.in_torch(), fused.tensors, d_loss, create_graph=True)
        else:
            found = fused.split(ctx.gradient * d_loss)
        return None, None, None, None, *found
