"""Describes an environment's spaces and properties, so that a trainer need not import it."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

from gymnasium import spaces
from gymnasium.spaces import Space
from gymnasium.vector.utils import batch_space

from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.sets import SetLeaves, sets_in
from rollcast.proto.spaces import (
    MASK_KEY,
    leaf_index_of,
    leaf_spaces,
    mask_size,
    padded_space,
    short_repr,
    space_from_data,
    space_to_data,
)

MAX_STACK = 256
NORMALIZERS = {"observations": "NormalizeObservation", "rewards": "NormalizeReward"}
"""Gymnasium's wrappers that keep running statistics, by what they normalise."""
STATUS_LEAF = 0
REWARD_LEAF = 1
"""The indexes of the observation leaves that hold each player's status and last reward."""


class Status(IntEnum):
    """A player's status after a step of a game."""

    WAITING = 0
    """Another player has the turn, or this one has yet to join or left on an earlier step."""
    ACTING = 1
    TERMINATED = 2
    TRUNCATED = 3


class Role(NamedTuple):
    """The players of a game that have the same spaces."""

    names: tuple[str, ...]
    description: "Description"
    """The spaces of one of these players."""


class RoleLayout(NamedTuple):
    """A role's part of a game's players, observation leaves and action leaves."""

    players: slice
    observation: slice
    action: slice


@dataclass(frozen=True)
class Description:
    """An environment's spaces and properties, as servers send and checkpoints store them."""

    name: str
    observation_space: Space
    """The space of one frame."""
    action_space: Space
    stack: int = 1
    """How many of the latest frames make up what a policy sees."""
    native: bool = False
    """Whether the environment's own vector implementation steps its groups."""
    customized: bool = False
    """Whether arguments or wrappers make the environment differ from its id's default."""
    masked: bool = False
    """Whether `info["action_mask"]` is appended to the observation's leaves."""
    fps: float = 30.0
    """The frame rate of a video of its rendered frames."""
    task_sets: dict[str, int] = field(default_factory=dict)
    """The number of tasks in each task set, by name."""
    compiled: bool = False
    """Whether Numba compiles the stepping of a whole group. Such a group is `native` too."""
    relabels: bool = False
    """Whether this is a goal environment whose episodes hindsight replay can relabel."""
    removed_normalizers: tuple[str, ...] = ()
    """The `NORMALIZERS` that were taken off the environment, whose work the agent must do."""
    kept_normalizers: tuple[str, ...] = ()
    """The `NORMALIZERS` that are still on the environment."""
    roles: tuple[Role, ...] = ()
    """A game's players, by role. The spaces then hold a row for each player: see `layouts`."""
    batch: int = 0
    """The size that a batched simulator was made at, or 0 for any other environment."""
    ignores_seed: bool = False
    """Whether this is a batched simulator whose resets were seen to ignore their seeds."""
    critic_state: Any = None
    """The Box of the game's global state, if this player's critic reads that as an extra leaf."""

    @cached_property
    def players(self) -> list[str]:
        return [name for role in self.roles for name in role.names]

    @cached_property
    def layouts(self) -> list[RoleLayout]:
        """Each role's slices of the players and leaves, in order. Any state is the last leaf."""
        layouts = []
        starts = [0, REWARD_LEAF + 1, 0]
        for names, one in self.roles:
            sizes = len(names), len(one.observation_leaves), len(one.action_leaves)
            stops = [start + size for start, size in zip(starts, sizes, strict=True)]
            layouts.append(RoleLayout(*map(slice, starts, stops)))
            starts = stops
        return layouts

    @property
    def state_space(self) -> Any:
        """The space of a game's global state, if its observations have that. Otherwise None."""
        extra = self.observation_leaves[self.layouts[-1].observation.stop :] if self.roles else []
        return extra[0] if extra else None

    @property
    def stepping(self) -> str:
        """How a group is stepped: `compiled`, `native` or `scalar`."""
        return "compiled" if self.compiled else "native" if self.native else "scalar"

    @cached_property
    def observation_leaves(self) -> list[Any]:
        """The space of each array in an observation, including any appended action mask."""
        mask = [spaces.MultiBinary(mask_size(self.action_space))] if self.masked else []
        return leaf_spaces(self.observation_space) + mask

    @cached_property
    def sets(self) -> list[SetLeaves]:
        return list(sets_in(self.observation_space))

    @property
    def max_set_size(self) -> int:
        """The size that the observation's sets are padded to, or 0 if it has none."""
        return self.sets[0].size if self.sets else 0

    def with_max_set_size(self, size: int) -> Self:
        if not self.sets or size == self.max_set_size:
            return self
        return replace(self, observation_space=padded_space(self.observation_space, size))

    @cached_property
    def mask_leaf(self) -> int | None:
        """The index of the observation leaf that holds the action mask, or None."""
        leaf = leaf_index_of(self.observation_space, MASK_KEY)
        if leaf is not None and mask_size(self.action_space):
            return leaf
        return len(self.observation_leaves) - 1 if self.masked else None

    @cached_property
    def goal_leaves(self) -> tuple[int, int] | None:
        """The indexes of the observation's `achieved_goal` and `desired_goal`, if it has both."""
        achieved = leaf_index_of(self.observation_space, "achieved_goal")
        desired = leaf_index_of(self.observation_space, "desired_goal")
        return None if achieved is None or desired is None else (achieved, desired)

    @cached_property
    def action_leaves(self) -> list[Any]:
        return leaf_spaces(self.action_space)

    @property
    def stacked_space(self) -> Space:
        """The space of a stack of frames, which is what a policy sees."""
        space = self.observation_space
        return space if self.stack == 1 else batch_space(space, self.stack)

    @property
    def interface(self) -> tuple[Any, ...]:
        """A value that is equal for two environments if one policy can play both."""
        if self.roles:
            return tuple((names, one.interface) for names, one in self.roles)
        observations = space_to_data(self.observation_space)
        actions = space_to_data(self.action_space)
        return observations, actions, self.stack, self.masked

    def __str__(self) -> str:
        roles = [f"{', '.join(names):.200}: {one.spaces_text}" for names, one in self.roles]
        return f"{self.name} ({'; '.join(roles) or self.spaces_text})"

    @property
    def spaces_text(self) -> str:
        stacked = f" stacked {self.stack} deep" if self.stack > 1 else ""
        return (
            f"observations {short_repr(self.observation_space)}{stacked}, "
            f"actions {short_repr(self.action_space)}{' with a mask' if self.masked else ''}"
        )

    def to_data(self) -> dict[str, Any]:
        normalizers = dict.fromkeys(self.removed_normalizers, "removed")
        normalizers |= dict.fromkeys(self.kept_normalizers, "kept")
        return {
            "name": self.name,
            "observation_space": space_to_data(self.observation_space),
            "action_space": space_to_data(self.action_space),
            "stack": self.stack,
            "native": self.native,
            "customized": self.customized,
            "masked": self.masked,
            "fps": self.fps,
            "task_sets": self.task_sets,
            **({"compiled": True} if self.compiled else {}),
            **({"batch": self.batch} if self.batch else {}),
            **({"ignores_seed": True} if self.ignores_seed else {}),
            **({"relabels": True} if self.relabels else {}),
            **({"normalizers": normalizers} if normalizers else {}),
            **({"roles": list(map(_role_to_data, self.roles))} if self.roles else {}),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        defaults = {"stack": 1, "native": False, "customized": False, "masked": False}
        given = Message("description", {**defaults, "task_sets": {}, **data})
        if not all(type(n) is int and n >= 0 for n in given.field("task_sets", dict).values()):
            raise ProtocolError("`task_sets` must map each name to a number of tasks.")
        if not 1 <= given.field("stack", int) <= MAX_STACK:
            raise ProtocolError(f"A frame stack is 1 to {MAX_STACK} deep, not {data['stack']}.")
        fps = data.get("fps")
        roles = given.field("roles", list) if "roles" in data else []
        normalizers = given.field("normalizers", dict) if "normalizers" in data else {}
        description = cls(
            name=given.field("name", str),
            observation_space=space_from_data(given.field("observation_space", dict), not roles),
            action_space=space_from_data(given.field("action_space", dict)),
            stack=given.field("stack", int),
            native=given.field("native", bool),
            customized=given.field("customized", bool),
            masked=given.field("masked", bool),
            fps=float(fps) if isinstance(fps, int | float) and 0.1 <= fps <= 1000 else cls.fps,
            task_sets=given.field("task_sets", dict),
            compiled=data.get("compiled") is True,
            batch=max(0, given.field("batch", int)) if "batch" in data else 0,
            ignores_seed=data.get("ignores_seed") is True,
            relabels=data.get("relabels") is True,
            removed_normalizers=tuple(x for x in NORMALIZERS if normalizers.get(x) == "removed"),
            kept_normalizers=tuple(x for x in NORMALIZERS if normalizers.get(x) == "kept"),
            roles=tuple(_role_from_data(role, given.field("name", str)) for role in roles),
        )
        if description.roles:
            _check_game(description)
        if description.sets and description.stack > 1:
            raise ProtocolError("An observation that has a Sequence must have a `stack` of 1.")
        return description


def _role_to_data(role: Role) -> dict[str, Any]:
    data = role.description.to_data()
    kept = {key: data[key] for key in ("observation_space", "action_space", "masked")}
    return {"players": list(role.names), **kept}


def _role_from_data(data: Any, name: str) -> Role:
    given = Message("role", {"masked": False, **(data if type(data) is dict else {})})
    names = given.field("players", list)
    if not names or not all(type(player) is str for player in names):
        raise ProtocolError("A role's `players` must be a list of one or more names.")
    one = Description(
        name,
        space_from_data(given.field("observation_space", dict)),
        space_from_data(given.field("action_space", dict)),
        masked=given.field("masked", bool),
    )
    return Role(tuple(names), one)


def _check_game(game: Description) -> None:
    count = len(game.players)
    if len(set(game.players)) < count:
        raise ProtocolError("Each player must have a name of its own.")
    observations: list[Any] = [((count,), "int8"), ((count,), "float64")]
    actions = []
    for names, one in game.roles:
        observations += [((len(names), *x.shape), x.dtype.name) for x in one.observation_leaves]
        actions += [((len(names), *x.shape), x.dtype.name) for x in one.action_leaves]
    if isinstance(state := game.state_space, spaces.Box):
        observations.append((state.shape, str(state.dtype)))
    both = game.observation_leaves + game.action_leaves
    if game.stack > 1 or [(x.shape, x.dtype.name) for x in both] != observations + actions:
        raise ProtocolError(
            f"For these `roles`, the observation's leaves must be {observations!r:.300} and the "
            f"action's {actions!r:.300}, with a `stack` of 1."
        )
