"""The built-in networks as plain data. The torch modules and the kernels are both made from it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gymnasium import spaces

from rollcast.accel.network import Core, Dense, Encoder, Head, Network
from rollcast.proto.spaces import mask_size
from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from rollcast.agents.common.neural import NeuralAgent
    from rollcast.agents.common.on_policy import OnPolicy

_HIDDEN = (64, 64)
_CONTINUOUS_HIDDEN = (256, 256)


def policy_and_value(agent: OnPolicy) -> Network:
    """Return a head for the action distribution and, unless the agent has no critic, a value's."""
    leaves = agent.description.action_leaves
    outputs = sum(mask_size(leaf) or action_size(leaf) for leaf in leaves)
    log_stds = sum(action_size(leaf) for leaf in leaves if isinstance(leaf, spaces.Box))
    log_std = math.log(getattr(agent.config, "initial_std", 1))
    heads = [replace(_action_head(agent, outputs, 0.01, log_stds), initial_constant=log_std)]
    if agent.has_critic:
        heads.append(_head(agent, 1, 1.0, _default_hidden(agent)))
    kind = getattr(agent.config, "recurrent", None)
    core = Core(kind, agent.config.recurrent_size) if kind else None
    return Network(agent.features.encoders, tuple(heads), core)


def q_network(agent: NeuralAgent, dueling: bool) -> Network:
    """Return a head with a value for each action and, if `dueling`, one for the state's value."""
    heads = [_action_head(agent, mask_size(agent.description.action_space), 0.1)]
    if dueling:
        heads.append(_head(agent, 1, 0.1, _default_hidden(agent)))
    return Network(agent.features.encoders, tuple(heads))


def actor(agent: NeuralAgent, outputs_per_action: int) -> Network:
    space = agent.description.action_space
    if isinstance(space, spaces.Discrete):
        return Network(agent.features.encoders, (_action_head(agent, int(space.n), 0.01),))
    outputs = outputs_per_action * action_size(space)
    return Network(agent.features.encoders, (_head(agent, outputs, 0.01, _CONTINUOUS_HIDDEN),))


def critics(agent: NeuralAgent, count: int, outputs: int = 1) -> Network:
    """Return a head for each critic, over one encoding of an observation and any Box action."""
    space = agent.description.action_space
    if isinstance(space, spaces.Discrete):
        return Network(agent.features.encoders, (_action_head(agent, int(space.n), 0.1),) * count)
    action = Encoder((action_size(space),))
    heads = (_head(agent, outputs, 0.1, _CONTINUOUS_HIDDEN),) * count
    return Network((*agent.features.encoders, action), heads)


def plain(agent: NeuralAgent, outputs: int, gain: float) -> Network:
    return Network(agent.features.encoders, (_head(agent, outputs, gain, _default_hidden(agent)),))


def encoder_alone(agent: NeuralAgent) -> Network:
    if agent.features.features_per_action:
        raise RollcastError(
            f"{type(agent).__name__} cannot score actions by their action_features. Use ppo, a2c, "
            "impala, reinforce, dqn, apex or sac, or rename that part of the observation."
        )
    return Network(agent.features.encoders, ())


def hidden_sizes(agent: NeuralAgent) -> tuple[int, ...]:
    return _default_hidden(agent) if agent.config.hidden is None else agent.config.hidden


def action_size(space: Any) -> int:
    return math.prod(space.shape)


def _head(
    agent: NeuralAgent, outputs: int, gain: float, default: tuple[int, ...], constants: int = 0
) -> Head:
    """Return a head with the configured hidden layers, or `default` if there are none set."""
    config = agent.config
    hidden = default if config.hidden is None else config.hidden
    layers = (Dense(units, config.activation, bias=config.bias) for units in hidden)
    return Head((*layers, Dense(outputs, gain=gain, bias=config.bias)), constants)


def _action_head(agent: NeuralAgent, outputs: int, gain: float, constants: int = 0) -> Head:
    """Return the head that chooses actions. With action features, it scores each action."""
    if width := agent.features.features_per_action:
        return replace(_head(agent, 1, gain, _HIDDEN), action_features=width)
    return _head(agent, outputs, gain, _default_hidden(agent), constants)


def _default_hidden(agent: NeuralAgent) -> tuple[int, ...]:
    """A head needs no hidden layers after a CNN or a user's network."""
    return () if agent.features.has_images or agent.config.network else _HIDDEN
