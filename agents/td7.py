"""TD7 (Fujimoto et al., 2023): TD3 with learned embeddings, priorities and policy checkpoints.

The encoder learns to predict its own embedding of the next observation. The actor and the critics
read the `fixed_encoder`, which is the encoder as it was at the last copy to the targets. The target
networks read the one before that, which is the one that they were trained on.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from gymnasium import Space, spaces
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from rollcast.agents import ACTIVATIONS, Activation, Batch, Fixed, Networks, OffPolicy, TD3Config

_HIDDEN = 256, 256


class TD7Config(TD3Config):
    lr: PositiveFloat = 3e-4
    optimizer_epsilon: Fixed[PositiveFloat] = 1e-8
    max_grad_norm: PositiveFloat | None = None
    unroll: Fixed[PositiveInt] = 8
    warmup_steps: NonNegativeInt = 25_000
    tau: float = Field(default=1.0, ge=0, le=1)
    prioritized: Fixed[bool] = True
    priority_alpha: Fixed[float] = Field(default=0.4, ge=0, le=1)
    recurrent: Fixed[None] = None
    """Recurrence is not supported, since the fixed encoders would each need their own state."""
    target_every: PositiveInt = 250
    """Updates between copies to the target networks and the fixed encoders."""
    embedding_size: Fixed[PositiveInt] = 256
    critic_activation: Fixed[Activation] = "elu"
    """The activation of the critics and the encoder. `activation` is the actor's."""
    assessment_episodes: Fixed[NonNegativeInt] = 20
    """The episodes that a policy must play well to be kept. With 0, the latest is always kept."""
    quick_assessment_updates: NonNegativeInt = 750_000
    """The first updates, while the policy improves quickly, in which one episode is enough."""

    @property
    def envs_per_rank(self) -> int:
        return 1  # so that each episode can assess a new policy


def avg_l1_norm(x: Tensor) -> Tensor:
    """Scale each row to a mean absolute value of 1."""
    return x / x.abs().mean(1, keepdim=True).clamp(min=1e-8)


class Layers(nn.Module):
    """Dense layers on several inputs, side by side.

    Each input has its own part of the first layer, so that one that needs no gradient gets none.
    """

    def __init__(
        self, inputs: Sequence[int], outputs: int, activation: Activation, config: TD7Config
    ) -> None:
        super().__init__()
        hidden = _HIDDEN if config.hidden is None else config.hidden
        width, *later = [*hidden, outputs]
        self.parts = nn.ModuleList(
            nn.Linear(size, width, config.bias and not number) for number, size in enumerate(inputs)
        )
        for parameter in self.parts.parameters():  # as torch would start the whole layer
            nn.init.uniform_(parameter, -(sum(inputs) ** -0.5), sum(inputs) ** -0.5)
        self.rest = nn.Sequential()
        for units in later:
            self.rest.extend([nn.LayerNorm(width)] if config.layer_norm else [])
            self.rest.extend([ACTIVATIONS[activation](), nn.Linear(width, units, config.bias)])
            width = units

    def forward(self, *inputs: Tensor) -> Tensor:
        first, *others = (part(x) for part, x in zip(self.parts, inputs, strict=True))
        return self.rest(sum(others, first))


class Embedding(nn.Module):
    """Takes an observation to the paper's z^s."""

    def __init__(self, features: Any, config: TD7Config) -> None:
        super().__init__()
        self.features = features
        self.layers = Layers(
            [features.width], config.embedding_size, config.critic_activation, config
        )

    def forward(self, observation: Any) -> Tensor:
        return avg_l1_norm(self.layers(self.features(observation)))


class Encoder(nn.Module):
    def __init__(self, features: Any, actions: int, config: TD7Config) -> None:
        super().__init__()
        size = config.embedding_size
        self.embed = Embedding(features, config)
        self.predict = Layers([size, actions], size, config.critic_activation, config)
        """Takes z^s and an action to z^sa."""


class Actor(nn.Module):
    def __init__(self, features: Any, actions: int, config: TD7Config) -> None:
        super().__init__()
        size = config.embedding_size
        self.features = features
        self.project = nn.Linear(features.width, size, config.bias)
        self.layers = Layers([size, size], actions, config.activation, config)

    def forward(self, observation: Any, embedding: Tensor) -> Tensor:
        projected = avg_l1_norm(self.project(self.features(observation)))
        return self.layers(projected, embedding).tanh()


class Critics(nn.Module):
    """Twin critics, which give [2, N] values."""

    seen: Tensor
    """The lowest and the highest target so far. The target network's copy clips the next values."""

    def __init__(self, features: Any, actions: int, config: TD7Config) -> None:
        super().__init__()
        size = config.embedding_size
        self.features = features
        self.projections = nn.ModuleList(
            nn.Linear(features.width + actions, size, config.bias) for _ in range(2)
        )
        self.heads = nn.ModuleList(
            Layers([size] * 3, 1, config.critic_activation, config) for _ in range(2)
        )
        self.register_buffer("seen", torch.tensor([1e8, -1e8]))

    def forward(self, observation: Any, action: Tensor, embedding: Tensor, encoder: Any) -> Tensor:
        pair = torch.cat([self.features(observation), action], 1)
        predicted = encoder.predict(embedding, action)
        values = [
            head(avg_l1_norm(project(pair)), predicted, embedding).squeeze(1)
            for project, head in zip(self.projections, self.heads, strict=True)
        ]
        return torch.stack(values)


class TD7(OffPolicy[TD7Config]):
    Config = TD7Config
    acts_with = ("actor", "actor_embedding")
    target_networks = ("actor", "critic")
    forgets_largest_priority = True

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Box) and super().handles(action_space)

    def networks(self) -> Networks:
        sizes = math.prod(self.description.action_space.shape or ()), self.config
        encoder = Encoder(self.make_encoder(), *sizes)
        return {
            "actor": Actor(self.make_encoder(), *sizes),
            "critic": Critics(self.make_encoder(critic=True), *sizes),
            "encoder": encoder,
            "fixed_encoder": deepcopy(encoder).requires_grad_(False),
            "fixed_target_encoder": deepcopy(encoder).requires_grad_(False),
            # All that acting needs of the fixed encoder. A policy checkpoint keeps its own.
            "actor_embedding": deepcopy(encoder.embed).requires_grad_(False),
        }

    def act(self, nets: Networks, observation: Any) -> Tensor:
        return nets["actor"](observation, nets["actor_embedding"](observation))

    def values(self, nets: Networks, observation: Any) -> Tensor:
        fixed: Any = nets["fixed_encoder"]
        action = self.act(nets, observation)
        return nets["critic"](observation, action, fixed.embed(observation), fixed).amin(0)

    def encoder_loss(self, nets: Networks, batch: Batch) -> Tensor:
        encoder: Any = nets["encoder"]
        with torch.no_grad():
            target = encoder.embed(batch.next_observation)
        predicted = encoder.predict(encoder.embed(batch.observation), batch.action)
        return (predicted - target).square().mean()

    def critic_loss(self, nets: Any, batch: Batch) -> Tensor:
        fixed = nets["fixed_encoder"]
        with torch.no_grad():
            target = batch.reward + batch.discount * self.next_value(nets, batch)
            seen = nets["critic"].seen
            extremes = self.max_over_ranks(torch.stack([-target.min(), target.max()]))
            seen.copy_(torch.stack([seen[0].minimum(-extremes[0]), seen[1].maximum(extremes[1])]))
        embedding = fixed.embed(batch.observation)
        values = nets["critic"](batch.observation, batch.action, embedding, fixed)
        # LAP (Fujimoto et al., 2020): where the loss is quadratic, all steps are equally likely.
        # That keeps outliers from biasing the values, so there are no importance weights.
        self.set_priorities((values - target).abs().amax(0).clamp(min=1))
        huber = nn.functional.huber_loss(values, target.expand_as(values), reduction="none")
        return huber.mean(1).sum()

    def next_value(self, nets: Any, batch: Batch) -> Tensor:
        """Return the lower target critic's value of a noisy action, within the targets' range."""
        config = self.config
        observation = batch.next_observation
        encoder = nets["fixed_target_encoder"]
        embedding = encoder.embed(observation)
        action = nets["target_actor"](observation, embedding)
        noise = config.target_noise * torch.randn_like(action)
        action = action + noise.clamp(-config.target_noise_clip, config.target_noise_clip)
        value = nets["target_critic"](observation, action.clamp(-1, 1), embedding, encoder).amin(0)
        low, high = nets["target_critic"].seen
        return value.maximum(low).minimum(high).where(low <= high, 0)  # 0 before the first copy

    def actor_loss(self, nets: Networks, batch: Batch) -> Tensor:
        fixed: Any = nets["fixed_encoder"]
        embedding = fixed.embed(batch.observation)
        action = nets["actor"](batch.observation, embedding)
        return -nets["critic"](batch.observation, action, embedding, fixed).mean()

    def is_due(self, network: str, update: int) -> bool:
        return network != "actor" or update % self.config.policy_delay == 0

    def target_rate(self, update: int) -> float:
        return 0.0 if update % self.config.target_every else self.config.tau

    def after_target_update(self, nets: Any) -> None:
        nets["fixed_target_encoder"].load_state_dict(nets["fixed_encoder"].state_dict())
        nets["fixed_encoder"].load_state_dict(nets["encoder"].state_dict())
        nets["actor_embedding"].load_state_dict(nets["encoder"].embed.state_dict())

    def assessment_episodes(self, update: int) -> int:
        episodes = self.config.assessment_episodes
        return min(episodes, 1) if update < self.config.quick_assessment_updates else episodes
