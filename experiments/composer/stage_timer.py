"""Times a job's primitives, by running its real environments, policy and learner for a moment."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import psutil

from rollcast.accel.backend import Backend
from rollcast.accel.devices import load_backend
from rollcast.actors.collector import Collector, reset_group
from rollcast.agents.interface import Agent, Policy, Rank
from rollcast.agents.rollout import Rollout
from rollcast.deploy.layout import EnvPartition
from rollcast.envserver.client.links import InlineLink, Link, hold_for_one_group
from rollcast.envserver.config import EnvironmentConfig
from rollcast.envserver.local.tasks import matching
from rollcast.experiments.composer.forecast import Cost, Stepping
from rollcast.experiments.config.schema import Config
from rollcast.learner.collective import SingleRank
from rollcast.proto.addresses import Address
from rollcast.proto.connection import Waiting, wait_for
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.seeding import env_seeds, stream
from rollcast.runtime.stopwatch import Stopwatch

_FOR_S = 0.5
"""How long each primitive is repeated."""


def _cpu_seconds() -> float:
    """Of this process and all below it."""
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total


def _repeated(call: Callable[[], Any], stopwatch: Stopwatch) -> tuple[Cost, dict[str, float]]:
    """Return the mean cost of a call after the first, and its stages."""
    call()
    calls = 0
    cpu = _cpu_seconds()
    stopwatch.take()
    started = time.perf_counter()
    own = time.process_time()
    while (seconds := time.perf_counter() - started) < _FOR_S:
        call()
        calls += 1
    stages = stopwatch.take()["seconds"] | {"own cpu": time.process_time() - own}
    cost = Cost(seconds / calls, (_cpu_seconds() - cpu) / calls)
    return cost, {stage: total / calls for stage, total in stages.items()}


class _Recording:
    """Gives the same steps again, so that a slow simulator need not make a whole rollout."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = cycle(steps)

    def step(self, action: Leaves, seq: int) -> Waiting[Step]:
        yield None
        return next(self._steps)


class _OneOf(SingleRank):
    """Stands in for several ranks, and counts what they would have exchanged."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.calls = 0
        self.floats = 1

    def average(self, flat: np.ndarray) -> None:
        self.calls = self.calls + 1
        self.floats = max(self.floats, flat.size)

    def gather(self, array: np.ndarray, idle: Callable[[], None] | None = None) -> np.ndarray:
        return np.repeat(array[None], self.size, axis=0)


class Learning(NamedTuple):
    """One rank's, for a round."""

    cost: Cost
    stages: dict[str, float]
    all_reduces: float
    floats: int


class StageTimer:
    """One group of one size. `stepping` comes first, and the rest reuse what it saw."""

    def __init__(self, config: Config, agent: Agent, sizes: EnvPartition) -> None:
        self._config = config
        self._agent = agent
        self._sizes = sizes
        self._weights = agent.learner(
            Rank(load_backend(), SingleRank(), config.seed, sizes.count)
        ).weights()
        self._policy = agent.policy(load_backend(), self._weights)
        self._rng = stream(config.seed, "timing")
        self._steps: list[Step] = []

    def stepping(self, server: Address | None) -> tuple[Stepping, dict[str, float]]:
        """Through a server, or else inline."""
        stopwatch = Stopwatch("wire")
        size = self._sizes.group_size
        with ExitStack() as stack:
            link = self._link(self._config.environment, server, stopwatch, stack)
            seeds = env_seeds(size, self._config.seed, "timing")
            depth = self._agent.description.stack
            carry = self._start = wait_for(reset_group(link, seeds, depth))
            unroll = self._agent.config.unroll
            steps = list[Step]()
            collector = Collector(link, self._policy, carry, unroll, self._rng, None, stopwatch)
            taken = 0

            def step() -> None:
                nonlocal collector, taken
                if len(steps) < unroll:
                    steps.append(wait_for(collector.step()))
                else:
                    wait_for(collector.step())
                if (taken := taken + 1) % unroll == 0:
                    collector.rollout(0, 0), collector.notes()
                    collector = Collector(
                        link, self._policy, collector.carry(), unroll, self._rng, None, stopwatch
                    )

            cost, stages = _repeated(step, stopwatch)
        self._steps = steps
        env_s = stages.get("served", 0) + stages.get("environment", 0)
        parts = {"env step": env_s, "wire": max(0, cost.seconds - env_s - stages["inference"])}
        if server is None:
            return Stepping(cost, cost.seconds, 0), parts
        return Stepping(
            cost, stages["own cpu"], max(env_s, cost.cpu_seconds - stages["own cpu"])
        ), parts

    def inference(self, backend: Backend) -> Cost:
        policy = self._agent.policy(backend, self._weights)
        recording = _Recording(self._steps)
        return _repeated(
            lambda: wait_for(self._collector(recording, policy, 1).step()), Stopwatch()
        )[0]

    def learning(self, backend: Backend, replay: Backend | None) -> Learning:
        sizes = self._sizes
        stopwatch = Stopwatch("learning")
        world = _OneOf(self._sizes.ranks)
        rank = Rank(
            backend, world, self._config.seed, sizes.count // sizes.ranks, replay, stopwatch
        )
        learner = self._agent.learner(rank)
        rollout = self._rollout()
        rollouts = [replace(rollout, group=group) for group in sizes.groups_of(0)]
        warm = getattr(self._agent.config, "warmup_steps", 0)
        rounds = 0

        def learn() -> None:
            nonlocal rounds
            learner.update(rollouts, warm + rounds * sizes.count * len(rollout.reward))
            learner.weights()
            rounds += 1

        return Learning(*_repeated(learn, stopwatch), world.calls / rounds, world.floats)

    def _rollout(self) -> Rollout:
        collector = self._collector(
            _Recording(self._steps), self._policy, self._agent.config.unroll
        )
        for _ in range(self._agent.config.unroll):
            wait_for(collector.step())
        return collector.rollout(0, 0)

    def _collector(self, link: Any, policy: Policy, unroll: int) -> Collector:
        return Collector(link, policy, self._start, unroll, self._rng)

    def _link(
        self,
        environment: EnvironmentConfig,
        server: Address | None,
        stopwatch: Stopwatch,
        stack: ExitStack,
    ) -> Link:
        description = self._agent.description
        size = self._sizes.group_size
        step_options = StepOptions(
            tasks=matching(self._config.training.tasks, description.task_sets)
        )
        if server is None:
            return stack.enter_context(
                closing(InlineLink(environment.recipe, size, step_options, 0, stopwatch))
            )
        link = hold_for_one_group(server, description, environment, stack)(
            size, step_options, stopwatch
        )
        return stack.enter_context(closing(link))
