"""A game's agent, which holds an ordinary agent for each team, with one player's spaces."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from rollcast.accel.backend import Backend
from rollcast.agents.common.interface import Agent, AgentConfig, Learner, NamedArrays, Policy, Rank
from rollcast.agents.common.layout import Inventory, Role
from rollcast.agents.teams.learner import TeamsLearner
from rollcast.agents.teams.policy import Opponent, Seated, TeamsPolicy
from rollcast.agents.teams.roster import Team, make_teams, of_team, sides_of, team_part
from rollcast.agents.teams.self_play import past_version
from rollcast.agents.teams.team_learner import TeamLearner
from rollcast.envserver.models.model import SearchError
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError, suggest

MakeAgent = Callable[[dict[str, Any], Description], Agent]


class TeamsAgent(Agent[Any]):
    def __init__(self, config: AgentConfig, game: Description, make_agent: MakeAgent) -> None:
        self.agents: dict[str, Agent] = {}
        super().__init__(config, game)
        self.teams = make_teams(game, config.teams)
        for name in config.frozen:
            self.team(name, "agent.frozen")
        self.learning_teams = [team for team in self.teams if team.name not in config.frozen]
        if not self.learning_teams:
            raise RollcastError("agent.frozen has every team. Leave at least one out, to learn.")
        if config.self_play.pool and len(sides_of(game, self.learning_teams)) < 2:
            raise RollcastError("agent.self_play needs two players that learn. Leave it out.")
        if config.searches:
            self.check_searchable()
        self.agents = {team.name: self._make_agent(team, make_agent) for team in self.teams}
        self.heavy = any(agent.heavy for agent in self.agents.values())
        self.frozen_learners: dict[str, Learner] = {}
        """The frozen teams' learners, which a rank loads before it makes this agent's."""

    @property
    def config(self) -> Any:
        return self._config

    @config.setter
    def config(self, config: Any) -> None:
        """Set the settings, and pass them to every team that learns."""
        self._config = config
        for name, agent in self.agents.items():
            if name not in config.frozen:
                agent.config = config

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), agents={name: copy(x) for name, x in self.agents.items()})
        return twin

    @property
    def uses_threads(self) -> bool:
        return any(self.agents[team.name].uses_threads for team in self.learning_teams)

    def inventory(self) -> Inventory:
        roles: dict[str, Role] = {}
        for name in sorted(team.name for team in self.learning_teams):
            roles |= of_team(name, self.agents[name].inventory().roles)
        return Inventory(roles)

    def buffer_bytes(self) -> int:
        return sum(self.agents[team.name].buffer_bytes() for team in self.learning_teams)

    def team(self, name: str | None, option: str) -> Team:
        """Return the named team, or the only one. `option` is how the user names it."""
        by_name = {team.name: team for team in self.teams}
        if name is None and len(by_name) > 1:
            raise RollcastError(f"The teams are {', '.join(by_name)}. Choose one with {option}.")
        if name is not None and name not in by_name:
            raise RollcastError(f"There is no team {name!r} for {option}. {suggest(name, by_name)}")
        return self.teams[0] if name is None else by_name[name]

    def check_searchable(self) -> None:
        game = self.description
        if len(game.players) != 2 or len(self.teams) > 1:
            raise SearchError(
                f"A search needs two players that share a policy, and {game.name} has "
                f"{len(game.players)} players in the teams {[x.name for x in self.teams]}."
            )

    def seated(self, backend: Backend, weights: NamedArrays) -> list[Seated]:
        """Return each team's current policy."""
        return [
            Seated(team, self.agents[team.name].policy(backend, team_part(team.name, weights)))
            for team in self.teams
        ]

    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        return TeamsPolicy(self.description, self.seated(backend, weights))

    def rollout_policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        frozen = self.config.frozen

        def policy_of(team: Team, version: NamedArrays) -> Policy:
            agent = self.agents[team.name]
            make = agent.policy if team.name in frozen else agent.rollout_policy
            return make(backend, team_part(team.name, weights) | team_part(team.name, version))

        seated = [Seated(x, policy_of(x, {}), x.name not in frozen) for x in self.teams]
        if not (past := past_version(weights)):
            return TeamsPolicy(self.description, seated)
        for team, policy, *_ in list(seated):
            policy = policy if team.name in frozen else policy_of(team, past)
            seated.append(Seated(team, policy, is_past=True))
        everyone = np.arange(len(self.description.players))
        sides = [
            np.isin(everyone, x) for x in sides_of(self.description, self.learning_teams).values()
        ]
        share = self.config.self_play.against_past
        opponent = Opponent(np.array(sides), share, past["rating"].item())
        return TeamsPolicy(self.description, seated, opponent)

    def recorded_acting(self) -> NamedArrays | None:
        arrays: NamedArrays = {}
        for name, agent in self.agents.items():
            if (own := agent.recorded_acting()) is None:
                return None
            arrays |= of_team(name, own)
        return arrays

    def learner(self, rank: Rank) -> Learner:
        learners = {
            team.name: self.frozen_learners[team.name]
            if team.name in self.config.frozen
            else TeamLearner(team, self.agents[team.name], rank)
            for team in self.teams
        }
        return TeamsLearner(self.teams, learners, self.config.self_play, rank)

    def _make_agent(self, team: Team, make_agent: MakeAgent) -> Agent:
        config = self.config
        if frozen := config.frozen.get(team.name):
            return make_agent(frozen.agent or config.model_dump(), team.description)
        agent = make_agent(config.model_dump(), team.description)
        if problem := _why_unfit(agent):
            raise RollcastError(f"{config.name} cannot learn a game, since {problem}")
        state = self.description.state_space
        if state is None or not _has_critic(agent):
            return agent
        return make_agent(config.model_dump(), replace(team.description, critic_state=state))


def _why_unfit(agent: Agent) -> str | None:
    if getattr(agent, "is_offline", False):
        return "it learns from a data set of one player. Use ppo, impala or dqn."
    if hasattr(agent.config, "teacher_key"):
        return "it learns from a teacher of one player. Use ppo, impala or dqn."
    if getattr(agent, "whole_episodes", False):
        return "it needs whole episodes, and gets a player's in pieces. Use ppo, impala or dqn."
    for key in ("recurrent", "hindsight", "info_keys"):
        if getattr(agent.config, key, None):
            return f"agent.{key} is set. Leave that out."
    return None


def _has_critic(agent: Agent) -> bool:
    return getattr(agent, "has_critic", False) and "value" not in getattr(agent, "acts_with", ())
