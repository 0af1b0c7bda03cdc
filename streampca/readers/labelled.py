"""xarray objects into sources."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from streampca.locations import redact
from streampca.readers import conventions
from streampca.readers.arrays import as_values
from streampca.readers.decoding import CODING_ATTRS, Coding, check_real, decoded, plain_attrs
from streampca.readers.foreign import Backing, with_backing
from streampca.readers.labels import labels_of
from streampca.readers.origins import is_mapped
from streampca.readers.published import origin_of, sources_behind
from streampca.readers.request import Request
from streampca.readers.source import ChunkSizes, Field, Source
from streampca.readers.stored import Foreign
from streampca.readers.xarray_coding import DECODED, as_read, check_files, coding_left

_LINK_ENCODINGS = ("grid_mapping", "cell_measures")
_READ_AGAIN = (*CODING_ATTRS, "valid_range", "valid_min", "valid_max")


def _stored_grain(variable: xr.Variable) -> ChunkSizes:
    """A file's chunks, unless indexing has moved them."""
    preferred = variable.encoding.get("preferred_chunks", {})
    steps = (preferred.get(dim, 1) for dim in variable.dims)
    return tuple(
        max(1, min(step, size)) if isinstance(step, int) else 1
        for step, size in zip(steps, variable.shape, strict=True)
    )


def _is_loaded(variable: xr.Variable) -> bool:
    """xarray does not say whether `.data` would read a file. But only slices of memory share their base."""
    if not variable.ndim or not variable.size:
        return True
    first, second = (variable[:0].data for _ in range(2))
    return not isinstance(first, np.ndarray) or (first.base is not None and first.base is second.base)


def _published(variable: xr.Variable) -> tuple[Source, Field] | None:
    """Where a variable is just as `open` gave it, its origin."""
    if variable.chunks is None or not variable.attrs.keys().isdisjoint(_READ_AGAIN):
        return None
    return origin_of(variable.data.name)


def _field(
    name: str, variable: xr.Variable, variables: Mapping[Any, xr.Variable], request: Request
) -> tuple[Field, Coding | None, Backing | None]:
    what, dims = repr(name), tuple(map(str, variable.dims))
    attrs = {key: variable.encoding[key] for key in _LINK_ENCODINGS if key in variable.encoding}
    attrs |= plain_attrs(variable.attrs)
    if origin := _published(variable):
        return replace(origin[1], name=name, dims=dims, attrs=attrs), None, None
    if variable.chunks is not None or _is_loaded(variable):
        data = variable.data
        array, chunk_sizes = as_values(data, what)
        backing = Backing(data) if variable.chunks is not None or is_mapped(data) else None
    else:
        check_real(variable.dtype, what)
        bare = variable.copy(deep=False)
        bare.attrs, bare.encoding = {}, {}
        backing, chunk_sizes = Backing(bare), _stored_grain(variable)
        array = Foreign(bare, what, portable=backing.origins.complete)
    untouched = as_read(variable) and not (backing and backing.origins.arithmetic)
    if untouched and backing and backing.netcdf and variable.chunks is not None:
        from streampca.readers.untouched import from_files

        if direct := from_files(variable, variables, backing):
            array, chunk_sizes, backing.through_library = direct.array, direct.chunk_sizes, False
    coding = coding_left(name, variable, array, request.valid_range, untouched=untouched)
    packed = str(variable.encoding.get("dtype")) in ("int8", "uint8", "int16", "uint16")
    field = Field(name, dims, decoded(array, coding), chunk_sizes, attrs, packed)
    if backing is not None:
        if request.valid_range:
            check_files(variable, backing.origins, backing.netcdf, what, untouched=untouched)
        field = backing.written_only(field, request, as_stored=untouched)
        if DECODED in variable.encoding:
            codings = (array.coding for array in backing.own_arrays if hasattr(array, "coding"))
            field = replace(field, packed=max((each.stored.itemsize for each in codings), default=8) <= 2)
    return field, coding, backing


def read_xarray(data: xr.Dataset | xr.DataArray, request: Request) -> Source:
    kind: Any = "dataset"
    encodings = [data.encoding]
    if isinstance(data, xr.DataArray):
        kind, name = "dataarray", "data" if data.name is None or data.name in data.coords else data.name
        if request.variables is None or request.feature_dims is not None:
            request = request._replace(variables=(name,))
        data = data.to_dataset(name=name)
    variables = data.variables
    chosen = [n for n in data.data_vars if _published(variables[n])]
    if request.variables or not chosen or len(chosen) < len(data.data_vars):
        chosen = conventions.choose_data(
            variables, request, "the data", several=True, coordinates=data.coords
        )
    fields, codings, backings = zip(
        *(_field(str(name), variables[name], variables, request) for name in chosen), strict=True
    )
    untouched = [origin[0] for name in chosen if (origin := _published(variables[name]))]
    origins = [
        *untouched,
        *(one for backing in backings if backing for one in sources_behind(backing.origins)),
    ]
    paths = [path for origin in origins for path in origin.paths]
    for encoding in (*encodings, *(variables[name].encoding for name in chosen)):
        paths += [redact(p) for p in encoding.get(DECODED, [encoding.get("source")]) if isinstance(p, str)]
    opened = origins[0] if origins else None
    if opened and not request.dims and all(set(opened.sample_dims) <= set(f.dims) for f in fields):
        request = request._replace(dims=opened.sample_dims)

    labels = labels_of(data, chosen, opened)
    dims = conventions.sample_dims({f.name: f.dims for f in fields}, request, variables, labels.variables)
    source = Source(
        fields,
        dims,
        labels,
        kind,
        tuple(dict.fromkeys(paths)),
        {**(opened.options if opened else {}), **request.options},
        codings=tuple(filter(None, codings)),
    )
    source = with_backing(source, [backing for backing in backings if backing], origins)
    if opened and len(untouched) == len(fields) and all(origin is opened for origin in untouched):
        return replace(source, notes=opened.notes, parts=opened.parts if dims == opened.sample_dims else ())
    return source
