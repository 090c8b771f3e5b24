"""Saves and reads checkpoints: folders of safetensors and JSON that appear whole or not at all."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.numpy
from safetensors import SafetensorError

from rollcast.agents.interface import Learner, NamedArrays
from rollcast.learner.collective import CollectiveError, World, on_all_ranks, on_rank_zero
from rollcast.learner.counters import RunCounters
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, write_atomically, write_json

FORMAT = 1


def digest(*arrays: Any) -> str:
    """Return the SHA-256 of the arrays' bytes, in hex."""
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(array.tobytes())
    return sha.hexdigest()


def list_checkpoints(folder: Path, kind: str = "step") -> list[Path]:
    """Return the checkpoints of one kind, `step` or `best`, oldest first."""
    return sorted(folder.glob(f"{kind}-" + "[0-9]" * 12))


def _replay_file(checkpoint: Path, env: int) -> Path:
    """Each environment has its own file, so that a run can resume on any number of ranks."""
    return checkpoint / "replay" / f"env-{env}.safetensors"


@dataclass(frozen=True)
class CheckpointSaver:
    """Saves a learner's checkpoints in `folder`, and deletes all but the newest `keep`."""

    folder: Path
    keep: int
    description: Description
    learner: Learner
    world: World
    replay_envs: Sequence[int]
    """This rank's environments, numbered over the whole run. Empty if replay is not saved."""
    dense_policy: dict[str, Any] | None = None
    """What a program in another language needs in order to run the policy."""

    def __call__(self, counters: RunCounters) -> None:
        """Save a checkpoint. Every rank must call this, and all raise the same error or none."""
        path = self.folder / f"step-{counters.steps:012d}"
        partial = self.folder / ".partial"
        digests = self.world.gather_objects(digest(*self.learner.state().values()))
        if len(set(digests)) > 1:
            raise RuntimeError("The ranks no longer hold the same weights and normalisers")
        if on_rank_zero(self.world, path.exists):  # no round has finished since the last save
            return
        try:
            on_rank_zero(self.world, lambda: self._write_learner(partial, counters))
            on_all_ranks(self.world, lambda: self._write_replay(partial))
            on_rank_zero(self.world, lambda: self._commit(partial, path))
        except CollectiveError:  # a partial checkpoint would keep a full disk full
            on_rank_zero(self.world, lambda: shutil.rmtree(partial, ignore_errors=True))
            raise

    def _write_learner(self, partial: Path, counters: RunCounters) -> None:
        state = self.learner.state()
        with _writing():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            _write(partial / "learner.safetensors", state)
            _write(partial / "policy.safetensors", self.learner.weights())
            document = {
                "format": FORMAT,
                "weights_sha256": digest(state["parameters"]),
                "environment": self.description.to_data(),
                "dense_policy": self.dense_policy,
            }
            write_json(partial / "checkpoint.json", document | counters.to_data())

    def _write_replay(self, partial: Path) -> None:
        with _writing():
            for column, env in enumerate(self.replay_envs):
                if experience := self.learner.experience(column):
                    _replay_file(partial, env).parent.mkdir(exist_ok=True)
                    _write(_replay_file(partial, env), experience)

    def _commit(self, partial: Path, path: Path) -> None:
        """Give the new checkpoint its name, then delete surplus checkpoints and older replay.

        Each folder is renamed before it is deleted, so that a half-deleted one is never found.
        """
        with _writing():
            partial.rename(path)
            *older, _ = list_checkpoints(self.folder)
            surplus = older[: max(0, len(older) + 1 - self.keep)]
            for old in [*surplus, *(checkpoint / "replay" for checkpoint in older)]:
                if old.exists():
                    shutil.rmtree(old.rename(partial))


def _write(path: Path, arrays: NamedArrays) -> None:
    write_atomically(path, safetensors.numpy.save(arrays))


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RollcastError(
            f"Cannot save a checkpoint: {error}. Free some space or set checkpoint.replay=false, "
            "and keep the run folder where every rank can write to it."
        ) from None


@dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint. It holds only data, so opening one imports and runs no code."""

    path: Path
    counters: RunCounters
    description: Description

    @classmethod
    def open(cls, path: Path) -> Self:
        with _reading(path):
            document = json.loads((path / "checkpoint.json").read_bytes())
            check_format(path / "checkpoint.json", document, FORMAT)
            return cls(
                path,
                RunCounters.from_data(document),
                Description.from_data(document["environment"]),
            )

    @property
    def weights(self) -> NamedArrays:
        """What a policy needs in order to act."""
        return self._read(self.path / "policy.safetensors")

    @property
    def state(self) -> NamedArrays:
        """What a learner needs in order to resume, apart from replay."""
        return self._read(self.path / "learner.safetensors")

    @property
    def replay_envs(self) -> int:
        """The number of environments whose replay was saved."""
        return len(list(self.path.glob("replay/env-*.safetensors")))

    def experience(self, env: int) -> NamedArrays:
        """Return one environment's replay."""
        return self._read(_replay_file(self.path, env))

    def _read(self, file: Path) -> NamedArrays:
        with _reading(self.path):
            return safetensors.numpy.load_file(file)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise RollcastError(
            f"The checkpoint {path} is damaged ({type(error).__name__}: {error}). Copy it again, "
            "or move it away to use the one before."
        ) from None
