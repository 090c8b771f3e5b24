"""The encoders, which take an observation and any memory to the features that heads read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from rollcast.agents.common.observation import ObservationContext, context_of, with_context_of
from rollcast.agents.common.settings import OffPolicyConfig
from rollcast.agents.networks.cores import make_core
from rollcast.agents.networks.features import Features
from rollcast.agents.networks.images import Image
from rollcast.agents.networks.layers import Trunk
from rollcast.proto.sets import SetLeaves
from rollcast.proto.spaces import flatten, parts_of
from rollcast.runtime.errors import RollcastError


class ObservationEncoder(nn.Module):
    """Takes an observation, and any further inputs, to the features that heads read."""

    def __init__(self, features: Features, others: int = 0, is_recurrent: bool = False) -> None:
        """Make the encoder, for further inputs that are `others` wide."""
        super().__init__()
        self.trunk = Trunk(features, others)
        self.width = self.trunk.width
        if is_recurrent:
            config: Any = features.config
            self.trunk.add_core(make_core(config, self.width))
            self.width = config.recurrent_size
        self.keys_read = list(parts_of(features.description.observation_space))
        self._features = features
        self._is_recurrent = is_recurrent
        leaves = features.mask_leaf, features.action_features_leaf, features.pointed
        self._needs_context = is_recurrent or leaves != (None, None, None)

    def forward(self, observation: Any, *others: Tensor) -> Tensor:
        x = self.trunk(self.inputs(observation), others)
        if not self._is_recurrent:
            return x
        return with_context_of(x, self.recall(x, self.context(observation)))

    def recall(self, x: Tensor, context: ObservationContext) -> Tensor:
        """Return the core's output for its input `x`, and leave its states in the context."""
        if (state := context.state) is None:
            raise RollcastError(
                "A recurrent network has a state only for the observations of whole sequences, "
                "such as batch.observation in a loss. Use batch.next_value for the next ones."
            )
        if context.burn_in is not None:
            with torch.no_grad():
                self(context.burn_in)
            states: Any = self.context(context.burn_in).states
            state = states.unflatten(0, (len(state), -1))[:, -1]
        if (steps := context.steps) is not None:  # each step comes from the first row that has it
            each = torch.arange(steps.shape[1], device=steps.device)
            x = _by_sequence(x, (steps[:, None, :-1] < each[:, None]).sum(2))
        output, context.states = self.trunk.core(x, state, context.first)
        return output if steps is None else _by_sequence(output, steps)

    def inputs(self, observation: Any) -> list[Any]:
        """Return the trunk's inputs: any vector, each image, and then each set."""
        features = self._features
        leaves = flatten(features.description.observation_space, observation)
        leaves.append(self.context(observation).info_mask)
        vectors = [_as_rows(leaves[index]) for index in features.flat_shapes]
        inputs = [torch.cat(vectors, 1)] if len(vectors) > 1 else vectors
        inputs += [_image_input(leaves[index], image) for index, image in features.images.items()]
        shared = inputs[: bool(vectors)]
        return inputs + [
            self._set_input(x, leaves, shared, observation) for x in features.set_inputs
        ]

    def _set_input(
        self, one: SetLeaves, leaves: list[Tensor], shared: list[Tensor], observation: Any
    ) -> tuple[Tensor, Tensor]:
        """Return [N, size, inputs], with the `shared` vector in each row, and [N, size] flags."""
        length = leaves[one.length]
        parts = [leaves[index].unsqueeze(-1).flatten(2) for index in one.elements]
        parts += [x.unsqueeze(1).expand(-1, one.size, -1) for x in shared]
        if one == self._features.pointed:
            allowed: Any = self.context(observation).allowed
            margin = 0, one.size - allowed.shape[1]
            parts.append(nn.functional.pad(allowed.float(), margin).unsqueeze(2))
        return torch.cat(parts, 2), torch.arange(one.size, device=length.device) < length[:, None]

    def context(self, observation: Any) -> ObservationContext:
        context = context_of(observation)
        if context is None and self._needs_context:
            raise RollcastError(
                "This network needs the action mask, action features or recurrent state that come "
                "with batch.observation. To change an observation and keep those, use "
                "batch.replace(observation=changed).observation."
            )
        return context or ObservationContext()


def _by_sequence(x: Tensor, index: Tensor) -> Tensor:
    """Choose among the rows of each sequence. `x` is [B * T, width], and `index` is [B, T]."""
    index = index.unsqueeze(2).expand(-1, -1, x.shape[1])
    return x.reshape(index.shape).gather(1, index).flatten(0, 1)


class _EncoderWithMemory(nn.Module):
    """Gives the shared memory's output beside the encoding of the present observation."""

    def __init__(self, memory: ObservationEncoder, features: Features, others: int) -> None:
        super().__init__()
        self.memory = memory
        self.own = None if features is memory._features else ObservationEncoder(features)
        self.width = memory.width + (self.own or memory).trunk.width + others

    def forward(self, observation: Any, *others: Tensor) -> Tensor:
        x = self.memory.trunk(self.memory.inputs(observation), ())
        recalled = self.memory.recall(x, self.context(observation))
        x = self.own(observation) if self.own else x
        return with_context_of(x, torch.cat([recalled, x, *others], 1))

    def context(self, observation: Any) -> ObservationContext:
        return self.memory.context(observation)


_shared_memory: ContextVar[ObservationEncoder | None] = ContextVar("shared_memory", default=None)


@contextmanager
def sharing_memory(features: Features) -> Iterator[None]:
    """Give one core to all the networks that a recurrent replay agent makes in this block.

    The state that the actors store is then right for the critics too.
    """
    is_wanted = isinstance(features.config, OffPolicyConfig) and features.config.recurrent
    memory = ObservationEncoder(features, 0, True) if is_wanted else None
    token = _shared_memory.set(memory)
    try:
        yield
    finally:
        _shared_memory.reset(token)
    if memory and not any(x.requires_grad for x in memory.parameters()):
        raise RollcastError(
            "Freezing one network froze the recurrent core that all of them share. Freeze a "
            "copy.deepcopy of that network instead."
        )


def new_encoder(features: Features, others: int = 0) -> Any:
    if memory := _shared_memory.get():
        return _EncoderWithMemory(memory, features, others)
    return ObservationEncoder(features, others)


def _as_rows(leaf: Tensor) -> Tensor:
    return leaf.unsqueeze(1) if leaf.ndim == 1 else leaf.flatten(1)


def _image_input(leaf: Tensor, layout: Image) -> Tensor:
    """Return [N, stack * channels, height, width]."""
    x = leaf.movedim(-1, -3) if layout.channels_last else leaf
    return x.reshape(x.shape[0], -1, *layout.shape[1:])
