"""The passes of a fit, over blocks of whole rows or of whole columns.

Either kind of block can feed any accumulator. By rows, the accumulator runs over the features, and their
scaling is known only once the pass has ended. By columns, it runs over the samples and is given values that
are already scaled; one more pass then projects its vectors back to the features.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Generic

import numpy as np

from streampca.block import Block, positions
from streampca.engine import USABLE, WARM_START, BlockPlan, Executor, Footprint, Partition, Reduction
from streampca.moments import ColumnStatistics, Counts, ScatterProduct, SufficientStatistics
from streampca.moments.statistics import A
from streampca.preprocess import (
    BaselineMap,
    BlockPreprocessor,
    GapTreatment,
    Regression,
    SampleMetadata,
    drop_missing,
)
from streampca.preprocess.preprocessor import Subtract
from streampca.preprocess.regression import (
    weighted_basis,
)
from streampca.solvers.precision import float32_holds_residuals
from streampca.solvers.problem import Data, Problem
from streampca.solvers.spectrum import check_counts, incomplete_base
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class FirstPass(Generic[A]):
    """What the first pass has found.

    Attributes
    ----------
    statistics : SufficientStatistics
        The mask, the regression, and as `scatter` the accumulator that the solver chose. They are those of
        the centred anomalies.
    scale, multiplier : ndarray of shape (n_unmasked,)
        Each feature's scale, and its weight over that.
    index : ndarray of int
        The features (by rows) or the samples (by columns) that the accumulator runs over.
    pending : ndarray
        The multiplier along `index` that the accumulator has not been given. By columns it is all ones.
    """

    statistics: SufficientStatistics[A]
    scale: Array
    multiplier: Array
    index: Array
    pending: Array


@dataclass(frozen=True, eq=False)
class _FirstPassStep:
    """Finds the mask of each block, regresses it on the design, and gives the residuals to an accumulator."""

    problem: Problem
    samples: SampleMetadata
    treatment: GapTreatment | None
    sub_block: int
    float32: bool

    def by_rows(
        self, start: Callable[[Array], A], state: SufficientStatistics[A] | None, block: Block
    ) -> SufficientStatistics[A] | None:
        parts = map(self._drop_missing, block.split_rows(self.sub_block))
        return SufficientStatistics.absorb(
            state, parts, self.problem.design, self.samples, start, float32=self.float32
        )

    def by_columns(
        self, start: Callable[[Array], A], state: ColumnStatistics[A] | None, block: Block
    ) -> ColumnStatistics[A] | None:
        problem = self.problem
        parts = map(self._drop_missing, block.split_columns(self.sub_block, problem.tied_columns))
        extra = problem.extra_rows if problem.has_extra_rows else None
        return ColumnStatistics.absorb(
            state, parts, problem.design, self.samples, start, self._multiplier, extra, float32=self.float32
        )

    def _drop_missing(self, block: Block) -> Block:
        return drop_missing(block, self.samples, self.treatment, verify=False)

    def _multiplier(self, columns: Array, fit: Regression, squares: Array, counts: Counts) -> Array:
        if self.problem.scaling.standardize == "variable":  # its scale follows once it is all read
            return self.problem.scaling.weights_of(columns)
        return self.problem.factors(columns, fit, squares, counts)[1]


@dataclass(frozen=True, eq=False)
class _LaterPassStep:
    """Makes the residuals of each block with the mask and the preprocessor that the first pass found."""

    treatment: GapTreatment
    preprocessor: BlockPreprocessor
    by_rows: bool
    sub_block: int
    find_empty_rows: bool
    tied_columns: int = 1

    def _cleaned(self, block: Block) -> Block:
        block = self.treatment.apply(block, self.preprocessor.samples)
        return block.keep_rows(~np.isnan(block.values[:, 0])) if self.find_empty_rows else block

    def _residuals(self, block: Block) -> Array:
        return (self.preprocessor if self.by_rows else self.preprocessor.select(block.columns)).apply(block)

    def accumulate(self, start: Callable[[], A], state: A | None, block: Block) -> A | None:
        size = self.sub_block
        parts = block.split_rows(size) if self.by_rows else block.split_columns(size, self.tied_columns)
        for part in map(self._cleaned, parts):
            if part.values.size:
                state = start() if state is None else state
                state.add(self._residuals(part) if self.by_rows else self._residuals(part).T)
        return state

    def project(
        self, vectors: Array | None, pieces: list[tuple[Array, Array]], block: Block
    ) -> list[tuple[Array, Array]]:
        """Add the columns of a block with their residuals, or with `vectors` times those."""
        for part in map(self._cleaned, block.split_columns(self.sub_block)):
            if part.values.size:
                values = self._residuals(part) if vectors is None else vectors @ self._residuals(part)
                pieces.append((positions(part.columns), values))
        return pieces


def _place(pieces: list[tuple[Array, Array]], result: Array, columns: Array) -> None:
    """Move each piece to its columns of `result`, and free it."""
    while pieces:
        where, piece = pieces.pop()
        low, high = np.searchsorted(columns, where[[0, -1]])
        consecutive = high - low + 1 == len(where)
        result[:, slice(low, high + 1) if consecutive else np.searchsorted(columns, where)] = piece


@dataclass(eq=False)
class Passes:
    """What a solver is given: the problem, and the means to pass over its data, which are counted.

    Attributes
    ----------
    data : Data
        The source, and what is known of its samples.
    problem : Problem
        The options.
    treatment : GapTreatment or None
        What to do about gaps. None raises `GapsFound` at the first.
    executor : Executor
        Runs the passes.
    blocks : BlockPlan
        How the source is read.
    partition : Partition
        Its blocks.
    label : str
        Names the progress bars.
    float32 : bool
        Whether the large products may be in float32.
    sketch : bool
        Whether a truncated state is to have a sketch of what it lacks.
    start : ndarray of shape (k, n_features) or None
        Approximate modes, from which a solver that iterates may start.
    fallback_cost : callable
        Returns the time of the best plan of another solver, over that of this plan.
    made : int
        The passes so far.
    from_cache : int
        How many of them have read nothing but a cache.
    """

    data: Data
    problem: Problem
    treatment: GapTreatment | None
    executor: Executor
    blocks: BlockPlan
    partition: Partition
    label: str
    float32: bool = False
    sketch: bool = False
    start: Array | None = None
    fallback_cost: Callable[[], float] = lambda: np.inf
    made: int = 0
    from_cache: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of samples and of features, masked ones included."""
        return self.data.source.n_samples, self.data.source.n_features

    @property
    def by_rows(self) -> bool:
        """Whether the blocks hold whole rows, and not whole columns."""
        return self.blocks.axis == "rows"

    @property
    def spare(self) -> float:
        """The bytes of the budget that the plan leaves."""
        return self.executor.spare * USABLE

    @property
    def writes_in_place(self) -> bool:
        """Whether tasks put their results straight into place, so that those are not held twice."""
        return self.executor.resources.shares_memory and not self.executor.resources.resumable

    def first(self, start: Callable[[Array], A]) -> FirstPass[A]:
        """Make the pass that finds the mask, mean and scale, and fills an accumulator with the residuals.

        Parameters
        ----------
        start : callable
            Makes the empty accumulator, given the positions of the unmasked features (by rows) or samples (by
            columns). It must be picklable.

        Returns
        -------
        FirstPass
            The statistics, with the accumulator as their `scatter`.
        """
        with self.reading_all() as executor:
            found = self._first(executor, self.partition, start, self.label)
        self.check_enough(None if found is None else found.statistics)
        assert found is not None
        return found

    def reading_all(self) -> AbstractContextManager[Executor]:
        """Count a pass that reads every value, and return a context that gives its executor."""
        self.made += 1
        return self.executor.full_pass(None if self.treatment is None else self.treatment.rows)

    def expect(self, passes: int) -> None:
        """Tell the progress bar that about so many passes are still to come."""
        source = self.data.source
        self.executor.expect(passes, source.n_samples * source.n_features * source.item_size)

    def check_enough(self, statistics: SufficientStatistics[Any] | None) -> None:
        """Refuse data that has too few samples or features once its mask is known."""
        if statistics is None:
            return check_counts(self.problem, 0, 0, 0, 0)
        problem, counts, fit = self.problem, statistics.counts, statistics.regression
        if problem.design.has_base and not BaselineMap.of(problem.design, fit).is_determined(fit):
            raise incomplete_base()
        regressors = problem.n_regressors(fit)
        return check_counts(problem, counts.rows, counts.weight, len(statistics.columns), regressors)

    def subsample(self, start: Callable[[Array], A], partition: Partition) -> FirstPass[A] | None:
        """Do as `first` on some of the blocks, uncounted. Return None if they hold no values."""
        return self._first(self.executor, partition, start, WARM_START)

    def _first(
        self, executor: Executor, partition: Partition, start: Callable[[Array], A], label: str
    ) -> FirstPass[A] | None:
        problem = self.problem
        step = _FirstPassStep(problem, self.data.samples, self.treatment, self.blocks.sub_block, self.float32)
        if self.by_rows:
            statistics = executor.reduce(Reduction(label, partial(step.by_rows, start)), partition)
            if statistics is None:
                return None
            statistics = problem.of_anomalies(statistics, add=True)
            scale, multiplier = problem.factors_of(statistics)
            return FirstPass(statistics, scale, multiplier, statistics.columns, multiplier)
        # A variable that is scaled as a whole must be read to its end before it joins the others.
        by_variable, total = problem.scaling.standardize == "variable", None
        for _, reads in groupby(partition.reads, lambda read: by_variable and read.first_column):
            part = executor.reduce(Reduction(label, partial(step.by_columns, start)), partition.select(reads))
            if part is None:
                continue
            if by_variable:
                scale, multiplier = problem.factors_of(part.statistics())
                part.gram.rescale(multiplier.any() / scale[0])
            total = part if total is None else total.merge(part)
        if total is None:
            return None
        statistics = problem.of_anomalies(total.statistics(), add=False)
        return FirstPass(statistics, *problem.factors_of(statistics), total.rows, np.ones(len(total.rows)))

    def _later_step(
        self,
        first: FirstPass[Any],
        float32: bool,
        subtract: Subtract = "baseline",
        *,
        residuals: bool = False,
    ) -> _LaterPassStep:
        """Prepare to make the rows that the first pass accumulated, or else the unscaled `residuals`.

        Only blocks of columns are ever scaled.
        """
        statistics, (n, p), problem = first.statistics, self.shape, self.problem
        make = (
            problem.preprocessor
            if problem.has_extra_rows and not residuals
            else problem.residual_preprocessor
        )
        centred = make(statistics, (first.scale, first.multiplier)).centred()
        preprocessor = centred.for_blocks(
            self.data.samples,
            np.float32 if float32 and float32_holds_residuals(statistics, first.multiplier) else np.float64,
            subtract=subtract,
            scale=not (residuals or self.by_rows),
            weight_rows=subtract == "baseline",
        )
        rows, columns = np.ones(n, bool) if self.treatment is None else self.treatment.rows, np.zeros(p, bool)
        columns[statistics.columns] = True
        if not self.by_rows:
            rows = np.zeros(n, bool)
            rows[first.index] = True
        treatment = replace(
            self.treatment or GapTreatment(rows, columns, preprocessor.design), rows=rows, columns=columns
        )
        find_empty_rows = self.by_rows and statistics.counts.rows < n
        return _LaterPassStep(
            treatment,
            preprocessor,
            self.by_rows,
            self.blocks.sub_block,
            find_empty_rows,
            problem.tied_columns,
        )

    def again(self, first: FirstPass[Any], start: Callable[[], A], *, float32: bool = False) -> A:
        """Make another pass like the first, into the accumulator that `start()` makes."""
        self.made += 1
        update = partial(self._later_step(first, float32).accumulate, start)
        # In place of panels it takes ordinary blocks, in the room that those leave.
        footprint = Footprint(per_value=24, reserve=3 / 4, max_threads=1, rechunk=["reread"])
        data = self.data.source if self.blocks.readers else self.partition
        state = self.executor.reduce(Reduction(self.label, update, footprint=footprint), data)
        assert state is not None
        return state

    def multiply(self, first: FirstPass[Any], vectors: Array) -> ScatterProduct:
        """Make a pass that multiplies `vectors`, one a row, by the matrix that the first pass accumulated."""
        return self.again(first, partial(ScatterProduct.of, vectors), float32=self.float32)

    def project_back(self, first: FirstPass[Any], vectors: Array | None) -> Array:
        """Make a pass by columns for the unscaled `vectors @ residuals`, or for the residuals themselves."""
        self.made += 1
        step = self._later_step(
            first,
            self.float32 and vectors is not None,
            "baseline" if vectors is None else "shift",
            residuals=True,
        )
        dtype = step.preprocessor.dtype
        if vectors is not None:
            # Vectors that are orthogonal to the design regress it out as they multiply.
            own = self.data.samples.take(first.index)
            basis = weighted_basis(step.preprocessor.design, own, len(first.index)).vectors
            vectors = vectors - vectors @ basis @ basis.T
            vectors = (vectors if own.weights is None else vectors * np.sqrt(own.weights)).astype(dtype)
        return self._collect(step, vectors, len(first.index), first.statistics.columns)

    def project_anomalies(self, first: FirstPass[Any], vectors: Array | None, features: slice) -> Array:
        """Do as `project_back` with the scaled, centred anomalies of some of the unmasked features."""
        self.made += 1
        step, columns = self._later_step(first, self.float32), first.statistics.columns[features]
        wanted = np.zeros(self.shape[1], bool)
        wanted[columns] = True
        step = replace(step, treatment=replace(step.treatment, columns=wanted))
        vectors = None if vectors is None else vectors.astype(step.preprocessor.dtype, copy=False)
        return self._collect(step, vectors, len(first.index), columns)

    def _collect(self, step: _LaterPassStep, vectors: Array | None, n_rows: int, columns: Array) -> Array:
        executor, dtype = self.executor, step.preprocessor.dtype
        result = np.empty((n_rows if vectors is None else len(vectors), len(columns)), dtype)
        project = partial(step.project, vectors)

        def project_in_place(pieces: list[tuple[Array, Array]], block: Block) -> list[tuple[Array, Array]]:
            _place(project(pieces, block), result, columns)
            return pieces

        update = project_in_place if self.writes_in_place else project
        _place(
            executor.reduce(Reduction("components", update, operator.add, list), self.partition) or [],
            result,
            columns,
        )
        return result
