"""Plays a fixed number of episodes with a policy, here or through an env server."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rollcast.actors.collector import Collector, reset_group
from rollcast.agents.common.interface import Policy
from rollcast.agents.data.datasets import Episode
from rollcast.deploy.standalone_servers import StandaloneServers
from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.client.links import Link
from rollcast.envserver.client.served_link import hold_for_one_group
from rollcast.envserver.client.servers import UnreachableError, query_servers
from rollcast.envserver.config import EnvironmentConfig, check_normalizers
from rollcast.envserver.local.factory import describe
from rollcast.envserver.local.tasks import match_task_sets
from rollcast.experiments.evaluation.recording import RecordingPolicy
from rollcast.learner.config import EpisodesConfig
from rollcast.proto.addresses import ipc_folder
from rollcast.proto.connection import Waiting, wait_for
from rollcast.proto.description import REWARD_LEAF, Description
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.global_generators import preserved_global_generators
from rollcast.runtime.lifeline import inherited_scratch
from rollcast.runtime.seeding import env_seeds, stream

log = logging.getLogger(__name__)
_MOST_ENVS = 10
_WARN_AFTER_STEPS = 10_000

Progress = Callable[[int, int, int], None]
"""Called after each step with the episodes done, the episodes wanted and the steps so far."""


class EvaluationEnvs(NamedTuple):
    """Where episodes can be played. `open` makes a group of up to `capacity` environments."""

    description: Description
    capacity: int
    open: Callable[[int, StepOptions], Link]


@dataclass(frozen=True)
class EpisodeResult:
    total: float
    length: int
    info: dict[str, float | str]
    """The numbers and texts in the `info` of the episode's last step."""
    player_returns: list[float]
    """Each player's return, in a game."""
    task_set: str


def open_evaluation_envs(
    environment: EnvironmentConfig, trained_on: str, stack: ExitStack, searched: bool = False
) -> EvaluationEnvs:
    most = min(environment.count or _MOST_ENVS, _MOST_ENVS)
    addresses = environment.addresses[:1]
    if searched and (addresses or environment.python):
        raise RollcastError(
            "A search copies the environment, so this process must make it. Name it with "
            "environment.id=ID, and leave environment.servers and environment.python out."
        )
    if environment.python and not addresses:
        scratch = stack.enter_context(ipc_folder(inherited_scratch()))
        foreign = stack.enter_context(
            closing(StandaloneServers(environment, most, 1, scratch, None))
        )
        foreign.wait(environment.step_timeout_s)
        addresses = foreign.addresses
    if not addresses:

        def inline(size: int, options: StepOptions) -> Link:
            options = options._replace(recovery_steps=environment.recovery_steps * searched)
            return InlineLink(environment.recipe, size, options, seeded=True, searched=searched)

        description = describe(replace(environment.recipe, batch=most))
        check_normalizers(environment, description)
        return EvaluationEnvs(description, most, inline)
    try:
        (server,) = query_servers(addresses, environment.patience_s)
    except UnreachableError as error:
        raise RollcastError(
            f"{error} To test without a server, name the environment with environment.id=ID; "
            f"the run's server called it {trained_on!r}."
        ) from None
    check_normalizers(environment, server.description)
    link = hold_for_one_group(server.address, server.description, environment, stack)
    return EvaluationEnvs(server.description, min(most, server.capacity), link)


def schedule(wanted: EpisodesConfig, sets: dict[str, int]) -> list[tuple[str, int]]:
    """Return each episode's task set, and its task's index among the tasks of all those sets."""
    if not wanted.tasks:
        return [("", 0)] * wanted.episodes
    episodes = []
    first = 0
    for name in match_task_sets(wanted.tasks, sets):
        size = sets[str(name)] if sets else 1
        for place in range(first, first + min(size, wanted.max_tasks or size)):
            episodes += [(str(name), place)] * wanted.episodes_per_task
        first += size
    if not episodes:
        raise RollcastError(f"There is no task in {wanted.tasks}. Name a set that has some.")
    return episodes


def play(
    envs: EvaluationEnvs,
    policy: Policy,
    wanted: EpisodesConfig,
    seed: int,
    purpose: str,
    show: Callable[[np.ndarray], None] | None = None,
    progress: Progress | None = None,
    keep: Callable[[Episode], None] | None = None,
) -> list[EpisodeResult]:
    """Play the wanted episodes, or just one if `show` is given to receive its pictures.

    Each environment plays a fixed number. Taking the first to end would favour short episodes.
    `keep` is given every step of each, with the environment's own rewards and endings.
    """
    sets = envs.description.task_sets
    episodes = schedule(wanted, sets)[: 1 if show else None]
    # The fewest environments that need no extra turn, since finished ones are still stepped.
    size = math.ceil(len(episodes) / math.ceil(len(episodes) / envs.capacity))
    if is_batched := bool(envs.description.batch and not wanted.tasks):  # it is made already
        size = envs.description.batch
    turns = [[place for _, place in episodes[env::size]] for env in range(size)]
    tasks = match_task_sets(wanted.tasks, sets)
    step_options = StepOptions(infos=True, tasks=tasks, turns=turns) if tasks else StepOptions()
    step_options = step_options._replace(
        raw=bool(keep),
        idle_steps=is_batched and not keep,
        max_set_size=envs.description.max_set_size,
    )
    rng = stream(seed, purpose, 0) if wanted.stochastic else None
    with preserved_global_generators(), closing(envs.open(size, step_options)) as link:
        seeds = env_seeds(size, seed, purpose)
        quotas = list(map(len, turns))
        policy = RecordingPolicy(policy, quotas, keep) if keep else policy
        ends = wait_for(_play(link, policy, seeds, envs.description, quotas, rng, show, progress))
    return [EpisodeResult(*ends[n % size][n // size], name) for n, (name, _) in enumerate(episodes)]


def _play(
    link: Link,
    policy: Policy,
    seeds: Sequence[int],
    description: Description,
    quotas: list[int],
    rng: np.random.Generator | None,
    show: Callable[[np.ndarray], None] | None,
    progress: Progress | None,
) -> Waiting[list[list[tuple[float, int, Any, Any]]]]:
    ends: list[list[tuple[float, int, Any, Any]]] = [[] for _ in seeds]
    carry = yield from reset_group(link, seeds, description.stack)
    returns = np.zeros((len(seeds), len(description.players)))
    least_exploring = np.ones(len(seeds))
    while any(len(own) < quota for own, quota in zip(ends, quotas, strict=True)):
        if show:
            for picture in (yield from link.render_frames()):
                show(picture)
        collector = Collector(link, policy, carry, 1, rng, least_exploring)
        step = yield from collector.step()
        carry = collector.carry()
        if isinstance(policy, RecordingPolicy):
            policy.see(step)
        if carry.seq == _WARN_AFTER_STEPS and not any(ends):
            log.warning(
                "No episode has ended in %d steps. If none ever does, stop this and give "
                "environment.max_episode_steps.",
                carry.seq,
            )
        if description.roles:
            returns += _rewards_by_player(step)
        for env, total, length in step.episodes:
            whole = step.infos[env] if step.infos else {}
            info: dict[str, Any] = {key: x for key, x in whole.items() if isinstance(x, str)}
            info |= {key: float(x[env]) for key, x in step.info.items() if np.isfinite(x[env])}
            ends[env].append((total, length, info, returns[env].tolist()))
            returns[env] = 0
        if progress:
            progress(sum(map(min, map(len, ends), quotas)), sum(quotas), carry.seq * len(seeds))
    return ends


def _rewards_by_player(step: Step) -> np.ndarray:
    rewards = step.observation[REWARD_LEAF].copy()
    if step.final_observation:
        rewards[step.terminated | step.truncated] = step.final_observation[REWARD_LEAF]
    return rewards
