"""GeoTIFF and the other rasters of GDAL. rioxarray gives the labels, and rasterio reads the pixels."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import rasterio
import xarray as xr
from rasterio.enums import MaskFlags
from rasterio.windows import Window

from streampca.readers.decoding import check_real, float_type, plain_attrs
from streampca.readers.engines import as_group
from streampca.readers.filesystem import File, describe, wrap_io_errors
from streampca.readers.lazy import LazyArray, Region
from streampca.readers.variables import Group, refuse_group
from streampca.typing import Array


def _open(file: File) -> Any:
    file.check_unchanged()
    if not file.remote:
        return rasterio.open(file.path)

    def opener(path: str, mode: str = "rb") -> Any:
        if path != file.path:  # GDAL looks for files beside it, which the user has not named
            raise FileNotFoundError(path)
        # rasterio keeps its handles in a dict, and those that fsspec opens on one file are equal.
        return io.BufferedReader(file.open())

    return rasterio.open(file.path, opener=opener)


class _RasterArray(LazyArray):
    """The bands of a raster, masked and scaled.

    Each read opens the file. So threads share nothing, and GDAL's cache, which may take a twentieth of the
    machine's memory, holds no more than that read's blocks.
    """

    def __init__(self, file: File, raster: Any) -> None:
        self.file, self.remote, self.shape = file, file.remote, (raster.count, *raster.shape)
        self.scales, self.offsets = (np.reshape(each, (-1, 1, 1)) for each in (raster.scales, raster.offsets))
        self.scaled = bool((self.scales != 1).any() or self.offsets.any())
        self.masked = any(flags != [MaskFlags.all_valid] for flags in raster.mask_flag_enums)
        stored = np.result_type(*raster.dtypes)
        check_real(stored, file.name)
        self.dtype = np.dtype(np.float64) if self.scaled else float_type(stored) if self.masked else stored
        # A mask, a world file, or the sources of a virtual raster.
        beside = [] if file.remote else filter(os.path.isfile, raster.files[1:])
        self.others = [describe(path, None, path) for path in beside]

    @property
    def inputs(self) -> Sequence[File]:
        return [self.file, *self.others]

    def read_into(self, region: Region, out: Array) -> None:
        bands = list(range(region[0].start + 1, region[0].stop + 1))
        window = Window.from_slices(*region[1:])
        with wrap_io_errors(self.file.name), _open(self.file) as raster:
            out[...] = raster.read(bands, window=window)
            if self.masked:
                np.copyto(out, np.nan, where=raster.read_masks(bands, window=window) == 0)
        if self.scaled:
            out *= self.scales[region[0]]
            out += self.offsets[region[0]]


@contextmanager
def open_raster(file: File, group: str | None) -> Iterator[Group]:
    """Open a raster as one variable, whose pixels are the samples."""
    refuse_group(file, "a raster", group)
    with wrap_io_errors(f"{file.name} as a raster"), _open(file) as raster, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Scales|Offsets) differ across bands")
        array = _RasterArray(file, raster)
        with xr.open_dataset(raster, engine="rasterio") as opened:
            dataset = opened.rio.write_coordinate_system() if raster.crs and "x" in opened.coords else opened
            ((name, data),) = dataset.data_vars.items()
            # What differs from band to band comes as a tuple, and the statistics are those of the first.
            dataset.variables[name].attrs = {
                key: value[0] if isinstance(value, tuple) else value
                for key, value in plain_attrs(data.attrs).items()
                if not key.startswith("STATISTICS_")
                and (not isinstance(value, tuple) or len(set(value)) == 1)
            }
            variables = as_group(dataset, file, {name: array})
    variables.pixel_dims = ("y", "x")
    yield variables
