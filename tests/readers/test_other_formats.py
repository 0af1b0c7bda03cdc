"""GRIB, GeoTIFF, zipped Zarr and other engines' files, against the values that were written."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from reference import eigenvalues

import streampca as sp
from streampca.readers import read

RNG = np.random.default_rng(0)
MAPS = RNG.integers(200, 300, (12, 3, 4)).astype("f4")
BANDS = RNG.integers(1, 200, (3, 20, 16)).astype("u1")
HOURS = pd.date_range("2020-01-01", periods=12, freq="6h")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def grib(path, steps, maps=MAPS, sample="regular_ll_sfc_grib2", **keys):
    """Append a message for each of these steps."""
    eccodes = pytest.importorskip("eccodes")
    grid = {
        "Ni": 4,
        "Nj": 3,
        "latitudeOfFirstGridPointInDegrees": 60,
        "latitudeOfLastGridPointInDegrees": 0,
        "longitudeOfFirstGridPointInDegrees": 0,
        "longitudeOfLastGridPointInDegrees": 90,
        "iDirectionIncrementInDegrees": 30,
        "jDirectionIncrementInDegrees": 30,
    }
    with open(path, "ab") as file:
        for step in steps:
            message = eccodes.codes_grib_new_from_samples(sample)
            when = {"dataDate": int(f"{HOURS[step]:%Y%m%d}"), "dataTime": 100 * HOURS[step].hour}
            for key, value in (grid | when | {"shortName": "2t", "bitmapPresent": 1} | keys).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, np.nan_to_num(maps[step], nan=9999).ravel().astype(float))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return path


def geotiff(path, bands=BANDS, crs="EPSG:32633", left=500000, after=None, **profile):
    pytest.importorskip("rioxarray")
    import rasterio

    count, height, width = bands.shape
    place = rasterio.Affine(1, 0, left, 0, -1, 60)
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, place, bands.dtype, **profile) as file:
        file.write(bands)
        for name, value in (after or {}).items():
            setattr(file, name, value)
    return path


def pixels(bands):
    return bands.reshape(len(bands), -1).T


def test_grib_files_are_joined_in_time_and_updated_with_no_index_left():
    maps = MAPS.copy()
    maps[:, 0, 0] = np.nan
    grib("b.grib", range(5), maps), grib("a", [5], maps)
    pca = sp.PCA(2, weights="coslat").fit("*")
    grib("c.grb2", range(6, 12), maps)
    pca.update(".")
    weights = np.sqrt(np.cos(np.radians(np.repeat([60, 30, 0], 4))))[1:]
    assert_allclose(
        pca.explained_variance_, eigenvalues(MAPS.reshape(12, -1)[:, 1:], multiplier=weights)[:2], 1e-6
    )
    data = sp.open("*")
    assert_array_equal(data.t2m, maps)
    assert_array_equal(data.time, HOURS)
    assert_allclose(pca.transform("a"), pca.transform("*")[5:6], 1e-5)
    assert sorted(os.listdir()) == ["a", "b.grib", "c.grb2"]


@pytest.mark.parametrize("sample", ["reduced_gg_pl_32_grib2", "rotated_ll_sfc_grib2"])
def test_coslat_is_refused_on_a_grid_whose_areas_do_not_go_with_it(sample):
    eccodes, rows = pytest.importorskip("eccodes"), []
    with open("a.grib", "wb") as file:
        for day in range(4):
            message = eccodes.codes_grib_new_from_samples(sample)
            rows.append(
                np.random.default_rng(day).integers(200, 300, eccodes.codes_get_size(message, "values"))
            )
            eccodes.codes_set(message, "dataDate", 20200101 + day)
            eccodes.codes_set_values(message, rows[-1].astype(float))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    with pytest.raises(sp.InputError, match=f"on a {sample[:10]} grid.*leave the weights out"):
        sp.PCA(2, weights="coslat").fit("a.grib")
    assert_allclose(sp.PCA(2).fit("a.grib").explained_variance_, eigenvalues(np.array(rows, float))[:2], 1e-6)


def test_the_steps_of_a_forecast_are_its_samples():
    for step in range(12):
        for path in (f"f{step}.grib", "all.grb"):
            grib(path, [0], MAPS[step:], step=6 * step)
    for given in "f*.grib", "all.grb":
        scores = sp.PCA(2).fit_transform(given)
        assert_allclose(scores.astype(float).var(scores.dims[0], ddof=1), eigenvalues(MAPS)[:2], 1e-5)
        assert_array_equal(scores.valid_time, HOURS)


def test_any_parameter_of_a_mixed_grib_file_can_be_chosen():
    grib("a.grib", range(12)), grib("a.grib", range(12), MAPS + 1, shortName="10u")
    grib("a.grib", range(4), MAPS + 2, shortName="msl")
    for level in 500, 850:
        grib("a.grib", range(12), MAPS + level, "regular_ll_pl_grib2", shortName="t", level=level)
    grib("a.grib", range(12), MAPS + 3, shortName="t")
    with pytest.raises(sp.InputError, match="'t2m', 'u10', 'msl', 't_isobaricInhPa', 't_surface'"):
        sp.open("a.grib")
    wind = sp.open("a.grib", "u10")
    assert_array_equal(wind.u10, MAPS + 1)
    assert wind.heightAboveGround == 10
    assert_array_equal(sp.open("a.grib", "msl").msl, MAPS[:4] + 2)
    both = sp.open("a.grib", ["t2m", "u10", "t_isobaricInhPa"])
    assert_array_equal(both.t_isobaricInhPa.sel(isobaricInhPa=500), MAPS + 500)
    assert "heightAboveGround" not in both.coords
    with pytest.raises(sp.InputError, match="differ in 'time'"):
        sp.open("a.grib", ["t2m", "msl"])


@pytest.mark.parametrize("scratch", [1, 100, 200, 1 << 20])
def test_any_region_of_a_grib_file_in_threads(monkeypatch, scratch):
    for level in range(3):
        grib("a.grib", range(4), MAPS[4 * level :], "regular_ll_pl_grib2", shortName="t", level=900 - level)
    monkeypatch.setattr("streampca.readers.grib.SCRATCH_BYTES", scratch)
    array, truth = read("a.grib").fields[0].array, MAPS.reshape(3, 4, 3, 4).swapaxes(0, 1)
    rng = np.random.default_rng(scratch)
    regions = [tuple(slice(*sorted(rng.choice(n + 1, 2, False))) for n in truth.shape) for _ in range(15)]
    with ThreadPoolExecutor(4) as pool:
        for region, values in zip(regions, pool.map(array.__getitem__, regions), strict=True):
            assert_array_equal(values, truth[region])


def test_faults_of_grib_files():
    grib("a.grib", [0, 1, 2, 2])
    assert_array_equal(sp.open("a.grib").t2m, MAPS[:3])
    opened = sp.open("a.grib")
    grib("a.grib", [1], MAPS + 1)
    with pytest.raises(sp.InputError, match="has changed"):
        opened.load()
    with pytest.raises(sp.InputError, match="twice for 20200101 0600, with different values"):
        sp.open("a.grib")
    os.truncate("a.grib", os.path.getsize("a.grib") - 20)
    with pytest.raises(sp.InputError, match=r"cannot read .*a\.grib"):
        sp.open("a.grib")


def test_a_folder_keeps_to_its_best_data_and_a_table_may_start_with_grib(cube):
    cube().to_netcdf("a.nc"), geotiff("preview.tif"), grib("a.grib", [0])
    assert_array_equal(sp.open(".").sst, cube().sst)
    pd.DataFrame({"GRIB_id": [1, 2], "b": [3, 5]}).to_csv("t.asc", index=False)
    assert sp.open("t.asc").data.values.tolist() == [[1, 3], [2, 5]]


def test_pixels_are_samples_and_nodata_is_masked_and_scores_keep_the_projection():
    bands = BANDS.copy()
    bands[:, :3, :5] = 0
    after = {"scales": (1, 0.5, 2), "offsets": (0, 1, 2), "descriptions": ("r", "g", "b")}
    geotiff("a.tif", bands, nodata=0, after=after, tiled=True, blockxsize=16, blockysize=16)
    pca = sp.PCA(2)
    scores = pca.fit_transform("a.tif")
    valid = pixels(bands)[pixels(bands).all(axis=1)] * after["scales"] + after["offsets"]
    assert_allclose(pca.explained_variance_, eigenvalues(valid)[:2], 1e-6)
    assert_allclose(pca.mean_, valid.mean(axis=0), 1e-6)
    assert_array_equal(scores.isnull().any("mode"), bands[0] == 0)
    pca.save("model.nc")
    sp.load("model.nc").transform(geotiff("b.tif", crs="EPSG:32634", left=1000), out="scores.nc")
    written = xr.load_dataset("scores.nc", decode_coords="all").scores
    assert (written.rio.crs.to_epsg(), written.rio.bounds()) == (32634, (1000, 40, 1016, 60))
    assert_allclose(sp.PCA(2).fit(sp.open("a.tif") * 2).explained_variance_, 4 * pca.explained_variance_)


def test_several_rasters():
    for number, band in zip((1, 2, 10), BANDS, strict=True):
        geotiff(f"B{number}.tif", band[None], "EPSG:4326", 0)
    pca = sp.PCA(2).fit("B*.tif")
    assert_allclose(pca.explained_variance_, eigenvalues(pixels(BANDS))[:2], 1e-6)
    assert_allclose(pca.transform("B*.tif"), pca.transform(geotiff("a.tif")), atol=1e-4)
    weights = np.sqrt(np.cos(np.radians(np.repeat(59.5 - np.arange(20), 16))))
    by_file = sp.PCA(2, dim="time", weights="coslat").fit("B*.tif")
    assert_allclose(by_file.explained_variance_, eigenvalues(BANDS, multiplier=weights)[:2], 1e-6)
    scenes = ["a.tif", geotiff("b.tif", BANDS // 2)]
    with pytest.raises(sp.InputError, match=r"dim=\['time', 'y', 'x'\]"):
        sp.open(scenes)
    pooled = eigenvalues(np.vstack([pixels(BANDS), pixels(BANDS // 2)]))[:2]
    assert_allclose(sp.PCA(2, dim=["time", "y", "x"]).fit(scenes).explained_variance_, pooled, 1e-6)
    with pytest.raises(sp.InputError, match="'x' differs"):
        sp.open(["B1.tif", geotiff("moved.tif", BANDS[:1], "EPSG:4326", 5)])


def test_a_raster_at_a_url_and_in_another_format_of_gdal(tmp_path):
    url = f"memory://{tmp_path.name}/a.tif"
    fsspec.filesystem("memory").put_file(geotiff("a.tif"), url)
    pytest.importorskip("rasterio.shutil").copy("a.tif", "a.vrt", driver="VRT")
    for given in url, "a.vrt":
        assert_allclose(sp.PCA(2).fit(given).explained_variance_, eigenvalues(pixels(BANDS))[:2], 1e-6)
    with pytest.raises(sp.InputError, match="is also the input"):
        os.rename("a.tif", "a.nc")
        pytest.importorskip("rasterio.shutil").copy("a.nc", "b.vrt", driver="VRT")
        sp.PCA(2).fit("b.vrt").transform("b.vrt", out="a.nc", overwrite=True)


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_zipped_stores(cube, tmp_path):
    data = cube(12)
    data.isel(time=slice(6)).to_zarr("a.zarr", zarr_format=2), data.isel(time=slice(6, 12)).to_zarr("b.zarr")
    os.mkdir("zips")
    (
        shutil.make_archive("zips/a.zarr", "zip", "a.zarr"),
        shutil.make_archive("zips/b.zarr", "zip", ".", "b.zarr"),
    )
    fsspec.filesystem("memory").put("zips", f"memory://{tmp_path.name}", recursive=True)
    for given in "zips", "zips/*.zip", f"memory://{tmp_path.name}/*.zip":
        assert_array_equal(sp.open(given).sst, data.sst)
    pca = sp.PCA(2).fit("zips/a.zarr.zip").update("zips")
    assert_allclose(pca.explained_variance_, eigenvalues(data.sst.values)[:2], 1e-6)


class Archive(xr.backends.BackendEntrypoint):
    """An engine for .npz files of packed values."""

    open_dataset_parameters = ("path", "drop_variables")

    def guess_can_open(self, path):
        return str(path).endswith(".npz")

    def open_dataset(self, path, *, drop_variables=None):
        with np.load(path) as arrays:
            packed = (("time", "y", "x"), arrays["maps"], {"scale_factor": 0.5, "_FillValue": -1})
            return xr.Dataset({"v": packed}, {"time": arrays["time"], "lat": ("y", [0.0, 30, 60])})


def test_a_file_of_another_engine(monkeypatch):
    engines = xr.backends.list_engines()
    monkeypatch.setitem(engines, "archive", Archive())
    packed = (2 * MAPS).astype("i2")
    packed[:, 0, 0] = -1
    np.savez("b.npz", maps=packed[:5], time=HOURS[:5]), np.savez("a.npz", maps=packed[5:], time=HOURS[5:])
    data = sp.open("*.npz")
    assert_array_equal(data.v, np.where(packed < 0, np.nan, MAPS))
    assert data.lat.values.tolist() == [0, 30, 60]
    pca = sp.PCA(2).fit("b.npz").update("*.npz")
    assert_allclose(pca.explained_variance_, eigenvalues(MAPS.reshape(12, -1)[:, 1:])[:2], 1e-6)


@pytest.mark.external
def test_another_process_reads_them(cube):
    cube().to_zarr("a.zarr", consolidated=False)
    paths = grib("a.grib", range(12)), geotiff("a.tif"), shutil.make_archive("a", "zip", "a.zarr")
    arrays = pickle.dumps([read(path).fields[0].array for path in paths])
    code = (
        "from pickle import *; from sys import *; dump([a[...] for a in load(stdin.buffer)], stdout.buffer)"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], input=arrays, capture_output=True, check=True
    ).stdout
    for values, truth in zip(pickle.loads(output), (MAPS, BANDS, cube().sst), strict=True):
        assert_array_equal(values, truth)


def test_a_box_and_daily_means_of_grib():
    pca = sp.PCA(2, sel={"latitude": slice(0, 40)}, average="day").fit(grib("a.grib", range(12)))
    means = MAPS[:, 1:].astype(float).reshape(3, 4, -1).mean(axis=1)
    assert_allclose(pca.explained_variance_, eigenvalues(means)[:2], 1e-5)
