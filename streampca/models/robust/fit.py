"""The passes of robust PCA, and the memory that they need.

The source is read once, into `Iterates`, and each iteration is one pass over those. The problem is the same
for a matrix and its transpose, so wide data is stored transposed. The stored matrix is thus always tall, and
the vectors of the partial SVDs run over its `width`, the shorter side of the data.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from streampca.block import Block, positions
from streampca.eigensystem import Eigensystem
from streampca.engine import (
    USABLE,
    BlockPlan,
    Cost,
    Executor,
    Footprint,
    Iterates,
    enough_memory,
    scratch_space,
    stored_iterates,
)
from streampca.errors import AccuracyError, InputError
from streampca.linalg.eigen import orthonormalize
from streampca.models.robust.pursuit import PursuitStep, rows_in_cache, step_growth
from streampca.preprocess import Design, GapsFound, Preprocessor, SampleMetadata, Scaling, drop_missing
from streampca.readers import Source
from streampca.solvers.gaps import FILL_FIRST, explaining_faults
from streampca.solvers.problem import Data, Problem
from streampca.solvers.spectrum import check_counts, finished
from streampca.typing import Array

_OVERSAMPLING = 12  # vectors beyond the rank, which show whether it has grown
_MIN_VECTORS = 2 * _OVERSAMPLING
_RESOLUTION = 3e-7  # `X.T @ X` tells no smaller singular value from zero, relative to the largest
_MAX_BLOCK = 1 << 20
_TYPICAL_ITERATIONS = 30
_UPDATE_BYTES = 32  # the temporaries of `update_iterate`, for each value


class Convergence(NamedTuple):
    """How the iteration ended. The residuals are relative."""

    iterations: int
    primal_residual: float
    dual_residual: float


class RobustFit(NamedTuple):
    """What a fit of robust PCA found. The eigensystem is that of the low-rank part."""

    eigensystem: Eigensystem
    preprocessor: Preprocessor
    penalty: float
    convergence: Convergence


# Planning


def _forms_scatter(n_vectors: int, width: int) -> bool:
    """Return whether the whole of ``X.T @ X`` costs less than its product with so many vectors."""
    return 4 * n_vectors >= width


def _svd_bytes(n_vectors: int, width: int, threads: int) -> int:
    if _forms_scatter(n_vectors, width):
        return 8 * width**2 * (threads + 5)
    return 8 * width * n_vectors * (2 * threads + 6)


@dataclass(frozen=True)
class _PursuitPlan:
    """How to read the source, and where to keep the iterates.

    Attributes
    ----------
    blocks : BlockPlan
        Its blocks are whole along the shorter side of the data.
    on_disk : bool
        Whether the iterates are in scratch files.
    free : float
        The bytes that are left for the partial SVDs, whose size is not known before the rank is.
    used : float
        The bytes of everything else.
    """

    blocks: BlockPlan
    on_disk: bool
    free: float
    used: float

    @property
    def transposed(self) -> bool:
        return self.blocks.axis == "columns"

    def check_rank(self, rank: int, n_vectors: int, n_rows: int, width: int) -> None:
        """Refuse to go on if a partial SVD of so many vectors would exceed the budget."""
        back_projection = 24 * rank * n_rows if self.transposed else 0
        if (needed := max(_svd_bytes(n_vectors, width, self.blocks.threads), back_projection)) > self.free:
            raise InputError(
                f"the low-rank part has reached a rank near {rank}, which the budget cannot hold: "
                f"set memory={enough_memory(2 * (self.used + needed) / USABLE)} or more, or lower `penalty`"
            )


def _footprint(source: Source, itemsize: int, share: float, executor: Executor) -> Footprint:
    """Count the bytes of the blocks in work, which are to take about a `share` of the budget."""
    n, p, usable = source.n_samples, source.n_features, executor.memory * USABLE
    width, threads = min(n, p), executor.cores
    while threads > 1 and _svd_bytes(_MIN_VECTORS, width, threads) > usable / 2:
        threads -= 1
    # The update works on a sub-block that fits the cache, or in a small budget on a block that is smaller.
    update = _UPDATE_BYTES * min(rows_in_cache(width) * width, n * p)
    per_block_value, per_thread = 2 * itemsize + 12, update
    if update > share * usable / 2:
        per_block_value, per_thread = per_block_value + _UPDATE_BYTES, 0
    # Where a rechunk alone exceeds the share, the blocks must not grow to match: the allocator keeps both.
    within_share = int((share * usable - per_thread) / (per_block_value + 3 * itemsize))
    return Footprint(
        "rows" if n >= p else "columns",
        sub_block=min(within_share, _MAX_BLOCK if source.in_memory else _MAX_BLOCK // 2),
        per_value=0,
        per_block_value=per_block_value,
        per_thread=per_thread,
        reserve=1 - share,
        max_threads=threads,
        rechunk=("disk", "workers"),  # a copy in memory would crowd out the iterates
        # Every iteration reuses these blocks and threads, but a rechunk or a shuffle is paid for only once.
        cost=Cost(
            products=2 if source.in_memory else 1,
            per_value=_TYPICAL_ITERATIONS * 1e-8,
            per_sub_block=_TYPICAL_ITERATIONS * 3e-4,
        ),
    )


def _plan_blocks(source: Source, footprint: Footprint, executor: Executor) -> tuple[BlockPlan, float]:
    """Return the plan for the blocks, and their bytes. To save a rechunk they may take twice their share."""
    blocks, share = executor.plan(source, footprint), 1 - footprint.reserve
    if blocks.rechunk:
        doubled = footprint._replace(sub_block=blocks.sub_block, reserve=1 - 2 * share, rechunk=())
        direct = executor.plan(source, doubled)
        if direct.memory <= executor.memory and direct.seconds < blocks.seconds:
            blocks, share = direct, 2 * share
    return blocks, blocks.memory * share * USABLE


def _plan(source: Source, itemsize: int, executor: Executor) -> _PursuitPlan:
    """Plan a fit, or refuse it.

    The blocks get a quarter of the budget. The iterates stay in memory if half of it is then left for the
    rank to grow, or as much as the full rank needs.
    """
    n, p, usable = source.n_samples, source.n_features, executor.memory * USABLE
    width, iterates, indices = min(n, p), n * p * (itemsize + 8), 24 * n + 96 * p
    share = max(1 - indices / usable, 1 / 8) / 4
    blocks, block_bytes = _plan_blocks(source, _footprint(source, itemsize, share, executor), executor)
    used = indices + block_bytes
    free, smallest_svd = usable - used, _svd_bytes(_MIN_VECTORS, width, blocks.threads)
    growth = max(smallest_svd, min(usable / 2, _svd_bytes(width, width, blocks.threads)))
    if executor.resources.remote:
        iterates = 0  # workers spill them by Dask's own limits
    on_disk = bool(iterates) and iterates + growth > free
    if on_disk and (scratch := iterates + blocks.scratch) > scratch_space():
        if iterates + smallest_svd > free:
            raise InputError(
                f"the iterates need {format_bytes(scratch)} of scratch: point Dask's `temporary-directory` "
                f"at a disk with room, or set memory={enough_memory(2 * (iterates + used + growth) / USABLE)}"
            )
        on_disk = False
    if smallest_svd > free:
        raise InputError(
            f"{n} samples by {p} features cannot be split in a budget of {format_bytes(executor.memory)}: "
            f"set memory={enough_memory(2 * (used + smallest_svd) / USABLE)}, or use smaller chunks"
        )
    kept = 0 if on_disk else iterates
    return _PursuitPlan(blocks, on_disk, free - kept, used + kept)


# The passes


class _StoredMatrix(NamedTuple):
    """A description of the matrix that is stored, which has no masked features or wholly missing samples.

    Attributes
    ----------
    n_rows : int
        The number of its rows.
    columns : ndarray
        The positions of its columns among the data's features, or among the samples if it is transposed.
    smallest, largest : float
        The range of its magnitudes, apart from zero.
    """

    n_rows: int
    columns: Array
    smallest: float
    largest: float

    def merge(self, other: _StoredMatrix) -> _StoredMatrix:
        if not np.array_equal(self.columns, other.columns):
            raise GapsFound
        smallest, largest = min(self.smallest, other.smallest), max(self.largest, other.largest)
        return _StoredMatrix(self.n_rows + other.n_rows, self.columns, smallest, largest)


def _prepare_block(
    transposed: bool, scaling: Scaling, matrix: _StoredMatrix | None, block: Block
) -> tuple[_StoredMatrix | None, Block]:
    """Return the description with a block added, and that block as it is to be stored."""
    block = drop_missing(block, SampleMetadata())
    if scaling.weights is not None:
        block = replace(block, values=block.values * scaling.weights_of(positions(block.columns)))
    if transposed:
        block = Block(block.values.T, block.columns, block.rows)
    if not block.values.size:
        return matrix, block
    magnitudes = np.abs(block.values, dtype=np.float64)
    smallest = float(magnitudes.min(where=magnitudes > 0, initial=np.inf))
    added = _StoredMatrix(len(magnitudes), positions(block.columns), smallest, float(magnitudes.max()))
    return added if matrix is None else matrix.merge(added), block


def _next_basis(previous: Array, n_vectors: int, random: np.random.Generator) -> Array | None:
    """Extend orthonormal rows with random ones, to `n_vectors`. None stands for the whole space."""
    count, width = previous.shape
    if _forms_scatter(n_vectors, width):
        return None
    if count == n_vectors:
        return previous
    return orthonormalize(np.concatenate([previous, random.standard_normal((n_vectors - count, width))]))


def _iterate(
    iterates: Iterates,
    matrix: _StoredMatrix,
    plan: _PursuitPlan,
    problem: Problem,
    penalty: float,
    max_iter: int,
    executor: Executor,
) -> tuple[Array, Array, Convergence]:
    """Iterate to convergence, and return the singular values and right vectors of the stored matrix's L."""
    width, tol, random = len(matrix.columns), problem.tol, np.random.default_rng(problem.seed)
    plan.check_rank(0, _MIN_VECTORS, matrix.n_rows, width)
    svd = iterates.sweep(PursuitStep(_next_basis(np.empty((0, width)), _MIN_VECTORS, random))).svd()
    threshold, dual = svd.values[0], 0.0
    with executor.progress_bar("pursuit") as advance:
        for iteration in range(1, max_iter + 1):
            values = svd.values
            rank = int(np.count_nonzero(values > threshold))
            # While the partial SVD may be missing modes, it widens and the threshold waits.
            too_narrow = len(values) < width and len(values) - rank < _OVERSAMPLING // 2
            n_vectors = max(_MIN_VECTORS, rank + max(_OVERSAMPLING, rank // (2 if too_narrow else 5)))
            smallest_ratio = float(_RESOLUTION * values[0] / threshold)
            ratio = 1.0 if too_narrow else max(1 / float(step_growth(dual)), smallest_ratio)
            # The norm of L, to which the residual is relative. While L is zero, the smallest value stands in.
            norm = max(float(np.linalg.norm(values[:rank] - threshold)), matrix.smallest)

            plan.check_rank(rank, n_vectors, matrix.n_rows, width)
            vectors = svd.vectors(min(n_vectors, len(values)))
            basis, shrinkage = _next_basis(vectors, n_vectors, random), 1 - threshold / values[:rank]
            del svd  # it may hold a square matrix, and the pass makes the next
            sums = iterates.sweep(
                PursuitStep(basis, vectors[:rank], shrinkage, ratio, penalty * threshold * ratio)
            )
            threshold *= ratio
            primal = sums.residual_squares**0.5 / norm
            dual = (sums.residual_squares / sums.multiplier_squares) ** 0.5
            svd = sums.svd()
            del sums, basis, vectors
            advance(advance=1)

            if primal <= tol and not too_narrow:
                values = svd.values[svd.values > threshold + tol * norm] - threshold
                return values, svd.vectors(len(values)), Convergence(iteration, primal, dual)
    raise AccuracyError(
        f"the pursuit did not converge in {max_iter} iterations (its residual is {primal:.1g}, and "
        f"tol={tol:g}): raise `max_iter` or `tol`"
    )


def _project_block(
    vectors: Array, products: list[tuple[Array, Array]] | None, block: Block, iterate: Array
) -> list[tuple[Array, Array]]:
    products = products or []
    products.append((positions(block.rows), vectors @ iterate.T))
    return products


def _left_vectors(iterates: Iterates, right_vectors: Array) -> tuple[Array, Array]:
    """Return the positions of the stored rows, in order, and the left singular vectors over them."""
    rows, products = zip(*iterates.sweep(partial(_project_block, right_vectors), operator.add), strict=True)
    sorted_rows, order = np.unique(np.concatenate(rows), return_index=True)
    vectors = np.concatenate(products, axis=1).take(order, axis=1)
    del products
    return sorted_rows, orthonormalize(vectors) if len(vectors) else vectors


# The fit


def _eigensystem(singular_values: Array, vectors: Array, n: int, convergence: Convergence) -> Eigensystem:
    values = singular_values**2 / (n - 1)
    errors = np.full(len(values), 2 * max(convergence.primal_residual, convergence.dual_residual))
    feature_variances = np.einsum("k,kp,kp->p", values, vectors, vectors)
    return finished(Eigensystem(values, errors, vectors, feature_variances, n, n, 0), vectors)


def _weighting(columns: Array, scaling: Scaling) -> Preprocessor:
    """Return a preprocessor that masks and weights the features, and neither centres nor scales them."""
    p = len(columns)
    zeros, weights = np.zeros(p), scaling.weights_of(columns)
    return Preprocessor(
        columns, Design(center=False), zeros, np.empty((0, p)), zeros, np.ones(p), weights, np.empty(0, bool)
    )


def fit_robust(
    source: Source, problem: Problem, penalty: float | None, max_iter: int, executor: Executor
) -> RobustFit:
    """Fit robust PCA. Raises AccuracyError unless ``M - L - S`` falls to `problem.tol` of L."""
    check_counts(problem, source.n_samples, source.n_samples, source.n_features, 0)
    if not executor.resources.remote:
        executor = executor.local()  # a pool of processes would be sent all the iterates in every pass
    plan = _plan(source, source.item_size if problem.scaling.weights is None else 8, executor)
    planned = executor.following(plan.blocks)
    with (
        explaining_faults(Data(source, SampleMetadata()), executor, remedy=FILL_FIRST),
        stored_iterates(planned, on_disk=plan.on_disk) as iterates,
        planned.running(),
    ):
        with planned.partition(source, plan.blocks) as partition:
            matrix = iterates.fill(partial(_prepare_block, plan.transposed, problem.scaling), partition)
        shape = (0, 0) if matrix is None else (matrix.n_rows, len(matrix.columns))
        n, p = shape[::-1] if plan.transposed else shape
        check_counts(problem, n, n, p, 0)
        assert matrix is not None
        if not 1e-70 < matrix.largest < 1e70:
            raise InputError(
                "the values are all zero, under 1e-70 or over 1e70: check the data and its units"
            )
        penalty = penalty or max(n, p) ** -0.5
        values, vectors, convergence = _iterate(iterates, matrix, plan, problem, penalty, max_iter, planned)
        columns, vectors = _left_vectors(iterates, vectors) if plan.transposed else (matrix.columns, vectors)
    eigensystem = _eigensystem(values, vectors, n, convergence)
    return RobustFit(eigensystem, _weighting(columns, problem.scaling), penalty, convergence)
