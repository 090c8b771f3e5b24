"""Tests a run's checkpoint, and keeps the result until the checkpoint or the settings change."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from statistics import fmean, geometric_mean
from typing import Any

from rollcast.accel.devices import choose_device, load_backend
from rollcast.agents.interface import Agent, Policy
from rollcast.agents.registry import make_agent
from rollcast.experiments.config.files import expand
from rollcast.experiments.config.overrides import Settings, apply
from rollcast.experiments.config.presets import make_config
from rollcast.experiments.config.schema import Config, validate
from rollcast.experiments.evaluation.device_comparison import ComparedPolicy
from rollcast.experiments.evaluation.episodes import (
    EpisodeResult,
    EvaluationEnvs,
    Progress,
    open_evaluation_envs,
    play,
)
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint, digest
from rollcast.learner.config import EpisodesConfig
from rollcast.learner.restore import check_fits
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import read_json

RESULTS = "test-results.json"
_TESTABLE = (
    "environment",
    "testing",
    "seed",
    "layout.inference",
    "layout.bitstream",
    "agent.name",
    "agent.network",
)
MAKE_THE_ENVIRONMENT = {"id", "kwargs", "wrappers", "max_episode_steps"}
_RATIOS = "_reduction", "_ratio"


def evaluate(
    run: RunFolder,
    settings: Settings,
    which: str | None = None,
    again: bool = False,
    progress: Progress | None = None,
) -> tuple[dict[str, Any], bool]:
    """Return the contents of `test-results.json`, and whether they were there already."""
    config = config_to_test(run, settings)
    checkpoint = run.checkpoint(which)
    tested = config.model_dump(include={"seed", "environment", "agent", "testing", "layout"})
    tested["weights"] = [
        checkpoint.counters.steps,
        digest(*(x for _, x in sorted(checkpoint.weights.items()))),
    ]
    key = hashlib.sha256(json.dumps(tested, sort_keys=True, default=str).encode()).hexdigest()
    # A server may serve something else by now, and a bitstream may have been built again.
    keeps = not (again or config.environment.servers or config.layout.bitstream)
    keeps &= not config.environment.kwargs.get("folder")  # nor are a user's programs in the key
    if keeps and (kept := read_json(run.path / RESULTS)) and kept.get("key") == key:
        return kept, True
    results = score(config, checkpoint, config.testing, "test", progress) | {"key": key}
    results["environment_settings"] = config.environment.model_dump(
        mode="json", include=MAKE_THE_ENVIRONMENT
    )
    results["stochastic"] = config.testing.stochastic
    run.write_result(RESULTS, results)
    return results, False


def score(
    config: Config,
    checkpoint: Checkpoint,
    wanted: EpisodesConfig,
    purpose: str,
    progress: Progress | None = None,
) -> dict[str, Any]:
    with ExitStack() as stack:
        envs, policy = _staged(config, checkpoint, stack)
        played = play(envs, policy, wanted, config.seed, purpose, progress=progress)
    results = {
        "environment": envs.description.name,
        "checkpoint_steps": checkpoint.counters.steps,
        **_means(played),
        "returns": [episode.total for episode in played],
        "lengths": [episode.length for episode in played],
    }
    if wanted.tasks:
        names = dict.fromkeys(episode.task_set for episode in played)
        results["sets"] = {n: _means([e for e in played if e.task_set == n]) for n in names}
        results["tasks"] = [{"set": e.task_set, "return": e.total, "info": e.info} for e in played]
    return results | ({"inference": policy.results()} if isinstance(policy, ComparedPolicy) else {})


def film(run: RunFolder, settings: Settings, which: str | None, file: str) -> EpisodeResult:
    """Play one more episode into a video. It is scalar, as some native vectors cannot render."""
    from rollcast.viewer.video import Video  # it loads the encoder

    config = config_to_test(run, settings | {"environment.vectorize": "scalar"})
    checkpoint = run.checkpoint(which)
    with ExitStack() as stack:
        envs, policy = _staged(config, checkpoint, stack)
        video = stack.enter_context(closing(Video(file, envs.description.fps)))
        return play(envs, policy, config.testing, config.seed, "film", video.add)[0]


def config_to_test(run: RunFolder, settings: Settings) -> Config:
    saved = run.read_config()
    settings = expand(settings)
    saved.pop("layout", None)  # this machine need not have the run's devices
    if isinstance(settings.get("environment"), str):
        preset = make_config({"environment": settings.pop("environment")})
        saved |= preset.model_dump(include={"environment", "testing"})
    config = validate(apply([saved], settings))
    for key in settings:
        if not any(key == known or key.startswith(f"{known}.") for known in _TESTABLE):
            raise RollcastError(f"{key} cannot change in a test. Only {', '.join(_TESTABLE)} can.")
    if config.environment.id and "environment.servers" not in settings:
        # The run's servers may be long gone, and this machine can make the environment.
        return validate(apply([saved], settings | {"environment.servers": []}))
    return config


def trained_agent(config: Config, checkpoint: Checkpoint) -> tuple[Agent, Policy]:
    """Return it with its policy on the CPU."""
    agent = make_agent(config.agent.model_dump(), checkpoint.description)
    try:
        return agent, agent.policy(load_backend(), checkpoint.weights)
    except (KeyError, ValueError) as error:
        raise RollcastError(
            f"{checkpoint.path} does not fit the run's agent: {error}. Restore the `agent` "
            "section of config.yaml, and any code that it names, to what they were in training."
        ) from None


def _staged(
    config: Config, checkpoint: Checkpoint, stack: ExitStack
) -> tuple[EvaluationEnvs, Policy]:
    envs = open_evaluation_envs(config.environment, checkpoint.description.name, stack)
    check_fits(checkpoint, envs.description)
    return envs, _policy(config, checkpoint)


def _policy(config: Config, checkpoint: Checkpoint) -> Policy:
    layout = config.layout
    agent, on_cpu = trained_agent(config, checkpoint)
    device = choose_device(layout.inference, agent.heavy, binary=bool(layout.bitstream))
    if device == "cpu":
        return on_cpu
    backend = load_backend(device, learns=False, bitstream=layout.bitstream)
    return ComparedPolicy(agent.policy(backend, checkpoint.weights), on_cpu, device, backend.times)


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
            if key.endswith(_RATIOS)
        },
    }
