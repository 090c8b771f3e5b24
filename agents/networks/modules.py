"""The built-in networks: torch modules that are called on an observation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.accel.network import Encoder, Network, initial_parameters
from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.network import TorchNetwork
from rollcast.agents.networks.features import FORBIDDEN, Features
from rollcast.agents.networks.images import Image
from rollcast.agents.networks.observation import ObservationContext, context_of
from rollcast.proto.spaces import flatten
from rollcast.runtime.errors import RollcastError

_initial_rng: ContextVar[np.random.Generator | None] = ContextVar("initial_rng", default=None)


@contextmanager
def initializing_from(rng: np.random.Generator) -> Iterator[None]:
    """Give the networks made in this block the orthogonal weights that the fused learners get.

    Elsewhere that work is skipped, since trained weights are about to be loaded.
    """
    token = _initial_rng.set(rng)
    try:
        yield
    finally:
        _initial_rng.reset(token)


class ObservationEncoder(nn.Module):
    """Takes an observation, and any further inputs, to the features that heads read."""

    def __init__(self, features: Features, network: TorchNetwork) -> None:
        super().__init__()
        self.trunk = network.trunk
        self.width = network.network.width
        self._features = features
        self._is_recurrent = network.network.core is not None
        leaves = features.mask_leaf, features.action_features_leaf
        self._needs_context = self._is_recurrent or leaves != (None, None)

    def forward(self, observation: Any, *others: Tensor) -> Tensor:
        context = self.context(observation)
        if self._is_recurrent and context.state is None:
            raise RollcastError(
                "A recurrent network has a state only for the observations of whole sequences, "
                "such as batch.observation in a loss. Use batch.next_value for the next ones."
            )
        inputs = [*self.inputs(observation), *others]
        encoded, context.states = self.trunk(inputs, context.state, context.first)
        return encoded

    def inputs(self, observation: Any) -> list[Tensor]:
        """Return the trunk's inputs: any vector, and then each image."""
        features = self._features
        leaves = flatten(features.description.observation_space, observation)
        leaves.append(self.context(observation).info_mask)
        vectors = [_as_rows(leaves[index]) for index, _ in features.vectors]
        inputs = [torch.cat(vectors, 1)] if len(vectors) > 1 else vectors
        inputs += [_image_input(leaves[index], image) for index, image in features.images.items()]
        return inputs

    def context(self, observation: Any) -> ObservationContext:
        context = context_of(observation)
        if context is None and self._needs_context:
            raise RollcastError(
                "This network needs the action mask, action features or recurrent state that come "
                "with batch.observation. To change an observation and keep those, use "
                "batch.replace(observation=changed).observation."
            )
        return context or ObservationContext()


class PlainNetwork(nn.Module):
    """Takes an observation to [N, outputs]."""

    def __init__(self, features: Features, architecture: Network) -> None:
        super().__init__()
        network = _build(architecture)
        self.encoder = ObservationEncoder(features, network)
        self.heads = network.heads

    def forward(self, observation: Any) -> Tensor:
        return self.heads[0](self.encoder(observation))


class QNetwork(PlainNetwork):
    """With two heads it is a dueling network (Wang et al., 2016): advantages, then a value."""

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

    def __init__(self, features: Features, architecture: Network, squeezes: bool) -> None:
        super().__init__(features, architecture)
        self._squeezes = squeezes

    def forward(self, observation: Any, action: Tensor) -> Tensor:  # type: ignore[override]
        encoded = self.encoder(observation, action)
        values = torch.stack([head(encoded) for head in self.heads])
        return values.squeeze(2) if self._squeezes else values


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
    features: Features, architecture: Network, distribution: Callable[[Tensor, Tensor | None], Any]
) -> dict[str, nn.Module]:
    network = _build(architecture)
    encoder = ObservationEncoder(features, network)
    policy = PolicyNetwork(encoder, network.heads[0])
    policy.distribution = distribution
    if len(network.heads) == 1:
        return {"policy": policy}
    if (state := features.description.critic_state) is not None:
        inputs = Encoder((architecture.width + math.prod(state.shape),))
        head = _build(Network((inputs,), architecture.heads[1:])).heads[0]
        return {"policy": policy, "value": StateValueNetwork(encoder, head)}
    return {"policy": policy, "value": ValueNetwork(encoder, network.heads[1])}


def encoder_alone(features: Features, architecture: Network) -> ObservationEncoder:
    return ObservationEncoder(features, _build(architecture))


def _build(architecture: Network) -> TorchNetwork:
    network = TorchNetwork(architecture)
    if rng := _initial_rng.get():
        parameters = torch.from_numpy(initial_parameters(architecture, rng))
        flat.load(flat.trainable([network]), parameters)
    return network


def _as_rows(leaf: Tensor) -> Tensor:
    return leaf.unsqueeze(1) if leaf.ndim == 1 else leaf.flatten(1)


def _image_input(leaf: Tensor, layout: Image) -> Tensor:
    """Return [N, stack * channels, height, width]. It keeps its bytes if it was not changed."""

    def channels_first(x: Tensor) -> Tensor:
        if layout.channels_last:
            x = x.movedim(-1, -3)
        return x.reshape(x.shape[0], -1, *layout.shape[1:])

    image: Any = channels_first(leaf)
    pixels = getattr(leaf, "rollcast_pixels", None)
    if pixels is not None and not (leaf._version or leaf.requires_grad):
        image.rollcast_pixels = channels_first(pixels)
    return image
