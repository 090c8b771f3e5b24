"""The built-in networks: torch modules that are called on an observation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollcast.agents.common.observation import FORBIDDEN
from rollcast.agents.networks.encoders import ObservationEncoder, new_encoder
from rollcast.agents.networks.features import HIDDEN, Features
from rollcast.agents.networks.layers import Head
from rollcast.proto.spaces import mask_size
from rollcast.runtime.errors import RollcastError

_CONTINUOUS_HIDDEN = 256, 256


class PlainNetwork(nn.Module):
    """Takes an observation to [N, outputs]."""

    def __init__(self, encoder: ObservationEncoder, heads: Sequence[Head]) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList(heads)

    def forward(self, observation: Any) -> Tensor:
        return self.heads[0](self.encoder(observation))


class QNetwork(PlainNetwork):
    """Gives Q-values. With two heads, advantages and a value, it is dueling (Wang et al., 2016)."""

    def forward(self, observation: Any) -> Tensor:
        context = self.encoder.context(observation)
        encoded = self.encoder(observation)
        values = self.heads[0](encoded, context.action_features)
        if len(self.heads) > 1:
            values = self.heads[1](encoded) + values - values.mean(1, keepdim=True)
        if context.allowed is not None:
            values = values.masked_fill(~context.allowed, FORBIDDEN)
        return values


class Critics(PlainNetwork):
    """Takes an observation and an action to [critics, N] values, or [critics, N, outputs]."""

    squeezes = True

    def forward(self, observation: Any, action: Tensor) -> Tensor:  # type: ignore[override]
        encoded = self.encoder(observation, action)
        values = torch.stack([head(encoded) for head in self.heads])
        return values.squeeze(2) if self.squeezes else values


class DiscreteCritics(PlainNetwork):
    """Takes an observation to [critics, N, actions] values, or to those of the given actions."""

    def forward(self, observation: Any, action: Tensor | None = None) -> Tensor:
        action_features = self.encoder.context(observation).action_features
        encoded = self.encoder(observation)
        values = torch.stack([head(encoded, action_features) for head in self.heads])
        if action is None:
            return values
        return values.gather(2, action.expand(len(values), -1).unsqueeze(2)).squeeze(2)


class PositiveScalar(nn.Module):
    """One learned number, stored as its logarithm."""

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.log_value = nn.Parameter(torch.tensor([math.log(initial)]))

    def forward(self) -> Tensor:
        return self.log_value.squeeze(0).exp()


class _HeadOnSharedEncoder(nn.Module):
    def __init__(self, encoder: ObservationEncoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def features(self, observation: Any) -> Tensor:
        """Return the encoder's output. If the other head has just computed it, it is reused."""
        encoded = self.encoder.context(observation).encoded
        key = self.encoder, torch.is_grad_enabled()
        reader, features = encoded.pop(key, (self, None))
        if reader is self:
            features = self.encoder(observation)
            encoded[key] = self, features
        return features


class PolicyNetwork(_HeadOnSharedEncoder):
    """Takes an observation to a distribution over actions."""

    distribution: Callable[[Tensor, Tensor | None], Any]

    def forward(self, observation: Any) -> Any:
        context = self.encoder.context(observation)
        outputs = self.head(self.features(observation), context.action_features)
        return self.distribution(outputs, context.allowed)


class ValueNetwork(_HeadOnSharedEncoder):
    """Takes an observation to [N] values."""

    def forward(self, observation: Any) -> Tensor:
        return self.head(self.features(observation)).squeeze(1)


class StateValueNetwork(_HeadOnSharedEncoder):
    """Takes an observation and a game's global state to [N] values, as MAPPO's critic does."""

    def forward(self, observation: Any) -> Tensor:
        state = self.encoder.context(observation).critic_state
        if state is None:
            raise RollcastError("This critic reads the game's state, which only training has.")
        return self.head(torch.cat([self.features(observation), state], 1)).squeeze(1)


def policy_and_value(
    features: Features,
    critic_features: Features | None,
    distribution: Callable[[Tensor, Tensor | None], Any],
) -> dict[str, nn.Module]:
    """Build `policy` and any `value`. A critic of other keys has its own, memoryless encoder."""
    config = features.config
    leaves = features.description.action_leaves
    outputs = sum(mask_size(leaf) or math.prod(leaf.shape) for leaf in leaves)
    log_stds = sum(math.prod(leaf.shape) for leaf in leaves if isinstance(leaf, spaces.Box))
    encoder = ObservationEncoder(features, is_recurrent=bool(getattr(config, "recurrent", None)))
    head = _action_head(features, encoder, outputs, 0.01)
    if log_stds:
        head.constants.append(torch.full([log_stds], math.log(getattr(config, "initial_std", 1))))
    policy = PolicyNetwork(encoder, head)
    policy.distribution = distribution
    if not critic_features:
        return {"policy": policy}
    if critic_features is not features:
        encoder = ObservationEncoder(critic_features)
    state = features.description.critic_state
    width = encoder.width + (0 if state is None else math.prod(state.shape))
    kind = ValueNetwork if state is None else StateValueNetwork
    head = Head(config, width, critic_features.hidden_sizes(), 1, 1.0)
    return {"policy": policy, "value": kind(encoder, head)}


def q_network(features: Features, gain: float, dueling: bool = False) -> QNetwork:
    encoder = new_encoder(features)
    heads = [_action_head(features, encoder, mask_size(features.description.action_space), gain)]
    if dueling:
        heads.append(Head(features.config, encoder.width, features.hidden_sizes(), 1, gain))
    return QNetwork(encoder, heads)


def actor(features: Features, outputs_per_action: int) -> PlainNetwork:
    outputs = outputs_per_action * math.prod(features.description.action_space.shape or ())
    return plain_network(features, outputs, 0.01, _CONTINUOUS_HIDDEN)


def critics(features: Features, count: int, outputs: int | None) -> PlainNetwork:
    """Return a head for each critic, over one encoding of an observation and any Box action."""
    space: Any = features.description.action_space
    if isinstance(space, spaces.Discrete):
        encoder = new_encoder(features)
        heads = [_action_head(features, encoder, int(space.n), 0.1) for _ in range(count)]
        return DiscreteCritics(encoder, heads)
    encoder = new_encoder(features, math.prod(space.shape))
    sizes = encoder.width, features.hidden_sizes(_CONTINUOUS_HIDDEN), outputs or 1
    network = Critics(encoder, [Head(features.config, *sizes, 0.1) for _ in range(count)])
    network.squeezes = outputs is None
    return network


def plain_network(
    features: Features, outputs: int, gain: float, hidden: tuple[int, ...] | None = None
) -> PlainNetwork:
    encoder = new_encoder(features)
    head = Head(features.config, encoder.width, features.hidden_sizes(hidden), outputs, gain)
    return PlainNetwork(encoder, [head])


def encoder_alone(features: Features, owner: str) -> ObservationEncoder:
    if features.features_per_action:
        raise RollcastError(
            f"{owner} cannot score actions by their action_features or agent.points_at. Use ppo, "
            "a2c, impala, reinforce, dqn, apex or sac, or do without those."
        )
    return new_encoder(features)


def _action_head(
    features: Features, encoder: ObservationEncoder, outputs: int, gain: float
) -> Head:
    """Return the head that chooses actions. With action features, it scores each action."""
    if width := features.features_per_action:
        width += encoder.width if features.pointed else 0
        head = Head(features.config, width, features.hidden_sizes(HIDDEN), 1, gain)
        head.points = bool(features.pointed)
        head.scores_actions = True
        return head
    return Head(features.config, encoder.width, features.hidden_sizes(), outputs, gain)
