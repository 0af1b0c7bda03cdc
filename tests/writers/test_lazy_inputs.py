"""`overwrite=True` never costs a lazy input its file, however the array came by it."""

import os
import threading
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from reference import decaying

import streampca as sp

VALUES = decaying(40, 6)
MODEL = sp.PCA(6).fit(VALUES)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_task(function, *arguments):
    return da.from_delayed(dask.delayed(function)(*arguments), VALUES.shape, float)


def load(path):
    return xr.load_dataarray(path).values


def load_by_a_secret_name():
    return load("".join(reversed("cn.a")))


def keep_open_by_a_secret_name(held=[]):  # noqa: B006
    held.append(open("".join(reversed("cn.a")), "rb"))  # noqa: SIM115
    return VALUES


READERS = {
    "inlined": lambda: xr.open_dataarray("a.nc", chunks={}, inline_array=True) - 1,
    "bare": lambda: (xr.open_dataarray("a.nc", chunks={}) - 1).data,
    "optimised": lambda: dask.optimize(xr.open_dataarray("a.nc", chunks={}).data * 2)[0],
    "h5py": lambda: da.from_array(h5py.File("a.nc")["scores"], inline_array=True),
    "argument": lambda: by_task(load, Path("a.nc")),
    "constant": lambda: by_task(lambda: load("a.nc")),
    "joined": lambda: by_task(lambda folder: load(f"{folder}/link.nc"), os.getcwd()),
    "our own": lambda: sp.open("a.nc").scores[::-1],
    "held open": lambda: by_task(keep_open_by_a_secret_name),
}


@pytest.mark.parametrize("reader", READERS)
def test_an_earlier_output_that_is_read_is_not_replaced(reader):
    MODEL.transform(VALUES, out="a.nc")
    os.symlink("a.nc", "link.nc")
    before = Path("a.nc").read_bytes()
    with pytest.raises(sp.InputError, match="is also the input"):
        MODEL.transform(READERS[reader](), out="a.nc", overwrite=True)
    assert Path("a.nc").read_bytes() == before


def test_a_file_that_streampca_did_not_write_is_kept_from_any_lazy_input():
    xr.DataArray(VALUES).to_netcdf("a.nc")
    with pytest.raises(sp.InputError, match="delete it first, choose another output, or pass the input by"):
        MODEL.transform(by_task(load_by_a_secret_name), out="a.nc", overwrite=True)
    assert_array_equal(load("a.nc"), VALUES)
    np.save("input.npy", VALUES)
    MODEL.transform("input.npy", out="a.nc", overwrite=True)
    assert_allclose(load("a.nc"), MODEL.transform(VALUES))


def test_a_view_of_a_memory_map_keeps_its_file():
    VALUES.tofile("a.nc")
    view = np.asarray(np.memmap("a.nc", float, "r", shape=VALUES.shape))
    with pytest.raises(sp.InputError, match="no telling"):
        MODEL.transform(view, out="a.nc", overwrite=True)


@pytest.mark.parametrize("out", ["a.nc", "a.zarr", "a.parquet", "a.csv", "a.tsv", "memory://lazy/a.zarr"])
@pytest.mark.parametrize("method", ["transform", "monitor"])
def test_an_earlier_output_that_is_not_read_is_replaced(out, method):
    zarr.create_array("input.zarr", data=VALUES)
    call, out = getattr(sp.PCA(2).fit(VALUES), method), out.replace("lazy", method)
    call(VALUES[:5], out=out)
    call(da.from_zarr("input.zarr"), out=out, overwrite=True)
    name = "t2" if method == "monitor" else "scores" if out.endswith(("nc", "zarr")) else "mode_1"
    assert len(next(iter(sp.open(out, name).values()))) == len(VALUES)


def test_an_array_that_cannot_be_looked_into_replaces_nothing():
    MODEL.transform(VALUES, out="a.nc")
    private = threading.local()
    with pytest.raises(sp.InputError, match="no telling"):
        MODEL.transform(by_task(lambda: VALUES + len(vars(private))), out="a.nc", overwrite=True)


@pytest.mark.parametrize("out", ["a.zarr", "memory://taken/a.zarr"])
def test_a_store_that_appears_meanwhile_is_left_whole(out):
    def another_job(letters):
        xr.Dataset({"scores": ("a", [1, 2])}).to_zarr("".join(letters), consolidated=False)
        return VALUES

    with pytest.raises(sp.InputError, match="exists"):
        MODEL.transform(by_task(another_job, list(out)), out=out)
    assert xr.open_zarr(out, consolidated=False).scores.values.tolist() == [1, 2]
