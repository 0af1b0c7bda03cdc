"""xarray objects into sources, and sources into lazy xarray objects."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np
import xarray as xr

from streampca.locations import redact
from streampca.readers import conventions
from streampca.readers.arrays import as_values
from streampca.readers.backing import backing_files
from streampca.readers.decoding import CODING_ATTRS, Decoded, check_real, coding_of, plain_attrs
from streampca.readers.labels import labels_of
from streampca.readers.lazy import Array, Box, LazyArray, Sliced, as_lazy, lengths
from streampca.readers.request import Request
from streampca.readers.rerouting import rerouted
from streampca.readers.source import Field, Grain, Source, is_dask

_CHUNK_BYTES = 32 << 20
_NETCDF_CACHE = 64 << 20  # bytes of chunks that the NetCDF library keeps for each variable of a file
_LINK_ENCODINGS = ("grid_mapping", "cell_measures")


class _Published(LazyArray):
    """A field under a Dask array, by which that array is known again."""

    def __init__(self, source: Source, field: Field) -> None:
        self.origin: tuple[Source, Field] | None = source, field
        self.array = as_lazy(field.array)
        self.shape, self.dtype = self.array.shape, self.array.dtype

    def read(self, box: Box) -> Array:
        return self.array.read(box)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"origin": None}  # workers need no labels


_PUBLISHED: WeakValueDictionary[str, _Published] = WeakValueDictionary()


def _chunks(field: Field, sample_dims: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """Whole grains, gathered along the features first and then along the samples."""
    shape = field.array.shape
    cuts = [lengths(grain, size) or (0,) for grain, size in zip(field.grain, shape, strict=True)]
    for axis in sorted(range(len(shape)), key=lambda axis: (field.dims[axis] in sample_dims, -axis)):
        count = _CHUNK_BYTES // max(1, prod(map(max, cuts)) * field.array.dtype.itemsize)
        if count > 1:
            cuts[axis] = tuple(sum(cuts[axis][i : i + count]) for i in range(0, len(cuts[axis]), count))
    return tuple(cuts)


def to_dataset(source: Source) -> xr.Dataset:
    import dask.array as da

    variables = {}
    for field in source.fields:
        array = field.array
        if not is_dask(array):
            published = _Published(source, field)
            meta = np.empty((0,) * published.ndim, published.dtype)
            chunks, name = _chunks(field, source.sample_dims), f"open-{field.name}-{uuid4().hex}"
            array = da.from_array(published, chunks, name=name, fancy=False, meta=meta)
            _PUBLISHED[array.name] = published
        encoding = {"source": source.paths[0], "sources": source.paths} if source.paths else {}
        variables[field.name] = xr.Variable(field.dims, array, field.attrs, encoding)
    return xr.Dataset(variables, None if source.labels is None else source.labels.coords)


def _origin(name: str) -> tuple[Source, Field] | None:
    published = _PUBLISHED.get(name)
    return None if published is None else published.origin


def comes_from_open(array: Any) -> bool:
    """Whether a field's array is computed from `open`, whose Dask arrays take a new name each time."""
    if is_dask(array):
        return any(map(_origin, getattr(array.__dask_graph__(), "layers", ())))
    return any(map(_origin, getattr(array, "dask_names", ())))


def _stored_grain(variable: xr.Variable) -> Grain:
    """A file's chunks, unless indexing has moved them."""
    preferred = variable.encoding.get("preferred_chunks", {})
    steps = (preferred.get(dim, 1) for dim in variable.dims)
    return tuple(
        max(1, min(step, size)) if isinstance(step, int) else 1
        for step, size in zip(steps, variable.shape, strict=True)
    )


def _unwritten(variable: xr.Variable, array: Any) -> float:
    encoding = variable.encoding
    fill = encoding.get("fill_value")
    if isinstance(array, np.ndarray) or fill is None or fill == encoding.get("_FillValue"):
        return np.nan
    with np.errstate(over="ignore"):
        value = np.array(fill, array.dtype) * encoding.get("scale_factor", 1) + encoding.get("add_offset", 0)
    return float(value.astype(array.dtype))


def _field(name: str, variable: xr.Variable) -> Field:
    what, dims = repr(name), tuple(map(str, variable.dims))
    attrs = {key: variable.encoding[key] for key in _LINK_ENCODINGS if key in variable.encoding}
    attrs |= plain_attrs(variable.attrs)
    undecoded = not variable.attrs.keys().isdisjoint(CODING_ATTRS)
    if variable.chunks is not None and not undecoded and (origin := _origin(variable.data.name)):
        return replace(origin[1], name=name, dims=dims, attrs=attrs)
    # xarray has no public way to ask whether `.data` would load a file.
    if variable.chunks is not None or getattr(variable, "_in_memory", False):
        array, grain = as_values(variable.data, what)
    else:
        check_real(variable.dtype, what)
        quick = variable.copy(deep=False, data=rerouted(variable._data))
        array, grain, undecoded = Sliced(quick), _stored_grain(variable), True
    # xarray leaves NetCDF's default fill in what it reads.
    from_file = "source" in variable.encoding and "sources" not in variable.encoding
    if undecoded or (from_file and array.dtype.kind == "f"):
        coding = coding_of(array.dtype, variable.attrs, what, valid_range=False)
        if is_dask(array):
            meta = np.empty((0,) * array.ndim, coding.dtype)
            array = array.map_blocks(coding.decoded, dtype=coding.dtype, meta=meta)
        else:
            array = Decoded(as_lazy(array), coding)
    packed = str(variable.encoding.get("dtype")) in ("int8", "uint8", "int16", "uint16")
    return Field(name, dims, array, grain, attrs, packed, _unwritten(variable, array))


def read_xarray(data: xr.Dataset | xr.DataArray, request: Request) -> Source:
    kind: Any = "dataset"
    encodings = [data.encoding]
    if isinstance(data, xr.DataArray):
        kind, name = "dataarray", "data" if data.name is None or data.name in data.coords else data.name
        if request.variables is None or request.feature_dims is not None:
            request = request._replace(variables=(name,))
        data = data.to_dataset(name=name)
    variables = data.variables
    chosen = [n for n in data.data_vars if variables[n].chunks and _origin(variables[n].data.name)]
    if request.variables or not chosen or len(chosen) < len(data.data_vars):
        chosen = conventions.choose_data(
            variables, request, "the data", several=True, coordinates=data.coords
        )
    fields = tuple(_field(str(name), variables[name]) for name in chosen)

    untouched: list[tuple[Source, Field] | None] = []
    related = untouched.copy()
    for name in chosen:
        encodings.append(variables[name].encoding)
        if variables[name].chunks is not None:
            array = variables[name].data
            untouched.append(_origin(array.name))
            related += map(_origin, getattr(array.__dask_graph__(), "layers", ()))
    origins = [origin[0] for origin in (*untouched, *related) if origin]
    paths = [path for origin in origins for path in origin.paths]
    cache = 0
    for variable in (variables[name] for name in chosen):
        if behind := list(backing_files(variable.data if variable.chunks else variable._data)):
            in_file = prod(variable.encoding.get("original_shape", [_NETCDF_CACHE])) * variable.dtype.itemsize
            paths, cache = paths + behind, cache + min(in_file, _NETCDF_CACHE)
    for encoding in encodings:
        paths += [redact(p) for p in encoding.get("sources", [encoding.get("source")]) if isinstance(p, str)]
    opened = origins[0] if origins else None
    if opened and not request.dims and all(set(opened.sample_dims) <= set(f.dims) for f in fields):
        request = request._replace(dims=opened.sample_dims)

    labels = labels_of(data, chosen, opened)
    dims = conventions.sample_dims({f.name: f.dims for f in fields}, request, variables, labels.variables)
    source = Source(fields, dims, labels, kind, tuple(dict.fromkeys(paths)), file_cache=cache)
    if opened is None:
        return source
    source = replace(source, options=opened.options, gap_hint=opened.gap_hint)
    if len(untouched) == len(fields) and all(origin and origin[0] is opened for origin in untouched):
        return replace(source, notes=opened.notes, parts=opened.parts if dims == opened.sample_dims else ())
    return source
