"""A climatology that the user gives, matched to a model's features by name and coordinate."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout.align import check_identity, find_indexers, identity
from streampca.layout.climatology import Member, checked_date_groups, label_text
from streampca.layout.features import Layout
from streampca.layout.labels import Coordinate, Grid, labels_along, values_of
from streampca.layout.subsetting import cut_to_model
from streampca.layout.times import DATE_GROUPS, ONCE_A_YEAR, ORDINAL_DAY, DateGroups, group_labels, groups_of
from streampca.readers import Field, Source, read
from streampca.readers.cf import differing_units, holds_dates
from streampca.readers.source import NoSuchVariable
from streampca.readers.xarray_objects import to_dataset
from streampca.typing import Array, StorageOptions

_OWNER, _REMEDY = "the given `climatology`", "give one that covers the data's grid, regridding if need be"
# For each dimension that xarray's groupby makes: the groups that it stands for, and their labels there.
_DIMENSIONS: dict[str, tuple[str, Sequence[object]]] = {
    "month": ("month", range(1, 13)),
    "season": ("season", group_labels("season")),
    "quarter": ("quarter", range(1, 5)),
    "dayofyear": (ORDINAL_DAY, range(1, 367)),
    "dayofweek": ("dayofweek", range(7)),
    "weekday": ("dayofweek", range(7)),
    "hour": ("hour", range(24)),
}
_DAYS_IN_A_YEAR = (360, 365, 366)
_PERIODS_IN_A_YEAR: dict[str | None, int] = {"day": 366, "month": 12, "season": 4, "year": 1}


def is_given(option: object) -> bool:
    """Whether the option `climatology` holds the means themselves, or their path, and not names of groups."""
    if isinstance(option, str):
        return any(mark in option for mark in "./\\")
    return isinstance(option, xr.DataArray | xr.Dataset | os.PathLike)


@dataclass(frozen=True, eq=False)
class GivenClimatology:
    """A given climatology on a model's grid. Its values are still unread.

    Attributes
    ----------
    fields : list of DataArray
        One for each of the model's variables, with its features in the model's order.
    layout : Layout
        The model's.
    date_groups, member_names : tuple of str
        What it has a mean for each of.
    members : tuple
        The labels of its members, sorted.
    numbers : dict
        For each dimension that makes groups, what each of its points adds to the number of a group.
    """

    fields: list[xr.DataArray]
    layout: Layout
    date_groups: tuple[str, ...]
    member_names: tuple[str, ...]
    members: tuple[Member, ...]
    numbers: dict[str, Array]

    @classmethod
    def of(cls, option: Any, layout: Layout, storage_options: StorageOptions = None) -> GivenClimatology:
        """Open the option `climatology`, and match it to these features."""
        if not layout.labelled:
            raise InputError(
                "a given `climatology` is matched by coordinate, but a bare array has none: pass the data as "
                "a DataArray, or subtract the climatology first"
            )
        fields = [
            _on_grid(*pair, layout)
            for pair in zip(_variables(option, layout.variables, storage_options), layout.grids, strict=True)
        ]
        others = [_other_labels(field, grid) for field, grid in zip(fields, layout.grids, strict=True)]
        if not all(labels.equals(others[0]) for labels in others[1:]):
            raise InputError(f"the variables of {_OWNER} differ in their groups: make them in the same way")
        dated: dict[str, tuple[str, Array]] = {}
        texts: dict[str, Array] = {}
        for dim in sorted(map(str, others[0].dims)):
            label = others[0].variables[dim]
            if dim in _DIMENSIONS or holds_dates(label):
                dated[dim] = _date_groups(dim, label)
            else:
                texts[dim] = np.array([label_text(value) for value in values_of(label)])
        order = [*DATE_GROUPS[:-2], ORDINAL_DAY, *DATE_GROUPS[-2:]]
        dated = dict(sorted(dated.items(), key=lambda item: order.index(item[1][0])))
        axes = {dim: np.unique(text, return_inverse=True) for dim, text in texts.items()}
        members = [tuple(str(names[i]) for (names, _), i in zip(axes.values(), place, strict=True))
                   for place in np.ndindex(*(len(names) for names, _ in axes.values()))]  # fmt: skip
        counted = {dim: (len(names), codes) for dim, (names, codes) in axes.items()}
        counted |= {dim: (len(group_labels(name)), codes) for dim, (name, codes) in dated.items()}
        numbers, stride = {}, prod(count for count, _ in counted.values())
        for dim, (count, codes) in counted.items():
            if len(np.unique(codes)) < len(codes):
                raise InputError(f"{_OWNER} repeats a value of {dim!r}: give one mean for each")
            stride //= count
            numbers[dim] = codes.astype(int) * stride
        date_groups = checked_date_groups([name for name, _ in dated.values()])
        return cls(fields, layout, date_groups, tuple(axes), tuple(members) if axes else (), numbers)

    def check_average(self, average: str | None) -> None:
        """Refuse means of shorter periods than the data is averaged over, of which only one would count."""
        sizes = {
            name: len(numbers)
            for name, numbers in zip(
                self.date_groups, list(self.numbers.values())[len(self.member_names) :], strict=True
            )
        }
        for name, size in sizes.items() if average in _PERIODS_IN_A_YEAR else ():
            most = (
                _PERIODS_IN_A_YEAR[average]
                if name in ONCE_A_YEAR
                else 7
                if (name, average) == ("dayofweek", "day")
                else 1
            )
            if size > most:
                raise InputError(
                    f"{_OWNER} has a mean for each {name}, but the samples are means over a {average}: give "
                    "it for those periods, or leave it out and set `base_period`"
                )

    def read(self) -> tuple[Array, tuple[int, ...]]:
        """Return the (groups, features) means, and the groups that have any. The other rows are zero."""
        rows = np.ravel(sum(np.ix_(*self.numbers.values()), start=np.array(0)))
        count = max(len(self.members), 1) * prod(len(group_labels(name)) for name in self.date_groups)
        values = np.full((count, self.layout.n_features), np.nan)
        for field, grid, columns in zip(
            self.fields, self.layout.grids, self.layout.column_slices, strict=True
        ):
            sizes = {dim: len(numbers) for dim, numbers in self.numbers.items()} | grid.sizes
            means = Coordinate(tuple(map(str, field.dims)), field.values)
            values[rows, columns] = means.broadcast_flat(sizes).reshape(len(rows), -1)
        absent = np.isnan(values).all(axis=1)
        if absent.all():
            raise InputError(
                f"{_OWNER} has no values on the data's grid: check the dates that it is made from"
            )
        values[absent] = 0
        return values, tuple(np.flatnonzero(~absent).tolist())


def as_labelled(
    means: Array,
    layout: Layout,
    date_groups: DateGroups | None,
    member_names: Sequence[str],
    members: Sequence[Member],
) -> xr.DataArray | xr.Dataset:
    """Label (groups, features) means, so that they can be given again. They are NaN for absent groups."""
    names = (date_groups,) if isinstance(date_groups, str) else date_groups or ()
    labels: dict[str, Any] = {
        name: sorted({member[place] for member in members}) for place, name in enumerate(member_names)
    }
    means = means.reshape(*map(len, labels.values()), *(len(group_labels(name)) for name in names), -1)
    for axis, name in enumerate(names, len(labels)):
        if name != "dayofyear":
            dim = next(dim for dim, (known, _) in _DIMENSIONS.items() if known == name)
            labels[dim] = list(_DIMENSIONS[dim][1])
            continue
        # Only dates name days by their month, and no calendar has all of them.
        thirtieth = means.take(group_labels(name).index("30 February"), axis)
        calendar = "all_leap" if np.isnan(thirtieth).all() else "360_day"
        labels["date"] = dates = xr.date_range("2000-01-01", "2001", calendar=calendar, inclusive="left")
        means = means.take(groups_of(xr.Variable("date", dates), name), axis)
    return layout.unflatten(means, labels, keep_units=True)


def _open(path: Any, names: Sequence[str], storage_options: StorageOptions) -> xr.Dataset:
    """Open these variables lazily, or else the file's only one."""
    try:
        with suppress(NoSuchVariable):
            return to_dataset(read(path, names, storage_options=storage_options))
        return to_dataset(read(path, None if len(names) == 1 else names, storage_options=storage_options))
    except InputError as error:
        raise InputError(f"`climatology` names a file of means, which cannot be used: {error}") from None


def _variables(option: Any, names: Sequence[str], storage_options: StorageOptions) -> list[xr.DataArray]:
    """Pick the climatology of each of the model's variables."""
    if not isinstance(option, xr.DataArray | xr.Dataset):
        option = _open(option, names, storage_options)
    given: Mapping[Hashable, xr.DataArray] = (
        option if isinstance(option, xr.Dataset) else {option.name: option}
    )
    if len(names) == len(given) == 1:
        (only,) = given.values()
        if option is not only:  # as in `transform`, a variable that the user has picked may have any name
            known, found = identity(names, {}), identity([str(only.name)], {})
            check_identity(known, found, f"to use it as the `climatology`, rename it to {names[0]!r}")
        return [only]
    if absent := [name for name in names if name not in given]:
        raise InputError(f"{_OWNER} has no variable {absent[0]!r}: give a Dataset that has {list(names)}")
    return [given[name] for name in names]


def _on_grid(field: xr.DataArray, grid: Grid, layout: Layout) -> xr.DataArray:
    """Select the model's features from one variable's climatology, which need not vary along them all."""
    if field.dtype.kind not in "fiu":
        raise InputError(f"{_OWNER} holds {field.dtype} values: give real numbers")
    if units := differing_units(grid.attrs, field.attrs):
        raise InputError(
            f"{grid.name!r} has units {units[0]!r}, but {_OWNER} has {units[1]!r}: convert it, and set its "
            "'units' attribute"
        )
    field = field.isel(_cells_of_model(field, layout))
    # The data may be of one level, which it has as a scalar.
    levels = {
        name: label
        for name, label in layout.labels.items()
        if name in field.dims and identity((), {name: label})
    }
    labels = dict(layout.labels)
    labels |= {
        name: Coordinate((name,), label.values.reshape(1), label.attrs) for name, label in levels.items()
    }
    sizes = grid.sizes | dict.fromkeys(levels, 1)
    own = {str(dim): size for dim, size in field.sizes.items() if dim in sizes}
    known = labels_along(field.coords, own)
    field = field.isel(find_indexers(sizes, labels, own, known, _OWNER, _REMEDY)).squeeze(list(levels))
    check_identity(identity((), layout.labels), identity((), known), "give the `climatology` of that level")
    single = [
        dim
        for dim, size in field.sizes.items()
        if size == 1
        and dim not in (*sizes, *_DIMENSIONS)
        and (dim not in layout.sample_dims or _is_time(field, dim))
    ]
    return field.squeeze(single)


def _cells_of_model(field: xr.DataArray, layout: Layout) -> dict[str, Array]:
    """Find the model's cells in a larger grid, which may be curvilinear, as they are found in new data."""
    blank = Field("", tuple(map(str, field.dims)), np.broadcast_to(0.0, field.shape), field.shape)
    source = cut_to_model(Source((blank,), (), field.coords.to_dataset(), "dataarray"), layout)
    return {dim: index for dim, (_, index) in source.cut.items()}


def _is_time(field: xr.DataArray, dim: Hashable) -> bool:
    return dim not in field.coords or holds_dates(field[dim].variable)


def _other_labels(field: xr.DataArray, grid: Grid) -> xr.Dataset:
    """The coordinates of the dimensions that make groups."""
    others = [dim for dim in field.dims if dim not in grid.dims]
    if bare := [dim for dim in others if dim not in field.coords]:
        raise InputError(
            f"{_OWNER} has the dimension {bare[0]!r}, which is not one of the data's {grid.dims} and has no "
            "coordinate: rename it, or assign its labels"
        )
    return xr.Dataset(coords={dim: field[dim].variable for dim in others})


def _date_groups(dim: str, label: xr.Variable) -> tuple[str, Array]:
    """Return the groups of dates that a dimension stands for, and the number of the group at each point."""
    if holds_dates(label):  # as CDO's ymonmean and ydaymean leave it
        name = "month" if label.size == len(group_labels("month")) else "dayofyear"
        if name == "month" or label.size in _DAYS_IN_A_YEAR:
            return name, groups_of(label, name)
        raise InputError(
            f"{_OWNER} has {label.size} dates, which are not the months or the days of one year: average it "
            f"first, as with groupby('{dim}.month').mean()"
        )
    name, labels = _DIMENSIONS[dim]
    numbers = {label_text(value): number for number, value in enumerate(labels)}
    texts = [label_text(value) for value in values_of(label)]
    if unknown := [text for text in texts if text not in numbers]:
        raise InputError(
            f"{_OWNER} has {dim}={unknown[0]}: label that dimension from {labels[0]} to {labels[-1]}, as "
            f"groupby('time.{dim}') does"
        )
    return name, np.array([numbers[text] for text in texts])
