"""New data as the weighted anomalies that a model's statistics are about."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import isclose, prod

import numpy as np

from streampca.block import Block, Index, positions
from streampca.errors import InputError
from streampca.graph import Executor, cut, fold, smallest_strip
from streampca.lapack import subtract_product
from streampca.models.fitted import FitResult
from streampca.models.jobs import locate, model_places
from streampca.preprocess import Design, SampleMetadata
from streampca.preprocess.regression import subtract_row
from streampca.readers import Source
from streampca.solvers.costs import enough_memory
from streampca.sums import GroupSums
from streampca.typing import Array

_STRIP_ELEMENTS = 1 << 21
_BYTES_AN_ELEMENT = 40  # as read, as unmasked, as anomalies, and without gaps
_STATES_A_LANE = 3


@dataclass(frozen=True, eq=False)
class Anomalies:
    """The preprocessor, for blocks that hold any of the columns in any order.

    Attributes:
        baseline: what `origin` leaves to be taken off, or None where that is negligible.
        multiplier: None where all are 1.
    """

    places: Array | None
    origin: Array
    baseline: Array | None
    multiplier: Array | None
    design: Design
    samples: SampleMetadata

    @classmethod
    def of(
        cls, fitted: FitResult, order: Array | None, samples: SampleMetadata, dtype: type[np.floating]
    ) -> Anomalies:
        pre, system = fitted.preprocessor, fitted.eigensystem
        origin, baseline = pre.mean.astype(dtype), pre.coefficients.copy()
        baseline[:1] += pre.origin - origin
        negligible = np.sum((baseline * pre.multiplier) ** 2) <= 1e-10 * system.discarded(system.n_modes)[0]
        return cls(
            model_places(fitted, order),
            origin,
            None if negligible and pre.design.width <= 1 else baseline.astype(dtype),
            None if (pre.multiplier == 1).all() else pre.multiplier.astype(dtype),
            pre.design,
            samples,
        )

    def on(self, columns: Index) -> Callable[[Block], Array]:
        """A function from a block of these columns to a new array of its unmasked anomalies."""
        places, used = locate(self.places, columns)
        origin = self.origin[places]
        baseline = None if self.baseline is None else np.ascontiguousarray(self.baseline[:, places])
        multiplier = None if self.multiplier is None else self.multiplier[places]

        def anomalies_of(block: Block) -> Array:
            values = block.values if used is None else block.values.take(used, axis=1, mode="wrap")
            values = subtract_row(values, origin)
            if baseline is not None and values.size:
                design = self.design.columns(self.samples.take(block.rows), len(values))
                subtract_product(values, design, baseline)
            if multiplier is not None:
                values *= multiplier
            return values

        return anomalies_of

    def whole(self, block: Block) -> Array:
        """The anomalies of whole rows, in the model's order."""
        values = self.on(block.columns)(block)
        order = np.argsort(positions(locate(self.places, block.columns)[0]), kind="stable")
        return values if (np.diff(order) == 1).all() else values[:, order]


@dataclass(eq=False)
class SamplePasses:
    """Runs sums over the samples of a fit, and counts the reads."""

    source: Source
    anomalies: Anomalies
    fitted: FitResult
    executor: Executor
    count: int = 0

    def __call__(self, new_state: Callable[[], GroupSums]) -> GroupSums:
        source, empty = self.source, new_state()
        chunk = 24 * smallest_strip(source, None)
        least = _STATES_A_LANE * empty.nbytes + _BYTES_AN_ELEMENT * source.n_features + chunk
        if least > self.executor.memory:
            raise InputError(f"this statistic does not fit the budget: give memory={enough_memory(least)}")
        lanes = max(1, min(self.executor.cores, self.executor.memory // (2 * least)))
        room = (self.executor.memory // lanes - least) // _BYTES_AN_ELEMENT
        elements = max(1, min(room, max(_STRIP_ELEMENTS, prod(empty.shape))))
        tiling = cut(source, "rows", elements, max_rows=1 + room // source.n_features)
        step = partial(_add_block, self.anomalies, self.fitted.missing, new_state)
        self.count += 1
        state: GroupSums | None = fold(
            tiling.strips, tiling.graph, step, replace(self.executor, lanes=lanes), "read samples"
        )
        if state is None or not state.count:
            raise InputError(
                "the data has no samples with values: pass the data that the model was fitted to"
            )
        if self.anomalies.samples.weights is None:  # only a fit's own passes have its weights
            self._check_same_samples(state)
        return state

    def _check_same_samples(self, state: GroupSums) -> None:
        """The variance tells of weights that keep the count, which a model need not remember."""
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
    anomalies: Anomalies,
    missing: str,
    new_state: Callable[[], GroupSums],
    state: GroupSums | None,
    block: Block,
) -> GroupSums:
    state = state or new_state()
    values, weights = anomalies.whole(block), anomalies.samples.take(block.rows).weights
    keep = np.isfinite(squares := np.vecdot(values, values))
    if not keep.all():
        gaps = np.isnan(values)
        gappy = gaps.any(axis=1) & ~gaps.all(axis=1) & (True if weights is None else weights > 0)
        if np.isinf(values).any() or (gappy.any() and missing not in ("mean", "drop_samples")):
            raise InputError(
                "the data has NaN or inf where the fit had values: pass the data that was fitted"
            )
        if missing == "mean":
            values[gaps], keep = 0, keep | gappy
        values, weights = values[keep], None if weights is None else weights[keep]
        squares = np.vecdot(values, values)
    state.squares += float(squares.sum())
    state.update(Block(values, positions(block.rows)[keep], slice(0, values.shape[1]), weights))
    return state
