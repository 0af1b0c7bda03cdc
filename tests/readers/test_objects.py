from types import SimpleNamespace

import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse
import xarray as xr
import zarr
from growth import growth_of
from numpy.testing import assert_array_equal
from reference import assert_within, eigenvalues

import streampca as sp
from streampca.readers import arrays, read
from streampca.readers.subset import take_along

MATRIX = np.arange(12.0).reshape(4, 3)


def test_a_plain_array_is_not_copied():
    source = read(MATRIX)
    assert source.fields[0].array is MATRIX
    assert (source.labels, source.sample_dims, source.kind) == (None, ("sample",), "array")
    assert read(source) is source
    assert read(np.ones((0, 2, 3))).fields[0].dims == ("sample", "feature_0", "feature_1")


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda a: a.astype(object),
        lambda a: a.astype(">f4"),
        lambda a: a.astype("f2"),
        scipy.sparse.coo_matrix,
        scipy.sparse.csc_array,
        lambda a: da.from_array(a, 2),
        lambda a: da.from_array(a, 2).map_blocks(scipy.sparse.csr_array),
        lambda a: zarr.array(a, chunks=(2, 2)),
    ],
)
def test_containers(convert, values):
    source = read(convert(MATRIX))
    assert values(source).dtype in (np.float32, np.float64)
    assert_array_equal(values(source), MATRIX)
    assert_array_equal(
        values(take_along(source, source.sample_dims[0], np.array([0, 1, 3]))), MATRIX[[0, 1, 3]]
    )


@pytest.mark.parametrize("kind", [scipy.sparse.coo_array, scipy.sparse.csr_matrix])
def test_sparse_dask_blocks_are_split_before_they_are_made_dense(kind, values, monkeypatch):
    monkeypatch.setattr(arrays, "DENSE_BLOCK_BYTES", 48)
    source = read(da.from_array(MATRIX, 3).map_blocks(kind))
    assert source.fields[0].chunk_sizes == ((2, 1, 1), (3,))
    assert_array_equal(values(source), MATRIX)


def test_masked_values_are_missing(values):
    masked = np.ma.masked_equal(MATRIX.astype(int), 4)
    for data in masked, da.ma.masked_equal(da.from_array(MATRIX, 2), 4):
        assert_array_equal(values(read(data)), np.where(MATRIX == 4, np.nan, MATRIX))
    assert masked.data[1, 1] == 4


def test_open_handles_report_their_files(tmp_path):
    np.save(tmp_path / "a.npy", MATRIX)
    assert read(np.load(tmp_path / "a.npy", mmap_mode="r")).paths == (str(tmp_path / "a.npy"),)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = MATRIX
        assert_array_equal(read(file["a"]).fields[0].array[:], MATRIX)
    with h5py.File(tmp_path / "a.h5") as file:
        source = read(file["a"])
        assert_array_equal(source.fields[0].array[:], MATRIX)
    assert source.paths == (str(tmp_path / "a.h5"),)
    assert source.local  # a handle cannot travel to a worker


@pytest.mark.parametrize(
    "data, message",
    [
        (np.ones(3), "Reshape your data"),
        ([], "Reshape your data"),
        (np.ones((12, 0)), r"0 feature\(s\) \(shape=\(12, 0\)\) while a minimum of 1 is required\."),
        (MATRIX + 1j, "Complex data not supported"),
        (xr.DataArray(MATRIX + 1j), "Complex data not supported"),
        (MATRIX.astype(str), "text"),
        (np.array([[1, "two"]], object), "text"),
        ([[1, 2], [3]], "differ in length"),
        (None, "cannot read a NoneType"),
        (xr.Dataset(), "no numeric data variable"),
    ],
)
def test_bad_input(data, message, values):
    with pytest.raises(sp.InputError, match=message):
        values(read(data))


def test_xarray_in_memory(cube):
    data = cube().transpose("lat", "time", "lon").assign(ice=lambda d: d.sst * 2).assign_attrs(title="t")
    before = data.copy(deep=True)
    source = read(data)
    assert ([f.name for f in source.fields], source.sample_dims) == (["sst", "ice"], ("time",))
    assert np.shares_memory(source.fields[0].array, data.sst.values)
    assert (source.kind, read(data.sst).kind) == ("dataset", "dataarray")
    xr.testing.assert_identical(data, before)


def test_feature_dims_decide_the_sample_dims(cube):
    field, options = cube().sst, {"dim": "time", "feature_dims": ("lat", "lon")}
    assert read(field[0], **options).sample_dims == ()
    assert read(field.expand_dims(member=2), **options).sample_dims == ("member", "time")
    assert read(field.rename(time="lead"), **options).sample_dims == ("lead",)
    assert read(field.values, "sst", **options).sample_dims == ("sample",)


@pytest.mark.parametrize("options", [{}, {"chunks": {"time": 2}}, {"mask_and_scale": False}])
def test_files_that_xarray_opened(cube, tmp_path, values, options):
    data = cube()
    data.sst[0, 0, :2] = [np.nan, 9.969209968386869e36]
    data.to_netcdf(tmp_path / "a.nc", encoding={"sst": {"_FillValue": -999}})
    with xr.open_dataset(tmp_path / "a.nc", **options) as opened:
        source = read(opened.sst)
        assert not isinstance(source.fields[0].array, np.ndarray)
        assert_array_equal(values(source), data.sst.where(data.sst < 1e30))
    assert source.paths == (str(tmp_path / "a.nc"),)


def test_every_file_behind_xarray_data_is_reported(cube, tmp_path):
    files = [str(tmp_path / f"{year}.nc") for year in (2000, 2001)]
    for year, file in enumerate(files, 2000):
        cube(start=str(year)).to_netcdf(file)
    with xr.open_mfdataset(files) as opened:
        assert sorted(read(opened.sst * 2).paths) == files
    cube().to_zarr(tmp_path / "a.zarr", consolidated=False)
    for chunks in None, {}:
        opened = xr.open_zarr(tmp_path / "a.zarr", consolidated=False, chunks=chunks)
        assert read(opened.sst[1:]).paths == (str(tmp_path / "a.zarr"),)


def test_an_opened_dataset_is_unwrapped(cube, tmp_path, values):
    for year in "2000", "2001":
        data = cube(start=year)
        data.sst.attrs["valid_max"] = 400
        data.to_netcdf(tmp_path / f"{year}.nc")
    direct, opened = read(tmp_path, duplicates="keep"), sp.open(tmp_path, duplicates="keep")
    assert dask.is_dask_collection(opened)
    assert_array_equal(opened.sst[::-5, 1], values(direct)[::-5, 1])
    for same in opened, opened.sst:
        source = read(same)
        assert not dask.is_dask_collection(source.fields[0].array)
        for name in "paths", "files", "options", "inputs":
            assert getattr(source, name) == getattr(direct, name) != ()
    changed = read(opened.sst.sel(time="2001") * 2)
    assert (changed.paths, changed.files) == (direct.paths, ())
    assert_array_equal(values(changed), 2 * cube().sst)
    opened.sst[0] = 0
    assert not values(read(opened))[0].any()


def test_worker_processes_can_read(cube, tmp_path):
    cube().to_netcdf(tmp_path / "a.nc", encoding={"sst": {"zlib": True}})
    assert_array_equal(
        sp.open(tmp_path / "a.nc").sst.compute(scheduler="processes", num_workers=1), cube().sst
    )


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.parametrize("kind", [">i2", "f4"])
def test_memory_maps_keep_their_changes(tmp_path, values, order, mode, kind):
    matrix = np.random.default_rng(0).integers(-99, 99, (300, 40)).astype(kind, order=order)
    np.save(tmp_path / "x.npy", matrix)
    mapped = np.load(tmp_path / "x.npy", mmap_mode=mode)
    if mode != "r":
        mapped[7] = matrix[7] = 5
    for key in (np.s_[:], np.s_[::-3, 5:], np.s_[7:8]):
        assert_array_equal(values(read(mapped[key])), matrix[key])
    assert_array_equal(mapped, matrix)


def test_a_memory_map_does_not_stay_resident(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((150_000, 256), np.float32))
    code = "sp.PCA(2, memory=memory).fit(np.load(path, mmap_mode='r'))"
    assert growth_of(code, str(tmp_path / "x.npy"), 80e6) < 80e6


def test_the_files_behind_a_dask_array_are_reported(tmp_path):
    zarr.save_array(tmp_path / "x.zarr", MATRIX)
    np.save(tmp_path / "x.npy", MATRIX)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = MATRIX
        for name, lazy in [
            ("x.zarr", da.from_zarr(tmp_path / "x.zarr")),
            ("x.h5", da.from_array(file["x"], 2)),
        ]:
            for data in (lazy, lazy[1:] * 2, xr.DataArray(lazy)):
                assert read(data).paths == (str(tmp_path / name),)
    with pytest.raises(sp.InputError, match="is also"):
        sp.PCA(1).fit(MATRIX).transform(
            da.from_zarr(tmp_path / "x.zarr"), out=tmp_path / "x.zarr", overwrite=True
        )
    assert_array_equal(zarr.load(tmp_path / "x.zarr"), MATRIX)


def test_xarray_keeps_few_of_many_files_open(tmp_path):
    data = xr.DataArray(np.random.default_rng(0).random((24, 5)), {"time": np.arange(24)}, ("time", "x"), "v")
    for start in range(0, 24, 2):
        data[start : start + 2].to_netcdf(tmp_path / f"{start:02}.nc")
    before, counts = xr.get_options()["file_cache_maxsize"], []

    def count_open(block):
        counts.append(len({f.path for f in psutil.Process().open_files() if str(tmp_path) in f.path}))
        return block

    with xr.open_mfdataset(sorted(tmp_path.iterdir())) as opened, dask.config.set(num_workers=2):
        lazy = xr.DataArray(opened.v.data.map_blocks(count_open, meta=np.empty((0, 0))))
        assert_within(sp.PCA(2, memory="100MB").fit(lazy), eigenvalues(data))
    assert max(counts) <= 4
    assert xr.get_options()["file_cache_maxsize"] == before


def test_tables_and_batches_that_would_be_misread_are_refused():
    with pytest.raises(sp.InputError, match="SimpleNamespace: pass a table of pandas"):
        read(SimpleNamespace(columns=["b", "a"]))
    with pytest.raises(sp.InputError, match=r"iter\(arrays\)"):
        read([MATRIX, MATRIX])


@pytest.mark.parametrize("text", [["21.5°C", "19°C"], ["12kg", "-3kg"], ["1.5D+03", "2.0D-01"]])
def test_numbers_with_a_unit_attached_are_not_taken_for_labels(text):
    with pytest.raises(sp.InputError, match=r"column 'c' .* not a plain number"):
        read(pd.DataFrame({"a": [1.0, 2.0], "c": text}))
    assert read(pd.DataFrame({"a": [1.0, 2.0], "c": ["1a", "1b"]})).n_features == 1


def test_a_name_that_index_and_columns_share_is_refused():
    columns = pd.MultiIndex.from_product([["a", "b"], [1]], names=["u", "v"])
    with pytest.raises(sp.InputError, match="both have the name 'u'"):
        read(pd.DataFrame(np.eye(2), pd.Index([3, 4], name="u"), columns))
