"""From data to an eigensystem: the solvers of a whole fit, and the streams that take batches."""

from streampca.solvers.fit import Plan, first_plan, solve
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.stream import MaskChanged, Stream
from streampca.solvers.window import Window

__all__ = ["Data", "MaskChanged", "Plan", "Problem", "Solution", "Stream", "Window", "first_plan", "solve"]
