"""Public files, each with a trap, against R's answers."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

FLAGS = {
    "sst_ndjfm_anom.nc": [],
    "A1B_north_america.nc": [],
    "Tstorm.cdf": [],
    "sic_SImon*.nc": [],
    "b003_TS_200-299.nc": [],
    "ERA5land_Rwanda_20160101.nc": ["--var", "t2m"],
    "daily_surface_cancities_1990-1993.nc": ["--var", "tas"],
    "nemo_split/*.nc": [],
    "hadgem2es_split/*.nc": ["--duplicates", "keep"],
    "pre.8912.mon.nc": ["--no-valid-range"],
}


@pytest.mark.parametrize("name", FLAGS)
def test_fields_give_the_variances_from_r(cli, shared, expected, name):
    answer = expected["fields"][name]
    # R reports rounding noise for modes beyond the rank.
    values = [value for value in answer["eigenvalues"] if value > 1e-20]
    result = cli.json("fit", shared / name, *FLAGS[name], "-k", len(values), "-o", "model.nc")
    assert_allclose(result["explained_variance"], values, rtol=1e-6)
    assert_allclose(
        result["explained_variance_ratio"], np.divide(values, answer["total_variance"]), rtol=1e-6
    )
    counts = [result[key] for key in ("n_samples", "masked_features", "skipped_samples")]
    assert counts == [answer[key] for key in ("n_samples", "dropped_features", "dropped_samples")]

    cli("transform", "model.nc", shared / name, "-o", "scores.nc")
    scores = xr.load_dataset("scores.nc", decode_times=False).scores
    assert_allclose(scores.astype(float).var(answer["sample_dim"], ddof=1), values, rtol=1e-4)
    cli("reconstruct", "model.nc", "scores.nc", "-o", "rebuilt.zarr")
    rebuilt = xr.open_zarr("rebuilt.zarr", decode_times=False, consolidated=False, chunks=None)[
        answer["variable"]
    ]
    assert_allclose(
        np.nansum(rebuilt.astype(float).var(answer["sample_dim"], ddof=1)), sum(values), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("ERA5land_Rwanda_20160101.nc", [], ["t2m", "pev", "tp"]),
        ("daily_surface_cancities_1990-1993.nc", [], ["tas", "hurs"]),
        ("hadgem2es_split", [], ["208012-209912", "209912-212411", "duplicates"]),
        ("pre.8912.mon.nc", [], ["valid_range"]),
        ("alboranSST_small.nc", ["--var", "SST"], ["missing", "drop_features"]),
        ("xcube_olci.zarr", ["--var", "conc_chl"], ["missing", "mean"]),
    ],
)
def test_traps_are_named(cli, shared, name, flags, words):
    message = cli.error("fit", shared / name, *flags, "-k", 2, "-o", "model.nc")
    assert [word for word in words if word not in message] == []


def test_constant_cells_stay_finite_when_standardized(cli, shared):
    result = cli.json("fit", shared / "sic_SImon*.nc", "--standardize", "-k", 11, "-o", "model.nc")
    ice = xr.load_dataset(next(shared.glob("sic_SImon*.nc"))).siconc
    varying = (ice.max("time") > ice.min("time")).sum()
    assert_allclose(sum(result["explained_variance"]), varying, rtol=1e-6)


@pytest.mark.parametrize("table", ["USArrests", "iris"])
@pytest.mark.parametrize(("kind", "flags"), [("covariance", []), ("correlation", ["--standardize"])])
def test_tables_give_the_scores_from_r(cli, shared, expected, table, kind, flags):
    answer, path = expected["tables"][table][kind], shared / "tables" / f"{table}.csv"
    result = cli.json("fit", path, *flags, "-o", "model.nc")
    assert_allclose(np.sqrt(result["explained_variance"]), answer["sdev"], rtol=1e-6)
    cli("transform", "model.nc", path, "-o", "scores.csv")
    scores = pd.read_csv("scores.csv")
    assert_allclose(abs(scores.iloc[:5, -4:]), np.abs(answer["scores_first5"]), rtol=1e-6)
    assert scores.iloc[0].isin(["Alabama", "setosa"]).any()


def assert_fit(cli, arguments, anomalies):
    """Fit from the shell, compare with the SVD of a float64 matrix, and return the scores."""
    left, singular, _ = np.linalg.svd(anomalies, full_matrices=False)
    result = cli.json("fit", *arguments, "-k", 2, "-o", "model.nc", "--scores", "scores.nc")
    assert_allclose(result["explained_variance"], singular[:2] ** 2 / (len(left) - 1), rtol=1e-6)
    scores = xr.load_dataset("scores.nc", decode_coords="all").scores
    assert_allclose(abs(scores.values.reshape(-1, 2)), abs(left[:, :2] * singular[:2]), rtol=1e-4, atol=1e-3)
    return scores


def test_era5_in_grib(cli, shared):
    pytest.importorskip("cfgrib")
    path = shared / "era5-2mt-2019-03-uk.grib"
    data = xr.load_dataarray(path, indexpath="").astype(float)
    hours = data.groupby("time.hour")
    anomalies = (hours - hours.mean()) * np.cos(np.radians(data.latitude)) ** 0.5
    flags = "--weights", "coslat", "--climatology", "hour"
    scores = assert_fit(cli, [path, *flags], anomalies.values.reshape(744, -1))
    assert (scores.time == data.time).all()


def test_wrf(cli, shared):
    data = xr.load_dataset(path := shared / "wrf_cropped.nc")
    values, latitude = data.T2.values.astype(float), data.XLAT.values[0].astype(float)
    anomalies = (values - values.mean(axis=0)) * np.cos(np.radians(latitude)) ** 0.5
    assert_fit(cli, [path, "--var", "T2", "--weights", "coslat"], anomalies.reshape(4, -1))


def test_landsat_in_geotiff(cli, shared):
    data = pytest.importorskip("rioxarray").open_rasterio(path := shared / "L7_ETMs.tif")
    pixels = data.values.reshape(6, -1).T.astype(float)
    scores = assert_fit(cli, [path], pixels - pixels.mean(axis=0))
    assert (scores.rio.crs, scores.rio.transform()) == (data.rio.crs, data.rio.transform())
