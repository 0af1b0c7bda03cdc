"""Decades of daily maps as packed NetCDF4 files, whose eigenvalues are known: four years, repeated."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import ceil, prod

import dask
import deflate
import h5py
import netCDF4
import numpy as np
import pandas as pd

from benchmarks import reference
from benchmarks.workloads import PACKING, VARIABLE, Workload, require_disk

STEPS, DISTINCT_STEPS = 10_000, 1461
START = "1981-01-01"
SEASONAL_KELVINS = 8


def _distinct(steps):
    """How many steps differ. The same share at any scale, so that a small run checks the repetition too."""
    return max(40, ceil(steps * DISTINCT_STEPS / STEPS))


def _latitudes(count):
    return np.linspace(90, -90, count)


class Archive(Workload):
    """A file for each month, with no land and a seasonal cycle, on a grid from pole to pole as in ERA5."""

    def make(self, folder):
        require_disk(folder, 2 * prod(self.shape))
        (path := folder / self.filename).mkdir()
        chunks = self._compressed_steps()
        days = pd.Series(range(self.shape[0]), pd.date_range(START, periods=self.shape[0]))
        for month, steps in days.groupby(days.index.strftime("%Y-%m")):
            self._define(path / f"{month}.nc", steps.values)
            with h5py.File(path / f"{month}.nc", "r+") as file:
                variable = file[VARIABLE]
                for index, step in enumerate(steps):
                    variable.id.write_direct_chunk((index, 0, 0), chunks[step % len(chunks)])
        return path

    def _compressed_steps(self):
        """Each distinct step as HDF5 stores it, so that it is compressed only once."""
        values = replace(self, shape=(_distinct(self.shape[0]), *self.shape[1:])).generate().data
        starts = np.cumsum([0, *values.chunks[0][:-1]])
        parts = map(dask.delayed(_compress), values.to_delayed().ravel(), starts)
        return [chunk for part in dask.compute(*parts) for chunk in part]

    def _define(self, path, days):
        coordinates = {
            "time": (days, f"days since {START}"),
            "lat": (_latitudes(self.shape[1]), "degrees_north"),
            "lon": (np.linspace(0, 360, self.shape[2], endpoint=False), "degrees_east"),
        }
        with netCDF4.Dataset(path, "w") as file:
            for name, (values, units) in coordinates.items():
                file.createDimension(name, len(values))
                file.createVariable(name, values.dtype, name)[:] = values
                file[name].units = units
            storage = {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": self.full_chunks}
            variable = file.createVariable(
                VARIABLE, "<i2", self.dims, fill_value=PACKING["_FillValue"], endian="little", **storage
            )
            variable.setncatts({name: PACKING[name] for name in ("scale_factor", "add_offset")})


def _compress(steps, start):
    amplitude = SEASONAL_KELVINS * np.sin(np.radians(_latitudes(steps.shape[1])), dtype="f4")[:, None]
    chunks = []
    for day, step in enumerate(steps, start):
        kelvins = step - amplitude * np.float32(np.cos(2 * np.pi * day / 365.25))
        packed = np.rint((kelvins - PACKING["add_offset"]) / PACKING["scale_factor"]).astype("<i2")
        chunks.append(zlib.compress(packed.view("u1").reshape(-1, 2).T.tobytes(), 1))
    return chunks


def _decode_file(path):
    with h5py.File(path) as file:
        variable = file[VARIABLE]
        places = [variable.id.get_chunk_info(index) for index in range(len(variable))]
        packed, values = (
            np.empty((prod(variable.shape[1:]), 2), "u1"),
            np.empty(prod(variable.shape[1:]), "f4"),
        )
    with path.open("rb", buffering=0) as stream:
        for place in places:
            raw = deflate.zlib_decompress(
                os.pread(stream.fileno(), place.size, place.byte_offset), packed.size
            )
            packed[:, 0], packed[:, 1] = np.frombuffer(raw, "u1").reshape(2, -1)
            np.multiply(packed.view("<i2").ravel(), PACKING["scale_factor"], out=values)
            values += PACKING["add_offset"]


def decode(job):
    """Read, inflate, unshuffle and unpack every step once, on all cores, and keep nothing."""

    def run():
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(_decode_file, sorted(job.path.iterdir())))

    return run


def eigenvalues(path, k):
    """The anomalies are R T, where T holds the distinct steps, and R repeats them less each month's mean."""
    files = sorted(path.iterdir())
    with netCDF4.Dataset(files[-1]) as file:
        steps, grid = int(file["time"][-1]) + 1, file[VARIABLE].shape[1:]
    tile, filled = np.empty((_distinct(steps), *grid), "i2"), 0
    while filled < len(tile):
        with netCDF4.Dataset(files.pop(0)) as file:
            file.set_auto_maskandscale(False)
            month = file[VARIABLE][: len(tile) - filled]
        tile[filled : filled + len(month)] = month
        filled += len(month)
    areas = np.cos(np.radians(_latitudes(grid[0])))
    gram = sum(area * reference.gram(tile[:, row], wide=True) for row, area in enumerate(areas))
    months = np.linalg.qr(pd.get_dummies(pd.date_range(START, periods=steps).month, dtype=float)).Q
    repeat = np.eye(len(tile))[np.arange(steps) % len(tile)]
    factor = np.linalg.qr(repeat - months @ (months.T @ repeat), mode="r")
    values = np.linalg.eigvalsh(factor @ gram @ factor.T)[::-1][:k]
    return values * float(PACKING["scale_factor"]) ** 2 / (steps - 1)


ARCHIVE = Archive((STEPS, 721, 1440), (1,), "files", "int16", land=0)
