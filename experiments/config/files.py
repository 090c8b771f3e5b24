"""Replaces the overrides that name a file with the settings in that file.

Each command calls `expand_files` once, on what the user typed. The result is what a sweep stores,
what a launcher hands to its ranks, and what `resolve` takes. Typed overrides beat any file.
"""

import re
from argparse import Namespace
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollcast.agents.bases.registry import built_in_agents
from rollcast.experiments.config.algo_specs import from_fgym, from_pearl, is_pearl_spec
from rollcast.experiments.config.limits import checked_yaml
from rollcast.experiments.config.mappings import read_mapping
from rollcast.experiments.config.overrides import Settings, flatten
from rollcast.experiments.config.presets import DEFAULT_AGENT, presets
from rollcast.experiments.config.schema import FIELDS, SECTIONS, has_trait, keys_with
from rollcast.experiments.relocation import relocated
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.zoo.files import with_zoo_recipe
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError, nearest, suggest
from rollcast.runtime.files import check_format
from rollcast.runtime.migration import FORMAT, migrated_config
from rollcast.runtime.run_files import CONFIG
from rollcast.runtime.user_files import read_text

_SHIPPED_SECTION_FILES = Path(__file__).with_name("sections")


def with_file_flags(arguments: Namespace, typed: Settings) -> Settings:
    """Add a command's flags that name files, as the keys that `expand_files` takes."""
    flags = {key: getattr(arguments, key) for key in ("config_path", "config_dir", "from_zoo")}
    return {key: value for key, value in flags.items() if value} | typed


def expand_files(typed: Settings) -> Settings:
    """Read `config_dir`, `config_path`, `from_zoo`, `SECTION=FILE`, a mapping and `algo_spec`."""
    settings = dict(typed)
    config_dir = settings.pop("config_dir", None)
    if config_dir and not Path(config_dir).expanduser().is_dir():
        raise RollcastError(f"There is no folder {config_dir}. Check --config-dir.")
    settings = _with_section_files(settings, config_dir)
    config_path = settings.pop("config_path", None)
    if zoo_file := settings.pop("from_zoo", None):
        settings = with_zoo_recipe(Path(str(zoo_file)), settings)
    if (mapping := settings.get("layout.mapping")) not in (None, "auto"):
        settings = flatten({"layout": read_mapping(str(mapping))}) | settings
    spec = str(settings.get("algo_spec") or "")
    if is_pearl_spec(spec):
        settings = _merge(from_pearl(spec), settings)
    explicit = settings
    if config_path:
        earlier = _with_section_files(_read_config_path(str(config_path), explicit), config_dir)
        settings = _merge(expand_files(earlier), explicit)
    if spec and not is_pearl_spec(spec):
        # FGYM's sizes depend on the agent, which `config_path` may have chosen.
        agent = settings.get("agent") or settings.get("agent.name", DEFAULT_AGENT)
        settings = settings | from_fgym(spec, str(agent)) | explicit
    return settings


def _merge(base: Settings, overrides: Settings) -> Settings:
    """Put `overrides` on top. If they choose another preset, drop the old one's settings."""
    dropped: tuple[str, ...] = ()
    environment = (
        base.get("environment") or base.get("environment.id") or base.get("environment.servers")
    )
    if environment and overrides.get("environment", environment) != environment:
        dropped += ("environment.", "training.target_return")
    agent = base.get("agent", base.get("agent.name"))
    if agent and overrides.get("agent", agent) != agent:
        dropped += ("agent.",)
    if "executor" in overrides:
        dropped += ("executor.type",)
    return {key: value for key, value in base.items() if not key.startswith(dropped)} | overrides


def _with_section_files(settings: Settings, config_dir: str | None) -> Settings:
    """Replace each `SECTION=NAME` that means a file, and then any that those files hold."""
    folders = [_SHIPPED_SECTION_FILES, *([Path(config_dir).expanduser()] if config_dir else [])]
    already_read: set[tuple[str, Path]] = set()
    while files := _section_files(settings, folders):
        from_files: Settings = {}
        for section, file in files.items():
            if (section, file) in already_read:
                raise RollcastError(f"{file} extends itself. Change its `extends`.")
            already_read.add((section, file))
            from_files |= _read_section_file(section, file)
        settings = from_files | {key: x for key, x in settings.items() if key not in files}
        # So that a user's agent/ppo.yaml can say `extends: ppo`, and mean the built-in one.
        folders = [_SHIPPED_SECTION_FILES]
    return settings


def _section_files(settings: Settings, folders: list[Path]) -> dict[str, Path]:
    return {
        section: file
        for section in SECTIONS
        if isinstance(name := settings.get(section), str)
        and (file := _find_section_file(section, name, folders))
    }


def _find_section_file(section: str, name: str, folders: list[Path]) -> Path | None:
    """Return the file that `section=name` means, or None to leave the name to `resolve`."""
    if name.lower().endswith((".yaml", ".yml")):
        return Path(name)
    files = {
        file.stem: file
        for folder in folders
        for ending in ("yml", "yaml")
        for file in (folder / section).glob(f"*.{ending}")
    }
    if name in files:
        return files[name]
    if has_trait(section, Trait.HAS_PRESETS):
        _suggest_users_preset(section, name, files)
        return None
    hint = suggest(name, files) if files else f"Set keys such as {section}.KEY=VALUE."
    raise RollcastError(
        f"There is no {section} preset {name!r}. {hint} Give your own by --config-dir."
    )


def _suggest_users_preset(section: str, name: str, users_presets: Collection[str]) -> None:
    """Raise if `name` misspells one of the user's presets, which `resolve` knows nothing of."""
    if ":" in name or not nearest(name, users_presets):
        return
    built_in = list(_built_in_presets(section))
    meant = nearest(name, [*built_in, *users_presets])
    if name not in built_in and meant in users_presets:
        raise RollcastError(f"There is no {section} preset {name!r}. Did you mean {meant}?")


def _built_in_presets(section: str) -> Iterable[str]:
    if section == "agent":
        return built_in_agents()
    if section == "environment":
        return presets()
    return get_args(FIELDS["executor.type"].annotation)


def _read_section_file(section: str, file: Path) -> Settings:
    """Read one section's keys or, under Hydra's `# @package _global_` line, any keys."""
    text = read_text(file)
    document = _parse_yaml(file, text)
    extends = document.pop("extends", None)
    is_global = re.search(r"(?m)^\s*#\s*@package\s+_global_\s*$", text)
    settings = flatten(document if is_global else {section: document})
    if extends and not has_trait(section, Trait.HAS_PRESETS):
        allowed = ", ".join(sorted(keys_with(Trait.HAS_PRESETS)))
        raise RollcastError(f"{file}: only {allowed} can have `extends`.")
    return {section: extends} | settings if extends else settings


def _read_config_path(path: str, typed: Settings) -> Settings:
    """Read a user's YAML file whole, or the settings of a run that are worth repeating."""
    is_file = path.lower().endswith((".yaml", ".yml"))
    file = Path(path) if is_file else RunFolder.find_one(path).path / CONFIG
    document = _parse_yaml(file, read_text(file))
    if "format" not in document:  # only a run's own config.yaml has one
        if "config_path" in document:
            raise RollcastError(f"{file} cannot name another by config_path. Copy its keys in.")
        return flatten(document)
    check_format(file, document, FORMAT)
    saved = flatten(relocated(migrated_config(document), file.parent))
    stale = _stale_keys(saved, typed)
    return {key: value for key, value in saved.items() if key not in stale}


def _stale_keys(saved: Settings, typed: Settings) -> set[str]:
    """Return the keys of an earlier run that must be chosen again, given what is typed now."""
    stale = set(keys_with(Trait.NOT_REPEATED))
    if typed.keys() & {"environment", *keys_with(Trait.AFFECTS_SIZES)}:
        stale.update(keys_with(Trait.AUTO_SIZED))
    if "executor.nodes" in typed or typed.get("layout.mapping") == "auto":
        # The whole layout is chosen again, except the lag, which is part of the algorithm.
        stale.update(key for key in saved if key.startswith("layout.") and key != "layout.lag")
    if saved.get("training.stretch_schedules"):
        stale.add("agent.schedule_steps")
    if (saved | typed).get("environment.servers"):
        stale.update(keys_with(Trait.SET_ON_SERVER))
    return stale


def _parse_yaml(file: Path, text: str) -> dict[str, Any]:
    try:
        checked_yaml(file, text)
        # Unlike PyYAML, OmegaConf reads 1e5 as a number and refuses a repeated key.
        document = OmegaConf.to_container(OmegaConf.create(text))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise RollcastError(f"{file} is not valid YAML. Put this right: {error}") from None
    if not isinstance(document, dict):
        raise RollcastError(f"{file} must hold lines of `key: value`.")
    return {str(key): x for key, x in document.items() if x is not None or key not in SECTIONS}
