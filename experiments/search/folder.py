"""The folder that holds a search. Its `search.json` has every trial, so that it can be resumed."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from rollcast.experiments.config.overrides import Settings, as_stored, escaped, parse
from rollcast.experiments.config.schema import has_trait
from rollcast.experiments.relocation import relocated, write_location
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.search.config import TuneConfig
from rollcast.experiments.search.space import Range, Space, as_words
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, read_json, write_atomically, write_json

SEARCH = "search.json"
BEST = "best.yaml"
_FORMAT = 1


@dataclass
class Trial:
    """One run of a search."""

    folder: str
    values: dict[str, Any]
    """The settings that were drawn from the search space."""
    extra: Settings
    """The trial's other settings, such as its seed."""
    state: Literal["running", "done", "pruned", "failed"] = "running"
    score: float | None = None
    curve: list[float] = field(default_factory=list)
    """The metric at each tenth of its training."""
    copy_of: str | None = None
    """The folder of the trial whose checkpoint this one continues from."""


@dataclass
class Search:
    path: Path
    tune: TuneConfig
    settings: Settings
    space: Space
    working_folder: str
    seconds: float = 0.0
    trials: list[Trial] = field(default_factory=list)

    @classmethod
    def open(cls, path: Path) -> Self:
        if not (document := read_json(path / SEARCH)):
            if (path / SEARCH).exists():
                raise RollcastError(
                    f"{path / SEARCH} is damaged, or cannot be read. Put back the file that "
                    "Rollcast wrote."
                )
            raise RollcastError(
                f"There is no search in {path}. Give the folder that `rollcast tune` printed."
            )
        check_format(path / SEARCH, document, _FORMAT)
        settings, working_folder = relocated(
            [document["settings"], document["working_folder"]], path
        )
        return cls(
            path.absolute(),
            TuneConfig(**document["tune"]),
            settings,
            {key: Range(*fields) for key, fields in document["space"].items()},
            working_folder,
            document["seconds"],
            [Trial(**fields) for fields in document["trials"]],
        )

    def save(self) -> None:
        document = asdict(self) | {"tune": self.tune.model_dump()}
        del document["path"]
        write_json(self.path / SEARCH, {"format": _FORMAT} | as_stored(document))
        write_location(self.path)

    def named(self, prefix: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.folder.startswith(prefix)]

    def ranked(self, prefix: str) -> list[Trial]:
        """Return the finished trials whose folders begin with `prefix`, the best first."""
        done = (trial for trial in self.named(prefix) if trial.state == "done")
        return sorted(done, key=lambda trial: -self.tune.sign * (trial.score or 0))

    def run_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / trial.folder)

    def settings_of(self, trial: Trial) -> Settings:
        """Return a trial's settings. By default no target stops it, since its end is scored."""
        place = {"run_dir": escaped(str(self.path / trial.folder)), "resume": "auto"}
        chosen = parse(as_words(trial.values))
        return {"training.target_return": None} | self.settings | chosen | trial.extra | place

    def write_best(self, trial: Trial) -> Path:
        kept = {
            key: value
            for key, value in (self.settings | parse(as_words(trial.values))).items()
            if not (has_trait(key, Trait.NOT_REPEATED) or key.startswith("executor"))
        }
        text = yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / BEST, text.encode())
        return self.path / BEST
