"""The profile and the trace of a run that has every kind of process and stage."""

import json
from collections import Counter, defaultdict
from itertools import pairwise

from rollcast.experiments.monitoring.profile import Profile
from rollcast.learner.reporting import Round

RANK_STAGES = {
    "learning",
    "replay insert",
    "replay sample",
    "replay update",
    "all-reduce",
    "weight delivery",
    "wire",
    "waiting",
}


def assert_no_spans_overlap(events):
    spans_by_process = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            spans_by_process[event["pid"]].append((event["ts"], event["ts"] + event["dur"]))
    for spans in spans_by_process.values():
        for (_, end), (next_start, _) in pairwise(sorted(spans)):
            assert end <= next_start


def test_a_trace_and_a_profile_cover_every_process_and_stage(shell, cli):
    replay = "agent=dqn", "agent.prioritized=true", "agent.warmup_steps=0", "agent.hidden=[8]"
    layout = "layout.ranks=2", "layout.inference=opencl", "layout.envs=server"
    run = shell.train(*replay, *layout, "agent.unroll=8", "training.steps=192", "--trace")

    events = run.read("trace.json")
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    roles = Counter(name.split()[0] for name in names.values())
    assert roles == {"Actor": 2, "Rank": 2, "Worker": 2}
    assert_no_spans_overlap(events)

    profile = json.loads(cli.run("rollcast", "profile", run.path, "--json"))
    seconds = profile["seconds"]
    assert set(seconds["ranks"]) >= RANK_STAGES
    for phase in ("copy in", "compute", "copy out"):
        assert seconds["actors"][f"inference: {phase}"] > 0
    assert seconds["workers"]["environment"] > 0
    assert profile["policy_lag"]["most"] == 1

    assert "limited by" in cli.run("rollcast", "profile", run.path)
    assert (run.path / "profile.png").stat().st_size > 5000


def test_guests_do_not_make_busy_workers_look_idle():
    profile = Profile(
        {
            "lag": 1,
            "ranks": 1,
            "actors": 1,
            "busy_workers": 4,
            "groups": 4,
            "group_size": 1,
            "unroll": 1,
        }
    )
    guests = [(f"Actor {n}", {"seconds": {"served": 1, "wire": 1}}) for n in range(1, 5)]
    times = [("Rank 0", {"seconds": {"waiting": 1}}), *guests]
    profile.add(Round({"train/policy_lag": 0}, [], [], times))
    assert profile.to_data()["seconds"]["workers"] == {"environment": 4, "waiting and wire": 0}
