"""Saves and loads the episodes in progress, and judges whether a resume will be exact."""

import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from os.path import relpath
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.actors.history import History
from rollcast.actors.job import agent_code
from rollcast.actors.messages import Carry
from rollcast.agents.bases.registry import user_modules
from rollcast.agents.common.interface import Agent, Learner, NamedArrays
from rollcast.deploy.placement import Placement
from rollcast.envserver.recovery.snapshots import pack, unpack
from rollcast.experiments.config.schema import Config
from rollcast.learner.checkpoints import Checkpoint
from rollcast.learner.collective import World, on_all_ranks
from rollcast.learner.credits import NO_HISTORIES, RUNS_FREE, Position
from rollcast.learner.dispatcher import Dispatcher
from rollcast.proto.description import Description
from rollcast.runtime.files import check_format
from rollcast.runtime.release import release

_FORMAT = 1
_PATH = re.compile(r"(?<=')/[^']*")
_ENVIRONMENT_KEYS = (
    *("kwargs", "wrappers", "max_episode_steps", "vectorize", "isolate", "state"),
    *("count", "group_size"),
)
_NUMERICAL_PACKAGES = "numpy", "numba", "torch"


class Conditions(NamedTuple):
    """A run's settings and surroundings as text, each by a name for a message."""

    episodes: dict[str, str]
    """The conditions that must not change if the episodes are to go on."""
    learning: dict[str, str]
    """The conditions whose change lets the episodes go on, but may alter the weights."""
    folder: str = "/"
    """The run's folder. A path that has moved along with it does not count as changed."""


class Continuation(NamedTuple):
    """Where a rank's groups and learner were, at the checkpoint that it resumes."""

    inexact: str = ""
    """Why the run may not go on as an unbroken one would. It is the same on every rank."""
    positions: dict[int, Position] | None = None
    """Each group's place in its episodes, or None if the groups start new ones."""
    older_weights: list[NamedArrays] = []
    unfinished: NamedArrays | None = None
    unknown: str = ""
    """Why the resume cannot be known to be exact, though nothing was seen to have changed."""


def conditions_of(
    config: Config, description: Description, placement: Placement, folder: Path
) -> Conditions:
    environment = config.environment
    episodes = {f"environment.{key}": getattr(environment, key) for key in _ENVIRONMENT_KEYS}
    episodes |= {
        "environment.id": description.name,
        "environment.recovery_steps": bool(environment.recovery_steps),
        "training.tasks": config.training.tasks,
        "the number of ranks": config.partition.ranks,
        "agent.hindsight": getattr(config.agent, "hindsight", None),
    }
    learning = {f"agent.{key}": x for key, x in config.agent.model_dump(mode="json").items()}
    for name in _NUMERICAL_PACKAGES:
        with suppress(PackageNotFoundError):  # a light install may lack torch
            learning[f"the release of {name}"] = version(name)
    learning["the release of rollcast"] = release()
    for module, digest in agent_code(config.agent.model_dump()).items():
        learning[f"the code of {module}"] = digest
    learning |= {
        "seed": config.seed,
        "layout.lag": config.layout.lag_for(config.agent),
        "layout.threads": config.layout.threads,
        "the choice of devices": placement,
        "the kind of processor": _processor(),
    }
    return Conditions(_as_text(episodes), _as_text(learning), str(folder.resolve()))


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items()}


def pack_continuation(
    conditions: Conditions, dispatcher: Dispatcher, learner: Learner, rank: int
) -> bytes:
    positions = [
        [group, reset_epoch, index, carry and carry.to_arrays(), history and vars(history)]
        for group, (reset_epoch, index, carry, history) in dispatcher.ledger.learned.items()
    ]
    return pack(
        {
            "format": _FORMAT,
            "conditions": conditions,
            "positions": positions,
            "older_weights": [] if rank else dispatcher.older_weights(),
            "unfinished": learner.unfinished(),
            "eager": getattr(learner, "update_path", "").startswith("eager"),
        }
    )


def read_continuation(
    resumed: Checkpoint | None, config: Config, agent: Agent, conditions: Conditions, world: World
) -> Continuation:
    """Read where this rank's episodes were. All ranks must call this, and go on or cut alike."""
    if resumed is None or not resumed.counters.rounds:
        return Continuation()
    first = on_all_ranks(world, lambda: _read(resumed, 0))
    if cut := _why_episodes_end(first, resumed, config, agent, conditions):
        return Continuation(f"the episodes in progress were cut, since {cut}")
    own = on_all_ranks(world, lambda: _read(resumed, world.rank) if world.rank else first)
    positions = {
        group: Position(
            reset_epoch,
            index,
            Carry.from_arrays(carry or {}),
            history and History.from_data(history),
        )
        for group, reset_epoch, index, carry, history in own["positions"]
    }
    older = first["older_weights"]
    older = older[max(0, len(older) - config.layout.lag_for(config.agent)) :]
    inexact = max(world.gather_objects(_why_inexact(own, config, conditions)))
    return Continuation(inexact, positions, older, own["unfinished"], _why_unknown(own, config))


def _read(checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
    if not (data := checkpoint.recovery(rank)):
        return {}
    saved = unpack(data)
    check_format(checkpoint.path / "recovery", saved, _FORMAT)
    return saved


def _why_episodes_end(
    saved: dict[str, Any], resumed: Checkpoint, config: Config, agent: Agent, now: Conditions
) -> str:
    if not config.environment.recovery_steps:
        return NO_HISTORIES
    if not saved:
        return "the checkpoint does not have them"
    if agent.buffer_bytes() and not (config.checkpoint.replay and resumed.replay_envs):
        return "the replay buffer was not restored"
    return _first_change(Conditions(*saved["conditions"]), now, "episodes")


def _why_inexact(saved: dict[str, Any], config: Config, now: Conditions) -> str:
    if config.agent.lag_bound is not None:
        return RUNS_FREE
    return _first_change(Conditions(*saved["conditions"]), now, "learning")


def _why_unknown(saved: dict[str, Any], config: Config) -> str:
    modules = user_modules(config.agent.model_dump()).values()
    if config.callbacks:
        return "checkpoints do not hold the callbacks' own state"
    if "__main__" in modules:
        return "an agent or a network from a script or a notebook has no file to compare"
    if saved["unfinished"] is None or (modules and saved.get("eager")):
        return "the agent may keep state that checkpoints do not hold"
    return ""


def _first_change(before: Conditions, now: Conditions, kind: str) -> str:
    def is_same_path(old: str, new: str) -> bool:
        return old == new or relpath(old, before.folder) == relpath(new, now.folder)

    for name, new in getattr(now, kind).items():
        old = getattr(before, kind).get(name, new)
        same_paths = map(is_same_path, _PATH.findall(old), _PATH.findall(new))
        if _PATH.sub("/", old) != _PATH.sub("/", new) or not all(same_paths):
            return f"{name} has changed"
    return ""


def _processor() -> str:
    """Return the processor's model, since kernels compiled for another may round differently."""
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(line for line in lines if line.startswith(("model name", "CPU part")))
    return platform.machine()
