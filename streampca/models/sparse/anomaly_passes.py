"""Passes over the weighted anomalies of a finished fit, in float64, whose results no budget changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from streampca.block import Block
from streampca.engine import (
    BlockPlan,
    Executor,
    Reduction,
)
from streampca.moments import LowRankFactor, ScatterProduct
from streampca.preprocess import BlockPreprocessor
from streampca.solvers.problem import Data, Problem, Solution
from streampca.typing import Array

_DEPENDENT = 1e-9
_MOST_POWERS = 8
_SETTLED = 1e-5  # the relative change in the leading variances at which their axes will do for a start


def _accumulate(
    preprocessor: BlockPreprocessor,
    max_rows: int,
    fills: bool,
    start: Callable[[], Any],
    state: Any,
    block: Block,
) -> Any:
    state = start() if state is None else state
    for _, _, values, weights in preprocessor.iter_rows(block, max_rows):
        if (gaps := np.isnan(values)).any():
            values[gaps if fills else gaps.any(axis=1)] = 0
        state.add(values if weights is None else values * np.sqrt(weights)[:, None])
    return state


@dataclass(eq=False)
class AnomalyPasses:
    """Attributes:
    divisor: what turns their cross-product into the covariance.
    """

    reduce: Callable[[Reduction[Any]], Any]
    step: Callable[..., Any]
    divisor: float
    made: int = 0

    def _pass(self, start: Callable[[], Any]) -> Any:
        self.made += 1
        return self.reduce(Reduction("threshold", partial(self.step, start)))

    def rows(self) -> list[Array]:
        """All of them. Their cross-product is `divisor` times the covariance."""
        state: LowRankFactor = self._pass(LowRankFactor)
        return state.parts

    def factor(self, spanning: Array) -> Array:
        """Rows whose cross-product is the covariance in the span of `spanning`, which is overwritten.

        Elsewhere it is Nyström's approximation.
        """
        spanning /= np.linalg.norm(spanning, axis=1, keepdims=True)
        columns, triangle, _ = scipy.linalg.qr(spanning.T, mode="economic", overwrite_a=True, pivoting=True)
        # Dependent rows would add directions that only rounding decides.
        basis = columns.T[: np.count_nonzero(np.abs(triangle.diagonal()) > _DEPENDENT)]
        images = self._pass(partial(ScatterProduct.of, basis)).image
        values, vectors = np.linalg.eigh(basis @ images.T)
        kept = values > 1e-14 * values[-1]
        return np.asarray((vectors[:, kept] / np.sqrt(values[kept] * self.divisor)).T @ images)

    def seeded_axes(self, modes: int, shape: tuple[int, int], seed: int) -> tuple[Array, Array]:
        """Nearly the principal axes, and a `factor`, by subspace iteration from a random block of `shape`."""
        factor, earlier = np.random.default_rng(seed).standard_normal(shape), np.zeros(modes)
        for _ in range(_MOST_POWERS):
            factor = self.factor(factor)
            values, vectors = np.linalg.eigh(factor @ factor.T)
            values, vectors = values[::-1][:modes], vectors[:, ::-1][:, :modes]
            if np.allclose(values, earlier, rtol=_SETTLED, atol=0):
                break
            earlier = values
        return (vectors / np.sqrt(values)).T @ factor, factor


@contextmanager
def anomaly_passes(
    plan: BlockPlan, data: Data, problem: Problem, solution: Solution, executor: Executor
) -> Iterator[AnomalyPasses]:
    system = solution.eigensystem
    preprocessor, max_rows = (
        solution.preprocessor.for_blocks(data.samples),
        plan.sub_block // data.source.n_features,
    )
    step = partial(_accumulate, preprocessor, max_rows, problem.missing == "mean")
    # The products between passes are thin, and lose more by waking BLAS threads than they gain.
    with executor.partition(data.source, plan) as partition, executor.dense_algebra(system.n_modes):
        reduce = partial(executor.following(plan).reduce, data=partition)
        yield AnomalyPasses(reduce, step, system.n_samples - system.ddof)
