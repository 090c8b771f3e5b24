"""The interface between tree search and an environment, which may offer a `search_model`."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves, flatten, unflatten
from rollcast.runtime.errors import RollcastError


class SearchError(RollcastError):
    """The environment cannot be searched, so trying again is of no use."""


class Outcome(NamedTuple):
    """The result of one step in each of B states."""

    states: np.ndarray
    observation: Any
    """The batch of next observations. In a game, each is that of the player who moves next."""
    reward: np.ndarray
    """The rewards. In a game, each is that of the player who moved."""
    terminated: np.ndarray
    chance: np.ndarray | int = 0
    """An integer that identifies each step's random outcome, or 0 where it drew nothing."""
    passes_turn: np.ndarray | bool = False
    truncated: np.ndarray | bool = False


class Model(Protocol):
    """An environment's rules, as functions of a batch of states."""

    def states(self, observation: Any) -> np.ndarray:
        """Return the [B, ...] states for a batch of observations, so that none hides anything."""

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        """Return the outcome of one allowed action in each state, without changing `states`."""


class Simulator(Protocol):
    """What tree search steps. Its observations are leaves, and its roots are live environments."""

    def roots(self, observation: Leaves, envs: np.ndarray) -> np.ndarray:
        """Return the states of the environments numbered `envs`, given their observations."""

    def step(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> Outcome: ...

    def close(self) -> None: ...


class ModelSimulator:
    def __init__(self, model: Model, description: Description) -> None:
        if description.masked:
            raise SearchError(
                f"{description.name} has a search_model, which has no `info`. Put the action mask "
                "in the observation, under the key action_mask."
            )
        self._model = model
        self._space = description.observation_space

    def roots(self, observation: Leaves, envs: np.ndarray) -> np.ndarray:
        return self._model.states(unflatten(self._space, iter(observation)))

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        before = rng.bit_generator.state
        outcome = self._model.step(states, actions, rng)
        if np.isscalar(outcome.chance) and rng.bit_generator.state != before:
            raise SearchError(
                f"{type(self._model).__name__}.step draws random numbers. Give its Outcome a "
                "`chance` for each state: an integer other than 0 that names the result."
            )
        return outcome._replace(observation=tuple(flatten(self._space, outcome.observation)))

    def close(self) -> None:
        """Do nothing: a model holds no environment."""
