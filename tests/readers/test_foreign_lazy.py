"""Lazy arrays that xarray and Dask made give their own values, however they are read."""

import pickle
from functools import partial

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from xarray.backends.netCDF4_ import NetCDF4ArrayWrapper

import streampca as sp
from streampca.graph import Resources
from streampca.readers import read
from streampca.solvers.identity import data_identity

PACKING = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -999}
SHAPE = (12, 3, 6, 8)


def field():
    data = np.random.default_rng(0).normal(size=SHAPE).astype("f4")
    data[:, :, :2, :3] = np.nan
    return xr.DataArray(data, {"time": np.arange(12)}, ("time", "lev", "y", "x"), "v")


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("archives"), field()
    for kind, extra in {"float": {}, "packed": PACKING}.items():
        for start in range(0, 12, 4):
            encoding = {"v": {"zlib": True, "chunksizes": (2, 3, 3, 8), **extra}}
            data[start : start + 4].to_netcdf(folder / f"{kind}-{start}.nc", encoding=encoding)
        encoding = {"v": {"chunks": (5, 2, 2, 3), **extra}}
        data.to_zarr(folder / f"{kind}.zarr", encoding=encoding, consolidated=False)
    return folder


def opened(folder, kind, how):
    files = sorted(folder.glob(f"{kind}-*.nc"))
    if how == "zarr":
        return xr.open_zarr(folder / f"{kind}.zarr", consolidated=False).v
    if how == "ours":
        return sp.open(files).v
    return xr.open_mfdataset(files, chunks={"time": 1, "x": 5} if how == "finer" else None).v


def runs(size):
    return st.integers(0, size - 1).flatmap(
        lambda low: st.builds(slice, st.just(low), st.integers(low + 1, size))
    )


@pytest.mark.filterwarnings("ignore:The specified chunks")
@settings(deadline=None, derandomize=True, max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    kind=st.sampled_from(["float", "packed"]),
    how=st.sampled_from(["files", "finer", "zarr", "ours"]),
    key=st.tuples(runs(12), runs(3) | st.integers(-3, 2), runs(6) | st.integers(0, 5), runs(8)),
    then=st.sampled_from(["", "slice", "join", "join across", "stride", "pick", "add", "turn"]),
    scratch=st.sampled_from([16, 1 << 20]),
)
def test_selections_give_what_dask_would(archives, values, kind, how, key, then, scratch):
    lazy = opened(archives, kind, how)[key]
    lazy = {
        "": lambda: lazy,
        "slice": lambda: lazy[len(lazy) // 2 :],
        "join": lambda: xr.concat([lazy[-1:], lazy], "time"),
        "join across": lambda: xr.concat([lazy, lazy[..., :1]], "x"),
        "stride": lambda: lazy[::-2],
        "pick": lambda: lazy[..., [-1, 0]],
        "add": lambda: lazy + 1,
        "turn": lambda: lazy.transpose("time", "x", ...),
    }[then]()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streampca.readers.tracing.SCRATCH_BYTES", scratch)
        source = read(lazy, duplicates="keep")
        assert_array_equal(values(source), lazy.values)
        assert values(source).dtype == lazy.dtype
    if then in ("", "slice", "join", "join across"):
        assert not source.from_dask or then == "join across"
        assert_array_equal(pickle.loads(pickle.dumps(source.fields[0].array))[...], lazy.values)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_only_an_unchanged_store_is_read_without_its_graph(tmp_path, values, zarr_format):
    matrix = np.random.default_rng(0).normal(size=(12, 6)).astype("f4")
    matrix[:4, :3] = np.nan  # a chunk that is never written
    data, path = xr.Dataset(dict.fromkeys("ab", (("t", "x"), matrix))), tmp_path / "x.zarr"
    encoding = {"a": {"chunks": (4, 3)}, "b": PACKING}
    data.to_zarr(path, encoding=encoding, zarr_format=zarr_format, consolidated=False)
    whole, edited = (xr.open_zarr(path, consolidated=False, chunks=chunks) for chunks in ({}, None))
    plain, reversed_first = whole.a, edited.a[::-1].chunk()
    edited.a[5, 5] = 7
    for lazy, direct in [
        (plain, True),
        (da.from_zarr(path, "a"), True),
        (reversed_first, True),
        (whole.b, True),
        (plain + 1, False),
        (plain[::-1], False),
        (edited.a.chunk(), False),
    ]:
        assert read(lazy).from_dask != direct
        assert_array_equal(values(read(lazy)), np.asarray(lazy))


@pytest.fixture
def library_reads(monkeypatch):
    """The boxes of `v` that the NetCDF library has read."""
    keys, original = [], NetCDF4ArrayWrapper.__getitem__

    def counted(self, key):
        keys.extend([key] * (self.variable_name == "v"))
        return original(self, key)

    monkeypatch.setattr(NetCDF4ArrayWrapper, "__getitem__", counted)
    return keys


@pytest.mark.parametrize("packing", [{}, PACKING])
@pytest.mark.parametrize("chunks", [None, {}])
def test_deflated_chunks_are_decoded_outside_the_library(tmp_path, values, library_reads, packing, chunks):
    field().to_netcdf(
        tmp_path / "x.nc", encoding={"v": {"zlib": True, "chunksizes": (4, 3, 3, 8), **packing}}
    )
    lazy = xr.open_dataarray(tmp_path / "x.nc", chunks=chunks, cache=False)
    for data in (lazy, lazy[:, 0, :1, :2], lazy.chunk() * 2):
        got = values(read(data))
        assert not library_reads
        assert_array_equal(got, data.values)
        library_reads.clear()


def test_many_thin_slices_of_one_chunk_use_the_library_cache(tmp_path, values, library_reads):
    field().to_netcdf(tmp_path / "x.nc", encoding={"v": {"zlib": True, "chunksizes": SHAPE}})
    with pytest.warns(UserWarning, match="chunks"):
        thin = xr.open_dataarray(tmp_path / "x.nc", chunks={"time": 1})
    assert_array_equal(values(read(thin + 0)), field())
    assert len(library_reads) == 11


def test_a_file_that_is_open_for_writing_gives_its_unsaved_values(tmp_path, values):
    field().to_netcdf(tmp_path / "x.nc", encoding={"v": {"zlib": True}})
    with netCDF4.Dataset(tmp_path / "x.nc", "r+") as file:
        file["v"][:] = 5
        lazy = xr.open_dataarray(xr.backends.NetCDF4DataStore(file), chunks={})
        assert (values(read(lazy)) == 5).all()


def test_a_deleted_file_is_read_through_the_handle_that_xarray_holds(tmp_path, values):
    field().to_netcdf(tmp_path / "x.nc", encoding={"v": {"zlib": True}})
    lazy = xr.open_dataarray(tmp_path / "x.nc", chunks={})
    (tmp_path / "x.nc").unlink()
    assert_array_equal(values(read(lazy)), field())


@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("chunks", [None, {}])
def test_a_replaced_file_gives_the_values_that_were_opened(tmp_path, values, chunks, kept, reopened):
    for name, data in (("x.nc", field()), ("new.nc", field() + 1)):
        data.to_netcdf(tmp_path / name, encoding={"v": {"zlib": True}})
    lazy = xr.open_dataarray(tmp_path / "x.nc", chunks=chunks, cache=False)
    if kept:
        (tmp_path / "x.nc").rename(tmp_path / "old.nc")
    (tmp_path / "new.nc").replace(tmp_path / "x.nc")
    if reopened:
        newer = xr.open_dataarray(tmp_path / "x.nc", chunks=chunks, cache=False)
        assert_array_equal(values(read(newer)), newer.values)
    assert_array_equal(values(read(lazy)), field())


def test_a_file_may_go_between_two_reads_but_a_store_may_not(tmp_path, values):
    field().to_netcdf(tmp_path / "x.nc", encoding={"v": {"zlib": True}})
    field().to_zarr(tmp_path / "x.zarr", consolidated=False)
    file = read(xr.open_dataarray(tmp_path / "x.nc", chunks={})[1:])
    store = read(xr.open_zarr(tmp_path / "x.zarr", consolidated=False).v[1:])
    assert_array_equal(values(file), values(store))
    (tmp_path / "x.nc").unlink()
    (tmp_path / "x.zarr").rename(tmp_path / "moved.zarr")
    assert_array_equal(values(file), field()[1:])
    with pytest.raises(sp.InputError, match="no longer there"):
        values(store)


def test_groups_byte_orders_and_short_records(tmp_path, values):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        for group, offset in ((file, 0), (file.createGroup("g"), 100)):
            group.createDimension("time", None)
            group.createDimension("x", 4)
            for name, dtype, rows in (("v", "<f4", 6), ("big", ">f4", 6), ("short", "<f4", 3)):
                endian = "big" if dtype[0] == ">" else "little"
                made = group.createVariable(
                    name, dtype, ("time", "x"), zlib=True, endian=endian, fill_value=-1
                )
                made[:rows] = offset + np.arange(4 * rows).reshape(rows, 4)
    with h5py.File(tmp_path / "x.nc") as file:
        assert file["short"].shape == (3, 4)
    for group in (None, "g"):
        for lazy in xr.open_dataset(tmp_path / "x.nc", group=group, chunks={}).values():
            assert_array_equal(values(read(lazy)), lazy.values)


def test_packed_files_behind_a_graph_are_reported(archives):
    lazy = opened(archives, "packed", "files") * 2
    lazy.encoding = {}
    assert sorted(read(lazy).paths) == sorted(map(str, archives.glob("packed-*.nc")))


def test_a_checkpoint_tells_selections_apart(tmp_path):
    xr.zeros_like(field()).to_netcdf(tmp_path / "x.nc", encoding={"v": {"zlib": True}})

    def identity(opener, level):
        return data_identity(read(opener(tmp_path / "x.nc").v[:, level]), Resources.detect(None, False))

    opener = partial(xr.open_dataset, chunks={})
    assert identity(opener, 0) == identity(opener, 0) != identity(opener, 1)
    with pytest.raises(sp.InputError, match="could not know this data again"):
        identity(sp.open, 0)


def test_a_remote_store_is_read_ahead(archives, values):
    field().to_zarr(url := "memory://foreign/x.zarr", mode="w", consolidated=False)
    source = read(xr.open_zarr(url, consolidated=False).v[2:])
    assert source.fields[0].array.remote
    assert_array_equal(values(source), field()[2:])
    assert not read(opened(archives, "float", "zarr")[2:]).fields[0].array.remote
