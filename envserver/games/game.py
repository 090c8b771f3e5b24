"""Presents a PettingZoo environment as one Gymnasium environment, with a row for each player.

Groups, servers and actors then step it as they do any other. `Description` has the layout.
"""

from collections.abc import Hashable
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from pettingzoo import AECEnv, ParallelEnv

from rollcast.envserver.games.rewards import reward_as_number
from rollcast.envserver.games.turns import AlternateTurns, Turn, turns_of
from rollcast.envserver.local.observations import BadValueError, ObservationReader
from rollcast.envserver.local.render import render
from rollcast.envserver.local.scalar import NUMBERS
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description, Role, Status
from rollcast.proto.spaces import MASK_KEY, blank_value, space_to_data, unflatten
from rollcast.runtime.errors import RollcastError


class _Player:
    """Copies one player's observations into its rows, and takes its action from them."""

    def __init__(self, name: Hashable, index: int, row: int, role: "_RoleArrays") -> None:
        self.name = name
        self.index = index
        self._row = row
        self._role = role

    def observe(self, observation: Any, info: Any) -> None:
        reader = self._role.reader
        try:
            leaves = reader.cast(reader(observation, info))
        except BadValueError as error:
            raise RollcastError(f"The game gave {self.name} {error}") from None
        for rows, leaf in zip(self._role.rows, leaves, strict=True):
            rows[self._row] = leaf

    def action(self, action: tuple[np.ndarray, ...]) -> Any:
        own = (leaf[self._row] for leaf in action[self._role.action_leaves])
        values = (x.item() if isinstance(x, np.integer) else x for x in own)
        return unflatten(self._role.reader.action_space, values)


class _RoleArrays:
    def __init__(self, role: Role, first_action_leaf: int) -> None:
        one = role.description
        self.reader = ObservationReader(one.observation_space, one.action_space)
        self.reader.look_for_mask({MASK_KEY: None} if one.masked else {})
        self.action_leaves = slice(first_action_leaf, first_action_leaf + len(one.action_leaves))
        self._blanks = [blank_value(leaf) for leaf in one.observation_leaves]
        self.rows = [np.stack([blank] * len(role.names)) for blank in self._blanks]

    def clear(self) -> None:
        for rows, blank in zip(self.rows, self._blanks, strict=True):
            rows[:] = blank


class Game(gym.Env):
    """A PettingZoo environment as a `gym.Env`. It gives the mean reward until every player ends."""

    def __init__(self, env: Any, recipe: Recipe) -> None:
        self.pettingzoo_env = env
        self._turns = turns_of(env)
        self._limit = recipe.max_episode_steps
        self._elapsed_steps = 0
        self._acting: list[_Player] = []
        given = getattr(env, "metadata", {})
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": given.get("render_fps")}
        first = self._turns.reset(None, None)  # only a reset shows whether `info` has action masks
        by_role = _players_by_role(env, recipe.id, first)
        roles = tuple(Role(tuple(map(str, players)), one) for one, players in by_role)
        self.rollcast_roles = roles
        self._arrays: list[_RoleArrays] = []
        self._players: dict[Hashable, _Player] = {}
        for role, (_, players) in zip(roles, by_role, strict=True):
            arrays = _RoleArrays(role, self._arrays[-1].action_leaves.stop if self._arrays else 0)
            self._arrays.append(arrays)
            for row, player in enumerate(players):
                self._players[player] = _Player(player, len(self._players), row, arrays)
        count = len(self._players)
        self._has_state = recipe.state
        observations: list[Any] = [
            spaces.Box(0, max(Status), (count,), np.int8),
            spaces.Box(-np.inf, np.inf, (count,), np.float64),
        ]
        actions = []
        for names, one in roles:
            observations += [_stacked(leaf, len(names)) for leaf in one.observation_leaves]
            actions += [_stacked(leaf, len(names)) for leaf in one.action_leaves]
        if recipe.state:
            observations.append(_state_space(env, recipe.id))
        self.observation_space = spaces.Tuple(observations)
        self.action_space = spaces.Tuple(actions)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._elapsed_steps = 0
        for arrays in self._arrays:
            arrays.clear()
        turn = self._turns.reset(seed, options)
        if turn.is_over:
            raise RollcastError("The game has no player after its reset. Fill its `agents` there.")
        return self._observe(turn), {}

    def step(self, action: tuple[np.ndarray, ...]) -> tuple[Any, float, bool, bool, dict]:
        turn = self._turns.step({player.name: player.action(action) for player in self._acting})
        self._elapsed_steps += 1
        if self._elapsed_steps == self._limit and not turn.is_over:
            turn = self._turns.truncate(turn)
        observation = self._observe(turn)
        status, rewards, *_ = observation
        is_cut = turn.is_over and Status.TRUNCATED in status.tolist()
        reward = fmean(rewards.tolist())
        return observation, reward, turn.is_over and not is_cut, is_cut, _mean_numbers(turn)

    @property
    def takes_turns(self) -> bool:
        return type(self._turns) is AlternateTurns

    def resume(self) -> None:
        """Work out whose turn it is, after a turn-based game has loaded a state."""
        assert isinstance(self._turns, AlternateTurns)
        self._acting = [self._player(self._turns.resume())]

    def render(self) -> Any:
        return next(iter(render(self.pettingzoo_env)), None)

    def close(self) -> None:
        self.pettingzoo_env.close()

    def _observe(self, turn: Turn) -> tuple[np.ndarray, ...]:
        status = np.zeros(len(self._players), np.int8)
        rewards = np.zeros(len(self._players))
        self._acting = []
        for name, seen in turn.seen.items():
            player = self._player(name)
            status[player.index] = seen.status
            if seen.status is Status.ACTING:
                self._acting.append(player)
            if seen.status is Status.ACTING or seen.observation is not None:
                player.observe(seen.observation, seen.info)
        for name, reward in turn.rewards.items():
            rewards[self._player(name).index] = reward_as_number(name, reward)
        state = [np.asarray(self.pettingzoo_env.state())] if self._has_state else []
        return status, rewards, *(x for arrays in self._arrays for x in arrays.rows), *state

    def _player(self, name: Hashable) -> _Player:
        if name not in self._players:
            raise RollcastError(f"The game has a player {name!r}. Add it to `possible_agents`.")
        return self._players[name]


def _players_by_role(env: Any, name: str, first: Turn) -> list[tuple[Description, list[Hashable]]]:
    if not getattr(env, "possible_agents", None):
        raise RollcastError(f"{name} has no `possible_agents`. List every player that may join.")
    has_masks = any(MASK_KEY in seen.info for seen in first.seen.values())
    by_spaces: dict[str, tuple[Description, list[Hashable]]] = {}
    for player in env.possible_agents:
        both = env.observation_space(player), env.action_space(player)
        key = repr(list(map(space_to_data, both)))
        if key not in by_spaces:
            reader = ObservationReader(*both)
            reader.look_for_mask({MASK_KEY: None} if has_masks else {})
            by_spaces[key] = Description(name, *both, masked=reader.masked), []
        by_spaces[key][1].append(player)
    return list(by_spaces.values())


def _stacked(leaf: Any, count: int) -> spaces.Space:
    """Return the space of `count` stacked leaves. Unlike `batch_space`, it keeps categories."""
    shape = count, *leaf.shape
    if isinstance(leaf, spaces.MultiDiscrete):
        nvec, start = (np.broadcast_to(x, shape).copy() for x in (leaf.nvec, leaf.start))
        return spaces.MultiDiscrete(nvec, leaf.dtype.type, start=start)
    if isinstance(leaf, spaces.MultiBinary):
        return spaces.MultiBinary(shape)
    return batch_space(leaf, count)


def _state_space(env: Any, name: str) -> spaces.Box:
    if type(env.unwrapped).state in (AECEnv.state, ParallelEnv.state):
        raise RollcastError(
            f"{name} has no state() for a critic to read. Define it, or leave environment.state "
            "out."
        )
    state = np.asarray(env.state())
    declared = getattr(env, "state_space", None)
    if isinstance(declared, spaces.Box):
        return declared
    if state.dtype.kind not in "biuf":
        raise RollcastError(f"The state() of {name} must be one array of numbers.")
    return spaces.Box(-np.inf, np.inf, state.shape, np.float32)


def _mean_numbers(turn: Turn) -> dict[str, float]:
    """Return each number in the players' `info`, averaged over those that have it."""
    columns: dict[str, list[float]] = {}
    for seen in turn.seen.values():
        for key, value in seen.info.items():
            if isinstance(value, NUMBERS):
                columns.setdefault(key, []).append(float(value))
    return {key: sum(values) / len(values) for key, values in columns.items()}
