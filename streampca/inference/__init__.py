"""How far sample eigenvalues may lie from the population's."""

from streampca.inference.asymptotic import Intervals, anderson, north, separated, vector_errors
from streampca.inference.bootstrap import bootstrap
from streampca.inference.shrinkage import shrink

__all__ = ["Intervals", "anderson", "bootstrap", "north", "separated", "shrink", "vector_errors"]
