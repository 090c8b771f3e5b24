"""What a run says as it starts and ends, and a test as it ends."""

import shlex
from pathlib import Path
from statistics import pstdev
from typing import Any

from rollcast.experiments.training.setup import Plan
from rollcast.learner.counters import RunCounters
from rollcast.learner.loop import Outcome
from rollcast.proto.addresses import Address


def watch_command(run: Path) -> str:
    return f"viewer {shlex.quote(str(run))}"


def announce(plan: Plan, door: Address) -> str:
    """`door` is where other actors can join."""
    config = plan.config
    sizes = plan.sizes
    described = plan.agent.description
    layout = config.layout
    agent = config.agent
    batch = sizes.count * agent.unroll
    if not plan.env_servers.servers:
        where = "inline in the actors"
    else:
        given = ", ".join(config.environment.servers)
        workers = _some(plan.env_servers.workers, "worker")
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
    if plan.bind and plan.env_servers.servers:
        rows["join"] = f"actor {shlex.quote(str(door))}"
    if plan.resumed:
        rows["resumed"] = f"at {plan.counters.steps:,} steps"
    elif plan.init_from:
        rows["weights"] = f"from {plan.init_from.path}"
    lines = [f"{name:<13}{text}" for name, text in rows.items()]
    if sizes.groups < plan.env_servers.workers:
        lines.append("Some workers will be idle. A smaller environment.group_size would use them.")
    falls = getattr(agent, "lr_schedule", None) == "linear"
    if falls and agent.schedule_steps and (config.training.steps or 0) > agent.schedule_steps:
        lines.append(
            f"The learning rate falls to 0 at {agent.schedule_steps:,} steps. To learn beyond "
            "that, raise agent.schedule_steps."
        )
    return "\n".join(lines)


def after_ending(counters: RunCounters, outcome: Outcome, run: Path) -> str | None:
    if outcome.error:
        return None
    if outcome.signal:
        return f"Saved a checkpoint. To go on: rollcast train --resume {shlex.quote(str(run))}"
    if not outcome.rounds:
        return (
            f"Nothing was trained. training.{outcome.reason} is for the whole run, over all its "
            "resumes: raise it, or set it to null."
        )
    if not counters.episodes:
        return "No episode has ended yet. If none ever does, set environment.max_episode_steps."
    return None


def report_test(results: dict[str, Any], each_task: bool = False) -> str:
    lines = []
    for task in results.get("tasks", ()) if each_task else ():
        info = task["info"]
        ratios = [f"{key} {info[key]:.3f}" for key in results["geometric_means"] if key in info]
        texts = [text for key, text in info.items() if isinstance(text, str) and key != "task"]
        name = str(info.get("task", task["set"]))
        lines.append("  ".join([name, f"return {task['return']:,.3f}", *ratios, *texts]))
    lines.append(
        f"{results['environment']} after {results['checkpoint_steps']:,} steps: mean return "
        f"{results['mean_return']:,.1f} (sd {pstdev(results['returns']):,.1f}) "
        f"over {results['episodes']} episodes"
    )
    for name, own in results.get("sets", {}).items():
        ratios = [f", geometric mean of {k} {x:.3f}" for k, x in own["geometric_means"].items()]
        episodes = _some(own["episodes"], "episode")
        lines.append(f"{name}: {episodes}, mean return {own['mean_return']:,.3f}{''.join(ratios)}")
    if inference := results.get("inference"):
        lines.append(
            f"On {inference['device']}: {inference['latency_ms']:.3f} ms for a batch of "
            f"{inference['batch']}, and {inference['agreement']:.2%} of actions the CPU's"
        )
    return "\n".join(lines)


def _some(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
