"""Kernels that find an array's unique rows, so that repeated rows are computed only once."""

import math

import numpy as np
from numba import njit

from rollcast.accel.cpu.kernels import OPTIONS

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_HALF_WORD_BITS = np.uint64(32)


def unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a `table` of the distinct rows, and `ids` for which `table[ids]` is `rows`."""
    rows = np.require(rows, None, ["C", "W"])
    word = math.gcd(rows.shape[1] * rows.itemsize, 8)
    firsts, ids = _assign_ids(rows.view(f"u{word}"), (2 * len(rows)).bit_length())
    return rows.take(firsts, axis=0), ids


@njit(inline="always", **OPTIONS)
def _differ(rows: np.ndarray, one: int, other: int) -> bool:
    bits = np.uint64(0)
    for column in range(rows.shape[1]):
        bits |= rows[one, column] ^ rows[other, column]
    return bool(bits)


@njit([f"(u{word}[:, ::1], i8)" for word in (1, 2, 4, 8)], **OPTIONS)
def _assign_ids(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return where each unique row first appears, and each row's id, in order of appearance.

    The hash table has 2**bits slots.
    """
    slots = np.full(1 << bits, -1, np.int32)
    firsts = np.empty(len(rows), np.intp)
    ids = np.empty(len(rows), np.int32)
    count = 0
    for row in range(len(rows)):
        code = np.uint64(0)
        for column in range(rows.shape[1]):
            code = (
                (code >> _HALF_WORD_BITS) ^ code ^ np.uint64(rows[row, column])
            ) * _HASH_MULTIPLIER
        slot = np.intp(code >> np.uint64(64 - bits))
        while slots[slot] >= 0 and _differ(rows, row, firsts[slots[slot]]):
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot] = count
            firsts[count] = row
            count += 1
        ids[row] = slots[slot]
    return firsts[:count], ids


@njit("void(f4[:, ::1], i4[::1], f4[:, ::1])", **OPTIONS)
def scatter_add(table: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
    """Do `np.add.at(table, ids, rows)`, many times faster."""
    for row in range(len(ids)):
        target = table[ids[row]]
        source = rows[row]
        for column in range(len(source)):
            target[column] += source[column]
