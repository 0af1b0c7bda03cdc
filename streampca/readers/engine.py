"""streampca's readers as an xarray backend: `xarray.open_dataset(path, engine="streampca")`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # xarray's guide to backends prescribes this module

from streampca.errors import InputError
from streampca.locations import redact
from streampca.readers import conventions
from streampca.readers.decoding import plain_attrs
from streampca.readers.lazy import LazyArray
from streampca.readers.locating import locate
from streampca.readers.member import open_variables, written_values
from streampca.readers.request import Request
from streampca.readers.storage import wrap_io_errors
from streampca.readers.stored import Stored
from streampca.readers.xarray_coding import DECODED


class _Array(BackendArray):
    def __init__(self, array: LazyArray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self.array.__getitem__)


def _variable(stored: Stored, path: str, request: Request | None) -> xr.Variable:
    """Without a request, the stored numbers and all their attributes, for xarray to decode."""
    attrs, encoding = dict(stored.attrs), dict[str, Any](source=path)
    if stored.chunks:
        encoding["preferred_chunks"] = dict(zip(stored.dims, stored.chunks, strict=True))
    if stored.dtype.kind not in "fiu" or not stored.shape:
        return xr.Variable(stored.dims, stored.load(), attrs, encoding)
    if request is None:
        array = stored.raw()
    else:
        array, encoding[DECODED] = written_values(stored, request)[0], (path,)
        attrs = plain_attrs(attrs) | {name: attrs[name] for name in attrs.keys() & {"coordinates"}}
    return xr.Variable(stored.dims, indexing.LazilyIndexedArray(_Array(array)), attrs, encoding)


def _data_names(variables: Mapping[str, Stored]) -> set[str]:
    """Labels are left to xarray, which keeps their integers and dates exact."""
    linked = {
        name for each in variables.values() for name in conventions.links(each, ("coordinates", "bounds"))
    }
    return {
        name
        for name, each in variables.items()
        if name not in linked and name not in each.dims and not conventions.has_time_units(each)
    }


class StreampcaBackend(BackendEntrypoint):
    """Opens a NetCDF, HDF5, Zarr or .npy file with the values that its path gives to a model.

    Chunks are decoded in parallel, and no file stays open. Values outside `valid_range` and NetCDF's default
    fill are masked, so they stay missing through any arithmetic. Besides xarray's own options it takes
    `group`, `valid_range`, `absent_chunks` and `storage_options`, as `streampca.open` does.
    """

    description = "Read NetCDF, HDF5, Zarr and .npy with streampca's parallel decoders"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        decode_timedelta: Any = None,
        use_cftime: Any = None,
        concat_characters: Any = True,
        decode_coords: Any = True,
        group: str | None = None,
        valid_range: bool = True,
        absent_chunks: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> xr.Dataset:
        request = Request(None, None, None, group, "raise", valid_range, absent_chunks, None)
        request.check()
        if not isinstance(filename_or_obj, str | os.PathLike):
            raise InputError(
                f"engine='streampca' takes a path or a URL, not a {type(filename_or_obj).__name__}"
            )
        file, *others = locate([filename_or_obj], storage_options)
        if others:
            raise InputError(f"{redact(filename_or_obj)} names several files: use xarray.open_mfdataset")
        dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
        choices = mask_and_scale if isinstance(mask_and_scale, Mapping) else {}
        with wrap_io_errors(file.name), open_variables(file, file.format(), group) as stored:
            data = _data_names(stored)
            variables = {
                name: _variable(
                    each, file.name, request if name in data and choices.get(name, mask_and_scale) else None
                )
                for name, each in stored.items()
                if name not in dropped
            }
            attrs = dict(stored.attrs)
        axes = {name: variables.pop(name) for name in list(variables) if variables[name].dims == (name,)}
        return xr.decode_cf(
            xr.Dataset(variables, xr.Coordinates(axes, indexes={}), attrs),
            concat_characters,
            mask_and_scale,
            decode_times,
            decode_coords,
            use_cftime=use_cftime,
            decode_timedelta=decode_timedelta,
        )
