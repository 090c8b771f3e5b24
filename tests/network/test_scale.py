"""The machinery of `scripts/scale.py`."""

import errno
import subprocess
import sys

import pytest
from processes import ROOT

DIAL = """
import socket, sys, time
dialler = socket.socket()
dialler.settimeout(float(sys.argv[2]))
began = time.monotonic()
print(dialler.connect_ex((sys.argv[1], 9)), time.monotonic() - began)
"""


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")


@pytest.mark.subprocess
@pytest.mark.needs("iproute2", root=True)
def test_the_link_delays_loses_parts_and_is_removed():
    from support.namespaces import cluster_of, inside

    def refusal_s(cluster, node, timeout_s):
        """Return how long a closed port took to say so, or None if it never did."""
        dial = sys.executable, "-c", DIAL, cluster.address_of(node), timeout_s
        code, seconds = subprocess.check_output(inside(cluster.learner, *dial)).split()
        return float(seconds) if int(code) == errno.ECONNREFUSED else None

    with cluster_of(2, round_trip_ms=50, loss=0) as cluster:
        assert refusal_s(cluster, 0, 30) >= 0.05
        cluster.plug([0], False)
        assert refusal_s(cluster, 0, 0.2) is None
        assert refusal_s(cluster, 1, 30)
        cluster.plug([0], True)
        assert refusal_s(cluster, 0, 30)
    assert cluster.switch not in subprocess.check_output(["ip", "netns"], text=True)
    with cluster_of(1, round_trip_ms=0, loss=1) as cluster:
        assert refusal_s(cluster, 0, 0.2) is None


def test_only_a_cost_that_outgrows_the_job_fails():
    from scale import MEMORY, SPEED, WORK, Size, too_steep

    memory = MEMORY.format("rank 0")
    small = {WORK: 10, memory: 100, SPEED: 1}
    large = {WORK: 20, memory: 250, SPEED: 9}
    (problem,) = too_steep({Size(8, 2): small, Size(16, 4): large})
    assert problem.startswith(f"{memory}: 2.5 times")
