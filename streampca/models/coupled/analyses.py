"""The mathematics of MCA and of CCA, from each of three forms of the anomalies X and Y.

Those are the two Gram matrices, matrices of features by features, and products with a few vectors. Nothing
here is divided by the number of samples.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.linalg import lapack

from streampca.errors import InputError
from streampca.linalg.eigen import EPSILON, svd, symmetric_decomposition, symmetric_rounding
from streampca.models.coupled.iteration import Iteration
from streampca.models.coupled.pairs import NAMES
from streampca.models.coupled.passes import CROSS, OWN, JointPasses, Measured
from streampca.typing import Array

_MOST_PASSES = 200


class Maps(NamedTuple):
    """One field's part in k modes. Each is of shape (k, unmasked features).

    Attributes
    ----------
    weights : ndarray
        The field's scores are its anomalies times these.
    homogeneous, heterogeneous : ndarray
        The products of its anomalies with its own scores, and with those of the other field.
    """

    weights: Array
    homogeneous: Array
    heterogeneous: Array


class Modes(NamedTuple):
    """The maps of both fields, each mode's error, and the sum of all the squared singular values."""

    maps: Sequence[Maps]
    errors: Array
    total: float
    total_error: float = 0.0


class Inaccurate(Exception):
    """The modes miss `tol`. The argument says why, and what would help."""


def _from_series(fields: Sequence[Measured], duals: Sequence[Array], scores: Sequence[Array]) -> list[Maps]:
    """Make a pass by columns over each field. Its weights are its anomalies' products with its `duals`."""
    return [
        Maps(*np.split(field.project_back(np.concatenate([duals[own], scores[own], scores[1 - own]])), 3))
        for own, field in enumerate(fields)
    ]


def _from_weights(passes: JointPasses, weights: Sequence[Array]) -> list[Maps]:
    """Make a pass by rows over both fields."""
    xx, yy, xy, yx = passes.products(weights, OWN + CROSS)
    return [Maps(weights[0], xx, yx), Maps(weights[1], yy, xy)]


def _over(errors: Array | float, values: Array) -> Array:
    """Divide errors by values, and give infinity where those are not positive."""
    return np.asarray(np.divide(errors, values, out=np.full(len(values), np.inf), where=values > 0))


def _iterate(iteration: Iteration, finished: Callable[[], bool]) -> None:
    for _ in range(_MOST_PASSES):
        iteration.step()
        if finished():
            return


@dataclass(frozen=True)
class MaximumCovariance:
    """The singular value decomposition of `X.T @ Y`. Errors are relative ones of the singular values."""

    k: int
    tol: float

    products: ClassVar = CROSS

    def vectors(self, sizes: Sequence[int]) -> int:
        """Count the vectors that must converge, for fields of so many features."""
        return self.k

    def _checked(self, errors: Array) -> Array:
        if (errors <= self.tol).all():
            return errors
        good = int((errors <= self.tol).argmin())
        fewer = f"set n_components={good}" if good else "check that both fields vary"
        raise Inaccurate(
            f"mode {good + 1} has too little covariance, or too nearly that of others (its error may be "
            f"{min(errors[good], 1):.1g}): {fewer}, set standardize=True if the features differ in scale"
        )

    @staticmethod
    def _rounding(fields: Sequence[Measured]) -> float:
        x, y = (np.sqrt(field.squares.sum()) for field in fields)
        return float(32 * EPSILON * x * y)

    def from_gram_matrices(self, fields: Sequence[Measured]) -> Modes:
        """With `X @ X.T = F.T @ F`, the squared values are the eigenvalues of `F @ Y @ Y.T @ F.T`."""
        x, y = (field.take_matrix() for field in fields)
        # Units are taken out, as these products are of fourth order in the data.
        units = [float(gram.trace()) or 1.0 for gram in (x, y)]
        x /= units[0]
        y /= units[1]
        total = float(np.vdot(x, y)) * units[0] * units[1]
        rounding = 2 * symmetric_rounding(len(x)) * float(np.linalg.norm(x) * np.linalg.norm(y))
        packed, pivots, rank, _ = lapack.dpstrf(x.T, tol=EPSILON / len(x), overwrite_a=1)
        factor = np.triu(packed[: max(rank, self.k)])
        factor[rank:] = 0
        del x, packed
        factor = factor[:, np.argsort(pivots)]
        found = symmetric_decomposition(factor @ y @ factor.T)
        errors = self._checked(_over(rounding, found.values[: self.k]))
        singular = np.sqrt(found.values[: self.k, None])
        left = found.vectors(self.k) @ factor
        right = left @ y / singular
        del y, factor, found
        roots = np.sqrt(units)
        duals = right / singular / roots[0], left / singular / roots[1]
        return Modes(_from_series(fields, duals, (left * roots[0], right * roots[1])), errors, total)

    def from_covariances(self, fields: Sequence[Measured], passes: JointPasses) -> Modes:
        left, singular, right = svd(passes.products(None, CROSS[:1])[0])
        errors = self._checked(_over(self._rounding(fields), singular[: self.k]))
        weights = left.T[: self.k].copy(), right[: self.k].copy()
        del left, right
        return Modes(_from_weights(passes, weights), errors, float(singular @ singular))

    def from_iteration(self, fields: Sequence[Measured], iteration: Iteration) -> Modes:
        rounding = self._rounding(fields)

        def residuals() -> Array:
            return np.asarray(np.hypot(*iteration.residuals)[: self.k])

        def finished() -> bool:
            allowed = self.tol * iteration.values[0][: self.k] - rounding
            return bool((residuals() <= np.maximum(allowed, rounding)).all())

        _iterate(iteration, finished)
        errors = self._checked(_over(residuals() + rounding, iteration.values[0][: self.k]))
        total, weights = iteration.total_squares(), [basis.rows[: self.k].copy() for basis in iteration.bases]
        iteration.bases.clear()
        return Modes(_from_weights(iteration.passes, weights), errors, *total)


@dataclass(frozen=True)
class CanonicalCorrelation:
    """The angles between the spans of both fields' leading scores. Errors are those of the correlations."""

    k: int
    tol: float
    n_pca: Sequence[int | None]

    products: ClassVar = OWN

    def vectors(self, sizes: Sequence[int]) -> int:
        """Count the vectors that must converge, for fields of so many features."""
        return max(self.kept(sizes))

    def kept(self, sizes: Sequence[int], freedom: float = np.inf) -> list[int]:
        """Count the principal components to keep of so many features, or refuse what makes no sense."""
        counts = [min(wanted or size, size) for wanted, size in zip(self.n_pca, sizes, strict=True)]
        if self.k > min(counts):
            raise InputError(
                f"n_components={self.k} is too many: with {counts[0]} principal components of x and "
                f"{counts[1]} of y there are {min(counts)} modes. Ask for fewer, or raise `n_pca`"
            )
        if sum(counts) > freedom:
            raise InputError(
                f"{counts[0]} principal components of x and {counts[1]} of y would correlate perfectly in "
                f"any data with {freedom} degrees of freedom: set `n_pca` to far fewer than {freedom / 2:g}"
            )
        return counts

    def _counts(self, fields: Sequence[Measured]) -> list[int]:
        varying = [int(np.count_nonzero(field.squares)) for field in fields]
        return self.kept(varying, max(field.freedom for field in fields))

    @staticmethod
    def _angle(values: Array, count: int, size: int, residuals: Array | None = None) -> float:
        """Bound the sine of the angle by which the span of `count` eigenvectors is off (Davis and Kahan)."""
        residuals = np.zeros(len(values)) if residuals is None else residuals
        gaps = values[:count] - (values + residuals)[count : count + 1].sum()
        rounding = _over(symmetric_rounding(size) * values[0], gaps)[-1]
        return float(np.linalg.norm(_over(residuals[:count], gaps)) + rounding)

    def _checked(self, angle: float, field: int, count: int) -> float:
        if angle <= self.tol / 2:
            return angle
        raise Inaccurate(
            f"principal component {count} of {NAMES[field]} has too little variance, or too nearly that of "
            f"the next (the error may be {min(angle, 1):.1g}): lower `n_pca`, set standardize=True if the "
            "features differ in scale"
        )

    def _principal(self, fields: Sequence[Measured]) -> tuple[list[Array], list[Array], float]:
        """Return the leading eigenvalues and eigenvectors of each field's matrix, and their error."""
        values, vectors, error = [], [], 0.0
        for number, (field, count) in enumerate(zip(fields, self._counts(fields), strict=True)):
            found = symmetric_decomposition(field.take_matrix())
            error += self._checked(self._angle(found.values, count, len(found.values)), number, count)
            values.append(found.values[:count])
            vectors.append(found.vectors(count))
        return values, vectors, error

    def _canonical(self, cosines: Array) -> tuple[tuple[Array, Array], float]:
        """Return the combinations of two orthonormal sets that correlate best, given their products."""
        left, correlations, right = svd(cosines)
        return (left.T[: self.k], right[: self.k]), float(correlations @ correlations)

    def from_gram_matrices(self, fields: Sequence[Measured]) -> Modes:
        values, series, error = self._principal(fields)
        mixing, total = self._canonical(series[0] @ series[1].T)
        duals = [mixing[own] / values[own] @ series[own] for own in range(2)]
        scores = [mixing[own] @ series[own] for own in range(2)]
        return Modes(_from_series(fields, duals, scores), np.full(self.k, error), total)

    def _from_components(self, passes: JointPasses, components: Sequence[Array], error: float) -> Modes:
        maps = _from_weights(passes, components)
        white = [np.linalg.inv(np.linalg.cholesky(own.homogeneous @ own.weights.T)) for own in maps]
        mixing, total = self._canonical(white[0] @ (maps[0].weights @ maps[0].heterogeneous.T) @ white[1].T)
        x, y = (mixing[own] @ white[own] for own in range(2))
        mixed = [
            Maps(own @ part.weights, own @ part.homogeneous, other @ part.heterogeneous)
            for part, own, other in ((maps[0], x, y), (maps[1], y, x))
        ]
        return Modes(mixed, np.full(self.k, error), total)

    def from_covariances(self, fields: Sequence[Measured], passes: JointPasses) -> Modes:
        return self._from_components(passes, *self._principal(fields)[1:])

    def from_iteration(self, fields: Sequence[Measured], iteration: Iteration) -> Modes:
        counts, sizes = self._counts(fields), [len(field.squares) for field in fields]

        def angle(own: int) -> float:
            return self._angle(iteration.values[own], counts[own], sizes[own], iteration.residuals[own])

        def settled(own: int) -> bool:
            rounding = symmetric_rounding(sizes[own]) * iteration.values[own][0]
            return angle(own) <= self.tol / 2 or iteration.residuals[own][: counts[own] + 1].max() <= rounding

        _iterate(iteration, lambda: settled(0) and settled(1))
        error = sum(self._checked(angle(own), own, counts[own]) for own in range(2))
        components = [basis.rows[:count].copy() for basis, count in zip(iteration.bases, counts, strict=True)]
        iteration.bases.clear()
        return self._from_components(iteration.passes, components, error)


Analysis = MaximumCovariance | CanonicalCorrelation
