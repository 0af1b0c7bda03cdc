"""What planning, long records and `save` allocate. The thresholds are lowered, so that inputs stay small."""

import pickle
import tracemalloc
from contextlib import contextmanager

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.layout import Times
from streampca.layout.times import find_time, spacing
from streampca.manifest import scan
from streampca.moments import LowRankFactor
from streampca.readers import read

RNG = np.random.default_rng(0)


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def maps(values):
    steps, ny, nx = values.shape
    coords = {"time": pd.date_range("2000", periods=steps), "lat": np.linspace(-80, 80, ny), "lon": range(nx)}
    return xr.DataArray(values, coords, name="v")


def series(count):
    times = pd.date_range("2000", periods=count, freq="min")
    return xr.DataArray(RNG.standard_normal((count, 2), "f4"), {"time": times}, ("time", "x"), name="v")


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr("streampca.models.inputs.SMALL_BATCH", 100)
    monkeypatch.setattr("streampca.models.time_settings.SMALL_BATCH", 100)
    monkeypatch.setattr("streampca.readers.times.DATES_PER_BLOCK", 4096)
    monkeypatch.setattr("streampca.layout.times.DATES_PER_BLOCK", 4096)


@pytest.mark.parametrize(("method", "kind"), [("plan", "coslat"), ("fit", "array"), ("fit", "labelled")])
def test_a_refusal_builds_nothing_of_the_size_of_the_grid(method, kind):
    data = maps(da.zeros((400, 2000, 2000), chunks=(200, -1, -1), dtype="f4"))
    full = np.broadcast_to(np.float32(2), data.shape[1:])
    given = {"array": full, "labelled": xr.DataArray(full, dims=("lat", "lon"))}
    model = sp.PCA(5, weights=given.get(kind, kind), standardize=True, climatology="month", memory="100MB")
    with allocating_under(full.size), pytest.raises(sp.InputError, match="do not fit a budget"):
        getattr(model, method)(data)


def test_deferred_weights_are_checked_at_once_and_then_belong_to_the_model(monkeypatch, tmp_path):
    data, weights = maps(RNG.normal(size=(40, 6, 5))), RNG.uniform(1, 2, (6, 5))
    expected = sp.PCA(2, weights=weights).fit(data).explained_variance_
    monkeypatch.setattr("streampca.layout.weights._PAGE", 7)
    with pytest.raises(sp.InputError, match="not negative"):
        sp.PCA(2, weights=np.where(weights < weights[-1, -1], 1, -1)).plan(data)

    given = weights.copy()
    first, second = (sp.PCA(2, weights=given).fit(part) for part in (data[:20], data[20:]))
    window = sp.PCA(2, weights=given, window=40).partial_fit(data)
    given[:] = 7
    first.save(tmp_path / "model.nc")
    copy = pickle.loads(pickle.dumps(first))
    loaded = sp.load(tmp_path / "model.nc")
    for model in window, sp.merge([first, second]), copy.update(data), loaded.update(data):
        assert_allclose(model.explained_variance_, expected)


LONG_RECORDS = [{"detrend": 2}, {"detrend": 1, "climatology": "hour"}, {"window": "1h", "detrend": 1}]


@pytest.mark.parametrize("options", LONG_RECORDS)
def test_times_made_a_block_at_a_time_give_the_same_fit(options, request):
    data = series(9000)
    whole = sp.PCA(2, **options).fit(data)
    scores = whole.transform(data)
    request.getfixturevalue("short_blocks")
    model = sp.PCA(2, **options).fit(data)
    assert_array_equal(model.explained_variance_, whole.explained_variance_)
    assert_array_equal(model.transform(data), scores)


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("options", [{}, {"detrend": 1, "climatology": "season"}, {"window": "1h"}])
def test_a_long_record_takes_less_than_another_copy_of_its_times(options, monkeypatch):
    monkeypatch.setattr("streampca.solvers.solver.SMALL_BATCH", 100)
    data = series(1_000_000)
    model = sp.PCA(1, memory="6MB", **options)
    with allocating_under(data.time.nbytes):
        model.fit(data)


def test_the_plan_does_not_grow_with_the_samples_of_a_trend():
    plans = [
        sp.PCA(1, detrend=1, memory="50MB").plan(da.zeros((count, 2), chunks=(10**5, 2)))
        for count in (10**7, 10**9)
    ]
    assert plans[1].memory < 1.01 * plans[0].memory


@pytest.mark.usefixtures("short_blocks")
def test_times_of_several_dimensions_and_their_spacing():
    stamps = np.datetime64(0, "s") + np.arange(5000).astype("m8[m]")
    times, seconds = Times(stamps[None], (2, 5000), "standard"), np.tile(60.0 * np.arange(5000), 2)
    for rows in slice(4990, 5010), np.array([9999, 3]), seconds == 120:
        assert_array_equal(times[rows], seconds[rows])
    assert_array_equal(np.asarray(times), seconds)
    assert times.extremes == (0, seconds.max())

    stamps[4096] -= 45  # the shortest step lies between two blocks
    for dates in stamps, stamps[::-1], stamps.repeat(2):
        data = xr.DataArray(np.zeros((len(dates), 1)), {"time": dates}, ("time", "x"))
        assert spacing(find_time(read(data))) == 15


@pytest.mark.usefixtures("short_blocks")
def test_long_times_and_their_bounds_are_read_as_short_ones_are(tmp_path):
    data = series(5000).to_dataset()
    starts = data.time.values
    data = data.assign_coords(edges=(("time", "end"), starts[:, None] + np.array([0, 60], "m8[s]")))
    data.time.attrs["bounds"], data.time.encoding["units"] = "edges", "minutes since 2000-01-01"
    data.to_netcdf(tmp_path / "data.nc")
    time = find_time(read(tmp_path / "data.nc"))
    assert time.position == 0
    assert_array_equal(time.at_position(0), starts)
    assert_array_equal(time.at_position(1), starts + np.timedelta64(60, "s"))
    assert_array_equal(time.valid, starts + np.timedelta64(30, "s"))


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize("slab", [50, 250])
def test_components_saved_in_slabs_are_those_saved_whole(slab, suffix, monkeypatch, tmp_path):
    values = RNG.normal(size=(30, 9, 11))
    values[:, RNG.random((9, 11)) < 0.3] = values[:, :5] = np.nan
    data = xr.Dataset({"a": maps(values), "b": maps(values).isel(lon=0, drop=True) ** 2})
    model = sp.PCA(15).fit(data)
    model.save(whole := tmp_path / f"whole.{suffix}")
    monkeypatch.setattr("streampca.models.storage.SAVING_BYTES", 6 * 8 * slab)
    model.save(slabs := tmp_path / f"slabs.{suffix}")
    xr.testing.assert_identical(sp.load(slabs).components(), model.components())
    xr.testing.assert_equal(xr.load_dataset(slabs), xr.load_dataset(whole))


def test_the_orthogonal_rows_of_a_truncation_are_saved_as_they_are():
    multiplier, state = RNG.uniform(1, 2, 50), LowRankFactor([RNG.normal(size=(20, 50))])
    state.truncate(8, multiplier, float32=True, sketched=True)
    assert state.factored(multiplier, float32=True) is state

    state.add(sample := RNG.normal(size=(1, 50)))
    rows, (stored,) = np.concatenate(state.parts), state.factored(multiplier).parts
    assert_allclose(stored.T @ stored, rows.T @ rows, atol=1e-12)
    assert np.abs(np.corrcoef(sample, stored)[0, 1:]).max() < 0.99


def test_the_plan_covers_a_daily_climatology_and_save(tmp_path):
    values = (RNG.normal(size=(420, 4)) @ RNG.normal(size=(4, 2500))).astype("f4")
    data = maps((values + RNG.standard_normal(values.shape, "f4") / 100).reshape(-1, 50, 50))
    model = sp.PCA(3, climatology="dayofyear", solver="gram", memory="50MB")
    sp.PCA(1).fit(data[:5]).save(tmp_path / "imports.nc")
    with allocating_under(model.plan(data).memory):
        model.fit(data).save(tmp_path / "model.nc")


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "g"])
def test_fingerprints_count_missing_values_as_zero_in_any_tile(dtype, order, monkeypatch):
    monkeypatch.setattr(scan, "_CACHED_VALUES", 256)
    values, vector = RNG.normal(size=(20, 500)).astype(dtype, order), scan.fingerprint_vector(500)
    values[:, 100:150], values[17, 40], values[3, 499] = np.nan, np.inf, np.nan
    expected = np.where(np.isfinite(values), values, 0).astype(float) @ vector
    assert_allclose(scan.row_fingerprints(values, vector), expected, atol=1e-12)
    assert_allclose(scan.row_fingerprints(values[3:4], vector), expected[3:4], atol=1e-12)
