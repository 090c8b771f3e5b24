"""Plays a run's last checkpoint, taking the policy's best action at every step."""

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from rollcast.accel.devices import choose_device, load_backend
from rollcast.accel.network import Network
from rollcast.actors.collector import Collector, begin
from rollcast.agents.interface import Policy
from rollcast.agents.registry import make_agent
from rollcast.deploy.placement import network_of
from rollcast.envserver.client import Holds, UnreachableError, survey
from rollcast.envserver.config import EnvironmentConfig
from rollcast.envserver.links import InlineLink, Link, ServedLink
from rollcast.envserver.making import describe
from rollcast.experiments.comparing import Compared
from rollcast.experiments.config import Config, validate
from rollcast.experiments.overrides import Settings, apply
from rollcast.experiments.presets import compose
from rollcast.experiments.resuming import check_fits
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint
from rollcast.proto.connection import Waiting, wait_for
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import env_seeds

_MOST_ENVS = 10
_TESTABLE = (
    "environment",
    "testing",
    "seed",
    "layout.inference",
    "layout.bitstream",
    "agent.name",
    "agent.network",
)


@dataclass(frozen=True)
class Played:
    total: float
    length: int
    info: dict[str, float]


def evaluate(run: RunFolder, settings: Settings) -> dict[str, Any]:
    """Return the contents of `test-results.json`."""
    config, checkpoint = _test_config(run, settings), run.last_checkpoint()
    episodes = config.testing.episodes
    with ExitStack() as stack:
        # As few as need no more turns, since those that have played their share are stepped too.
        turns = math.ceil(episodes / min(config.environment.count or _MOST_ENVS, _MOST_ENVS))
        size = math.ceil(episodes / turns)
        link, description, size = _open(config.environment, checkpoint, size, stack)
        policy, seeds = (
            _policy(config, checkpoint, description),
            env_seeds(size, config.seed, "test"),
        )
        played = wait_for(_play(link, policy, seeds, description.stack, episodes))
    keys = sorted({key for episode in played for key in episode.info})
    return {
        "environment": description.name,
        "checkpoint_steps": checkpoint.tally.steps,
        "mean_return": fmean(episode.total for episode in played),
        "returns": [episode.total for episode in played],
        "lengths": [episode.length for episode in played],
        "metrics": {key: fmean(e.info[key] for e in played if key in e.info) for key in keys},
    } | ({"inference": policy.results()} if isinstance(policy, Compared) else {})


def film(run: RunFolder, settings: Settings, file: str) -> Played:
    """Play one more episode into a video. It is scalar, as some native vectors cannot render."""
    from rollcast.viewer.video import Video  # it loads the encoder

    config = _test_config(run, settings | {"environment.vectorize": "scalar"})
    checkpoint = run.last_checkpoint()
    with ExitStack() as stack:
        link, description, _ = _open(config.environment, checkpoint, 1, stack)
        policy, seeds = _policy(config, checkpoint, description), env_seeds(1, config.seed, "film")
        video = stack.enter_context(closing(Video(file, description.fps)))
        return wait_for(_play(link, policy, seeds, description.stack, 1, video.add))[0]


def acting_network(run: RunFolder) -> Network:
    settings = validate(run.read_config()).agent.model_dump()
    return network_of(make_agent(settings, run.last_checkpoint().description))


def _policy(config: Config, checkpoint: Checkpoint, description: Description) -> Policy:
    check_fits(checkpoint, description)
    layout, weights = config.layout, checkpoint.weights
    agent = make_agent(config.agent.model_dump(), checkpoint.description)
    device = choose_device(layout.inference, agent.heavy, binary=bool(layout.bitstream))
    try:
        on_cpu = agent.policy(load_backend(), weights)
        if device == "cpu":
            return on_cpu
        backend = load_backend(device, learns=False, bitstream=layout.bitstream)
        return Compared(agent.policy(backend, weights), on_cpu, device, backend.times)
    except (KeyError, ValueError) as error:
        raise RollcastError(
            f"{checkpoint.path} does not fit the run's agent: {error}. Restore the `agent` "
            "section of config.yaml, and any code that it names, to what they were in training."
        ) from None


def _test_config(run: RunFolder, settings: Settings) -> Config:
    saved, settings = run.read_config(), dict(settings)
    saved.pop("layout", None)  # this machine need not have the run's devices
    if isinstance(settings.get("environment"), str):
        preset = compose({"environment": settings.pop("environment")})
        saved |= preset.model_dump(include={"environment", "testing"})
    config = validate(apply([saved], settings))
    for key in settings:
        if not any(key == known or key.startswith(f"{known}.") for known in _TESTABLE):
            raise RollcastError(f"{key} cannot change in a test. Only {', '.join(_TESTABLE)} can.")
    if config.environment.id and "environment.servers" not in settings:
        # The run's servers may be long gone, and this machine can make the environment.
        return validate(apply([saved], settings | {"environment.servers": []}))
    return config


def _open(
    environment: EnvironmentConfig, checkpoint: Checkpoint, size: int, stack: ExitStack
) -> tuple[Link, Description, int]:
    if not environment.servers:
        description = describe(environment.recipe)
        return stack.enter_context(closing(InlineLink(environment.recipe, size))), description, size
    run, timeout_s = secrets.token_hex(8), environment.patience_s
    try:
        (offer,) = survey(environment.addresses[:1], timeout_s)
    except UnreachableError as error:
        raise RollcastError(
            f"{error} To test without a server, name the environment with environment.id=ID; "
            f"the run's server called it {checkpoint.description.name!r}."
        ) from None
    stack.enter_context(closing(Holds([offer.address], run, timeout_s)))
    link = ServedLink(
        server=offer.address,
        description=offer.description,
        run=run,
        group=0,
        epoch=0,
        size=min(size, offer.capacity),
        connect_timeout_s=timeout_s,
        step_timeout_s=environment.step_timeout_s,
    )
    return stack.enter_context(closing(link)), offer.description, link.size


def _play(
    link: Link,
    policy: Policy,
    seeds: Sequence[int],
    stack: int,
    episodes: int,
    show: Callable[[np.ndarray], None] | None = None,
) -> Waiting[list[Played]]:
    """Each environment plays a fixed quota. The first episodes to end would be the short ones."""
    quotas = np.bincount(np.arange(episodes) % len(seeds))
    played: list[Played] = []
    carry = yield from begin(link, seeds, stack)
    while quotas.any():
        if show:
            for picture in (yield from link.film()):
                show(picture)
        collector = Collector(link, policy, carry, unroll=1, rng=None)
        step = yield from collector.step()
        carry = collector.carry()
        for env, total, length in step.episodes:
            if quotas[env]:
                quotas[env] -= 1
                info = {key: float(x[env]) for key, x in step.info.items() if np.isfinite(x[env])}
                played.append(Played(total, length, info))
    return played
