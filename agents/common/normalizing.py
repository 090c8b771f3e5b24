"""The limits of the normalisers, and the scaling of rewards."""

import numpy as np

CLIP = 10.0
"""The most that a normalised observation or reward can be."""
VARIANCE_FLOOR = 1e-8


def return_deviation(table: np.ndarray) -> np.floating:
    """Return the standard deviation of the discounted return, from its `Moments` table."""
    return np.sqrt(table[2, 0] + VARIANCE_FLOOR)


def scaled_rewards(reward: np.ndarray, table: np.ndarray) -> np.ndarray:
    return (reward / return_deviation(table)).clip(-CLIP, CLIP).astype(np.float32)
