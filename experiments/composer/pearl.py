"""PEARL's composer (Meng et al., 2024): replay and the learner first, and then the storage."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from rollcast.experiments.composer.pearl_tables import Hop, Latencies
from rollcast.runtime.errors import RollcastError

_GB_A_NUMBER = 4e-9


class Traffic(NamedTuple):
    train_batch: int
    insert_batch: int
    observation: int
    actions: int
    """This and `observation` count numbers."""


class Pairing(NamedTuple):
    replay: str
    learner: str
    iteration_ms: float
    samples_per_second: float


def rank_pairings(devices: Mapping[str, Latencies], train_batch: int) -> list[Pairing]:
    """The quickest first. Sampling comes first, and then the rest of replay overlaps learning."""
    pairings = []
    for replay, learner in product(devices, repeat=2):
        ours, its = (
            devices[d].shared if replay == learner else devices[d].apart for d in (replay, learner)
        )
        ms = ours.sample + max(ours.update + ours.insert, its.learn)
        pairings.append(Pairing(replay, learner, ms, 1000 * train_batch / ms))
    return sorted(pairings, key=lambda pairing: pairing.iteration_ms)


def storage_ms(
    storage: str, pairing: Pairing, links: Mapping[frozenset[str], Hop], traffic: Traffic
) -> float:
    """Return the time for an iteration's data to reach the learner, the actors and replay."""
    step = 2 * traffic.observation + traffic.actions + 2
    transfers = (
        (pairing.learner, traffic.train_batch * (step + 1)),
        ("CPU", traffic.insert_batch * step),
        (pairing.replay, traffic.train_batch),
    )
    return sum(
        hop.latency_ms + numbers * _GB_A_NUMBER / hop.gb_per_ms
        for peer, numbers in transfers
        for hop in _route(storage, peer, links)
    )


def _route(start: str, end: str, links: Mapping[frozenset[str], Hop]) -> list[Hop]:
    """Two accelerators with no link of their own talk through the CPU."""
    direct = start == end or "CPU" in (start, end) or frozenset((start, end)) in links
    pairs = [(start, end)] if direct else [("CPU", start), ("CPU", end)]
    for pair in pairs:
        if frozenset(pair) not in links:
            raise RollcastError(f'The table of links has no row "{",".join(pair)}". Add one.')
    return [links[frozenset(pair)] for pair in pairs]
