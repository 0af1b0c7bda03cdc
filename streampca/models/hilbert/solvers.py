"""The solvers of complex modes. Their passes are those of a real fit, and multiply only real numbers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any, ClassVar

import numpy as np

from streampca.engine import Cost, Footprint, Resources
from streampca.linalg.eigen import FLOAT32_EPSILON, symmetric_rounding
from streampca.models.hilbert.problem import (
    RealVectors,
    SignalProblem,
    components_of,
    conclude,
    leading_eigenpairs,
    relative_errors,
    signal_of,
)
from streampca.models.hilbert.signals import Signal
from streampca.moments import NoScatter, ScatterMatrix, ScatterProduct
from streampca.moments.rounding import Float32Rounding
from streampca.solvers import Solution
from streampca.solvers.bounds import Bounds, bounds_from
from streampca.solvers.krylov import Widths, basis_rows
from streampca.solvers.lanczos import LanczosBasis
from streampca.solvers.passes import FirstPass, Passes
from streampca.solvers.solver import EIGEN_FLOPS, FLOAT32_FLOPS, FitShape, NotConverged, Solver
from streampca.typing import Array

_EXTRA_VALUES = 10  # found beyond the modes, for the scree plot and for the gaps that rounding depends on
_TYPICAL_PASSES, _MOST_PASSES = 8, 100
_MOST_GROUPS = 64  # of columns, each of which takes two passes
_FFT_SECONDS = 5e-8  # of one core, for the Hilbert transform of a value


def _known(passes: Passes) -> int:
    """Count the eigenvalues that a direct solver finds."""
    return passes.problem.expected_modes(min(passes.shape)) + _EXTRA_VALUES


def _rounding(values: Array, size: int) -> Array:
    """Bound the errors of a matrix that is summed, mapped on both sides and decomposed, all in float64."""
    return np.full(len(values), 4 * symmetric_rounding(size) * values[0])


@dataclass(eq=False)
class _Trace:
    """The sum of the squares of a signal."""

    signal: Signal
    total: float = 0.0

    @classmethod
    def start(cls, signal: Signal, side: int) -> _Trace:
        return cls(signal)

    def add(self, rows: Array) -> None:
        values = self.signal.apply(rows)
        self.total += float(np.vdot(values, values).real)

    def merge(self, other: _Trace) -> _Trace:
        return _Trace(self.signal, self.total + other.total)

    def rescale(self, factor: float) -> None:
        self.total *= factor**2


class _SignalSolver(Solver):
    def _footprint(self, shape: FitShape, *, shared: float = 0, **needs: Any) -> Footprint:
        """Do as `footprint`, for modes that are complex and leave no state for updates."""
        signal = signal_of(shape.problem)
        shape = shape._replace(modes=2 * shape.modes, sketch=False)
        found = self.footprint(shape, shared=shared + signal.work_bytes, **needs)
        return found._replace(per_value=found.per_value + 2 * self.itemsize * (signal.columns - 1))


class SignalGramSolver(_SignalSolver):
    """Sums the real Gram matrix, and maps it on both sides. It suits wide data."""

    name = "gram"

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        # The scale of a whole variable would carry the rounding of a float32 sum.
        plain = shape.problem.scaling.standardize != "variable"
        return (cls("columns", float32) for float32 in shape.precisions if plain or not float32)

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        n, columns = shape.n_samples, signal_of(shape.problem).columns
        side = columns * n
        return self._footprint(
            shape,
            state=side**2 * (8 + 4 * self.float32),
            final=16 * n * (side + n) + 8 * side**2 * (2 * columns - 1),
            cost=Cost(per_value=side * self.itemsize / 4 / FLOAT32_FLOPS, final=5 * n**3 / EIGEN_FLOPS),
        )

    def solve(self, passes: Passes) -> Solution:
        signal = signal_of(passes.problem)
        first = passes.first(partial(RealVectors.start, signal, ScatterMatrix.empty))
        gram: ScatterMatrix = first.statistics.scatter.inner
        matrix = gram.to_dense(ones := np.ones(gram.n_rows))
        measured = (
            Float32Rounding.of(gram.float32_diagonal, gram.float32_error, ones) if gram.has_float32 else None
        )
        del gram, first.statistics.scatter.inner
        matrix = signal.apply(matrix)
        matrix = signal.apply(np.conjugate(matrix, out=matrix).T)
        trace, size = float(matrix.trace().real), len(matrix)
        values, left = leading_eigenpairs(matrix, _known(passes))
        del matrix
        errors = _rounding(values, size)
        if measured is not None:
            errors += _float32_errors(measured, values, np.abs(signal.adjoint(left)), trace, size)
            errors += 2 * FLOAT32_EPSILON * values * (first.multiplier != 1).any()
        return conclude(
            passes, first, values, errors, trace, lambda k: components_of(passes, first, left[:k])
        )


def _float32_errors(measured: Float32Rounding, values: Array, sizes: Array, trace: float, size: int) -> Array:
    """Estimate the eigenvalues' errors, from the `sizes` of the entries by which the modes weight G."""
    lengths = np.linalg.norm(sizes, axis=1, keepdims=True)
    gain, rest = float(lengths.max()) ** 2, size - len(values)
    spectrum = np.append(values, np.full(rest, max(trace - values.sum(), 0) / max(rest, 1)))
    return gain * measured.errors(spectrum / gain, sizes / lengths)[: len(values)]


@dataclass(frozen=True)
class SignalKrylovSolver(_SignalSolver):
    """Block Lanczos iteration on the Gram matrix. It suits data that is large both ways.

    A complex vector is iterated as a real one of twice the length, so each eigenvalue is found twice.
    """

    basis_blocks: int = 8

    name = "randomized"

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        return (cls("columns", False, blocks) for blocks in (8, 4))

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        signal, size = signal_of(shape.problem), 2 * shape.n_samples
        width = Widths.of(2 * shape.modes, size).usual
        vectors, per_value = 8 * width * size * signal.columns, 16 * width / FLOAT32_FLOPS
        found = self._footprint(
            shape,
            state=vectors,
            shared=8 * size * basis_rows(self.basis_blocks, width, size) + 2 * vectors,
            final=4 * vectors,
            lines=256,
            cost=Cost(
                products=_TYPICAL_PASSES,
                per_value=per_value + _FFT_SECONDS / _TYPICAL_PASSES,
                per_sub_block=32 * size * per_value,
            ),
        )
        return found._replace(per_value=found.per_value + 16, per_thread=found.per_thread + signal.work_bytes)

    def expected_seconds(self, seconds: float) -> float:
        return seconds * (1 + 0.3 / self.basis_blocks)  # a small basis restarts sooner

    def solve(self, passes: Passes) -> Solution:
        signal = signal_of(passes.problem)
        first = passes.first(partial(RealVectors.start, signal, partial(_Trace.start, signal)))
        trace, size = first.statistics.scatter.inner.total, 2 * len(first.index)
        modes = min(2 * passes.problem.expected_modes(min(passes.shape)), size)
        width = Widths.of(modes, size).usual
        with passes.executor.thread_team() as team:
            rows = np.empty((basis_rows(self.basis_blocks, width, size), size))
            basis = LanczosBasis(rows, team, np.random.default_rng(passes.problem.seed))
            basis.start(0, width)
            bounds = _iterate(passes, first, basis, modes, trace)
            pairs = basis.combination(bounds.vectors[:modes] * np.sqrt(bounds.values[:modes, None]))
        del basis, rows
        # The two real vectors of an eigenvalue are one complex vector at two phases.
        left = np.linalg.svd(pairs.view(complex), full_matrices=False).Vh
        values, errors = bounds.values[:modes:2], (bounds.truncation + bounds.rounding)[:modes:2]
        return conclude(
            passes, first, values, errors, trace, lambda k: components_of(passes, first, left[:k])
        )


def _product(vectors: Array, side: int) -> ScatterProduct:
    return ScatterProduct.of(vectors)


def _multiply(passes: Passes, first: FirstPass[Any], vectors: Array) -> Array:
    """Make a pass that multiplies complex vectors by the complex Gram matrix."""
    signal = signal_of(passes.problem)
    parts = signal.adjoint(vectors)
    parts = np.concatenate([parts.real, parts.imag])
    image = passes.again(first, partial(RealVectors.of, partial(_product, parts), parts.shape[1])).inner.image
    return signal.apply(image[: len(vectors)] + 1j * image[len(vectors) :])


def _iterate(passes: Passes, first: FirstPass[Any], basis: LanczosBasis, modes: int, trace: float) -> Bounds:
    """Extend the basis until the bounds of its first `modes` values are within `tol`, or cannot improve."""
    width, tol, error, before = basis.pending, passes.problem.tol, np.inf, np.inf
    while passes.made < _MOST_PASSES:
        passes.expect(max(_TYPICAL_PASSES - passes.made, 1) + 1)
        count, unit = basis.pending, trace or 1.0
        products = _multiply(passes, first, basis.rows[basis.used : basis.total].view(complex))
        np.divide(
            np.ascontiguousarray(products).view(np.float64), unit, out=basis.rows[basis.total :][:count]
        )
        basis.extend(count, unit * np.eye(count))
        bounds = bounds_from(basis, basis.ritz_pairs(), width, 2 * trace, 0, float32=False)
        errors = relative_errors(bounds.values, bounds.truncation + bounds.rounding)
        before, error = error, float(errors[:modes].max())
        stalled = bounds.only_rounding_is_left(modes, tol) and error >= before / 2
        if error <= tol or stalled or not basis.pending:
            return bounds
        if basis.used > (room := len(basis.rows) - 2 * width):
            basis.restart(bounds.ritz[: max(room - width, min(room, 2 * width))])
    raise NotConverged(error, too_slow=True)


@dataclass(frozen=True)
class AnalyticCovarianceSolver(_SignalSolver):
    """Forms the covariance of the analytic signal, a group of its rows at a time. It suits tall data.

    The transform needs whole columns. So one pass fetches a group of them, and another multiplies all the
    data by their image under ``B.conj().T @ B``.
    """

    groups: int = 1

    name = "covariance"

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        counts = {ceil(_MOST_GROUPS ** (step / 12)) for step in range(13)}
        return (cls("columns", False, count) for count in sorted(counts) if count <= shape.n_features)

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        n, p = shape.n_samples, shape.n_features
        held = 8 * n * ceil(p / self.groups)
        products = 2 * self.groups
        return self._footprint(
            shape,
            state=0,
            shared=3 * held + 16 * p**2 + 64 * p * ceil(p / self.groups),
            final=0,
            lines=256,
            cost=Cost(
                products=products,
                per_value=8 * p / FLOAT32_FLOPS / products,
                final=5 * p**3 / EIGEN_FLOPS + 3 * n * p * _FFT_SECONDS,
            ),
        )._replace(collected=2 * held)

    def solve(self, passes: Passes) -> Solution:
        signal = signal_of(passes.problem)
        first = passes.first(partial(RealVectors.start, signal, _no_scatter))
        size, width = len(first.statistics.columns), ceil(passes.shape[1] / self.groups)
        matrix = np.empty((size, size), complex)
        for start in range(0, size, width):
            group = slice(start, start + width)
            images = _images(signal, passes.project_anomalies(first, None, group).T)
            real, imaginary = np.split(passes.project_anomalies(first, images, slice(None)), 2)
            matrix[group] = real - 1j * imaginary
            del images
        return _from_covariance(passes, first, matrix)


def _no_scatter(side: int) -> NoScatter:
    return NoScatter()


def _images(signal: Signal, columns: Array) -> Array:
    """Return the real parts and then the imaginary parts of the columns' images, one a row."""
    images, step = np.empty((2, *columns.shape)), max(1, (1 << 16) // columns.shape[1])
    for start in range(0, len(columns), step):
        image = signal.adjoint(signal.apply(columns[start : start + step]))
        images[:, start : start + step] = image.real, image.imag
    return images.reshape(-1, columns.shape[1])


def _from_covariance(passes: Passes, first: FirstPass[Any], matrix: Array) -> Solution:
    """Conclude from ``Z.conj().T @ Z``, the conjugates of whose eigenvectors are the components."""
    trace = float(matrix.trace().real)
    values, components = leading_eigenpairs(matrix, _known(passes))
    return conclude(
        passes, first, values, _rounding(values, len(matrix)), trace, lambda k: components[:k].copy()
    )


class ComplexCovarianceSolver(_SignalSolver):
    """Sums the covariance of the parts of complex data in one pass by rows. It suits tall data."""

    name = "covariance"

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        yield cls("rows")

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        side = shape.n_features
        cost = Cost(per_value=2 * side / FLOAT32_FLOPS, final=side**3 / EIGEN_FLOPS)
        return self._footprint(shape, state=8 * side**2, final=32 * side**2, cost=cost)

    def solve(self, passes: Passes) -> Solution:
        first = passes.first(ScatterMatrix.over)
        parts = first.statistics.scatter.to_dense(first.pending)
        matrix = parts[::2, ::2] + parts[1::2, 1::2] + 1j * (parts[::2, 1::2] - parts[1::2, ::2])
        del parts
        return _from_covariance(passes, first, matrix)


class HilbertProblem(SignalProblem):
    """The problem of real data and its Hilbert transform."""

    solvers: ClassVar = (SignalGramSolver, AnalyticCovarianceSolver, SignalKrylovSolver)


class ComplexProblem(SignalProblem):
    """The problem of complex data."""

    solvers: ClassVar = (SignalGramSolver, ComplexCovarianceSolver, SignalKrylovSolver)
    tied_columns = 2
