"""How replay agents explore around the action that their network chose, on kernels or in torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rollcast.agents.acting.noise import NoiseConfig, exploration_noise
from rollcast.agents.common.interface import Context, NamedArrays
from rollcast.agents.common.returns import n_step
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.learning.normalizers import scaled_rewards
from rollcast.agents.networks.features import masked
from rollcast.proto.spaces import Leaves, mask_size

if TYPE_CHECKING:
    from rollcast.agents.common.off_policy import OffPolicy


def epsilon_greedy(
    agent: OffPolicy,
    weights: NamedArrays,
    action: np.ndarray,
    observation: Leaves,
    context: Context,
) -> np.ndarray:
    """Replace a share of the chosen indexes with random ones among those that are allowed."""
    if not (rng := context.rng):
        return action
    shape = len(action), mask_size(agent.description.action_space)
    random_scores = masked(rng.random(shape), agent.features.mask(observation))
    epsilon = np.maximum(agent.epsilon_by_env(context.place), weights["epsilon"])
    return np.where(rng.random(len(action)) < epsilon, random_scores.argmax(axis=1), action)


def with_noise(
    agent: OffPolicy, weights: NamedArrays, action: np.ndarray, context: Context
) -> np.ndarray:
    """Return actions in [-1, 1] with the configured noise, and random ones during the warm-up."""
    if not (rng := context.rng):
        return action
    if weights["warming_up"][0]:
        action = rng.uniform(-1, 1, action.shape)
    if isinstance(agent.config, NoiseConfig):
        action = action + exploration_noise(agent.config, action.shape, context, rng)
    return np.minimum(np.maximum(action, -1), 1).astype(np.float32)


def scale_to_bounds(box: Any, action: np.ndarray) -> np.ndarray:
    """Map actions from [-1, 1] to the environment's Box."""
    low = box.low
    high = box.high
    scaled = (high / 2 + low / 2) + (high / 2 - low / 2) * action.reshape(-1, *low.shape)
    return np.minimum(np.maximum(scaled.astype(low.dtype), low), high)


def first_priorities(
    agent: OffPolicy,
    weights: NamedArrays,
    action_values: Callable[[Leaves], np.ndarray],
    rollout: Rollout,
) -> NamedArrays:
    """Return each step's n-step TD error under the actor's network, if the agent asks for that."""
    if not agent.actors_set_priorities:
        return {}
    truncated = rollout.truncated
    values = action_values(rollout.observations()).reshape(*rollout.age.shape, -1)
    next_value = values[1:].max(axis=2)
    if truncated.any():
        next_value[truncated] = action_values(rollout.final_observations(truncated)).max(axis=1)
    moments = weights.get("return_moments")
    target = n_step(
        reward=rollout.reward if moments is None else scaled_rewards(rollout.reward, moments),
        next_value=next_value,
        terminated=rollout.terminated,
        truncated=truncated,
        gamma=agent.config.gamma,
        n=agent.config.n_step,
    )
    taken = np.take_along_axis(values[:-1], rollout.recorded["action"][..., None], axis=2)
    return {"error": taken[..., 0] - target}
