"""A cluster in network namespaces, from which nothing outside can be reached. It needs root.

The learner's host reaches a switch through a lossy link, and each node is on that switch.
"""

import secrets
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

_LINK = Path(__file__).with_name("lossy_link.py")
_SWITCH = ip_address("10.77.0.1")
_LEARNER = ip_address("10.78.0.1")


class Cluster(NamedTuple):
    """The names of the namespaces."""

    learner: str
    switch: str
    nodes: list[str]

    def address_of(self, node: int) -> str:
        return str(_SWITCH + 1 + node)

    def plug(self, nodes: Iterable[int], is_in: bool) -> None:
        """Join nodes to the switch or part them from it. Neither end is told."""
        master = "master hub" if is_in else "nomaster"
        _ip(self.switch, *(f"link set port{node} {master}" for node in nodes))


def inside(namespace: str, *command: object) -> list[str]:
    return ["ip", "netns", "exec", namespace, *map(str, command)]


def _ip(namespace: str, *commands: str) -> None:
    lines = "\n".join(commands) + "\n"
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input=lines, text=True, check=True)


@contextmanager
def cluster_of(nodes: int, round_trip_ms: float, loss: float) -> Iterator[Cluster]:
    prefix = f"rollcast-{secrets.token_hex(3)}"
    names = [f"{prefix}-{host}" for host in ("learner", "switch", *range(nodes))]
    cluster = Cluster(names[0], names[1], names[2:])
    with ExitStack() as stack:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "del", name])
            _ip(name, "link set lo up")
        forwarder = inside(cluster.switch, sys.executable, _LINK, round_trip_ms, loss)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        if not stack.enter_context(subprocess.Popen(forwarder, **pipes)).stdout.readline():
            sys.exit("The link could not be made. It needs /dev/net/tun.")
        routing = "echo 1 > /proc/sys/net/ipv4/ip_forward"
        subprocess.run(inside(cluster.switch, "sh", "-c", routing), check=True)
        _ip(
            cluster.switch,
            # A bridge with no address of its own takes a port's, and loses it with that port.
            "link add name hub address 02:00:00:00:00:01 up type bridge",
            f"address add {_SWITCH}/16 dev hub",
            f"link set near netns {cluster.learner}",
            "link set far up",
            f"route add {_LEARNER} dev far",
            *(
                f"link add port{node} master hub up type veth peer eth0 netns {name}"
                for node, name in enumerate(cluster.nodes)
            ),
        )
        _ip(
            cluster.learner,
            f"address add {_LEARNER} dev near",
            "link set near up",
            "route add default dev near",
        )
        for node, name in enumerate(cluster.nodes):
            _ip(
                name,
                f"address add {cluster.address_of(node)}/16 dev eth0",
                "link set eth0 up",
                f"route add default via {_SWITCH}",
            )
        yield cluster
