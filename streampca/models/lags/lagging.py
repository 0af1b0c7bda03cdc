"""The option `lags`, the lagged features, and the view of data that has them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.layout import Layout
from streampca.layout.labels import Coordinate
from streampca.models.lags.steps import LagSeries
from streampca.preprocess import Preprocessor, SampleMetadata
from streampca.readers import Source
from streampca.readers.lagged import LAG, Baseline, anomaly_field, lag_field
from streampca.solvers import Solution
from streampca.typing import Array

_MOST_LAGS = 100_000


def checked_lags(value: Any) -> tuple[int, ...] | None:
    """Return the lags in ascending order, or None if there is none but 0."""
    if value is None:
        return None
    listed = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)
    given = list(value) if listed else [value]
    whole = all(
        isinstance(n, Integral) and not isinstance(n, bool) and 0 <= int(n) <= _MOST_LAGS for n in given
    )
    if not whole or (listed and (0 not in given or len(set(given)) < len(given))):
        raise InputError(
            f"lags={value!r} is not valid: give the longest lag in steps, up to {_MOST_LAGS:,}, or a list of "
            "distinct lags that includes 0, such as [0, 5, 10]"
        )
    lags = tuple(sorted(map(int, given)) if listed else range(int(value) + 1))
    return lags if len(lags) > 1 else None


def refuse_with_lags(lags: object, what: str, remedy: str = "leave one out") -> None:
    """Refuse something that a model cannot do if it has `lags`."""
    if lags is not None:
        raise InputError(f"{what} does not go with `lags`: {remedy}")


def lagged_layout(layout: Layout, lags: Sequence[int]) -> Layout:
    """Return the layout in which `lag` is each variable's first dimension."""
    if LAG in (*layout.feature_dims, *layout.sample_dims, *layout.labels, *layout.variables):
        raise InputError(f"the data has a {LAG!r} of its own, and `lags` needs that name: rename it")
    grids = (replace(grid, dims=(LAG, *grid.dims), shape=(len(lags), *grid.shape)) for grid in layout.grids)
    label = Coordinate((LAG,), np.array(lags), {"long_name": "steps before the sample"})
    return replace(layout, grids=tuple(grids), labels={LAG: label, **layout.labels})


def lagged_features(ends: Sequence[int] | Array, n_lags: int) -> Array:
    """Number the lagged features, by lag and plain feature. `ends` has the column after each variable's."""
    starts = [0, *ends[:-1]]
    blocks = (
        np.arange(n_lags * a, n_lags * b).reshape(n_lags, -1) for a, b in zip(starts, ends, strict=True)
    )
    return np.concatenate(list(blocks), axis=1)


def _widths(source: Source) -> list[int]:
    return [prod(source.feature_sizes(field).values()) for field in source.fields]


@dataclass(frozen=True, eq=False)
class Lagging:
    """How a model turns samples into windows, each of which joins a sample with those before it.

    Attributes
    ----------
    lags : tuple of int
        Ascending from 0, in steps.
    step : float
        The usual interval between samples: in seconds for dates, or else in the unit of the times.
    calendar : str or None
        Of the fitted times; "" for plain numbers, and None if there were none.
    preprocessor : Preprocessor
        Of the samples, before they are lagged.
    ends : ndarray of shape (n_variables,)
        The column after each variable's last, before lagging.
    subtracts : bool
        Whether the windows hold anomalies. Where the baseline is only the mean they hold the values, since
        centring them removes it, and so they do not depend on samples that are yet to come.
    """

    lags: tuple[int, ...]
    step: float
    calendar: str | None
    preprocessor: Preprocessor
    ends: Array
    subtracts: bool

    def places(self) -> Array:
        """Return the (lags, p) positions of the unmasked features among the unmasked lagged ones."""
        return lagged_features(np.searchsorted(self.preprocessor.columns, self.ends), len(self.lags))

    def spread(self, values: Array) -> Array:
        """Arrange values of shape (p,) or (lags, p) as the unmasked lagged features are."""
        places = self.places()
        result = np.empty(places.size, values.dtype)
        result[places] = values
        return result

    @cached_property
    def numbers(self) -> Array:
        """For each unmasked lagged feature, the position of its lag in `lags`."""
        return self.spread(np.arange(len(self.lags), dtype=np.int32)[:, None])

    def windows(self, steps: LagSeries, span: int) -> Array:
        """Mark the samples of new data that have the `span` steps before them."""
        if None not in (self.calendar, steps.calendar) and bool(self.calendar) != bool(steps.calendar):
            wanted = "dates" if self.calendar else "plain numbers"
            raise InputError(f"the model's lags were fitted on times that are {wanted}: give such times")
        return steps.windows(span, 0.0 if self.calendar is None else self.step)[0]

    def view(
        self, source: Source, order: Array | None, samples: SampleMetadata, steps: LagSeries, complete: Array
    ) -> tuple[Source, Array | None]:
        """Return the lagged source, in which only `complete` samples have values, and its features' order."""
        if self.subtracts:
            source = self._anomalies(source, order, samples)
        if order is not None:
            own = lagged_features(list(accumulate(_widths(source))), len(self.lags))
            order = lagged_features(self.ends, len(self.lags))[:, order].ravel()[own.argsort(axis=None)]
        return lagged_source(source, steps.dim, self.lags, complete[..., None]), order

    def _anomalies(self, source: Source, order: Array | None, samples: SampleMetadata) -> Source:
        """Subtract the baseline, which is NaN for the masked features and so masks them."""
        plain, fields, start = self.preprocessor, [], 0
        origin, coefficients = (
            plain.unmask(part, source.n_features) for part in (plain.origin, plain.coefficients)
        )
        for field, width in zip(source.fields, _widths(source), strict=True):
            sizes = source.feature_sizes(field)
            own = slice(start, start + width) if order is None else order[start : start + width]
            baseline = Baseline(
                [field.dims.index(dim) for dim in (*source.sample_dims, *sizes)],
                source.sample_shape,
                plain.design,
                samples,
                origin[own].reshape(tuple(sizes.values())),
                coefficients[:, own].reshape(len(coefficients), *sizes.values()),
            )
            fields.append(anomaly_field(field, baseline))
            start += width
        return replace(source, fields=tuple(fields))


def lagged_source(source: Source, dim: str, lags: Sequence[int], known: Array) -> Source:
    """Return a view of a source at several lags. See `lag_field`."""
    fields = tuple(lag_field(field, source.sample_dims, dim, lags, known) for field in source.fields)
    labels = None if source.labels is None else source.labels.assign_coords({LAG: list(lags)})
    return replace(source, fields=fields, labels=labels)


def too_short(lags: Sequence[int]) -> InputError:
    """Return the error for data in which no window is complete."""
    return InputError(
        f"no sample has the {lags[-1]} step(s) before it that `lags` needs: give at least {lags[-1] + 1} "
        "samples in a row, of one member and one step apart"
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class LaggedSolution(Solution):
    """A solution over the lagged features, and how those are made."""

    lagging: Lagging
