"""Combining files into one source.

Array files are concatenated along a sample dimension, in order of time and without duplicate times. Variables
that lie in separate files, as in CMIP archives, are concatenated separately and then merged. Tables are
concatenated by rows, with their columns matched by name.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.types import infer_dtype

from streampca.errors import InputError
from streampca.readers import cf, label_columns
from streampca.readers.arrays import check_bare_shape
from streampca.readers.cell_files import read_cell_files
from streampca.readers.file_dataset import (
    FileDataset,
    check_compatible,
    concat_labels,
    labels_equal,
    open_file_dataset,
    variables_present,
)
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.formats import FORMATS
from streampca.readers.hive import key_names, with_keys
from streampca.readers.label_columns import ConstantColumn, LabelColumn
from streampca.readers.lazy import (
    SCRATCH_BYTES,
    ConcatenatedArray,
    ExpandedArray,
    as_lazy,
    chunk_lengths,
    index_along,
    replace_at,
    thread_map,
)
from streampca.readers.measures import measures_in, with_measures
from streampca.readers.npz import read_npz_files
from streampca.readers.source import (
    TABLE_OPTIONS,
    Field,
    HoldsCells,
    Kind,
    NoRows,
    ReadOptions,
    Source,
    SourceFile,
    format_names,
)
from streampca.readers.subset import take_along
from streampca.readers.tables import TableFile, table_source
from streampca.readers.times import (
    FROM_EACH_FILE,
    TIME_ATTRS,
    RawLabel,
    SampleTime,
    decode_label,
    parse_iso,
    sample_time,
)
from streampca.typing import Array


def read_files(files: Sequence[File], options: ReadOptions) -> Source:
    """Open files of any format as one source."""
    formats = thread_map(File.format, files, files[0].remote)
    if all(FORMATS[name].is_table for name in formats):
        return _read_table_files(files, options)
    if formats[0] == "npz":
        return read_npz_files(files, options)
    try:
        return _read_array_files(files, options)
    except HoldsCells:  # asking first would open every other file twice
        return read_cell_files(files, options)
    except InputError:
        # Files of cell measures lack the others' variable. Looking for them first would open each twice.
        found = thread_map(partial(measures_in, options=options), files, files[0].remote) if files[1:] else []
        if all(found) or not any(found):
            raise
    pairs = list(zip(files, found, strict=True))
    source = _read_array_files([file for file, measures in pairs if not measures], options)
    return with_measures(source, [(file, measure) for file, measures in pairs for measure in measures])


def _read_array_files(files: Sequence[File], options: ReadOptions) -> Source:
    """Array files as a source. If the first lacks a variable, each comes from the files that have it."""
    names = options.variables or ()
    if len(files) < 2 or len(names) < 2 or set(names) <= variables_present(files[0], options):
        return _concat_files(files, options)
    present = thread_map(lambda file: variables_present(file, options), files, files[0].remote)
    for file, found in zip(files, present, strict=True):
        if found.isdisjoint(names):
            raise InputError(f"{file.name} has none of the variables {format_names(names)}: leave it out")
    sources = []
    for name in names:
        if not (own := [number for number, found in enumerate(present) if name in found]):
            raise InputError(f"no file has the variable {name!r}: add its files, or leave it out")
        alone = options._replace(variables=(name,))
        sources.append(_concat_files([files[i] for i in own], alone))
    return replace(
        sources[0],
        fields=tuple(source.fields[0] for source in sources),
        labels=_merge_labels(sources),
        paths=tuple(file.name for file in files),
        notes=sum((Counter(source.notes) for source in sources), Counter[str]()),
        files=(),  # no one file holds a whole sample
    )


def _merge_labels(sources: Sequence[Source]) -> xr.Dataset:
    """The labels of all the sources, without scalars that differ, such as each variable's height."""
    dims = sources[0].sample_dims
    coords: dict[Any, xr.Variable] = {}
    sizes: dict[Any, int] = {}
    own_scalars = set()
    for source in sources:
        labels = xr.Dataset() if source.labels is None else source.labels
        conflicts = [*dims, *source.sample_dims] if source.sample_dims != dims else []
        for dim, size in (*labels.sizes.items(), *source.fields[0].sizes.items()):
            if sizes.setdefault(dim, size) != size:
                conflicts.append(str(dim))
        for name, label in labels.variables.items():
            if labels_equal(_as_raw_label(coords.setdefault(name, label)), _as_raw_label(label)):
                continue
            if label.dims or coords[name].dims:
                conflicts.append(str(name))
            own_scalars.add(name)
        if conflicts and (conflicts[0] in dims or conflicts[0] in source.sample_dims):
            raise InputError(
                f"{conflicts[0]!r} differs between the files of {sources[0].fields[0].name!r} and those of "
                f"{source.fields[0].name!r} ({_describe_samples(sources[0])}, against "
                f"{_describe_samples(source)}): pass files of the same times, or open each variable and "
                "give both the same labels"
            )
        if conflicts:
            raise InputError(
                f"{conflicts[0]!r} differs between the files of {source.fields[0].name!r} and those of the "
                "variables before it: give all the same samples, and each grid its own dimension names"
            )
    return xr.Dataset(coords={name: label for name, label in coords.items() if name not in own_scalars})


def _describe_samples(source: Source) -> str:
    dim = source.sample_dims[0]
    if source.labels is None or dim not in source.labels.indexes or not source.n_samples:
        return f"{source.n_samples} along {dim!r}"
    index = source.labels.indexes[dim]
    return f"{len(index)} from {index[0]} to {index[-1]}"


def _as_raw_label(label: xr.Variable) -> RawLabel:
    return RawLabel(tuple(map(str, label.dims)), label.values, label.attrs)


def _concat_files(files: Sequence[File], options: ReadOptions) -> Source:
    """Concatenate array files that all have the same variables."""
    first = open_file_dataset(files[0], options)
    rest = thread_map(lambda file: open_file_dataset(file, options, first), files[1:], files[0].remote)
    datasets = [first, *rest]
    if not first.named:
        check_bare_shape(first.fields[0].array.shape)
    if first.pixel_dims and not options.dims and set(options.feature_dims or ()).isdisjoint(first.pixel_dims):
        options = options._replace(dims=first.pixel_dims)
        if rest:
            return _stacked_bands(datasets, options)
    if len(datasets) > 1:
        _share_time_bounds(datasets)
        _add_missing_dim(datasets, options)
    dims = cf.sample_dims({f.name: f.dims for f in first.fields}, options, first.labels, first.labels)
    if len(datasets) == 1:
        dim = _time_or_first(first, dims)
        coords = {name: decode_label(label) for name, label in first.labels.items()}
    else:
        dim = _concat_dim(datasets, dims, options)
        broadcast = _broadcast_forecast_times(datasets, dim)
        check_compatible(datasets, dim, dims)
        coords = _concat_all_labels(datasets, dim, broadcast)
    time = _time_along(coords, dim)
    if time is not None and len(datasets) > 1:
        datasets, coords, time = _in_time_order(datasets, coords, time, dim)

    edges = [0, *accumulate(dataset.size(dim) for dataset in datasets)]
    spans = [
        (edges[i], edges[i + 1]) if dims[:1] == (dim,) else (0, first.size(dims[0] if dims else None))
        for i in range(len(datasets))
    ]
    absent = sum(dataset.absent_chunks for dataset in datasets)
    source = Source(
        tuple(concat_field(datasets, number, dim, first) for number in range(len(first.fields))),
        dims,
        xr.Dataset(coords=coords) if first.named or coords or len(first.fields) > 1 else None,
        "path",
        paths=tuple(dataset.file.name for dataset in datasets),
        options=options.non_default,
        notes={"absent_chunks": absent} if absent else {},
        files=tuple(
            SourceFile.of(dataset.file, *span) for dataset, span in zip(datasets, spans, strict=True)
        ),
    )
    return source if time is None else _drop_duplicate_times(source, time, dim, edges, options.duplicates)


def _stacked_bands(datasets: Sequence[FileDataset], options: ReadOptions) -> Source:
    """Rasters of one band each as the bands of one, as Landsat and Sentinel scenes come."""
    first = datasets[0]
    band = first.fields[0].dims[0]
    if any(dataset.size(band) > 1 for dataset in datasets):
        raise InputError(
            f"{first.file.name} is one of several rasters, which have no time to be joined along: set "
            "dim='time' to make each file one sample, or dim=['time', 'y', 'x'] to pool their pixels"
        )
    check_compatible(datasets, band, first.pixel_dims)
    coords = {name: decode_label(label) for name, label in first.labels.items()}
    return Source(
        (concat_field(datasets, 0, band, first),),
        first.pixel_dims,
        xr.Dataset(coords=coords | {band: np.arange(1, len(datasets) + 1)}),
        "path",
        paths=tuple(dataset.file.name for dataset in datasets),
        options=options.non_default,
    )


def _time_or_first(dataset: FileDataset, dims: Sequence[str]) -> Any:
    return dataset.time_dim(dims) or next(iter(dims), None)


def _add_missing_dim(datasets: Sequence[FileDataset], options: ReadOptions) -> None:
    """Add the sample dimension to files that are each one time step or ensemble member without it."""
    first = datasets[0]
    present = first.fields[0].dims
    scalars = [name for name, label in first.labels.items() if not label.dims]
    new = [dim for dim in options.dims or () if dim not in present]
    if options.feature_dims is not None:
        new = [dim for dim in new if dim in scalars or set(present) <= set(options.feature_dims)]
    elif (
        new and len(new) == len(options.dims or ()) and new[0] not in scalars and first.time_dim() is not None
    ):
        return  # more likely a misspelt name than a wish to make time a feature
    if not options.dims and first.time_dim() is None:
        new = [name for name in scalars if cf.is_time(name, first.labels[name])]
        new.sort(key=lambda name: name != "time")
    if not new:
        return
    dim = new[0]
    expanded = {dim, *cf.links(first.labels[dim], ("bounds",))} if dim in scalars else set()
    for dataset in datasets:
        dataset.fields = [
            replace(
                f, dims=(dim, *f.dims), array=ExpandedArray(as_lazy(f.array)), chunk_sizes=(1, *f.chunk_sizes)
            )
            for f in dataset.fields
        ]
        for name in expanded & dataset.labels.keys():
            label = dataset.labels[name]
            dataset.labels[name] = label._replace(dims=(dim, *label.dims), values=label.values[np.newaxis])


def _share_time_bounds(datasets: Sequence[FileDataset]) -> None:
    """Give the time bounds one name in all the files. In a file with none, both equal the time."""
    for name, label in list(datasets[0].labels.items()):
        if not cf.is_time(name, label) or any(name not in dataset.labels for dataset in datasets):
            continue
        own = [dataset.labels[name].attrs.get("bounds") for dataset in datasets]
        found = [(key, ds.labels[key]) for key, ds in zip(own, datasets, strict=True) if key in ds.labels]
        if not found:
            continue
        shared, dims = found[0][0], found[0][1].dims
        label.attrs["bounds"] = shared
        for key, dataset in zip(own, datasets, strict=True):
            times = dataset.labels[name]
            if key is None:
                attrs = {k: v for k, v in times.attrs.items() if k in TIME_ATTRS}
                dataset.labels[shared] = RawLabel(dims, np.stack([times.values] * 2, -1), attrs)
            elif key in dataset.labels and dataset.labels[key].dims[:-1] == dims[:-1]:
                dataset.labels[shared] = dataset.labels.pop(key)._replace(dims=dims)


def _broadcast_forecast_times(datasets: Sequence[FileDataset], dim: str) -> list[str]:
    """Repeat each file's own start, lead or valid time for each of its steps. Returns their names."""
    broadcast = []
    for name, label in list(datasets[0].labels.items()):
        timing = cf.is_start(name, label.attrs) or cf.is_lead(name, label)
        if not (timing or name in ("time", "valid_time")) or dim in label.dims or name in label.dims:
            continue
        pieces = [dataset.labels[name] for dataset in datasets if name in dataset.labels]
        if len(pieces) < len(datasets) or any(piece.dims != label.dims for piece in pieces):
            continue
        if not all(labels_equal(label, piece) for piece in pieces[1:]):
            for dataset, piece in zip(datasets, pieces, strict=True):
                values = np.repeat(piece.values[np.newaxis], dataset.size(dim), 0)
                dataset.labels[name] = RawLabel((dim, *piece.dims), values, piece.attrs)
            broadcast.append(name)
    return broadcast


def _concat_dim(datasets: Sequence[FileDataset], dims: Sequence[str], options: ReadOptions) -> str:
    """The sample dimension along which the files follow each other."""
    first, second = datasets[:2]
    shared = first.labels.keys() & second.labels.keys()
    differing = [d for d in dims if d in shared and not labels_equal(first.labels[d], second.labels[d])]
    unlabelled = [dim for dim in dims if dim not in shared and first.size(dim) == 1]
    dim: str | None = _time_or_first(first, differing or unlabelled or dims)
    attrs = first.labels[dim].attrs if dim in first.labels else {}
    if dim is None or (not options.dims and cf.is_position(dim, attrs)):
        raise InputError(
            f"{first.file.name} has no time axis to join the files along: "
            "set dim= to an existing dimension, or to a new name to make each file one sample"
        )
    return dim


def _concat_all_labels(
    datasets: Sequence[FileDataset], dim: str, broadcast: Sequence[str]
) -> dict[str, xr.Variable]:
    """Concatenate the labels along `dim`, and take the others from the first file."""
    coords = {}
    files = [dataset.file.name for dataset in datasets]
    for name, label in datasets[0].labels.items():
        pieces = [dataset.labels[name] for dataset in datasets if name in dataset.labels]
        if dim in label.dims:
            if len(pieces) == len(datasets) and all(piece.dims == label.dims for piece in pieces):
                coords[name] = concat_labels(name, pieces, dim, files)
                if name in broadcast:
                    coords[name].encoding[FROM_EACH_FILE] = True
        elif label.dims or all(labels_equal(label, piece) for piece in pieces[1:]):
            coords[name] = decode_label(label)
    return coords


def _time_along(coords: dict[str, xr.Variable], dim: str | None) -> SampleTime | None:
    """The time of each step along `dim`, or None if the steps have no times of their own."""
    size = next((label.sizes[dim] for label in coords.values() if dim in label.dims), None)
    time = None if dim is None or size is None else sample_time(coords, {dim: size}, strict=True)
    return time if time is not None and time.timestamps.dims == (dim,) else None


def _in_time_order(
    datasets: list[FileDataset], coords: dict[str, xr.Variable], time: SampleTime, dim: str
) -> tuple[list[FileDataset], dict[str, xr.Variable], SampleTime | None]:
    """Sort the files by their first time, with empty files last."""
    edges = [0, *accumulate(dataset.size(dim) for dataset in datasets)]
    values = time.valid.values
    filled = [i for i in range(len(datasets)) if edges[i] < edges[i + 1]]
    order = sorted(filled, key=lambda i: values[edges[i]])
    if order == filled:
        return datasets, coords, time
    index = np.concatenate([np.arange(edges[i], edges[i + 1]) for i in order])
    order += sorted(set(range(len(datasets))) - set(filled))
    coords = {name: v.isel({dim: index}, missing_dims="ignore") for name, v in coords.items()}
    return [datasets[i] for i in order], coords, _time_along(coords, dim)


def concat_field(datasets: Sequence[FileDataset], number: int, dim: str, first: FileDataset) -> Field:
    """Concatenate field `number` of all the files. Its attributes are those in `first`."""
    template = first.fields[number]
    if len(datasets) == 1:
        return template
    axis = template.dims.index(dim)
    pieces = [dataset.fields[number] for dataset in datasets]
    array = ConcatenatedArray([as_lazy(piece.array) for piece in pieces], axis)
    chunk_sizes = template.chunk_sizes
    if template.name in first.contiguous:  # a block of columns would touch every file
        chunk_sizes = tuple(max(1, size) if other > axis else 1 for other, size in enumerate(array.shape))
    steps = [piece.chunk_sizes[axis] for piece in pieces]
    if set(steps) == {1}:
        return replace(template, array=array, chunk_sizes=replace_at(chunk_sizes, axis, 1))
    sizes = tuple(
        n for p, step in zip(pieces, steps, strict=True) for n in chunk_lengths(step, p.array.shape[axis])
    )
    return replace(template, array=array, chunk_sizes=replace_at(chunk_sizes, axis, sizes or 1))


def _drop_duplicate_times(
    source: Source, time: SampleTime, dim: str, edges: Sequence[int], duplicates: str
) -> Source:
    """Apply the `duplicates` option. File `i` supplies ``edges[i]:edges[i + 1]`` of `dim`."""
    assert source.labels is not None
    label, axis = time.valid, source.labels.variables.get(dim)
    if label.dtype.kind in "Mmiuf" and (label.values[1:] > label.values[:-1]).all():
        return source  # a hash table of the times would take several times their size
    codes, distinct = pd.factorize(label.values)
    codes = np.where(codes < 0, len(distinct) + np.cumsum(codes < 0) - 1, codes)  # unknown times all differ
    firsts = np.unique(codes, return_index=True)[1]
    repeats = np.flatnonzero(firsts[codes] != np.arange(len(codes)))
    if not repeats.size:
        return source
    originals = firsts[codes[repeats]]
    within_a_file = np.searchsorted(edges, repeats, "right") == np.searchsorted(edges, originals, "right")
    if within_a_file.any():
        inside = repeats[within_a_file], originals[within_a_file]
        if (
            axis is None
            or not cf.tells_dates(axis)
            or (axis.values[inside[0]] != axis.values[inside[1]]).any()
        ):
            return source  # observations that share a time, or a placeholder: it does not identify samples
    source = replace(source, notes={**source.notes, "repeated_times": len(repeats)})
    if duplicates == "keep":
        return source
    if duplicates == "raise" and (conflict := _first_conflict(source, dim, originals, repeats)):
        first, second = (source.paths[bisect_right(edges, position) - 1] for position in conflict)
        where = f"twice in {first}" if first == second else f"in both {first} and {second}"
        raise InputError(
            f"{time.name} {pd.Index(label.values)[conflict[0]]} is {where}, with different values: "
            "choose with duplicates='first', 'last' or 'keep'"
        )
    if duplicates == "last":
        firsts = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
    return take_along(source, dim, np.sort(firsts))


def _first_conflict(source: Source, dim: str, originals: Array, repeats: Array) -> tuple[int, int] | None:
    """The first pair of steps whose values differ, or None. Consecutive steps are read together."""
    breaks = np.flatnonzero((np.diff(originals) != 1) | (np.diff(repeats) != 1)) + 1
    for field in source.fields:
        axis = field.dims.index(dim)
        step_bytes = prod(field.array.shape) // field.sizes[dim] * field.array.dtype.itemsize
        batch = max(1, 2 * SCRATCH_BYTES // max(1, step_bytes))
        for run in np.split(np.stack([originals, repeats], axis=1), breaks):
            for pairs in np.split(run, range(batch, len(run), batch)):
                ours, theirs = (
                    field.array[index_along(axis, slice(i, i + len(pairs)))] for i in pairs[0].tolist()
                )
                differs = np.nonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))[axis]
                if differs.size:
                    return int(pairs[differs.min(), 0]), int(pairs[differs.min(), 1])
    return None


def _is_row_count(index: pd.Index[Any]) -> bool:
    return isinstance(index, pd.RangeIndex) and (index.start, index.step, index.name) == (0, 1, None)


def _with_dates(values: Any) -> Any:
    """A column or index as dates if it is ISO 8601 text, else unchanged."""
    is_text = values.dtype.kind == "O" and infer_dtype(np.asarray(values), skipna=True) == "string"
    dates = parse_iso(np.asarray(values)) if is_text else None
    return values if dates is None else dates.rename(values.name)


def _open_tables(files: Sequence[File], options: ReadOptions) -> list[tuple[File, TableFile]]:
    """Open each file. In a growing archive, those with no rows yet are left out, unless all are empty."""

    def open_table(file: File, order: Sequence[Any] | None, required: bool = False) -> TableFile | None:
        try:
            with wrap_io_errors(file.name):
                table: TableFile = FORMATS[file.format()].load_reader()(file, options, order)
        except NoRows:
            if required or not options.growing:
                raise
            return None
        return table

    rest, first = list(files), None
    while first is None:
        first_file = rest.pop(0)
        first = open_table(first_file, None, required=not rest)
    tables = thread_map(partial(open_table, order=first.features), rest, files[0].remote)
    pairs = zip([first_file, *rest], [first, *tables], strict=True)
    return [(file, table) for file, table in pairs if table is not None]


def _streamed_columns(tables: Sequence[TableFile], options: ReadOptions) -> dict[Any, list[LabelColumn]]:
    """The label columns that stay in their files, each with its part in every table."""
    found, size = {}, 0.0
    for name in dict.fromkeys(name for table in tables for name in table.unread):
        parts = [table.unread.get(name) or ConstantColumn(None, table.array.shape[0]) for table in tables]
        # Times identify samples, and the levels of a MultiIndex cannot stay unread.
        timed = cf.named_as_time(name, {}, loosely=True) or any(part.holds_times for part in parts)
        elsewhere = any(name in t.labels or (name in t.index_columns and t.index_columns[1:]) for t in tables)
        is_axis = name == options.key or name in tables[0].index_columns
        if not (timed or elsewhere or (is_axis and parts[0].dtype.kind != "O")):
            found[name] = parts
            size += sum(part.row_bytes * sum(part.rows) for part in parts)
    return found if size > label_columns.LOADED_BYTES else {}


def _index_name(column: str) -> str | None:
    return None if column.startswith("__index_level_") else column


def _load_labels(table: TableFile, without: Collection[Any]) -> pd.DataFrame:
    """A table's index and label columns."""
    loaded = {name: column.load() for name, column in table.unread.items() if name not in without}
    frame = table.labels.copy(deep=False)
    for name, column in loaded.items():
        frame[name] = column.set_axis(frame.index)
    if index := [name for name in table.index_columns if name in loaded]:
        frame = frame.set_index(index).rename_axis(list(map(_index_name, index)))
    return frame


def _shared_type(kinds: set[Any]) -> Any:
    """The type of a column that has these types in the files; None if that is not clear."""
    if len(kinds) > 1 and all(str(kind).endswith("string[pyarrow]") for kind in kinds):
        return min(kinds, key=str)  # large_string
    return next(iter(kinds)) if len(kinds) == 1 else None


def join_tables(
    tables: Sequence[TableFile], names: Sequence[str], options: ReadOptions, kind: Kind
) -> Source:
    """Concatenate the rows of tables. `names` are what a message calls them."""
    first = tables[0]
    for name, table in zip(names, tables, strict=True):
        if odd := set(first.features) ^ set(table.features):
            raise InputError(
                f"{names[0]} and {name} differ in the numeric columns "
                f"{format_names(sorted(odd, key=str))}: name those that they share in variables="
            )
    array = ConcatenatedArray([table.array for table in tables], 0)
    array.in_memory = first.array.in_memory
    streamed = _streamed_columns(tables, options)
    frames = thread_map(partial(_load_labels, without=streamed), tables, array.remote)
    labels = pd.concat(frames)
    index = None if any(_is_row_count(frame.index) for frame in frames) else labels.index
    if index is not None and index.nlevels == 1:
        index = _with_dates(index)
    in_order = dict.fromkeys(name for table in tables for name in (*table.labels.columns, *table.unread))
    others = {
        name: streamed[name] if name in streamed else _with_dates(labels[name])
        for name in in_order
        if name in streamed or name in labels
    }
    kinds = {name: {t.types.get(name) for t in tables if name in (*t.labels, *t.unread)} for name in in_order}
    types = {name: shared for name in kinds if (shared := _shared_type(kinds[name])) is not None}
    for column in streamed.keys() & first.index_columns:
        name = _index_name(column) or "sample"
        others, types[name] = {name: others.pop(column), **others}, types.get(column)
        options = options._replace(dims=options.dims or (name,))
    chunk_sizes = (tuple(rows for table in tables for rows in table.rows if rows) or 1, array.shape[1])
    source = table_source(array, chunk_sizes, pd.Index(first.features), index, others, options, kind, types)
    read_buffer = max(table.read_buffer for table in tables)
    return replace(source, fields=(replace(source.fields[0], read_buffer=read_buffer),))


def _read_table_files(files: Sequence[File], options: ReadOptions) -> Source:
    """Concatenate the rows of table files."""
    options = options.carrying(key_names(files))._replace(total_bytes=sum(file.size for file in files))
    files, tables = zip(*_open_tables(files, options), strict=True)
    edges = [0, *accumulate(table.array.shape[0] for table in tables)]
    spans = zip(files, tables, edges, edges[1:], strict=False)
    return replace(
        join_tables(with_keys(files, tables), [file.name for file in files], options, "path"),
        options={name: value for name, value in options.non_default.items() if name in TABLE_OPTIONS},
        from_table_files=True,
        paths=tuple(file.name for file in files),
        files=tuple(
            SourceFile.of(file, start, stop, table.has_unterminated_line, table.skipped_unterminated_line)
            for file, table, start, stop in spans
        ),
    )
