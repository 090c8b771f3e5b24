"""Writes episodes as a Minari data set."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollcast.agents.data.datasets import Episode
from rollcast.proto.description import Description
from rollcast.proto.spaces import MASK_KEY, unflatten
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import writing
from rollcast.runtime.installation.extras import require

_HDF5_FILE = "main_data.hdf5"
_HDF5_OVERHEAD_BYTES = 1 << 18


@contextmanager
def new_dataset(
    folder: Path, description: Description, spec: EnvSpec | None, source: str
) -> Iterator[Any]:
    """Yield a function that adds an `Episode` to a new data set, which appears whole or not at all.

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
