"""Small states that take rows, merge, and give their eigenvalues."""

from streampca.moments.accumulator import Accumulator, Decomposition
from streampca.moments.covariance import ScatterMatrix
from streampca.moments.lowrank import Discarded, LowRankFactor
from streampca.moments.panels import ColumnStatistics
from streampca.moments.product import ProductAndRows, RayleighRitz, ScatterProduct
from streampca.moments.statistics import Counts, SufficientStatistics
from streampca.moments.survey import MissingCounts
from streampca.moments.triangle import RFactor

__all__ = [
    "Accumulator",
    "ColumnStatistics",
    "Counts",
    "Decomposition",
    "Discarded",
    "LowRankFactor",
    "MissingCounts",
    "ProductAndRows",
    "RFactor",
    "RayleighRitz",
    "ScatterMatrix",
    "ScatterProduct",
    "SufficientStatistics",
]
