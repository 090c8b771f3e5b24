"""The text that is printed when a run starts, when it ends, and when a test ends."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import pstdev
from typing import Any

from rollcast.agents.data.stand_in import NO_ENVIRONMENT
from rollcast.agents.teams.roster import make_teams
from rollcast.deploy.network.routes import Route
from rollcast.deploy.placement import Placement
from rollcast.experiments.config.schema import Config
from rollcast.learner.checkpoints import Checkpoint
from rollcast.learner.counters import RunCounters
from rollcast.learner.reporting import Outcome
from rollcast.proto.addresses import Address
from rollcast.proto.description import Description
from rollcast.proto.network.speed import NEAR_S
from rollcast.proto.text import printable
from rollcast.runtime.run_files import LOG


def watch_command(run: Path) -> str:
    return f"viewer {shlex.quote(str(run))}"


def startup_summary(
    *,
    config: Config,
    description: Description,
    defaults: str,
    data: str,
    workers: int,
    placement: Placement,
    rollouts: str,
    routes: Sequence[Route],
    update_path: str,
    folder: Path,
    join_address: Address | None,
    resumed: Checkpoint | None,
    init_from: Checkpoint | None,
) -> str:
    """Return the lines that a run prints first.

    `update_path` is the learner's, if it has one. `join_address` is where other actors can join.
    """
    partition = config.partition
    layout = config.layout
    agent = config.agent
    batch = partition.count * agent.unroll
    if layout.envs == "inline":
        where = "inline in the actors"
    elif given := config.environment.servers:
        named = given if len(given) <= 4 else [*given[:3], f"and {len(given) - 3:,} more"]
        where = f"on {_counted(workers, 'worker')} at {', '.join(named)}"
    else:
        where = f"on {_counted(workers, 'worker')} started here"
    groups = _counted(partition.groups, "group")
    rows = {
        "environment": str(description),
        "environments": f"{partition.count} in {groups} of {partition.group_size}, "
        f"{description.stepping}, {where}",
        "data set": data,
        "link": _links_text(routes),
        "agent": f"{agent.name}, seed {config.seed}",
        "teams": _teams_text(config, description),
        "defaults": defaults,
        "batch": f"{batch:,} steps a round ({partition.count} x {agent.unroll}), "
        f"minibatch {agent.minibatch or batch:,}",
        "ranks": f"{partition.ranks}, with {_counted(layout.actors, 'actor')} and "
        f"{_counted(layout.threads, 'thread')} each",
        "lag": str(layout.lag) if agent.lag_bound is None else f"free, up to {agent.lag_bound}",
        "devices": str(placement),
        "rollouts": rollouts,
        "update": update_path,
        "run folder": str(folder),
        "watch": watch_command(folder),
    }
    if description.name == NO_ENVIRONMENT:
        rows |= {"environment": f"none ({description.spaces_text})", "environments": ""}
    if join_address:
        rows["join"] = f"actor {shlex.quote(str(join_address))}"
    if resumed:
        rows["resumed"] = f"at {resumed.counters.steps:,} steps"
    elif init_from:
        rows["weights"] = f"from {init_from.path}"
    lines = [f"{name:<13}{text}" for name, text in rows.items() if text]
    if partition.groups < workers and not description.batch:
        lines.append("Some workers will be idle. A smaller environment.group_size would use them.")
    lr_decays = getattr(agent, "lr_schedule", None) in ("linear", "cosine")
    if lr_decays and agent.schedule_steps and (config.training.steps or 0) > agent.schedule_steps:
        lines.append(
            f"The learning rate falls to 0 at {agent.schedule_steps:,} steps. To learn beyond "
            "that, raise agent.schedule_steps."
        )
    return "\n".join(map(printable, lines))


def _links_text(routes: Sequence[Route]) -> str:
    """Describe the slowest link of each kind, except near ones that need nothing special."""
    kinds: dict[Any, list[Route]] = {}
    for route in sorted(routes, key=lambda route: route.speed):
        kind = route.acts_there, route.speed.is_narrow, route.hindrance
        kinds.setdefault(kind, []).append(route)
    texts = [
        f"{alike[-1].server}{f' and {len(alike) - 1} more' * (len(alike) > 1)}, {alike[-1]}"
        for kind, alike in kinds.items()
        if any(kind) or alike[-1].speed.round_trip_s > NEAR_S
    ]
    return "; ".join(texts)


def _teams_text(config: Config, game: Description) -> str:
    teams = make_teams(game, config.agent.teams)
    parts = [f"{x.name} ({', '.join(game.players[n] for n in x.players):.200})" for x in teams]
    if pool := config.agent.self_play.pool:
        parts.append(f"self-play against up to {_counted(pool, 'past version')}")
    return "; ".join(parts)


def advice_after_ending(
    counters: RunCounters, outcome: Outcome, run: Path, plays: bool
) -> str | None:
    """Return what the user may want to do next, if the run's ending calls for anything."""
    if outcome.error or outcome.reason == "callback":
        return None
    if outcome.signal:
        return f"Saved a checkpoint. To go on: rollcast train --resume {shlex.quote(str(run))}"
    if not outcome.rounds:
        return (
            f"Nothing was trained. training.{outcome.reason} is for the whole run, over all its "
            "resumes: raise it, or set it to null."
        )
    if not counters.episodes and counters.restarts:
        restarts = _counted(counters.restarts, "restart")
        return f"No episode has ended, after {restarts}. The faults are in {run / LOG}"
    if not counters.episodes and plays:
        return "No episode has ended yet. If none ever does, set environment.max_episode_steps."
    return None


def summarize_test(results: dict[str, Any], each_task: bool = False) -> str:
    """Return a test's results as text: overall, for each task set and, if asked, for each task."""
    lines = []
    if each_task:
        lines += [_task_line(task, results["geometric_means"]) for task in results.get("tasks", ())]
    lines.append(
        f"{results['environment']} after {results['checkpoint_steps']:,} steps: mean return "
        f"{results['mean_return']:,.1f} (sd {pstdev(results['returns']):,.1f}) "
        f"over {results['episodes']} episodes"
    )
    if len(teams := results.get("teams", {})) > 1:
        lines += [f"{name}: mean return {mean:,.2f}" for name, mean in teams.items()]
    lines += [_task_set_line(name, scores) for name, scores in results.get("sets", {}).items()]
    if search := results.get("search"):
        lines.append(
            f"With {search['simulations']:,} simulations, in {search['ms_per_move']:,.2f} ms a move"
        )
    if inference := results.get("inference"):
        lines.append(
            f"On {inference['device']}: {inference['latency_ms']:.3f} ms for a batch of "
            f"{inference['batch']}, and {inference['agreement']:.2%} of actions the CPU's"
        )
    return "\n".join(map(printable, lines))


def summarize_match(results: dict[str, Any]) -> str:
    """Return the wins, draws and losses from each side, and from all of them."""
    lines = [
        f"{results['environment']} after {results['checkpoint_steps']:,} steps, against "
        f"{results['against']}:"
    ]
    kinds = "wins", "draws", "losses"
    rows = {f"as {name}": [side[x] for x in kinds] for name, side in results["sides"].items()}
    rows["in all"] = list(map(sum, zip(*rows.values(), strict=True)))
    width = max(map(len, rows))
    for name, counts in rows.items():
        cells = (f"{x} {n:,} ({n / sum(counts):.1%})" for x, n in zip(kinds, counts, strict=True))
        lines.append(f"{name:<{width}}  {', '.join(cells)}")
    return "\n".join(map(printable, lines))


def _task_line(task: dict[str, Any], ratio_keys: Iterable[str]) -> str:
    info = task["info"]
    ratios = [f"{key} {info[key]:.3f}" for key in ratio_keys if key in info]
    texts = [text for key, text in info.items() if isinstance(text, str) and key != "task"]
    name = str(info.get("task", task["set"]))
    return "  ".join([name, f"return {task['return']:,.3f}", *ratios, *texts])


def _task_set_line(name: str, scores: dict[str, Any]) -> str:
    parts = [_counted(scores["episodes"], "episode"), f"mean return {scores['mean_return']:,.3f}"]
    for key, mean in scores["geometric_means"].items():
        parts.append(f"geometric mean of {key} {mean:.3f}")
    return f"{name}: {', '.join(parts)}"


def _counted(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
