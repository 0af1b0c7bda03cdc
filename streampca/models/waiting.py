"""The unfinished periods of averaged data, which wait for the steps that later data brings."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from streampca.block import Block, positions
from streampca.engine import Executor, Reduction
from streampca.errors import InputError
from streampca.layout.averaging import TimeAxis
from streampca.layout.labels import sample_sizes
from streampca.layout.periods import Steps
from streampca.manifest.keys import series_hashes
from streampca.readers import Field, Source
from streampca.typing import Array


def _series(source: Source, dim: str) -> Array:
    """The hash of each series, such as an ensemble member, in the order of the source."""
    assert source.labels is not None
    sizes = {**sample_sizes(source), dim: 1}
    step = Field("", tuple(sizes), np.broadcast_to(0.0, tuple(sizes.values())), ())
    labels = source.labels.drop_dims(dim).assign_coords({dim: [np.datetime64(0, "s")]})
    return np.broadcast_to(
        series_hashes(Source((step,), step.dims, labels, "dataset")), step.array.shape
    ).ravel()


def _collect(blocks: list[Block], block: Block) -> list[Block]:
    return [*blocks, Block(block.values.copy(), block.rows, block.columns)]


@dataclass(frozen=True, eq=False)
class Waiting:
    """The means of runs of steps, with a row for each run of each series, in order of time.

    Attributes
    ----------
    intervals : ndarray of shape (n, 4)
        The columns of `Steps`.
    series : ndarray of shape (n,)
        The hash of the series' labels.
    means : ndarray of shape (n, n_features)
        In the model's order.
    calendar : str
        Of the times.
    """

    intervals: Array
    series: Array
    means: Array
    calendar: str

    def _rows(self, series: Array) -> Array:
        """The rows, with shape (runs, series), of the runs that all of these series have."""
        row_of = {
            (*interval, key): row
            for row, (interval, key) in enumerate(
                zip(self.intervals.tolist(), self.series.tolist(), strict=True)
            )
        }
        runs = np.unique(self.intervals, axis=0).tolist()
        rows = np.array([[row_of.get((*run, key), -1) for key in series.tolist()] for run in runs])
        return np.asarray(rows[(rows >= 0).all(axis=1)])

    def carried(self, order: Array | None, source: Source, axis: TimeAxis) -> tuple[Steps, Array] | None:
        """The runs that can join a source, whose columns are the model's features `order`. See `Carry`."""
        if axis.calendar.kind != self.calendar:
            raise InputError("the model's times are of another calendar or kind than these: convert them")
        if not len(rows := self._rows(_series(source, axis.dim))):
            return None
        means = self.means[rows]
        return Steps(*self.intervals[rows[:, 0]].T), means if order is None else means[..., order]


def waiting_after(
    waiting: Waiting | None, source: Source, order: Array | None, executor: Executor
) -> Waiting | None:
    """Return what waits once a source, which was opened with `waiting`, has been taken."""
    if source.unfinished is None:
        return waiting
    runs, dim, intervals, calendar = source.unfinished
    series, parts = _series(runs, dim), []
    if waiting is not None:
        others = np.setdiff1d(np.arange(len(waiting.series)), waiting._rows(series))
        parts.append((waiting.intervals[others], waiting.series[others], waiting.means[others]))
    if runs.n_samples:
        means, features = (
            np.empty((runs.n_samples, runs.n_features)),
            np.arange(runs.n_features) if order is None else order,
        )
        for block in executor.reduce(Reduction("average", _collect, operator.add, list), runs) or []:
            means[np.ix_(positions(block.rows), features[block.columns])] = block.values
        by_run = np.moveaxis(means.reshape(*runs.sample_shape, -1), runs.sample_dims.index(dim), 0)
        parts.append(
            (intervals.repeat(len(series), 0), np.tile(series, len(intervals)), by_run.reshape(means.shape))
        )
    after = _joined(parts, calendar)
    # The same object shows a caller that there is nothing new to save.
    unchanged = (
        after
        and waiting
        and all(
            np.array_equal(getattr(after, name), getattr(waiting, name), equal_nan=True)
            for name in ("intervals", "series", "means")
        )
    )
    return waiting if unchanged else after


def _joined(parts: Iterable[tuple[Array, Array, Array]], calendar: str) -> Waiting | None:
    if not (parts := [part for part in parts if len(part[1])]):
        return None
    intervals, series, means = map(np.concatenate, zip(*parts, strict=True))
    return Waiting(intervals, series, means, calendar)
