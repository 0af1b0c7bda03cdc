"""The rule of Hilbert PCA and POP for a `Series`: each interval is a whole number of steps."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.layout.dates import DAY
from streampca.layout.labels import Coordinate, describe_sample, sample_sizes
from streampca.layout.timeline import Series, Timeline
from streampca.layout.times import time_of, time_units
from streampca.manifest.keys import is_member
from streampca.readers.cf import named_as_time
from streampca.readers.source import Source
from streampca.typing import Array

_SLACK = 0.01  # of a step, by which times that are stored in float32 may be off
_SAMPLE_BYTES = 96  # held while the steps are measured


@dataclass(frozen=True, eq=False)
class TimeSteps:
    """The step between samples, in each member's series.

    Attributes
    ----------
    axis : int
        The sample dimension along which the series run.
    length : float
        Of one step, in `units`.
    units : str
        "months" for dates that are whole months apart, "days" for other dates, the coordinate's own units
        for numbers, and "steps" where the samples have only their order.
    follows : ndarray of bool, or None
        Whether each sample but the last is one step before the next, with `axis` last. None if all are.
    """

    axis: int
    length: float = 1.0
    units: str = "steps"
    follows: Array | None = None

    @staticmethod
    def bytes_for(source: Source) -> int:
        """The memory that `of` needs."""
        return _SAMPLE_BYTES * source.n_samples * bool(_labels(source))

    @classmethod
    def of(cls, source: Source, method: str, *, holes: bool) -> TimeSteps:
        """Measure the steps. Refuse uneven ones, and unless there may be `holes`, any that are skipped."""
        dim = _series_dim(source, method)
        if dim is None or source.sample_shape[axis := source.sample_dims.index(dim)] < 3:
            raise InputError(f"{method} needs a series of at least 3 samples: give more, or check `dim`")
        times, units = _times(source, dim, method)
        if times is None:
            return cls(axis)
        series = Series(sample_sizes(source), axis, times)
        counts, step = series.steps()
        if not (counts > 0).all():
            raise InputError(
                f"{method} needs the labels along {dim!r} to increase: sort the data by them, and give "
                "ensemble members a dimension of their own"
            )
        counts = counts[..., 1:]
        follows = np.abs(counts - 1) <= _SLACK
        whole = np.abs(counts - np.rint(counts)) <= _SLACK * np.rint(counts)
        if not (allowed := whole if holes else follows).all():
            row = series.by_time(np.arange(source.n_samples))[..., :-1][~allowed][0]
            raise InputError(
                f"{method} needs even steps, but the one after {describe_sample(source, int(row))} is "
                f"{counts[~allowed][0]:.3g} times the usual length: select an unbroken stretch, or resample "
                "the data to even steps"
            )
        return cls(axis, step * float(counts[follows].mean()), units, None if follows.all() else follows)


def _labels(source: Source) -> Mapping[Hashable, xr.Variable]:
    """The labels that change from sample to sample."""
    labels = {} if source.labels is None else source.labels.variables
    dims = set(source.sample_dims)
    return {name: label for name, label in labels.items() if label.size > 1 and dims >= set(label.dims)}


def _series_dim(source: Source, method: str) -> str | None:
    """Find the one sample dimension that is time, or else that is not the members of an ensemble."""
    dims = [dim for dim, size in sample_sizes(source).items() if size > 1]
    labels, time = _labels(source), time_of(source)
    dims = [dim for dim in dims if not is_member(dim, labels.get(dim, xr.Variable((), 0)))] or dims
    timed = [] if time is None else [dim for dim in dims if dim in time.valid.dims]
    dims = timed or [dim for dim in dims if named_as_time(dim, {})] or dims
    if len(dims) > 1:
        raise InputError(
            f"{method} cannot tell along which of {tuple(dims)} the series run: name that one 'time', and "
            "drop any times or lead times of the others"
        )
    return dims[0] if dims else None


def _times(source: Source, dim: str, method: str) -> tuple[Array | None, str]:
    """Return each sample's time in a unit that makes even steps equal, and the name of that unit."""
    labels, time = _labels(source), time_of(source)
    for name, label in labels.items():
        if (
            name != dim
            and label.dims == (dim,)
            and is_member(name, label)
            and len(pd.unique(label.values)) > 1
        ):
            raise InputError(
                f"{method} needs one series along {dim!r}, but {name!r} changes along it: give ensemble "
                "members a dimension of their own"
            )
    if time is None or dim not in time.valid.dims or (line := Timeline.of(source)) is None:
        if source.labels is not None and isinstance(source.labels.indexes.get(dim), pd.MultiIndex):
            raise InputError(f"{method} needs one series along {dim!r}, which is stacked: unstack it")
        # Any numbers that label the dimension serve as times, as depths do in a sediment core.
        if (own := labels.get(dim)) is None or own.dtype.kind not in "iuf":
            return None, "steps"
        places = Coordinate.of(own).expand_dims(sample_sizes(source)).astype(float)
        return np.broadcast_to(places, source.sample_shape).ravel(), str(own.attrs.get("units", ""))
    if line.calendar is not None:
        places, units = (line.positions, "months") if line.monthly else (line.times / DAY, "days")
    elif time.valid.dtype.kind == "m":
        tick = np.ones((), time.valid.dtype) / np.timedelta64(1, "D")
        places, units = line.times * tick, "days"
    else:
        places, units = line.times, time_units(source).partition(" since ")[0]
    return places, units
