"""`Selection`: the options `sel`, `months` and `average`, which turn raw data into a model's samples."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.layout.averaging import Carry, TimeAxis, average, with_time_dimension
from streampca.layout.labels import Coordinate
from streampca.layout.periods import AVERAGES, Periods, checked_months
from streampca.layout.subsetting import (
    limits_samples,
    plain_criteria,
    select_cells,
    wanted_samples,
)
from streampca.readers.source import Source
from streampca.readers.subset import take
from streampca.readers.variables import ChunkStoreArray


@dataclass(frozen=True, eq=False)
class Selection:
    """How a model selects and averages data.

    Attributes
    ----------
    criteria : mapping
        The option `sel`, as `plain_criteria` gives it.
    months : tuple of int
        From 1 to 12; empty for all.
    average : str or None
        The option.
    step : float
        The seconds between the steps of the first data, for later data that has too few to tell.
    dropped : tuple of str
        The dimensions of the first data that a single value in `sel` removed.
    """

    criteria: Mapping[str, Any] = field(default_factory=dict)
    months: tuple[int, ...] = ()
    average: str | None = None
    step: float = 0.0
    dropped: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Selection | None:
        """Check a model's options. None if they select nothing."""
        sel, months, period = map(options.get, ("sel", "months", "average"))
        if sel is None and months is None and period is None:
            return None
        if not isinstance(period, str | None) or period not in (None, *AVERAGES):
            raise InputError(f"average={period!r} is not valid: give one of {', '.join(map(repr, AVERAGES))}")
        return cls(
            {} if sel is None else plain_criteria(sel),
            () if months is None else checked_months(months),
            period,
        )

    def first(
        self, source: Source, *, growing: bool = False, streaming: bool = False
    ) -> tuple[Source, Selection]:
        """Apply the selection to a model's first data. Return it too, with what it has learnt of that."""
        cells = self.cells(source, first=True)
        dims = [{dim for variable in each.fields for dim in variable.dims} for each in (source, cells)]
        learnt = replace(self, dropped=tuple(sorted(dims[0] - dims[1])))
        if self.average and cells.n_samples:
            learnt = replace(learnt, step=TimeAxis.of(with_time_dimension(cells), "average").step(0.0))
        return learnt.samples(cells, fitting=True, first=True, growing=growing, streaming=streaming), learnt

    def cells(self, source: Source, *, first: bool = False) -> Source:
        """Select all but the times."""
        selected = select_cells(source, self.criteria, first=first)
        moved = any(
            before.dims.index(dim) != after.dims.index(dim) or before.sizes[dim] != after.sizes[dim]
            for before, after in zip(source.fields, selected.fields, strict=True)
            for dim in selected.sample_dims
        )
        return _without_store_signatures(selected) if moved else selected

    def samples(
        self,
        source: Source,
        *,
        fitting: bool,
        first: bool = False,
        growing: bool = False,
        streaming: bool = False,
        carry: Carry | None = None,
    ) -> Source:
        """Select and average the times. Those in `sel` limit only what is taken for `fitting`.

        `growing` says that the last steps may be unwritten, and `streaming` that more data follows. `carry`
        gives the unfinished periods of earlier data.
        """
        if not source.n_samples:
            return source
        may_be_empty = streaming or growing or not first
        wanted = (
            wanted_samples(source, self.criteria, first=first, may_be_empty=may_be_empty) if fitting else None
        )
        if not (self.months or self.average):
            return source if wanted is None else _take_wanted(with_time_dimension(source), wanted)
        source, option = with_time_dimension(source), "average" if self.average else "months"
        axis = TimeAxis.of(source, option)
        axis.check_bounds(option, self.average == "day", self.step)
        keep = axis.in_months(self.months) & (True if wanted is None else wanted.values.ravel())
        if self.average:
            periods = Periods(axis.calendar, self.average, self.months)
            source = _without_store_signatures(source)
            return average(source, axis, keep, periods, self.step, growing=growing, carry=carry)
        if not (may_be_empty or keep.any()):
            raise InputError("none of the data's times lies in `months`: choose others")
        return _without_store_signatures(take(source, {axis.dim: np.flatnonzero(keep)}))

    def limits_fit(self, source: Source) -> bool:
        """Whether a fit takes fewer of this data's samples than are scored."""
        return limits_samples(source, self.criteria)


def differing_option(
    ours: Selection | None, theirs: Selection | None, *, ignored: Collection[str] = ()
) -> str | None:
    """The first option in which two selections differ, apart from what `sel` says of `ignored` names."""
    ours, theirs = ours or Selection(), theirs or Selection()
    names = (ours.criteria.keys() | theirs.criteria.keys()).difference(ignored)
    same = {
        "sel": all(
            np.array_equal(ours.criteria.get(name, ()), theirs.criteria.get(name, ())) for name in names
        ),
        "months": _months_in_effect(ours.months) == _months_in_effect(theirs.months),
        "average": ours.average == theirs.average,
    }
    return next((name for name, equal in same.items() if not equal), None)


def _months_in_effect(months: tuple[int, ...]) -> list[int]:
    """The order of the months says nothing, except where a season of all twelve begins."""
    return [months[0], *range(1, 13)] if len(months) == 12 else sorted(months)


def _take_wanted(source: Source, wanted: Coordinate) -> Source:
    if len(wanted.dims) > 1:
        raise InputError(f"`sel` cannot select times that span {wanted.dims}: select along one of those")
    if wanted.values.all():
        return source
    dim = (wanted.dims or source.sample_dims)[0]
    return _without_store_signatures(take(source, {dim: np.flatnonzero(wanted.values)}))


def _without_store_signatures(source: Source) -> Source:
    """Have `update` compare all of each Zarr store, whose chunks no longer line up with the samples."""
    stores = {array.store_name for array in source.lazy_arrays if isinstance(array, ChunkStoreArray)}
    files = (
        replace(file, path=f"{file.path} (selected)", version="") if file.path in stores else file
        for file in source.files
    )
    return replace(source, files=tuple(files)) if stores else source
