"""PEARL's tables of latencies (`PT.csv`) and of links (`BW.csv`). Times are in milliseconds."""

from typing import NamedTuple

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.user_files import Line, normalized_name, read_lines

_PRIMITIVES = "RP-update", "RP-insert", "RP-sample", "LN"
_PAIR = "device 1, device 2"
_LATENCY = "latency-ms"
_BANDWIDTH = "bandwidth-GBpms"


class Primitives(NamedTuple):
    update: float
    insert: float
    sample: float
    learn: float


class Latencies(NamedTuple):
    apart: Primitives
    shared: Primitives
    """When replay and the learner are both on this device."""


class Hop(NamedTuple):
    latency_ms: float
    gb_per_ms: float


def read_latencies(file: str) -> dict[str, Latencies]:
    names = [*_PRIMITIVES, *(f"RPLN-{name}" for name in _PRIMITIVES)]
    header, columns, rows = _table(file, names, may_lack_a_name=True)
    cells = [
        *map(normalized_name, header.cells),
        "",
    ]  # an unnamed last column has been trimmed away
    first = cells.index("device" if "device" in cells else "")
    devices = {}
    for row in rows:
        if not (device := normalized_name(row.text(first)).upper()) or device in devices:
            raise row.error("each row needs a device name of its own, in a column named Device.")
        times = [row.amount(column, name) for column, name in zip(columns, names, strict=True)]
        if not (times[3] and times[7]):
            raise row.error("LN and RPLN-LN must be above 0.")
        devices[device] = Latencies(Primitives(*times[:4]), Primitives(*times[4:]))
    return devices


def read_links(file: str) -> dict[frozenset[str], Hop]:
    _, (pair, latency, bandwidth), rows = _table(file, [_PAIR, _LATENCY, _BANDWIDTH])
    links: dict[frozenset[str], Hop] = {}
    for row in rows:
        if len(ends := normalized_name(row.text(pair)).upper().split(",")) != 2:
            raise row.error('a link is two devices in quotes, such as "CPU,GPU1".')
        hop = Hop(row.amount(latency, _LATENCY), row.amount(bandwidth, _BANDWIDTH))
        if not hop.gb_per_ms:
            raise row.error(f"{_BANDWIDTH} must be above 0.")
        if links.setdefault(frozenset(ends), hop) != hop:
            raise row.error(f"{','.join(ends)} is listed twice. Keep one.")
    return links


def _table(
    file: str, names: list[str], may_lack_a_name: bool = False
) -> tuple[Line, list[int], list[Line]]:
    """Return its header, the places of the named columns, and its rows."""
    if len(lines := list(read_lines(file))) < 2:
        raise RollcastError(f"{file} has no rows. Give a header, and a row for each device.")
    header, *rows = lines
    columns = [header.column(name) for name in names]
    for row in rows:
        if len(row.cells) > len(header.cells) + (may_lack_a_name and "" not in header.cells):
            raise row.error(
                "it has more cells than the header. Write decimals with a point, and put commas "
                "only between cells."
            )
    return header, columns, rows
