"""Trains as one rank: sets up the run's parts in order, and then runs the round loop.

Each step that can fail runs under `on_all_ranks`, so every rank raises the same error or none.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rollcast.accel.devices import load_backend
from rollcast.deploy.layout import cores_per_rank, partition_envs
from rollcast.deploy.local import ProcessSupervisor
from rollcast.deploy.placement import choose_placement, choose_rollouts
from rollcast.deploy.rank_restarts import cause_of_restart
from rollcast.envserver.check.copies import IGNORED_SEED
from rollcast.experiments.config.defaults import with_defaults
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import with_envs, with_sizes, with_threads
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation.evaluator import evaluate
from rollcast.experiments.evaluation.validation import Validator
from rollcast.experiments.monitoring.chart_process import ReturnsChart
from rollcast.experiments.monitoring.display import EvaluationProgress
from rollcast.experiments.monitoring.event_log import append_event, record_kill
from rollcast.experiments.monitoring.live_status import LiveStatusWriter
from rollcast.experiments.monitoring.logger import NullLogger, RunLogger
from rollcast.experiments.monitoring.notices import collecting_notices
from rollcast.experiments.monitoring.profile import Profile, describe_layout
from rollcast.experiments.monitoring.summaries import startup_summary, summarize_test
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.trackers.supervisor import Trackers, check_trackers
from rollcast.experiments.training.actors import make_feed, prepare_actors, start_actors
from rollcast.experiments.training.addresses import (
    choose_actor_binds,
    choose_bind_address,
    listen,
    published_addresses,
)
from rollcast.experiments.training.batches import first_recipe, with_batch
from rollcast.experiments.training.callbacks import make_steering, named_callbacks
from rollcast.experiments.training.continuation import (
    conditions_of,
    pack_continuation,
    read_continuation,
)
from rollcast.experiments.training.env_servers import (
    EnvServers,
    hold_servers,
    query_given_servers,
    start_own_servers,
    use_given_servers,
)
from rollcast.experiments.training.frozen_teams import with_frozen_teams
from rollcast.experiments.training.inline_envs import (
    as_saved,
    needs_servers,
    try_inline,
    with_stand_in,
)
from rollcast.experiments.training.kernels import load_kernels
from rollcast.experiments.training.learner import make_checked_agent, make_learner, make_saver
from rollcast.experiments.training.links import choose_routes, open_tunnels, wait_for_residents
from rollcast.experiments.training.normalizers import with_normalizers
from rollcast.experiments.training.start_point import find_start_point, open_run_folder
from rollcast.experiments.training.transfer import with_saved_frozen
from rollcast.learner.collective import CollectiveError, World, on_all_ranks, on_rank_zero
from rollcast.learner.events import FaultDeduplicator
from rollcast.learner.loop import Loop
from rollcast.learner.reporting import Outcome
from rollcast.learner.restarts import RestartBudget
from rollcast.learner.steering import Notify
from rollcast.proto.addresses import ipc_folder
from rollcast.runtime.config import updated
from rollcast.runtime.errors import explain
from rollcast.runtime.files import digest, read_json
from rollcast.runtime.lifeline import inherited_scratch
from rollcast.runtime.machine import usable_cores
from rollcast.runtime.run_files import LOG, SUMMARY
from rollcast.runtime.signals import deferred_stop
from rollcast.runtime.stopwatch import Stopwatch


class _Node(NamedTuple):
    """This rank's share of its machine."""

    cores: int
    local_rank: int
    local_ranks: int


def train_rank(
    config: Config, settings: Settings, world: World, notify: Notify | None = None
) -> Outcome:
    """Train until a limit or a signal. `config` is what `resolve` made of `settings`.

    `notify` reaches the callbacks. Without it, rank 0 makes those that `config` names.
    """
    with ExitStack() as stack:
        # Entered first and left last, so that one Ctrl-C never cuts the clean-up short.
        stop = stack.enter_context(deferred_stop(at_once=True))
        notices = stack.enter_context(collecting_notices())
        scratch = stack.enter_context(ipc_folder(inherited_scratch()))

        notify = on_all_ranks(world, lambda: notify or named_callbacks(config, world))

        on_rank_zero(world, lambda: check_trackers(config))

        # The sizes and the run folder.
        config, given = query_given_servers(config, settings, world.size, world)
        config = on_all_ranks(world, lambda: with_stand_in(config))
        bind = on_all_ranks(world, lambda: choose_bind_address(config))
        capacities = [server.capacity for server in given]
        batch = max((server.description.batch for server in given), default=0)
        asked_envs = config.environment
        partition = on_all_ranks(
            world, lambda: partition_envs(asked_envs, config.agent, world.size, capacities, batch)
        )
        node = _find_node(world)
        asked = config.layout
        is_served = needs_servers(config, is_listening=bool(bind))
        config = with_sizes(config, partition, node.cores)
        folder = open_run_folder(config, world, stack)
        live = None if world.rank else stack.enter_context(closing(LiveStatusWriter(folder.path)))
        chart = ReturnsChart(folder.path, not world.rank and config.executor.type != "debug")
        stack.callback(chart.close)  # last, so that it is drawn while the other processes stop
        stack.enter_context(_recording_errors(config, folder, world))
        start = find_start_point(config, folder, world)
        steps = start.counters.steps
        if death := cause_of_restart():
            start.counters.restarts += 1
        if live and (death or live.left_behind):
            record_kill(folder.path, death, steps, live.left_behind)

        # The environments, and the agent for their spaces.
        processes = ProcessSupervisor(lambda actor: folder.log_path(f"actor-{actor}"), scratch)
        stack.callback(processes.close)
        prepare_actors(config, processes, world)
        inline = None if is_served else try_inline(config, asked_envs, processes, world)
        config = with_envs(config, asked, bool(inline), node.cores)
        if inline:
            envs = EnvServers(inline)
        elif given:
            envs = use_given_servers(given, partition)
        else:
            log = on_all_ranks(world, lambda: folder.log_path(f"envserver-{world.rank}"))
            recipe = on_all_ranks(world, lambda: first_recipe(config, asked_envs, world.rank))
            envs = on_all_ranks(
                world, lambda: start_own_servers(config, bind, scratch, log, stack, recipe)
            )
        if envs.description.batch and not given:
            config = on_all_ranks(
                world, lambda: with_batch(config, asked_envs, envs.description, node.cores)
            )
            envs = replace(envs, servers=envs.servers[: config.partition.groups])
        prepare_actors(config, processes, world)  # an inline run may have more
        hold = hold_servers(envs, config, world, stack)
        chosen = on_all_ranks(world, lambda: with_defaults(config, settings, envs.description))
        config, defaults = on_all_ranks(
            world, lambda: with_normalizers(chosen, settings, envs.description)
        )
        resumed = folder if start.resumed else None
        config = on_all_ranks(world, lambda: with_frozen_teams(config, envs.description, resumed))
        config = on_all_ranks(
            world, lambda: with_saved_frozen(config, envs.description, start.init_from)
        )
        agent = on_all_ranks(
            world,
            lambda: make_checked_agent(config, settings, envs.description, start, node.local_ranks),
        )
        config = with_threads(config, node.cores, agent.uses_threads)
        simulator = processes.simulator if inline else None
        placement = on_all_ranks(
            world, lambda: choose_placement(config.layout, agent, node.local_rank, simulator)
        )
        rollouts, rollouts_text = on_all_ranks(
            world, lambda: choose_rollouts(config.layout, agent, placement, simulator)
        )
        saved = as_saved(config, asked)
        if set(world.gather_objects(rollouts)) != {"host"}:  # a history would need every action
            config = updated(config, environment=updated(config.environment, recovery_steps=0))

        # The actors, and the learner.
        endpoint = listen(bind, world, scratch, stack)
        load_kernels(config, world)
        stopwatch = Stopwatch("logs and checkpoints", config.trace)
        address = endpoint.listener.address
        routes = on_all_ranks(
            world, lambda: choose_routes(config, given, envs, agent, placement, world.rank)
        )
        tunnels = open_tunnels(routes, hold.run_id, world.rank, address, stopwatch, stack)
        actor_binds = choose_actor_binds(config, envs, bind, world.rank, scratch)
        supervisor = start_actors(
            config, world.rank, address, envs, placement, processes, actor_binds, stack
        )
        conditions = conditions_of(config, envs.description, placement, folder.path)
        going_on = read_continuation(start.resumed, config, agent, conditions, world)
        feed = make_feed(
            config,
            agent,
            world.rank,
            endpoint,
            envs,
            actor_binds,
            hold,
            supervisor,
            steps,
            going_on,
            stopwatch,
            routes,
            rollouts,
            load_backend(placement.learning).torch_device() if rollouts == "shared" else None,
        )
        stack.callback(feed.close)
        learner = make_learner(
            config, agent, placement, start, going_on.unfinished, world, stopwatch
        )
        steering = make_steering(config, notify, start, folder, agent, learner, world)
        wait_for_residents(tunnels, feed)
        stop.at_once = False  # from here on there is something to save

        # Rank 0's logs and validation.
        addresses = published_addresses(config, endpoint.listener, envs, actor_binds, world)
        profile = Profile(
            describe_layout(config, agent, placement, node.cores, envs.workers, routes)
        )
        logger = on_all_ranks(
            world, lambda: live and RunLogger(folder, saved, steps, profile, live, addresses)
        )
        validator = None
        trackers = None
        if logger:
            stack.enter_context(closing(logger))
            summary = startup_summary(
                config=config,
                description=envs.description,
                defaults=defaults,
                data=getattr(agent, "data_summary", ""),
                workers=envs.workers,
                placement=placement,
                rollouts=rollouts_text,
                routes=routes,
                update_path=getattr(learner, "update_path", ""),
                folder=folder.path,
                join_address=endpoint.listener.addresses[-1].from_outside if bind else None,
                resumed=start.resumed,
                init_from=start.init_from,
            )
            logger.display.say(summary)
            notices.send_to(logger.warn)
            if envs.description.ignores_seed:
                logger.warn(IGNORED_SEED)
            trackers = stack.enter_context(closing(Trackers(saved, folder, logger.warn)))
            if config.training.validation.interval:
                validator = Validator(config, folder, steps, stop, logger.log_message, logger.warn)
                stack.callback(validator.close)

        reporter = logger or NullLogger()
        deduplicator = FaultDeduplicator(window=config.layout.lag_for(config.agent) + 2)
        recovery = partial(pack_continuation, conditions, feed.dispatcher, learner, world.rank)
        loop = Loop(
            learner=learner,
            feed=feed,
            world=world,
            reporter=reporter,
            save=make_saver(config, agent, learner, folder, world, recovery),
            stop=stop,
            limits=config.training,
            save_every_s=config.checkpoint.every_s,
            restarts=RestartBudget(config.environment.max_restarts, deduplicator, reporter),
            steering=steering,
            counters=start.counters,
            stopwatch=stopwatch,
            envs=config.partition.count,
            shares_cores=bool(inline) and world.size > 1 and node.cores == 1,
            has_checkpoint=bool(start.resumed),
            validate=validator,
            inexact_resume=going_on.inexact,
            older_weights=going_on.older_weights,
        )
        outcome = loop.run()
        on_rank_zero(world, lambda: logger.report_end_of_training() if logger else None)
        if validator:
            validator.wait()
        if logger:
            chart.draw(f"{config.agent.name} on {envs.description.name}")
            logger.finish(loop.counters, outcome, digest(learner.state()["parameters"]))
        if trackers:
            trackers.finish(was_interrupted=bool(outcome.signal))
    if outcome.error:
        raise CollectiveError(outcome.error)
    if config.testing.after_training and not outcome.signal:
        on_rank_zero(world, lambda: _test_after_training(folder))
    return outcome


@contextmanager
def _recording_errors(config: Config, folder: RunFolder, world: World) -> Iterator[None]:
    """Add an exception that ends this rank to the run's events, where the viewer finds it."""
    try:
        yield
    except Exception as error:
        # Write nothing to a finished run whose resume was refused, or to an unused dated folder.
        stop_reason = (read_json(folder.path / SUMMARY) or {}).get("stop_reason")
        has_finished = stop_reason not in (None, "interrupted", "error")
        is_kept = config.run_dir is not None or (folder.path / LOG).exists()
        is_rank_zeros_too = world.rank and isinstance(error, CollectiveError)
        if is_kept and not has_finished and not is_rank_zeros_too:
            prefix = f"Rank {world.rank} failed.\n" if world.rank else ""
            append_event(folder.path, "error", prefix + explain(error), steps=None)
        raise


def _find_node(world: World) -> _Node:
    hostname = socket.gethostname()
    affinities = world.gather_objects((hostname, usable_cores()))
    local = [rank for rank, (host, _) in enumerate(affinities) if host == hostname]
    return _Node(cores_per_rank(affinities), local.index(world.rank), len(local))


def _test_after_training(folder: RunFolder) -> None:
    results, _ = evaluate(folder, {}, progress=EvaluationProgress())
    print(summarize_test(results), flush=True)
