"""The time step of samples that a method needs evenly spaced, and where their record has holes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.errors import InputError
from streampca.layout.dates import DAY
from streampca.layout.labels import describe_sample
from streampca.layout.timeline import Series
from streampca.layout.times import find_time, time_units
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
        return _SAMPLE_BYTES * source.n_samples * _has_labels(source)

    @classmethod
    def of(cls, source: Source, method: str, *, holes: bool) -> TimeSteps:
        """Measure the steps. Refuse uneven ones, and unless there may be `holes`, any that are skipped."""
        series = Series.of(source) if _has_labels(source) else None
        axis = len(source.sample_dims) - 1 if series is None else source.sample_dims.index(series.dim)
        if source.n_samples < 3 or source.sample_shape[axis] < 3:
            raise InputError(f"{method} needs a series of at least 3 samples: give more, or check `dim`")
        if series is None:
            return cls(axis)
        positions, units = _positions(source, series)
        if positions is None:
            return cls(axis)
        steps = np.diff(np.moveaxis(positions, axis, -1))
        if (steps <= 0).any():
            raise InputError(f"{method} needs {series.dim!r} to increase: sort the data along it")
        counts = steps / np.quantile(steps, 0.25, method="lower")
        follows = np.abs(counts - 1) <= _SLACK
        whole = np.abs(counts - np.rint(counts)) <= _SLACK * np.rint(counts)
        if not (allowed := whole if holes else follows).all():
            place = [int(index) for index in np.unravel_index(allowed.argmin(), allowed.shape)]
            place.insert(axis, place.pop())
            sample = describe_sample(source, int(np.ravel_multi_index(place, source.sample_shape)))
            raise InputError(
                f"{method} needs even steps, but the one after {sample} is {counts[~allowed][0]:.3g} times "
                "the usual length: select an unbroken stretch, or resample the data to even steps"
            )
        return cls(axis, float(steps[follows].mean()), units, None if follows.all() else follows)


def _has_labels(source: Source) -> bool:
    labels = () if source.labels is None else source.labels.variables.values()
    return any(set(label.dims) & set(source.sample_dims) for label in labels)


def _positions(source: Source, series: Series) -> tuple[Array | None, str]:
    """Return each sample's place along the series, in the shape of the samples, and the units of that."""
    line, time = series.timeline, find_time(source)
    if line is None:
        # Any numbers that label the one sample dimension serve as times, as depths do in a sediment core.
        label = None if source.labels is None else source.labels.variables.get(series.dim)
        if label is None or label.dims != source.sample_dims or label.dtype.kind not in "iuf":
            return None, "steps"
        return label.values.astype(float), str(label.attrs.get("units", ""))
    if line.calendar is not None:
        places, units = (line.positions, "months") if line.monthly else (line.times / DAY, "days")
    elif time is not None and time.valid.dtype.kind == "m":
        tick = np.ones((), time.valid.dtype) / np.timedelta64(1, "D")
        places, units = line.times * tick, "days"
    else:
        places, units = line.times, time_units(source).partition(" since ")[0]
    return places.reshape(source.sample_shape), units
