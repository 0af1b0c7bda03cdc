"""The readers as an xarray backend: ``xarray.open_dataset(path, engine="streampca")``."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

from streampca.errors import InputError
from streampca.locations import redact
from streampca.readers import cf
from streampca.readers.decoding import plain_attrs
from streampca.readers.file_dataset import open_group
from streampca.readers.filesystem import locate, wrap_io_errors
from streampca.readers.lazy_variable import lazy_variable
from streampca.readers.source import ReadOptions
from streampca.readers.variables import StoredVariable, checked_values
from streampca.readers.xarray_objects import DECODED


def _variable(stored: StoredVariable, path: str, options: ReadOptions | None) -> xr.Variable:
    """A lazy xarray variable, decoded by `options`. Without them it is left for xarray to decode."""
    attrs, encoding = dict(stored.attrs), dict[str, Any](source=path)
    if stored.chunks:
        encoding["preferred_chunks"] = dict(zip(stored.dims, stored.chunks, strict=True))
    if stored.dtype.kind not in "fiu" or not stored.shape:
        return xr.Variable(stored.dims, stored.load(), attrs, encoding)
    if options is None:
        array = stored.raw()
    else:
        array, encoding[DECODED] = checked_values(stored, options)[0], (path,)
        attrs = plain_attrs(attrs) | {name: attrs[name] for name in attrs.keys() & {"coordinates"}}
    return lazy_variable(stored.dims, array, attrs, encoding)


def _data_names(variables: Mapping[str, StoredVariable]) -> set[str]:
    """The variables that we decode. Labels are left to xarray, which keeps integers and dates exact."""
    linked = {
        name for variable in variables.values() for name in cf.links(variable, ("coordinates", "bounds"))
    }
    return {
        name
        for name, variable in variables.items()
        if name not in linked and name not in variable.dims and not cf.has_time_units(variable)
    }


class StreampcaBackend(BackendEntrypoint):
    """An xarray backend that gives the values that a model reads from the same path.

    It opens NetCDF, HDF5, Zarr and .npy. Chunks are decoded in parallel, and no file stays open. Values
    outside `valid_range` and NetCDF's default fill are masked, so they stay missing through any arithmetic.
    Besides xarray's own options it takes `group`, `valid_range`, `absent_chunks` and `storage_options`, as
    `streampca.open` does.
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
        options = ReadOptions(group=group, valid_range=valid_range, absent_chunks=absent_chunks)
        options.check()
        if not isinstance(filename_or_obj, str | os.PathLike):
            raise InputError(
                f"engine='streampca' takes a path or a URL, not a {type(filename_or_obj).__name__}"
            )
        file, *others = locate([filename_or_obj], storage_options)
        if others:
            raise InputError(f"{redact(filename_or_obj)} names several files: use xarray.open_mfdataset")
        dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
        choices = mask_and_scale if isinstance(mask_and_scale, Mapping) else {}
        with wrap_io_errors(file.name), open_group(file, group) as stored:
            if stored.cells is not None:
                raise InputError(f"{file.name} holds single-cell data: open it with streampca.open")
            data = _data_names(stored)
            stored = stored.narrowed(sorted(data))
            variables = {
                name: _variable(
                    variable,
                    file.name,
                    options if name in data and choices.get(name, mask_and_scale) else None,
                )
                for name, variable in stored.items()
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
