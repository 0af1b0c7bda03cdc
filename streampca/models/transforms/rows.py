"""Work that needs all of a sample's anomalies at once: nonlinear scores, and passes for statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import isclose, prod

import numpy as np

from streampca.block import Block, positions
from streampca.engine import Executor, Footprint, Reduction, WholeRowMap, enough_memory
from streampca.errors import InputError, infinite_value
from streampca.layout import Layout
from streampca.models.result import FitResult
from streampca.preprocess import BlockPreprocessor, Preprocessor, SampleMetadata
from streampca.readers import Source
from streampca.solvers.gaps import FILL_FIRST
from streampca.stats.sums import GroupSums
from streampca.typing import Array

_BLOCK_VALUES = 1 << 21
_BYTES_PER_VALUE = 32  # as unmasked, as anomalies, without gaps, and weighted


def refuse_iterator(model: object, data: object) -> None:
    """Raise if `data` is an iterator, for a model that must read it more than once."""
    if isinstance(data, Iterator):
        raise InputError(f"{type(model).__name__} cannot be fitted to an iterator: give files or an array")


@dataclass(frozen=True, eq=False)
class WholeRows:
    """The anomalies of new data, for a model that has no climatology or trend and allows no gaps."""

    preprocessor: Preprocessor
    block_preprocessor: BlockPreprocessor
    layout: Layout
    max_rows: int

    @classmethod
    def of(cls, fitted: FitResult, order: Array | None, rows: int) -> WholeRows:
        """Prepare to work on at most `rows` rows at a time."""
        pre = fitted.preprocessor
        return cls(pre, pre.for_blocks(SampleMetadata(), order=order), fitted.layout, max(1, rows))

    def iter_rows(self, block: Block) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the positions in the block, unmasked values and anomalies of the rows that are not empty."""
        for batch in self.block_preprocessor.iter_rows(block, self.max_rows):
            rows, values, anomalies = positions(batch.rows), batch.values, batch.anomalies
            if not np.isfinite(values).all():
                present = self._check_complete(values, positions(block.rows)[rows])
                rows, values, anomalies = rows[present], values[present], anomalies[present]
            if len(rows):
                yield rows, values, anomalies

    def _check_complete(self, values: Array, samples: Array) -> Array:
        """Return a mask of the rows that are not all NaN. Raise for a gap or an infinity in one of those."""
        present = ~np.asarray(np.isnan(values).all(axis=1))
        if len(faults := np.argwhere(~np.isfinite(values) & present[:, None])):
            row, column = faults[0]
            where = f"{self.layout.describe(int(self.preprocessor.columns[column]))} of sample {samples[row]}"
            if np.isinf(values[row, column]):
                raise infinite_value(where)
            raise InputError(f"the data has a gap (NaN) in {where}. {FILL_FIRST}")
        return present


@dataclass(frozen=True, eq=False)
class WholeRowScores(WholeRowMap):
    """The row map that gives a function of the anomalies, and NaN for a sample with no values."""

    rows: WholeRows
    of_anomalies: Callable[[Array], Array]

    def step(self, state: None, block: Block) -> Array:
        scores = np.full((len(block.values), *self.shape), np.nan, self.dtype)
        for rows, _, anomalies in self.rows.iter_rows(block):
            scores[rows] = self.of_anomalies(anomalies)
        return scores


@dataclass(eq=False)
class SamplePasses:
    """Passes over the anomalies of the fitted samples, for the bootstrap and cross-validation.

    It is a `streampca.stats.sums.SumSamples`, and `count` is the number of passes so far.
    """

    source: Source
    preprocessor: BlockPreprocessor
    fitted: FitResult
    executor: Executor
    count: int = 0

    def __call__(self, new_state: Callable[[], GroupSums]) -> GroupSums:
        """Read the data once into states from `new_state`, and return their sum."""
        empty = new_state()
        size = max(_BLOCK_VALUES, prod(empty.shape)) // 2
        footprint = Footprint("rows", size, per_value=0, per_block_value=_BYTES_PER_VALUE, state=empty.nbytes)
        if (needed := self.executor.plan(self.source, footprint).memory) > self.executor.memory:
            raise InputError(f"this statistic does not fit the budget: give memory={enough_memory(needed)}")
        # An empty sample leaves gaps in the windows that it lies in, and the fit skipped those.
        missing = self.fitted.missing if self.fitted.lagging is None else "drop_samples"
        update = partial(_add_block, self.preprocessor, missing)
        state = self.executor.reduce(
            Reduction("read samples", update, init=new_state, footprint=footprint), self.source
        )
        self.count += 1
        if state is None or not state.count:
            raise InputError(
                "the data has no samples with values: pass the data that the model was fitted to"
            )
        if self.preprocessor.samples.weights is None:  # only a fit's own passes have its weights
            self._check_same_samples(state)
        return state

    def _check_same_samples(self, state: GroupSums) -> None:
        """Compare count and variance with the fit's. The variance reveals weights that sum to the count."""
        system = self.fitted.eigensystem
        squares = system.total_variance * (system.n_samples - system.ddof)
        # Here a gap counts as no anomaly, which is not quite what every fit fills it with.
        alike = self.fitted.report.filled_gaps or not squares or isclose(state.squares, squares, rel_tol=1e-4)
        if not (isclose(state.count, system.n_samples) and alike):
            raise InputError(
                f"this needs the fit's {system.n_samples:.10g} samples, equally weighted, and these "
                f"{state.count} differ: pass those (a window's only), or after `sample_weight` or "
                "`half_life` choose a method that takes no data"
            )


def _add_block(
    preprocessor: BlockPreprocessor,
    missing: str,
    state: GroupSums,
    block: Block,
) -> GroupSums:
    """Add the anomalies of whole rows to the state, with gaps treated as the fit treated them."""
    anomalies, weights = preprocessor.apply(block), preprocessor.samples.weights_at(block.rows)
    keep = np.isfinite(squares := np.vecdot(anomalies, anomalies))
    if not keep.all():
        gaps = np.isnan(anomalies)
        gappy = gaps.any(axis=1) & ~gaps.all(axis=1) & (True if weights is None else weights > 0)
        if np.isinf(anomalies).any() or (gappy.any() and missing not in ("mean", "drop_samples")):
            raise InputError(
                "the data has NaN or inf where the fit had values: pass the data that was fitted"
            )
        if missing == "mean":
            anomalies[gaps], keep = 0, keep | gappy
        anomalies, weights = anomalies[keep], None if weights is None else weights[keep]
        squares = np.vecdot(anomalies, anomalies)
    state.squares += float(squares.sum())
    state.update(Block(anomalies, positions(block.rows)[keep], slice(0, anomalies.shape[1]), weights))
    return state
