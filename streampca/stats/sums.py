"""Sums over groups of samples: the reduction behind every statistic that reads the data again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from streampca.block import Block, positions
from streampca.typing import Array

# The most rows and values that are converted to float64 at once.
_MAX_ROWS = 2048
_MAX_VALUES = 2**20


@dataclass
class GroupSums:
    """The sum of `term(group, samples)` for each group of samples.

    Runs of `run_length` consecutive rows are assigned to the `n_groups` groups in rotation.

    Attributes
    ----------
    term : callable
        A sum over the rows of float64 samples, which are scaled by the roots of their weights.
    shape : tuple of int
        The shape of a term.
    pooled : bool
        Whether all groups add to one total, that of group 0.
    sums : dict
        The total of each group that has had samples.
    count : int
        The number of samples seen.
    squares : float
        The sum of their squared norms, which the caller may accumulate here.
    """

    term: Callable[[int, Array], Array]
    shape: tuple[int, ...]
    n_groups: int = 1
    run_length: int = 2**62
    pooled: bool = False
    sums: dict[int, Array] = field(default_factory=dict)
    count: int = 0
    squares: float = 0.0

    @property
    def nbytes(self) -> int:
        """The most memory that the sums can take."""
        return 8 * (1 if self.pooled else self.n_groups) * int(np.prod(self.shape))

    def update(self, block: Block) -> None:
        groups = positions(block.rows) // self.run_length % self.n_groups
        step = min(_MAX_ROWS, max(32, _MAX_VALUES // block.values.shape[1]))
        cuts = np.union1d(np.flatnonzero(np.diff(groups)) + 1, np.arange(0, len(groups), step))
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


SumSamples: TypeAlias = Callable[[Callable[[], GroupSums]], GroupSums]
"""A function that reads the preprocessed data once, into `GroupSums` from a factory, and merges them."""
