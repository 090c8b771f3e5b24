"""The opponents other than runs: random play, a user's code, and a person at the terminal."""

import inspect
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.agents.common.interface import Context, NamedArrays, Policy
from rollcast.agents.data.datasets import Episode
from rollcast.agents.teams.policy import Seated
from rollcast.agents.teams.roster import scores_of
from rollcast.envserver.check.random_play import random_action
from rollcast.proto.description import REWARD_LEAF, Description
from rollcast.proto.spaces import Leaves, flatten, unflatten
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import load_object

RANDOM = "random"
HUMAN = "human"
_MOST_SHOWN = 1000
_MARKS = "XO#@%&*+"


def opponent_policy(name: str, description: Description, rng: np.random.Generator) -> Policy:
    if name == RANDOM:
        return RandomPolicy(description, rng)
    return HumanPolicy(description) if name == HUMAN else ScriptedPolicy(name, description)


def show_ending(humans: list[Seated], is_theirs: np.ndarray, game: Episode) -> None:
    """Print a game's last position and its result, for the person who played against the run."""
    team, policy, *_ = humans[0]
    assert isinstance(policy, HumanPolicy)
    print()
    policy.show([leaf[-1, team.rows[0]] for leaf in game.frames[team.layout.observation]])
    score = scores_of(game.frames[REWARD_LEAF][1:].sum(axis=0)[None], ~is_theirs[None]).item()
    print({1.0: "You won.", 0.5: "It is a draw.", 0.0: "You lost."}[score])


class RandomPolicy(Policy):
    def __init__(self, description: Description, rng: np.random.Generator) -> None:
        self._description = description
        self._rng = rng

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        latest = tuple(leaf[:, -1] for leaf in observation)
        return random_action(self._description, latest, self._rng), {}


class ScriptedPolicy(Policy):
    """Plays a user's function, or the `act` of a user's class, which is made anew for each game."""

    def __init__(self, name: str, description: Description) -> None:
        self._name = name
        self._code = load_object(name)
        self._description = description
        self._players: list[Any] = [None]
        """The function that chooses each seat's moves. A seat's memory holds its index here."""
        if not callable(getattr(self._code, "act", None) if self._is_class else self._code):
            raise RollcastError(f"{name} must be a function, or a class that has `act`.")
        parameters = inspect.signature(self._code).parameters.values() if self._is_class else ()
        if any(x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters):
            raise RollcastError(f"{name} is made with no arguments. Give its own defaults.")

    @property
    def _is_class(self) -> bool:
        return isinstance(self._code, type)

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        description = self._description
        places = context.memory.setdefault("player", np.zeros(len(context.age), np.int64))
        actions = []
        for row, age in enumerate(context.age):
            if not age:
                self._players[places[row]] = None
                places[row] = len(self._players)
                self._players.append(self._code().act if self._is_class else self._code)
            leaves = [leaf[row, -1].copy() for leaf in observation]
            choose = self._players[places[row]]
            takes_mask = "action_mask" in inspect.signature(choose).parameters
            mask = _mask(description, leaves)
            seen = unflatten(description.observation_space, iter(leaves))
            action = choose(seen, action_mask=mask) if takes_mask else choose(seen)
            if not _is_allowed(description.action_space, action, mask):
                raise RollcastError(
                    f"{self._name} chose {action!r:.80}, which is not an allowed action in "
                    f"{description.action_space}. The action mask was {mask}."
                )
            actions.append(flatten(description.action_space, action))
        return tuple(map(np.array, zip(*actions, strict=True))), {}


class HumanPolicy(Policy):
    """Prints what a player sees, and reads its move. It plays one game at a time."""

    def __init__(self, description: Description) -> None:
        self._description = description
        if not isinstance(description.action_space, spaces.Discrete):
            raise RollcastError(f"--against human needs Discrete actions, not {description}.")

    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        moves = [
            self._ask([leaf[row, -1] for leaf in observation], is_first=not age)
            for row, age in enumerate(context.age)
        ]
        return (np.array(moves),), {}

    def show(self, leaves: list[np.ndarray]) -> None:
        for index, leaf in enumerate(leaves):
            if index != self._description.mask_leaf:
                print(as_text(leaf))

    def _ask(self, leaves: list[np.ndarray], is_first: bool) -> int:
        space: Any = self._description.action_space
        mask = _mask(self._description, leaves)
        every = range(space.start, space.start + space.n)
        allowed = [str(move) for move in every if _is_allowed(space, move, mask)]
        print("\nA new game begins." if is_first else "")
        self.show(leaves)
        while True:
            try:
                typed = input(f"Your move ({', '.join(allowed)}): ").strip()
            except EOFError:
                raise RollcastError("The input ended before the game did.") from None
            if typed in allowed:
                return int(typed)
            print("Type one of those numbers.")


def as_text(leaf: np.ndarray) -> str:
    """Draw a board of flags with a mark for each of its planes, and any other array as numbers."""
    is_board = leaf.ndim == 3 and leaf.shape[2] <= len(_MARKS) and np.isin(leaf, (0, 1)).all()
    if not is_board:
        return np.array2string(leaf, threshold=_MOST_SHOWN)
    marks = np.where(leaf.any(axis=2), np.array(list(_MARKS))[leaf.argmax(axis=2)], ".")
    columns = [str(column % 10) for column in range(leaf.shape[1])]
    return "\n".join(map(" ".join, [*marks.tolist(), columns]))


def _mask(description: Description, leaves: list[np.ndarray]) -> np.ndarray | None:
    return None if description.mask_leaf is None else leaves[description.mask_leaf]


def _is_allowed(space: Any, action: Any, mask: np.ndarray | None) -> bool:
    if not space.contains(action):
        return False
    if mask is None or not isinstance(space, spaces.Discrete):
        return True
    return bool(mask.ravel()[action - space.start] or not mask.any())
