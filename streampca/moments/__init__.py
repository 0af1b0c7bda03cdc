"""Mergeable summaries of the data, from which a fit takes its eigenvalues.

In this package X is the (n, p) matrix of all the rows added so far, and `X.T @ X` is its scatter matrix.
A `multiplier` is a (p,) array that scales the columns of X. States are kept unscaled, because
standardizing needs variances that are known only at the end.
"""

from streampca.moments.lowrank import LowRankFactor
from streampca.moments.missing import MissingCounts
from streampca.moments.product import PanelSums, RayleighRitz, ScatterProduct
from streampca.moments.scatter import Accumulator, NoScatter, RFactor, Scatter, ScatterMatrix
from streampca.moments.sketch import Discarded
from streampca.moments.statistics import (
    AnomalyStatistics,
    ColumnStatistics,
    Counts,
    SufficientStatistics,
    common_form,
)

__all__ = [
    "Accumulator",
    "AnomalyStatistics",
    "ColumnStatistics",
    "Counts",
    "Discarded",
    "LowRankFactor",
    "MissingCounts",
    "NoScatter",
    "PanelSums",
    "RFactor",
    "RayleighRitz",
    "Scatter",
    "ScatterMatrix",
    "ScatterProduct",
    "SufficientStatistics",
    "common_form",
]
