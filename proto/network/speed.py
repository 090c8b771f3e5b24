"""Measures a link's round trip and rate, with `probe` requests."""

import math
import os
import time
from typing import NamedTuple

import numpy as np

from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.connection import Connection, wait_for
from rollcast.proto.network import compression

MOST_PROBE_BYTES = 1 << 22
NEAR_S = 0.003
"""The longest best round trip that counts as within one machine or rack, even on busy cores."""
_FEWEST_PINGS = 4
_PINGING_S = 0.3
_FIRST_PROBE_BYTES = 1 << 15
_BURST_BYTES = 1 << 20
"""The bytes that a rate-limited link may still let through at once."""
_LONG_PROBE_S = 0.05


class LinkSpeed(NamedTuple):
    round_trip_s: float = 0.0
    bytes_per_s: float = math.inf
    """The link's rate, which is infinite if it was not measured."""

    @property
    def is_narrow(self) -> bool:
        """Whether the link is so slow that compression saves time."""
        return self.bytes_per_s < compression.BYTES_PER_S


def answer_probe(request: Message) -> Message:
    if not 0 <= (size := request.field("bytes", int)) <= MOST_PROBE_BYTES:
        raise ProtocolError(f"A probe may ask for up to {MOST_PROBE_BYTES:,} bytes, not {size:,}.")
    noise = os.urandom(min(size, _FIRST_PROBE_BYTES * 8))  # too long for ssh to compress
    return Message("probed", {}, {"filler": np.resize(np.frombuffer(noise, np.uint8), size)})


def measure_link(peer: Connection, timeout_s: float, takes_probes: bool = True) -> LinkSpeed:
    """Measure a link by timing replies of growing size, or only `hello`s unless `takes_probes`."""

    def seconds(size: int) -> float:
        request = Message("probe", {"bytes": size}) if takes_probes else Message("hello")
        started = time.perf_counter()
        wait_for(peer.ask(request, timeout_s, patient=True))
        return time.perf_counter() - started

    if peer.address.path:
        return LinkSpeed()
    trips = [seconds(0) for _ in range(_FEWEST_PINGS)]
    while min(trips) > NEAR_S and sum(trips[1:]) < _PINGING_S:
        trips.append(seconds(0))  # the machine may only be busy
    trip_s = min(trips)
    if not takes_probes:
        return LinkSpeed(trip_s)
    size = _FIRST_PROBE_BYTES
    while True:
        transfer_s = max(1e-6, seconds(size) - trip_s)
        # TCP takes some round trips to reach a link's rate.
        is_long = transfer_s > max(_LONG_PROBE_S, 4 * trip_s)
        is_wide = size >= _BURST_BYTES and size / transfer_s > compression.BYTES_PER_S
        if is_long or is_wide or size >= MOST_PROBE_BYTES:
            again_s = transfer_s if is_wide else max(1e-6, seconds(size) - trip_s)
            return LinkSpeed(trip_s, size / min(transfer_s, again_s))
        size *= 2
