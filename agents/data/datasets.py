"""Reads and writes Minari data sets of episodes. Reading one makes no environment."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rollcast.agents.common.action_parts import to_sample
from rollcast.agents.common.rollout import Rollout
from rollcast.proto.description import Description
from rollcast.proto.spaces import (
    MASK_KEY,
    Leaves,
    category_counts,
    flatten,
    leaf_spaces,
    short_repr,
    unflatten,
)
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import writing
from rollcast.runtime.installation.extras import require

_METADATA = "metadata.json"
_HDF5_FILE = "main_data.hdf5"
_HDF5_OVERHEAD_BYTES = 1 << 18


class Episode(NamedTuple):
    """T steps, as the environment gave them."""

    frames: Leaves
    """[T + 1, ...], with any action mask from `info` as the last leaf."""
    action: Leaves
    reward: np.ndarray
    terminated: bool
    truncated: bool


def read_dataset(name: str | None, description: Description) -> list[Rollout]:
    """Return each episode as a rollout of one environment. Raise unless they suit `description`."""
    if not name:
        raise RollcastError(
            "This agent learns from demonstrations. Give agent.dataset=FOLDER, a Minari data set "
            "such as `rollcast test RUN --record FOLDER` writes."
        )
    require("minari", "A data set")
    from minari import MinariDataset

    folder = _data_folder(name)
    try:
        metadata = json.loads((folder / _METADATA).read_bytes())
        if not metadata.keys() >= {"observation_space", "action_space"}:
            # Minari would make the environment that the file names, to find them.
            raise ValueError(f"its {_METADATA} does not list its spaces")
        dataset = MinariDataset(folder)
        is_stacked = _check_spaces(name, dataset, description)
        episodes = [_read(x, description, is_stacked) for x in dataset if len(x.rewards)]
    except json.JSONDecodeError as error:
        raise RollcastError(
            f"Cannot read the data set {name}: its {_METADATA} is not JSON. {error}. Mend that "
            "line, or copy the file again."
        ) from None
    except NotImplementedError as error:  # Minari does not know the kind of space
        raise RollcastError(
            f"Cannot read the data set {name}: {error}. Give a data set whose spaces are the "
            f"environment's, which is {description}."
        ) from None
    except ImportError as error:  # another of Minari's formats
        raise RollcastError(f"Cannot read the data set {name}: {error}") from None
    except RollcastError:
        raise
    except Exception as error:  # HDF5 and Minari raise any kind for a damaged file
        raise RollcastError(
            f"Cannot read the data set {name}: {error}. Copy or record it again."
        ) from None
    if not episodes:
        raise RollcastError(f"The data set {name} has no steps. Record some episodes.")
    return [_as_rollout(episode, description) for episode in episodes]


@contextmanager
def new_dataset(
    folder: Path, description: Description, spec: EnvSpec | None, source: str
) -> Iterator[Any]:
    """Give a function that adds an `Episode`. The data set appears whole, or not at all.

    `source` says what chose the actions.
    """
    require("minari", "Recording")
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise RollcastError(f"{folder} is in use. Give --record a new or an empty folder.")
    observations = description.observation_space

    def add(episode: Episode) -> None:
        is_last = np.arange(len(episode.reward)) == len(episode.reward) - 1
        buffer = EpisodeBuffer(
            observations=unflatten(observations, iter(episode.frames)),
            actions=unflatten(description.action_space, iter(episode.action)),
            rewards=episode.reward.tolist(),
            terminations=(is_last & episode.terminated).tolist(),
            truncations=(is_last & episode.truncated).tolist(),
            infos={MASK_KEY: episode.frames[-1]} if description.masked else {},
        )
        size = sum(array.nbytes for array in (*episode.frames, *episode.action, episode.reward))
        with writing(folder):
            _check_room(storage.data_path / _HDF5_FILE, 2 * size + _HDF5_OVERHEAD_BYTES)
            storage.update_episodes([buffer])

    name = re.sub(r"[^\w-]", "_", folder.absolute().name)
    metadata = {
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "minari_version": minari.__version__,
        "algorithm_name": source,
        "description": f"Episodes of {description.name}.",
    }
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            partial = tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.absolute())
            data = Path(stack.enter_context(partial), "data")
            storage = MinariStorage.new(
                data, observations, description.action_space, spec, jpeg_encoding=False
            )
            storage.update_metadata(metadata)
        yield add
        with writing(folder):
            data.rename(folder / "data")


def _check_room(path: Path, size: int) -> None:
    """Raise OSError unless the file can grow by `size` bytes. HDF5 may crash on a full disk."""
    with path.open("ab") as file:
        end = file.tell()
        file.write(bytes(size))
        file.truncate(end)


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
        "the id of one that `minari download` has fetched."
    )


def _check_spaces(name: str, dataset: Any, description: Description) -> bool:
    """Raise unless the data set's spaces are the environment's. Return whether it has stacks."""
    observations = _layout(dataset.observation_space)
    is_stacked = observations != _layout(description.observation_space)
    fits = not is_stacked or observations == _layout(description.stacked_space)
    if fits and _layout(dataset.action_space) == _layout(description.action_space):
        return is_stacked
    spec = dataset.env_spec
    fix = f"environment.id={spec.id}" if spec else "the environment that it was recorded in"
    raise RollcastError(
        f"The data set {name} has the observations {short_repr(dataset.observation_space)} and "
        f"the actions {short_repr(dataset.action_space)}, and the environment is {description}. "
        f"Give {fix}, with the same wrappers."
    )


def _layout(space: Any) -> Any:
    """Return what two spaces must share. Bounds and the order of keys may differ."""
    if isinstance(space, spaces.Dict):
        return {key: _layout(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_layout, space))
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
