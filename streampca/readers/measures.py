"""Cell measures and weights in files of their own, as CMIP keeps `areacello` apart from `tos`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.readers import cf
from streampca.readers.file_dataset import labels_equal, open_file_dataset, open_group
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.formats import FORMATS
from streampca.readers.source import ReadOptions, Source
from streampca.readers.times import RawLabel, decode_label

UNNAMED_AXES = "streampca_unnamed_axes"  # in the encoding of an array whose file names no dimensions


def data_names(file: File) -> tuple[list[str], list[str]]:
    """The names of a file's data variables, and of its cell measures."""
    with wrap_io_errors(file.name), open_group(file, None) as variables:
        measures = [
            name
            for name, one in variables.items()
            if one.dims and cf.measure_kind(name, one.attrs, by_units=True)
        ]
        return cf.data_candidates(variables, ()), measures


def load_fixed(file: File, name: str) -> xr.DataArray | None:
    """Load a variable with its coordinates. It is None if the variable has several time steps."""
    dataset = open_file_dataset(file, ReadOptions((name,)))
    (field,), time = dataset.fields, dataset.time_dim()
    if dataset.size(time) > 1:
        return None
    labels = {
        key: decode_label(label)
        for key, label in dataset.labels.items()
        if set(label.dims) <= set(field.dims)
    }
    array = xr.DataArray(field.array[...], labels, field.dims, name, dict(field.attrs))
    array.encoding[UNNAMED_AXES] = not dataset.named
    return array if time is None else array.squeeze(time, drop=True)


def measures_in(file: File, options: ReadOptions) -> list[xr.DataArray]:
    """The cell measures of a file that holds no data besides; else nothing."""
    if FORMATS[file.format()].is_table or options.group:
        return []
    names, measures = data_names(file)
    if not set(names) <= set(measures) or not set(measures).isdisjoint(options.variables or ()):
        return []
    loaded = [load_fixed(file, name) for name in measures]
    return [measure for measure in loaded if measure is not None]


def _on_grid(measure: xr.DataArray, source: Source, labels: xr.Dataset) -> xr.Variable | None:
    """A measure at the data's cells, or None if it lacks some."""
    for dim in measure.indexes.keys() & labels.indexes.keys():
        known, wanted = (side.indexes[dim] for side in (measure, labels))
        if known.dtype.kind == "f":
            known, wanted = (pd.Index(np.asarray(index, np.float32)) for index in (known, wanted))
        if known.is_unique and (positions := known.get_indexer(wanted)).min(initial=0) >= 0:
            measure = measure.isel({dim: positions})
    fits = any(measure.sizes.items() <= field.sizes.items() for field in source.fields)
    for name in measure.coords.keys() & labels.variables.keys():
        ours, theirs = (
            RawLabel(tuple(map(str, v.dims)), v.values, {}) for v in (labels[name], measure[name])
        )
        fits &= not theirs.dims or labels_equal(ours, theirs)
    return measure.variable if fits else None


def with_measures(source: Source, found: Sequence[tuple[File, xr.DataArray]]) -> Source:
    """Add to a source's labels the measures of files that were listed with its own."""
    labels = xr.Dataset() if source.labels is None else source.labels
    for file, measure in found:
        if (variable := _on_grid(measure, source, labels)) is None:
            raise InputError(
                f"the cell measure {measure.name!r} in {file.name} is not on the grid of "
                f"{source.fields[0].name!r}: leave it out of the inputs, and if it covers that grid, give "
                "its path as weights="
            )
        if measure.name in labels and not xr.DataArray(variable).equals(
            xr.DataArray(labels.variables[measure.name])
        ):
            raise InputError(f"{measure.name!r} in {file.name} differs from another file's: give only one")
        if cf.measure_kind(measure.name, variable.attrs) is None:
            kind = cf.measure_kind(measure.name, variable.attrs, by_units=True)
            variable.attrs["standard_name"] = f"cell_{kind}"
        labels = labels.assign_coords({measure.name: variable})
    files = tuple(file for file, _ in found)
    return replace(source, labels=labels, external_inputs=(*source.external_inputs, *files))
