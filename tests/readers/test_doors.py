"""The same stored numbers give the same values, however they reach a model."""

from contextlib import ExitStack
from dataclasses import dataclass

import dask
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_within, eigenvalues

import streampca as sp
from streampca.readers import read

SHAPE, DIMS = (24, 3, 4), ("time", "y", "x")
DEFAULT_FILL = netCDF4.default_fillvals
pytestmark = pytest.mark.filterwarnings("ignore:variable 'v' has multiple fill values")


@dataclass
class Stored:
    """Numbers as a file holds them, and the values that they stand for by the CF conventions."""

    raw: np.ndarray
    attrs: dict
    values: np.ndarray


@st.composite
def stored_numbers(draw, netcdf):
    random = np.random.default_rng(draw(st.integers(0, 99)))
    dtype = np.dtype(draw(st.sampled_from(["f4", "f8", "i2", "i4"])))
    raw = (2000 + random.normal(size=SHAPE) * np.linspace(300, 50, 12).reshape(3, 4)).astype(dtype)
    attrs = {}
    if dtype.kind == "i" and draw(st.booleans()):
        kind = draw(st.sampled_from([np.float32, np.float64]))
        attrs |= {"scale_factor": kind(draw(st.sampled_from([0.25, -0.5, 0.01]))), "add_offset": kind(100)}
    values = raw * float(attrs.get("scale_factor", 1)) + float(attrs.get("add_offset", 0))
    values = values.astype(float)
    marks = draw(st.sets(st.sampled_from(["_FillValue", "missing_value", "valid_range", "default"])))
    if dtype.kind == "i" and (not netcdf or "_FillValue" in marks):
        marks -= {"default"}
    places = [np.s_[:, 0, :2], np.s_[5], np.s_[:, 2, 3], np.s_[-2:]]
    for mark, place in zip(sorted(marks), draw(st.permutations(places)), strict=False):
        number = {"_FillValue": -999, "missing_value": -888, "valid_range": 30_000}.get(mark)
        raw[place], values[place] = number or DEFAULT_FILL[dtype.str[1:]], np.nan
        if number:
            attrs[mark] = np.array([0, 4000], dtype) if mark == "valid_range" else dtype.type(number)
    return Stored(raw, attrs, values)


def write_netcdf(path, stored, model="NETCDF4", steps=slice(None), **layout):
    raw, attrs = stored.raw[steps], dict(stored.attrs)
    with netCDF4.Dataset(path, "w", format=model) as file:
        for dim, size in zip(DIMS, raw.shape, strict=True):
            file.createDimension(dim, size)
        file.createVariable("time", "i4", "time")[:] = np.arange(SHAPE[0])[steps]
        variable = file.createVariable(
            "v", raw.dtype, DIMS, fill_value=attrs.pop("_FillValue", None), **layout
        )
        variable.setncatts(attrs)
        variable.set_auto_maskandscale(False)
        variable[:] = raw
    return path


def write_zarr(path, stored, version, chunks, sharded):
    encoding = {"chunks": chunks} | ({"shards": tuple(2 * n for n in chunks)} if sharded else {})
    attrs = {name: np.asarray(value).tolist() for name, value in stored.attrs.items()}
    data = xr.Dataset({"v": (DIMS, stored.raw, attrs)}, {"time": np.arange(SHAPE[0])})
    data.to_zarr(path, zarr_format=version, consolidated=False, encoding={"v": encoding})
    return path


def xarray_doors(opened, stored):
    """`opened` takes the options of `open_dataset`."""
    yield "lazily indexed", opened().v
    yield "Dask", opened(chunks={"time": 7}).v
    yield "loaded", opened().load().v
    yield "undecoded", opened(mask_and_scale=False).v
    yield "undecoded Dask", opened(mask_and_scale=False, chunks={}).v
    yield "turned", opened(chunks={}).v.transpose(..., "time")
    yield "through sp.open", sp.open(opened().v).v
    if stored.raw.dtype.kind == "f":  # arithmetic on unpacked integers loses what they were
        for chunks in None, {}:
            lazy = opened(chunks=chunks).v
            yield "where", lazy.where(lazy.time >= 0)
            yield "astype", lazy.astype("f8")
            yield "arithmetic", lazy.astype("f8") - 10_000 + 10_000
        if "valid_range" not in stored.attrs:
            yield "values", opened().v.values


@pytest.mark.filterwarnings("ignore:The specified chunks")
@settings(max_examples=30)
@given(
    data=st.data(),
    kind=st.sampled_from(["NETCDF3_CLASSIC", "NETCDF4", "files", "zarr2", "zarr3", "sharded"]),
    chunks=st.tuples(st.sampled_from([1, 5, 24]), st.integers(1, 3), st.integers(2, 4)),
    filters=st.fixed_dictionaries(dict.fromkeys(["zlib", "shuffle", "fletcher32"], st.booleans())),
)
def test_every_door_gives_one_answer(tmp_path_factory, data, kind, chunks, filters):
    path = tmp_path_factory.mktemp("doors") / "a"
    netcdf = kind.startswith(("NETCDF", "files"))
    stored = data.draw(stored_numbers(netcdf))
    with ExitStack() as stack:

        def opener(function, source, **fixed):
            return lambda **options: stack.enter_context(function(source, **fixed, **options))

        if kind == "files":
            path = [write_netcdf(f"{path}{i}.nc", stored, steps=slice(i, i + 12), **filters) for i in (0, 12)]
            doors = list(xarray_doors(opener(xr.open_mfdataset, path), stored))
        elif netcdf:
            write_netcdf(
                path, stored, kind, **({"chunksizes": chunks, **filters} if kind == "NETCDF4" else {})
            )
            doors = list(xarray_doors(opener(xr.open_dataset, path, engine="netcdf4"), stored))
            variable = stack.enter_context(netCDF4.Dataset(path))["v"]
            masked = variable[:].astype(float)
            blocks = [da.from_delayed(dask.delayed(masked[i : i + 12]), (12, 3, 4), float) for i in (0, 12)]
            doors += [("netCDF4", variable)]
            if "_FillValue" not in stored.attrs:  # netCDF4 then masks the default fill too
                doors += [("masked", masked), ("masked blocks", da.concatenate(blocks))]
            if kind == "NETCDF4":
                doors += [("h5py", stack.enter_context(h5py.File(path))["v"])]
        else:
            write_zarr(path, stored, 2 if kind == "zarr2" else 3, chunks, kind == "sharded")
            doors = list(
                xarray_doors(opener(xr.open_dataset, path, engine="zarr", consolidated=False), stored)
            )
            doors += [("zarr", zarr.open_array(path, path="v", mode="r"))]
        ours = xr.open_mfdataset(path if kind == "files" else [path], engine="streampca").v
        doors += [
            ("path", path),
            ("sp.open", sp.open(path)),
            ("engine", ours),
            ("engine, computed", ours * 1),
        ]
        truth = eigenvalues(stored.values[~np.isnan(stored.values).all(axis=(1, 2))])
        for name, door in doors:
            field = read(door).fields[0]
            found = np.asarray(field.array[...])
            found = np.moveaxis(found, -1, 0) if name == "turned" else found
            # Other libraries may unpack into float32.
            assert_allclose(found, stored.values, rtol=3e-7, err_msg=name)
            assert_allclose(sp.PCA(3).fit(door).explained_variance_, truth[:3], rtol=1e-5, err_msg=name)


VALUES = 280 + np.random.default_rng(0).normal(size=SHAPE) * np.linspace(3, 1, 12).reshape(3, 4)
PACKED = {"scale_factor": 0.01, "add_offset": 280.0}


def packed(**attrs):
    raw = np.rint((VALUES - 280) * 100).astype("i2")
    return Stored(raw, PACKED | attrs, raw * 0.01 + 280)


@pytest.mark.parametrize("chunks", [None, {}])
def test_values_that_were_unpacked_by_hand_are_refused_with_advice_that_works(tmp_path, chunks):
    stored = packed()
    with xr.open_dataset(
        write_netcdf(tmp_path / "a.nc", stored), mask_and_scale=False, chunks=chunks
    ) as file:
        unpacked = (file.v * 0.01 + 280).assign_attrs(PACKED)
        widened = file.v.astype(float).assign_attrs(PACKED)
        for data in unpacked, widened:
            with pytest.raises(sp.InputError, match="may or may not have been unpacked"):
                sp.PCA(3).fit(data)
        for data in unpacked.drop_attrs(), xr.decode_cf(widened.to_dataset()):
            assert_within(sp.PCA(3).fit(data), eigenvalues(stored.values))


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("scale, shift", [(1, -273.15), (100, 0)])
def test_a_valid_range_that_arithmetic_has_outdated(tmp_path, chunks, scale, shift):
    raw, attrs = VALUES.copy(), {"valid_range": np.array([200.0, 350])}
    raw[3] = 9999
    with xr.open_dataset(write_netcdf(tmp_path / "a.nc", Stored(raw, attrs, None)), chunks=chunks) as file:
        moved = (file.v * scale + shift).assign_attrs(attrs)
        assert_within(sp.PCA(3).fit(moved), eigenvalues(np.delete(VALUES, 3, 0) * scale))


def test_values_just_outside_a_range_that_may_be_outdated_are_refused():
    anomalies = xr.DataArray(VALUES - 280, dims=DIMS, attrs={"valid_range": [-1.8, 45]})
    with pytest.raises(sp.InputError, match=r"out of date: pass sp.open\(data, valid_range=False\)"):
        sp.PCA(3).fit(anomalies)
    for data in sp.open(anomalies, valid_range=False), anomalies.assign_attrs(actual_range=[-1.8, 34]):
        assert_within(sp.PCA(3).fit(data), eigenvalues(VALUES))


def test_unwritten_integers_that_arithmetic_has_hidden_are_refused(tmp_path):
    stored = packed()
    stored.raw[-2:] = DEFAULT_FILL["i2"]
    path = write_netcdf(tmp_path / "a.nc", stored)
    with xr.open_dataset(path, chunks={}) as file, pytest.raises(sp.InputError, match="engine='streampca'"):
        sp.PCA(3).fit(file.v - 273.15)
    celsius = xr.open_dataset(path, engine="streampca").v - 273.15
    assert_within(sp.PCA(3).fit(celsius), eigenvalues(stored.values[:-2]))


def test_undecoded_files_that_are_packed_differently_are_refused(tmp_path):
    paths = [
        write_netcdf(tmp_path / f"{i}.nc", packed(scale_factor=scale), steps=slice(i, i + 12))
        for i, scale in ((0, 0.01), (12, 0.02))
    ]
    with (
        xr.open_mfdataset(paths, mask_and_scale=False) as files,
        pytest.raises(sp.InputError, match=r"12\.nc"),
    ):
        sp.PCA(3).fit(files)


@pytest.mark.parametrize("door", ["array", "large array", "DataFrame", "npy", "csv", "parquet", "batches"])
def test_the_default_fill_is_never_data(tmp_path, monkeypatch, door):
    table = VALUES.reshape(24, 12).copy()
    table[-2:] = table[:, 4] = DEFAULT_FILL["f4"]
    frame = pd.DataFrame(table).add_prefix("c")
    np.save(tmp_path / "npy.npy", table)
    frame.to_csv(tmp_path / "csv.csv", index=False, float_format="%.6g")
    frame.to_parquet(tmp_path / "parquet.parquet")
    if door == "large array":
        monkeypatch.setattr("streampca.readers.decoding._CHECKED_AT_ONCE", 0)
    held = {"array": table, "large array": table, "DataFrame": frame, "batches": iter(np.split(table, 24))}
    model = sp.PCA(3).fit(held.get(door, tmp_path / f"{door}.{door}"))
    truth = eigenvalues(np.delete(table[:-2], 4, 1))
    assert_allclose(model.explained_variance_, truth[:3], rtol=1e-3 if door == "csv" else 1e-9)
    assert np.isnan(model.transform(table)).any(axis=1).tolist() == [False] * 22 + [True] * 2


@pytest.mark.parametrize("factor", [0.01, 86_400, -2])
def test_a_default_fill_in_other_units_is_refused(factor):
    raw = VALUES.copy()
    raw[-1] = DEFAULT_FILL["f8"]
    data = xr.DataArray(raw, dims=DIMS) * factor
    with pytest.raises(sp.InputError, match="looks like a fill value"):
        sp.PCA(3).fit(data)
    assert_within(sp.PCA(3).fit(data.where(abs(data) < 1e30)), eigenvalues(VALUES[:-1] * factor))


def test_huge_measurements_are_data():
    table = VALUES.reshape(24, 12) * np.r_[1e30, np.ones(11)]
    assert_within(sp.PCA(3, standardize=True).fit(table), eigenvalues(table, standardize=True))


def test_masks_of_rows_and_of_integer_blocks(values):
    masked = np.ma.masked_greater(np.arange(12).reshape(4, 3), 9)
    assert_array_equal(values(read(list(masked))), masked.astype(float).filled(np.nan))
    lazy = da.from_delayed(dask.delayed(masked), masked.shape, masked.dtype)
    with pytest.raises(sp.InputError, match=r"astype\(float\)"):
        values(read(lazy))
    assert_array_equal(values(read(lazy.astype(float))), masked.astype(float).filled(np.nan))


def test_a_netcdf4_variable_keeps_its_settings(tmp_path, values):
    with netCDF4.Dataset(write_netcdf(tmp_path / "a.nc", packed())) as file:
        file["v"].set_auto_mask(False)
        assert_array_equal(values(read(file["v"])), packed().values)
        assert (file["v"].mask, file["v"].scale) == (False, True)
        with pytest.raises(sp.InputError, match="pass one of them"):
            read(file)


@pytest.mark.parametrize("bounds", [np.float32([-5000, 5000]), np.float64([230, 330])])
def test_a_float_range_on_packed_values_is_in_the_units_that_make_sense(tmp_path, values, bounds):
    stored = packed(valid_range=bounds)
    stored.raw[3, 1, 1], stored.values[3, 1, 1] = 30_000, np.nan
    assert_allclose(values(read(write_netcdf(tmp_path / "a.nc", stored))), stored.values)


def test_bytes_with_a_wider_range_are_unsigned(tmp_path, values):
    unsigned = np.arange(288).astype("u1").reshape(SHAPE)
    stored = Stored(unsigned.view("i1"), {"valid_range": np.int16([0, 255])}, None)
    path = write_netcdf(tmp_path / "a.nc", stored, "NETCDF3_CLASSIC")
    for door in path, xr.load_dataset(path):
        assert_array_equal(values(read(door)), unsigned)


def test_a_scale_for_each_band_is_refused(tmp_path):
    with pytest.raises(sp.InputError, match=r"scale_factor of 'v' .* must be one finite number"):
        read(write_netcdf(tmp_path / "a.nc", packed(scale_factor=[0.1, 0.2])))


@pytest.mark.parametrize("chunks", ["path", None, {}])
def test_the_range_is_blamed_only_for_the_gaps_that_it_makes(tmp_path, chunks):
    def message(number):
        stored = packed(valid_range=np.int16([-5000, 5000]), _FillValue=np.int16(-9999))
        stored.raw[3, 1, 1] = number
        path = write_netcdf(tmp_path / f"{number}.nc", stored)
        data = path if chunks == "path" else xr.open_dataset(path, chunks=chunks)
        with pytest.raises(sp.InputError, match="1 gap") as caught:
            sp.PCA(3).fit(data)
        return str(caught.value), data

    assert "valid_range" not in message(-9999)[0]
    text, data = message(6000)
    assert "valid_range, 230 to 330" in text
    assert sp.PCA(3).fit(sp.open(data, valid_range=False)).n_samples_seen_ == 24


def test_a_truncated_netcdf3_file_is_refused_behind_xarray(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", packed(), "NETCDF3_CLASSIC")
    path.write_bytes(path.read_bytes()[:-40])
    with xr.open_dataset(path) as file, pytest.raises(sp.InputError, match="truncated"):
        sp.PCA(3).fit(file)


@pytest.mark.parametrize("kind", ["NETCDF3_64BIT", "NETCDF4", "zarr"])
def test_the_engine_gives_what_xarray_does(cube, tmp_path, kind):
    data = cube().assign_attrs(title="t").assign_coords(name=("lat", ["a", "bb", "c"]), height=2.0)
    data["time_bnds"] = data.time + xr.DataArray(np.array([0, 1], "m8[D]"), dims="nb")
    data.time.attrs["bounds"], data.time.encoding["units"] = "time_bnds", "days since 2000-01-01"
    path, options = tmp_path / "a", {"engine": "netcdf4"}
    if kind == "zarr":
        options = {"engine": "zarr", "consolidated": False}
        data.to_zarr(path, consolidated=False, zarr_format=2)
    else:
        data.to_netcdf(path, format=kind)
    for more in {}, {"decode_times": False, "drop_variables": "name"}, {"chunks": {}}:
        with xr.open_dataset(path, **options, **more) as theirs:
            ours = xr.open_dataset(path, engine="streampca", **more)
            xr.testing.assert_identical(ours, theirs)
            xr.testing.assert_identical(ours.sst[::-2, [2, 0], 1], theirs.sst[::-2, [2, 0], 1])


@pytest.mark.parametrize("chunks", [None, {}])
def test_a_range_is_doubted_after_arithmetic_that_keeps_the_encoding(tmp_path, chunks):
    path = write_netcdf(tmp_path / "a.nc", Stored(VALUES, {"valid_range": np.array([200.0, 350])}, None))
    with xr.open_dataarray(path, chunks=chunks) as file:
        weighted = file.copy(data=file.data * np.array([1, 1, 1, 0.5]))
        with pytest.raises(sp.InputError, match="out of date"):
            sp.PCA(3).fit(weighted)
        assert_within(sp.PCA(3).fit(sp.open(weighted, valid_range=False)), eigenvalues(weighted.values))
        file -= 273.15
        assert_within(sp.PCA(3).fit(file), eigenvalues(VALUES))


@pytest.mark.parametrize("chunks", [None, {}])
def test_a_range_that_cuts_through_a_files_own_values_masks_them(tmp_path, values, chunks):
    high = np.median(VALUES)
    path = write_netcdf(tmp_path / "a.nc", Stored(VALUES, {"valid_range": np.array([200, high])}, None))
    with xr.open_dataarray(path, chunks=chunks) as file:
        for door in file, file.compute():
            assert_array_equal(values(read(door)), np.where(high < VALUES, np.nan, VALUES))


def test_objects_that_are_no_input_are_named(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", packed(), "NETCDF3_CLASSIC")
    np.savez(tmp_path / "a.npz", first=VALUES)
    with open(path, "rb") as handle, netCDF4.MFDataset([path], aggdim="time") as files:
        for data, advice in [
            (xr.DataTree(xr.load_dataset(path)), "pass one"),
            (handle, "pass its path"),
            (files["v"], "its files' paths"),
            (np.array([str(path)]), "as a list"),
            (pd.Series([path]), "as a list"),
            (np.load(tmp_path / "a.npz"), "one of 'first'"),
        ]:
            with pytest.raises(sp.InputError, match=advice):
                read(data)
        with pytest.raises(sp.InputError, match="takes a path"):
            xr.open_dataset(handle, engine="streampca")
    assert_within(sp.PCA(3).fit(xr.Variable(DIMS, VALUES)), eigenvalues(VALUES))
