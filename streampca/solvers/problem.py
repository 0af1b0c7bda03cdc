"""What a solver is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.engine import RowMap
from streampca.moments import Counts, SufficientStatistics
from streampca.preprocess import Design, Preprocessor, Regression, SampleMetadata, Scaling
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
    The other attributes are the options of `PCA`.
    """

    n_components: int | float | str | None
    design: Design
    scaling: Scaling
    missing: str = "raise"
    ddof: float = 1
    solver: str = "auto"
    tol: float = 1e-6
    seed: int = 0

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
        return self.factors(statistics.columns, statistics.regression, statistics.squares, statistics.counts)

    def design_of(self, statistics: SufficientStatistics[Any]) -> Design:
        """Return the design that the coefficients of `statistics` belong to."""
        return statistics.regression.centred or self.design

    def preprocessor(
        self, statistics: SufficientStatistics[Any], factors: tuple[Array, Array] | None = None
    ) -> Preprocessor:
        """Make the preprocessor of `statistics`, whose `factors` may be known already."""
        fit, design = statistics.regression, self.design_of(statistics)
        scale, multiplier = factors or self.factors_of(statistics)
        seen = np.logical_or.reduce(fit.design[:, 1 : 1 + design.n_groups])
        zeroed = self.scaling.standardize and not multiplier.all()
        weights = self.scaling.weights_of(statistics.columns) if zeroed else None
        return Preprocessor(
            statistics.columns,
            design,
            fit.origin,
            fit.coefficients(),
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
