"""Random choices of samples and values that depend on neither the chunks nor the order of reading."""

from __future__ import annotations

import numpy as np

from streampca.typing import Array


def random_keys(positions: Array, seed: int) -> Array:
    """Hash positions to distinct random integers, by SplitMix64's output function, which is one to one."""
    start = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    keys = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys
