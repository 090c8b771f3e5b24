"""PEARL's method (Meng et al., 2024): place replay and the learner, and then the storage."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import NamedTuple

from rollcast.experiments.composer.pearl_tables import DeviceLink, Latencies

_GB_PER_NUMBER = 4e-9


class Traffic(NamedTuple):
    """The sizes that set how much data an iteration moves. The last two count numbers per step."""

    train_batch: int
    insert_batch: int
    observation: int
    actions: int


class Pairing(NamedTuple):
    """A device for replay and one for the learner, with the speed that they would give."""

    replay: str
    learner: str
    iteration_ms: float
    samples_per_second: float


def rank_pairings(devices: Mapping[str, Latencies], train_batch: int) -> list[Pairing]:
    """Return every pairing of devices, the quickest first.

    An iteration samples a batch, and then learns while replay does its update and insert.
    """
    pairings = []
    for replay, learner in product(devices, repeat=2):
        if replay == learner:
            replay_ms = devices[replay].shared
            learner_ms = devices[learner].shared
        else:
            replay_ms = devices[replay].apart
            learner_ms = devices[learner].apart
        ms = replay_ms.sample + max(replay_ms.update + replay_ms.insert, learner_ms.learn)
        pairings.append(Pairing(replay, learner, ms, 1000 * train_batch / ms))
    return sorted(pairings, key=lambda pairing: pairing.iteration_ms)


def storage_ms(
    storage: str, pairing: Pairing, links: Mapping[frozenset[str], DeviceLink], traffic: Traffic
) -> float:
    """Return the time for an iteration's data to reach the learner, the actors and replay."""
    transition = 2 * traffic.observation + traffic.actions + 2
    transfers = (
        (pairing.learner, traffic.train_batch * (transition + 1)),
        ("CPU", traffic.insert_batch * transition),
        (pairing.replay, traffic.train_batch),
    )
    return sum(
        link.latency_ms + numbers * _GB_PER_NUMBER / link.gb_per_ms
        for peer, numbers in transfers
        for link in (links[frozenset(pair)] for pair in _route(storage, peer, links))
    )


def missing_links(
    storages: Iterable[str], pairing: Pairing, links: Mapping[frozenset[str], DeviceLink]
) -> list[tuple[str, str]]:
    """Return the ends of each link that `storage_ms` needs for these devices, and lacks."""
    needed = {
        frozenset(pair): pair
        for storage, peer in product(storages, (pairing.learner, pairing.replay, "CPU"))
        for pair in _route(storage, peer, links)
    }
    return [pair for ends, pair in needed.items() if ends not in links]


def _route(
    start: str, end: str, links: Mapping[frozenset[str], DeviceLink]
) -> list[tuple[str, str]]:
    """Return the hops between two devices: the direct one, or else two by way of the CPU."""
    if end == "CPU":
        return [(end, start)]
    direct = start in (end, "CPU") or frozenset((start, end)) in links
    return [(start, end)] if direct else [("CPU", start), ("CPU", end)]
