"""Saves and reads checkpoints: folders of safetensors and JSON that appear whole or not at all."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from rollcast.agents.common.interface import Agent, Learner, NamedArrays
from rollcast.agents.common.layout import Place, misplaced
from rollcast.learner.collective import CollectiveError, World, on_all_ranks, on_rank_zero
from rollcast.learner.counters import RunCounters
from rollcast.learner.steering import Changes
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, digest, write_atomically, write_json
from rollcast.runtime.migration import FORMAT, migrated_arrays, migrated_checkpoint

_DOCUMENT = "checkpoint.json"
_LEARNER = "learner.safetensors"
_POLICY = "policy.safetensors"
_CHECKSUMS = "checksums.json"
_PART_BYTES = 1 << 20
_SIGNS_OF_DAMAGE = OSError, ValueError, KeyError, TypeError, SafetensorError


def list_checkpoints(folder: Path, kind: str = "step") -> list[Path]:
    """Return the checkpoints of one kind, `step` or `best`, oldest first."""
    return sorted(folder.glob(f"{kind}-" + "[0-9]" * 12))


def _replay_file(env: int) -> str:
    """Return the name of one environment's replay file, which any number of ranks can resume."""
    return f"replay/env-{env}.safetensors"


def _recovery_file(rank: int) -> str:
    return f"recovery/rank-{rank}.msgpack"


def _document_digest(document: dict[str, Any]) -> str:
    """Hash the content of `checkpoint.json`, not its bytes, since a copy may change line ends."""
    return hashlib.sha256(json.dumps(document).encode()).hexdigest()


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
    """The policy's description for programs in other languages."""
    recovery: Callable[[], bytes] | None = None
    """A function that returns the bytes from which this rank can continue its episodes."""

    def __call__(self, counters: RunCounters, changes: Changes | None = None) -> None:
        """Save a checkpoint. Every rank must call this, and all raise the same error or none."""
        path = self.folder / f"step-{counters.steps:012d}"
        partial = self.folder / ".partial"
        digests = self.world.gather_objects(digest(*self.learner.state().values()))
        if len(set(digests)) > 1:
            raise RuntimeError("The ranks no longer hold the same weights and normalisers")
        if on_rank_zero(self.world, path.exists):  # no round has finished since the last save
            on_rank_zero(self.world, lambda: _write_changes(path, changes))
            return
        try:
            checksums = on_rank_zero(self.world, lambda: self._write_learner(partial, counters))
            on_rank_zero(self.world, lambda: _write_changes(partial, changes))
            own_files = on_all_ranks(self.world, lambda: self._write_own_files(partial))
            for files in self.world.gather_objects(own_files):
                checksums |= files
            on_rank_zero(self.world, lambda: self._commit(partial, path, checksums))
        except CollectiveError:  # a partial checkpoint would keep a full disk full
            on_rank_zero(self.world, lambda: shutil.rmtree(partial, ignore_errors=True))
            raise

    def _write_learner(self, partial: Path, counters: RunCounters) -> dict[str, str]:
        """Write what all ranks share, and return each file's checksum."""
        state = self.learner.state()
        weights = self.learner.kept_weights() or self.learner.weights()
        with _writing():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            document = {
                "format": FORMAT,
                "weights_sha256": digest(state["parameters"]),
                "environment": self.description.to_data(),
                "dense_policy": self.dense_policy,
                **counters.to_data(),
                "layout": self.learner.layout(),
            }
            write_json(partial / _DOCUMENT, document)
            return {
                _DOCUMENT: _document_digest(document),
                _LEARNER: _write(partial / _LEARNER, safetensors_parts(state)),
                _POLICY: _write(partial / _POLICY, safetensors_parts(weights)),
            }

    def _write_own_files(self, partial: Path) -> dict[str, str]:
        """Write this rank's recovery file and replay, and return each file's checksum."""
        checksums = {}
        with _writing():
            if self.recovery:
                name = _recovery_file(self.world.rank)
                (partial / name).parent.mkdir(exist_ok=True)
                checksums[name] = _write(partial / name, [self.recovery()])
            for column, env in enumerate(self.replay_envs):
                if experience := self.learner.experience(column):
                    name = _replay_file(env)
                    (partial / name).parent.mkdir(exist_ok=True)
                    checksums[name] = _write(partial / name, safetensors_parts(experience))
        return checksums

    def _commit(self, partial: Path, path: Path, checksums: dict[str, str]) -> None:
        """Give the new checkpoint its name, then delete surplus checkpoints and older replay.

        Each folder is renamed before it is deleted, so that a half-deleted one is never found.
        """
        with _writing():
            write_json(partial / _CHECKSUMS, {"format": FORMAT, "sha256": checksums})
            partial.rename(path)
            *older, _ = list_checkpoints(self.folder)
            surplus = older[: max(0, len(older) + 1 - self.keep)]
            for old in [*surplus, *(checkpoint / "replay" for checkpoint in older)]:
                if old.exists():
                    shutil.rmtree(old.rename(partial))


def safetensors_parts(arrays: NamedArrays) -> Iterator[bytes]:
    """Yield a safetensors file in small parts, since the library would copy a replay whole."""
    no_data = safetensors.numpy.save({name: np.empty(0, x.dtype) for name, x in arrays.items()})
    header = json.loads(no_data[8:])
    end = 0
    for name, entry in header.items():
        entry |= {"shape": arrays[name].shape, "data_offsets": [end, end + arrays[name].nbytes]}
        end += arrays[name].nbytes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in header:
        array = np.atleast_1d(arrays[name])
        rows = 1 + _PART_BYTES // max(1, array[:1].nbytes)
        for first in range(0, len(array), rows):
            part = array[first : first + rows]
            yield np.ascontiguousarray(part, array.dtype.newbyteorder("<")).tobytes()


def _write(path: Path, parts: Iterable[bytes]) -> str:
    """Write a file, and return its checksum."""
    checksum = hashlib.sha256()

    def counted(part: bytes) -> bytes:
        checksum.update(part)
        return part

    write_atomically(path, map(counted, parts))
    return checksum.hexdigest()


def _write_changes(checkpoint: Path, changes: Changes | None) -> None:
    """Write callbacks' changes to their own file, since more may come after a round is saved."""
    with _writing():
        (changes or Changes()).write(checkpoint)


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
    """A saved checkpoint. It holds only data, so opening one imports and runs no code.

    Each file is checked against `checksums.json` as it is read. A checkpoint from before there
    was such a file is checked against `weights_sha256`, which covers the parameters alone.
    """

    path: Path
    counters: RunCounters
    description: Description
    weights_sha256: str
    checksums: dict[str, str] | None
    layout: dict[str, Place]
    format: int
    built_buffers: NamedArrays = field(default_factory=dict)
    """The agent's initial buffers, which stand in if a checkpoint of format 1 has none."""

    @classmethod
    def open(cls, path: Path) -> Self:
        with _reading(path):
            return cls._open(path)

    def open_for(self, agent: Agent) -> None:
        """Prepare to be loaded by this agent. Raise if its parameters are laid out differently."""
        inventory = agent.inventory()
        self.built_buffers.update(inventory.buffers)
        if problem := misplaced(self.layout, inventory.roles):
            raise RollcastError(
                f"{self.path} does not fit this agent: {problem}. Restore the network to what it "
                "was in training. Outside a game, init_from can also start a new run from this one."
            )

    @property
    def weights(self) -> NamedArrays:
        """The arrays that a policy acts with."""
        with _reading(self.path):
            return self._migrated(self._load(_POLICY))

    @property
    def state(self) -> NamedArrays:
        """The arrays that a learner resumes from, apart from replay."""
        with _reading(self.path):
            return self._migrated(self._load_state())

    @property
    def changes(self) -> Changes:
        """The settings and reset options that callbacks had changed."""
        with _reading(self.path):
            return Changes.read(self.path)

    @property
    def replay_envs(self) -> int:
        """The number of environments whose replay was saved."""
        return len(self._replay_files())

    def experience(self, env: int) -> NamedArrays:
        """Return one environment's replay."""
        with _reading(self.path):
            return self._load(_replay_file(env))

    def recovery(self, rank: int) -> bytes | None:
        """Return what a rank saved of its episodes in progress, if the checkpoint has that."""
        name = _recovery_file(rank)
        if name not in self._recovery_files():
            return None
        with _reading(self.path):
            self._check(name)
            return (self.path / name).read_bytes()

    def verify(self) -> None:
        """Raise now if the learner's file or the policy's is damaged. Replay waits to be read."""
        with _reading(self.path):
            self._load_state()
            self._load(_POLICY)

    def verify_built_in_policy(self) -> None:
        """Without checksums, compare a built-in agent's policy with the start of its learner."""
        if self.checksums is not None or not (self.path / _LEARNER).exists():
            return
        with _reading(self.path):
            acting = self._load(_POLICY)["parameters"]
            if digest(acting) != digest(self._load_state()["parameters"][: acting.size]):
                raise ValueError(f"{_POLICY} does not match {_LEARNER}")

    @classmethod
    def _open(cls, path: Path) -> Self:
        document = json.loads((path / _DOCUMENT).read_bytes())
        check_format(path / _DOCUMENT, document, FORMAT)
        checksums = None
        if (path / _CHECKSUMS).exists():
            listing = json.loads((path / _CHECKSUMS).read_bytes())
            check_format(path / _CHECKSUMS, listing, FORMAT)
            checksums = dict(listing["sha256"])
            _check_digest(_DOCUMENT, _document_digest(document), checksums[_DOCUMENT])
        document = migrated_checkpoint(document)
        description = Description.from_data(document["environment"])
        counters = RunCounters.from_data(document)
        stored = document["weights_sha256"], checksums, document["layout"], document["format"]
        return cls(path, counters, description, *stored)

    def _migrated(self, arrays: NamedArrays) -> NamedArrays:
        return arrays if self.format == FORMAT else migrated_arrays(arrays, self.built_buffers)

    def _load(self, name: str) -> NamedArrays:
        self._check(name)
        return safetensors.numpy.load_file(self.path / name)

    def _check(self, name: str) -> None:
        if self.checksums is not None:
            with (self.path / name).open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            _check_digest(name, found, self.checksums[name])

    def _load_state(self) -> NamedArrays:
        state = self._load(_LEARNER)
        _check_digest(_LEARNER, digest(state["parameters"]), self.weights_sha256)
        return state

    def _recovery_files(self) -> list[str]:
        is_kept = (self.path / "recovery").exists()
        return [name for name in self.checksums or () if is_kept and name.startswith("recovery/")]

    def _replay_files(self) -> list[str]:
        """Return the replay files that should exist. Only a run's newest checkpoint has any."""
        if self.checksums is not None and (self.path / "replay").exists():
            return [name for name in self.checksums if name.startswith("replay/")]
        return [f"replay/{file.name}" for file in self.path.glob("replay/env-*.safetensors")]


def _check_digest(name: str, found: str, expected: str) -> None:
    if found != expected:
        raise ValueError(f"{name} does not match its checksum")


def _is_good(path: Path) -> bool:
    try:
        checkpoint = Checkpoint._open(path)
        checkpoint._load_state()
        for name in [_POLICY, *checkpoint._replay_files()]:
            checkpoint._load(name)
        for name in checkpoint._recovery_files():
            checkpoint._check(name)
    except (*_SIGNS_OF_DAMAGE, RollcastError):
        return False
    return True


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn any sign of damage into an error that names the run's last good checkpoint."""
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        newest_first = reversed(list_checkpoints(path.parent))
        fix = "The run has no good checkpoint, so copy this one again."
        if good := next(
            (other for other in newest_first if other != path and _is_good(other)), None
        ):
            fix = (
                f"The last good checkpoint is {good}. Copy the damaged one again or, to use the "
                "good one, move the damaged ones away."
            )
        raise RollcastError(f"The checkpoint {path} is damaged: {cause}. {fix}") from None
