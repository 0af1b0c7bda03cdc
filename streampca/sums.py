"""Sums over groups of samples: the one mergeable state behind the statistics that read data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from streampca.block import Block, positions
from streampca.typing import Array

_TILE_ROWS = 2048
_TILE_ENTRIES = 2**20


@dataclass
class GroupSums:
    """Adds up `term(group, samples)`, where runs of `run` rows are dealt to the groups in turn.

    Attributes:
        term: a sum over the rows of float64 samples, which are scaled by their root weights.
        shape: the shape of a term.
        pooled: whether all groups add to one total, that of group 0.
        sums: the total of each group that has had samples.
        count: the number of samples seen.
        squares: the sum of their squared lengths, where the pass keeps it.
    """

    term: Callable[[int, Array], Array]
    shape: tuple[int, ...]
    n_groups: int = 1
    run: int = 2**62
    pooled: bool = False
    sums: dict[int, Array] = field(default_factory=dict)
    count: int = 0
    squares: float = 0.0

    @property
    def nbytes(self) -> int:
        """The most that one state can hold."""
        return 8 * (1 if self.pooled else self.n_groups) * int(np.prod(self.shape))

    def update(self, block: Block) -> None:
        groups = positions(block.rows) // self.run % self.n_groups
        tile = min(_TILE_ROWS, max(32, _TILE_ENTRIES // block.values.shape[1]))
        cuts = np.union1d(np.flatnonzero(np.diff(groups)) + 1, np.arange(0, len(groups), tile))
        for start, stop in pairwise([*cuts, len(groups)]):
            samples = block.values[start:stop].astype(float, copy=False)
            if block.weights is not None:
                samples = samples * np.sqrt(block.weights[start:stop, None])
            group = int(groups[start])
            self._add(0 if self.pooled else group, self.term(group, samples))
        self.count += len(groups)

    def merge(self, other: GroupSums) -> GroupSums:
        merged = replace(self, sums=dict(self.sums), count=self.count + other.count)
        merged.squares += other.squares
        for group, total in other.sums.items():
            merged._add(group, total)
        return merged

    def _add(self, group: int, term: Array) -> None:
        self.sums[group] = self.sums[group] + term if group in self.sums else term


RunPass: TypeAlias = Callable[[Callable[[], GroupSums]], GroupSums]
"""Reads the preprocessed data once, into states made by the given function, and merges them."""
