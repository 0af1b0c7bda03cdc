"""What a solver is: an estimate of its footprint, and a way to solve."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from streampca.engine import COPIES, SMALL, Axis, Cost, Footprint, Resources
from streampca.moments.sketch import SKETCH_ROWS
from streampca.readers import Source
from streampca.solvers.passes import Passes
from streampca.solvers.precision import float32_may_pay
from streampca.solvers.problem import Problem, Solution
from streampca.solvers.state import SMALL_BATCH, design_bytes
from streampca.typing import Array

# Rough rates of one core, in operations a second. Only their ratios matter.
FLOAT32_FLOPS, QR_FLOPS, EIGEN_FLOPS = 2.2e11, 4e10, 2.5e10
SAVING_BYTES = 48 << 20  # the most of the components that `save` holds a second time


class NotConverged(Exception):
    """Raised by a solver that cannot reach `tol`, so that another may try.

    Parameters
    ----------
    error : float
        The relative error at which it stopped.
    too_slow : bool
        Whether it ran out of passes, and not out of digits.
    start : ndarray of shape (k, n_features), optional
        Its approximate modes.
    """

    def __init__(self, error: float, *, too_slow: bool = False, start: Array | None = None) -> None:
        super().__init__(error)
        self.error, self.too_slow, self.start = error, too_slow, start


class FitShape(NamedTuple):
    """What is known of a fit before anything is read. Masked features count like any others.

    Attributes
    ----------
    n_samples, n_features : int
        The shape of the matrix.
    modes : int
        The modes to plan for. For a fraction or a rule, this is a guess.
    problem : Problem
        The options.
    float32 : bool
        Whether float32 products are worth trying.
    sketch : bool
        Whether a truncated state is to have a sketch of what it lacks.
    sparse : bool
        Whether the matrix is stored as sparse rows.
    """

    n_samples: int
    n_features: int
    modes: int
    problem: Problem
    float32: bool
    sketch: bool
    sparse: bool = False

    @classmethod
    def of(cls, source: Source, problem: Problem, *, sketch: bool) -> FitShape:
        """Describe the fit of `source`."""
        n, p = source.n_samples, source.n_features
        modes = problem.expected_modes(min(n, p))
        return cls(n, p, modes, problem, float32_may_pay(source, problem), sketch, source.sparse is not None)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes worth planning for, starting with the one whose matrix is the smaller."""
        axes: tuple[Axis, ...] = (
            ("columns", "rows") if self.n_features > self.n_samples else ("rows", "columns")
        )
        return axes[:1] if self.n_samples * self.n_features <= SMALL else axes

    @property
    def precisions(self) -> tuple[bool, ...]:
        """The values of `Solver.float32` that are worth planning for."""
        return (True, False) if self.float32 else (False,)


@dataclass(frozen=True)
class Solver(ABC):
    """A way to find the leading eigenpairs.

    Attributes
    ----------
    axis : {"rows", "columns"}
        What its blocks hold whole. By rows it works on the features' covariance, and by columns on
        the samples' Gram matrix.
    float32 : bool
        Whether its large products are in float32.
    name : str
        Its value of the option `solver`.
    automatic : bool
        Whether `solver="auto"` considers it.
    falls_back_to_auto : bool
        Whether any solver may take over if it fails, although the user has named this one.
    """

    axis: Axis = "rows"
    float32: bool = False

    name: ClassVar[str]
    automatic: ClassVar[bool] = True
    falls_back_to_auto: ClassVar[bool] = False

    @classmethod
    def candidates(cls, shape: FitShape) -> Iterator[Solver]:
        """Yield the configurations that are worth planning for: by default, either axis in float64."""
        return (cls(axis) for axis in shape.axes)

    @abstractmethod
    def estimate(self, shape: FitShape, resources: Resources) -> Footprint:
        """Return the memory and the work of a fit. `footprint` fills in what all solvers share."""

    @abstractmethod
    def solve(self, passes: Passes) -> Solution:
        """Fit, or raise `NotConverged`. `conclude` makes the solution from a decomposition."""

    def least_budget(self, shape: FitShape) -> float:
        """Return the budget to suggest for a state that sizes itself, and so is not in the footprint."""
        return 0

    def expected_seconds(self, seconds: float) -> float:
        """Return the time by which this solver is compared with others, given that of its passes."""
        return seconds

    @property
    def accuracy_rank(self) -> int:
        """Its rank in accuracy: 0 for float32 products, 1 for float64 ones, and 2 if it squares nothing."""
        return 0 if self.float32 else 1

    def can_follow(self, failed: Solver, failure: NotConverged) -> bool:
        """Return whether this solver may succeed where another has not."""
        return self.name != failed.name if failure.too_slow else self.accuracy_rank > failed.accuracy_rank

    def may_fall_back_to(self, other: Solver, failure: NotConverged) -> bool:
        """Return whether another solver may succeed where this one has not."""
        return other.can_follow(self, failure)

    def side(self, shape: FitShape) -> int:
        """Return the length of the lines that are read whole, which is the side of the matrix."""
        return shape.n_features if self.axis == "rows" else shape.n_samples

    @property
    def itemsize(self) -> int:
        """The bytes of a value in its large products."""
        return 4 if self.float32 else 8

    def footprint(
        self,
        shape: FitShape,
        *,
        state: float,
        final: float,
        shared: float = 0,
        kept: float = 0,
        lines: int = 2048,
        cost: Cost,
    ) -> Footprint:
        """Add the preprocessing, the results, any back-projection and a `save` to what the solver needs.

        Parameters
        ----------
        shape : FitShape
            The fit.
        state, final, shared : float
            The bytes of one accumulator, of the eigenproblem, and of whatever is held throughout.
        kept : float
            The bytes of a truncated state that a solver by rows leaves for updates. `save` may copy it.
        lines : int
            The rows or columns that are best multiplied at a time.
        cost : Cost
            The work. Of its fields, `passes` and `itemsize` are filled in here.

        Returns
        -------
        Footprint
            For the memory model.
        """
        n, p, design = shape.n_samples, shape.n_features, shape.problem.design
        regressors, by_columns = shape.problem.regression_rows, self.axis == "columns"
        projected = by_columns * (2 * shape.modes + SKETCH_ROWS * shape.sketch) * p * self.itemsize
        # The regression and its coefficients are part of the model. Passes by columns hold them already,
        # with a copy in their own dtype and the freed regressions of the blocks, which the allocator keeps.
        regression = p * regressors * (24 + self.itemsize if by_columns else 16)
        model = 8 * p * (shape.modes + 12) + projected + regression * (not by_columns)
        saving = 2 * kept + min(8 * p * shape.modes, SAVING_BYTES)
        groups_and_times = 8 * min(n, SMALL_BATCH) * bool(design.degree) + n * (
            2 * bool(design.n_groups) + 8 * bool(design.harmonics) + design.has_base
        )
        # By columns the design is factored whole, and only once.
        factoring = 24 * n * design.width * (1 + design.has_base) if by_columns else design_bytes(design, n)
        # By rows, the extra rows of the anomalies are added to a copy of the state.
        final += state * (shape.problem.has_extra_rows and not by_columns)
        return Footprint(
            self.axis,
            sub_block=min(max(self.side(shape) * lines, 1 << 20), 1 << 23),
            per_value=self.itemsize + 1 + 16 * (shape.problem.missing != "raise"),
            per_line=32 * design.width * (1 + design.has_base),
            per_thread=factoring + (0 if by_columns else 8 * p * (6 * regressors + 8)),
            state=state,
            shared=shared + groups_and_times + regression * by_columns,
            final=max(final, model + max(state, saving - shared)),
            collected=projected,
            rechunk=COPIES,
            cost=cost._replace(passes=cost.products + by_columns, itemsize=self.itemsize),
        )
