"""One step of acting in torch: from raw observations, through exploration, to the env's actions.

A step takes and gives tensors by name, with a row for each environment. The names are those of
`agents/acting/policies.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.common.action_parts import action_parts, has_parts
from rollcast.agents.common.batch import Networks, check_shape
from rollcast.agents.common.distributions import Categorical
from rollcast.agents.common.observation import context_of, for_policy
from rollcast.agents.common.settings import NoiseConfig, OffPolicyConfig
from rollcast.agents.networks.building import buffers_of, build_networks
from rollcast.agents.networks.preprocessor import Preprocessor
from rollcast.agents.search.policy import SEARCH
from rollcast.proto.codec import numbered, prefixed
from rollcast.proto.spaces import flatten, mask_size
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.bases.neural import NeuralAgent

Tensors = dict[str, Tensor]
_LEAST_PRIOR = 1e-6
"""The lowest prior of an allowed action, so that a search can try every one."""


class _ActingNetworks(dict):
    def __missing__(self, name: str) -> NoReturn:
        raise RollcastError(
            f"Acting needs the network {name!r}, and the actors have only {', '.join(self)}. Add "
            "it to the agent's acts_with."
        )


class PolicyModule(nn.Module):
    """The networks that an agent acts with. It takes raw observations to what `act` returns."""

    def __init__(
        self, agent: NeuralAgent, nets: Networks, device: TorchDevice, has_all: bool = False
    ) -> None:
        super().__init__()
        self.agent = agent
        self.nets = _ActingNetworks(nets if has_all else {x: nets[x] for x in agent.acts_with})
        self.preprocess = Preprocessor(agent.features).to(device.device)
        for name, net in self.nets.items():
            self.add_module(f"{name}_network", net)
        self.eval()

    def observe(
        self,
        leaves: Sequence[Tensor],
        state: Tensor | None = None,
        first: Tensor | None = None,
        *,
        whole: bool = False,
    ) -> Any:
        """Return the observation for [N, stack, ...] leaves. A recurrent state starts as zeros.

        The leaves are the agent's `policy_leaves`, so that acting can depend on no others. For a
        critic they are the `whole` observation's.
        """
        rows = leaves[0].shape[0]
        device = leaves[0].device
        if size := state_size(self.agent):
            state = torch.zeros(rows, size, device=device) if state is None else state
            first = torch.zeros(rows, dtype=torch.bool, device=device) if first is None else first
        if whole or not self.agent.config.policy_keys:
            return self.preprocess(leaves, state, first)
        by_index = dict(zip(self.agent.policy_leaves, leaves, strict=True))
        indexes = range(len(self.agent.description.observation_leaves))
        observation = self.preprocess([by_index.get(n) for n in indexes], state, first)
        return for_policy(observation, self.agent.config.policy_keys)

    def forward(
        self, observation: Any, action_mask: Tensor | None = None, state: Tensor | None = None
    ) -> Any:
        """Take a batch of observations as the environment gives them, in tensors.

        A recurrent policy takes one step from `state`, and also returns its next state.
        """
        description = self.agent.policy_features.description
        leaves = flatten(description.observation_space, observation)
        if description.stack == 1:
            leaves = [leaf.unsqueeze(1) for leaf in leaves]
        if description.masked:
            if action_mask is None:
                raise TypeError('This policy needs action_mask, a batch of info["action_mask"].')
            leaves.append(action_mask.unsqueeze(1).expand(-1, description.stack, -1))
        observed = self.observe(leaves, state)
        chosen = self.agent.act(self.nets, observed)
        if not state_size(self.agent):
            return chosen
        if next_state(observed) is None:
            _ = chosen.mode  # a distribution may call its network only when it is used
        return chosen, next_state(observed)


def new_module(
    agent: NeuralAgent, device: TorchDevice, has_all: bool = False
) -> tuple[PolicyModule, Tensors]:
    """Return an untrained module, and its tensors by their names in a learner's `weights`.

    If it `has_all` the networks, the weights are its own and no learner's.
    """
    module = PolicyModule(agent, build_networks(agent, device), device, has_all)
    entries = flat.trainable(module.nets.values())
    weights = {"parameters": flat.pack(entries).to(device.device)}
    flat.bind(entries, weights["parameters"])
    for tensor in (*module.buffers(), *module.parameters()):
        if not tensor.requires_grad and tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor.data = tensor.clone()  # a recording knows each tensor by its storage
        elif not tensor.requires_grad:
            tensor.data = tensor.contiguous()
    weights |= (
        prefixed("buffers", buffers_of(module.nets, module.nets)) | module.preprocess.tables()
    )
    if isinstance(agent.config, OffPolicyConfig):
        is_discrete = isinstance(agent.description.action_space, spaces.Discrete)
        name, kind = ("epsilon", torch.float64) if is_discrete else ("warming_up", torch.bool)
        weights[name] = torch.zeros(1, dtype=kind, device=device.device)
    return module, weights


def memory_sizes(agent: NeuralAgent, explores: bool) -> dict[str, int]:
    """Return the widths of the floats that each environment carries from step to step."""
    sizes = {"state": state_size(agent)}
    space = agent.description.action_space
    if explores and getattr(agent.config, "noise", None) == "ou" and isinstance(space, spaces.Box):
        sizes["noise"] = space.low.size
    return {name: size for name, size in sizes.items() if size}


def take_step(agent: Any, module: PolicyModule, kind: str, given: Tensors) -> Tensors:
    """Compute a step of this kind: `explore`, `greedy`, `values` or `search`.

    `given` has the weights too.
    """
    age = given["age"]
    leaves = [given[f"observation.{index}"] for index in agent.policy_leaves]
    observation = module.observe(leaves, given.get("memory.state"), age == 0)
    if kind == "values":
        results = {"values": agent.values(module.nets, observation)}
        state = next_state(observation)
        return results if state is None else results | {"next_memory.state": state}
    if kind == SEARCH:
        return _guide_search(agent, module, observation, given)
    space = agent.description.action_space
    chosen = sample = agent.act(module.nets, observation)
    if not isinstance(chosen, Tensor):
        sample = chosen.sample() if kind == "explore" else chosen.mode
    if not isinstance(agent.config, OffPolicyConfig):
        log_prob = chosen.log_prob(sample)
        check_shape(agent, "policy's log_prob", log_prob, age.shape)
        results = {"recorded.sample": sample, "recorded.log_prob": log_prob}
    else:
        is_index = isinstance(space, spaces.Discrete)
        check_shape(agent, "act", sample, age.shape if is_index else (len(age), space.low.size))
        sample = sample.long() if is_index else sample.float()
        results = {}
        if kind == "explore" and is_index:
            sample = _epsilon_greedy(agent, sample, agent.action_mask(observation), given)
        elif kind == "explore":
            sample, results = _with_noise(agent.config, sample, given)
        results["recorded.action"] = sample
    if (state := next_state(observation)) is not None:
        results |= {"recorded.state": given["memory.state"], "next_memory.state": state}
    elif state_size(agent) and isinstance(agent.config, OffPolicyConfig):
        raise RollcastError(
            f"agent.recurrent is set, and {type(agent).__name__} acts with no built-in network. "
            "Build yours on self.make_encoder(), or leave that setting out."
        )
    action = to_action(agent, sample)
    return results | numbered("action", action) | {"action_as_floats": action[0].double()}


def _guide_search(agent: Any, module: PolicyModule, observation: Any, given: Tensors) -> Tensors:
    """Return a search's `prior` and `value`. An agent with Q-values uses those as its logits."""
    whole = observation
    if agent.config.policy_keys:
        count = len(agent.description.observation_leaves)
        whole = module.observe([given[f"observation.{n}"] for n in range(count)], whole=True)
    logits = value = agent.values(module.nets, whole)
    if value.ndim == 1:
        logits = agent.act(module.nets, observation).logits
    allowed = agent.action_mask(observation)
    prior = Categorical(logits, allowed).probs.clamp(min=_LEAST_PRIOR)
    if value.ndim == 2:
        value = Categorical(value, allowed).logits.amax(1)
    if allowed is not None:
        prior = prior * (allowed | ~allowed.any(1, keepdim=True))
    return {"prior": prior, "value": value}


def to_action(agent: NeuralAgent, sample: Tensor) -> list[Tensor]:
    """Return the leaves of a batch of actions in the environment's space."""

    def constant(array: Any, dtype: Any) -> Tensor:
        if sample.is_cpu:
            return torch.from_numpy(np.array(array, dtype).ravel())
        return _uploaded(tuple(np.ravel(array).tolist()), np.dtype(dtype), sample.device)

    def leaf(space: Any, x: Tensor) -> Tensor:
        if isinstance(space, spaces.Box):
            kind = np.promote_types(space.dtype, np.float32)
            low, high = (constant(bound, kind) for bound in (space.low, space.high))
            if isinstance(agent.config, OffPolicyConfig):
                x = constant(space.high / 2 - space.low / 2, kind) * x
                x = x + constant(space.high / 2 + space.low / 2, kind)
            x = x.reshape(-1, len(low)).maximum(low).minimum(high)
        elif not isinstance(space, spaces.MultiBinary):
            x = x.long() + constant(space.start, np.int64)
        return x.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))

    space = agent.description.action_space
    if has_parts(space):
        return [leaf(part.space, sample[:, part.sample]) for part in action_parts(space)]
    return [leaf(space, sample)]


@cache
def _uploaded(values: tuple[float, ...], dtype: np.dtype, device: torch.device) -> Tensor:
    """Upload a constant only once, since a copy from the host waits for the device."""
    return torch.from_numpy(np.array(values, dtype)).to(device)


def state_size(agent: NeuralAgent) -> int:
    """Return the size of a recurrent agent's state, or 0."""
    config = agent.config
    kind = getattr(config, "recurrent", None)
    if kind == "transformer":
        return (config.attention_window - 1) * (config.attention_layers * config.recurrent_size + 1)
    return config.recurrent_size * (2 if kind == "lstm" else 1) if kind else 0


def next_state(observation: Any) -> Tensor | None:
    """Return the state after a recurrent network has been called on the observation."""
    context = context_of(observation)
    return context.states if context else None


def _epsilon_greedy(agent: Any, best: Tensor, allowed: Tensor | None, given: Tensors) -> Tensor:
    """Replace a share of the chosen indexes with random ones among those that are allowed."""
    scores = torch.rand(len(best), mask_size(agent.description.action_space), device=best.device)
    scores = scores if allowed is None else scores + allowed
    epsilon = given["epsilon"].float().clamp(min=agent.epsilon_by_env(given["place"]))
    return scores.argmax(1).where(torch.rand(len(best), device=best.device) < epsilon, best)


def _with_noise(config: Any, action: Tensor, given: Tensors) -> tuple[Tensor, Tensors]:
    """Return actions in [-1, 1] with the configured noise, and random ones during the warm-up.

    Ornstein-Uhlenbeck noise starts afresh with each episode, and is also returned as memory.
    """
    action = (2 * torch.rand_like(action) - 1).where(given["warming_up"], action)
    if not isinstance(config, NoiseConfig):
        return action.clamp(-1, 1), {}
    noise = config.noise_std * torch.randn_like(action)
    if config.noise == "gaussian":
        return (action + noise if config.noise_std else action).clamp(-1, 1), {}
    persistence = 1 - config.noise_decay
    innovation = (1 - persistence**2) ** 0.5 * noise
    correlated = persistence * given["memory.noise"] + innovation
    first = noise if config.noise_start == "stationary" else innovation
    noise = first.where(given["age"].unsqueeze(1) == 0, correlated)
    return (action + noise).clamp(-1, 1), {"next_memory.noise": noise}
