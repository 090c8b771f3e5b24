"""One rank of a training run: hands the round loop its collaborators."""

import itertools
import socket
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rollcast.accel.devices import load_backend
from rollcast.actors.job import Job
from rollcast.agents.interface import Learner, Rank
from rollcast.agents.neural import NeuralAgent
from rollcast.agents.registry import modules_named
from rollcast.deploy.local import LocalServer, ProcessSupervisor
from rollcast.deploy.threaded import ThreadSupervisor
from rollcast.envserver.config import MOST_STEP_TIMEOUT_S
from rollcast.envserver.local.tasks import matching
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.evaluation.checkpoint_test import evaluate
from rollcast.experiments.evaluation.validation import Validator
from rollcast.experiments.monitoring.display import LongTestLines
from rollcast.experiments.monitoring.logger import NullLogger, RunLogger
from rollcast.experiments.monitoring.summaries import announce, report_test
from rollcast.experiments.training.setup import Plan, make_plan
from rollcast.learner.checkpoints import Saver, digest
from rollcast.learner.collective import (
    CollectiveError,
    TimedCollective,
    World,
    on_all_ranks,
    on_rank_zero,
)
from rollcast.learner.credits import Ledger
from rollcast.learner.events import FaultDeduplicator
from rollcast.learner.feed import Feed, Supervisor
from rollcast.learner.join_handler import JoinHandler
from rollcast.learner.loop import Loop, Outcome
from rollcast.learner.outages import Outages
from rollcast.learner.restore import continue_from, start_from
from rollcast.proto.addresses import Address, ipc_folder
from rollcast.proto.sockets import Listener
from rollcast.runtime.signals import deferred_stop
from rollcast.runtime.stopwatch import Stopwatch

_GIVE_UP_S = 5.0
"""How long a round may wait for a server, before it is made without that server's groups."""


def train_rank(settings: Settings, world: World) -> Outcome:
    with ExitStack() as stack:
        # Entered first and left last, so that one Ctrl-C never cuts the clearing up short.
        stop = stack.enter_context(deferred_stop(at_once=True))
        scratch = stack.enter_context(ipc_folder())
        plan = make_plan(settings, world, scratch, stack)
        config = plan.config
        listener = on_all_ranks(
            world, lambda: stack.enter_context(closing(_listen(plan, world, scratch)))
        )
        doors = world.share(_place(listener.addresses))
        if world.size > 1:  # on a first run rank 0 compiles the kernels, and the rest find them
            on_rank_zero(world, lambda: load_backend() and None)
        stopwatch = Stopwatch("logs and checkpoints", config.trace)
        supervisor = _start_supervisor(plan, world, listener.address, scratch, stack)
        feed = stack.enter_context(
            closing(_make_feed(plan, world, listener, doors, supervisor, stopwatch))
        )
        replay_envs = plan.sizes.envs_of(world.rank) if config.checkpoint.replay else []
        learner = _make_learner(plan, world, replay_envs, stopwatch)

        stop.at_once = False
        servers = [_place([address]) for address in config.environment.addresses]
        if isinstance(plan.env_servers.own, LocalServer):
            servers = world.share(_place(plan.env_servers.own.addresses))
        whereabouts = {"learner": doors[0], "servers": servers}
        door = listener.addresses[-1].from_outside
        logger = on_all_ranks(world, lambda: None if world.rank else RunLogger(plan, whereabouts))
        if logger:
            stack.enter_context(closing(logger)).display.say(announce(plan, door))
        validator = None
        if logger and config.training.validation.interval:
            validator = Validator(config, plan.folder, plan.counters.steps, stop, logger.tell)
            stack.callback(validator.close)
        loop = Loop(
            learner=learner,
            feed=feed,
            world=world,
            reporter=logger or NullLogger(),
            save=_make_saver(plan, learner, world, replay_envs),
            stop=stop,
            limits=config.training,
            save_every_s=config.checkpoint.every_s,
            max_restarts=config.environment.max_restarts,
            fault_deduplicator=FaultDeduplicator(window=plan.lag + 2),
            counters=plan.counters,
            stopwatch=stopwatch,
            validate=validator,
        )
        outcome = loop.run()
        if validator:
            validator.wait()
        if logger:
            logger.finish(loop.counters, outcome, digest(learner.state()["parameters"]))
    if outcome.error:
        raise CollectiveError(outcome.error)
    if config.testing.after_training and not outcome.signal:
        on_rank_zero(world, lambda: _test(plan))
    return outcome


def _test(plan: Plan) -> None:
    results, _ = evaluate(plan.folder, {}, progress=LongTestLines())
    print(report_test(results), flush=True)


def _place(addresses: list[Address]) -> dict[str, Any]:
    """Say where something listens. A private address means something only on this host."""
    return {"host": socket.gethostname(), "addresses": [str(a.from_outside) for a in addresses]}


def _listen(plan: Plan, world: World, scratch: Path) -> Listener:
    """Only rank 0 takes the port that was asked for, and it directs actors to the rest."""
    private = Address(path=str(scratch / "rank"))
    if plan.bind is None:
        return Listener(private)
    return Listener(private, replace(plan.bind, port=0) if world.rank else plan.bind)


def _make_learner(
    plan: Plan, world: World, replay_envs: list[int], stopwatch: Stopwatch
) -> Learner:
    placement = plan.placement
    count = plan.sizes.count
    threads = plan.config.layout.threads or 1
    backend = load_backend(placement.learning, threads=threads)
    apart = placement.replay != placement.learning and placement.replay
    replay = load_backend(apart) if apart else None
    rank = Rank(
        backend,
        TimedCollective(world, stopwatch),
        plan.config.seed,
        count // world.size,
        replay,
        stopwatch,
    )
    learner = on_all_ranks(world, lambda: plan.agent.learner(rank))
    if resumed := plan.resumed:
        on_all_ranks(world, lambda: continue_from(resumed, learner, replay_envs, count))
    elif source := plan.init_from:
        on_all_ranks(world, lambda: start_from(source, learner))
    return learner


def _make_saver(plan: Plan, learner: Learner, world: World, replay_envs: list[int]) -> Saver:
    agent = plan.agent
    folder = plan.folder.checkpoints
    keep = plan.config.checkpoint.keep
    dense = agent.dense_policy() if isinstance(agent, NeuralAgent) else None
    return Saver(folder, keep, agent.description, learner, world, replay_envs, dense)


def _start_supervisor(
    plan: Plan, world: World, rank: Address, scratch: Path, stack: ExitStack
) -> Supervisor:
    config = plan.config
    spec = {
        "rank": str(rank),
        "recipe": None if plan.env_servers.servers else asdict(config.environment.recipe),
        "trusted": list(modules_named(config.agent.model_dump()).values()),
        "device": plan.placement.inference,
        "bitstream": plan.placement.bitstream,
    }
    if config.executor.type == "debug":
        return stack.enter_context(closing(ThreadSupervisor(spec)))
    numbers = range(world.rank, world.size * (config.layout.actors or 1), world.size)
    logs = {number: plan.folder.log_of(f"actor-{number}") for number in numbers}
    return stack.enter_context(
        closing(ProcessSupervisor(spec, logs, plan.env_servers.own, scratch))
    )


def _make_feed(
    plan: Plan,
    world: World,
    listener: Listener,
    doors: list[dict],
    supervisor: Supervisor,
    stopwatch: Stopwatch,
) -> Feed:
    config = plan.config
    environment = plan.config.environment
    own = plan.env_servers.own
    debugged = isinstance(supervisor, ThreadSupervisor)  # a breakpoint is no hang
    job = Job(
        run=plan.run,
        seed=config.seed,
        agent=config.agent.model_dump(),
        description=plan.agent.description.to_data(),
        count=plan.sizes.count,
        group_size=plan.sizes.group_size,
        servers=plan.env_servers.servers,
        connect_timeout_s=min(_GIVE_UP_S, environment.patience_s),
        step_timeout_s=MOST_STEP_TIMEOUT_S if debugged else environment.step_timeout_s,
        tracing=config.trace,
        tasks=matching(config.training.tasks, plan.agent.description.task_sets),
        server_log=str(own.log) if own else "",
    )
    outside = plan.env_servers.servers
    if isinstance(own, LocalServer):
        outside = [str(own.addresses[-1].from_outside)] * plan.sizes.groups
    others = [d["addresses"][-1] for d in doors[1:] if plan.bind or d["host"] == doors[0]["host"]]
    groups = plan.sizes.groups_of(world.rank)
    # Epochs key the random streams, so beginning at the step count never repeats a stream.
    ledger = Ledger(groups, plan.lag, config.agent.lag_bound is not None, epoch=plan.counters.steps)
    outages = Outages(
        servers={
            group: plan.env_servers.servers[group] for group in groups if plan.env_servers.servers
        },
        last_heard=plan.last_heard,
        patience_s=environment.step_timeout_s if own else environment.patience_s,
    )
    guests = itertools.count(max(supervisor.tokens) + world.size, world.size)
    return Feed(
        listener, supervisor, JoinHandler(job, outside, others), ledger, outages, guests, stopwatch
    )
