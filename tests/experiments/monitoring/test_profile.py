"""Where a run's time goes, and XRT's summary."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest
from processes import ENVS

from rollcast.accel.fpga.xrt import read_summary
from rollcast.experiments.monitoring.bottleneck import diagnose
from rollcast.runtime.errors import RollcastError

SLOW = ENVS.with_name("slow.py")
SMALL = "environment.count=4", "environment.group_size=2", "agent.unroll=8", "agent.epochs=1"


@pytest.mark.parametrize(
    ("overrides", "stage", "settings"),
    [
        (f"environment.id={SLOW}:Env layout.workers=1", "environment", ["layout.workers=2"]),
        (f"agent={SLOW}:Acting layout.actors=1", "inference", ["layout.actors=2"]),
        (f"agent={SLOW}:Learning layout.lag=0", "learning", ["layout.lag=1"]),
    ],
    ids=["environment", "inference", "learning"],
)
def test_the_stage_that_was_made_slow_is_the_one_named(shell, overrides, stage, settings):
    run = shell.train(*SMALL, *overrides.split(), "training.steps=128")
    assert f"limited by   {stage}. Try {settings[0]}" in run.output
    assert diagnose(run.read("profile.json"))[:2] == (stage, settings)


def test_a_trace_and_a_profile_cover_every_process_and_stage(shell):
    replay = "agent=dqn", "agent.prioritized=true", "agent.warmup_steps=0", "agent.hidden=[8]"
    run = shell.train(
        *replay, "layout.ranks=2", "layout.inference=opencl", "training.steps=768", "--trace"
    )
    events = run.read("trace.json")
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert sorted(name.split()[0] for name in names.values()) == sorted(
        ["Actor", "Rank", "Worker"] * 2
    )
    spans = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        spans[event["pid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert all(a[1] <= b[0] for own in spans.values() for a, b in pairwise(sorted(own)))

    profile = json.loads(shell.run("rollcast", "profile", run.path, "--json"))
    seconds = profile["seconds"]
    assert {
        "replay insert",
        "replay sample",
        "replay update",
        "all-reduce",
        "learning",
        "waiting",
        "wire",
        "weight delivery",
    } <= set(seconds["ranks"])
    assert all(
        seconds["actors"][f"inference: {phase}"] > 0 for phase in ("copy in", "compute", "copy out")
    )
    assert profile["policy_lag"]["most"] == 1 and seconds["workers"]["environment"] > 0
    assert "limited by" in shell.run("rollcast", "profile", run.path)
    assert (run.path / "profile.png").stat().st_size > 5000


SUMMARY = """Profile Summary
Flow mode: System Run

Top Kernel Execution
Kernel,Duration (ms),
top,9,

Kernel Execution
Kernel,Average Time (ms),Number Of Enqueues,Total Time (ms),
top,0.5,4,2,
other,1.5,2,3,

Data Transfer: Host to Global Memory
Context: Number of Devices,Transfer Type,Number Of Buffer Transfers,Transfer Rate (MB/s),\
Average Bandwidth Utilization (%),Average Buffer Size (KB),Total Time (ms),Average Time (ms),
context0:1,READ,4,N/A,N/A,0.1,N/A,N/A,
context0:1,WRITE,4,2.5,0.01,0.3,0.8,0.2,
TITLE:A newer table
ENTRY:1,2,

Data Transfer: Kernels to Global Memory
"""


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda t: "\ufeff" + t.replace("\n", " \r\n\r\n"),
        lambda t: t.replace("Time", "TIME").replace(",\n", "\n"),
        lambda t: t.replace("\n", ",,,\r"),
    ],
)
def test_an_xrt_summary_is_read_by_its_names_however_it_was_saved(tmp_path, saved):
    (file := tmp_path / "summary.csv").write_bytes(saved(SUMMARY).encode())
    summary = read_summary(str(file))
    assert [(row["kernel"], row["average_ms"]) for row in summary["kernels"]] == [
        ("top", 0.5),
        ("other", 1.5),
    ]
    pcie = {row["direction"]: (row["average_kb"], row["average_ms"]) for row in summary["pcie"]}
    assert pcie == {"host to device": (0.3, 0.2), "device to host": (0.1, None)}
    assert summary["ddr"] == []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0.5,", "fast,", "line 10: Average Time"),
        ("Number Of Enq", "Enq", "line 9: there must be one column"),
        ("0.5,", "0,5,", "line 10: it has more cells"),
        ("Execution", "Runs", None),
    ],
)
def test_a_damaged_summary_names_its_line(tmp_path, old, new, words):
    (file := tmp_path / "summary.csv").write_text(
        SUMMARY.replace(old, new) if words else "a,b\n1,2"
    )
    with pytest.raises(RollcastError, match=words or "no table"):
        read_summary(str(file))


def test_a_summary_with_semicolons_is_not_taken_for_an_empty_one(tmp_path):
    (file := tmp_path / "summary.csv").write_text(SUMMARY.replace(",", ";"))
    with pytest.raises(RollcastError, match="with commas between"):
        read_summary(str(file))
