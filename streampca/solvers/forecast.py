"""A forecast of the error of a float32 scatter matrix, from a small sample of the data.

It only chooses the arithmetic of a pass. The result's error is always estimated from the pass itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from dask.typing import Key

from streampca.block import Block, positions
from streampca.engine.partition import Inputs, Read
from streampca.moments import LowRankFactor
from streampca.preprocess import column_squares
from streampca.solvers.passes import Passes
from streampca.solvers.precision import can_sample, has_few_modes, sample_lines
from streampca.typing import Array

_MOST_BLOCKS = 4
_READ_SHARE = 32  # one in so many blocks of a file may be read twice
_ROUNDING = (
    1.7e-4  # the error of a plain product over a column's sum of squares, times the root of its length
)


@dataclass(frozen=True, eq=False)
class _ThinnedRead:
    """Keeps about `count` evenly spaced rows or columns of another read's block."""

    read: Read
    count: int
    by_rows: bool

    @property
    def keys(self) -> Sequence[Key]:
        return self.read.keys

    @property
    def place(self) -> object:
        return self.read.place, self.count

    @property
    def first_column(self) -> int:
        return self.read.first_column

    def __call__(self, inputs: Inputs, *chunks: Array) -> Block:
        block = self.read(inputs, *chunks)
        length = block.values.shape[not self.by_rows]
        kept = np.linspace(0, length, min(self.count, length), endpoint=False, dtype=int)
        if self.by_rows:
            return Block(block.values[kept], positions(block.rows)[kept], block.columns)
        return Block(block.values[:, kept], block.rows, positions(block.columns)[kept])


def _no_rows(_: Array) -> LowRankFactor:
    return LowRankFactor()


def forecast_error(passes: Passes) -> float:
    """Return about how large an error estimate plain float32 products would give, or 0 if unknown."""
    source, problem, partition = passes.data.source, passes.problem, passes.partition
    sends_all = source.in_memory and passes.executor.resources.remote
    if not can_sample(source, problem) or partition.graph or sends_all:
        return 0.0
    reads, side = partition.reads, passes.shape[passes.by_rows]
    affordable = len(reads) if source.in_memory else len(reads) // _READ_SHARE
    if not (count := min(max(affordable, not has_few_modes(source, problem)), _MOST_BLOCKS)):
        return 0.0
    # The middle of each stretch, as the edges of a map or of a record are seldom typical.
    chosen = [reads[(2 * stretch + 1) * len(reads) // (2 * count)] for stretch in range(count)]
    lines = sample_lines(source, problem) + problem.design.width * passes.by_rows
    thinned = partition.select(_ThinnedRead(read, -(-lines // count), passes.by_rows) for read in chosen)
    if (sample := passes.subsample(_no_rows, thinned)) is None:
        return 0.0
    rows = np.concatenate(sample.statistics.scatter.parts, dtype=np.float64) * sample.pending
    modes = problem.expected_modes(side)
    if len(rows) < 1.1 * modes + 32 or rows.shape[1] < modes or not rows.any():  # too much of it was masked
        return 0.0
    rows = (rows / np.abs(rows).max()).astype(np.float32)
    weakest = float(scipy.linalg.eigvalsh(rows @ rows.T, driver="evd", check_finite=False)[-modes])
    # The stronger columns make up the stronger modes, and so bring little rounding to this one.
    variance = np.sort(column_squares(rows))[-modes]
    weakest /= 1 - modes / len(rows)  # the stronger modes have used up that share of the sample
    rounding = _ROUNDING / np.sqrt(passes.shape[not passes.by_rows])
    return float(rounding * variance / weakest) if weakest > 0 else np.inf
