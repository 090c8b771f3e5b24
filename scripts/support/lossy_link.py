"""Forwards packets between two new TUN devices, `near` and `far`, with delay and loss.

It stands in for netem, which not every kernel has. It ends when its standard input closes.
"""

import argparse
import fcntl
import os
import random
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADERS = 0x1001
_MOST_BYTES = 1 << 16


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADERS))
    return device


def forward(near: int, far: int, delay_s: float, loss: float) -> None:
    chance = random.Random(0)
    under_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait_s = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        readable, *_ = select.select([near, far, sys.stdin], [], [], wait_s)
        if sys.stdin in readable:
            return
        for device in readable:
            packet = os.read(device, _MOST_BYTES)
            if chance.random() >= loss:
                other = far if device == near else near
                under_way.append((time.monotonic() + delay_s, other, packet))
        while under_way and under_way[0][0] <= time.monotonic():
            with suppress(OSError):  # the device is not up yet
                os.write(*under_way.popleft()[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round_trip_ms", type=float)
    parser.add_argument("loss", type=float, help="the share of packets that is dropped each way")
    arguments = parser.parse_args()
    with suppress(PermissionError):
        os.nice(-20)  # a real link does not wait for the hosts' cores
    devices = open_tun("near"), open_tun("far")
    print("Forwarding.", flush=True)
    forward(*devices, arguments.round_trip_ms / 2000, arguments.loss)


if __name__ == "__main__":
    main()
