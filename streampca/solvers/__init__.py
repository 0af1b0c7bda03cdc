"""Choosing a plan, and turning passes over the data into an eigensystem."""

from streampca.solvers.batches import MaskChanged
from streampca.solvers.fitting import first_plan, solve
from streampca.solvers.planner import Plan
from streampca.solvers.problem import Data, Problem, Solution
from streampca.solvers.stream import Stream
from streampca.solvers.window import Window

__all__ = ["Data", "MaskChanged", "Plan", "Problem", "Solution", "Stream", "Window", "first_plan", "solve"]
