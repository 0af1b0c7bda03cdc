"""An input that changes while it is in use is an error, in every format and on every file system."""

import io
import os
import shutil
import zipfile

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from reference import decaying

import streampca as sp
from streampca.solvers.lanczos import LanczosBasis

FIRST, SECOND = decaying(200, 150), decaying(200, 150, seed=1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_bytes(suffix, values):
    file = io.BytesIO()
    frame = pd.DataFrame(values).add_prefix("c")
    if suffix == "h5":
        with h5py.File(file, "w") as root:
            root.create_dataset("v", data=values, chunks=(50, 150), fletcher32=True)
    elif suffix == "nc":
        return bytes(xr.Dataset({"v": (("time", "x"), values)}).to_netcdf(engine="scipy"))
    elif suffix == "npy":
        np.save(file, values)
    elif suffix == "csv":
        frame.to_csv(file, index=False, float_format="%+.6e")
    else:
        frame.to_parquet(file, compression=None, use_dictionary=False)
    return file.getvalue()


def put(url, values):
    fs, path = fsspec.url_to_fs(url)
    fs.pipe_file(path, as_bytes(url.rpartition(".")[2], values))


@pytest.fixture
def fit_disturbed(monkeypatch):
    """Fit in several passes, and call `change` after the first."""

    def fit(data, change):
        extend = LanczosBasis.extend

        def changed_first(*arguments, **options):
            change()
            return extend(*arguments, **options)

        monkeypatch.setattr(LanczosBasis, "extend", changed_first)
        return sp.PCA(2, solver="randomized", tol=1e-10).fit(data)

    return fit


@pytest.mark.parametrize("place", ["", "memory://changing/"])
@pytest.mark.parametrize("suffix", ["h5", "nc", "npy", "csv", "parquet"])
def test_a_file(fit_disturbed, place, suffix):
    put(url := f"{place}a.{suffix}", FIRST)
    opened = sp.open(url)
    with pytest.raises(sp.InputError, match=f"a.{suffix} has changed"):
        fit_disturbed(url, lambda: put(url, SECOND))
    for use in sp.PCA(2).fit, xr.Dataset.compute:
        with pytest.raises(sp.InputError, match=f"a.{suffix} has changed"):
            use(opened)


def test_a_writer_that_keeps_the_size_and_the_date():
    put("a.npy", FIRST)
    opened, status = sp.open("a.npy"), os.stat("a.npy")
    put("b.npy", SECOND)
    os.utime("b.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace("b.npy", "a.npy")
    with pytest.raises(sp.InputError, match="has changed"):
        sp.PCA(2).fit(opened)


def write_store(url, values, **encoding):
    data = xr.Dataset({"v": (("time", "x"), values)})
    version = encoding.pop("version", 3)
    data.to_zarr(
        url,
        mode="w",
        consolidated=False,
        zarr_format=version,
        encoding={"v": {"chunks": (50, 150), **encoding}},
    )


DOORS = {
    "path": str,
    "sp.open, computed": lambda url: sp.open(url).v * 2,
    "handle": lambda url: zarr.open_array(url, path="v", mode="r"),
    "xarray": lambda url: xr.open_zarr(url, consolidated=False).v,
    "xarray, computed": lambda url: (xr.open_zarr(url, consolidated=False).v - 1).data,
    "lazily indexed": lambda url: xr.open_zarr(url, consolidated=False, chunks=None).v,
}


@pytest.mark.parametrize("url", ["a.zarr", "memory://changing/a.zarr"])
@pytest.mark.parametrize("door", DOORS)
def test_one_chunk_of_a_store_between_two_passes(fit_disturbed, url, door):
    def change():
        zarr.open_array(url, path="v", mode="r+")[60] = SECOND[60]

    write_store(url, FIRST)
    with pytest.raises(sp.InputError, match=r"a\.zarr has changed"):
        fit_disturbed(DOORS[door](url), change)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("door", list(DOORS)[1:])
@pytest.mark.parametrize("change", ["packed anew", "moved"])
def test_a_store_after_it_was_opened(door, version, change):
    packing = {"dtype": "i2", "_FillValue": -32768, "version": version}
    write_store("a.zarr", FIRST, scale_factor=0.001, **packing)
    opened = DOORS[door]("a.zarr")
    shutil.move("a.zarr", "moved") if change == "moved" else write_store(
        "a.zarr", FIRST, scale_factor=0.01, **packing
    )
    with pytest.raises(sp.InputError, match=r"a\.zarr has changed"):
        sp.PCA(2).fit(opened)


def test_a_file_behind_xarray(fit_disturbed):
    put("a.nc", FIRST)
    with (
        xr.open_dataset("a.nc", chunks={}) as opened,
        pytest.raises(sp.InputError, match=r"a\.nc has changed"),
    ):
        fit_disturbed(opened.v * 2, lambda: put("a.nc", SECOND))


def test_the_archive_around_a_file(fit_disturbed):
    def pack(values):
        with zipfile.ZipFile("a.zip", "w") as archive:
            archive.writestr("a.npy", as_bytes("npy", values))

    pack(FIRST)
    with pytest.raises(sp.InputError, match=r"a\.zip has changed"):
        fit_disturbed("zip://a.npy::a.zip", lambda: pack(SECOND))


def test_no_output_is_published_from_an_input_that_changed():
    write_store("a.zarr", FIRST)

    def change(block):
        zarr.open_array("a.zarr", path="v", mode="r+")[0] = SECOND[0]
        return block

    lazy = xr.open_zarr("a.zarr", consolidated=False).v.data.map_blocks(change, meta=FIRST[:0, :0])
    with pytest.raises(sp.InputError, match="has changed"):
        sp.PCA(2).fit(FIRST).transform(lazy, out="scores.nc")
    assert not os.path.exists("scores.nc")


def test_lazy_scores_outlive_an_append_but_not_a_new_store(tmp_path):
    values = np.random.default_rng(0).normal(size=(30, 4))
    data = xr.Dataset({"v": (("time", "x"), values)}, {"time": np.arange(30)})
    path = tmp_path / "latest.zarr"
    data.isel(time=slice(20)).to_zarr(path, consolidated=False)
    model = sp.PCA(2).fit(path)
    scores = model.transform(path)
    data.isel(time=slice(20, None)).to_zarr(path, append_dim="time", consolidated=False)
    np.testing.assert_allclose(scores, model.transform(values[:20]))
    scores = model.transform(path)
    data.isel(time=slice(None, None, -1)).to_zarr(
        path, mode="w", consolidated=False, encoding={"v": {"chunks": (20, 4)}}
    )
    with pytest.raises(sp.InputError, match="has changed"):
        scores.compute()
