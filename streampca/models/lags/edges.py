"""The samples at both ends of each series, which complete the windows that span two batches or models."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.engine import Executor
from streampca.errors import InputError
from streampca.layout.timeline import count_steps
from streampca.models.lags.steps import LagSeries, follows, unbroken
from streampca.models.read_rows import read_rows
from streampca.readers import Source
from streampca.typing import Array

_BUDGET_SHARE = 1 / 8  # which leaves room for the copies that reading and joining make


def _at_the_ends(series: Array, span: int) -> Array:
    """Mark the first and the last `span` samples of each run of one series."""
    inner = np.zeros(len(series), bool)
    inner[span:-span] = series[: -2 * span] == series[2 * span :]
    return ~inner


@dataclass(frozen=True, eq=False)
class Edges:
    """As many of the first and last samples of each series as the longest lag, by series and then by time.

    Attributes
    ----------
    series, times : ndarray of shape (n,)
        The `members` and `times` of a `LagSeries`.
    values : ndarray of shape (n, n_features)
    """

    series: Array
    times: Array
    values: Array

    @classmethod
    def of(
        cls,
        source: Source,
        order: Array | None,
        steps: LagSeries,
        present: Array,
        span: int,
        executor: Executor,
    ) -> Edges | None:
        """Read those among the samples that are `present`. Return None if they would crowd the budget."""
        assert steps.members is not None and steps.times is not None
        rows = np.flatnonzero(present)
        series, times = steps.members[rows], steps.times[rows]
        ranks = np.lexsort((times, series))
        ranks = ranks[_at_the_ends(series[ranks], span)]
        if 8 * len(ranks) * source.n_features > _BUDGET_SHARE * executor.memory:
            return None
        values = read_rows(source, rows[ranks], order, executor, "ends")
        return cls(series[ranks], times[ranks], values)

    def join(self, other: Edges, lags: tuple[int, ...], step: float) -> tuple[Edges, Array, float]:
        """Return the joint edges, the (n, lags, n_features) windows with samples of both, and the step."""
        series, times = np.append(self.series, other.series), np.append(self.times, other.times)
        ranks, span = np.lexsort((times, series)), lags[-1]
        series, times, theirs = series[ranks], times[ranks], ranks >= len(self.times)
        meets = (series[1:] == series[:-1]) & (theirs[1:] != theirs[:-1])
        if len(np.unique(series[1:][meets])) < meets.sum() or not np.diff(times)[meets].all():
            raise InputError(
                "with `lags`, a member's new samples must all come after those that the model has, or all "
                "before: add the earlier and the later ones apart, or fit all the data again"
            )
        counts, step = count_steps(times, series, step)
        last = np.flatnonzero(unbroken(follows(counts), span))
        last = last[theirs[last] != theirs[last - span]]
        values, kept = np.concatenate([self.values, other.values]), _at_the_ends(series, span)
        return (
            Edges(series[kept], times[kept], values[ranks[kept]]),
            values[ranks[last[:, None] - lags]],
            step,
        )
