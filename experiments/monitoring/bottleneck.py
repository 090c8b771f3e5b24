"""Finds the stage that limits a run's speed from its profile, and advises what to change."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

_REPLAY_STAGES = "replay insert", "replay sample", "replay update"
_LARGE_MINIBATCH_PRODUCTS = 20_000_000
"""The multiplications in a pass over a minibatch above which threads or a GPU pay off."""
_SMALL_NETWORK = "A small network is quicker there than its copies are."

Layout = dict[str, Any]
"""The `layout` of `profile.json`, which `describe_layout` makes."""
Advice = tuple[list[str], str]
"""Overrides to try, and a sentence about them."""


class Diagnosis(NamedTuple):
    stage: str
    settings: list[str]
    """Overrides that should speed the run up. There may be none."""
    advice: str


def shares(profile: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return each role's stages as fractions of its time, the largest first."""
    by_role = {}
    for role, stages in profile["seconds"].items():
        total = sum(stages.values()) or 1
        by_role[role] = {stage: seconds / total for stage, seconds in Counter(stages).most_common()}
    return by_role


def diagnose(profile: dict[str, Any]) -> Diagnosis:
    """Return the longest stage of whichever side, ranks or actors, waits less for the other.

    Faults are to blame if the ranks lost more of their time to them than that stage takes.
    """
    roles = shares(profile)
    rank = Counter(roles.get("ranks"))
    actor = Counter(roles.get("actors"))
    worker = Counter(roles.get("workers"))
    stages: dict[str, float]
    if rank["waiting"] <= actor["waiting for the learner"]:
        stages = {
            "learning": rank["learning"],
            "replay": sum(rank[stage] for stage in _REPLAY_STAGES),
            "all-reduce": rank["all-reduce"],
            "weight delivery": rank["weight delivery"],
            "logs and checkpoints": rank["logs and checkpoints"],
        }
    else:
        inference = sum(share for stage, share in actor.items() if stage.startswith("inference"))
        in_transit = max(0, actor["waiting for environments"] - worker["environment"])
        stages = {
            "environment": actor["environment"] + worker["environment"],
            "inference": inference,
            "wire": actor["wire"] + in_transit,
        }
    on_link = _link_shares(profile)
    if "wire" in stages:
        stages["wire"] -= sum(on_link.values())
    stages |= on_link | {"faults": rank["faults"]}
    stage = max(stages, key=stages.__getitem__)
    return Diagnosis(stage, *_ADVISERS[stage](profile["layout"]))


def _link_shares(profile: dict[str, Any]) -> dict[str, float]:
    """Return the fractions of a round that the link's round trips and its bytes take."""
    layout = profile["layout"]
    if not (link := layout.get("link")):
        return {}
    round_s = sum(profile["seconds"]["ranks"].values()) / layout["ranks"] / profile["rounds"]
    trips = layout["unroll"] if link["acts_at"] == "learner" else int(not layout["lag"])
    bits = (
        8 * profile["bytes_per_step"] * layout["groups"] * layout["group_size"] * layout["unroll"]
    )
    return {
        "slow link": trips * link["round_trip_ms"] / 1000 / round_s,
        "narrow link": 1e-6 * bits / (link["mbit_per_s"] or math.inf) / round_s,
    }


def link_lines(profile: dict[str, Any]) -> list[str]:
    """Return the line about the link to given servers, if there is one."""
    if not (link := profile["layout"].get("link")):
        return []
    rate = f"{link['mbit_per_s']:,.0f} Mbit/s, " if link["mbit_per_s"] else ""
    traffic = f"{profile['bytes_per_step']:,.0f} bytes a step"
    return [f"{'link':<13}{link['round_trip_ms']:.3g} ms round trip, {rate}{traffic}"]


def verdict(profile: dict[str, Any]) -> str:
    """Return the line that names the limiting stage and gives the advice."""
    stage, settings, advice = diagnose(profile)
    change = f"Try {' '.join(settings)}. " if settings else ""
    return f"{'limited by':<13}{stage}. {change}{advice}"


def short_table(profile: dict[str, Any]) -> str:
    """Return each role's three longest stages, and then the verdict."""
    lines = []
    for role, stages in shares(profile).items():
        longest = list(stages.items())[:3]
        cells = [f"{stage} {share:.0%}" for stage, share in longest if share > 0.005]
        lines.append(f"{role:<13}{', '.join(cells)}")
    return "\n".join([*lines, *link_lines(profile), verdict(profile)])


def _double(processes: str, layout: Layout) -> list[str]:
    """Return overrides that double a rank's `actors` or `workers`. Each needs its own group."""
    count = layout[processes]
    if count < layout["groups"]:
        return [f"layout.{processes}={min(layout['groups'], 2 * count)}"]
    divisors = [size for size in range(1, layout["group_size"]) if layout["group_size"] % size == 0]
    if not divisors or layout.get("batched"):  # older runs lack it
        return []
    return [f"environment.group_size={max(divisors)}", f"layout.{processes}={2 * count}"]


def _environment(layout: Layout) -> Advice:
    if layout["given_servers"]:
        return [], "Give the servers more --workers, or add servers. A worker needs a group."
    processes = "actors" if layout["envs"] == "inline" else "workers"
    if settings := _double(processes, layout):
        return settings, "That steps more at once, if there are idle cores or the simulator waits."
    if layout.get("batched"):
        return [], "It is one batched simulator. Give it more threads of its own, or a GPU."
    return [], "Every environment has a process. Raise environment.count, on more cores."


def _inference(layout: Layout) -> Advice:
    if layout["inference"] != "cpu" and not (layout["heavy"] or layout.get("batched")):
        return ["layout.inference=cpu"], _SMALL_NETWORK
    return _double("actors", layout), "More actors need idle cores; a GPU does not."


def _wire(layout: Layout) -> Advice:
    needs_servers = layout["given_servers"] or layout.get("needs_servers")  # older runs lack it
    if layout["envs"] == "server" and not needs_servers:
        return ["layout.envs=inline"], "These environments cost less than their messages."
    settings = []
    if layout["groups"] > 1:
        settings.append(f"environment.group_size={layout['groups'] * layout['group_size']}")
    return settings, "Fewer, larger groups need fewer messages; so does a longer agent.unroll."


def _slow_link(layout: Layout) -> Advice:
    link = layout["link"]
    if link["acts_at"] == "server":
        return ["layout.lag=1"], "The next rollout is then under way while one crosses."
    if link["hindrance"]:
        return [], f"Every step waits for a round trip. {link['hindrance']}"
    return [], "Every step waits for a round trip. More environments share each one."


def _narrow_link(layout: Layout) -> Advice:
    if layout["link"]["acts_at"] == "server":
        return [], "Its rate is used up. A longer agent.unroll sends weights less often."
    return [], "Its rate is used up. Make the observations smaller on the server."


def _learning(layout: Layout) -> Advice:
    is_large = layout["heavy"] or layout["products"] >= _LARGE_MINIBATCH_PRODUCTS
    on_cpu = layout["learning"] == "cpu"
    if not on_cpu and not is_large:
        return ["layout.learning=cpu"], _SMALL_NETWORK
    if on_cpu and is_large and layout["threads"] < layout["cores"]:
        return [f"layout.threads={layout['cores']}"], "Its batches are large enough to share out."
    if not layout["lag"]:
        return ["layout.lag=1"], "That collects while it learns."
    if is_large:
        return [], "Add layout.ranks on more cores, or set layout.learning=cuda."
    return [], "More layout.ranks help if cores are idle; `rollcast compose` can tell."


def _replay(layout: Layout) -> Advice:
    if layout["replay"] not in (None, "cpu"):
        return ["layout.replay=cpu"], "Each batch's draw is crossing to the device and back."
    return [], "More layout.ranks share replay out; a smaller agent.n_step reads less."


def _all_reduce(layout: Layout) -> Advice:
    fewer = max(1, layout["ranks"] // 2)
    return [f"layout.ranks={fewer}"], "This includes waiting for the slowest rank."


def _weight_delivery(layout: Layout) -> Advice:
    return [], "A longer agent.unroll sends weights less often."


def _logs_and_checkpoints(layout: Layout) -> Advice:
    return [], "Raise checkpoint.every_s, training.validation.every_steps or agent.unroll."


def _faults(layout: Layout) -> Advice:
    return [], "Put right what fails, before any setting. events.jsonl lists each fault."


_ADVISERS: dict[str, Callable[[Layout], Advice]] = {
    "environment": _environment,
    "inference": _inference,
    "wire": _wire,
    "slow link": _slow_link,
    "narrow link": _narrow_link,
    "learning": _learning,
    "replay": _replay,
    "all-reduce": _all_reduce,
    "weight delivery": _weight_delivery,
    "logs and checkpoints": _logs_and_checkpoints,
    "faults": _faults,
}
