"""Rainbow (Hessel et al., 2018): DQN with six extensions, each of which can be switched off.

Double Q-learning, the dueling heads, n-step returns and priorities are DQN's own settings. This
adds distributions of returns (Bellemare et al., 2017) and noisy layers (Fortunato et al., 2018).
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from rollcast.agents import ACTIVATIONS, DQN, FORBIDDEN, Batch, DQNConfig, Fixed, Networks

_CLIPPED = "train/clipped_returns"
_MOST_CLIPPED = 0.05


class RainbowConfig(DQNConfig):
    double: bool = True
    dueling: Fixed[bool] = True
    n_step: PositiveInt = 3
    prioritized: Fixed[bool] = True
    distributional: Fixed[bool] = True
    atoms: Fixed[int] = Field(default=51, ge=2, le=1024)
    """The number of returns in the distribution, evenly from `min_return` to `max_return`."""
    min_return: Fixed[float] = -10.0
    max_return: Fixed[float] = 10.0
    noisy: Fixed[bool] = True
    """Whether noise in the heads' weights explores, in place of epsilon."""
    initial_noise: Fixed[PositiveFloat] = 0.5

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.min_return >= self.max_return:
            raise ValueError("min_return should be less than max_return")
        return self


class NoisyLinear(nn.Linear):
    """A linear layer that can add learned, factorised noise. It has none if `noise` is 0."""

    def __init__(self, inputs: int, outputs: int, noise: float, bias: bool) -> None:
        super().__init__(inputs, outputs, bias)
        self.spread = nn.Linear(inputs, outputs, bias) if noise else None
        for parameter in self.spread.parameters() if self.spread else ():
            nn.init.constant_(parameter, noise / inputs**0.5)

    def forward(self, input: Tensor, noisy: bool = False) -> Tensor:
        output = super().forward(input)
        if not (noisy and self.spread):
            return output
        normal = torch.randn_like(input.new_empty(self.in_features + self.out_features))
        noise = normal.abs().sqrt().copysign(normal)
        before, after = noise.split([self.in_features, self.out_features])
        return torch.addcmul(output, self.spread(input * before), after)


class Head(nn.Module):
    def __init__(self, sizes: tuple[int, ...], config: RainbowConfig) -> None:
        super().__init__()
        noise = config.initial_noise * config.noisy
        self.layers = nn.ModuleList(NoisyLinear(*x, noise, config.bias) for x in pairwise(sizes))
        self.activation = ACTIVATIONS[config.activation]()
        norm = nn.LayerNorm if config.layer_norm else nn.Identity
        self.norms = nn.ModuleList(map(norm, sizes[1:-1]))

    def forward(self, x: Tensor, noisy: bool) -> Tensor:
        *hidden, last = self.layers
        for layer, norm in zip(hidden, self.norms, strict=True):
            x = self.activation(norm(layer(x, noisy)))
        return last(x, noisy)


class Network(nn.Module):
    """Gives [N, actions, atoms] logits. If it is not distributional, the one atom is the value."""

    def __init__(
        self, encoder: Any, hidden: tuple[int, ...], actions: int, config: RainbowConfig
    ) -> None:
        super().__init__()
        self.atoms = config.atoms if config.distributional else 1
        self.encoder = encoder
        self.advantage = Head((encoder.width, *hidden, actions * self.atoms), config)
        self.value = Head((encoder.width, *hidden, self.atoms), config) if config.dueling else None

    def forward(self, observation: Any, noisy: bool = False) -> Tensor:
        features = self.encoder(observation)
        outputs = self.advantage(features, noisy).unflatten(1, (-1, self.atoms))
        if self.value is None:
            return outputs
        return self.value(features, noisy).unsqueeze(1) + outputs - outputs.mean(1, keepdim=True)


class NoisyChoice:
    """A distribution whose sample is greedy under noisy weights, and whose mode is under none."""

    def __init__(self, values: Callable[[bool], Tensor]) -> None:
        self._values = values

    def sample(self) -> Tensor:
        return self._values(True).argmax(1)

    @property
    def mode(self) -> Tensor:
        return self._values(False).argmax(1)

    @property
    def probs(self) -> Tensor:
        values = self._values(False)
        return nn.functional.one_hot(values.argmax(1), values.shape[1]).float()


def project(returns: Tensor, probs: Tensor, low: float, high: float) -> Tensor:
    """Share each return's probability between the two atoms beside it. Both are [N, atoms]."""
    last = probs.shape[1] - 1
    place = (returns.clamp(low, high) - low) * (last / (high - low))
    below = place.floor().clamp(max=last - 1)
    upper_share = probs * (place - below)
    projected = torch.zeros_like(probs).scatter_add(1, below.long(), probs - upper_share)
    return projected.scatter_add(1, below.long() + 1, upper_share)


class Rainbow(DQN):
    Config = RainbowConfig
    config: RainbowConfig

    def networks(self) -> Networks:
        space: Any = self.description.action_space
        return {"q": Network(self.make_encoder(), self.hidden_sizes(), int(space.n), self.config)}

    def act(self, nets: Networks, observation: Any) -> Any:
        return NoisyChoice(lambda noisy: self._means(nets["q"](observation, noisy), observation))

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return self._means(nets["q"](observation), observation)

    def epsilon(self, steps: int) -> float:
        return 0.0 if self.config.noisy else super().epsilon(steps)

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        config = self.config
        rows = torch.arange(len(batch.action), device=batch.action.device)
        with torch.no_grad():
            next_outputs = nets["target_q"](batch.next_observation, True)
            chooser = nets["q"](batch.next_observation, True) if config.double else next_outputs
            after = next_outputs[rows, self._means(chooser, batch.next_observation).argmax(1)]
            next_returns = self._atoms(after) if config.distributional else after
            returns = batch.reward.unsqueeze(1) + batch.discount.unsqueeze(1) * next_returns
        taken = nets["q"](batch.observation, True)[rows, batch.action]
        if config.distributional:
            ends = config.min_return, config.max_return
            target = project(returns, after.softmax(1), *ends)
            mean = (returns * after.softmax(1)).sum(1)
            self.log(_CLIPPED, (mean != mean.clamp(*ends)).float().mean())
            losses = -(target * taken.log_softmax(1)).sum(1)
            self.set_priorities(losses + target.xlogy(target).sum(1))  # the KL divergence
        else:
            losses = nn.functional.huber_loss(taken, returns, "none", config.huber_delta)[:, 0]
            self.set_priorities((taken - returns)[:, 0])
        return (batch.weight * losses).mean()

    def problems_in(self, metrics: dict[str, float]) -> list[str]:
        if metrics.get(_CLIPPED, 0) < _MOST_CLIPPED:
            return []
        return [
            f"Returns fall outside the atoms, from {self.config.min_return:g} to "
            f"{self.config.max_return:g}, so their values are clipped. Widen agent.min_return and "
            "agent.max_return, or set agent.normalize_rewards=true."
        ]

    def _atoms(self, like: Tensor) -> Tensor:
        config = self.config
        return torch.linspace(
            config.min_return, config.max_return, config.atoms, device=like.device
        )

    def _means(self, outputs: Tensor, observation: Any) -> Tensor:
        """Return the [N, actions] values for the network's outputs, with any mask applied."""
        is_distribution = self.config.distributional
        values = outputs.softmax(2) @ self._atoms(outputs) if is_distribution else outputs[:, :, 0]
        allowed = self.action_mask(observation)
        return values if allowed is None else values.masked_fill(~allowed, FORBIDDEN)
