"""Files of scores, in each format: which samples one holds, and writing it again with more."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.engine import Executor
from streampca.errors import InputError
from streampca.layout.labels import format_label
from streampca.layout.storage import as_text
from streampca.models.appending.samples import ROW, Samples, converted, plain_values
from streampca.models.transforms.gaps import GAP_COUNT_ATTRS, N_GAPS
from streampca.readers import read, read_attributes
from streampca.readers.cf import holds_dates
from streampca.readers.source import format_names
from streampca.readers.xarray_objects import to_dataset
from streampca.typing import Array, PathLike, StorageOptions
from streampca.writers import write
from streampca.writers.appending import StoredTable, open_table
from streampca.writers.encoding import OUTPUT_MARKER, stored_names
from streampca.writers.tables import ResultTable
from streampca.writers.target import Target


@dataclass(eq=False)
class NewScores:
    """The scores of some rows of the data, in order of time, and their gaps if those are to be written."""

    rows: Array
    values: Array
    counts: Array | None


@dataclass(eq=False)
class ScoreFile(ABC):
    """An output of scores, which may be yet to be made. `defaults` has the fitted data's scalar labels."""

    out: PathLike
    target: Target
    file_format: str
    storage_options: StorageOptions
    defaults: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def exists(self) -> bool:
        return self.target.exists() and not self.target.is_empty()

    @property
    @abstractmethod
    def names(self) -> tuple[Hashable, ...]:
        """The names of its labels."""

    @abstractmethod
    def holds(self, samples: Samples, rows: Array) -> Array:
        """Check that the file is one of such scores, and return whether it has each of these rows."""

    @abstractmethod
    def n_loaded(self) -> int:
        """How many of its samples `add` holds in memory."""

    @abstractmethod
    def add(self, samples: Samples, new: NewScores, executor: Executor) -> None:
        """Replace the file by one that has these scores too."""

    def _refusal(self, fault: str, remedy: str = "") -> InputError:
        advice = f"{remedy}, or choose another output" if remedy else "choose another output"
        return InputError(f"cannot append to {self.target.display_name}, as {fault}: {advice}")

    def _check_modes(self, samples: Samples, modes: list[Any], scaling: str | None) -> None:
        own = samples.scores["mode"].values.tolist()
        if modes != own:
            raise self._refusal(
                f"it holds {len(modes)} mode(s), {format_names(modes)}, and the model has {len(own)}",
                "use the model that wrote it",
            )
        if scaling is not None and scaling != (ours := samples.scores.attrs["scaling"]):
            raise self._refusal(
                f"its scaling is {scaling!r}, and the model's is {ours!r}", "use the model that wrote it"
            )

    def _check_labels(self, lacking: list[Any], unknown: list[Any]) -> None:
        """Refuse samples that lack some of the file's labels, or that it has no labels to tell apart."""
        if lacking:
            raise self._refusal(
                f"it labels samples by {format_names(lacking)}, which these lack",
                "rename or assign their labels",
            )
        if unknown:
            raise self._refusal(f"it lacks {format_names(unknown)}, by which these samples are told apart")


def _is_in(samples: Samples, rows: Array, stored: Mapping[Hashable, Array]) -> Array:
    return np.isin(*samples.numbered(rows, stored))


@dataclass(eq=False)
class TableFile(ScoreFile):
    """CSV, TSV or Parquet, with a row for each sample. `resolution` is that of the fitted dates."""

    resolution: str | None = None

    @cached_property
    def _table(self) -> StoredTable:
        return open_table(self.target, self.file_format, self.exists)

    @cached_property
    def names(self) -> tuple[Hashable, ...]:
        headers = self._table.headers
        if self.exists and "mode_1" not in headers:
            raise self._refusal("it is not a table of scores, which has a column mode_1")
        return tuple(headers[: headers.index("mode_1")]) if self.exists else ()

    def n_loaded(self) -> int:
        return self._table.n_loaded

    def _columns(self, samples: Samples) -> list[Hashable]:
        """The labels for a new table: the usual ones, and a member other than the fitted one."""
        columns = list(ResultTable(samples.scores).labels)
        return columns + [
            name for name in samples.keys if name not in columns and not self._usual(samples, name)
        ]

    def _usual(self, samples: Samples, name: Hashable) -> bool:
        return np.array_equal(self.defaults.get(str(name), ()), samples.labels[name].values)

    def holds(self, samples: Samples, rows: Array) -> Array:
        if not self.exists:
            return np.zeros(len(rows), bool)
        headers = self._table.headers[len(self.names) :]
        modes = [int(text) if (text := name.removeprefix("mode_")).isdigit() else name for name in headers]
        self._check_modes(samples, modes, self._table.scaling)
        own = {str(name): label for name, label in samples.labels.items()}
        keys = [name for name in samples.keys if str(name) in self.names]
        self._check_labels(
            [name for name in self.names if name not in own and name != N_GAPS],
            [
                name
                for name in samples.keys
                if name not in keys
                and (own[str(name)].ndim or (name in self.defaults and not self._usual(samples, name)))
            ],
        )
        stored = self._table.columns([str(name) for name in keys])
        for name, column in zip(keys, stored, strict=True):
            zoned = isinstance(samples.labels[name].dtype, pd.DatetimeTZDtype)
            if (
                len(column)
                and samples.labels[name].dtype.kind == "M"
                and zoned != self._table.has_zone(column)
            ):
                raise self._refusal(
                    f"only one of its {name!r} and that of these samples has a time zone", "use tz_localize"
                )
        return _is_in(
            samples, rows, {name: column.to_numpy() for name, column in zip(keys, stored, strict=True)}
        )

    def add(self, samples: Samples, new: NewScores, executor: Executor) -> None:
        own = {str(name): name for name in samples.labels}
        names = self.names if self.exists else (*self._columns(samples), *[N_GAPS] * (new.counts is not None))
        coords = {
            name: xr.Variable(ROW, new.counts)
            if name == N_GAPS and new.counts is not None
            else samples.at(new.rows, own[str(name)])
            for name in names
        }
        coords["mode"] = samples.scores["mode"].variable
        scores = xr.DataArray(new.values, coords, (ROW, "mode"), "scores", samples.scores.attrs)
        # The fitted dates say nothing of a second column of dates, such as the middles of their bounds.
        alone = sum(label.dtype.kind == "M" for label in coords.values()) == 1
        self._table.extend(scores, str(samples.time), self.resolution if alone else None, executor)


class GridFile(ScoreFile):
    """NetCDF or Zarr, with the scores on a grid of the sample dimensions."""

    @cached_property
    def _stored(self) -> xr.DataArray:
        """The file's scores, still lazy."""
        foreign = self._refusal("it is not a file of scores that streampca wrote")
        if OUTPUT_MARKER not in read_attributes(self.out, self.storage_options):
            raise foreign
        try:
            source = read(
                self.out, feature_dims=("mode",), duplicates="keep", storage_options=self.storage_options
            )
        except InputError as error:
            raise foreign from error
        (first, *others) = source.fields
        if others or first.name != "scores" or first.dims[-1] != "mode":
            raise foreign
        return to_dataset(source)["scores"]

    @property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(self._stored.coords) if self.exists else ()

    def n_loaded(self) -> int:
        return self._stored[..., 0].size if self.exists else 0

    def _earlier(self, samples: Samples) -> xr.DataArray:
        """The file's scores under the data's names; or for a new file, scores of no samples."""
        if not self.exists:
            return xr.DataArray(
                samples.scores.variable,
                xr.Coordinates({**samples.labels, "mode": samples.scores["mode"].variable}, {}),
            ).isel(dict.fromkeys(samples.dims, slice(0)))
        stored, names = self._stored, stored_names(samples.scores)
        stored = stored.rename(
            {new: old for old, new in names.items() if new != old and new in (*stored.coords, *stored.dims)}
        )
        if samples.time in stored.coords and not stored[samples.time].ndim:
            stored = stored.expand_dims(samples.time)
        for name, label in samples.labels.items():
            if label.dtype.kind == "m" and name in stored.coords:  # the readers leave durations as numbers
                decoder = xr.coders.CFTimedeltaCoder(decode_via_units=True)
                stored = stored.assign_coords(
                    {name: decoder.decode(stored[name].variable.to_base_variable())}
                )
        unlabelled = [dim for dim in stored.dims if dim in samples.keys and dim not in stored.coords]
        return stored.assign_coords({dim: stored[dim].values for dim in unlabelled})

    def _keys_along(self, samples: Samples, earlier: xr.DataArray, dim: Hashable) -> dict[Hashable, Array]:
        keys = (name for name in samples.keys if name in earlier.coords and earlier[name].dims == (dim,))
        return {name: earlier[name].values for name in keys}

    def holds(self, samples: Samples, rows: Array) -> Array:
        if not self.exists:
            return np.zeros(len(rows), bool)
        earlier, own = self._earlier(samples), samples.labels
        self._check_modes(samples, earlier["mode"].values.tolist(), earlier.attrs.get("scaling"))
        dims = earlier.dims[:-1]
        along = [name for name in earlier.coords if earlier[name].ndim and name not in ("mode", N_GAPS)]
        self._check_labels(
            [name for name in along if name not in own],
            [name for name in samples.keys if name not in along and own[name].ndim],
        )
        if not all(self._keys_along(samples, earlier, dim) for dim in dims):
            raise self._refusal(
                f"its samples lie along {format_names(dims)}, and these along {format_names(samples.dims)}"
            )
        for name in set(samples.keys).intersection(earlier.coords):
            theirs, ours = earlier[name].attrs.get("units"), own[name].attrs.get("units")
            if own[name].dtype.kind in "iuf" and theirs and ours and theirs != ours:
                raise self._refusal(f"its {name!r} counts {theirs!r}, and theirs {ours!r}", "convert them")
            if name not in along:
                held = earlier[name].values.reshape(1)
                if not _is_in(samples, rows[:1], {name: held}).all():
                    raise self._refusal(
                        f"it is of {name}={format_label(held[0])} alone",
                        f"start a file with {name!r} as a dimension, which expand_dims makes",
                    )
        index = [self._positions(samples, rows, earlier, dim) for dim in dims]
        inside = np.all([at < earlier.sizes[dim] for dim, at in zip(dims, index, strict=True)], axis=0)
        if len(dims) > 1:  # a member that has yet to arrive has a place in the grid, and no scores
            scored = earlier[..., 0].notnull().values
            inside[inside] = scored[tuple(at[inside] for at in index)]
        return np.asarray(inside)

    def _positions(self, samples: Samples, rows: Array, earlier: xr.DataArray, dim: Hashable) -> Array:
        """Where each row lies along a dimension of the file, once that is extended by what it lacks."""
        own, theirs = samples.numbered(rows, self._keys_along(samples, earlier, dim))
        distinct, first = np.unique(theirs, return_index=True)
        found = pd.Index(distinct).get_indexer(own)
        positions = np.append(first, 0)[found]
        positions[found < 0] = len(theirs) + pd.factorize(own[found < 0])[0]
        return np.asarray(positions)

    def add(self, samples: Samples, new: NewScores, executor: Executor) -> None:
        earlier = self._earlier(samples)
        index = {dim: self._positions(samples, new.rows, earlier, dim) for dim in earlier.dims[:-1]}
        sizes = {dim: max(earlier.sizes[dim], int(at.max()) + 1) for dim, at in index.items()}
        values = np.full((*sizes.values(), earlier.shape[-1]), np.nan, np.result_type(earlier, new.values))
        values[tuple(map(slice, earlier.shape))] = earlier.values
        values[tuple(index.values())] = new.values

        coords: dict[Hashable, xr.Variable] = {}
        for name, coord in earlier.coords.items():
            coords[name] = label = coord.variable.to_base_variable()
            if name not in samples.labels or (name == N_GAPS and new.counts is not None):
                continue
            own = plain_values(samples.at(new.rows, name))
            if not label.ndim:
                if (
                    not holds_dates(label)
                    or (as_text(own) == as_text(converted(name, label.values.reshape(1), own))).all()
                ):
                    continue
                # A date that was the same for all samples, such as a forecast's start, no longer is.
                label = label.set_dims({dim: earlier.sizes[dim] for dim in earlier[samples.time].dims})
            coords[name] = _extended(name, label, own, index, sizes)
        if new.counts is not None:
            none = xr.Variable(tuple(sizes), np.zeros(earlier.shape[:-1], int), GAP_COUNT_ATTRS)
            coords[N_GAPS] = _extended(
                N_GAPS, coords.get(N_GAPS, none), new.counts, index, sizes, replace=True
            )

        scores = xr.DataArray(values, coords, earlier.dims, "scores", earlier.attrs)
        for dim in sizes:
            times = [name for name in (samples.time, dim) if name in coords and coords[name].dims == (dim,)]
            if times and (times[0] == samples.time or holds_dates(coords[dim])):
                scores = scores.isel({dim: np.argsort(coords[times[0]].values, kind="stable")})
        attrs = read_attributes(self.out, self.storage_options) if self.exists else {}
        attrs.pop("coordinates", None)  # the writer lists them afresh
        write(
            scores.to_dataset().assign_attrs(attrs),
            self.out,
            overwrite=True,
            storage_options=self.storage_options,
            executor=executor,
        )


def _extended(
    name: Hashable,
    label: xr.Variable,
    new: Array,
    index: Mapping[Hashable, Array],
    sizes: Mapping[Hashable, int],
    replace: bool = False,
) -> xr.Variable:
    """Return a label on the extended grid. With `replace`, the new rows' values prevail over the earlier."""
    earlier = converted(name, plain_values(label).ravel(), new)
    origin = np.full([sizes[dim] for dim in label.dims], -1)
    parts: list[tuple[Any, Array]] = [
        (tuple(index[dim] for dim in label.dims), len(earlier) + np.arange(len(new))),
        (tuple(map(slice, label.shape)), np.arange(len(earlier)).reshape(label.shape)),
    ]
    for place, numbers in reversed(parts) if replace else parts:
        origin[place] = numbers
    values = pd.api.extensions.take(np.concatenate([earlier, new]), origin.ravel(), allow_fill=True)
    return xr.Variable(label.dims, np.asarray(values).reshape(origin.shape), label.attrs)
