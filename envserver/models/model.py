"""What tree search needs of an environment, and the `search_model` by which one may provide it."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves, flatten, unflatten
from rollcast.runtime.errors import RollcastError


class SearchError(RollcastError):
    """The environment cannot be searched, so trying again is of no use."""


class Outcome(NamedTuple):
    """What a step has led to in each of B states."""

    states: np.ndarray
    observation: Any
    """A batch, as a vector environment gives it. In a game, that of the player who moves next."""
    reward: np.ndarray
    """In a game, that of the player who moved."""
    terminated: np.ndarray
    chance: np.ndarray | int = 0
    """0 where the step drew no random number, and otherwise an integer that names its result."""
    passes_turn: np.ndarray | bool = False
    truncated: np.ndarray | bool = False


class Model(Protocol):
    """An environment's rules, as functions of a batch of states."""

    def states(self, observation: Any) -> np.ndarray:
        """Return [B, ...] states. They come from observations, so they can hide nothing."""

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
        """Take an allowed action in each state, and leave `states` as they are."""


class Simulator(Protocol):
    """A model whose observations are leaves, and whose states may come from live environments."""

    def roots(self, observation: Leaves, envs: np.ndarray) -> np.ndarray:
        """Return the states of these environments of its group, which have these observations."""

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
