"""The solver that makes one pass into a truncated SVD, as a stream of wide data does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from streampca.engine import Footprint, Resources
from streampca.solvers.passes import Passes
from streampca.solvers.problem import Solution
from streampca.solvers.solver import FitShape, NotConverged, Solver
from streampca.solvers.spectrum import worst_error
from streampca.solvers.state import StatePolicy, budget_for_truncation
from streampca.stats.selection import MoreModesNeeded


class IncrementalSolver(Solver):
    """Keeps the leading directions as it reads. If they miss `tol`, another solver starts from them."""

    name = "incremental"
    automatic = False
    falls_back_to_auto = True

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        yield cls("rows")

    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        return StatePolicy(shape.problem, resources.memory).footprint(shape.n_features, resources.cores)

    def least_budget(self, shape: FitShape) -> float:
        return budget_for_truncation(shape.n_features, shape.problem)

    def solve(self, passes: Passes) -> Solution:
        policy = StatePolicy(passes.problem, passes.executor.memory)
        with passes.reading_all() as executor:
            statistics = executor.reduce(
                policy.reduction(passes.data.samples, passes.treatment), passes.partition
            )
        passes.check_enough(statistics)
        assert statistics is not None
        try:
            solution = policy.solve(statistics)
        except MoreModesNeeded:
            raise NotConverged(1.0) from None
        system = solution.eigensystem
        if (error := worst_error(system, system.n_modes)) > passes.problem.tol:
            raise NotConverged(error, start=solution.preprocessor.unmask(system.vectors, passes.shape[1]))
        return replace(solution, solver=self.name)
