"""Times a job's stages, by running its real environments, policy and learner for a moment."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import psutil

from rollcast.accel.backend import Backend
from rollcast.accel.devices import load_backend
from rollcast.actors.collector import Collector, reset_group
from rollcast.actors.messages import Carry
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
    """The mean number of all-reduces in an update."""
    all_reduce_floats: int
    """The number of floats in the largest all-reduce."""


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
        self._policy = agent.rollout_policy(load_backend(), self._weights)
        self._rng = stream(config.seed, "timing")
        self._recorded_steps: list[Step] = []

    def time_step(self, server: Address | None) -> StepTiming:
        """Time a group's step with its inference on the CPU: on `server`, or inline if None."""
        stopwatch = Stopwatch("wire")
        with ExitStack() as stack:
            link = self._open_link(server, stopwatch, stack)
            seeds = env_seeds(self._partition.group_size, self._config.seed, "timing")
            self._first_carry = wait_for(reset_group(link, seeds, self._agent.description.stack))
            self._recorded_steps = []
            steps = self._collect_forever(link, self._policy, stopwatch)
            if server is None and self._agent.description.compiled:
                cost, stages = self._time_whole_rollouts(link, steps, stopwatch)
            else:
                cost, stages = _time_repeatedly(partial(next, steps), stopwatch)
        env_s = stages.get("served", 0) + stages.get("environment", 0)
        wire_s = max(0, cost.seconds - env_s - stages["inference"])
        if server is None:
            return StepTiming(StepCost(cost, cost.seconds, 0), env_s, wire_s)
        actor_s = stages["own cpu"]
        worker_s = max(env_s, cost.cpu_seconds - actor_s)
        return StepTiming(StepCost(cost, actor_s, worker_s), env_s, wire_s)

    def time_inference(self, backend: Backend) -> Cost:
        policy = self._agent.rollout_policy(backend, self._weights)
        steps = self._collect_forever(_RecordedLink(self._recorded_steps), policy, Stopwatch())
        cost, _ = _time_repeatedly(partial(next, steps), Stopwatch())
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

    def _collect_forever(self, link: Any, policy: Policy, stopwatch: Stopwatch) -> Iterator[None]:
        """Take a step for each `next`, as an actor would. Record steps, up to a rollout of them."""
        unroll = self._agent.config.unroll
        carry = self._first_carry
        while True:
            collector = self._collector(link, policy, carry, stopwatch)
            for _ in range(unroll):
                step = wait_for(collector.step())
                if len(self._recorded_steps) < unroll and not isinstance(link, _RecordedLink):
                    self._recorded_steps.append(step)
                yield
            carry = _finish(collector)

    def _time_whole_rollouts(
        self, link: Link, steps: Iterator[None], stopwatch: Stopwatch
    ) -> tuple[Cost, dict[str, float]]:
        """Return the cost and stages of one step, for an actor that takes a rollout in one call."""
        unroll = self._agent.config.unroll
        for _ in range(unroll):  # to record them
            next(steps)

        def collect() -> None:
            collector = self._collector(link, self._policy, self._first_carry, stopwatch)
            wait_for(collector.collect())
            _finish(collector)

        cost, stages = _time_repeatedly(collect, stopwatch)
        cost = Cost(cost.seconds / unroll, cost.cpu_seconds / unroll)
        return cost, {stage: seconds / unroll for stage, seconds in stages.items()}

    def _recorded_rollout(self) -> Rollout:
        link = _RecordedLink(self._recorded_steps)
        collector = self._collector(link, self._policy, self._first_carry, Stopwatch())
        wait_for(collector.collect())
        return collector.rollout(0, 0)

    def _collector(
        self, link: Any, policy: Policy, carry: Carry, stopwatch: Stopwatch
    ) -> Collector:
        from rollcast.actors.compiled_collector import make_collector  # it loads kernels

        unroll = self._agent.config.unroll
        return make_collector(link, policy, carry, unroll, self._rng, None, stopwatch)

    def _open_link(self, server: Address | None, stopwatch: Stopwatch, stack: ExitStack) -> Link:
        environment = self._config.environment
        description = self._agent.description
        size = self._partition.group_size
        options = StepOptions(
            tasks=match_task_sets(self._config.training.tasks, description.task_sets),
            max_set_size=description.max_set_size,
        )
        link: Link
        if server is None:
            link = InlineLink(environment.recipe, size, options, 0, stopwatch)
        else:
            connect = hold_for_one_group(server, description, environment, stack)
            link = connect(size, options, stopwatch)
        return stack.enter_context(closing(link))


def _finish(collector: Collector) -> Carry:
    """Finish a rollout so that this work is timed too, and return its carry."""
    collector.rollout(0, 0)
    collector.stats()
    return collector.carry()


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
