"""Which stage of a profile limits its run, and what to change."""

from collections import Counter
from typing import Any, NamedTuple

_IDLE_ACTOR = "waiting for the learner"
_AWAITING_STEP = "waiting for environments"
_REPLAY = "replay insert", "replay sample", "replay update"
_WORTH_THREADS = 20_000_000


class Diagnosis(NamedTuple):
    stage: str
    settings: list[str]
    """Overrides that should speed the run up. There may be none."""
    advice: str


def shares(profile: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return each role's stages as fractions of its time, the largest first."""
    return {
        role: {stage: s / (sum(stages.values()) or 1) for stage, s in Counter(stages).most_common()}
        for role, stages in profile["seconds"].items()
    }


def diagnose(profile: dict[str, Any]) -> Diagnosis:
    """Take the busier of the two sides, and then that side's longest stage."""
    roles = shares(profile)
    rank, actor, worker = (Counter(roles.get(role)) for role in ("ranks", "actors", "workers"))
    if rank["waiting"] < actor[_IDLE_ACTOR]:
        stages = {
            "learning": rank["learning"],
            "replay": sum(rank[stage] for stage in _REPLAY),
            **{
                stage: rank[stage]
                for stage in ("all-reduce", "weight delivery", "logs and checkpoints")
            },
        }
    else:
        stages = {
            "environment": actor["environment"] + worker["environment"],
            "inference": sum(
                share for name, share in actor.items() if name.startswith("inference")
            ),
            "wire": actor["wire"] + max(0, actor[_AWAITING_STEP] - worker["environment"]),
        }
    stage = max(stages, key=stages.__getitem__)
    return Diagnosis(stage, *_ADVICE[stage](**profile["layout"]))


Advice = tuple[list[str], str]


def _more(what: str, present: int, groups: int, group_size: int, **_: Any) -> list[str]:
    """Return what doubles a rank's actors or workers. Each needs a group of its own."""
    if present < groups:
        return [f"layout.{what}={min(groups, 2 * present)}"]
    smaller = max((size for size in range(1, group_size) if group_size % size == 0), default=0)
    return [f"environment.group_size={smaller}", f"layout.{what}={2 * present}"] if smaller else []


def _environment(given_servers: bool, envs: str, **layout: Any) -> Advice:
    if given_servers:
        return [], "Give the servers more --workers, or add servers. A worker needs a group."
    what = "actors" if envs == "inline" else "workers"
    if settings := _more(what, layout[what], **layout):
        return settings, "That steps more at once, if there are idle cores or the simulator waits."
    return [], "Every environment has a process. Raise environment.count, on more cores."


def _inference(inference: str, heavy: bool, **layout: Any) -> Advice:
    if inference != "cpu" and not heavy:
        return ["layout.inference=cpu"], "A small network is quicker there than its copies are."
    return _more(
        "actors", layout["actors"], **layout
    ), "More actors need idle cores; a GPU does not."


def _wire(given_servers: bool, envs: str, groups: int, group_size: int, **_: Any) -> Advice:
    if envs == "server" and not given_servers:
        return ["layout.envs=inline"], "These environments cost less than their messages."
    larger = [f"environment.group_size={groups * group_size}"] if groups > 1 else []
    return larger, "Fewer, larger groups need fewer messages; so does a longer agent.unroll."


def _learning(
    learning: str, heavy: bool, products: int, threads: int, cores: int, lag: int, **_: Any
) -> Advice:
    """`products` are the multiplications in a rank's pass over one minibatch."""
    large = heavy or products >= _WORTH_THREADS
    if learning != "cpu" and not large:
        return ["layout.learning=cpu"], "A small network is quicker there than its copies are."
    if learning == "cpu" and large and threads < cores:
        return [f"layout.threads={cores}"], "Its batches are large enough to share out."
    if not lag:
        return ["layout.lag=1"], "That collects while it learns."
    if large:
        return [], "Add layout.ranks on more cores, or set layout.learning=cuda."
    return [], "More layout.ranks help if cores are idle; `rollcast compose` can tell."


def _replay(replay: str | None, **_: Any) -> Advice:
    if replay not in (None, "cpu"):
        return ["layout.replay=cpu"], "Each batch's draw is crossing to the device and back."
    return [], "More layout.ranks share replay out; a smaller agent.n_step reads less."


def _all_reduce(ranks: int, **_: Any) -> Advice:
    return [f"layout.ranks={max(1, ranks // 2)}"], "This includes waiting for the slowest rank."


_ADVICE: dict[str, Any] = {
    "environment": _environment,
    "inference": _inference,
    "wire": _wire,
    "learning": _learning,
    "replay": _replay,
    "all-reduce": _all_reduce,
    "weight delivery": lambda **_: ([], "A longer agent.unroll sends weights less often."),
    "logs and checkpoints": lambda **_: (
        [],
        "Raise checkpoint.every_s, training.validation.every_steps or agent.unroll.",
    ),
}


def verdict(profile: dict[str, Any]) -> str:
    stage, settings, advice = diagnose(profile)
    change = f"Try {' '.join(settings)}. " if settings else ""
    return f"{'limited by':<13}{stage}. {change}{advice}"


def short_table(profile: dict[str, Any]) -> str:
    lines = []
    for role, stages in shares(profile).items():
        largest = (
            f"{stage} {share:.0%}" for stage, share in list(stages.items())[:3] if share > 0.005
        )
        lines.append(f"{role:<13}{', '.join(largest)}")
    return "\n".join([*lines, verdict(profile)])
