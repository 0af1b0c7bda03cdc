"""One file at a time: conventions, missing values and damage."""

import shutil

import h5py
import netCDF4
import numpy as np
import psutil
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from streampca import InputError
from streampca.readers import read, read_stored

WRITERS = {
    "netcdf3": lambda data, path: data.to_netcdf(path, format="NETCDF3_CLASSIC"),
    "netcdf4": lambda data, path: data.to_netcdf(path),
    "zarr2": lambda data, path: data.to_zarr(path, zarr_format=2, consolidated=False),
    "zarr3": lambda data, path: data.to_zarr(path, zarr_format=3, consolidated=False),
}


@pytest.fixture(params=WRITERS)
def save(request, tmp_path):
    def write(data):
        WRITERS[request.param](data, tmp_path / "data.odd")
        return tmp_path / "data.odd"

    return write


def test_labels_are_never_data(cube, save, values):
    data = cube().transpose("lat", "lon", "time")
    data["lat_edges"] = ("lat", "side"), np.ones((3, 2))
    data["cell"] = ("lat", "lon"), np.ones((3, 4))
    data["mask"] = ("lat", "lon"), np.ones((3, 4))
    data["crs"] = (), 0, {"grid_mapping_name": "latitude_longitude"}
    data.lat.attrs["bounds"] = "lat_edges"
    data.sst.attrs |= {"grid_mapping": "crs", "cell_measures": "area: cell"}
    source = read(save(data))
    assert (source.sample_dims, source.kind) == (("time",), "path")
    assert set(source.labels.coords) == {"time", "lat", "lon", "lat_edges", "cell", "crs"}
    assert source.fields[0].attrs == data.sst.attrs
    assert_array_equal(source.labels.time, data.time)
    assert_array_equal(values(source), data.sst)


def test_the_choice_of_variable(cube, save):
    path = save(cube().assign(ice=cube().sst))
    with pytest.raises(InputError, match=r"several.*'ice'"):
        read(path)
    with pytest.raises(InputError, match=r"no variable 'tos'.*'sst'"):
        read(path, "tos")
    with pytest.raises(InputError, match="no dimension 'depth'"):
        read(path, "sst", dim="depth")
    assert [field.name for field in read(path, ["sst", "ice"]).fields] == ["sst", "ice"]


def test_packing_and_fill(cube, save, values):
    data = cube()
    data.sst[1, 1, 1] = np.nan
    data.sst.encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -1000}
    path = save(data)
    source = read(path)
    assert_allclose(values(source), read_stored(path).sst, rtol=1e-14)
    assert np.isnan(values(source)).sum() == 1
    assert source.fields[0].attrs == {"units": "K"}


def test_float_fill_and_default_fill(cube, save, values):
    data = cube()
    data.sst[0, 0, :2] = [np.nan, netCDF4.default_fillvals["f4"]]
    data.sst.encoding = {"_FillValue": -999.0}
    found = values(read(save(data)))
    assert found.dtype == np.float32
    assert_array_equal(found, data.sst.where(data.sst < 1e30))


def test_valid_range(cube, save, values):
    data = cube()
    data.sst.attrs["valid_range"] = [0.0, 283.0]
    path = save(data)
    assert_array_equal(values(read(path)), data.sst.where(data.sst <= 283))
    values(source := read(path))
    assert "valid_range=False" in source.gap_hint
    kept = read(path, valid_range=False)
    assert_array_equal(values(kept), data.sst)
    assert (kept.options, kept.gap_hint) == ({"valid_range": False}, "")


def test_times_that_cannot_be_decoded_stay_numbers(cube, save):
    data = cube().assign_coords(time=("time", np.arange(6.0), {"units": "days since 0000-00-00"}))
    assert_array_equal(read(save(data)).labels.time, np.arange(6))


def test_text_labels_and_calendars(save):
    time = xr.date_range("2000-02-28", periods=3, calendar="360_day", use_cftime=True)
    data = xr.Dataset({"a": (("town", "day"), np.ones((2, 3)))}, {"town": ["Montréal", "Ås"], "day": time})
    source = read(save(data))
    assert source.sample_dims == ("day",)
    assert list(source.labels.town.values) == ["Montréal", "Ås"]
    assert list(source.labels.day.values) == list(time)


@pytest.mark.parametrize("model", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_unwritten_integers_and_unsigned_bytes(tmp_path, values, model):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=model) as file:
        file.createDimension("x", 2)
        file.createDimension("y", 2)
        file.createVariable("a", "i2", ("x", "y"))[0] = [1, 2]
        small = file.createVariable("b", "i1", ("x", "y"), fill_value=-1)
        small[:] = [[-56, 1], [-1, 2]]
        small._Unsigned = "true"
    assert_array_equal(values(read(tmp_path / "a.nc", "a")), [[1, 2], [np.nan, np.nan]])
    assert_array_equal(values(read(tmp_path / "a.nc", "b")), [[200, 1], [np.nan, 2]])


@pytest.mark.parametrize("kind", ["netcdf3", "netcdf4"])
@pytest.mark.parametrize("length", [40, -8])
@pytest.mark.parametrize("reader", [read, read_stored])
def test_truncated_files(cube, tmp_path, kind, length, reader):
    path = tmp_path / "cut.nc"
    WRITERS[kind](cube(), path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cut\.nc.*truncated"):
        reader(path)


def test_corrupt_chunks_name_their_file(cube, tmp_path, values):
    cube().to_netcdf(tmp_path / "a.nc", encoding={"sst": {"zlib": True}})
    with h5py.File(tmp_path / "a.nc") as file:
        offset = file["sst"].id.get_chunk_info(0).byte_offset
    with (tmp_path / "a.nc").open("r+b") as file:
        file.seek(offset + 20)
        file.write(bytes(9))
    with pytest.raises(InputError, match=r"a\.nc"):
        values(read(tmp_path / "a.nc"))


@pytest.mark.parametrize("codec", [zarr.codecs.ZstdCodec(), zarr.codecs.BloscCodec(), None])
@pytest.mark.parametrize("damage", ["cut", "empty", "of a smaller array"])
def test_damaged_zarr_chunks(tmp_path, values, codec, damage):
    for name, rows in ("a", 40), ("b", 20):
        zarr.create_array(tmp_path / name, data=np.arange(rows * 9.0).reshape(rows, 9), compressors=codec)
    chunk = tmp_path / "a/c/0/0"
    contents = {"cut": chunk.read_bytes()[:-9], "empty": b""}
    chunk.write_bytes(contents.get(damage, (tmp_path / "b/c/0/0").read_bytes()))
    with pytest.raises(InputError, match="chunk c/0/0 of"):
        values(read(tmp_path / "a"))


def test_absent_chunks(tmp_path, values):
    array = zarr.create_array(tmp_path / "a", shape=(4, 2), chunks=(2, 2), dtype="i2", fill_value=0)
    array[:2] = 5
    assert read(tmp_path / "a").notes == {"absent_chunks": 1}
    with pytest.raises(InputError, match="does not occur amid its data"):
        values(read(tmp_path / "a"))
    array.attrs.update({"_FillValue": -999, "add_offset": 280})
    with pytest.raises(InputError, match="absent_chunks='fill'"):
        read(tmp_path / "a")
    assert values(read(tmp_path / "a", absent_chunks="fill"))[3, 0] == 280
    assert_array_equal(
        values(read(tmp_path / "a", absent_chunks="missing"))[:, 0], [285, 285, np.nan, np.nan]
    )
    array.attrs["_FillValue"] = 0
    assert np.isnan(values(read(tmp_path / "a"))[2:]).all()


def test_a_deleted_store_is_not_a_store_of_absent_chunks(cube, tmp_path, values):
    WRITERS["zarr3"](cube(), tmp_path / "a")
    source = read(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(InputError, match="no longer there"):
        values(source)


def test_stale_consolidated_metadata(cube, tmp_path):
    cube().to_zarr(tmp_path / "a", zarr_format=2, consolidated=True)
    stale, before = (tmp_path / "a/.zmetadata").read_bytes(), read(tmp_path / "a")
    cube(start="2001").to_zarr(tmp_path / "a", append_dim="time")
    (tmp_path / "a/.zmetadata").write_bytes(stale)
    assert read(tmp_path / "a").n_samples == read_stored(tmp_path / "a").sizes["time"] == 12
    assert read(tmp_path / "a").files[0].size == 2 * before.files[0].size


@pytest.mark.parametrize("method, options", [("to_netcdf", {}), ("to_zarr", {"consolidated": False})])
def test_groups(cube, tmp_path, values, method, options):
    getattr(cube(), method)(tmp_path / "a", group="ocean", **options)
    for group in None, "land":
        with pytest.raises(InputError, match="group= to one of 'ocean'"):
            read(tmp_path / "a", group=group)
    assert_array_equal(values(read(tmp_path / "a", group="ocean")), cube().sst)


def test_plain_hdf5_datasets_of_different_widths(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"], file["target"] = np.ones((4, 2)), np.ones((4, 3)), np.ones(4)
    with pytest.raises(InputError, match="choose from 'x', 'y' with"):
        read(tmp_path / "a.h5")
    assert read(tmp_path / "a.h5", ["x", "y"]).n_features == 5


def test_virtual_datasets_need_their_sources(tmp_path, values):
    with h5py.File(tmp_path / "part.h5", "w") as part, h5py.File(tmp_path / "all.h5", "w") as whole:
        part["a"] = np.eye(2)
        layout = h5py.VirtualLayout((2, 2), "f8")
        layout[:] = h5py.VirtualSource("part.h5", "a", (2, 2))
        whole.create_virtual_dataset("a", layout)
    assert_array_equal(values(read(tmp_path / "all.h5")), np.eye(2))
    (tmp_path / "part.h5").unlink()
    with pytest.raises(InputError, match=r"part\.h5, which is absent"):
        read(tmp_path / "all.h5")


def test_a_filter_that_only_netcdf_has(cube, tmp_path, values):
    if not netCDF4.__has_zstandard_support__:
        pytest.skip("this NetCDF library has no zstd")
    cube().to_netcdf(tmp_path / "a.nc", encoding={"sst": {"compression": "zstd"}})
    assert_array_equal(values(read(tmp_path / "a.nc")), cube().sst)


def test_no_handle_is_kept_and_a_replaced_file_is_noticed(cube, tmp_path, values):
    path = tmp_path / "a.nc"
    cube().to_netcdf(path)
    source = read(path)
    values(source)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    cube(steps=9).to_netcdf(path)
    with pytest.raises(InputError, match="has changed"):
        values(source)
    assert read(path).n_samples == 9


def test_paths_that_lead_nowhere(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "noise.nc").write_bytes(bytes(range(255, -1, -1)))
    cases = {
        "none.nc": "does not exist",
        "*.h5": "no file matches",
        "empty": "no data",
        "noise.nc": "not NetCDF",
    }
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


def test_real_files_give_the_eigenvalues_of_r(shared, expected, values):
    for name, answer in expected["fields"].items():
        source = read(shared / name, answer["variable"], duplicates="keep", valid_range=False)
        assert source.sample_dims == (answer["sample_dim"],)
        axis = source.fields[0].dims.index(answer["sample_dim"])
        matrix = np.moveaxis(values(source), axis, 0).reshape(source.n_samples, -1).astype("f8")
        matrix = matrix[~np.isnan(matrix).all(axis=1)]
        matrix = matrix[:, ~np.isnan(matrix).any(axis=0)]
        found = np.linalg.svd(matrix - matrix.mean(axis=0), compute_uv=False) ** 2 / (len(matrix) - 1)
        nonzero = [value for value in answer["eigenvalues"] if value > 1e-16 * found[0]]
        assert_allclose(found[: len(nonzero)], nonzero, rtol=1e-6, err_msg=name)
