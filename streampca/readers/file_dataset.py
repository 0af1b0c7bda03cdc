"""One array file's fields and labels, and the checks that several files can be concatenated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.readers import cf
from streampca.readers.decoding import coding_of, plain_attrs
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.formats import FORMATS
from streampca.readers.source import Field, HoldsCells, ReadOptions
from streampca.readers.times import STORED_AS, TIME_ATTRS, RawLabel, decode_label, stored_coding
from streampca.readers.variables import Group, StoredVariable, to_field
from streampca.typing import Array


def _load_label(variable: StoredVariable, all_attrs: bool) -> RawLabel:
    dims, values, attrs = variable.dims, variable.load(), variable.attrs
    if values.dtype.kind == "S":
        if values.dtype.itemsize == 1 and values.size and dims:
            dims, values = dims[:-1], np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
        try:
            values = np.asarray(np.char.decode(values, "utf-8"))
        except UnicodeDecodeError:  # binary, or text in an encoding that nothing states
            values = values.astype(object)
    elif values.dtype.kind in "OU" and isinstance(missing := attrs.get("missing_value"), str):
        values = np.where(values == missing, np.array(None), values)
    elif values.dtype.kind in "fiu":
        coding = coding_of(values.dtype, attrs, variable.what, valid_range=False)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if values.size and (coding.packed or np.any(coding.missing(values))):
            values = coding.decoded(values)
    if not all_attrs and (dims or not cf.is_grid_mapping(attrs)):
        return RawLabel(
            dims, values, {name: attrs[name] for name in (*TIME_ATTRS, "bounds") if name in attrs}
        )
    return RawLabel(dims, values, plain_attrs(attrs))


def load_labels(
    variables: Mapping[str, StoredVariable], names: Sequence[str], all_attrs: bool
) -> dict[str, RawLabel]:
    """Load labels. Without `all_attrs`, only the attributes needed to compare their values are read."""
    labels = {name: _load_label(variables[name], all_attrs) for name in names}
    for name, label in labels.items():
        if cf.has_time_units(label):
            for bounds in labels.keys() & cf.links(variables[name], ("bounds", "climatology")):
                for attribute in label.attrs.keys() & TIME_ATTRS:
                    labels[bounds].attrs.setdefault(attribute, label.attrs[attribute])
    return labels


def _concatenated(arrays: Sequence[Array], axis: int) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def concat_labels(name: str, pieces: Sequence[RawLabel], dim: str, files: Sequence[str]) -> xr.Variable:
    """Concatenate one label from several files. Neighbours with equal time units are decoded together."""
    axis = pieces[0].dims.index(dim)
    runs, starts = [], []
    for _, numbers in groupby(range(len(pieces)), lambda number: pieces[number].time_encoding):
        group = list(numbers)
        starts.append(files[group[0]])
        runs.append(pieces[group[0]]._replace(values=_concatenated([pieces[i].values for i in group], axis)))
    decoded = [decode_label(run) for run in runs]
    if len({variable.dtype.kind for variable in decoded}) > 1:
        decoded = [decode_label(run, use_cftime=True) for run in runs]

    def meaning(variable: xr.Variable) -> Any:
        if variable.dtype.kind == "O" and variable.size:
            return getattr(variable.values.flat[0], "calendar", None)
        return variable.attrs.get("units") if cf.has_time_units(variable) else variable.dtype.kind == "M"

    for variable, run, file in zip(decoded, runs, starts, strict=True):
        if meaning(variable) != meaning(decoded[0]):
            raise InputError(
                f"{name!r} is counted as {runs[0].time_encoding} in {starts[0]} but as "
                f"{run.time_encoding} in {file}, and the two cannot be compared: "
                "convert the files to one calendar and origin"
            )
    values = _concatenated([variable.values for variable in decoded], axis)
    # Joined numbers take the widest dtype, so each file's own must be told apart.
    codings = {
        (piece.time_encoding, piece.values.dtype): piece for piece in pieces if piece.values.dtype.kind == "f"
    }
    stored = [stored_coding(piece) for piece in codings.values() if cf.has_time_units(piece)]
    encoding = (decoded[0].encoding if len(runs) == 1 else {}) | {STORED_AS: stored}
    return xr.Variable(pieces[0].dims, values, decoded[0].attrs, encoding)


def labels_equal(first: RawLabel, second: RawLabel) -> bool:
    """Whether two labels are equal, apart from float32 rounding that is small beside their spacing."""
    ours, theirs = first.values, second.values
    if ours.shape != theirs.shape or first.dims != second.dims:
        return False
    if cf.has_time_units(first) and first.time_encoding != second.time_encoding:
        return bool(np.array_equal(decode_label(first).values, decode_label(second).values))
    if cf.equal_values(ours, theirs).all():
        return True
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if "f" not in kinds or not kinds <= set("fiu"):
        return False
    distinct = np.unique(ours[np.isfinite(ours)]).astype(np.float64)
    tolerance = 1e-6 * np.abs(distinct).max(initial=0)
    if ours.ndim == 1 and distinct.size > 1:
        tolerance = min(tolerance, np.median(np.diff(distinct)) / 10)
    return bool(np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True))


@dataclass
class FileDataset:
    """The unread fields and the loaded labels of one array file.

    Attributes
    ----------
    contiguous : set of str
        The names of the fields that are not stored in chunks.
    named : bool
        Whether the file names the dimensions of all the fields.
    absent_chunks : int
        The number of the fields' chunks that are absent.
    pixel_dims : tuple of str
        The axes of a raster.
    """

    file: File
    fields: list[Field] = field(default_factory=list)
    labels: dict[str, RawLabel] = field(default_factory=dict)
    contiguous: set[str] = field(default_factory=set)
    named: bool = True
    absent_chunks: int = 0
    pixel_dims: tuple[str, ...] = ()

    def size(self, dim: str | None) -> int:
        """The length of a dimension; 1 for None."""
        return 1 if dim is None else self.fields[0].sizes[dim]

    def time_dim(self, dims: Sequence[str] | None = None) -> str | None:
        """The time axis among `dims`, which are by default those of the first field."""
        dim: str | None = cf.time_dim(self.fields[0].dims if dims is None else dims, self.labels, self.labels)
        return dim


def open_group(file: File, group: str | None) -> AbstractContextManager[Group]:
    """Open the variables of an array file with the reader for its format."""
    file_format = FORMATS[file.format()]
    if file_format.is_table:
        raise InputError(f"{file.name} is not a NetCDF, HDF5, Zarr or .npy file: replace it or leave it out")
    opened: AbstractContextManager[Group] = file_format.load_reader()(file, group)
    return opened


def variables_present(file: File, options: ReadOptions) -> set[str]:
    """Those of the requested variables that a file has."""
    with wrap_io_errors(file.name), open_group(file, options.group) as variables:
        return {name for name in options.variables or () if variables.cells or name in variables}


def open_file_dataset(file: File, options: ReadOptions, like: FileDataset | None = None) -> FileDataset:
    """Find a file's data and load its labels, then close it.

    For a file after the first, `like` is the first, and only what that has is looked for.
    """
    dataset, kind = FileDataset(file), file.format()
    with wrap_io_errors(file.name), open_group(file, options.group) as variables:
        if variables.cells is not None:
            raise HoldsCells(f"{file.name} holds single-cell data: pass it with only others of its kind")
        if like is not None:
            options = options._replace(variables=tuple(variable.name for variable in like.fields))
        elif kind in ("npy", "zarr") and options.feature_dims is not None and list(variables) == ["data"]:
            options = options._replace(variables=("data",))
        names = cf.choose_data(variables, options, file.name, several=False)
        variables, dataset.pixel_dims = variables.narrowed(names), variables.pixel_dims
        for name in names:
            variable = variables[name]
            data, n_absent = to_field(name, variable, options, all_attrs=like is None)
            dataset.fields.append(data)
            dataset.absent_chunks += n_absent
            dataset.named &= variable.named
            if variable.chunks is None:
                dataset.contiguous.add(name)
        if len(names) > 1 and not dataset.named:  # unnamed axes of different arrays are not one dimension
            dataset.fields = [
                replace(f, dims=(*f.dims[:1], *(f"{f.name}_{dim}" for dim in f.dims[1:])))
                for f in dataset.fields
            ]
        if like is None:
            dataset.labels = load_labels(variables, cf.label_names(variables, names), all_attrs=True)
        else:
            _load_matching_labels(like, dataset, variables)
        if kind == "zarr":
            size = sum(prod(f.array.shape) * f.array.dtype.itemsize for f in dataset.fields)
            dataset.file = replace(file, size=size, version=" ".join(variables[n].version() for n in names))
    _check_sizes(dataset)
    return dataset


def _load_matching_labels(
    first: FileDataset, dataset: FileDataset, variables: Mapping[str, StoredVariable]
) -> None:
    """Load the labels that the first file has, and give the time axis the name that it has there."""
    stored = {name: name for name in _labels_to_compare(first) if name in variables}
    dims = _renamed_time(first, dataset.fields[0].dims, variables)
    for theirs, ours in dims.items():
        if theirs in variables and (ours not in variables or variables[ours].dims != (theirs,)):
            stored[ours] = theirs
    for name, own in list(stored.items()):
        if name in first.labels and cf.is_time(name, first.labels[name]):
            bounds = cf.links(variables[own], ("bounds",))
            stored |= {key: key for key in bounds if key in variables}
    loaded = load_labels(variables, list(dict.fromkeys(stored.values())), all_attrs=False)
    dataset.labels = {name: loaded[own] for name, own in stored.items()}
    if dims:
        dataset.fields = [replace(f, dims=tuple(dims.get(d, d) for d in f.dims)) for f in dataset.fields]
        for name, label in dataset.labels.items():
            dataset.labels[name] = label._replace(dims=tuple(dims.get(d, d) for d in label.dims))


def _renamed_time(
    first: FileDataset, dims: tuple[str, ...], variables: Mapping[str, StoredVariable]
) -> dict[str, str]:
    """Map this file's name for the time axis to the first's, if they differ; else nothing."""
    known = first.fields[0].dims
    differing = [pair for pair in zip(dims, known, strict=False) if pair[0] != pair[1]]
    if len(dims) != len(known) or len(differing) != 1:
        return {}
    for dim, labels in zip(differing[0], (variables, first.labels), strict=True):
        # The start of a forecast cannot stand in for another file's valid time.
        forecast = "valid_time" not in labels and any(cf.is_lead(*pair) for pair in labels.items())
        if forecast or not cf.is_time(dim, labels.get(dim)):
            return {}
    return dict(differing)


def _labels_to_compare(first: FileDataset) -> list[str]:
    """All the labels but the bounds of grid cells, which can be larger than the data."""
    cell_bounds = {
        bounds
        for name, label in first.labels.items()
        if cf.is_position(name, label.attrs)
        for bounds in cf.links(label, ("bounds",))
    }
    return [name for name in first.labels if name not in cell_bounds]


def _check_sizes(dataset: FileDataset) -> None:
    """Raise if two variables of a file disagree on the length of a dimension."""
    seen: dict[str, tuple[str, int]] = {}
    shapes = [(f.name, f.dims, f.array.shape) for f in dataset.fields]
    shapes += [(name, label.dims, label.values.shape) for name, label in dataset.labels.items()]
    for name, dims, shape in shapes:
        for dim, size in zip(dims, shape, strict=True):
            other, expected = seen.setdefault(dim, (name, size))
            if size != expected:
                raise InputError(
                    f"{dim!r} has length {expected} in {other!r} but {size} in {name!r} of "
                    f"{dataset.file.name}: if the file is being written, wait until it is complete"
                )


def _mismatch_error(
    what: str, first: FileDataset, other: FileDataset, remedy: str = "put the files on one grid first"
) -> InputError:
    return InputError(f"{what} differs between {first.file.name} and {other.file.name}: {remedy}")


def check_compatible(datasets: Sequence[FileDataset], dim: str, samples: Sequence[str]) -> None:
    """Raise unless all the files hold the same quantities on the same grid.

    `dim` is the one of the sample dimensions, `samples`, along which they are concatenated.
    """
    first = datasets[0]
    in_time = first.time_dim([dim]) is not None
    for other in datasets[1:]:
        _check_fields(first, other, dim)
    for name, label in first.labels.items():
        if label.dims == (name,) and (lacking := [other for other in datasets if name not in other.labels]):
            raise _mismatch_error(
                f"the presence of the coordinate {name!r}", first, lacking[0], "add it where it is absent"
            )
        holders = [dataset for dataset in datasets if name in dataset.labels]
        if dim in label.dims:
            if any(set(label.dims) <= set(field.dims) for field in first.fields):
                _check_repeated(name, holders, samples)
        elif cf.is_grid_mapping(label.attrs):
            for other in holders[1:]:
                if key := cf.differing_parameter(label.attrs, other.labels[name].attrs):
                    raise _mismatch_error(f"{key!r} of the grid mapping {name!r}", first, other)
        elif label.dims or (in_time and cf.is_level(name, label.attrs)):
            for other in holders[1:]:
                if labels_equal(label, other.labels[name]):
                    continue
                if label.dims:
                    raise _mismatch_error(f"the coordinate {name!r}", first, other)
                raise _mismatch_error(f"the level {name!r}", first, other, "pass the files of one level")


def _check_fields(first: FileDataset, other: FileDataset, dim: str) -> None:
    for ours, theirs in zip(first.fields, other.fields, strict=True):
        if ours.dims != theirs.dims:
            what = f"the grid of {ours.name!r} (the dimensions {ours.dims} against {theirs.dims})"
            raise _mismatch_error(what, first, other, "give them the same names and order")
        if ours.sizes | {dim: 0} != theirs.sizes | {dim: 0}:
            raise _mismatch_error(
                f"the grid of {ours.name!r} ({ours.sizes} against {theirs.sizes})", first, other
            )
        if units := cf.differing_units(ours.attrs, theirs.attrs):
            what = f"the unit of {ours.name!r} ({units[0]} against {units[1]})"
            raise _mismatch_error(what, first, other, "convert them to one")


def _check_repeated(name: str, datasets: Sequence[FileDataset], samples: Sequence[str]) -> None:
    """Compare a feature label that is repeated for each step, unless it varies within a file."""
    attrs, steps = datasets[0].labels[name].attrs, []
    if set(datasets[0].labels[name].dims) <= set(samples):
        return
    for dataset in datasets:
        label = xr.Variable(*dataset.labels[name][:2], attrs)
        if cf.may_identify(name, label, samples):
            if (step := cf.unrepeated(name, label, samples)) is None:
                return
            steps.append((dataset, RawLabel(tuple(map(str, step.dims)), step.values, attrs)))
    for dataset, later in steps[1:]:
        if not (labels_equal(steps[0][1], later) or cf.within_a_cell(steps[0][1].values, later.values)):
            remedy = "put the files on one grid first; or, if the features move, join them with xarray"
            raise _mismatch_error(f"the coordinate {name!r}", steps[0][0], dataset, remedy)
