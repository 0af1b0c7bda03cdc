"""Small states that take rows, merge, and give their eigenvalues."""

from streampca.updaters.accumulator import Accumulator, Decomposition
from streampca.updaters.covariance import Covariance
from streampca.updaters.lowrank import Discarded, LowRank
from streampca.updaters.panels import Panels
from streampca.updaters.product import Product, ProductAndState, Restriction
from streampca.updaters.sketch import Sketch
from streampca.updaters.summary import Counts, Summary
from streampca.updaters.survey import Survey
from streampca.updaters.triangle import Triangle

__all__ = [
    "Accumulator",
    "Counts",
    "Covariance",
    "Decomposition",
    "Discarded",
    "LowRank",
    "Panels",
    "Product",
    "ProductAndState",
    "Restriction",
    "Sketch",
    "Summary",
    "Survey",
    "Triangle",
]
