"""What a run says as it starts."""

import shlex
from pathlib import Path

from rollcast.experiments.planning import Plan
from rollcast.proto.addresses import Address


def watch_command(run: Path) -> str:
    return f"viewer {shlex.quote(str(run))}"


def announce(plan: Plan, door: Address) -> str:
    """`door` is where other actors can join."""
    config, sizes, described = plan.config, plan.sizes, plan.agent.description
    layout, agent = config.layout, config.agent
    batch = sizes.count * agent.unroll
    if not plan.supply.servers:
        where = "inline in the actors"
    else:
        given = ", ".join(config.environment.servers)
        workers = _some(plan.supply.workers, "worker")
        where = f"on {workers} at {given}" if given else f"on {workers} started here"
    rows = {
        "environment": str(described),
        "environments": f"{sizes.count} in {_some(sizes.groups, 'group')} of {sizes.group_size}, "
        f"{'native' if described.native else 'scalar'}, {where}",
        "agent": f"{agent.name}, seed {config.seed}",
        "batch": f"{batch:,} steps a round ({sizes.count} x {agent.unroll}), "
        f"minibatch {agent.minibatch or batch:,}",
        "ranks": f"{sizes.ranks}, with {_some(layout.actors, 'actor')} and "
        f"{_some(layout.threads, 'thread')} each",
        "lag": str(layout.lag) if agent.lag_bound is None else f"free, up to {agent.lag_bound}",
        "devices": str(plan.placement),
        "run folder": str(plan.folder.path),
        "watch": watch_command(plan.folder.path),
    }
    if plan.bind and plan.supply.servers:
        rows["join"] = f"actor {shlex.quote(str(door))}"
    if plan.resumed:
        rows["resumed"] = f"at {plan.tally.steps:,} steps"
    elif plan.init_from:
        rows["weights"] = f"from {plan.init_from.path}"
    lines = [f"{name:<13}{text}" for name, text in rows.items()]
    if sizes.groups < plan.supply.workers:
        lines.append("Some workers will be idle. A smaller environment.group_size would use them.")
    falls = getattr(agent, "lr_schedule", None) == "linear"
    if falls and agent.schedule_steps and (config.training.steps or 0) > agent.schedule_steps:
        lines.append(
            f"The learning rate falls to 0 at {agent.schedule_steps:,} steps. To learn beyond "
            "that, raise agent.schedule_steps."
        )
    return "\n".join(lines)


def _some(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
