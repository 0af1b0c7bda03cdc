"""Synthetic data, written once in the layouts that people keep it in."""

import shutil
import tempfile
from dataclasses import KW_ONLY, dataclass, fields, replace
from math import ceil, prod
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import xarray as xr
from zarr.codecs import BloscCodec, ZstdCodec

NOISE = 0.5
VARIABLE = "x"
PACKING = {"scale_factor": np.float32(0.002), "add_offset": np.float32(285), "_FillValue": -32768}


@dataclass(frozen=True)
class Workload:
    """A signal of low rank whose eigenvalues fall as a power of their number, plus white noise.

    Attributes:
        shape: (sample, feature), or (time, lat, lon) for a monthly field around 285 K.
        chunks: the stored chunks; trailing axes that are left out are whole.
        format: a key of `WRITERS`.
        dtype: as stored; an integer type is packed with a scale and an offset.
        rank, decay: the signal has `rank` eigenvalues, which fall as 1 / i**decay.
        level: of compression, in place of the format's usual one.
        land: the share of a field's cells that are missing.
    """

    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    format: str = "zarr"
    dtype: str = "float32"
    _: KW_ONLY
    rank: int = 200
    decay: float = 1
    level: int | None = None
    land: float = 0.3

    @property
    def dims(self):
        return ("sample", "feature") if len(self.shape) == 2 else ("time", "lat", "lon")

    @property
    def full_chunks(self):
        return (*self.chunks, *self.shape[len(self.chunks) :])

    @property
    def filename(self):
        shape, chunks = ("x".join(map(str, sizes)) for sizes in (self.shape, self.chunks))
        unusual = "".join(
            f"-{option.name}{getattr(self, option.name)}"
            for option in fields(Workload)
            if option.kw_only and getattr(self, option.name) != option.default
        )
        return f"{shape}-by-{chunks}{unusual}-{self.dtype}.{self.format}"

    def scaled(self, scale):
        """About `scale` times the values. Only long sides shrink, so that tall data stays tall."""
        floors = [min(size, 64) for size in self.shape]
        long = [size >= max(self.shape) / 10 for size in self.shape]
        factor = scale ** (1 / sum(long))
        shape = tuple(
            max(floor, round(size * factor)) if shrinks else size
            for size, floor, shrinks in zip(self.shape, floors, long, strict=True)
        )
        return replace(self, shape=shape, chunks=tuple(map(min, self.chunks, shape)))

    def make(self, folder):
        """The path of the data, which is written unless it is there."""
        path = Path(folder) / self.filename
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="unfinished-", dir=path.parent) as unfinished:
                WRITERS[self.format](self.generate(), Path(unfinished, path.name), self)
                Path(unfinished, path.name).rename(path)
        return path

    def generate(self):
        p = prod(self.shape[1:])
        dtype = np.dtype("float64" if self.dtype == "float64" else "float32")
        rng = np.random.default_rng(0)
        basis = rng.standard_normal((min(self.rank, p), p), dtype)
        basis = np.linalg.inv(np.linalg.cholesky(basis @ basis.T)) @ basis
        basis *= np.sqrt(p / np.arange(1, len(basis) + 1, dtype=dtype) ** self.decay)[:, None]
        mean, coords = rng.standard_normal(p, dtype), {}
        if len(self.shape) == 3:
            mean, coords = _surface(self.shape, dtype, self.land)

        def block(block_info):
            start, stop = block_info[None]["array-location"][0]
            rng = np.random.default_rng([1, start])
            values = rng.standard_normal((stop - start, p), dtype)
            values *= NOISE
            values += rng.standard_normal((stop - start, len(basis)), dtype) @ basis
            values += mean
            return values.reshape(-1, *self.shape[1:])

        rows = da.core.normalize_chunks((ceil(2**23 / p), *self.shape[1:]), self.shape)
        values = da.map_blocks(
            block, chunks=rows, meta=np.empty((0,) * len(self.shape), dtype), name="signal"
        )
        return xr.DataArray(values, coords, self.dims, VARIABLE)


@dataclass(frozen=True)
class Flawed(Workload):
    """Five modes, each on a fifth of the features, with "noise", noise and "gaps", or "spikes" alone."""

    flaw: str = "noise"

    @property
    def filename(self):
        return f"{self.flaw}-{super().filename}"

    def generate(self):
        n, p, rng = self.shape[0], prod(self.shape[1:]), np.random.default_rng(0)
        patterns = rng.standard_normal((5, p)) * (rng.random((5, p)) < 0.2) / np.arange(1, 6)[:, None] ** 0.5
        values = rng.standard_normal((n, 5)) @ patterns
        if self.flaw == "spikes":
            values += rng.choice([-10, 0, 10], (n, p), p=[0.025, 0.95, 0.025])
        else:
            values += rng.normal(0, NOISE, (n, p))
        if self.flaw == "gaps":  # The first sample stays whole, as it tells the peers where the land is.
            values[1:][rng.random((n - 1, p)) < 0.3] = np.nan
        surface, coords = _surface(self.shape, self.dtype, self.land) if len(self.shape) == 3 else (0, {})
        values = np.where(np.isnan(surface), np.nan, values)
        return xr.DataArray(values.reshape(self.shape), coords, self.dims, VARIABLE)


def require_disk(folder, size):
    if shutil.disk_usage(folder).free < size:
        raise OSError(f"{folder} needs {size / 1e9:.0f} GB free: choose another --data")


def _surface(shape, dtype, land):
    """The mean temperature with NaN on continents, and the coordinates of a global monthly grid."""
    lat = (np.arange(shape[1]) + 0.5) * 180 / shape[1] - 90
    lon = (np.arange(shape[2]) + 0.5) * 360 / shape[2]
    y, x = np.meshgrid(np.radians(lat), np.radians(lon), indexing="ij")
    height = np.sin(3 * x + 1) * np.cos(2 * y) + 0.6 * np.sin(5 * x + 4 * y) + 0.3 * np.cos(11 * x - 7 * y)
    mean = np.where(height > np.quantile(height, 1 - land), np.nan, 285 + 12 * np.cos(2 * y))
    coords = {
        "time": pd.date_range("1850-01-01", periods=shape[0], freq="MS", unit="s"),
        "lat": ("lat", lat, {"units": "degrees_north", "standard_name": "latitude"}),
        "lon": ("lon", lon, {"units": "degrees_east", "standard_name": "longitude"}),
    }
    return mean.ravel().astype(dtype), coords


def _encoding(workload, **storage):
    return {VARIABLE: {"dtype": workload.dtype, **(PACKING if workload.dtype == "int16" else {}), **storage}}


def _write_zarr(data, path, workload, **storage):
    if workload.level is not None:
        storage.setdefault("compressors", [ZstdCodec(level=workload.level)])
    unit = storage.get("shards", workload.full_chunks)
    encoding = _encoding(workload, chunks=workload.full_chunks, **storage)
    data.chunk(dict(zip(data.dims, unit, strict=True))).to_zarr(path, encoding=encoding, consolidated=False)


def _write_blosc(data, path, workload):
    codec = BloscCodec(cname="lz4", clevel=workload.level or 5, shuffle="shuffle")
    _write_zarr(data, path, workload, compressors=[codec])


def _write_shards(data, path, workload):
    rows, *rest = workload.full_chunks
    _write_zarr(data, path, workload, shards=(32 * rows, *rest))


def _write_netcdf(data, path, workload):
    level = workload.level or 1
    encoding = _encoding(workload, chunksizes=workload.full_chunks, zlib=True, shuffle=True, complevel=level)
    data.to_netcdf(path, engine="netcdf4", encoding=encoding)


def _slabs(data, workload):
    data, rows = data.compute(), workload.chunks[0]
    return (data[start : start + rows] for start in range(0, len(data), rows))


def _write_files(data, path, workload):
    path.mkdir()
    for index, slab in enumerate(_slabs(data, workload)):
        _write_netcdf(slab, path / f"{index:05}.nc", replace(workload, chunks=(1,)))


def _write_npy(data, path, workload):
    if workload.dtype == "uint8":  # Like the pixels of images.
        data = (16 * data + 128).round().clip(0, 255).astype("uint8")
    np.save(path, data.values)


def _write_parquet(data, path, workload):
    kind = pa.list_(pa.from_numpy_dtype(data.dtype), data.shape[1])
    with pq.ParquetWriter(path, pa.schema({VARIABLE: kind}), use_dictionary=False) as writer:
        for slab in _slabs(data, workload):
            writer.write(
                pa.table({VARIABLE: pa.FixedSizeListArray.from_arrays(slab.values.ravel(), type=kind)})
            )


def _write_csv(data, path, workload):
    pyarrow.csv.write_csv(pa.table(data.to_pandas().add_prefix("c").round(4)), path)


WRITERS = {
    "zarr": _write_zarr,
    "blosc.zarr": _write_blosc,
    "sharded.zarr": _write_shards,
    "nc": _write_netcdf,
    "files": _write_files,
    "npy": _write_npy,
    "csv": _write_csv,
    "parquet": _write_parquet,
}

TALL = Workload((1_000_000, 512), (20_000,))
WIDE_ZARR = Workload((1800, 360, 720), (30,))
WIDE_NETCDF = Workload((1800, 360, 720), (1,), "nc")
SQUARE = Workload((24_000, 20_000), (800,))
DAILY = Workload((2000, 720, 1440), (1,), "blosc.zarr")
