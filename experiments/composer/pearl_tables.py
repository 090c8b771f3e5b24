"""Reads PEARL's tables of latencies (`PT.csv`) and links (`BW.csv`), in milliseconds."""

from typing import NamedTuple

from rollcast.runtime.user_files import normalized_name, read_table

_OPERATIONS = "RP-update", "RP-insert", "RP-sample", "LN"
_PAIR = "device 1, device 2"
_LATENCY = "latency-ms"
_BANDWIDTH = "bandwidth-GBpms"


class OperationTimes(NamedTuple):
    """Milliseconds for each of replay's three operations, and for a learner's update."""

    update: float
    insert: float
    sample: float
    learn: float


class Latencies(NamedTuple):
    """One device's times."""

    apart: OperationTimes
    """The times when only one of replay and the learner is on this device."""
    shared: OperationTimes
    """The times when replay and the learner are both on this device."""


class DeviceLink(NamedTuple):
    latency_ms: float
    gb_per_ms: float


def read_latencies(file: str) -> dict[str, Latencies]:
    """Return each device's times, by its name in upper case."""
    names = [*_OPERATIONS, *(f"RPLN-{name}" for name in _OPERATIONS)]
    header, columns, rows = read_table(file, names)
    # Empty cells are trimmed from a line's end, so put back a possible unnamed last column.
    titles = [*map(normalized_name, header.cells), ""]
    device_column = titles.index("device" if "device" in titles else "")
    devices = {}
    for row in rows:
        row.check_width(max(len(header.cells), device_column + 1))
        device = normalized_name(row.text(device_column)).upper()
        if not device or device in devices:
            raise row.error("each row needs a device name of its own, in a column named Device.")
        times = [row.number_at(column, name) for column, name in zip(columns, names, strict=True)]
        apart = OperationTimes(*times[:4])
        shared = OperationTimes(*times[4:])
        if not (apart.learn and shared.learn):
            raise row.error("LN and RPLN-LN must be above 0.")
        devices[device] = Latencies(apart, shared)
    return devices


def read_links(file: str) -> dict[frozenset[str], DeviceLink]:
    """Return each link by the names of its ends. A device's link to itself has only one."""
    header, columns, rows = read_table(file, [_PAIR, _LATENCY, _BANDWIDTH])
    pair, latency, bandwidth = columns
    links: dict[frozenset[str], DeviceLink] = {}
    for row in rows:
        row.check_width(len(header.cells))
        ends = normalized_name(row.text(pair)).upper().split(",")
        if len(ends) != 2:
            raise row.error('a link is two devices in quotes, such as "CPU,GPU1".')
        link = DeviceLink(row.number_at(latency, _LATENCY), row.number_at(bandwidth, _BANDWIDTH))
        if not link.gb_per_ms:
            raise row.error(f"{_BANDWIDTH} must be above 0.")
        if links.setdefault(frozenset(ends), link) != link:
            raise row.error(f"{','.join(ends)} is listed twice. Keep one.")
    return links
