"""Turns each credit into a rollout, or into a report of the fault that prevented it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from rollcast.accel.backend import Backend, DeviceError
from rollcast.actors.collector import Collector, reset_group
from rollcast.actors.history import Played, Record, checksum_of
from rollcast.actors.job import Job, agent_code
from rollcast.actors.messages import Carry, Credit, RolloutResult
from rollcast.actors.recovery import SnapshotTimer, recover
from rollcast.agents.bases.registry import make_agent, make_recorded_agent, with_trusted_code
from rollcast.agents.common.interface import NamedArrays, Policy
from rollcast.agents.common.rollout import without_idle_steps
from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.client.links import Link
from rollcast.envserver.client.served_link import ServedLink
from rollcast.envserver.client.servers import UnreachableError
from rollcast.envserver.models.model import SearchError
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.snapshots import Snapshot
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, unprefixed
from rollcast.proto.connection import NoReplyError, Waiting
from rollcast.proto.description import Description
from rollcast.proto.sets import RAISE_THE_LIMIT
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import IDLE_KEY
from rollcast.runtime.config import updated
from rollcast.runtime.errors import explain
from rollcast.runtime.imports.sources import first_change
from rollcast.runtime.ownership import owns_process
from rollcast.runtime.seeding import env_seeds, stream
from rollcast.runtime.stopwatch import Stopwatch

_LINK_FAULTS: dict[type, str] = {UnreachableError: "unreachable", NoReplyError: "lost"}


@dataclass
class _Version:
    """One version of the weights, and the policy last made from them with `settings`."""

    weights: NamedArrays
    settings: dict[str, Any] | None = None
    policy: Policy | None = None


class _End(NamedTuple):
    """A group's state after its latest rollout."""

    epoch: int
    next_index: int
    carry: Carry
    unsaved_steps: int


class RolloutWorker:
    """Collects one rollout for each credit.

    It caches policies by version, and env links by group and epoch. Another actor can take over a
    served group. Inline environments live here, even while a guest steps them, and are made again
    if this actor is lost.
    """

    def __init__(
        self,
        job: Job,
        backend: Backend,
        inline: Recipe | None,
        trusted: Sequence[str],
        supervised: bool = True,
    ) -> None:
        """`inline` is the environment to make in this process, or None to use the job's servers.

        `trusted` names the user's modules that this actor may import. If `supervised`, an inline
        step that overruns its time-out ends the process, so that the rank can replace it.
        """
        settings = job.agent if job.is_recorded else with_trusted_code(job.agent, trusted)
        self.job = job
        self._backend = backend
        self._inline = inline
        self._watchdog_s = job.step_timeout_s if supervised else 0.0
        self.stopwatch = Stopwatch("wire", job.tracing)
        self._device_s = dict(backend.times)
        self._cpu_s = time.process_time()
        self._description = Description.from_data(job.description)
        make = make_recorded_agent if job.is_recorded else make_agent
        self._agent = make(settings, self._description)
        self._code_change = first_change(job.code, agent_code(settings)) if job.code else ""
        hindsight: tuple[Any, ...] = ()
        if "hindsight_goals" in job.agent and job.agent.get("hindsight"):
            hindsight = job.agent["hindsight"], job.agent["hindsight_goals"]
        needs_whole_episodes = bool(hindsight) or "episodes_per_update" in job.agent
        self._step_options = StepOptions(
            tasks=job.tasks,
            infos=bool(hindsight),
            hindsight=hindsight,
            recovery_steps=job.recovery_steps,
            max_set_size=self._agent.description.max_set_size,
            idle_steps=bool(self._agent.description.batch) and not needs_whole_episodes,
        )
        self._versions: dict[int, _Version] = {}
        self._links: dict[int, tuple[int, Link]] = {}
        self._queued: dict[tuple[int, int], list[tuple[Credit, Policy]]] = {}
        """The credits that wait for a rollout that is under way, by its group and epoch."""
        self._ends: dict[int, _End] = {}
        self._snapshot_timers: dict[int, SnapshotTimer] = {}

    def collect(self, message: Message, tell_rank: Callable[[Message], None]) -> Waiting[Message]:
        """Start on a credit. The generator ends with a `rollout`, `fault` or `mismatch` message.

        `tell_rank` is given a `recovered` message, if the credit has a history to go through first.
        """
        credit = Credit.from_message(message)
        oldest = message.field("oldest_version", int)
        self._versions = {n: version for n, version in self._versions.items() if n >= oldest}
        if credit.version not in self._versions:
            self._versions[credit.version] = _Version(unprefixed("weights", message.arrays))
        return self._rollouts(credit, self._policy(credit), tell_rank)

    def inline_links(self) -> dict[int, tuple[int, InlineLink]]:
        """Return the epoch and the link of each group that has been reset in this process."""
        return {
            group: (epoch, link)
            for group, (epoch, link) in self._links.items()
            if isinstance(link, InlineLink) and link.seq >= 0
        }

    def epoch_of(self, group: int) -> int:
        """Return the epoch of the group's link, or -1 if it has none."""
        return self._links[group][0] if group in self._links else -1

    def close(self) -> None:
        for group in list(self._links):
            self.close_link(group)

    def _policy(self, credit: Credit) -> Policy:
        version = self._versions[credit.version]
        if version.policy is None or version.settings != credit.agent_settings:
            agent = self._agent
            # Rollouts that are under way keep their own settings.
            if credit.agent_settings and not self.job.is_recorded:
                agent = copy(agent)
                agent.config = updated(agent.config, **credit.agent_settings)
            with self.stopwatch("weight delivery"):
                version.policy = agent.rollout_policy(self._backend, version.weights)
            version.settings = credit.agent_settings
        return version.policy

    def _rollouts(
        self, credit: Credit, policy: Policy, tell_rank: Callable[[Message], None]
    ) -> Waiting[Message]:
        """Collect for this credit and any sent ahead meanwhile. If the group is busy, queue it."""
        key = credit.group, credit.epoch
        if key in self._queued:
            self._queued[key].append((credit, policy))
            return Message("alive")
        queue = self._queued[key] = [(credit, policy)]
        try:
            while True:
                credit, policy = queue.pop(0)
                if credit.follows:
                    end = self._ends.get(credit.group)
                    if not end or (end.epoch, end.next_index) != (credit.epoch, credit.index):
                        return Message("alive")  # the one before it failed, which voids it
                    credit = replace(credit, carry=end.carry, unsaved_steps=end.unsaved_steps)
                answer = yield from self._rollout_or_fault(credit, policy, tell_rank)
                if not queue:
                    return answer
                tell_rank(answer)
        finally:
            del self._queued[key]

    def _rollout_or_fault(
        self, credit: Credit, policy: Policy, tell_rank: Callable[[Message], None]
    ) -> Waiting[Message]:
        about = {"group": credit.group, "epoch": credit.epoch, "index": credit.index}
        collector = None
        try:
            link = self.link(credit.group, credit.epoch)
            carry = credit.carry
            if carry and not carry.frames:  # they have stayed on the device
                carry = self._ends[credit.group].carry
            if carry and credit.history:
                carry, restoring = yield from recover(link, credit.history, carry)
                if restoring.mismatch:
                    self.close_link(credit.group)
                    return Message("mismatch", about | {"cause": restoring.mismatch})
                doubt = restoring.doubt or self._code_change
                tell_rank(
                    Message("recovered", about | {"doubt": doubt, "unknown": restoring.unknown})
                )
            link.set_reset_options(credit.reset_options)
            carry, seeds, snapshot = yield from self._prepare(credit, link, carry)
            collector = self._collector(credit, link, policy, carry)
            yield from collector.collect()
            result = self._result(credit, collector, seeds, snapshot)
            unsaved = len(result.rollout.reward) + (0 if snapshot[0] else credit.unsaved_steps)
            self._ends[credit.group] = _End(credit.epoch, credit.index + 1, result.carry, unsaved)
            if self.job.rollouts == "host":
                return result.to_message(self._agent.description.sets)
            result = replace(result, carry=replace(result.carry, frames=(), memory={}))
            return result.to_message(share=cast(Any, collector).tensors.device.share)
        except DeviceError:
            raise
        except Exception as error:
            self.close_link(credit.group)
            # Going on past a set's limit would leave out the largest instances.
            if isinstance(error, SearchError) or RAISE_THE_LIMIT in str(error):
                return Message("fatal", {"cause": str(error)})
            link_fault = _LINK_FAULTS.get(type(error), "")
            log = f" See {self.job.server_log}" if link_fault and self.job.server_log else ""
            step = collector.taken if collector else None
            fault = {"cause": explain(error) + log, "link": link_fault, "step": step}
            return Message("fault", about | fault)

    def _prepare(
        self, credit: Credit, link: Link, carry: Carry | None
    ) -> Waiting[tuple[Carry, list[int] | None, Snapshot]]:
        """Reset the group if it has no carry, and take any snapshot that is due."""
        job = self.job
        seeds = None
        if carry is None:
            seeds = env_seeds(job.group_size, job.seed, "reset", *credit.stream_key)
            carry = yield from reset_group(link, seeds, self._description.stack)
        if not job.recovery_steps:
            return carry, seeds, Snapshot(None)
        timer = self._snapshot_timers[credit.group]
        if seeds:  # a snapshot names the code that plays, so every history needs one
            carry, snapshot = yield from timer.take(link, carry)
        else:
            carry, snapshot = yield from timer.take_if_due(link, carry, credit.unsaved_steps)
        return carry, seeds, snapshot

    def _collector(self, credit: Credit, link: Link, policy: Policy, carry: Carry) -> Collector:
        from rollcast.actors.compiled_collector import make_collector  # it loads kernels

        job = self.job
        unroll = self._agent.config.unroll
        rng = stream(job.seed, "act", *credit.stream_key)
        place = (credit.group * job.group_size + np.arange(job.group_size)) / max(1, job.count - 1)
        arguments = link, policy, carry, unroll, rng, place, self.stopwatch
        if job.rollouts == "host":
            return make_collector(*arguments)
        from rollcast.actors.device_collector import DeviceCollector  # it loads torch

        collector = DeviceCollector(*arguments)
        collector.downloads = job.rollouts == "downloaded"
        return collector

    def _result(
        self, credit: Credit, collector: Collector, seeds: list[int] | None, snapshot: Snapshot
    ) -> RolloutResult:
        rollout = collector.rollout(credit.group, credit.version)
        rollout.recorded.update(collector.info(self.job.agent.get("info_keys", ())))
        record = None
        if self.job.recovery_steps:
            played = Played(collector.actions(), credit.reset_options, checksum_of(rollout))
            record = Record(played, *snapshot)
        stats = collector.stats()
        if f"info/{IDLE_KEY}" in stats.sums:
            idle = collector.info([IDLE_KEY])[f"info.{IDLE_KEY}"] == 1
            has_memory = bool(collector.carry().memory)
            rng = stream(self.job.seed, "idle", *credit.stream_key)
            rollout = without_idle_steps(rollout, idle, has_memory, rng)
        stats.times = self._take_times()
        numbers = credit.group, credit.epoch, credit.index
        return RolloutResult(*numbers, rollout, collector.carry(), stats, record, seeds)

    def _take_times(self) -> dict[str, Any]:
        """Return the stopwatch's times since the last call, with the device's copies added."""
        for phase in ("copy in", "copy out"):
            seconds = self._backend.times.get(phase, 0) - self._device_s.get(phase, 0)
            self.stopwatch.add(phase, seconds)
        self._device_s = dict(self._backend.times)
        cpu_before_s = self._cpu_s
        self._cpu_s = time.process_time()
        times = self.stopwatch.take() | {"cpu_seconds": self._cpu_s - cpu_before_s}
        return times | ({"bytes": 0} if self.job.is_beside_servers else {})

    def link(self, group: int, epoch: int) -> Link:
        """Return the link to a group's environments, opening a new one for each epoch."""
        job = self.job
        if self.epoch_of(group) != epoch:
            self.close_link(group)
            link: Link
            if self._inline:
                link = InlineLink(
                    self._inline,
                    job.group_size,
                    self._step_options,
                    self._watchdog_s,
                    self.stopwatch,
                    seeded=owns_process(),
                    searched=job.searches,
                )
            else:
                link = ServedLink(
                    server=Address.parse(job.servers[group]),
                    description=self._description,
                    run=job.run,
                    group=group,
                    epoch=epoch,
                    size=job.group_size,
                    connect_timeout_s=job.connect_timeout_s,
                    step_timeout_s=job.step_timeout_s,
                    step_options=self._step_options,
                    stopwatch=self.stopwatch,
                    is_narrow=job.servers[group] in job.narrow_servers,
                )
            self._links[group] = epoch, link
            self._snapshot_timers[group] = SnapshotTimer(job.recovery_steps)
        return self._links[group][1]

    def close_link(self, group: int) -> None:
        with suppress(Exception):  # a broken environment may not close either
            self._links.pop(group)[1].close()
