"""A spare environment for tree search, which steps from any position with a new random seed."""

import random
import sys
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rollcast.envserver.compiled.env import CompiledEnv
from rollcast.envserver.local.observations import ObservationReader
from rollcast.envserver.local.tasks import TaskWrapper
from rollcast.envserver.models.model import SearchError
from rollcast.envserver.recovery.attributes import checksum, find_generators, seed_generator
from rollcast.envserver.recovery.recorded_env import RecordedEnv, Start, find_saver
from rollcast.envserver.recovery.snapshots import has_state_methods, saved_state
from rollcast.proto.description import REWARD_LEAF, STATUS_LEAF, Description, Status
from rollcast.proto.spaces import Leaves

DEFINE_SAVE_STATE = "Give it a save_state and a load_state that cover all of its state."


class Saved(NamedTuple):
    state: bytes
    elapsed: list[int]
    """The steps that each time limit has counted."""


class Replayed(NamedTuple):
    """The start and actions that reach a position, in an environment that cannot save its state."""

    start: Start
    task: Any
    played: Sequence[Any]
    imagined: tuple[tuple[int, int], ...] = ()
    """The search's (action, seed) pairs that follow the real actions in `played`."""


class Position(NamedTuple):
    place: Saved | Replayed
    player: int
    observation: Leaves


class Move(NamedTuple):
    position: Position
    reward: float
    terminated: bool
    truncated: bool
    drew: bool

    @property
    def seen(self) -> tuple[Any, ...]:
        """The part of the move's result that the players can observe."""
        _, player, observation = self.position
        return player, *self[1:4], *(leaf.tobytes() for leaf in observation)


class SavingCompiled(gym.Wrapper):
    env: CompiledEnv

    def save_state(self) -> bytes:
        return compiled_state(self.env.state, self.env._age)

    def load_state(self, state: bytes) -> None:
        self.env.state = np.frombuffer(state)[:-1].copy()
        self.env._age = int(np.frombuffer(state)[-1])


def compiled_state(state: np.ndarray, age: int) -> bytes:
    return np.append(state, age).tobytes()


def saved(env: Any) -> Saved | None:
    """Return the state of a Gymnasium or PettingZoo environment, or None if it cannot save that."""
    saver, limits = _saver(env)
    state = saver and saved_state(saver)
    return None if state is None else Saved(state, [limit._elapsed_steps for limit in limits])


def _saver(env: Any) -> tuple[Any, list[Any]]:
    env = env.env if isinstance(env, TaskWrapper) else env  # which only a reset depends on
    if game := getattr(env, "pettingzoo_env", None):
        return (game, [env]) if has_state_methods(game) else (None, [])
    return find_saver(env)


class Spare:
    """Steps one environment from any position. Its methods change the global random generators."""

    def __init__(self, env: Any, description: Description) -> None:
        self.description = description
        self._env = env
        self._recorded = RecordedEnv(env, may_swap_generators=True)
        self._reader = ObservationReader(env.observation_space, env.action_space)
        self._reader.look_for_mask(self._recorded.reset(seed=0)[1])
        self._at: Saved | Replayed | None = None
        self._generators = list(find_generators(env).values())
        self._keeps_generators = False
        """Whether the environment keeps the same generator objects through `load_state`."""
        self._saves = bool(state := saved(env))
        if state:
            earlier = self._generators
            self._go_to(state)
            self._keeps_generators = list(map(id, earlier)) == list(map(id, self._generators))

    def after(self, start: Start, played: Sequence[int], *, task: Any = None) -> Position:
        """Return the position that an episode's real actions have led to."""
        way = Replayed(start, task, played)
        observation, player, _ = self._read(*self._replay(way), mover=0)
        self._at = None
        return Position((self._saves and saved(self._env)) or way, player, observation)

    def step(self, position: Position, action: int, seed: int) -> Move:
        place, mover, _ = position
        if place is not self._at:
            self._go_to(place)
        self._seed(seed)
        before = self._checksums()
        raw, reward, terminated, truncated, info = self._env.step(self._action(action))
        drew = self._checksums() != before
        observation, player, own_reward = self._read(raw, info, mover)
        if isinstance(place, Replayed):
            self._at = place._replace(imagined=(*place.imagined, (action, seed)))
        elif (state := saved(self._env)) is not None:
            self._at = state
        else:
            raise SearchError(f"The save_state() of {self.description.name} failed in a search.")
        reward = float(reward if own_reward is None else own_reward)
        ending = bool(terminated), bool(truncated)
        return Move(Position(self._at, player, observation), reward, *ending, drew)

    def _go_to(self, place: Saved | Replayed) -> None:
        if isinstance(place, Replayed):
            self._replay(place)
            for action, seed in place.imagined:
                self._seed(seed)
                self._env.step(self._action(action))
        else:
            saver, limits = _saver(self._env)
            saver.load_state(place.state)
            for limit, elapsed in zip(limits, chain(place.elapsed, repeat(0)), strict=False):
                limit._elapsed_steps = elapsed
            if self.description.roles:
                self._env.unwrapped.resume()
            if not self._keeps_generators:
                self._generators = list(find_generators(self._env).values())

    def _replay(self, way: Replayed) -> tuple[Any, Any]:
        if way.task is not None:
            self._env.tasks = [way.task]
        raw, info = self._recorded.begin(way.start)
        for action in way.played:
            raw, *_, info = self._recorded.step(self._action(action))
        self._generators = list(find_generators(self._env).values())  # a reset may make new ones
        return raw, info

    def _action(self, action: Any) -> Any:
        is_move = self.description.roles and not isinstance(action, tuple)
        return (np.full(2, action),) if is_move else action

    def _read(self, raw: Any, info: Any, mover: int) -> tuple[Leaves, int, float | None]:
        """Return the next player's observation, that player and, in a game, the mover's reward."""
        leaves = self._reader.cast(self._reader(raw, info), copy=True)
        if not self.description.roles:
            return leaves, 0, None
        rewards = leaves[REWARD_LEAF]
        if abs(rewards.sum()) > 1e-6 * abs(rewards).max():
            raise SearchError(
                f"Search needs a game in which one player gains what the other loses, and "
                f"{self.description.name} gave the rewards {rewards.tolist()}."
            )
        acting = np.flatnonzero(leaves[STATUS_LEAF] == Status.ACTING)
        player = int(acting[0]) if acting.size else 1 - mover
        own = leaves[self.description.layouts[0].observation]
        return tuple(leaf[player] for leaf in own), player, rewards[mover]

    def _seed(self, seed: int) -> None:
        for number, generator in enumerate([*self._generators, random, np.random]):
            seed_generator(generator, (seed + 7919 * number) % 2**32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)

    def _checksums(self) -> list[Any]:
        torch = sys.modules.get("torch")
        _, words, *position = np.random.get_state()
        return [
            *map(checksum, self._generators),
            random.getstate(),
            (words.tobytes(), position),
            torch and torch.get_rng_state().numpy().tobytes(),
        ]
