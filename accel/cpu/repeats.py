"""Kernels for arrays whose rows repeat, so that each distinct row is worked on only once."""

import math

import numpy as np
from numba import njit

from rollcast.accel.cpu.kernels import OPTIONS

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_HALF = np.uint64(32)


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a `table` of the distinct rows, and `ids` for which `table[ids]` is `rows`."""
    rows = np.require(rows, None, ["C", "W"])
    word = math.gcd(rows.shape[1] * rows.itemsize, 8)
    firsts, ids = _number(rows.view(f"u{word}"), (2 * len(rows)).bit_length())
    return rows.take(firsts, axis=0), ids


@njit(inline="always", **OPTIONS)
def _differ(rows: np.ndarray, one: int, other: int) -> bool:
    bits = np.uint64(0)
    for column in range(rows.shape[1]):
        bits |= rows[one, column] ^ rows[other, column]
    return bool(bits)


@njit([f"(u{word}[:, ::1], i8)" for word in (1, 2, 4, 8)], **OPTIONS)
def _number(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Number rows in order of first appearance, through a hash table with 2**bits slots."""
    slots = np.full(1 << bits, -1, np.int32)
    firsts = np.empty(len(rows), np.intp)
    ids = np.empty(len(rows), np.int32)
    count = 0
    for row in range(len(rows)):
        code = np.uint64(0)
        for column in range(rows.shape[1]):
            code = ((code >> _HALF) ^ code ^ np.uint64(rows[row, column])) * _MIXER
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
def add_rows(table: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
    """`np.add.at(table, ids, rows)`, many times faster."""
    for row in range(len(ids)):
        target = table[ids[row]]
        source = rows[row]
        for column in range(len(source)):
            target[column] += source[column]
