"""Divides a game's players into teams, and names each team's arrays."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple, TypeVar

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.proto.description import Description, RoleLayout
from rollcast.runtime.errors import RollcastError

T = TypeVar("T")


class Team(NamedTuple):
    """Players with the same spaces, who share a policy."""

    name: str
    players: np.ndarray
    """The players' indexes among the game's."""
    layout: RoleLayout
    description: Description
    """The spaces of one of these players."""

    @property
    def rows(self) -> np.ndarray:
        """The players' rows in their role's leaves."""
        return self.players - self.layout.players.start


def make_teams(game: Description, patterns: Mapping[str, Sequence[str]]) -> list[Team]:
    """Return the teams that `agent.teams` asks for or, if it is empty, one for each role."""
    if not patterns:
        return _team_for_each_role(game)
    players = f"The players are {', '.join(game.players):.400}."
    teams = []
    for name, wanted in patterns.items():
        matches = [any(x == p or fnmatchcase(x, p) for p in wanted) for x in game.players]
        chosen = np.flatnonzero(matches)
        if not chosen.size:
            raise RollcastError(f"No player matches agent.teams.{name}, {list(wanted)}. {players}")
        role = next(n for n, x in enumerate(game.layouts) if chosen[0] < x.players.stop)
        if chosen[-1] >= game.layouts[role].players.stop:
            raise RollcastError(
                f"{game.players[chosen[0]]} and {game.players[chosen[-1]]} have different spaces, "
                f"so they cannot share the policy of agent.teams.{name}. Give each a team."
            )
        teams.append(Team(name, chosen, game.layouts[role], game.roles[role].description))
    counts = Counter(index for team in teams for index in team.players.tolist())
    for index, player in enumerate(game.players):
        if counts[index] != 1:
            raise RollcastError(
                f"agent.teams puts {player} in {counts[index]} teams. Put each player in one. "
                + players
            )
    return teams


def sides_of(game: Description, teams: Sequence[Team]) -> dict[str, np.ndarray]:
    """Return the opposing sides' players: by team or, if there is one team, each alone."""
    if len(teams) > 1:
        return {team.name: team.players for team in teams}
    return {game.players[index]: np.array([index]) for team in teams for index in team.players}


def scores_of(returns: np.ndarray, on_side: np.ndarray) -> np.ndarray:
    """Return 1 for each game that a side won, 0.5 for a draw and 0 for a loss.

    Both arrays are [games, players]. A side wins if its mean return is above the other players'.
    """
    own, others = (np.average(returns, 1, flags) for flags in (on_side, ~on_side))
    return np.where(np.isclose(own, others, rtol=1e-9, atol=0), 0.5, own > others)


def of_team(name: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Mark arrays as one team's. The mark goes last, since prefixes such as `optimizer.` matter."""
    return {f"{key}@{name}": array for key, array in arrays.items()}


def team_part(name: str, arrays: NamedArrays) -> NamedArrays:
    """Return the arrays that `of_team` marked."""
    mark = f"@{name}"
    return {key.removesuffix(mark): x for key, x in arrays.items() if key.endswith(mark)}


def _team_for_each_role(game: Description) -> list[Team]:
    """Return a team for each role, named by its players' prefix: `red` for `red_0` and `red_1`."""
    stems = [re.sub(r"[\W_\d]+$", "", _common_start(role.names)) for role in game.roles]
    if stems == [""]:
        stems = ["all"]
    names = [
        re.sub(r"[^\w-]", "_", stem if stem and stems.count(stem) == 1 else role.names[0])
        for stem, role in zip(stems, game.roles, strict=True)
    ]
    if len(set(names)) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names)]
    return [
        Team(name, np.arange(layout.players.start, layout.players.stop), layout, role.description)
        for name, layout, role in zip(names, game.layouts, game.roles, strict=True)
    ]


def _common_start(names: Sequence[str]) -> str:
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in shared)
