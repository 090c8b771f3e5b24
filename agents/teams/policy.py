"""Chooses the actions of whichever players must act, each with its own team's policy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.teams.roster import Team, of_team
from rollcast.proto.description import STATUS_LEAF, Description, Status
from rollcast.proto.spaces import Leaves, blank_value

IS_CURRENT = "is_current"
"""The name of the recorded [B, players] flags that are false for a past version's seats."""
OPPONENT_RATING = "opponent_rating"


class Seated(NamedTuple):
    """A policy, and the players that it acts for."""

    team: Team
    policy: Policy
    is_recorded: bool = False
    is_past: bool = False
    """Whether the policy is a past version, which acts only in games that give it these seats."""


class Opponent(NamedTuple):
    """How games against a past version are drawn."""

    sides: np.ndarray
    """[sides, players] flags. In such a game, the current version has one of these sides."""
    share: float
    rating: float


class TeamsPolicy(Policy):
    """Acts for every team. A team's records are [B, its players, ...], with zeros for idle ones."""

    def __init__(
        self, game: Description, seated: Sequence[Seated], opponent: Opponent | None = None
    ) -> None:
        self._seated = seated
        self._opponent = opponent
        self._blank_action = [blank_value(leaf) for leaf in game.action_leaves]
        # A step on which a team has no turn must record the same arrays as any other.
        self._examples = {x.team.name: _recorded_example(x) for x in seated if x.is_recorded}

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        acting = observation[STATUS_LEAF][:, 0] == Status.ACTING
        size = len(acting)
        is_new = (context.age == 0)[:, None]
        age = np.where(is_new, 0, context.memory.get("age", 0)) + np.zeros(acting.shape, np.int32)
        context.memory["age"] = age + acting
        is_current = self._current_seats(is_new, acting.shape, context)
        recorded = {IS_CURRENT: is_current}
        if self._opponent:
            recorded[OPPONENT_RATING] = np.full(size, self._opponent.rating)
        action = tuple(blank[None].repeat(size, 0) for blank in self._blank_action)
        for seated in self._seated:
            team = seated.team
            env, member = (acting & (is_current != seated.is_past))[:, team.players].nonzero()
            own: NamedArrays = {}
            if env.size:
                row = team.rows[member]
                leaves = tuple(x[env, :, row] for x in observation[team.layout.observation])
                ages = age[env, team.players[member]]
                chosen, own = _act(seated, leaves, context, (env, member), ages)
                for leaf, values in zip(action[team.layout.action], chosen, strict=True):
                    leaf[env, row] = values
            if seated.is_recorded:
                shape = size, len(team.players)
                examples = self._examples[team.name].items()
                spread = {key: np.zeros(shape + x.shape[1:], x.dtype) for key, x in examples}
                for key, values in own.items():
                    spread[key][env, member] = values
                recorded |= of_team(team.name, spread)
        return action, recorded

    def _current_seats(
        self, is_new: np.ndarray, shape: tuple[int, ...], context: Context
    ) -> np.ndarray:
        """Return flags for the current version's seats, which are drawn as each game begins."""
        is_current = context.memory.get(IS_CURRENT)
        if is_current is None:
            is_current = np.ones(shape, bool)
        if self._opponent and context.rng and is_new.any():
            sides, share, _ = self._opponent
            side = sides[context.rng.integers(len(sides), size=shape[0])]
            against_itself = context.rng.random((shape[0], 1)) >= share
            is_current = np.where(is_new, side | against_itself, is_current)
        context.memory[IS_CURRENT] = is_current
        return is_current


def _act(
    seated: Seated,
    observation: Leaves,
    game: Context,
    seats: tuple[np.ndarray, np.ndarray],
    age: np.ndarray,
) -> tuple[Leaves, NamedArrays]:
    """Act for some (environment, member) seats, each with its own part of the policy's memory."""
    team = seated.team
    prefix = f"{team.players[0]}."
    stored = {k.removeprefix(prefix): x for k, x in game.memory.items() if k.startswith(prefix)}
    context = Context(game.rng, age, game.place[seats[0]], {k: x[seats] for k, x in stored.items()})
    context.simulator = game.simulator
    context.envs = seats[0]
    result = seated.policy.act(observation, context)
    for key, values in context.memory.items():
        shape = len(game.age), len(team.players), *values.shape[1:]
        whole = stored[key].copy() if key in stored else np.zeros(shape, values.dtype)
        whole[seats] = values
        game.memory[prefix + key] = whole
    return result


def _recorded_example(seated: Seated) -> NamedArrays:
    leaves = seated.team.description.observation_leaves
    observation = tuple(blank_value(leaf)[None, None] for leaf in leaves)
    context = Context(np.random.default_rng(0), np.zeros(1, np.int32), np.zeros(1))
    return seated.policy.act(observation, context)[1]
