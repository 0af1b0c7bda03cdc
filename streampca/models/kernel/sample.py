"""A uniform random sample of rows that depends on neither the chunking nor the order of reading."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from streampca.block import Block, positions
from streampca.typing import Array


def _lots(rows: Array, seed: int) -> Array:
    """A different random number for each row: SplitMix64's output function, which is one to one."""
    start = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    lots = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        lots ^= lots >> np.uint64(shift)
        lots *= np.uint64(factor)
    return lots


@dataclass(eq=False)
class Sample:
    """The `count` rows that drew the lowest lots.

    Attributes:
        pieces: the lots, row numbers and values of candidates.
        limit: a row with a higher lot is known to lose.
    """

    count: int
    seed: int
    pieces: list[tuple[Array, Array, Array]] = field(default_factory=list)
    limit: np.uint64 = ~np.uint64(0)

    def update(self, block: Block) -> None:
        rows = positions(block.rows)
        lots = _lots(rows, self.seed)
        self._tighten(lots[lots <= self.limit])
        if (keep := lots <= self.limit).any():
            self.pieces.append((lots[keep], rows[keep], block.values[keep]))

    def merge(self, other: Sample) -> Sample:
        merged = Sample(self.count, self.seed, self.pieces + other.pieces, min(self.limit, other.limit))
        merged._tighten(np.empty(0, np.uint64))
        return merged

    def _tighten(self, coming: Array) -> None:
        """Drop the losers, once they are a fifth of what would be held."""
        if len(coming) + sum(len(piece[0]) for piece in self.pieces) <= 1.25 * self.count:
            return
        lots = np.concatenate([coming, *(piece[0] for piece in self.pieces)])
        self.limit = np.partition(lots, self.count - 1)[self.count - 1]
        self.pieces = [
            (lots[keep], rows[keep], values[keep])
            for lots, rows, values in self.pieces
            if (keep := lots <= self.limit).any()
        ]

    def drawn(self) -> tuple[Array, Array]:
        """The row numbers and the values, in random order."""
        lots, rows, values = (np.concatenate(parts) for parts in zip(*self.pieces, strict=True))
        order = np.argsort(lots)[: self.count]
        return rows[order], values[order]
