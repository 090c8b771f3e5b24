"""The policy that searches before each action."""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.envserver.models.model import Outcome, SearchError
from rollcast.proto.codec import numbered
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves

SEARCH = "search"
"""The name of the kind of step that guides a search, and of its `Settings` among the weights."""


class Settings(NamedTuple):
    simulations: int
    gamma: float
    reward_scale: float
    """What rewards were divided by, as the values were learned."""
    temperature: float = 1.0
    random_share: float = 0.0
    random_opening: int = 0


class SearchPolicy(Policy):
    """Records the `search_policy` and `search_value` that it finds, and if it `search_ignored`."""

    def __init__(
        self,
        step: Callable[[str, NamedArrays], NamedArrays],
        description: Description,
        settings: Settings,
        rng: np.random.Generator | None = None,
    ) -> None:
        """`step` is a `StepPolicy`'s. `rng` draws chance while actions are greedy."""
        self._step = step
        self._space: Any = description.action_space
        self._settings = settings
        self._rng = rng

    def with_simulations(self, simulations: int) -> Self:
        twin = copy(self)
        twin._settings = self._settings._replace(simulations=simulations)
        return twin

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        from rollcast.agents.search.gumbel import search  # it loads Numba

        simulations, gamma, reward_scale, _, random_share, random_opening = self._settings
        simulator = context.simulator
        rng = context.rng or self._rng
        latest = tuple(leaf[:, -1] for leaf in observation)
        rows = len(context.age)
        if context.envs is None:  # only the shapes of what it records are wanted
            simulations = 0
        elif simulator is None:
            raise SearchError("A search needs its environments in its own process.")

        def step(states: np.ndarray, indexes: np.ndarray) -> Outcome:
            outcome: Outcome = simulator.step(states, indexes + self._space.start, rng)
            return outcome._replace(reward=np.divide(outcome.reward, reward_scale))

        roots = simulator.roots(latest, context.envs) if simulations else np.zeros(rows)
        noise = context.rng.gumbel(size=(rows, self._space.n)) if context.rng else 0.0
        index, policy, value = search(
            roots, latest, step, self._evaluate, int(simulations), gamma, noise
        )
        is_random = np.zeros(rows, bool)
        if context.rng:
            in_opening = context.age < random_opening * context.rng.random(rows)
            is_random = in_opening | (context.rng.random(rows) < random_share)
            any_allowed = (context.rng.random(policy.shape) + (policy > 0)).argmax(axis=1)
            index = np.where(is_random, any_allowed, index)
        recorded = {
            "sample": index,
            "log_prob": np.log(policy[np.arange(rows), index]).astype(np.float32),
            "search_policy": policy.astype(np.float32),
            "search_ignored": is_random,
            "search_value": value.astype(np.float32),
        }
        return ((index + self._space.start).astype(self._space.dtype),), recorded

    def _evaluate(self, observation: Leaves) -> tuple[np.ndarray, np.ndarray]:
        rows = len(observation[0])
        given = numbered("observation", [leaf[:, None] for leaf in observation])
        given |= {"age": np.ones(rows, np.int32), "place": np.zeros(rows, np.float32)}
        found = self._step(SEARCH, given)
        prior = found["prior"] ** np.float32(1 / self._settings.temperature)
        return prior / prior.sum(axis=1, keepdims=True), found["value"]


def check_searchable(config: Any, description: Description) -> None:
    """Raise unless the agent of one player, or of one team, can guide a search."""
    problem = ""
    if not isinstance(description.action_space, spaces.Discrete):
        problem = f"Discrete actions, and {description.name} has others"
    elif description.stack > 1 or getattr(config, "recurrent", None):
        problem = "a policy of the present observation, with no frame stack or agent.recurrent"
    elif description.critic_state is not None:
        problem = "values of a player's own observation, without environment.state"
    if problem:
        raise SearchError(f"A search needs {problem}.")
