"""One rank of a training run: hands the round loop its collaborators."""

from contextlib import ExitStack, closing
from pathlib import Path

from rollcast.accel.backend import load_backend
from rollcast.actors.job import Job
from rollcast.agents.interface import Rank
from rollcast.agents.registry import code_named
from rollcast.deploy.local import LocalActors
from rollcast.experiments.journal import Journal, Silence
from rollcast.experiments.overrides import Settings
from rollcast.experiments.planning import Plan, announce, make_plan
from rollcast.learner.checkpoints import digest, save_checkpoint
from rollcast.learner.collective import AgreedError, World, from_first
from rollcast.learner.credits import FreeRunning, InStep
from rollcast.learner.feed import Feed
from rollcast.learner.loop import Loop, Outcome
from rollcast.learner.tally import Tally
from rollcast.proto.addresses import Address, ipc_folder
from rollcast.proto.sockets import Listener
from rollcast.runtime.signals import deferred_stop


def train_rank(settings: Settings, world: World) -> Outcome:
    with ExitStack() as stack:
        # Entered first and left last, so that one Ctrl-C never cuts the clearing up short.
        stop = stack.enter_context(deferred_stop(at_once=world.size == 1))
        scratch = stack.enter_context(ipc_folder())
        plan = make_plan(settings, world, scratch, stack)
        config, folder, journal = plan.config, plan.folder, None
        stop.at_once = False
        if world.rank == 0:
            folder.write_config(config)
            journal = stack.enter_context(closing(Journal(folder, config.training)))
            journal.display.say(announce(plan))

        if world.size > 1:  # on a first run rank 0 compiles the kernels, and the rest find them
            from_first(world, lambda: load_backend() and None)
        feed = _start_feed(plan, world, scratch, stack)
        backend, envs = load_backend(config.layout.threads or 1), plan.sizes.count // world.size
        learner = plan.agent.learner(Rank(backend, world, config.seed, envs))

        def save(tally: Tally) -> None:
            if len(set(world.share(digest(*learner.state().values())))) > 1:
                raise RuntimeError("The ranks no longer hold the same weights and normalisers")
            if world.rank == 0:
                keep = config.checkpoint.keep
                save_checkpoint(folder.checkpoints, plan.agent, learner, tally, keep)

        loop = Loop(
            learner=learner,
            feed=feed,
            world=world,
            reporter=journal or Silence(),
            save=save,
            stop=stop,
            limits=config.training,
            save_every_s=config.checkpoint.every_s,
            max_restarts=config.environment.max_restarts,
        )
        outcome = loop.run()
        if journal:
            title = f"{config.agent.name} on {plan.agent.description.name}"
            weights = digest(learner.state()["parameters"])
            journal.finish(loop.tally, outcome, title, weights, world.size)
    if outcome.error:
        raise AgreedError(outcome.error)
    return outcome


def _start_feed(plan: Plan, world: World, scratch: Path, stack: ExitStack) -> Feed:
    config, environment = plan.config, plan.config.environment
    listener = stack.enter_context(closing(Listener(Address(path=str(scratch / "rank")))))
    numbers = range(world.rank, (config.layout.actors or 1) * world.size, world.size)
    logs = {number: plan.folder.log_of(f"actor-{number}") for number in numbers}
    inline = None if plan.servers else environment.recipe
    agent = config.agent.model_dump()
    crew = LocalActors(logs, listener.address, inline, code_named(agent), scratch)
    stack.callback(crew.close)
    job = Job(
        run=plan.run,
        seed=config.seed,
        agent=agent,
        description=plan.agent.description.to_data(),
        count=plan.sizes.count,
        group_size=plan.sizes.group_size,
        servers=plan.servers,
        connect_timeout_s=environment.connect_timeout_s,
        step_timeout_s=environment.step_timeout_s,
    )
    groups, bound = plan.sizes.groups_of(world.rank), config.agent.lag_bound
    ledger = InStep(groups, config.layout.lag) if bound is None else FreeRunning(groups, bound)
    return Feed(listener, crew, job, ledger)
