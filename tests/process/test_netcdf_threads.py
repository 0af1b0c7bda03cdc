"""The NetCDF library crashes when two threads are in it, so the races run in a process of their own."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp
from streampca.netcdf_lock import netcdf_lock

RACE = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import xarray as xr
import streampca as sp

model = sp.PCA(2).fit("data.nc")
opened, done = xr.open_dataarray("data.nc", cache=False), threading.Event()
lazy = opened.chunk(time=50)

def read():
    while not done.is_set():
        opened[:20].values

def work(number):
    model.transform(lazy if number % 2 else "data.nc", out=f"scores{number}.nc")
    model.save(f"model{number}.nc")
    model.save(f"model{number}.nc")
    assert (sp.load(f"model{number}.nc").components_ == model.components_).all()

with ThreadPoolExecutor(5) as pool:
    reader = pool.submit(read)
    try:
        list(pool.map(work, range(16)))
    finally:
        done.set()
    reader.result()
"""


@pytest.fixture
def data(tmp_path):
    values = np.random.default_rng(0).normal(size=(200, 30)) * np.geomspace(10, 1, 30)
    coords = {"time": xr.date_range("2000", periods=200), "x": [f"site {i}" for i in range(30)]}
    field = xr.DataArray(values, coords, name="v")
    field.to_netcdf(tmp_path / "data.nc", encoding={"v": {"zlib": True, "chunksizes": (10, 30)}})
    return field


def test_threads_write_save_and_load_while_xarray_reads(tmp_path, data):
    subprocess.run([sys.executable, "-c", RACE], cwd=tmp_path, check=True, timeout=250)
    left, singular, _ = np.linalg.svd(data.values - data.values.mean(axis=0), full_matrices=False)
    for number in range(16):
        scores = xr.load_dataarray(tmp_path / f"scores{number}.nc")
        assert_allclose(np.abs(scores), np.abs(left * singular)[:, :2], atol=1e-8)


def test_the_lock_nests_and_keeps_xarray_out(tmp_path, data):
    with xr.open_dataarray(tmp_path / "data.nc") as opened:
        reader = threading.Thread(target=opened.load)
        with netcdf_lock():
            with netcdf_lock():
                reader.start()
            reader.join(0.2)
            assert reader.is_alive()
        reader.join()
        assert_allclose(opened, data)


def test_a_failed_write_gives_the_lock_back(tmp_path, data):
    model = sp.PCA(2).fit(data)
    with pytest.raises(sp.InputError, match="gap"):
        model.transform(data.where(data < 20).chunk(time=50), out=tmp_path / "scores.nc")
    assert_allclose(xr.load_dataarray(tmp_path / "data.nc"), data)
