"""Tests a run's checkpoint, or reuses a cached result if nothing it depends on has changed."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.accel.devices import load_backend
from rollcast.agents.bases.registry import user_modules
from rollcast.agents.common.interface import Agent, Policy
from rollcast.agents.data.dataset_writer import new_dataset
from rollcast.agents.teams.roster import make_teams
from rollcast.deploy.device_check import choose_checked_device
from rollcast.deploy.layout import LayoutConfig
from rollcast.envserver.recovery.code import code_of
from rollcast.experiments.config.overrides import Settings, flatten
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.config.schema import Config, keys_with
from rollcast.experiments.evaluation.device_comparison import ComparedPolicy
from rollcast.experiments.evaluation.episodes import (
    EpisodeResult,
    EvaluationEnvs,
    Progress,
    open_evaluation_envs,
    play,
)
from rollcast.experiments.evaluation.loading import trained_agent
from rollcast.experiments.evaluation.resizing import weights_for
from rollcast.experiments.evaluation.results import keep_results, kept_results
from rollcast.experiments.evaluation.searching import TimedSearch, searching_policy
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint
from rollcast.learner.config import EpisodesConfig
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import digest
from rollcast.runtime.release import release

_RATIO_SUFFIXES = "_reduction", "_ratio"


def evaluate(
    run: RunFolder,
    settings: Settings,
    which: str | int | None = None,
    again: bool = False,
    progress: Progress | None = None,
) -> tuple[dict[str, Any], bool]:
    """Test checkpoint `which`. Return `test-results.json`'s contents, and whether they were cached.

    `again` ignores the cache.
    """
    config = for_test(run, settings)
    checkpoint = run.checkpoint(which)
    key = _cache_key(config, checkpoint)
    cached = [x for x in kept_results(run) if x.get("key") == key]
    is_reused = bool(cached) and not again and _is_cacheable(config)
    results = (
        cached[-1] if is_reused else score(config, checkpoint, config.testing, "test", progress)
    )
    results.pop("format", None)
    results["key"] = key
    results["environment_settings"] = config.environment_settings("json")
    results["stochastic"] = config.testing.stochastic
    results["overrides"] = _overrides(run, config, settings)
    if which is not None and checkpoint.path != run.checkpoint().path:
        name = str(which).strip().lower()
        results["overrides"]["checkpoint"] = name if name == "last" else checkpoint.counters.steps
    keep_results(run, results)
    return results, is_reused


def score(
    config: Config,
    checkpoint: Checkpoint,
    wanted: EpisodesConfig,
    purpose: str,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Play the wanted episodes, and return their statistics. `purpose` keys their seeds."""
    with ExitStack() as stack:
        search = getattr(wanted, "search", 0)
        envs, policy = _open_envs_and_policy(config, checkpoint, stack, search)
        policy = TimedSearch(policy, search) if search else policy
        played = play(envs, policy, wanted, config.seed, purpose, progress=progress)
    results = {
        "environment": envs.description.name,
        "checkpoint_steps": checkpoint.counters.steps,
        **_means(played),
        "returns": [episode.total for episode in played],
        "lengths": [episode.length for episode in played],
    }
    if envs.description.roles:
        means = np.mean([episode.player_returns for episode in played], axis=0)
        teams = make_teams(envs.description, config.agent.teams)
        results["teams"] = {team.name: float(means[team.players].mean()) for team in teams}
    if wanted.tasks:
        names = dict.fromkeys(episode.task_set for episode in played)
        results["sets"] = {n: _means([e for e in played if e.task_set == n]) for n in names}
        results["tasks"] = [{"set": e.task_set, "return": e.total, "info": e.info} for e in played]
    if isinstance(policy, TimedSearch):
        results["search"] = policy.results()
    return results | ({"inference": policy.results()} if isinstance(policy, ComparedPolicy) else {})


def record_video(run: RunFolder, settings: Settings, which: str | None, file: str) -> EpisodeResult:
    """Record one episode, in a scalar environment since some vector ones cannot render."""
    from rollcast.viewer.video import Video  # it loads the encoder

    config = for_test(run, settings | {"environment.vectorize": "scalar"})
    checkpoint = run.checkpoint(which)
    with ExitStack() as stack:
        envs, policy = _open_envs_and_policy(config, checkpoint, stack, config.testing.search)
        video = stack.enter_context(closing(Video(file, envs.description.fps)))
        return play(envs, policy, config.testing, config.seed, "film", video.add)[0]


def record_dataset(
    run: RunFolder,
    settings: Settings,
    which: str | None,
    folder: Path,
    progress: Progress | None = None,
) -> list[EpisodeResult]:
    """Play episodes other than the test's, and write them as a Minari data set."""
    config = for_test(run, settings)
    checkpoint = run.checkpoint(which)
    if checkpoint.description.roles:
        raise RollcastError("A Minari data set has one player, and this is a game. Drop --record.")
    source = (
        f"Rollcast's {config.agent.name.rpartition(':')[2]}, at {checkpoint.counters.steps} steps"
    )
    with ExitStack() as stack:
        envs, policy = _open_envs_and_policy(config, checkpoint, stack, config.testing.search)
        description = envs.description
        is_plain = not description.customized and description.stack == 1
        spec = gym.registry.get(description.name) if is_plain else None
        add = stack.enter_context(new_dataset(folder, description, spec, source))
        return play(envs, policy, config.testing, config.seed, "record", None, progress, add)


def _overrides(run: RunFolder, config: Config, settings: Settings) -> dict[str, Any]:
    """Return a test's settings that differ from the run's, except those recorded by name."""
    trained = flatten(run.read_config() | {"layout": LayoutConfig().model_dump()})
    tested = flatten(config.model_dump(mode="json"))
    have_fields = *keys_with(Trait.DEFINES_ENVIRONMENT), "testing.stochastic"
    return {
        key: value
        for key, value in tested.items()
        if (key in settings or key.startswith("testing.")) and not key.startswith(have_fields)
        if value != trained.get(key, value)
    }


def _cache_key(config: Config, checkpoint: Checkpoint) -> str:
    """Hash the weights, the installed code, and every section that a test may change."""
    sections = {key.partition(".")[0] for key in keys_with(Trait.MAY_CHANGE_IN_TEST)}
    weights = digest(*(array for _, array in sorted(checkpoint.weights.items())))
    tested = config.model_dump(include=sections)
    tested["weights"] = [checkpoint.counters.steps, weights]
    tested["release"] = release()
    tested["packages"] = sorted(
        {x.name for path in sys.path for x in Path(path).glob("*.dist-info")}
    )
    return hashlib.sha256(json.dumps(tested, sort_keys=True, default=str).encode()).hexdigest()


def _is_cacheable(config: Config) -> bool:
    """Return whether the cache key covers all that a test reads. Users' code may read anything."""
    environment = config.environment
    has_users_code = user_modules(config.agent.model_dump())
    if environment.is_elsewhere or config.layout.bitstream or has_users_code:
        return False
    texts = (x for x in flatten(environment.kwargs).values() if isinstance(x, str))
    names_a_file = any(map(os.path.exists, map(os.path.expanduser, texts)))
    return not names_a_file and code_of(environment.recipe).is_known


def _open_envs_and_policy(
    config: Config, checkpoint: Checkpoint, stack: ExitStack, search: int
) -> tuple[EvaluationEnvs, Policy]:
    envs = open_evaluation_envs(config.environment, checkpoint.description.name, stack, search > 0)
    agent, on_cpu = trained_agent(config, checkpoint, envs.description)
    padded = envs.description.with_max_set_size(agent.description.max_set_size)
    envs = envs._replace(description=padded)
    if search:
        return envs, searching_policy(agent, checkpoint.state, search, config.seed)
    return envs, _policy_on_device(config, checkpoint, agent, on_cpu)


def _policy_on_device(
    config: Config, checkpoint: Checkpoint, agent: Agent, on_cpu: Policy
) -> Policy:
    """Return the policy on the chosen device, timed and compared with the CPU's if on another."""
    layout = config.layout
    device = choose_checked_device(layout.inference, agent, False, binary=bool(layout.bitstream))
    if device == "cpu":
        return on_cpu
    backend = load_backend(device, learns=False, bitstream=layout.bitstream)
    policy = agent.policy(backend, weights_for(agent, checkpoint))
    return ComparedPolicy(policy, on_cpu, device, backend.times)


def _means(played: Sequence[EpisodeResult]) -> dict[str, Any]:
    columns: dict[str, list[float]] = {}
    for episode in played:
        for key, value in episode.info.items():
            if isinstance(value, float):
                columns.setdefault(key, []).append(value)
    return {
        "episodes": len(played),
        "mean_return": fmean(episode.total for episode in played),
        "metrics": {key: fmean(values) for key, values in sorted(columns.items())},
        "geometric_means": {
            key: geometric_mean(values) if min(values) > 0 else 0.0
            for key, values in columns.items()
            if key.endswith(_RATIO_SUFFIXES)
        },
    }
