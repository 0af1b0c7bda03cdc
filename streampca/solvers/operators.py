"""The matrix that the randomized solver multiplies by, one pass over the data at a time.

By rows it is the scatter matrix of the scaled anomalies, and by columns their Gram matrix. Neither is formed.
The first pass finds the mask, baseline and scale as well.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from streampca.block import as_slice
from streampca.engine import CACHE, TEAM, WARM_START, Executor, Partition, Reduction, Team, joined_panels
from streampca.linalg.blas import subtract_product
from streampca.moments import Counts, PanelSums, ScatterProduct, SufficientStatistics
from streampca.moments.sketch import SKETCH_ROWS, divide_or_zero
from streampca.preprocess import BlockPreprocessor, Preprocessor, Regression, column_squares
from streampca.preprocess.regression import FLOAT32_RANGE, Basis, check_range, pseudo_inverse
from streampca.solvers.conclude import keeps_residuals
from streampca.solvers.panel_product import PanelProduct, first_means, weighted_design
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.precision import float32_holds_residuals
from streampca.solvers.problem import split
from streampca.solvers.solver import NotConverged
from streampca.typing import Array

_WARM_SHARES = (0.04, 0.1)  # of the blocks, which each step of a warm start reads
_FEW_BLOCKS = 10  # so few have no warm start
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_CANCELLATION = 30  # a correction of the baseline may remove this many times the variance that it leaves
_MOST_BASELINES = 3
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 1 << 14, 1 << 19  # of the design matrix


class Product(NamedTuple):
    """What a pass tells besides the products, which it has written in place.

    Attributes
    ----------
    unit : float
        What the products have been divided by, to keep their squares in range.
    energy : ndarray of shape (k,) or None
        Each vector's dot product with its image, as a sum of squares. None where the products are only
        approximate, and so are no more than a better start.
    rescaling : ndarray of shape (size,) or None
        Where the pass has changed the scaling, the products are those of the vectors times this.
    """

    unit: float
    energy: Array | None
    rescaling: Array | None = None


def _spread_out(partition: Partition, step: int, multiple: int = 1) -> Partition:
    """Pick the blocks for a step of a warm start. The golden ratio keeps them out of step with any season."""
    total = len(partition.reads)
    count = multiple * ceil(_WARM_SHARES[step] * total / multiple)
    numbers = (np.arange(count) + step * total) * _GOLDEN_RATIO % 1 * total
    return partition.select(partition.reads[number] for number in np.unique(numbers.astype(int)))


class Operator(ABC):
    """A symmetric matrix that is known through passes over the data.

    Attributes
    ----------
    size : int
        Its side.
    dtype : dtype
        That of the vectors that it takes.
    first : FirstPass or None
        What the first pass has found.
    spare_rows : int
        The rows that the next pass needs below its products.
    residuals : list of ndarray, or None
        All the residuals, if a first pass by rows has had room to keep them for later updates.
    sketch : ndarray of shape (SKETCH_ROWS, size) or None
        Their sketch, if it has kept that instead.
    """

    size: int
    dtype: np.dtype[Any]

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.first: FirstPass[Any] | None = None
        self.spare_rows = 0
        self.residuals: list[Array] | None = None
        self.sketch: Array | None = None

    @abstractmethod
    def warm_start(self, step: int, vectors: Array, out: Array) -> bool:
        """Write rough products from a few blocks, and return whether it did. Step 0 may ignore `vectors`."""

    @abstractmethod
    def apply(self, vectors: Array, out: Array, scores: Array | None) -> Product:
        """Make a pass that writes the products into `out`, and the data's own products into `scores`."""

    @abstractmethod
    def restricted(self, vectors: Array) -> Array:
        """Return the entries of vectors at the `index` of the first pass."""


def _gram_product(vectors: Array, index: Array) -> ScatterProduct:
    return ScatterProduct.of(vectors if len(index) == vectors.shape[1] else vectors[:, index])


class GramOperator(Operator):
    """The Gram matrix, from blocks of whole columns. It is zero for a sample with no values."""

    def __init__(self, passes: Passes) -> None:
        super().__init__(passes)
        self.size, self.dtype = passes.shape[0], np.dtype(np.float64)

    def warm_start(self, step: int, vectors: Array, out: Array) -> bool:
        if len(self.passes.partition.reads) < _FEW_BLOCKS:
            return False
        start, blocks = partial(_gram_product, vectors), _spread_out(self.passes.partition, step)
        if (found := self.passes.subsample(start, blocks)) is not None:
            self._write(found, found.statistics.scatter, out)
        return found is not None

    def apply(self, vectors: Array, out: Array, scores: Array | None) -> Product:
        if self.first is not None:
            return self._write(self.first, self.passes.multiply(self.first, self.restricted(vectors)), out)
        self.first = self.passes.first(partial(_gram_product, vectors))
        product, self.first.statistics.scatter = self.first.statistics.scatter, None
        return self._write(self.first, product, out)

    def restricted(self, vectors: Array) -> Array:
        assert self.first is not None
        return vectors if len(self.first.index) == self.size else vectors[:, self.first.index]

    def _write(self, first: FirstPass[Any], product: ScatterProduct, out: Array) -> Product:
        if not np.isfinite(product.image).all():
            raise NotConverged(np.inf)
        unit = float(product.energy.max()) or 1.0
        out.fill(0)
        out[:, first.index] = product.image / unit
        return Product(unit, product.energy)


class ScatterOperator(Operator):
    """The scatter matrix of the scaled anomalies, from panels of whole rows.

    Every pass subtracts the same provisional baseline, from the first rows or from a warm start. The first
    pass regresses what is left on the design, and the products are corrected for that fit. A baseline that
    proves so poor that this would cost digits is replaced, and the first pass is made again.

    Attributes
    ----------
    baseline : BlockPreprocessor
        Subtracts the provisional baseline.
    multiplier : ndarray of shape (p,)
        The scaling of the features, which is provisional too until the first pass.
    fitted : ndarray of shape (rank, p)
        What the provisional baseline leaves, along an orthonormal basis of the design.
    to_basis : ndarray of shape (rank, q)
        Turns products with the design into products with that basis.
    """

    first_means = staticmethod(first_means)

    def __init__(self, passes: Passes, team: Team) -> None:
        super().__init__(passes)
        self.team, self.dtype = team, np.dtype(np.float32 if passes.float32 else np.float64)
        self.size = passes.shape[1]
        columns, mean = self._first_means()
        self.size, self.baselines = len(columns), 0
        self.keeps_rows = not passes.blocks.sparse_rows and keeps_residuals(
            passes, passes.shape[0], self.size
        )
        self.spare_rows = SKETCH_ROWS * (passes.sketch and not self.keeps_rows)
        self.multiplier = passes.problem.scaling.weights_of(columns)
        self.panels = self._joined(passes.partition)

        design, ones = passes.problem.design, np.ones(self.size)
        rows = np.unique(np.linspace(0, passes.shape[0] - 1, _ROWS_AT_ONCE).astype(int))
        if design.degree and (some := passes.data.samples.take(rows)).times is not None:
            design = design.centred(some.times, np.ones(len(rows)) if some.weights is None else some.weights)
        mean *= design.center
        self._set_baseline(
            Preprocessor(columns, design, mean, np.empty((0, self.size)), mean, ones, ones, ones[:0])
        )

    def _joined(self, partition: Partition) -> Partition:
        """Make panels of the plan's size in bytes, which hold more rows where features are masked."""
        blocks, n_features = self.passes.blocks, self.passes.shape[1]
        panels = joined_panels(
            partition,
            blocks.sub_block // n_features,
            n_features / self.size,
            blocks.readers,
            self.passes.executor.workers,
        )
        if not self.passes.executor.resources.shares_memory:
            return panels
        # New threads for each pass would each keep freed buffers in an allocator arena of their own.
        return replace(panels, inputs={**panels.inputs, TEAM: self.team})

    def _first_means(self) -> tuple[Array, Array]:
        """Read until a sample has values. Return the unmasked features, and rough means of them."""
        passes, start, found = self.passes, 0, list[tuple[Array, Array]]()
        reduction = Reduction(
            WARM_START, partial(self.first_means, passes.data.samples, passes.treatment), operator.add, list
        )
        while not found and (reads := passes.partition.reads[start : 2 * start + 1][: _FEW_BLOCKS**2]):
            found = passes.executor.reduce(reduction, self._joined(passes.partition.select(reads))) or []
            start += len(reads)
        if not found:
            passes.check_enough(None)
        mean = np.full(passes.shape[1], np.nan)
        for columns, values in reversed(found):
            mean[columns] = values
        return (columns := np.flatnonzero(~np.isnan(mean))), mean[columns]

    def _set_baseline(self, preprocessor: Preprocessor, *, float64: bool = False) -> None:
        self.baseline: BlockPreprocessor = preprocessor.for_blocks(
            self.passes.data.samples,
            np.float64 if float64 or self.keeps_rows else self.dtype,
            subtract="baseline" if len(preprocessor.coefficients) > 1 else "shift",
            scale=False,
            weight_rows=True,
        )

    def _adopt(self, found: FirstPass[Any]) -> None:
        """Take the baseline and the scaling that some rows have given as the provisional ones."""
        preprocessor = self.passes.problem.residual_preprocessor(
            found.statistics, (found.scale, found.multiplier)
        )
        self._set_baseline(
            preprocessor, float64=not float32_holds_residuals(found.statistics, found.multiplier)
        )

    def _product(self, *arguments: Any, **options: Any) -> PanelProduct:
        return PanelProduct(*arguments, **options)

    def _step(self, vectors: Array, **options: Any) -> PanelProduct:
        dtype = np.dtype(np.float64) if options.get("keeps_rows") else self.dtype
        with np.errstate(over="ignore"):
            factors = self.multiplier.astype(np.float64 if options.get("projects") else dtype)
        multiplier = factors if (self.multiplier != 1).any() else None
        # A checkpoint knows a pass by its operands, so these must not hold what earlier passes have cached.
        passes, baseline = self.passes, replace(self.baseline)
        return self._product(
            baseline, passes.treatment, dtype, vectors, multiplier, passes.problem.seed, **options
        )

    def _run(
        self, executor: Executor, label: str, step: PanelProduct, panels: Partition, out: Array
    ) -> PanelSums:
        """Make a pass whose Z ends up in `out`, which on one machine is the only copy of it."""
        in_place = bool(executor.team) and self.passes.writes_in_place and step.dtype == out.dtype
        if in_place:
            self.team.map(lambda tile: out[:, tile].fill(0), self.team.tiles(out.shape))
        sums = executor.reduce(
            Reduction(label, step, init=partial(step.start, out if in_place else None)), panels
        )
        assert sums is not None
        if not in_place:
            with np.errstate(over="ignore"):
                out[...], sums.image = sums.image, out
        return sums

    def _design_factor(self, ranges: Array, *, base: bool = False) -> tuple[Counts, Array]:
        """Count these runs of rows, or those of them in the `base` period, and factor their design matrix."""
        baseline, counts = self.baseline, Counts()
        width, inside = baseline.design.width, baseline.samples.in_base if base else None
        design, step = np.empty((0, width)), max(width, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // max(width, 1)))
        for start, stop in ranges:
            for low in range(start, stop, step):
                rows = np.arange(low, min(low + step, stop))
                rows = rows if inside is None else rows[inside[rows]]
                counts += Counts.of(len(rows), baseline.samples.take(rows))
                design = np.concatenate([design, weighted_design(baseline, rows)])
                design = Basis.of(design).rows if len(design) >= width + step else design
        return counts, Basis.of(design).rows if len(design) else design

    def _with_baseline(self, design: Array, data: Array) -> Regression:
        """Turn a fit to what the provisional baseline leaves into a fit to the values, in place."""
        baseline = self.baseline
        if baseline.coefficients is not None:
            subtract_product(data, -design, baseline.coefficients)
        centred = baseline.design if baseline.design.degree else None
        return Regression(baseline.shift.astype(np.float64), design, data, centred)

    def _regress(self, sums: PanelSums) -> FirstPass[Any] | None:
        """Finish the regression of the rows that a pass has measured. Return None if there are none."""
        baseline, problem = self.baseline, self.passes.problem
        if not sums.row_ranges:
            return None
        ranges, width = np.concatenate(sums.row_ranges), baseline.design.width
        counts, design = self._design_factor(ranges)
        self.to_basis = pseudo_inverse(design).T
        check_range(sums.squares, min(counts.weight / counts.rows, 1), sums.squares.any)
        data, base = self.to_basis @ sums.design_values[:width], None
        if baseline.design.has_base and len(rows := self._design_factor(ranges, base=True)[1]):
            base = self._with_baseline(rows, pseudo_inverse(rows).T @ sums.design_values[width:])
        sums.design_values = np.empty((0, 0))
        self.fitted = data.astype(np.float64 if self.keeps_rows else self.dtype)
        squares = np.maximum(sums.squares - column_squares(data), 0)
        regression = replace(self._with_baseline(design, data), base=base)
        statistics = SufficientStatistics[Any](baseline.columns, counts, regression, squares, None, [ranges])
        statistics = problem.of_anomalies(statistics, add=False)
        scale, multiplier = problem.factors_of(statistics)
        if self.passes.float32 and not _in_float32_range(
            squares, multiplier, bool(problem.scaling.standardize)
        ):
            raise NotConverged(np.inf)
        return FirstPass(statistics, scale, multiplier, baseline.columns, multiplier)

    def _baseline_will_do(self, found: FirstPass[Any], uncorrected: Array) -> bool:
        """Return whether the correction has left every feature its digits, or has removed only rounding."""
        statistics, precision = found.statistics, np.finfo(self.baseline.dtype).eps
        if self.baseline.dtype == np.float32 and not float32_holds_residuals(statistics, found.multiplier):
            return False
        regression = statistics.regression
        sizes = statistics.counts.weight * regression.origin**2 + column_squares(regression.data)
        return bool((uncorrected <= _CANCELLATION * statistics.squares + 16 * precision**2 * sizes).all())

    def _correct(self, sums: PanelSums, count: int, unit: float) -> Array:
        """Take the design out of Z, and scale its first `count` rows. Return Y along the design's basis."""
        along, image = self.to_basis @ sums.design_left, sums.image

        def correct(tile: slice) -> bool:
            with np.errstate(all="ignore"):
                subtract_product(image[:, tile], along.T, self.fitted[:, tile])
                image[:count, tile] *= (self.multiplier[tile] / unit).astype(image.dtype)
                return bool(np.isfinite(image[:, tile].sum()))

        if not all(self.team.map(correct, self.team.tiles(image.shape))):
            raise NotConverged(np.inf)
        return np.asarray(along)

    def warm_start(self, step: int, vectors: Array, out: Array) -> bool:
        passes = self.passes
        # Tasks that chunks share, such as a mean over time, would be computed again for each step.
        if len(passes.partition.reads) < _FEW_BLOCKS or passes.partition.graph:
            return False
        panels = self._joined(_spread_out(passes.partition, step, min(passes.blocks.readers, 2)))
        # A sketch is as good a start as the product of random vectors, for half the work.
        product = self._step(
            vectors if step else vectors[:1], measures=True, sketch_rows=0 if step else len(out) - 1
        )
        sums = self._run(passes.executor, WARM_START, product, panels, out)
        if (found := self._regress(sums)) is None:
            return False
        total = float(found.statistics.squares @ found.multiplier**2)
        self.multiplier = found.multiplier
        self._correct(sums, len(out), (float(sums.energy.max()) if step else total**0.5) or 1.0)
        self._adopt(found)
        if step and passes.problem.scaling.standardize and (varies := found.multiplier > 0).any():
            # A feature that is constant here may vary elsewhere, and so must not drop out of the vectors.
            guess = passes.problem.scaling.weights_of(found.index) / np.median(found.scale[varies])
            self.multiplier = np.where(varies, found.multiplier, guess)
        return True

    def _first_pass(self, vectors: Array, out: Array, scored: int) -> tuple[PanelSums, FirstPass[Any]]:
        """Make a pass that also finds the regression and the scaling, and keeps what later updates need."""
        passes = self.passes
        step = self._step(
            vectors,
            sketch_rows=self.spare_rows,
            measures=True,
            scored=scored,
            keeps_rows=self.keeps_rows,
            caches=not self.keeps_rows or not passes.float32,  # rows are kept in float64
        )
        with passes.reading_all() as executor:
            sums = self._run(executor, passes.label, step, self.panels, out)
        found = self._regress(sums)
        passes.check_enough(None if found is None else found.statistics)
        assert found is not None
        return sums, found

    def _later_pass(self, vectors: Array, out: Array, scored: int) -> PanelSums:
        passes, step = self.passes, self._step(vectors, scored=scored, caches=True, projects=not len(out))
        passes.made += 1
        sums = self._run(passes.executor, passes.label, step, self.panels, out)
        passes.from_cache += not sums.panels_read
        return sums

    def apply(self, vectors: Array, out: Array, scores: Array | None) -> Product:
        count, scored, rescaling = len(vectors), 0 if scores is None else len(scores), None
        multiplier = self.multiplier
        if (found := self.first) is not None:
            sums = self._later_pass(vectors, out, scored)
        else:
            sums, found = self._first_pass(vectors, out, scored)
            if not np.allclose(found.multiplier, self.multiplier, rtol=1e-15, atol=0):
                rescaling = divide_or_zero(self.multiplier, found.multiplier)
            self.multiplier, self.baselines = found.multiplier, self.baselines + 1
            if self.baselines == _MOST_BASELINES or self._baseline_will_do(found, sums.squares):
                self.first = found
        put_back = np.zeros((len(self.to_basis), count))
        if (extra := split(found.statistics)[1]) is not None:  # the sketch stays that of the residuals
            put_back = (extra * multiplier) @ vectors.T
            subtract_product(sums.image[:count], -put_back.T, extra)
            sums.energy += column_squares(put_back)
        unit = float(sums.energy.max()) or 1.0
        along = self._correct(sums, count, unit)
        if self.first is None:
            self._adopt(found)
            if (cache := self.panels.inputs.get(CACHE)) is not None:
                cache.clear()  # its panels are less the old baseline
            return Product(unit, None)
        if self.spare_rows:
            self.sketch, self.spare_rows = out[count:].copy(), 0
        if sums.rows:
            self.residuals = [self._less_design(*part, self.fitted) for part in sums.rows]
        while scores is not None and sums.scores:
            rows, left = sums.scores.pop()
            scores[:, rows] = self._less_design(rows, left, along[:, :scored] - put_back[:, :scored]).T
        return Product(unit, sums.energy - column_squares(along[:, :count]), rescaling)

    def project(self, vectors: Array, *, scored: bool) -> tuple[Array, Array | None]:
        """Make a pass for `Y.T @ Y`, where Y is the anomalies times the vectors. Add Y if `scored`."""
        sums = self._later_pass(vectors, vectors[:0], len(vectors) * scored)
        along = self.to_basis @ sums.design_left
        scores = np.full((self.passes.shape[0], len(vectors)), np.nan, self.dtype) if scored else None
        while scores is not None and sums.scores:
            rows, left = sums.scores.pop()
            scores[as_slice(rows)] = self._less_design(rows, left, along)
        return sums.energy - along.T @ along, scores

    def _less_design(self, rows: Array, values: Array, along: Array) -> Array:
        """Subtract in place from the values of some rows what lies `along` the design's basis."""
        subtract_product(values, weighted_design(self.baseline, rows) @ self.to_basis.T, along)
        return values

    def restricted(self, vectors: Array) -> Array:
        return vectors


def _in_float32_range(squares: Array, multiplier: Array, standardized: bool) -> bool:
    """Return whether float32 holds the products of the features that matter."""
    least = squares[squares * multiplier > 0].min(initial=1) if standardized else 1
    sizes = (squares.max(), (squares * multiplier**2).max(), least)
    return all(FLOAT32_RANGE[0] < size < FLOAT32_RANGE[1] for size in sizes)
