"""Files that point to others, groups, archives, and objects that the caller has open."""

import os
import shutil
import tarfile
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from reference import assert_within, decaying, eigenvalues

import streampca as sp
from streampca.readers import read

FIRST, SECOND = decaying(60, 12), decaying(60, 12, seed=1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dataset(values, start=0):
    return xr.Dataset({"v": (("time", "x"), values)}, {"time": start + np.arange(len(values))})


def virtual(file, name, source):
    layout = h5py.VirtualLayout(source.shape, "f8")
    layout[:] = source
    return file.create_virtual_dataset(name, layout)


def test_links_to_other_files(values):
    with h5py.File("other.h5", "w") as file:
        file["raw"], file["g/raw"], file["latitudes"] = SECOND, SECOND, np.linspace(0, 80, 12)
    with h5py.File("main.h5", "w") as file:
        file["raw"], file["g/raw"] = FIRST, FIRST
        file["linked"], file["far"] = (
            h5py.ExternalLink("other.h5", "/raw"),
            h5py.ExternalLink("other.h5", "/g"),
        )
        file["soft"], file["loop"] = h5py.SoftLink("/far/raw"), h5py.SoftLink("/nowhere")
        virtual(file, "virtual", h5py.VirtualSource("other.h5", "raw", SECOND.shape))
        virtual(file, "lat", h5py.VirtualSource("other.h5", "latitudes", (12,))).make_scale("lat")
        file["raw"].dims[1].attach_scale(file["lat"])
    for name, group in ("linked", None), ("soft", None), ("virtual", None), ("raw", "far"):
        source = read("main.h5", name, group=group)
        assert_array_equal(values(source), SECOND)
        assert os.path.abspath("other.h5") in source.all_paths
    assert_array_equal(sp.open("main.h5", "raw").lat, np.linspace(0, 80, 12))
    with h5py.File("other.h5", "a") as file:
        del file["raw"]
    with pytest.raises(sp.InputError, match=r"'raw' in .*other\.h5, which is absent"):
        read("main.h5", "virtual")


def test_links_are_refused_where_they_cannot_be_followed():
    with h5py.File("main.h5", "w") as file:
        file["raw"], file["linked"] = FIRST, h5py.ExternalLink("other.h5", "/raw")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("main.h5")
    with pytest.raises(sp.InputError, match="points to other files"):
        read("zip://main.h5::a.zip", "linked")


@pytest.mark.parametrize("size", [512, 4096, 1 << 16])
def test_user_blocks(values, size):
    with h5py.File("a.h5", "w", userblock_size=size) as file:
        file["v"] = FIRST
    assert_array_equal(values(read("a.h5")), FIRST)


def test_a_group_has_its_parents_coordinates_but_not_their_data():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", 60), file.createDimension("x", 12)
        file.createVariable("x", "f8", "x")[:] = np.arange(12) / 2
        file.createVariable("depth", "f8", "x")[:] = np.arange(12)
        file.createVariable("sst", "f8", ("time", "x"))[:] = FIRST
        inner = file.createGroup("forecast").createVariable("t2m", "f8", ("time", "x"))
        inner[:], inner.coordinates = SECOND, "depth"
    opened = sp.open("a.nc", group="forecast")
    assert_array_equal(opened.t2m, SECOND)
    assert set(opened.coords) == {"x", "depth"}
    with pytest.raises(sp.InputError, match="no variable 'sst'"):
        sp.open("a.nc", "sst", group="forecast")


def test_members_of_one_name_in_two_archives():
    for year, part in enumerate((FIRST, SECOND)):
        dataset(part, 60 * year).to_netcdf("data.nc")
        with zipfile.ZipFile(f"{year}.zip", "w") as archive:
            archive.write("data.nc")
    model = sp.PCA(3).fit(["zip://data.nc::0.zip", "zip://data.nc::1.zip", "zip://data.nc::./1.zip"])
    assert_within(model, eigenvalues(np.vstack([FIRST, SECOND])))


def test_threads_share_a_tar_archive():
    whole = decaying(3000, 40)
    os.mkdir("parts")
    for number, part in enumerate(np.split(whole, 100)):
        np.save(f"parts/{number}.npy", part)
    dataset(whole).to_zarr("a.zarr", consolidated=False, encoding={"v": {"chunks": (30, 40)}})
    with tarfile.open("a.tar", "w") as archive:
        archive.add("parts"), archive.add("a.zarr")
    for member in "parts/*.npy", "a.zarr":
        assert_within(sp.PCA(3).fit(f"tar://{member}::a.tar"), eigenvalues(whole))


def test_a_store_at_the_root_of_a_zip():
    zarr.create_array("a.zarr", data=FIRST, chunks=(10, 12))
    shutil.make_archive("a", "zip", "a.zarr")
    model = sp.PCA(3).fit("zip://::a.zip")
    assert_within(model, eigenvalues(FIRST))
    assert not model.report_.notes


@pytest.mark.parametrize(
    "door",
    [
        lambda: h5py.File("a.nc")["v"],
        lambda: netCDF4.Dataset("a.nc")["v"],
        lambda: xr.open_dataset("a.nc", cache=False).v,
        lambda: xr.open_dataset("a.nc", chunks={}).v,
    ],
)
@pytest.mark.parametrize("fate", ["replaced", "deleted"])
def test_an_open_object_is_read_through_itself(door, fate):
    for name, part in ("a.nc", FIRST), ("new.nc", SECOND):
        dataset(part).to_netcdf(name, encoding={"v": {"zlib": True}})
    opened = door()
    os.replace("new.nc", "a.nc") if fate == "replaced" else os.remove("a.nc")
    assert_within(sp.PCA(3).fit(opened), eigenvalues(FIRST))


def test_unsaved_values_and_edits_count():
    dataset(FIRST).to_netcdf("a.nc", encoding={"v": {"zlib": True}})
    with netCDF4.Dataset("a.nc", "r+") as file:
        file["v"][:] = SECOND
        for data in file["v"], xr.open_dataarray(xr.backends.NetCDF4DataStore(file), chunks={}):
            assert_within(sp.PCA(3).fit(data), eigenvalues(SECOND))
    for chunks in None, {}:
        with xr.open_dataarray("a.nc", chunks=chunks) as edited:
            edited[:] = FIRST
            assert_within(sp.PCA(3).fit(edited), eigenvalues(FIRST))


def test_only_loaded_xarray_data_counts_as_in_memory():
    dataset(FIRST).to_netcdf("a.nc")
    with xr.open_dataarray("a.nc") as lazy:
        assert not read(lazy).in_memory
        assert read(lazy.compute()).in_memory
        assert read(lazy.compute()[::2].T).in_memory
        assert not read(lazy).in_memory


def test_a_closed_handle_is_named():
    with h5py.File("a.h5", "w") as file:
        closed = file.create_dataset("v", data=FIRST)
    with pytest.raises(sp.InputError, match="may be closed"):
        sp.PCA(3).fit(closed)
