"""What a solver is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.eigensystem import Eigensystem
from streampca.moments import Counts, SufficientStatistics
from streampca.preprocess import Design, Preprocessor, Regression, SampleMetadata, Scaling
from streampca.readers import Source
from streampca.typing import Array

SOLVERS = ("auto", "covariance", "tsqr", "gram", "randomized", "incremental")
GAP_POLICIES = ("raise", "drop_features", "drop_samples", "mean")


@dataclass(frozen=True, eq=False)
class Data:
    source: Source
    samples: SampleMetadata


@dataclass(frozen=True, eq=False)
class Problem:
    """The options of a fit, checked and resolved against the data's labels."""

    n_components: int | float | str | None
    design: Design
    scaling: Scaling
    missing: str = "raise"
    ddof: float = 1
    solver: str = "auto"
    tol: float = 1e-6
    seed: int = 0

    def expected_modes(self, available: int) -> int:
        """The modes to plan for. A fraction or a rule starts from a guess."""
        if self.n_components is None:
            return available
        return min(available, self.n_components if isinstance(self.n_components, int) else 16)

    def divisor(self, counts: Counts) -> float:
        """Where no degree of freedom is left, every variance is zero."""
        return counts.weight - self.ddof if counts.weight > self.ddof else np.inf

    def factors(
        self, columns: Array, regression: Regression, squares: Array, counts: Counts
    ) -> tuple[Array, Array]:
        """Each feature's scale and multiplier."""
        return self.scaling.factors(columns, regression, squares / self.divisor(counts), counts.weight)

    def factors_of(self, statistics: SufficientStatistics[Any]) -> tuple[Array, Array]:
        return self.factors(statistics.columns, statistics.regression, statistics.squares, statistics.counts)

    def design_of(self, statistics: SufficientStatistics[Any]) -> Design:
        """The design that the summary's coefficients belong to."""
        return statistics.regression.centred or self.design

    def preprocessor(
        self, statistics: SufficientStatistics[Any], factors: tuple[Array, Array] | None = None
    ) -> Preprocessor:
        """`factors` are those of the summary, where they are known already."""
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
    """Attributes:
    summary: the state from which a stream can go on.
    precision: the arithmetic of the large products.
    passes: how many times the source was read.
    """

    eigensystem: Eigensystem
    preprocessor: Preprocessor
    statistics: SufficientStatistics[Any]
    solver: str
    precision: str = "float64"
    passes: int = 1
    filled_gaps: int = 0
