"""Passes a team's transitions from the ranks that have many to those that have few.

Every rank must learn from the same number, and a game need not give a team as many turns on each.
"""

import numpy as np

from rollcast.agents.common.interface import Collective, NamedArrays


def evened_out(
    transitions: NamedArrays, width: int, collective: Collective
) -> tuple[NamedArrays, int]:
    """Return this rank's share of all the ranks' transitions, and the fewest that any rank has.

    Nothing moves unless every rank would then have another row of `width`.
    """
    counts = collective.gather(np.array([len(transitions["reward"])]))[:, 0]
    shares = (counts.sum() + np.arange(collective.size)) // collective.size
    if shares.min() // width == counts.min() // width:
        return transitions, int(counts.min())
    spare = np.maximum(counts - shares, 0)
    lacking = np.maximum(shares - counts, 0)
    rank = collective.rank
    kept = _part(transitions, 0, shares[rank])
    is_given = np.arange(spare.max()) < spare[:, None]
    given = {}
    for key, x in _part(transitions, shares[rank], counts[rank]).items():
        padded = np.zeros((spare.max(), *x.shape[1:]), x.dtype)
        padded[: len(x)] = x
        as_bytes = collective.gather(padded.view(np.uint8))  # MPI lacks some of NumPy's types
        given[key] = as_bytes.view(x.dtype)[is_given]
    first = lacking[:rank].sum()
    taken = _part(given, first, first + lacking[rank])
    return {key: np.concatenate([x, taken[key]]) for key, x in kept.items()}, int(shares.min())


def _part(transitions: NamedArrays, start: int, stop: int) -> NamedArrays:
    """Return a slice of the transitions, whose last is truncated unless it terminated."""
    part = {key: x[start:stop] for key, x in transitions.items()}
    part["truncated"] = part["truncated"].copy()
    part["truncated"][-1:] = ~part["terminated"][-1:]
    return part
