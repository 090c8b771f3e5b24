"""Finds the distinct windows of a batch of images, so that each is computed only once."""

import numpy as np

from rollcast.accel.cpu.numba_cache import OPTIONS
from rollcast.runtime.installation.jit import njit

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_HALF_WORD_BITS = np.uint64(32)


def unique_windows(images: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a `table` of distinct windows, and `ids` with `table[ids] == images[:, positions]`.

    `images` is [N, size], and `positions` is a uint32 [windows, area]. Items are compared by their
    bits. The table is in order of first appearance.
    """
    words = np.require(images, None, ["C", "W"]).view(f"u{images.itemsize}")
    table, ids = _assign_ids(words, positions, (2 * len(images) * len(positions)).bit_length())
    return table.view(images.dtype), ids


@njit(inline="always", **OPTIONS)
def _differ(rows: np.ndarray, one: int, other: int) -> bool:
    bits = np.uint64(0)
    for column in range(rows.shape[1]):
        bits |= rows[one, column] ^ rows[other, column]
    return bool(bits)


@njit([f"(u{word}[:, ::1], u4[:, ::1], i8)" for word in (1, 2, 4, 8)], **OPTIONS)
def _assign_ids(
    images: np.ndarray, positions: np.ndarray, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Look each window up in a hash table of 2**bits slots."""
    windows, area = positions.shape
    slots = np.full(1 << bits, -1, np.int32)
    table = np.empty((len(images) * windows, area), images.dtype)
    ids = np.empty((len(images), windows), np.int32)
    powers = np.cumprod(np.full(area, _HASH_MULTIPLIER))
    count = 0
    for image in range(len(images)):
        for window in range(windows):
            # A background is the same as in the last image, which is quicker to see than to hash.
            item = 0
            while image > 0 and item < area:
                position = positions[window, item]
                if images[image, position] != images[image - 1, position]:
                    break
                item += 1
            if item == area:
                ids[image, window] = ids[image - 1, window]
                continue

            code = np.uint64(0)
            for item in range(area):
                word = images[image, positions[window, item]]
                table[count, item] = word
                code += np.uint64(word) * powers[item]
            code = (code ^ (code >> _HALF_WORD_BITS)) * _HASH_MULTIPLIER
            slot = np.intp(code >> np.uint64(64 - bits))
            while slots[slot] >= 0 and _differ(table, count, slots[slot]):
                slot = (slot + 1) & (len(slots) - 1)
            if slots[slot] < 0:
                slots[slot] = count
                count += 1
            ids[image, window] = slots[slot]
    return table[:count], ids
