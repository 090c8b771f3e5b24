"""The `rollcast tune` command: searches for good settings, and writes `best.yaml`."""

import math
from argparse import Namespace
from contextlib import chdir, closing
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollcast.experiments.config.files import expand_files, with_file_flags
from rollcast.experiments.config.overrides import Settings, as_stored, parse
from rollcast.experiments.config.resolve import resolve
from rollcast.experiments.config.schema import Config
from rollcast.experiments.config.validation import explain_mistakes
from rollcast.experiments.launch.jobs import resolve_and_check
from rollcast.experiments.run_folder import RunFolder, dated_folder, unwritable_error
from rollcast.experiments.search.config import TuneConfig
from rollcast.experiments.search.folder import SEARCH, Search, Trial
from rollcast.experiments.search.population import check_population, train_population
from rollcast.experiments.search.space import Space, as_words, split_words, usual_space
from rollcast.experiments.search.trials import TrialRunner
from rollcast.experiments.sweep_folder import Sweep
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import WriteError
from rollcast.runtime.installation.extras import require
from rollcast.runtime.signals import deferred_stop

_MAY_CHANGE_ON_RESUME = "trials", "seconds", "jobs", "prune", "best", "seeds"


def run(arguments: Namespace) -> int:
    fixed, space = split_words(arguments.overrides)
    typed = parse(fixed)
    tune = {key[5:]: typed.pop(key) for key in list(typed) if key.startswith("tune.")}
    typed = with_file_flags(arguments, typed)
    if arguments.resume:
        search = _resumed(Path(arguments.resume).expanduser(), tune, [*typed, *space])
    else:
        search = _new(_tune_config(tune), expand_files(typed), space)
    folder = search.working_folder if Path(search.working_folder).is_dir() else "."
    print(f"The search is in {search.path}", flush=True)
    to_go_on = f"To go on: rollcast tune --resume {search.path}"
    with RunFolder(search.path).locked(), chdir(folder), deferred_stop() as stop:
        config = resolve(search.settings)
        try:
            with closing(TrialRunner(search, config, stop)) as runner:
                best = _best_of(runner, config)
        except WriteError as error:
            is_saved = (search.path / SEARCH).exists()
            raise RollcastError(f"{error} {to_go_on}" if is_saved else str(error)) from None
    if stop.signal:
        print(to_go_on)
        return 128 + stop.signal
    if not best:
        raise RollcastError(f"No trial finished. See each failure.txt in {search.path}.")
    print(
        f"To train with the best settings: rollcast train --config-path {search.write_best(best)}"
    )
    return 0


def _best_of(runner: TrialRunner, config: Config) -> Trial | None:
    if runner.search.tune.method == "population":
        return train_population(runner, config)
    from rollcast.experiments.search.sampling import search_by_sampling  # it loads Optuna

    return search_by_sampling(runner, config.seed)


def _tune_config(values: dict[str, Any]) -> TuneConfig:
    try:
        tune = TuneConfig(**values)
    except ValidationError as error:
        keys = [f"tune.{name}" for name in TuneConfig.model_fields]
        raise RollcastError(explain_mistakes(error, ("tune",), keys)) from None
    if tune.method != "population":
        require("tune", "rollcast tune")
    return tune


def _resumed(path: Path, tune: dict[str, Any], other_keys: list[str]) -> Search:
    search = Search.open(path)
    refused = [*other_keys, *(f"tune.{key}" for key in tune if key not in _MAY_CHANGE_ON_RESUME)]
    if refused:
        allowed = ", ".join(f"tune.{key}" for key in _MAY_CHANGE_ON_RESUME)
        raise RollcastError(f"{refused[0]} cannot change in a resumed search. Only {allowed} can.")
    search.tune = _tune_config(search.tune.model_dump() | tune)
    return search


def _new(tune: TuneConfig, settings: Settings, space: Space) -> Search:
    config = resolve_and_check(settings)
    if config.num_replicas > 1 or config.resume or config.executor.type == "noop":
        raise RollcastError(
            "A search takes no num_replicas, resume or executor=noop. Use tune.seeds, or --resume."
        )
    if tune.method == "population":
        check_population(config)
    space = space or usual_space(config.agent, settings)
    _check_space(space, settings)
    try:
        path = Path(config.run_dir).expanduser() if config.run_dir else dated_folder(config)
        if (path / SEARCH).exists():
            raise RollcastError(f"{path} already holds a search. Give a new run_dir, or --resume.")
        Sweep.check_unused(path)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable_error(error) from None
    settings = {key: value for key, value in settings.items() if key != "run_dir"}
    return Search(path.absolute(), tune, as_stored(settings), space, str(Path.cwd()))


def _check_space(space: Space, settings: Settings) -> None:
    """Raise for a misspelt key, or a range that has a value which the key cannot take."""
    if not space:
        raise RollcastError(
            "There is nothing to search. Give a range, as 'agent.lr=log(1e-5,1e-2)'."
        )
    for key, (kind, values) in space.items():
        if key in ("seed", "run_dir") or key.startswith(("tune.", "executor")):
            raise RollcastError(f"{key} cannot be searched. Give it one value.")
        for value in values[:100]:
            resolve(settings | parse(as_words({key: value})))
        if kind in ("log", "uniform"):
            low, high = values
            try:
                resolve(settings | {key: low + min(high - low, 1) / math.pi})
            except RollcastError as error:
                raise RollcastError(f"{error} For whole numbers, write {key}=int(a,b).") from None
