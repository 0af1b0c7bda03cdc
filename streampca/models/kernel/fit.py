"""Kernel PCA: one pass draws the landmarks, and where they are not all the samples a second one follows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from streampca.block import Block
from streampca.eigensystem import Eigensystem, orientation
from streampca.engine import (
    COPIES,
    BlockPlan,
    Cost,
    Executor,
    Footprint,
    Partition,
    Reduction,
    enough_memory,
)
from streampca.errors import AccuracyError, InputError
from streampca.models.kernel.kernels import Expansion, Kernel, median_gamma
from streampca.models.kernel.modes import HELD_OUT, Modes, Nystroem, exact_modes, few_modes
from streampca.models.kernel.sample import Sample
from streampca.moments import SufficientStatistics
from streampca.preprocess import Preprocessor, SampleMetadata, drop_missing
from streampca.readers import Source
from streampca.solvers.gaps import FILL_FIRST, explaining_faults
from streampca.solvers.problem import Data, Problem
from streampca.solvers.spectrum import check_counts
from streampca.typing import Array

DEFAULT_LANDMARKS = 1000
_EXACT_SAMPLES = 4000  # their kernel matrix fits the default budget of a 1 GB worker
_MEDIAN_ROWS = 1000
_LARGEST_TILE = 1 << 20


class KernelSolution(NamedTuple):
    """Attributes:
    missed: the share of the variance in the kernel's space that the landmarks do not span.
    """

    eigensystem: Eigensystem
    preprocessor: Preprocessor
    expansion: Expansion
    solver: str
    precision: str
    passes: int
    constant_features: int
    missed: float


@dataclass(frozen=True)
class _Plan:
    landmarks: int
    spare: int  # further rows to draw, for the median distance and the error estimate
    blocks: BlockPlan
    tile: int


def _plan(source: Source, modes: int, landmarks: int | None, executor: Executor) -> _Plan:
    n, p = source.n_samples, source.n_features
    if landmarks is None:
        landmarks = n if n <= _EXACT_SAMPLES else max(DEFAULT_LANDMARKS, 2 * modes)
    m, spare = min(n, landmarks), min(n, _MEDIAN_ROWS, max(32, (1 << 22) // p))
    drawn, width = min(n, m + spare), max(m, p)
    candidates = 3 * source.item_size * p * drawn  # the rows that a thread holds while it draws
    if m == n:
        state, matrices = 0, 8 * n * (n + 3 * modes + 96) if few_modes(modes, n) else 32 * n * n
    else:
        state, matrices = (
            12 * m * m,
            max(m * m * (32 if few_modes(modes, m) else 48), 24 * min(spare, HELD_OUT) * m),
        )
    footprint = Footprint(
        "rows",
        sub_block=p * max(1, _LARGEST_TILE // width),
        per_value=0,
        per_line=width * (40 if m == n else 32),
        per_thread=candidates * (drawn < n),
        state=state,
        shared=8 * p * (drawn + spare + 16) + candidates * (drawn == n) + 8 * m * m * (m < n),
        final=max(matrices, 14 * spare**2),
        collected=candidates,
        rechunk=COPIES,
        cost=Cost(per_value=width * m / p / 1e11),
    )
    if (blocks := executor.plan(source, footprint)).memory > executor.memory:
        raise InputError(
            f"a kernel on {m} samples of {p} features does not fit a budget of {format_bytes(executor.memory)}: "
            f"set memory={enough_memory(blocks.memory)}, or give a smaller `n_landmarks`"
        )
    return _Plan(m, spare, blocks, blocks.sub_block // p * width)


class _NoProducts:
    """The accumulator of a summary that is wanted for its mask, mean and scale alone."""

    def __init__(self, columns: Array) -> None:
        pass

    def add(self, rows: Array, squares: Array | None = None) -> None:
        pass

    def merge(self, other: _NoProducts) -> _NoProducts:
        return self

    def rescale(self, factor: float) -> None:
        pass


class _FirstLook(NamedTuple):
    statistics: SufficientStatistics[_NoProducts]
    sample: Sample

    def merge(self, other: _FirstLook) -> _FirstLook:
        return _FirstLook(self.statistics.merge(other.statistics), self.sample.merge(other.sample))


def _look(problem: Problem, plan: _Plan, state: _FirstLook | None, block: Block) -> _FirstLook | None:
    statistics, sample = state or (None, Sample(plan.landmarks + plan.spare, problem.seed))
    for tile in block.split_rows(plan.blocks.sub_block):
        if (tile := drop_missing(tile, SampleMetadata())).values.size:
            statistics = SufficientStatistics.absorb(
                statistics, [tile], problem.design, SampleMetadata(), _NoProducts
            )
            sample.update(tile)
    return None if statistics is None else _FirstLook(statistics, sample)


def _oriented(expansion: Expansion, scores: Array) -> Expansion:
    """The largest score is positive. The linear kernel has components, and follows PCA's rule for them."""
    linear = expansion.kernel.name == "linear"
    signs = orientation(expansion.coefficients.T @ expansion.landmarks if linear else scores.T)
    return replace(expansion, coefficients=expansion.coefficients * signs, offsets=expansion.offsets * signs)


def _eigensystem(found: Modes, count: int) -> Eigensystem:
    """In the kernel's space, which has no features of its own: one entry holds all of its variance."""
    values, total = found.values / (count - 1), found.total / (count - 1)
    errors = np.divide(found.error, found.values, out=np.zeros(len(values)), where=values > 0)
    rest = max(total - values.sum(), 0.0)
    return Eigensystem(
        values, errors, np.empty((len(values), 0)), np.array([total]), count, count, tail_sum=rest
    )


def _solve(
    source: Source,
    problem: Problem,
    kernel: Kernel,
    modes: int,
    plan: _Plan,
    partition: Partition,
    executor: Executor,
) -> KernelSolution:
    look = executor.reduce(Reduction("draw landmarks", partial(_look, problem, plan)), partition)
    count = 0 if look is None else look.statistics.counts.rows
    _check_counts(problem, modes, count, source.n_features)
    assert look is not None
    pre, varying = problem.preprocessor(look.statistics), np.count_nonzero(look.statistics.squares)
    # The other kernels ignore a shift, so for them centring only saves digits.
    if kernel.name in ("poly", "cosine") and not problem.scaling.standardize:
        pre = replace(pre, origin=np.zeros_like(pre.origin), coefficients=np.zeros_like(pre.coefficients))
    rows, points = look.sample.drawn()
    del look
    points = pre.forward(points, SampleMetadata())
    if not kernel.gamma:
        kernel = replace(kernel, gamma=median_gamma(points[: plan.spare]))
    if exact := count <= plan.landmarks:
        found = exact_modes(kernel, points, modes, plan.tile)
        scores, precision = found.scores[np.argsort(rows)], "float64"
    else:
        float32 = all(field.array.dtype == np.float32 for field in source.fields)
        features = Nystroem.of(
            kernel, pre, points[: plan.landmarks], points[plan.landmarks :], float32, plan.tile
        )
        del points
        sums = executor.reduce(Reduction("kernel features", features.step), partition)
        assert sums is not None
        found = features.modes(sums, modes)
        scores, precision = found.scores, features.landmarks.dtype.name
    if varying and found.rounding > problem.tol * found.values[0] and found.rounding >= found.error / 2:
        raise AccuracyError(
            f"the {kernel.name} kernel is constant on this data, or so nearly that rounding hides its modes: "
            "set standardize=True, or change `gamma`"
        )
    passes = 1 if exact or plan.blocks.copies else 2
    return KernelSolution(
        _eigensystem(found, count), pre, _oriented(found.expansion, scores), "exact" if exact else "nystroem",
        precision, passes, len(pre.columns) - int(varying), found.missed,
    )  # fmt: skip


def _check_counts(problem: Problem, modes: int, rows: int, features: int) -> None:
    check_counts(replace(problem, n_components=None), rows, rows, features, 0)
    if modes > rows:
        raise InputError(
            f"n_components={modes} is too many: with n_samples={rows} there are at most {rows} modes"
        )


def solve_kernel(
    source: Source, problem: Problem, kernel: Kernel, modes: int, landmarks: int | None, executor: Executor
) -> KernelSolution:
    """A `gamma` of zero is chosen from the data. With no `landmarks`, the number of samples decides."""
    _check_counts(problem, modes, source.n_samples, source.n_features)
    plan = _plan(source, modes, landmarks, executor)
    with (
        explaining_faults(Data(source, SampleMetadata()), executor, remedy=FILL_FIRST),
        executor.dense_algebra(plan.landmarks),
        executor.partition(source, plan.blocks) as partition,
    ):
        return _solve(source, problem, kernel, modes, plan, partition, executor.following(plan.blocks))
