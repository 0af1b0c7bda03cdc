"""Our decoders take an xarray variable only where it is its files as they stand, and then change no bit."""

import os
import shutil
import sys

import dask
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from packaging.version import Version
from reference import assert_within, eigenvalues

import streampca as sp
from streampca.readers import mfdataset, read

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="open handles cannot be listed"),
    pytest.mark.filterwarnings("ignore:variable 'v' has multiple fill values"),
]
recent_xarray = pytest.mark.skipif(
    Version(xr.__version__) < Version("2026.9"), reason="older versions may name their arrays otherwise"
)
DIMS, SHAPE = ("time", "level", "lat", "lon"), (8, 2, 16, 20)
LAYOUTS = {
    "netcdf3": {"model": "NETCDF3_64BIT_OFFSET"},
    "records": {"model": "NETCDF3_CLASSIC", "unlimited": True},
    "contiguous": {},
    "deflated": {"zlib": True, "chunksizes": (8, 2, 16, 20)},
    "steps": {"zlib": True, "chunksizes": (1, 1, 7, 20), "unlimited": True},
}
SELECTIONS = {
    "all": lambda v: v,
    "box": lambda v: v.sel(lat=slice(3, 9), lon=slice(50, 500)),
    "level": lambda v: v.sel(level=500),
    "period": lambda v: v.sel(time=slice("2000-01-04", "2000-01-19")),
    "weekdays": lambda v: v.sel(time=v.time.dt.dayofweek < 5),
    "strided": lambda v: v.isel(lon=slice(None, None, 3)),
    "listed": lambda v: v.sel(lat=[2, 3, 4], lon=[0, 10, 70]),
    "in turn": lambda v: v.sel(lat=slice(3, 9)).sel(level=850).isel(time=slice(5, None)),
}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(mfdataset, "LEAST_BYTES", 0)


def write(path, number, seed=0, dtype="f4", attrs=(), model="NETCDF4", unlimited=False, steps=8, **layout):
    raw = np.random.default_rng([seed, number]).normal(2000, 300, SHAPE).astype(dtype)
    raw[:, :, 0, :2], raw[:, :, 4, 7] = -999, -888
    attrs = dict(attrs)
    with netCDF4.Dataset(path, "w", format=model) as root:
        for dim, values in zip(DIMS, (range(8), [500, 850], range(16), range(0, 200, 10)), strict=True):
            root.createDimension(dim, None if unlimited and dim == "time" else len(values))
            root.createVariable(dim, "f8", (dim,))[:] = values
        root["time"].units = f"days since 2000-01-{1 + 8 * number:02}"
        variable = root.createVariable("v", dtype, DIMS, fill_value=attrs.pop("_FillValue", None), **layout)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[:steps] = raw[:steps]
    return path


def archive(folder, **options):
    folder.mkdir(exist_ok=True)
    return [write(folder / f"{9 + number}.nc", number, **options) for number in range(3)]


def is_direct(data):
    """Which route is taken, once both have given the same."""
    source = read(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mfdataset, "LEAST_BYTES", np.inf)
        (expected,) = read(data).fields
    assert dask.is_dask_collection(expected.array)
    (field,) = source.fields
    for region in (np.s_[:,], np.s_[1:-1, 1:]):
        assert_array_equal(np.asarray(field.array[region]), np.asarray(expected.array[region]), strict=True)
    assert (field.dims, field.packed) == (expected.dims, expected.packed)
    return not source.from_dask


@st.composite
def codings(draw):
    dtype = np.dtype(draw(st.sampled_from(["f4", "f8", "i2", "i4"])))
    real = draw(st.sampled_from([np.float32, np.float64]))
    attrs = {
        "_FillValue": dtype.type(-999),
        "missing_value": dtype.type(-888),
        "valid_range": np.array([0, 2600], dtype),
        "scale_factor": real(0.013),
        "add_offset": real(273.15),
    }
    chosen = {name: attrs[name] for name in draw(st.sets(st.sampled_from(sorted(attrs))))}
    if "scale_factor" in chosen and dtype in ("f8", "i4"):  # xarray would round the stored numbers
        chosen["scale_factor"] = np.float64(0.013)
        chosen |= {"add_offset": np.float64(1)} if "add_offset" in chosen else {}
    elif dtype == "f8":
        chosen.pop("add_offset", None)
    return {"dtype": dtype, "attrs": chosen}


@recent_xarray
@settings(max_examples=60, deadline=None, derandomize=True)
@given(codings(), st.sampled_from(sorted(LAYOUTS)), st.sampled_from(sorted(SELECTIONS)))
def test_both_routes_give_the_same_bits(tmp_path_factory, coding, layout, selection):
    paths = archive(tmp_path_factory.mktemp("files"), **coding, **LAYOUTS[layout])
    with xr.open_mfdataset(paths) as opened:
        assert is_direct(SELECTIONS[selection](opened.v))


@recent_xarray
@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_selection_is_fitted_and_scored(tmp_path, selection):
    archive(tmp_path, **LAYOUTS["steps"])
    with xr.open_mfdataset(f"{tmp_path}/*.nc") as opened:
        data = SELECTIONS[selection](opened.v)
        assert is_direct(data)
        pca = sp.PCA(3).fit(data)
        assert_within(pca, eigenvalues(data.values.reshape(len(data), -1)))
        xr.testing.assert_allclose(pca.transform(data), pca.transform(data.compute()), atol=1e-2)


@recent_xarray
def test_ordinary_ways_to_open_are_known(tmp_path, monkeypatch):
    paths = archive(tmp_path)
    monkeypatch.chdir(tmp_path)
    for path, chunks in [(paths[0], {}), ("9.nc", "auto"), (str(paths[1]), {"time": 3})]:
        with xr.open_dataset(path, chunks=chunks) as opened:
            assert is_direct(opened)
    with xr.open_mfdataset("*.nc", engine="netcdf4") as opened:
        assert is_direct(opened.rename(v="w", lat="y"))


@recent_xarray
def test_each_file_keeps_its_packing_and_the_object_its_attributes(tmp_path):
    scales = ({"scale_factor": np.float32(1 + n), "_FillValue": -999} for n in range(3))
    paths = [write(tmp_path / f"{n}.nc", n, dtype="i2", attrs=attrs) for n, attrs in enumerate(scales)]
    with xr.open_mfdataset(paths) as opened:
        opened.v.attrs["valid_min"] = 1900.0
        assert is_direct(opened.v)


def edited(v):
    v[3, 0] = 7
    return v


def added_to(v):
    v += 1
    return v


def given_other_data(v):
    v.data = v.data[::-1]
    return v


@pytest.mark.parametrize(
    "change",
    [
        edited,
        added_to,
        given_other_data,
        lambda v: v.where(v > 1800),
        lambda v: (v * 2).sel(lat=slice(3, 9)),
        lambda v: v.roll(lon=3),
        lambda v: v.shift(time=1),
        lambda v: v.persist(),
        lambda v: v.chunk(time=5),
        lambda v: v.transpose("time", "lon", "lat", "level"),
        lambda v: v.isel(lat=slice(None, None, -1)),
        lambda v: v.isel(lat=slice(3, 9)).assign_coords(lat=np.arange(6.0)),
        lambda v: v.isel(level=1).assign_coords(level=500.0),
        lambda v: v.isel(time=slice(8, 16)).assign_coords(time=pd.date_range("2000", periods=8)),
        lambda v: v.isel(lat=slice(3, 9)).drop_vars("lat"),
        lambda v: v.isel(lat=slice(3, 9)).assign_coords(lat=list("abcdef")),
    ],
)
def test_a_changed_object_is_read_through_itself(tmp_path, change):
    with xr.open_mfdataset(archive(tmp_path)) as opened:
        assert not is_direct(change(opened.v))


@pytest.mark.parametrize(
    "options",
    [
        {"drop_variables": "level"},
        {"mask_and_scale": False},
        {"decode_cf": False, "combine": "nested", "concat_dim": "time"},
        {"preprocess": lambda each: each.roll(lat=1)},
        {"preprocess": lambda each: each.isel(time=slice(4))},
        {"preprocess": lambda each: each.assign(v=each.v.fillna(0))},
    ],
)
def test_options_are_left_to_xarray(tmp_path, options):
    paths = archive(tmp_path, dtype="i2", attrs={"scale_factor": 0.5, "_FillValue": -999})
    with xr.open_mfdataset(paths, **options) as opened:
        assert not is_direct(opened.v)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 1, 1)])
def test_reordered_or_repeated_files_are_left_to_xarray(tmp_path, order):
    paths = archive(tmp_path)
    with xr.open_mfdataset([paths[i] for i in order], combine="nested", concat_dim="time") as opened:
        assert not is_direct(opened.v)


def test_a_group_is_not_taken_for_the_root(tmp_path):
    path = write(tmp_path / "a.nc", 0)
    (xr.load_dataset(path) + 1).to_netcdf(path, "a", group="other")
    with xr.open_dataset(path, group="other", chunks={}) as opened:
        assert not is_direct(opened.v)


def test_unsigned_integers_are_left_to_xarray(tmp_path):
    with xr.open_mfdataset(archive(tmp_path, dtype="i2", attrs={"_Unsigned": "true"})) as opened:
        assert not is_direct(opened.v)


def test_a_variable_that_lags_its_unlimited_dimension_is_left_to_xarray(tmp_path):
    paths = archive(tmp_path, unlimited=True)
    write(paths[0], 0, unlimited=True, steps=6)
    with xr.open_mfdataset(paths) as opened:
        assert not is_direct(opened.v)
        assert not is_direct(opened.v.isel(time=slice(4, 12)))


def test_padding_that_a_selection_hides_is_noticed(tmp_path):
    paths = [tmp_path / "a.nc", tmp_path / "b.nc"]
    for number, path in enumerate(paths):
        with netCDF4.Dataset(path, "w") as root:
            root.createDimension("time", None)
            root.createDimension("x", 3)
            steps = np.arange(6.0) + 6 * number
            root.createVariable("time", "f8", ("time",))[:] = steps
            root.createVariable("v", "f8", ("time", "x"))[:] = np.outer(steps, [1, 2, 3])
            root.createVariable("longer", "f8", ("time",))[:] = np.arange(8 - 2 * number)
    with xr.open_mfdataset(paths, combine="nested", concat_dim="time") as opened:
        assert not is_direct(opened.v[8:11].assign_coords(time=[8.0, 9, 10]))


@pytest.mark.parametrize("same_time", [False, True])
@pytest.mark.parametrize("put", [os.replace, shutil.copyfile])
def test_a_file_that_was_replaced_or_rewritten_is_left_to_xarray(tmp_path, put, same_time):
    paths, other = archive(tmp_path / "a"), write(tmp_path / "other.nc", 1, seed=1)
    with xr.open_mfdataset(paths) as opened:
        before = paths[1].stat()
        put(other, paths[1])
        if same_time:
            os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
        assert not is_direct(opened.v)


@recent_xarray
def test_a_folder_swapped_for_one_with_equal_times_is_left_to_xarray(tmp_path, monkeypatch):
    for path in (*archive(tmp_path / "a"), *archive(tmp_path / "b", seed=1)):
        os.utime(path, (1e9, 1e9))
    monkeypatch.setattr(mfdataset.psutil.Process, "create_time", lambda _: np.inf)  # as if unpacked long ago
    with xr.open_mfdataset(f"{tmp_path}/a/*.nc") as opened:
        assert is_direct(opened.v)
        os.rename(tmp_path / "a", tmp_path / "old")
        os.rename(tmp_path / "b", tmp_path / "a")
        assert not is_direct(opened.v)


def test_a_file_that_is_open_for_writing_is_left_to_xarray(tmp_path):
    paths = archive(tmp_path)
    with xr.open_mfdataset(paths) as opened, open(paths[0], "r+b"):
        assert not is_direct(opened.v)


@recent_xarray
def test_the_files_are_still_guarded(tmp_path):
    paths = archive(tmp_path)
    with xr.open_mfdataset(paths) as opened:
        pca, source = sp.PCA(2).fit(opened.v), read(opened.v)
        assert not source.from_dask
        with pytest.raises(sp.InputError, match="is also"):
            pca.transform(opened.v, out=paths[2], overwrite=True)
        os.replace(write(tmp_path / "other.nc", 1, seed=1), paths[1])
        with pytest.raises(sp.InputError, match="has changed"):
            sp.PCA(2).fit(source)


@pytest.mark.parametrize("least", [0, np.inf])
def test_wide_data_in_steps_is_read_once(tmp_path, monkeypatch, least):
    monkeypatch.setattr(mfdataset, "LEAST_BYTES", least)
    values = np.random.default_rng(0).random((60, 100, 200), "f4")
    xr.DataArray(values, dims=("time", "y", "x"), name="v").to_netcdf(
        tmp_path / "a.nc", encoding={"v": {"chunksizes": (1, 100, 200)}}
    )
    with xr.open_dataset(tmp_path / "a.nc", chunks={}) as opened, dask.config.set(num_workers=2):
        assert sp.PCA(3).fit(opened.v).report_.passes == 1


@recent_xarray
def test_a_log_of_the_same_moment_is_no_sign_of_a_swap(tmp_path):
    paths = archive(tmp_path)
    with open(tmp_path / "job.log", "w") as log, xr.open_mfdataset(paths) as opened:
        os.utime(log.name, ns=(0, paths[0].stat().st_mtime_ns))
        assert is_direct(opened.v)
