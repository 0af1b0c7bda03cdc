"""Reading xarray objects as sources, and showing sources as xarray datasets.

An xarray variable must give the same values as its file's path would. xarray masks neither `valid_range`
nor NetCDF's default fill, so that is left to do here. But arithmetic drops a variable's encoding and keeps
its attributes, which may then be out of date.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.locations import redact
from streampca.readers import cf
from streampca.readers.arrays import as_values, with_sparse_chunks
from streampca.readers.cells import with_cell_names
from streampca.readers.decoding import (
    CODING_ATTRS,
    RANGE_ATTRS,
    Coding,
    apply_coding,
    check_real,
    coding_of,
    plain_attrs,
)
from streampca.readers.file_dataset import open_group
from streampca.readers.filesystem import File, describe, wrap_io_errors
from streampca.readers.lazy import LazyArray, Region, as_lazy, chunk_lengths, is_dask
from streampca.readers.provenance import Provenance, References, find_references, is_mapped, with_provenance
from streampca.readers.source import ChunkSizes, Field, Kind, ReadOptions, Source
from streampca.readers.variables import LibraryArray, StoredVariable
from streampca.typing import Array

_CHUNK_BYTES = 32 << 20
_OPENED_ARRAYS: WeakValueDictionary[str, _OpenedArray] = WeakValueDictionary()
DECODED = "sources"  # the key of the encoding by which streampca marks what it has decoded
_PACKING = ("scale_factor", "add_offset")
_NOT_NETCDF = ("compressors", "rasterio_dtype", "filter_by_keys")  # encoding keys that other engines set
_PROBED_VALUES, _PROBED_FILES = 1 << 16, 32
_FLAGS = 8  # different values that may mark invalid data
_OUTLIER_IQRS = 50  # interquartile ranges from the median, within which no value is suspect
_OPEN_DECODED = "open the files with sp.open or engine='streampca'"
_MARKERS = "streampca_missing_values"  # in the encoding, which selection keeps and arithmetic drops
_LINK_ENCODINGS = ("grid_mapping", "cell_measures")
_READ_AGAIN = (*CODING_ATTRS, *RANGE_ATTRS)


class _OpenedArray(LazyArray):
    """The array under a Dask array that `to_dataset` made. It remembers the source and the field."""

    def __init__(self, source: Source, field: Field) -> None:
        self.origin: tuple[Source, Field] | None = source, field
        self.array = as_lazy(field.array)
        self.shape, self.dtype, self.remote = self.array.shape, self.array.dtype, self.array.remote

    def read(self, region: Region) -> Array:
        return self.array.read(region)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"origin": None}  # workers need no labels


def _dask_chunks(field: Field, sample_dims: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """Dask chunks that are whole stored chunks, merged along the features first and then the samples."""
    shape = field.array.shape
    sizes = [
        chunk_lengths(chunk_sizes, size) or (0,)
        for chunk_sizes, size in zip(field.chunk_sizes, shape, strict=True)
    ]
    for axis in sorted(range(len(shape)), key=lambda axis: (field.dims[axis] in sample_dims, -axis)):
        count = _CHUNK_BYTES // max(1, prod(map(max, sizes)) * field.array.dtype.itemsize)
        if count > 1:
            sizes[axis] = tuple(sum(sizes[axis][i : i + count]) for i in range(0, len(sizes[axis]), count))
    return tuple(sizes)


def to_dataset(source: Source) -> xr.Dataset:
    """A source as a Dask-backed dataset. If that is read again unchanged, its Dask graph is bypassed."""
    import dask.array as da

    variables = {}
    for field in source.fields:
        array = field.array
        if not is_dask(array):
            opened = _OpenedArray(source, field)
            meta = np.empty((0,) * opened.ndim, opened.dtype)
            chunks, name = _dask_chunks(field, source.sample_dims), f"open-{field.name}-{uuid4().hex}"
            array = da.from_array(opened, chunks, name=name, fancy=False, meta=meta)
            _OPENED_ARRAYS[array.name] = opened
        encoding = {"source": source.paths[0], DECODED: source.paths} if source.paths else {}
        if "missing_values" in source.options:
            encoding[_MARKERS] = source.options["missing_values"]
        variables[field.name] = xr.Variable(field.dims, array, field.attrs, encoding)
    return xr.Dataset(variables, None if source.labels is None else with_cell_names(source.labels).coords)


def _origin_of(name: str) -> tuple[Source, Field] | None:
    """The source and field behind the Dask array of this name, if `to_dataset` made it."""
    opened = _OPENED_ARRAYS.get(name)
    return None if opened is None else opened.origin


def _sources_behind(references: References) -> list[Source]:
    """The sources from `to_dataset` that an array is computed from."""
    arrays = references.own_arrays.values()
    return [array.origin[0] for array in arrays if isinstance(array, _OpenedArray) and array.origin]


def comes_from_open(array: Any) -> bool:
    """Whether a field's array is computed from `open`, whose Dask arrays take a new name each time."""
    return is_dask(array) and bool(_sources_behind(find_references(array)))


def _keeps_encoding(variable: xr.Variable) -> bool:
    """Whether a variable has its file's encoding, which selection keeps and arithmetic drops."""
    return "dtype" in variable.encoding or DECODED in variable.encoding


def _select(attrs: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: attrs[name] for name in names if name in attrs}


def _remaining_coding(
    name: str, variable: xr.Variable, array: Any, valid_range: bool, *, unmodified: bool
) -> Coding:
    """The decoding that xarray has left undone.

    `array` holds the variable's values. They are `unmodified` if there is no sign of arithmetic.
    """
    what, attrs, encoding = repr(name), variable.attrs, variable.encoding
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    still_packed = coding_of(array.dtype, _select(attrs, _PACKING), what, valid_range=False).packed
    if still_packed and variable.dtype.kind == "f" and not (_keeps_encoding(variable) and stored.kind == "f"):
        raise InputError(
            f"{what} holds floats, but has the attributes of packed data, so it may or may not have been "
            "unpacked: if it has, delete its scale_factor and add_offset; if not, apply xarray.decode_cf"
        )
    netcdf = "dtype" in encoding and not _select(encoding, (*_NOT_NETCDF, DECODED, "_FillValue"))
    coding = coding_of(array.dtype, attrs, what, valid_range=valid_range, netcdf=netcdf)
    packing = _select(encoding, (*_PACKING, "_Unsigned"))
    if "dtype" in encoding and not still_packed and stored.kind in "fiu" and (packing or stored.kind != "f"):
        original = coding_of(
            stored, _select(attrs, RANGE_ATTRS) | packing, what, valid_range=valid_range, netcdf=netcdf
        )
        if array.dtype.kind == "f":
            if original.stored.kind != stored.kind and "_Unsigned" not in packing:
                raise InputError(f"xarray read the unsigned bytes of {what} as signed: {_OPEN_DECODED}")
            original = original.unpacked(array.dtype)
        if original.stored == coding.stored:
            coding = replace(original, fills=tuple({*original.fills, *coding.fills}))
    coding = replace(coding, computed=not unmodified)
    # Arithmetic in place keeps even the encoding.
    editable = coding.computed or getattr(array, "in_memory", isinstance(array, np.ndarray))
    if not (coding.bounded and editable and not still_packed):
        return coding
    return _with_current_bounds(coding, array, attrs, lambda: _file_has_invalid(name, encoding.get("source")))


def _probe(array: Any) -> Array:
    """A sample of an array's values."""
    if is_dask(array):
        places = {tuple((n - 1) * half // 2 for n in array.numblocks) for half in range(3)}
        blocks = (array[tuple(map(_block_span, array.chunks, at))] for at in sorted(places))
        return np.concatenate([_probe(block.compute()) for block in blocks])
    steps = [1 + int(size / _PROBED_VALUES ** (1 / array.ndim)) for size in array.shape]
    values = (
        array if isinstance(array, np.ndarray) else array[: 1 + _PROBED_VALUES // max(1, array.shape[-1])]
    )
    return np.asarray(values[tuple(slice(None, None, step) for step in steps)], np.float64).ravel()


def _block_span(lengths: tuple[int, ...], number: int) -> slice:
    return slice(sum(lengths[:number]), sum(lengths[: number + 1]))


def _with_current_bounds(
    coding: Coding, array: Any, attrs: Any, file_has_invalid: Callable[[], bool]
) -> Coding:
    """Adjust a valid range so that it is safe whether or not arithmetic has changed the values."""
    (low, high), actual = coding.bounds, np.ravel(attrs.get("actual_range", ()))
    if (
        coding.computed
        and actual.size == 2
        and actual.dtype.kind in "fiu"
        and low <= min(actual) <= max(actual) <= high
    ):
        return replace(coding, low=None, high=None)  # the file had no invalid value
    values = _probe(array)
    values = values[np.isfinite(values) & ~np.isin(values, coding.fills)]
    outside = values[(values < low) | (values > high)]
    if values.size and values.min() < values.max() and outside.size == values.size:
        # They have all moved. Whatever marked an invalid value still lies far from the rest.
        first, median, third = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
        reach = max(high - low if high - low < np.inf else 0, _OUTLIER_IQRS * (third - first)) or np.inf
        return replace(coding, low=median - reach, high=median + reach, margin=reach)
    # Flags take few values, and faulty measurements are rare. Anything else must be in the file too.
    ambiguous = coding.computed or (
        len(np.unique(outside)) > _FLAGS + values.size // 200 and not file_has_invalid()
    )
    return replace(coding, margin=high - low or np.inf) if ambiguous else coding


def _file_has_invalid(name: str, path: Any) -> bool:
    """Whether the start of a variable in a local file has several values outside its valid range."""
    if not isinstance(path, str) or not os.path.exists(path):
        return False
    file = describe(path, None, path)
    for _, stored in _stored_variables(file, [name]):
        raw = stored.raw()[: 1 + _PROBED_VALUES // max(1, prod(stored.shape[1:]))]
        invalid = np.isnan(stored.coding(True).decoded(raw)) & ~np.isnan(stored.coding(False).decoded(raw))
        return len(np.unique(raw[invalid])) > _FLAGS
    return False


def _stored_variables(file: File, names: Any) -> Iterator[tuple[str, StoredVariable]]:
    """Those numeric variables of a file that have one of these names. Errors are ignored."""
    with suppress(InputError), wrap_io_errors(file.name), open_group(file, None) as variables:
        for name in variables:
            if name in names and len(variables[name].dims) > 1 and variables[name].dtype.kind in "fiu":
                yield name, variables[name]


def _check_file_codings(
    variable: xr.Variable, references: References, files: list[File], what: str, *, unmodified: bool
) -> None:
    """Raise if the files hold missing values that the lazy array can no longer tell from data.

    Concatenation keeps only the first file's encoding. The first and last steps of some files are checked.
    """
    if DECODED in variable.encoding or (unmodified and len(files) < 2):
        return
    firsts: dict[Any, Coding] = {}
    for file in files[:: 1 + len(files) // _PROBED_FILES] + files[-1:]:
        for name, stored in _stored_variables(file, references.strings):
            coding = stored.coding(True)
            first = firsts.setdefault(name, coding)
            repacked = (coding.scale, coding.offset) != (first.scale, first.offset)
            if (repacked and _select(variable.attrs, _PACKING)) or (
                (repacked or not unmodified) and _hides_missing(stored, coding)
            ):
                raise InputError(
                    f"xarray has not decoded {stored.what} in full, and {what} no longer tells how to: "
                    f"{_OPEN_DECODED}, or pass sp.open(data, valid_range=False) to take it as it is"
                )
        if not any(coding.stored.kind in "iu" for coding in firsts.values()):
            return


def _hides_missing(stored: StoredVariable, coding: Coding) -> bool:
    """Whether the first or last step has missing integers that xarray leaves as numbers."""
    declared = coding_of(stored.dtype, stored.attrs, stored.what, valid_range=False)
    ours = coding if coding.packed else stored.coding(False)  # other ranges are still in the values' units
    if stored.dtype.kind == "f" or (ours.fills == declared.fills and not ours.bounded) or not stored.shape[0]:
        return False
    steps = (stored.raw()[step] for step in (0, -1))
    return any(np.isnan(ours.decoded(raw)).sum() > np.isnan(declared.decoded(raw)).sum() for raw in steps)


def _labels_of(data: xr.Dataset, chosen: Sequence[Any], opened: Source | None) -> xr.Dataset:
    """The labels of some variables of a dataset. `opened` is the source that it was made from, if any."""
    names = cf.label_names(data.variables, chosen, data.coords)
    labels = data.drop_vars([name for name in data.variables if name not in names])
    labels = labels.set_coords(list(labels.data_vars)) if labels.data_vars else labels
    labels.attrs = {}
    known: Mapping[Any, Any] = {} if opened is None or opened.labels is None else opened.labels.variables
    for name in names if known else ():
        # A DataArray cannot carry bounds, but those of the same labels are at hand.
        for bounds in cf.links(labels.variables[name], ("bounds",)):
            if (
                bounds not in labels
                and {name, bounds} <= known.keys()
                and known[name].equals(labels.variables[name])
            ):
                labels = labels.assign_coords({bounds: known[bounds]})
    return labels


def _stored_chunk_sizes(variable: xr.Variable) -> ChunkSizes:
    """The file's chunk sizes, as far as the variable's encoding gives them."""
    preferred = variable.encoding.get("preferred_chunks", {})
    steps = (preferred.get(dim, 1) for dim in variable.dims)
    return tuple(
        max(1, min(step, size)) if isinstance(step, int) else 1
        for step, size in zip(steps, variable.shape, strict=True)
    )


def _is_loaded(variable: xr.Variable) -> bool:
    """Whether a variable is in memory.

    xarray has no public test for that, but only slices of an array in memory share their base.
    """
    if not variable.ndim or not variable.size:
        return True
    first, second = (variable[:0].data for _ in range(2))
    return not isinstance(first, np.ndarray) or (first.base is not None and first.base is second.base)


def _registered(variable: xr.Variable) -> tuple[Source, Field] | None:
    """The source and field of a variable that is just as `open` returned it; else None."""
    if variable.chunks is None or not variable.attrs.keys().isdisjoint(_READ_AGAIN):
        return None
    return _origin_of(variable.data.name)


def _read_variable(
    name: str, variable: xr.Variable, variables: Mapping[Any, xr.Variable], options: ReadOptions
) -> tuple[Field, Coding | None, Provenance | None]:
    """One variable as a field, with the coding that is applied to it and the files behind it."""
    what, dims = repr(name), tuple(map(str, variable.dims))
    attrs = {key: variable.encoding[key] for key in _LINK_ENCODINGS if key in variable.encoding}
    attrs |= plain_attrs(variable.attrs)
    if origin := _registered(variable):
        return replace(origin[1], name=name, dims=dims, attrs=attrs), None, None
    if variable.chunks is not None or _is_loaded(variable):
        data = variable.data
        array, chunk_sizes = as_values(data, what)
        provenance = Provenance(data) if variable.chunks is not None or is_mapped(data) else None
    else:
        check_real(variable.dtype, what)
        bare = variable.copy(deep=False)
        bare.attrs, bare.encoding = {}, {}
        provenance, chunk_sizes = Provenance(bare), _stored_chunk_sizes(variable)
        array = LibraryArray(bare, what, portable=provenance.references.complete)
    unmodified = _keeps_encoding(variable) and not (provenance and provenance.references.arithmetic)
    if unmodified and provenance and provenance.netcdf_files and variable.chunks is not None:
        from streampca.readers.mfdataset import read_from_files

        if direct := read_from_files(variable, variables, provenance):
            array, chunk_sizes, provenance.through_library = direct.array, direct.chunk_sizes, False
    coding = _remaining_coding(name, variable, array, options.valid_range, unmodified=unmodified)
    packed = str(variable.encoding.get("dtype")) in ("int8", "uint8", "int16", "uint16")
    field = Field(name, dims, apply_coding(array, coding), chunk_sizes, attrs, packed)
    field = field if variable.chunks is None else with_sparse_chunks(field, variable.data, coding)
    if provenance is not None:
        if options.valid_range:
            _check_file_codings(
                variable, provenance.references, provenance.netcdf_files, what, unmodified=unmodified
            )
        field = provenance.check_unwritten(field, options, as_stored=unmodified)
        if DECODED in variable.encoding:
            widest = max((applied.stored.itemsize for applied in provenance.references.codings), default=8)
            field = replace(field, packed=widest <= 2)
    return field, coding, provenance


def read_xarray(data: xr.Dataset | xr.DataArray, options: ReadOptions) -> Source:
    """A Dataset or DataArray as a source."""
    kind: Kind = "dataset"
    encodings = [data.encoding]
    if isinstance(data, xr.DataArray):
        kind, name = "dataarray", "data" if data.name is None or data.name in data.coords else data.name
        if options.variables is None or options.feature_dims is not None:
            options = options._replace(variables=(name,))
        data = data.to_dataset(name=name)
    variables = data.variables
    chosen = [n for n in data.data_vars if _registered(variables[n])]
    if options.variables or not chosen or len(chosen) < len(data.data_vars):
        chosen = cf.choose_data(variables, options, "the data", several=True, coordinates=data.coords)
    fields, codings, provenances = zip(
        *(_read_variable(str(name), variables[name], variables, options) for name in chosen), strict=True
    )
    as_opened = [origin[0] for name in chosen if (origin := _registered(variables[name]))]
    found = [provenance for provenance in provenances if provenance]
    sources = as_opened + [source for item in found for source in _sources_behind(item.references)]
    paths = [path for origin in sources for path in origin.paths]
    for encoding in (*encodings, *(variables[name].encoding for name in chosen)):
        paths += [redact(p) for p in encoding.get(DECODED, [encoding.get("source")]) if isinstance(p, str)]
    opened = sources[0] if sources else None
    if opened and not options.dims and all(set(opened.sample_dims) <= set(f.dims) for f in fields):
        options = options._replace(dims=opened.sample_dims)

    labels = _labels_of(data, chosen, opened)
    dims = cf.sample_dims({f.name: f.dims for f in fields}, options, variables, labels.variables)
    inherited = {**(opened.options if opened else {})}
    inherited.pop("missing_values", None)  # after arithmetic, the same numbers may be data
    markers = variables[chosen[0]].encoding.get(_MARKERS)
    if markers and not any(item.references.arithmetic for item in found):
        inherited["missing_values"] = markers
    source = Source(
        fields,
        dims,
        labels,
        kind,
        tuple(dict.fromkeys(paths)),
        {**inherited, **options.non_default},
        codings=tuple(filter(None, codings)),
        carried=opened.carried if opened else (),
    )
    source = with_provenance(source, found, sources)
    if opened and len(as_opened) == len(fields) and all(origin is opened for origin in as_opened):
        files = opened.files if dims == opened.sample_dims else ()
        return replace(source, notes=opened.notes, files=files, annotations=opened.annotations)
    return source
