"""How one field dates the samples that it shares with the other, so that a prediction has its baseline.

A monthly mean may be stamped on the first day in x, and on the 15th or in another calendar in y. The seasonal
cycle and the trend of y were fitted at y's own dates.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from streampca.layout.dates import DAY, Calendar
from streampca.layout.labels import sample_sizes
from streampca.layout.timeline import Timeline
from streampca.layout.times import time_of
from streampca.readers import Field, Source
from streampca.typing import Array


@dataclass(frozen=True)
class Stamping:
    """Turns the dates of one field into those of the other.

    Attributes
    ----------
    calendar : str or None
        The other's, as `Calendar` names it.
    months : int
        By how many its months are later.
    anchor : float or None
        For monthly or longer steps, the share of the month from which its dates are counted. None keeps the
        day and the hour.
    seconds : float
        What is added to that.
    """

    calendar: str | None
    months: int = 0
    anchor: float | None = None
    seconds: float = 0.0

    @classmethod
    def between(cls, given: Source, other: Source) -> Stamping | None:
        """Learn it from joined fields. None if the dates of the one can stand for the other's."""
        times = time_of(given), time_of(other)
        if any(time is None or isinstance(time.valid.dtype, pd.DatetimeTZDtype) for time in times):
            return None
        ours, theirs = Timeline.of(given), Timeline.of(other)
        if not (ours and ours.calendar and theirs and theirs.calendar):
            return None
        if ours.calendar == theirs.calendar and np.array_equal(ours.times, theirs.times):
            return None
        ways = [cls(theirs.calendar.name)]
        if ours.monthly and theirs.monthly:
            months = int(np.median(theirs.positions - ours.positions))
            ways = [cls(theirs.calendar.name, months, anchor) for anchor in (0.0, 0.5, 1.0)]
        best = min(ways, key=lambda way: np.ptp(theirs.times - way._moved(ours)))
        return replace(best, seconds=float(np.median(theirs.times - best._moved(ours))))

    def _moved(self, line: Timeline) -> Array:
        assert line.calendar is not None
        months, which = np.unique(line.calendar.months(line.times), return_inverse=True)
        start, end = (Calendar(self.calendar).month_starts(months + self.months + n)[which] for n in (0, 1))
        if self.anchor is not None:
            return np.asarray(start + self.anchor * (end - start) + self.seconds)
        times = start + line.times - line.calendar.month_starts(months)[which]
        return np.asarray(times - DAY * (times >= end) + self.seconds)  # it may have no 29 February

    def applied(self, source: Source, member_names: tuple[str, ...]) -> Source:
        """Return a source with no values, whose samples have the other field's dates and these labels."""
        if not source.n_samples or (line := Timeline.of(source)) is None or line.calendar is None:
            return source
        assert source.labels is not None
        sizes, known = sample_sizes(source), source.labels.variables
        labels = {
            name: ("time", known[name].set_dims(sizes).values.ravel())  # type: ignore[no-untyped-call]
            for name in member_names
            if name in known
        }
        dates = Calendar(self.calendar).dates(self._moved(line))
        field = Field("data", ("time",), np.broadcast_to(0.0, source.n_samples), (1,))
        return Source((field,), ("time",), xr.Dataset(coords={"time": dates, **labels}), "dataarray")
