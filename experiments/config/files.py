"""Replaces each setting that names a file by what the file says, underneath what was typed."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollcast.agents.registry import built_in_agents
from rollcast.deploy.slurm import ExecutorConfig
from rollcast.experiments.config.algo_specs import from_fgym, from_pearl, is_pearls
from rollcast.experiments.config.mappings import read_mapping
from rollcast.experiments.config.overrides import WITH_OWN_PRESETS, Settings, flatten
from rollcast.experiments.run_folder import FORMAT, RunFolder
from rollcast.runtime.errors import RollcastError, nearest, suggest
from rollcast.runtime.files import check_format
from rollcast.runtime.run_files import CONFIG
from rollcast.runtime.user_files import read_text

DEFAULT_AGENT = "ppo"
FOLLOW_THE_RANKS = "layout.actors", "layout.workers", "layout.threads", "environment.group_size"
SERVERS_OWN = tuple(
    f"environment.{key}"
    for key in ("kwargs", "wrappers", "max_episode_steps", "vectorize", "isolate", "python")
)
TUNED = Path(__file__).with_name("tuned")
_BUILT_IN = Path(__file__).with_name("sections")
_GROUPS = *WITH_OWN_PRESETS, "layout", "training", "testing", "checkpoint"
_OF_ONE_RUN = "run_dir", "resume", "algo_spec", "layout.mapping"


def expand(settings: Settings) -> Settings:
    """Doing it twice changes nothing."""
    settings = dict(settings)
    folder = settings.pop("config_dir", None)
    repeated = settings.pop("config_path", None)
    if folder and not Path(folder).expanduser().is_dir():
        raise RollcastError(f"There is no folder {folder}. Check --config-dir.")
    folders = [*([Path(folder).expanduser()] if folder else []), _BUILT_IN]
    settings = _with_groups(settings, folders)
    if (mapping := settings.get("layout.mapping")) not in (None, "auto"):
        settings = flatten({"layout": read_mapping(str(mapping))}) | settings
    if (spec := str(settings.get("algo_spec") or "")) and is_pearls(spec):
        settings = _under(from_pearl(spec), settings)
    typed = settings
    if repeated:
        earlier = expand(_with_groups(_repeated(str(repeated), typed), folders))
        settings = _under(earlier, typed)
    if spec and not is_pearls(spec):
        agent = settings.get("agent") or settings.get("agent.name", DEFAULT_AGENT)
        sizes = from_fgym(spec, str(agent))
        settings = settings | sizes | typed
    return settings


def _under(lower: Settings, upper: Settings) -> Settings:
    """Choosing a preset drops what `lower` says of another, if it names one."""
    dropped: tuple[str, ...] = ()
    was = (
        lower.get("environment") or lower.get("environment.id") or lower.get("environment.servers")
    )
    if was and upper.get("environment", was) != was:
        dropped += ("environment.", "training.target_return")
    if (was := lower.get("agent", lower.get("agent.name"))) and upper.get("agent", was) != was:
        dropped += ("agent.",)
    return {key: value for key, value in lower.items() if not key.startswith(dropped)} | upper


def _with_groups(settings: Settings, folders: list[Path]) -> Settings:
    lower: Settings = {}
    for group in _GROUPS:
        if isinstance(name := settings.get(group), str) and (file := _find(group, name, folders)):
            settings = {key: value for key, value in settings.items() if key != group}
            lower |= _read_group(group, file)
    return lower | settings


def _find(group: str, name: str, folders: list[Path]) -> Path | None:
    if name.lower().endswith((".yaml", ".yml")):
        return Path(name)
    files = {file.stem: file for folder in reversed(folders) for file in _yaml_in(folder / group)}
    if name in files:
        return files[name]
    if group in WITH_OWN_PRESETS:
        _refuse_a_slip(group, name, files)
        return None
    hint = suggest(name, files) if files else f"Set keys such as {group}.KEY=VALUE."
    raise RollcastError(
        f"There is no {group} preset {name!r}. {hint} Give your own by --config-dir."
    )


def _refuse_a_slip(group: str, name: str, own: Collection[str]) -> None:
    """Whoever reads the name next knows only Rollcast's presets, so cannot offer the user's."""
    if ":" in name or not nearest(name, own) or name in (shipped := list(_shipped(group))):
        return
    if (meant := nearest(name, [*shipped, *own])) in own:
        raise RollcastError(f"There is no {group} preset {name!r}. Did you mean {meant}?")


def _shipped(group: str) -> Iterable[str]:
    if group == "agent":
        return built_in_agents()
    if group == "environment":
        return (file.stem for file in _yaml_in(TUNED))
    return get_args(ExecutorConfig.model_fields["type"].annotation)


def _yaml_in(folder: Path) -> Iterator[Path]:
    return (file for ending in ("yml", "yaml") for file in folder.glob(f"*.{ending}"))


def _read_group(group: str, file: Path) -> Settings:
    """It holds its section's keys or, under Hydra's header for that, any."""
    text = read_text(file)
    document = _parse(file, text)
    extends = document.pop("extends", None)
    is_global = re.search(r"(?m)^\s*#\s*@package\s+_global_\s*$", text)
    settings = flatten(document if is_global else {group: document})
    if extends and group not in WITH_OWN_PRESETS:
        raise RollcastError(f"{file}: only {', '.join(WITH_OWN_PRESETS)} can have `extends`.")
    return {group: extends} | settings if extends else settings


def _repeated(path: str, typed: Settings) -> Settings:
    """Return a run's settings, less those that were worked out from what is now typed anew."""
    is_file = path.lower().endswith((".yaml", ".yml"))
    file = Path(path) if is_file else RunFolder.find_one(path).path / CONFIG
    document = _parse(file, read_text(file))
    if "format" not in document:  # a user's own, in which nothing was worked out
        if "config_path" in document:
            raise RollcastError(f"{file} cannot name another by config_path. Copy its keys in.")
        return flatten(document)
    check_format(file, document, FORMAT)
    saved = flatten(document)
    dropped = ["format", *_OF_ONE_RUN]
    if typed.keys() & {
        "layout.ranks",
        "layout.envs",
        "executor.nodes",
        "environment",
        "environment.count",
        "environment.servers",
    }:
        dropped += FOLLOW_THE_RANKS
    if "executor.nodes" in typed or typed.get("layout.mapping") == "auto":
        dropped += [key for key in saved if key.startswith("layout.") and key != "layout.lag"]
    if saved.get("agent.schedule_steps") == saved.get("training.steps"):
        dropped.append("agent.schedule_steps")
    if (saved | typed).get("environment.servers"):
        dropped += SERVERS_OWN
    return {key: value for key, value in saved.items() if key not in dropped}


def _parse(file: Path, text: str) -> dict[str, Any]:
    try:
        document = OmegaConf.to_container(OmegaConf.create(text))  # it reads 1e5, and no key twice
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise RollcastError(f"{file} is not valid YAML. Put this right: {error}") from None
    if not isinstance(document, dict):
        raise RollcastError(f"{file} must hold lines of `key: value`.")
    return {str(key): x for key, x in document.items() if x is not None or key not in _GROUPS}
