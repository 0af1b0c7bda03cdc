"""The solvers that accumulate a whole matrix in one pass, and find all of its eigenvalues."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from streampca.engine import Axis, Cost, Footprint, Resources
from streampca.linalg.eigen import FLOAT32_EPSILON
from streampca.moments import RFactor, ScatterMatrix
from streampca.solvers.conclude import conclude
from streampca.solvers.forecast import forecast_error
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.problem import Solution
from streampca.solvers.solver import EIGEN_FLOPS, FLOAT32_FLOPS, QR_FLOPS, FitShape, NotConverged, Solver
from streampca.typing import Array

# The forecast is rough, and care costs far less than a second pass, so it is taken well before it is needed.
_PLAIN_SHARE, _CAREFUL_GAIN = 0.55, 3.5


def _empty_r_factor(index: Array) -> RFactor:
    return RFactor.empty(len(index))


def _scaling_error(passes: Passes) -> float:
    """Return the relative error from weights and scales that multiply float32 values.

    The factor and the product are each rounded, and in data of a few distinct values that does not cancel.
    """
    scaling = passes.problem.scaling
    features = not passes.by_rows and (scaling.standardize is True or scaling.weights is not None)
    return 2 * FLOAT32_EPSILON * (passes.float32 and (features or passes.data.samples.weights is not None))


def _variable_scale_error(passes: Passes, first: FirstPass[ScatterMatrix]) -> float:
    """Return the relative error of whole variables' scales, which the trace of a Gram matrix shows."""
    if not passes.float32 or passes.by_rows or passes.problem.scaling.standardize != "variable":
        return 0.0
    expected = first.statistics.squares @ first.multiplier**2
    missed = abs(first.statistics.scatter.total.trace() / expected - 1) if expected else 0.0
    return float(len(passes.data.source.fields) * missed)  # all of it may be one variable's


class CovarianceSolver(Solver):
    """Sums `X.T @ X` over blocks of rows, and decomposes it. It suits tall data."""

    name = "covariance"
    only_axis: ClassVar[Axis] = "rows"

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        return (cls(cls.only_axis, float32) for float32 in shape.precisions)

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        side = self.side(shape)
        all_vectors = shape.modes > side // 8
        return self.footprint(
            shape,
            state=side**2 * (8 + 4 * self.float32),
            final=8 * side**2 * (5 if all_vectors else 2),
            cost=Cost(
                per_value=side * self.itemsize / 4 / FLOAT32_FLOPS,
                final=(4 if all_vectors else 1.4) * side**3 / EIGEN_FLOPS,
            ),
        )

    def first_pass(self, passes: Passes) -> tuple[FirstPass[ScatterMatrix], float]:
        """Sum the matrix. Also return the relative error that scaling brings to every eigenvalue."""
        scaling = _scaling_error(passes)
        error, room = forecast_error(passes) if passes.float32 else 0.0, passes.problem.tol - scaling
        if error > _CAREFUL_GAIN * room:
            raise NotConverged(error + scaling)
        first = passes.first(partial(ScatterMatrix.over, careful=error > _PLAIN_SHARE * room))
        return first, scaling + _variable_scale_error(passes, first)

    def solve(self, passes: Passes) -> Solution:
        first, scaling = self.first_pass(passes)
        found = first.statistics.scatter.decompose(first.pending)
        shared = scaling * found.values
        return conclude(passes, first, found._replace(errors=lambda vectors: found.errors(vectors) + shared))


class GramSolver(CovarianceSolver):
    """Sums `X @ X.T` over blocks of columns, and decomposes it. It suits wide data."""

    name = "gram"
    only_axis = "columns"


class QRSolver(Solver):
    """Takes the SVD of the R factor of a tall-skinny QR, which keeps small eigenvalues accurate."""

    name = "tsqr"

    @property
    def accuracy_rank(self) -> int:
        return 2

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        side = self.side(shape)
        # A sub-block with three times the rows of the factor first gets a Cholesky factor of its own.
        factors = 2 if 3 * side**2 <= 1 << 23 else 1
        return self.footprint(
            shape,
            state=8 * side * (factors * side + 256),
            final=8 * side**2 * 9,
            lines=8192,
            cost=Cost(per_value=2 * side / QR_FLOPS, final=10 * side**3 / EIGEN_FLOPS),
        )

    def solve(self, passes: Passes) -> Solution:
        first = passes.first(_empty_r_factor)
        return conclude(passes, first, first.statistics.scatter.decompose(first.pending, precise=True))
