"""Turns settings into a validated `Config`.

`resolve` merges defaults, presets or a resumed run's settings, and the overrides. A rank then
fills in what only it can know, in this order: `for_ranks`, `for_servers`, `with_sizes`,
`with_envs`, `defaults.with_defaults` and `with_threads`. `for_test` and `for_validation` adapt a
trained run's configuration.
"""

from copy import deepcopy
from pathlib import Path
from typing import Any

from rollcast.agents.bases.registry import find_agent, is_same_agent
from rollcast.agents.common.interface import AgentConfig
from rollcast.deploy.layout import EnvPartition, LayoutConfig, choose_processes, choose_threads
from rollcast.envserver.config import EnvironmentConfig
from rollcast.experiments.config.conflicts import check_conflicts
from rollcast.experiments.config.extension import extended
from rollcast.experiments.config.overrides import Settings, apply, unescaped
from rollcast.experiments.config.presets import (
    DEFAULT_AGENT,
    DEFAULT_ENVIRONMENT,
    preset_for,
    preset_layers,
)
from rollcast.experiments.config.schema import Config, has_trait, keys_with
from rollcast.experiments.config.validation import validate
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import list_checkpoints
from rollcast.learner.counters import RunCounters
from rollcast.proto.description import Description
from rollcast.runtime.config import Trait, updated
from rollcast.runtime.errors import RollcastError

_WITH_NO_ENVIRONMENT: list[dict[str, Any]] = [
    {"agent": {"held_out": 0.1, "rescale_actions": True, "updates_per_step": 1.0}},
    {"training": {"steps": 100_000}},
]


def resolve(settings: Settings, ranks: int | None = None, served: str | None = None) -> Config:
    """Return a new or resumed run's configuration, from the settings that `expand_files` gave.

    `ranks` is how many a launcher started. `served` is the name that the env servers report,
    which selects a built-in preset and is never imported or made.
    """
    if run := _run_to_resume(settings):
        return _resumed(run, settings, ranks)
    return _new(settings, served)


def resolve_environment(settings: Settings) -> EnvironmentConfig:
    """Return the `environment` section alone, for a process that must not load an agent."""
    settings = dict(settings)
    section = apply(_preset_layers(settings, None), settings)["environment"]
    return validate({"environment": section, "agent": {"name": ""}}, AgentConfig).environment


def seed_and_replicas(settings: Settings) -> tuple[int, int]:
    """Return `seed` and `num_replicas` as a run would read them, even if other settings are wrong.

    A sweep needs them to list its jobs, and some of its jobs may well be invalid.
    """
    own: Settings = {key: settings[key] for key in ("seed", "num_replicas") if key in settings}
    has_reference = "${" in str(own)  # which needs the other settings, and the presets
    config = _new(settings) if has_reference else validate({"agent": {"name": DEFAULT_AGENT}} | own)
    return config.seed, config.num_replicas


def for_ranks(config: Config, settings: Settings, ranks: int) -> Config:
    """Check that this many ranks can train the configuration, and apply `executor=debug`."""
    environment = config.environment
    if config.num_replicas > 1 or config.executor.type == "noop":
        raise RollcastError("A launcher's ranks train one run. Use `rollcast train` for this.")
    check_conflicts(config, settings)
    if config.executor.type == "debug":
        if ranks > 1:
            raise RollcastError("executor=debug is one process. Start it without a launcher.")
        envs = "server" if environment.servers or environment.python else "inline"
        config = updated(config, layout=updated(config.layout, ranks=1, actors=1, envs=envs))
    if config.agent.searches:
        config = updated(config, layout=updated(config.layout, envs="inline"))
    if config.layout.ranks not in (None, ranks):
        raise RollcastError(
            f"layout.ranks is {config.layout.ranks}, but the launcher started {ranks}. "
            "Leave layout.ranks out."
        )
    return config


def for_servers(config: Config, settings: Settings, ranks: int, served: Description) -> Config:
    """Apply the preset for the environment that the servers have reported."""
    tuned = resolve(settings, ranks, served.name)
    # `rollcast test` makes the environment from the saved id, so save it only if that is enough.
    is_plain = served.name == tuned.environment.id and not served.customized
    environment = updated(
        tuned.environment, id=served.name if is_plain else None, kwargs={}, wrappers=[]
    )
    return updated(tuned, environment=environment, layout=config.layout)


def with_sizes(config: Config, partition: EnvPartition, cores: int) -> Config:
    """Fill in the counts and the schedules' length. `cores` is what each rank has to itself."""
    actors, workers = choose_processes(config.layout, partition, cores)
    schedule_steps = config.agent.schedule_steps or config.training.steps
    stretches = config.training.stretch_schedules or not config.agent.schedule_steps
    return updated(
        config,
        agent=updated(config.agent, schedule_steps=schedule_steps),
        training=updated(config.training, stretch_schedules=stretches),
        environment=updated(
            config.environment, count=partition.count, group_size=partition.group_size
        ),
        layout=updated(config.layout, ranks=partition.ranks, actors=actors, workers=workers),
    )


def with_envs(config: Config, asked: LayoutConfig, inline: bool, cores: int) -> Config:
    """Settle where environments are stepped, and choose the sizes that `asked` leaves open."""
    layout = updated(asked, envs="inline" if inline else "server")
    return with_sizes(updated(config, layout=layout), config.partition, cores)


def with_threads(config: Config, cores: int, uses_threads: bool) -> Config:
    """Fill in `layout.threads`. This waits for the agent, which says whether it uses threads."""
    threads = choose_threads(config.layout, cores, uses_threads)
    return updated(config, layout=updated(config.layout, threads=threads))


def for_test(run: RunFolder, settings: Settings) -> Config:
    """Return a trained run's configuration, with the overrides of a test or an export."""
    saved = run.read_config()
    settings = dict(settings)
    saved.pop("layout", None)  # this machine need not have the run's devices
    if isinstance(settings.get("environment"), str):
        preset = _new({"environment": settings.pop("environment")})
        saved |= preset.model_dump(include={"environment", "testing"})
    config = validate(apply([saved], settings))
    for key in settings:
        if not has_trait(key, Trait.MAY_CHANGE_IN_TEST):
            allowed = ", ".join(keys_with(Trait.MAY_CHANGE_IN_TEST))
            raise RollcastError(f"{key} cannot change in a test. Only {allowed} can.")
    if config.environment.id and "environment.servers" not in settings:
        # The run's servers may be long gone, and this machine can make the environment.
        return updated(config, environment=updated(config.environment, servers=[]))
    return config


def for_validation(dumped: dict[str, Any]) -> Config:
    """Return a run's dumped `Config`, with CPU inference and `training.validation.servers`."""
    servers = dumped["training"]["validation"]["servers"]
    environment = dumped["environment"] | {"servers": servers}
    return validate(dumped | {"environment": environment, "layout": {"inference": "cpu"}})


def is_resumed(settings: Settings) -> bool:
    return _run_to_resume(settings) is not None


def tuned_agent_keys(settings: Settings, served: str) -> set[str]:
    """Return the keys of the `agent` section that a new run's preset tunes."""
    layers = _preset_layers(dict(settings), served if settings.get("environment.servers") else None)
    return {key for layer in layers for key in layer.get("agent", ())} - {"name", "self_play"}


def _preset_layers(settings: Settings, served: str | None) -> list[dict[str, Any]]:
    """Pop `agent` and `environment` from the settings, and return their presets' layers."""
    agent = _pop_preset(settings, "agent") or str(settings.get("agent.name", DEFAULT_AGENT))
    preset = _pop_preset(settings, "environment")
    env_id = settings.get("environment.id") or served
    if preset is None and env_id:
        preset = preset_for(str(env_id))
    elif preset is None and not settings.get("environment.servers"):
        if settings.get("agent.dataset") and hasattr(find_agent(agent), "is_offline"):
            return [{"agent": {"name": agent}}, *deepcopy(_WITH_NO_ENVIRONMENT)]
        preset = DEFAULT_ENVIRONMENT
    return [{"agent": {"name": agent}}, *preset_layers(preset, agent)]


def _new(settings: Settings, served: str | None = None) -> Config:
    settings = dict(settings)
    layers = _preset_layers(settings, served)
    if executor := _pop_preset(settings, "executor"):
        layers.append({"executor": {"type": executor}})
    if settings.get("environment.servers"):
        layers.append({"environment": {"count": None}})  # take all that the servers offer
    return validate(apply(layers, settings))


def _pop_preset(settings: Settings, section: str) -> str | None:
    """Remove `section=NAME` from the settings, and return the name."""
    return str(settings.pop(section)) if section in settings else None


def _run_to_resume(settings: Settings) -> RunFolder | None:
    if not (resume := settings.get("resume")):
        return None
    if not settings.get("run_dir"):
        raise RollcastError(
            "resume needs to know the run. Give run_dir=FOLDER, or use --resume RUN."
        )
    run = RunFolder(Path(unescaped(str(settings["run_dir"]))).expanduser())
    if resume is True and not run.exists:
        raise RollcastError(f"There is no run in {run.path}. resume=auto would start one.")
    return run if resume is True or list_checkpoints(run.checkpoints) else None


def _resumed(run: RunFolder, settings: Settings, ranks: int | None) -> Config:
    """Put the overrides on top of the run's saved configuration."""
    saved = validate(_with_moved_agent(run.read_config(), settings))
    typed = _without_presets(run, settings, saved)
    if typed.get("executor.type") == "debug":
        ranks = ranks or 1
    defaults: Settings = {"executor.type": "local"}
    if "executor.nodes" in typed:
        defaults["layout.ranks"] = ranks or typed["executor.nodes"]
    elif ranks:
        defaults["layout.ranks"] = ranks
    if (defaults | typed).get("layout.ranks", saved.layout.ranks) != saved.layout.ranks:
        defaults |= dict.fromkeys(keys_with(Trait.AUTO_SIZED))
    config = validate(apply([saved.model_dump()], defaults | typed))
    if not is_same_agent(config.agent.name, saved.agent.name):
        raise _mismatch(run, "agent", saved.agent.name)
    has_begun = list_checkpoints(run.checkpoints)
    return extended(
        config, saved, typed, run.last_checkpoint().counters if has_begun else RunCounters()
    )


def _with_moved_agent(saved: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Return `saved` with a user's agent at the path that `settings` give, in case it has moved."""
    typed = str(settings.get("agent") or settings.get("agent.name"))
    _, separator, short = typed.rpartition(":")
    agent = saved.get("agent")
    if separator and isinstance(agent, dict) and str(agent.get("name")).endswith(f":{short}"):
        return saved | {"agent": agent | {"name": typed}}
    return saved


def _without_presets(run: RunFolder, settings: Settings, saved: Config) -> Settings:
    """Check that any preset is the run's own, and drop it, since `saved` has its settings."""
    typed = dict(settings)
    if "environment" in typed:
        chosen = _new({"environment": typed.pop("environment")}).environment.id
        if "environment.id" not in typed and saved.environment.id not in (None, chosen):
            raise _mismatch(run, "environment", saved.environment.id)
    if "agent" in typed:
        typed["agent.name"] = typed.pop("agent")
        if ":" not in saved.agent.name and typed["agent.name"] != saved.agent.name:
            raise _mismatch(run, "agent", saved.agent.name)
    if "executor" in typed:
        typed["executor.type"] = typed.pop("executor")
    return typed


def _mismatch(run: RunFolder, section: str, name: str | None) -> RollcastError:
    return RollcastError(
        f"The run in {run.path} has the {section} {name}. Leave {section} out to continue it, "
        "give a new run_dir, or start from its weights with init_from."
    )
