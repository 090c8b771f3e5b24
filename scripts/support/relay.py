"""A link with a delay and a rate: relays TCP ports from 127.0.0.2 to the same ones on 127.0.0.1.

SIGUSR1 cuts every connection and refuses new ones, and the next one mends the link.
"""

import argparse
import asyncio
import secrets
import selectors
import signal
import socket
import time
from contextlib import suppress
from functools import partial
from itertools import product

FAR = "127.0.0.1"
NEAR = "127.0.0.2"
_CHUNK_BYTES = 1 << 16


def free_ports(count: int) -> range:
    """Return ports in a row, from below those that the system hands to outgoing connections."""
    while True:
        first = secrets.choice(range(20_000, 30_000))
        with suppress(OSError):
            for host, port in product((FAR, NEAR), range(first, first + count)):
                socket.create_server((host, port)).close()
            return range(first, first + count)


class Lane:
    """One direction of the link, which all its connections share."""

    def __init__(self, delay_s: float, bytes_per_s: float) -> None:
        self._delay_s = delay_s
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while (sent := await under_way.get())[1]:
                if (wait_s := sent[0] - time.monotonic()) > 0:
                    await asyncio.sleep(wait_s)
                writer.write(sent[1])

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            while chunk := await reader.read(_CHUNK_BYTES):
                now = time.monotonic()
                self._free_at = max(now, self._free_at) + len(chunk) / self._bytes_per_s
                under_way.put_nowait((self._free_at + self._delay_s, chunk))
        under_way.put_nowait((0.0, b""))
        await delivering
        writer.close()


async def relay(ports: range, round_trip_s: float, bytes_per_s: float) -> None:
    out, back = (Lane(round_trip_s / 2, bytes_per_s) for _ in range(2))
    writers: set[asyncio.StreamWriter] = set()
    toggled = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, toggled.set)

    async def join(port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(FAR, port)
            writers.update((writer, far_writer))
            await asyncio.gather(out.carry(reader, far_writer), back.carry(far_reader, writer))
            writers.difference_update((writer, far_writer))
        writer.close()

    while True:
        servers = [await asyncio.start_server(partial(join, port), NEAR, port) for port in ports]
        print("Relaying.", flush=True)
        await toggled.wait()
        toggled.clear()
        for server in servers:
            server.close()
        for writer in writers:
            writer.transport.abort()
        print("Cut.", flush=True)
        await toggled.wait()
        toggled.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first port")
    parser.add_argument("count", type=int, help="the number of ports")
    parser.add_argument("--round-trip-ms", type=float, default=0)
    parser.add_argument("--mbit", type=float, default=float("inf"), help="a second, each way")
    given = parser.parse_args()
    ports = range(given.first, given.first + given.count)
    # With epoll, each wait would be rounded up to a millisecond.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    loop.run_until_complete(relay(ports, given.round_trip_ms / 1000, given.mbit * 1e6 / 8))
