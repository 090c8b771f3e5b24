"""Puts a tree search on top of any trained agent that has a policy and values."""

import time
from statistics import median
from typing import Any

from rollcast.accel.devices import load_backend
from rollcast.agents.acting.recording import Acting
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import Agent, Context, NamedArrays, Policy
from rollcast.agents.data.normalizers import reward_scale
from rollcast.agents.search.policy import SEARCH, SearchPolicy, Settings, check_searchable
from rollcast.agents.teams.agent import TeamsAgent
from rollcast.agents.teams.policy import Seated, TeamsPolicy
from rollcast.agents.teams.roster import team_part
from rollcast.agents.training.trained import trained_networks
from rollcast.envserver.models.model import SearchError
from rollcast.experiments.evaluation.resizing import with_resized_statistics
from rollcast.proto.spaces import Leaves
from rollcast.runtime.seeding import stream


class TimedSearch(Policy):
    def __init__(self, policy: Policy, simulations: int) -> None:
        self._policy = policy
        self._simulations = simulations
        self._seconds: list[float] = []

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        started = time.perf_counter()
        result = self._policy.act(observation, context)
        self._seconds.append((time.perf_counter() - started) / len(context.age))
        return result

    def results(self) -> dict[str, float]:
        """Return the simulations and the median time per move, which leaves out compiling."""
        return {"simulations": self._simulations, "ms_per_move": 1000 * median(self._seconds)}


def searching_policy(agent: Agent, state: NamedArrays, simulations: int, seed: int) -> Policy:
    """Return the policy that searches, from a learner's `state`."""
    if isinstance(agent, TeamsAgent):
        return TeamsPolicy(agent.description, searching_seats(agent, state, simulations, seed))
    if not isinstance(agent, NeuralAgent):
        raise SearchError(f"{type(agent).__name__} is not defined in torch, so it has no values.")
    check_searchable(agent.config, agent.description)
    acting = Acting(agent, has_all=True)
    state = with_resized_statistics(agent, state)
    try:
        weights = acting.weights_of(trained_networks(agent, state), state)
    except ValueError as error:
        raise SearchError(
            f"A search needs the run's values, which do not fit this environment: {error}."
        ) from None
    scale = 1.0
    if "return_moments" in state:
        scale = reward_scale(state["return_moments"], state["return_peak"])
    step = acting.step_policy(agent, load_backend(), weights, SEARCH).step
    settings = Settings(simulations, agent.config.gamma, scale)
    return SearchPolicy(step, agent.description, settings, stream(seed, "search"))


def searching_seats(agent: Any, state: NamedArrays, simulations: int, seed: int) -> list[Seated]:
    agent.check_searchable()
    (team,) = agent.teams
    own = team_part(team.name, state)
    return [Seated(team, searching_policy(agent.agents[team.name], own, simulations, seed))]
