"""Times a job's stages, by running its real environments, policy and learner for a moment."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from typing import Any, NamedTuple

import numpy as np
import psutil

from rollcast.accel.backend import Backend
from rollcast.accel.devices import load_backend
from rollcast.actors.collector import Collector, reset_group
from rollcast.agents.common.interface import Agent, Policy, Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.deploy.layout import EnvPartition
from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.client.links import Link
from rollcast.envserver.client.served_link import hold_for_one_group
from rollcast.envserver.local.tasks import match_task_sets
from rollcast.experiments.composer.forecast import Cost, StepCost
from rollcast.experiments.config.schema import Config
from rollcast.learner.collective import SingleRank
from rollcast.proto.addresses import Address
from rollcast.proto.connection import Waiting, wait_for
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.seeding import env_seeds, stream
from rollcast.runtime.stopwatch import Stopwatch

_TIME_EACH_FOR_S = 0.5


class StepTiming(NamedTuple):
    cost: StepCost
    env_seconds: float
    wire_seconds: float


class LearningTiming(NamedTuple):
    """The measurements of one rank's update for one round."""

    cost: Cost
    stage_seconds: dict[str, float]
    all_reduces: float
    """How many it would make, on average."""
    all_reduce_floats: int
    """The size of the largest."""


class StageTimer:
    """Times the stages for one partition of the environments, using a single group.

    Call `time_step` first: the other methods replay the steps that it records.
    """

    def __init__(self, config: Config, agent: Agent, partition: EnvPartition) -> None:
        self._config = config
        self._agent = agent
        self._partition = partition
        rank = Rank(load_backend(), SingleRank(), config.seed, partition.count)
        self._weights = agent.learner(rank).weights()
        self._policy = agent.policy(load_backend(), self._weights)
        self._rng = stream(config.seed, "timing")
        self._recorded_steps: list[Step] = []

    def time_step(self, server: Address | None) -> StepTiming:
        """Time a group's step with its inference on the CPU: on `server`, or inline if None."""
        stopwatch = Stopwatch("wire")
        with ExitStack() as stack:
            link = self._open_link(server, stopwatch, stack)
            seeds = env_seeds(self._partition.group_size, self._config.seed, "timing")
            self._first_carry = wait_for(reset_group(link, seeds, self._agent.description.stack))
            steps = self._collect_forever(link, stopwatch)
            cost, stages = _time_repeatedly(partial(next, steps), stopwatch)
        env_s = stages.get("served", 0) + stages.get("environment", 0)
        wire_s = max(0, cost.seconds - env_s - stages["inference"])
        if server is None:
            return StepTiming(StepCost(cost, cost.seconds, 0), env_s, wire_s)
        actor_s = stages["own cpu"]
        worker_s = max(env_s, cost.cpu_seconds - actor_s)
        return StepTiming(StepCost(cost, actor_s, worker_s), env_s, wire_s)

    def time_inference(self, backend: Backend) -> Cost:
        policy = self._agent.policy(backend, self._weights)
        link = _RecordedLink(self._recorded_steps)

        def act() -> None:
            wait_for(self._collector(link, policy, unroll=1).step())

        cost, _ = _time_repeatedly(act, Stopwatch())
        return cost

    def time_learning(self, backend: Backend, replay_backend: Backend | None) -> LearningTiming:
        """Time one rank's update, without its all-reduces, which are only counted."""
        partition = self._partition
        stopwatch = Stopwatch("learning")
        world = _CountingCollective(partition.ranks)
        envs = partition.count // partition.ranks
        rank = Rank(backend, world, self._config.seed, envs, replay_backend, stopwatch)
        learner = self._agent.learner(rank)
        rollout = self._recorded_rollout()
        rollouts = [replace(rollout, group=group) for group in partition.groups_of(0)]
        warmup_steps = getattr(self._agent.config, "warmup_steps", 0)
        rounds = 0

        def learn() -> None:
            nonlocal rounds
            learner.update(rollouts, warmup_steps + rounds * partition.count * len(rollout.reward))
            learner.weights()
            rounds += 1

        cost, stages = _time_repeatedly(learn, stopwatch)
        return LearningTiming(cost, stages, world.calls / rounds, world.max_floats)

    def _collect_forever(self, link: Link, stopwatch: Stopwatch) -> Iterator[None]:
        """Take a step for each `next`, as an actor would, and record the first rollout's steps."""
        unroll = self._agent.config.unroll
        carry = self._first_carry
        collector = Collector(link, self._policy, carry, unroll, self._rng, None, stopwatch)
        self._recorded_steps = []
        for taken in count(1):
            step = wait_for(collector.step())
            if taken <= unroll:
                self._recorded_steps.append(step)
            if taken % unroll == 0:
                # Finishing a rollout is part of the cost, though the results are not needed.
                collector.rollout(0, 0)
                collector.stats()
                carry = collector.carry()
                collector = Collector(link, self._policy, carry, unroll, self._rng, None, stopwatch)
            yield

    def _recorded_rollout(self) -> Rollout:
        unroll = self._agent.config.unroll
        collector = self._collector(_RecordedLink(self._recorded_steps), self._policy, unroll)
        for _ in range(unroll):
            wait_for(collector.step())
        return collector.rollout(0, 0)

    def _collector(self, link: Any, policy: Policy, unroll: int) -> Collector:
        return Collector(link, policy, self._first_carry, unroll, self._rng)

    def _open_link(self, server: Address | None, stopwatch: Stopwatch, stack: ExitStack) -> Link:
        environment = self._config.environment
        description = self._agent.description
        size = self._partition.group_size
        options = StepOptions(
            tasks=match_task_sets(self._config.training.tasks, description.task_sets)
        )
        link: Link
        if server is None:
            link = InlineLink(environment.recipe, size, options, 0, stopwatch)
        else:
            connect = hold_for_one_group(server, description, environment, stack)
            link = connect(size, options, stopwatch)
        return stack.enter_context(closing(link))


class _RecordedLink:
    """Repeats recorded steps, so that a slow simulator need not produce a whole rollout."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = cycle(steps)

    def step(self, action: Leaves, seq: int) -> Waiting[Step]:
        yield None
        return next(self._steps)


class _CountingCollective(SingleRank):
    """Stands in for several ranks, and counts what they would have exchanged."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.calls = 0
        self.max_floats = 1

    def average(self, flat: np.ndarray) -> None:
        self.calls += 1
        self.max_floats = max(self.max_floats, flat.size)

    def gather(self, array: np.ndarray, idle: Callable[[], None] | None = None) -> np.ndarray:
        return np.repeat(array[None], self.size, axis=0)


def _time_repeatedly(
    call: Callable[[], Any], stopwatch: Stopwatch
) -> tuple[Cost, dict[str, float]]:
    """Return the mean cost of a call after one to warm up, and its mean seconds in each stage.

    The extra stage `own cpu` is this process's CPU time, without its children's.
    """
    call()
    calls = 0
    all_cpu_before = _cpu_seconds_with_children()
    stopwatch.take()
    started = time.perf_counter()
    own_cpu_before = time.process_time()
    while (seconds := time.perf_counter() - started) < _TIME_EACH_FOR_S:
        call()
        calls += 1
    stages = stopwatch.take()["seconds"] | {"own cpu": time.process_time() - own_cpu_before}
    cost = Cost(seconds / calls, (_cpu_seconds_with_children() - all_cpu_before) / calls)
    return cost, {stage: total / calls for stage, total in stages.items()}


def _cpu_seconds_with_children() -> float:
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            times = child.cpu_times()
            total += times.user + times.system
    return total
