"""Reads tables and Minari data sets. It makes no environment."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollcast.agents.common.action_parts import to_sample
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.data.tables import SUFFIXES, Table, TableConfig, read_steps
from rollcast.proto.description import Description
from rollcast.proto.spaces import (
    MASK_KEY,
    Leaves,
    category_counts,
    flatten,
    leaf_spaces,
    short_repr,
)
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.installation.extras import require

_METADATA = "metadata.json"
_MOST_CHOICES = 32
"""The most consecutive whole numbers for which a table's one action counts as Discrete."""
_MOST_ROUNDING = 1e-4
"""The share of an observation's range that float32 may lose, beyond which it stays float64."""


class Episode(NamedTuple):
    """One episode of T steps, as the environment gave them."""

    frames: Leaves
    """[T + 1, ...], with any action mask from `info` as the last leaf."""
    action: Leaves
    reward: np.ndarray
    terminated: bool
    truncated: bool


def read_dataset(
    name: str | None, description: Description, table: TableConfig, needs_reward: bool
) -> tuple[list[Rollout], str]:
    """Return each episode as a rollout of one environment, and a line that describes them.

    Raise unless they suit `description`.
    """
    if name and _is_table(name):
        steps = read_steps(name, table, needs_reward)
        episodes = _episodes_in(name, steps, description)
        summary = steps.summary
    else:
        with _minari(name) as dataset:
            is_stacked = _check_spaces(str(name), dataset, description)
            episodes = [_read(x, description, is_stacked) for x in dataset if len(x.rewards)]
        summary = f"{sum(len(x.reward) for x in episodes):,} steps in {len(episodes):,} episodes"
    if not episodes:
        raise RollcastError(f"The data set {name} has no steps. Record some episodes.")
    return [_as_rollout(episode, description) for episode in episodes], summary


def describe_dataset(name: str | None, table: TableConfig, needs_reward: bool) -> Description:
    """Return the spaces that a data set lists, or that a table's numbers suggest."""
    if not (name and _is_table(name)):
        with _minari(name) as dataset:
            has_mask = any(MASK_KEY in (x.infos or {}) for x in islice(dataset, 1))
            return Description("", dataset.observation_space, dataset.action_space, masked=has_mask)
    steps = read_steps(name, table, needs_reward)
    seen = steps.observation[steps.is_step]
    is_rounded = (abs(seen.astype(np.float32) - seen) > _MOST_ROUNDING * np.ptp(seen, 0)).any(0)
    kind: Any = np.float64 if (is_rounded & np.ptp(seen, 0).astype(bool)).any() else np.float32
    observations = spaces.Box(-np.inf, np.inf, seen.shape[1:], kind)
    action = steps.action[steps.is_step]
    values = np.unique(action)
    is_counted = np.array_equal(values, int(values[0]) + np.arange(len(values)))
    if action.shape[1] == 1 and is_counted and len(values) <= _MOST_CHOICES and not table.bounds:
        return Description("", observations, spaces.Discrete(len(values), start=int(values[0])))
    bounds = np.array(table.bounds or np.c_[action.min(0), action.max(0)], np.float32)
    if len(bounds) != action.shape[1] or (bounds[:, 0] > bounds[:, 1]).any():
        raise RollcastError(
            f"agent.table.bounds must have a [low, high] for each of the {action.shape[1]} actions."
        )
    return Description("", observations, spaces.Box(*bounds.T))


def _is_table(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _episodes_in(name: str, table: Table, description: Description) -> list[Episode]:
    """Return each unbroken run of a table's steps. Its columns fill the spaces' leaves in turn."""

    def leaves(rows: np.ndarray, expected: list[Any], what: str) -> Leaves:
        sizes = [math.prod(space.shape) for space in expected]
        if rows.shape[1] != sum(sizes):
            raise ValueError(f"it has {rows.shape[1]} columns of {what}, and not {sum(sizes)}")
        parts = zip(np.split(rows, np.cumsum(sizes)[:-1], 1), expected, strict=True)
        shaped = [part.reshape(-1, *space.shape) for part, space in parts]
        return _checked(shaped, expected, len(rows), f"its {what}")

    steps = np.flatnonzero(table.is_step)
    episodes = []
    for run in np.split(
        steps, 1 + np.flatnonzero((np.diff(steps) > 1) | table.terminated[steps[:-1]])
    ):
        terminated = bool(table.terminated[run[-1]])
        rows = np.append(run, run[-1] + (not terminated))  # nothing is read after a termination
        try:
            frames = leaves(table.observation[rows], description.observation_leaves, "observations")
            action = leaves(table.action[run], description.action_leaves, "actions")
        except ValueError as error:
            raise RollcastError(
                f"{name} does not fit {description}: {error}. Check agent.table.observation and "
                "agent.table.action, or leave the environment out."
            ) from None
        reward = table.reward[run].astype(np.float32)
        episodes.append(Episode(frames, action, reward, terminated, not terminated))
    return episodes


@contextmanager
def _minari(name: str | None) -> Iterator[Any]:
    """Open a Minari data set, and name it in any error that reading it raises."""
    if not name:
        raise RollcastError(
            "This agent learns from a data set. Give agent.dataset a CSV or Parquet file, or a "
            "Minari data set such as `rollcast test RUN --record FOLDER` writes."
        )
    require("minari", "A data set")
    from minari import MinariDataset

    folder = _data_folder(name)
    try:
        metadata = json.loads((folder / _METADATA).read_bytes())
        if not metadata.keys() >= {"observation_space", "action_space"}:
            # Minari would make the environment that the file names, to find them.
            raise ValueError(f"its {_METADATA} does not list its spaces")
        yield MinariDataset(folder)
    except json.JSONDecodeError as error:
        raise RollcastError(
            f"Cannot read the data set {name}: its {_METADATA} is not JSON. {error}. Mend that "
            "line, or copy the file again."
        ) from None
    except NotImplementedError as error:  # Minari does not know the kind of space
        raise RollcastError(
            f"Cannot read the data set {name}: {error}. Give a data set whose spaces are arrays."
        ) from None
    except ImportError as error:  # another of Minari's formats
        raise RollcastError(f"Cannot read the data set {name}: {error}") from None
    except RollcastError:
        raise
    except Exception as error:  # HDF5 and Minari raise any kind for a damaged file
        raise RollcastError(
            f"Cannot read the data set {name}: {error}. Copy or record it again."
        ) from None


def _data_folder(name: str) -> Path:
    from minari.storage.datasets_root_dir import get_dataset_path

    given = Path(name).expanduser()
    if given.is_file():  # one of the data set's own files
        given = given.parent
    root = given if given.exists() else Path(get_dataset_path(name))
    for folder in (root / "data", root):
        if (folder / _METADATA).is_file():
            return folder
    raise RollcastError(
        f"There is no Minari data set at {name}. Give the folder that holds data/{_METADATA}, or "
        "the id of one that `minari download` has fetched, or a .csv or .parquet file."
    )


def _check_spaces(name: str, dataset: Any, description: Description) -> bool:
    """Raise unless the data set's spaces are the environment's. Return whether it has stacks."""
    observations = layout_of(dataset.observation_space)
    is_stacked = observations != layout_of(description.observation_space)
    fits = not is_stacked or observations == layout_of(description.stacked_space)
    if fits and layout_of(dataset.action_space) == layout_of(description.action_space):
        return is_stacked
    spec = dataset.env_spec
    fix = f"environment.id={spec.id}" if spec else "the environment that it was recorded in"
    raise RollcastError(
        f"The data set {name} has the observations {short_repr(dataset.observation_space)} and "
        f"the actions {short_repr(dataset.action_space)}, and the environment is {description}. "
        f"Give {fix}, with the same wrappers."
    )


def layout_of(space: Any) -> Any:
    """Return a space's types and shapes, to compare without its bounds or its keys' order."""
    if isinstance(space, spaces.Dict):
        return {key: layout_of(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(layout_of, space))
    return type(space), space.shape, category_counts(space).tolist()


def _read(stored: Any, description: Description, is_stacked: bool) -> Episode:
    steps = len(stored.rewards)
    frames = flatten(description.observation_space, stored.observations)
    if is_stacked:
        frames = [leaf[:, -1] for leaf in frames]
    if description.masked:
        if MASK_KEY not in (stored.infos or {}):
            raise ValueError(f"the environment has an {MASK_KEY}, and episode {stored.id} has none")
        frames.append(np.reshape(stored.infos[MASK_KEY], (steps + 1, -1)) != 0)
    action = flatten(description.action_space, stored.actions)
    where = f"episode {stored.id}"
    if not np.isfinite(stored.rewards).all():
        raise ValueError(f"{where} has a reward that is not finite")
    terminated = bool(stored.terminations[-1])
    return Episode(
        _checked(frames, description.observation_leaves, steps + 1, f"{where}'s observations"),
        _checked(action, leaf_spaces(description.action_space), steps, f"{where}'s actions"),
        np.asarray(stored.rewards, np.float32),
        terminated,
        not terminated,
    )


def _checked(leaves: list[Any], expected: list[Any], rows: int, what: str) -> Leaves:
    for leaf, space in zip(leaves, expected, strict=True):
        if np.shape(leaf) != (shape := (rows, *space.shape)):
            raise ValueError(f"{what} have the shape {np.shape(leaf)}, and not {shape}")
        if not np.isfinite(leaf).all():
            raise ValueError(f"{what} are not all finite")
        if space.dtype.kind != "f" and not np.array_equal(np.asarray(leaf, space.dtype), leaf):
            raise ValueError(f"{what} do not fit in {space.dtype}, as the environment's do")
        if (counts := category_counts(space)).size:
            index = (leaf - space.start).reshape(rows, -1)
            if ((index < 0) | (index >= counts)).any():
                raise ValueError(f"{what} are not all in {space}")
    return tuple(np.asarray(x, space.dtype) for x, space in zip(leaves, expected, strict=True))


def _as_rollout(episode: Episode, description: Description) -> Rollout:
    steps = len(episode.reward)
    is_last = (np.arange(steps) == steps - 1)[:, None]
    padded = np.maximum(0, np.arange(1 - description.stack, steps + 1))
    sample = to_sample(description.action_space, episode.action)
    return Rollout(
        group=0,
        version=0,
        frames=tuple(leaf[padded, None] for leaf in episode.frames),
        age=np.append(np.arange(steps), 0).astype(np.int32)[:, None],
        reward=episode.reward[:, None],
        terminated=is_last & episode.terminated,
        truncated=is_last & episode.truncated,
        final_frames=tuple(leaf[-1:].copy() for leaf in episode.frames),
        recorded={"action": sample[:, None]},
    )
