"""The unfinished periods of averaged data, which wait for the steps that later data brings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.engine import Executor
from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.averaging import Carried, TimeAxis
from streampca.layout.dates import Calendar
from streampca.layout.labels import sample_sizes
from streampca.layout.periods import Periods, Steps
from streampca.layout.selection import Selection
from streampca.layout.times import sample_times, time_zone
from streampca.manifest.keys import series_hashes
from streampca.models.read_rows import read_rows
from streampca.readers import Field, Source, read
from streampca.typing import Array

_ARRAYS = ("intervals", "series", "means")


def _series(source: Source, dim: str) -> Array:
    """The hash of each series, such as an ensemble member, in the order of the source."""
    assert source.labels is not None
    sizes = {**sample_sizes(source), dim: 1}
    step = Field("", tuple(sizes), np.broadcast_to(0.0, tuple(sizes.values())), ())
    labels = source.labels.drop_dims(dim).assign_coords({dim: [np.datetime64(0, "s")]})
    return np.broadcast_to(
        series_hashes(Source((step,), step.dims, labels, "dataset")), step.array.shape
    ).ravel()


@dataclass(frozen=True, eq=False)
class Waiting:
    """The means of runs of steps, with a row for each run of each series.

    Attributes
    ----------
    intervals : ndarray of shape (n, 4)
        The columns of `Steps`.
    series : ndarray of shape (n,)
        The hash of the series' labels.
    means : ndarray of shape (n, n_features)
        In the model's order.
    calendar, zone : str
        Of the times.
    """

    intervals: Array
    series: Array
    means: Array
    calendar: str
    zone: str

    def take(self, rows: Array) -> Waiting:
        return replace(self, intervals=self.intervals[rows], series=self.series[rows], means=self.means[rows])

    def periods(self, selection: Selection) -> Periods:
        assert selection.average is not None
        name, zone = self.calendar, self.zone
        calendar = Calendar(None if name == "standard" else name, None if zone == "UTC" else zone)
        return Periods(calendar, selection.average, selection.months)

    def period_numbers(self, selection: Selection) -> Array:
        """The period of each row."""
        return self.periods(selection).of(Steps(*self.intervals.T).middle)

    def row_numbers(self) -> dict[tuple[tuple[float, ...], int], int]:
        """The last row of each run of each series."""
        keys = zip(map(tuple, self.intervals.tolist()), self.series.tolist(), strict=True)
        return {key: row for row, key in enumerate(keys)}

    def rows_of(self, series: Array) -> Array:
        """The rows, with shape (runs, series), of the runs that all these series have, in order of time."""
        row_of = self.row_numbers()
        runs = sorted({run for run, _ in row_of})
        rows = np.array([[row_of.get((run, one), -1) for one in series.tolist()] for run in runs])
        return np.asarray(rows[(rows >= 0).all(axis=1)])

    def runs_of(self, series: Array) -> tuple[Steps, Array]:
        """Those runs and their means. Of two that share steps, only the longer is given."""
        rows = self.rows_of(series)
        steps, kept = Steps(*self.intervals[rows[:, 0]].T), np.zeros(len(rows), bool)
        for run in np.argsort(-steps.weight, kind="stable"):
            shared = np.minimum(steps.upper, steps.upper[run]) - np.maximum(steps.lower, steps.lower[run])
            kept[run] = not (kept & (shared >= steps.step / 2)).any()
        return steps.take(kept), self.means[rows[kept]]

    def carried(self, order: Array | None, source: Source, axis: TimeAxis) -> Carried:
        """The runs that can join a source, whose columns are the model's features `order`. See `Carry`."""
        if axis.calendar.kind != self.calendar:
            raise InputError("the model's times are of another calendar or kind than these: convert them")
        series = _series(source, axis.dim)
        steps, means = self.runs_of(series)
        counts = Counter(self.series.tolist())
        uneven = [self.runs_of(np.array([one]))[0] for one in series.tolist() if counts[one] > len(means)]
        return Carried(steps, means if order is None else means[..., order], uneven)


def joined(parts: Iterable[Waiting | None]) -> Waiting | None:
    """Return all that waits in these parts, or None if nothing does. Of equal runs, the last is kept."""
    if not (filled := [part for part in parts if part is not None and len(part.series)]):
        return None
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in filled]) for name in _ARRAYS
    }
    whole = replace(filled[0], **arrays)
    return whole.take(np.sort(list(whole.row_numbers().values())))


def waiting_after(
    waiting: Waiting | None, source: Source, order: Array | None, executor: Executor
) -> Waiting | None:
    """Return what waits once a source that was opened with `waiting` is taken: the same object, if equal."""
    if source.unfinished is None:
        return waiting
    runs, dim, intervals, calendar = source.unfinished
    series, others, new = _series(runs, dim), None, None
    if waiting is not None:
        others = waiting.take(np.setdiff1d(np.arange(len(waiting.series)), waiting.rows_of(series)))
    if runs.n_samples:
        means = read_rows(runs, np.arange(runs.n_samples), order, executor, "average")
        by_run = np.moveaxis(means.reshape(*runs.sample_shape, -1), runs.sample_dims.index(dim), 0)
        rows = intervals.repeat(len(series), 0), np.tile(series, len(intervals)), by_run.reshape(means.shape)
        new = Waiting(*rows, calendar, time_zone(runs))
    if (after := joined([others, new])) is None or waiting is None:
        return after
    equal = (np.array_equal(getattr(after, name), getattr(waiting, name), equal_nan=True) for name in _ARRAYS)
    return waiting if all(equal) else after


def keeping_steps_of(
    rows: Array, source: Source, selection: Selection | None, before: Waiting | None, after: Waiting | None
) -> Waiting | None:
    """Add to what waits `after` a source the earlier steps of those of its rows that were not taken.

    They are needed again when the same data is passed once it has been mended, or is older than `lag`.
    """
    if before is None or before is after or selection is None or not len(rows):
        return after
    times = sample_times(source)
    assert times is not None
    untaken = before.periods(selection).of(times[rows])
    return joined([before.take(np.isin(before.period_numbers(selection), untaken)), after])


def count_periods(waiting: Waiting | None, selection: Selection) -> int:
    return 0 if waiting is None else len(np.unique(waiting.period_numbers(selection)))


def completed_periods(
    waiting: Waiting, layout: Layout, selection: Selection
) -> tuple[Source | None, Waiting | None]:
    """Split what several models left waiting into the means of the periods that it completes and the rest."""
    periods = waiting.periods(selection)
    dim, source, rest = (*layout.sample_dims, "time")[0], None, np.ones(len(waiting.series), bool)
    numbers = waiting.period_numbers(selection)
    for series in np.unique(waiting.series):
        steps, means = waiting.runs_of(np.array([series]))
        own = periods.of(steps.middle)
        if not len(complete := np.unique(own)[periods.complete(np.unique(own), steps)]):
            continue
        values = np.array([np.average(means[own == n, 0], 0, steps.weight[own == n]) for n in complete])
        labelled = layout.unflatten(values, {dim: np.arange(len(values))})
        dates = periods.calendar.dates(periods.middles(complete))
        source = read(labelled.assign_coords({dim: dates}), dim=dim)
        # Only the hash of a member is kept, so it can be labelled only if it is the first model's own.
        if len(layout.sample_dims) > 1 or _series(source, dim)[0] != series:
            raise InputError(
                "the models each hold a part of one period of an ensemble member: fit them on whole periods, "
                "or add the data to one model with `update`"
            )
        rest = (waiting.series != series) | ~np.isin(numbers, complete)
    return source, joined([waiting.take(rest)])
