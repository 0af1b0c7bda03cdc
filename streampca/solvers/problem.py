"""What a solver is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.engine import RowMap
from streampca.errors import InputError
from streampca.moments import AnomalyStatistics, Counts, SufficientStatistics
from streampca.moments.statistics import A
from streampca.preprocess import BaselineMap, Design, Preprocessor, Regression, SampleMetadata, Scaling
from streampca.readers import Source
from streampca.typing import Array

GAP_POLICIES = ("raise", "drop_features", "drop_samples", "mean")


@dataclass(frozen=True, eq=False)
class Data:
    """A source, and what is known of each of its samples besides their values.

    `scores` says whether the caller wants the scores of these samples too.
    """

    source: Source
    samples: SampleMetadata
    scores: bool = False


@dataclass(frozen=True, eq=False)
class Problem:
    """The options of a fit, checked and resolved against the data's labels.

    `design` says what is regressed out, and `scaling` how the residuals are standardised and weighted.
    `given` is a climatology that is not to be fitted, of shape (groups, features).
    The other attributes are the options of `PCA`.

    A model's subclass may name its own `solvers`, and a number of `tied_columns` that no sub-block parts.
    """

    solvers: ClassVar[tuple[type[Any], ...]] = ()
    tied_columns: ClassVar[int] = 1

    n_components: int | float | str | None
    design: Design
    scaling: Scaling
    missing: str = "raise"
    ddof: float = 1
    solver: str = "auto"
    tol: float = 1e-6
    seed: int = 0
    given: Array | None = None

    @property
    def has_reference(self) -> bool:
        """Whether anomalies are measured from a base period or a given climatology, and so have a mean."""
        return self.design.has_base or self.given is not None

    @property
    def has_extra_rows(self) -> bool:
        """Whether centred anomalies differ from the residuals. See `preprocess/baseline.py`."""
        return self.has_reference and self.design.cycle_width > 1

    @property
    def regression_rows(self) -> int:
        """The rows over the features that a copy of the regression counts for in a plan."""
        return self.design.width * (1 + self.has_reference + self.has_extra_rows)

    def holding(self, samples: SampleMetadata) -> Problem:
        """Return the problem whose design has room for any new members among these samples."""
        design = self.design
        if samples.groups is None or (last := int(samples.groups.max(initial=0))) < max(design.n_groups, 1):
            return self
        return replace(self, design=design.with_members(last // design.groups_per_member + 1))

    def given_for(self, columns: Array) -> Array | None:
        """Return the given climatology of these features, which have data."""
        if self.given is None:
            return None
        if not np.isfinite(given := self.given[:, columns]).all():
            raise InputError(
                "the given `climatology` is NaN or infinite for features that have data: fill it there, or "
                "mask the data as it is masked"
            )
        return given

    def n_regressors(self, fit: Regression) -> int:
        """Return the degrees of freedom that the baseline has taken from the samples."""
        return len(fit.design) if self.given is None else min(len(fit.design), 1 + self.design.degree)

    def extra_rows(self, baseline: BaselineMap, columns: Array, fit: Regression) -> Array:
        """Return what these features' centred anomalies have besides their residuals."""
        return baseline.apply(fit, self.given_for(columns)).rows

    def of_anomalies(self, statistics: SufficientStatistics[A], *, add: bool) -> SufficientStatistics[A]:
        """Return the statistics of the centred anomalies. Without `add`, the accumulator stays as it is."""
        if not self.has_extra_rows or isinstance(statistics, AnomalyStatistics):
            return statistics
        fit = statistics.regression
        rows = self.extra_rows(BaselineMap.of(self.design, fit), statistics.columns, fit)
        return AnomalyStatistics.of(statistics, rows, add=add)

    def expected_modes(self, available: int) -> int:
        """Return the modes to plan for. A fraction or a rule starts from a guess."""
        if self.n_components is None:
            return available
        return min(available, self.n_components if isinstance(self.n_components, int) else 16)

    def divisor(self, counts: Counts) -> float:
        """Return what sums of squares are divided by: infinity, if no degree of freedom is left."""
        return counts.weight - self.ddof if counts.weight > self.ddof else np.inf

    def factors(
        self, columns: Array, regression: Regression, squares: Array, counts: Counts
    ) -> tuple[Array, Array]:
        """Return each feature's scale and multiplier."""
        return self.scaling.factors(columns, regression, squares / self.divisor(counts), counts.weight)

    def factors_of(self, statistics: SufficientStatistics[Any]) -> tuple[Array, Array]:
        if self.scaling.standardize:
            statistics = self.of_anomalies(statistics, add=False)
        return self.factors(statistics.columns, statistics.regression, statistics.squares, statistics.counts)

    def design_of(self, statistics: SufficientStatistics[Any]) -> Design:
        """Return the design that the coefficients of `statistics` belong to."""
        return statistics.regression.centred or self.design

    def preprocessor(
        self, statistics: SufficientStatistics[Any], factors: tuple[Array, Array] | None = None
    ) -> Preprocessor:
        """Make the preprocessor of `statistics`, whose `factors` may be known already."""
        fit = statistics.regression
        if not self.has_reference:
            return self.residual_preprocessor(statistics, factors)
        baseline_map = BaselineMap.of(self.design, fit)
        coefficients, offset, _ = baseline_map.apply(fit, self.given_for(statistics.columns))
        found = self._preprocessor(statistics, factors, coefficients)
        return replace(
            found,
            mean=found.mean - offset if fit.base is None else fit.base.mean(),
            groups_seen=found.groups_seen | (self.given is not None),
            offset=offset,
            provisional=not baseline_map.is_determined(fit),
        )

    def residual_preprocessor(
        self, statistics: SufficientStatistics[Any], factors: tuple[Array, Array] | None = None
    ) -> Preprocessor:
        """Make the preprocessor that leaves the residuals, whatever the anomalies are measured from."""
        return self._preprocessor(statistics, factors, statistics.regression.coefficients())

    def _preprocessor(
        self, statistics: SufficientStatistics[Any], factors: tuple[Array, Array] | None, coefficients: Array
    ) -> Preprocessor:
        fit, design = statistics.regression, self.design_of(statistics)
        scale, multiplier = factors or self.factors_of(statistics)
        seen = np.logical_or.reduce(fit.design[:, 1 : 1 + design.n_groups])
        zeroed = self.scaling.standardize and not multiplier.all()
        weights = self.scaling.weights_of(statistics.columns) if zeroed else None
        return Preprocessor(
            statistics.columns,
            design,
            fit.origin,
            coefficients,
            fit.mean(),
            scale,
            multiplier,
            seen,
            weights,
        )


@dataclass(frozen=True, eq=False)
class Solution:
    """What a solver returns.

    Attributes
    ----------
    eigensystem : Eigensystem
        The modes, with their errors.
    preprocessor : Preprocessor
        Turns values into the anomalies that the modes describe.
    statistics : SufficientStatistics
        The state from which later updates go on.
    solver, precision : str
        The method, and the arithmetic of its large products.
    passes : int
        How many times the source was read.
    filled_gaps : int
        The values that were filled with the mean.
    scores : ndarray of shape (n_samples, n_components), or None
        The unwhitened scores of the fitted samples, NaN for those with no values, where they were asked
        for and the solver has them at no further read.
    map_rows : callable or None
        Applies a row map to the fitted samples, where their scores were asked for and the fit has had room
        to keep decoded blocks.
    extra_rows : ndarray or None
        The rows that `statistics.scatter` lacks, where the anomalies are not the residuals.
    """

    eigensystem: Eigensystem
    preprocessor: Preprocessor
    statistics: SufficientStatistics[Any]
    solver: str
    precision: str = "float64"
    passes: int = 1
    filled_gaps: int = 0
    scores: Array | None = None
    map_rows: Callable[[RowMap], Array] | None = None
    extra_rows: Array | None = None


def split(statistics: SufficientStatistics[A]) -> tuple[SufficientStatistics[A], Array | None]:
    """Undo `Problem.of_anomalies`: return the statistics of the residuals, and any extra rows."""
    if isinstance(statistics, AnomalyStatistics):
        return statistics.residuals, statistics.rows
    return statistics, None
