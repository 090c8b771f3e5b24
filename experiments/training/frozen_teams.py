"""Takes the agent and the weights of each frozen team from the run that it names."""

from typing import Any

from rollcast.agents.common.interface import Agent
from rollcast.agents.common.team_settings import FrozenConfig
from rollcast.agents.teams.agent import TeamsAgent
from rollcast.agents.teams.roster import Team, make_teams, team_part
from rollcast.agents.teams.team_learner import FrozenLearner
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.config.schema import Config
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint
from rollcast.proto.description import Description
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError


def with_frozen_teams(
    config: Config, description: Description, resumed: RunFolder | None = None
) -> Config:
    """Return the configuration with each frozen team's settings. Refuse team keys in a non-game."""
    agent = config.agent
    if not description.roles:
        keys = {
            "agent.teams": agent.teams,
            "agent.frozen": agent.frozen,
            "agent.self_play.pool": agent.self_play.pool,
            "environment.state": config.environment.state,
        }
        if given := [key for key, value in keys.items() if value]:
            raise RollcastError(
                f"{given[0]} is for PettingZoo environments, and {description.name} has one "
                "player. Leave it out."
            )
        return config
    if resumed:
        return updated(config, agent=updated(agent, frozen=_as_saved(agent.frozen, resumed)))
    frozen = dict(agent.frozen)
    for team in make_teams(description, agent.teams):
        if team.name in frozen:
            frozen[team.name] = _resolved(team, frozen[team.name])
    return updated(config, agent=updated(agent, frozen=frozen))


def load_frozen_teams(agent: Agent, resumed: Checkpoint | None = None) -> None:
    """Give the agent its frozen teams' arrays. A resumed run has them in its own checkpoint."""
    if not isinstance(agent, TeamsAgent):
        return
    for name, frozen in agent.config.frozen.items():
        source = resumed or _checkpoint_of(frozen)
        team = name if resumed else frozen.team
        arrays = (team_part(team, x) if team else x for x in (source.weights, source.state))
        agent.frozen_learners[name] = FrozenLearner(*arrays)


def _as_saved(given: dict[str, FrozenConfig], run: RunFolder) -> dict[str, FrozenConfig]:
    saved = {name: FrozenConfig(**x) for name, x in run.read_config()["agent"]["frozen"].items()}
    before, now = ({name: (x.run, x.checkpoint) for name, x in y.items()} for y in (saved, given))
    if before != now:
        raise RollcastError(
            f"The run in {run.path} must keep its frozen teams. Leave agent.frozen out, or start a "
            "new run from this one's weights with init_from."
        )
    return saved


def _checkpoint_of(frozen: FrozenConfig) -> Checkpoint:
    return RunFolder.find_one(frozen.run).checkpoint(frozen.checkpoint)


def _resolved(team: Team, frozen: FrozenConfig) -> FrozenConfig:
    source = for_test(RunFolder.find_one(frozen.run), {}).agent
    trained_on = _checkpoint_of(frozen).description
    offered: dict[Any, Description] = {None: trained_on}
    if trained_on.roles:
        offered = {x.name: x.description for x in make_teams(trained_on, source.teams)}
    fitting = [name for name, x in offered.items() if x.interface == team.description.interface]
    wanted = frozen.team or team.name
    if wanted in fitting:
        fitting = [wanted]
    elif frozen.team or not fitting:
        raise RollcastError(
            f"{frozen.run} has no {f'team {frozen.team}' if frozen.team else 'policy'} that can "
            f"play as {team.name}, with {team.description.spaces_text}. It was trained on "
            f"{trained_on}. Name another run or team."
        )
    if len(fitting) > 1:
        raise RollcastError(
            f"Several teams of {frozen.run} could play as {team.name}. Choose with "
            f"'agent.frozen.{team.name}={{run: RUN, team: NAME}}', from {', '.join(fitting)}."
        )
    (name,) = fitting
    settings = (
        source.frozen[name].agent if name in source.frozen else source.model_dump(mode="json")
    )
    own = {key: x for key, x in settings.items() if key not in ("teams", "frozen", "self_play")}
    return updated(frozen, team=name, agent=own)
