"""Principal oscillation patterns, against a dense propagator and against xeofs."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from growth import growth_of
from numpy.testing import assert_allclose, assert_array_equal
from waves import driven, ocean, oscillations, prepared, unmasked, waves

import streampca as sp

SEASONAL = {"weights": "coslat", "climatology": "month"}


def assert_modes(model, anomalies, follows=None):
    values, patterns = oscillations(anomalies, model.n_pca, follows)
    order = np.argsort(model.eigenvalues_)
    assert_allclose(model.eigenvalues_[order], values, atol=1e-6)
    assert_allclose(unmasked(model)[order], patterns, atol=1e-6)


@pytest.mark.parametrize("solver", ["covariance", "gram", "tsqr", "randomized"])
@pytest.mark.parametrize(
    ("shape", "chunks"), [((240, 3, 5), {"time": 70}), ((61, 12, 20), {"lat": 5}), ((300, 15, 20), None)]
)
def test_every_solver_with_masks_weights_and_a_climatology(shape, chunks, solver):
    data = ocean(*shape)
    model = sp.POP(n_pca=9, solver=solver, **SEASONAL).fit(data if chunks is None else data.chunk(chunks))
    assert model.report_.solver == solver
    assert_modes(model, prepared(data))


def test_iteration_settles_components_that_are_noise():
    values = waves(900, 900)
    assert_modes(sp.POP(n_pca=12, solver="randomized").fit(values), values - values.mean(axis=0))


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_base_period_and_standardizing(solver):
    data, base = ocean(120, 5, 8), ("2001", "2005")
    model = sp.POP(n_pca=6, solver=solver, base_period=base, standardize=True, **SEASONAL).fit(data)
    assert_modes(model, prepared(data, slice(*base), standardize=True))


@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.parametrize("lazy", [False, True])
def test_no_step_crosses_a_hole_a_member_or_an_empty_sample(lazy, solver):
    members = xr.concat([ocean(60, 3, 4, seed) for seed in range(2)], "member").drop_isel(time=[20, 21])
    members[1, 40] = np.nan
    model = sp.POP(n_pca=5, dim=["member", "time"], solver=solver).fit(
        members.chunk(time=7) if lazy else members
    )
    values = np.delete(members.values.reshape(116, -1), 98, axis=0)
    values = values[:, ~np.isnan(values[0])]
    assert_modes(model, values - values.mean(axis=0), ~np.isin(np.arange(114), [19, 57, 77, 97]))


def test_scores_follow_the_dynamics_and_rebuild_the_data():
    values = waves(300, 12)
    model, pca = sp.POP(n_pca=7), sp.PCA(7).fit(values)
    scores, smooth = model.fit_transform(values), pca.inverse_transform(pca.transform(values))
    assert_allclose(model.inverse_transform(scores), smooth, atol=1e-10)
    for score, value in zip(scores.T, model.eigenvalues_, strict=True):
        assert np.vdot(score[:-1], score[1:]) / np.vdot(score[:-1], score[:-1]) == pytest.approx(value)
    assert_array_equal(sp.POP(2, n_pca=7).fit(values).eigenvalues_, model.eigenvalues_[:2])


def test_each_mode_adds_the_most_variance_to_those_before_it():
    values = waves(200, 12).cumsum(axis=0)  # whose scores correlate
    model = sp.POP(n_pca=12)
    scores, anomalies = model.fit_transform(values), values - values.mean(axis=0)

    def explained(modes):
        parts = np.hstack([scores[:, modes].real, scores[:, modes].imag])
        return np.square(parts @ np.linalg.lstsq(parts, anomalies, rcond=1e-10)[0]).sum() / 199

    for mode, total in enumerate(np.cumsum(model.explained_variance_)):
        totals = [explained([*range(mode), other]) for other in range(mode, model.n_components_)]
        assert total == pytest.approx(totals[0]) == max(totals)
    assert model.explained_variance_ratio_.sum() == pytest.approx(1)


def test_float32_data_is_multiplied_in_float64():
    values = (280 + np.random.default_rng(0).normal(size=(400, 13_000))).astype(np.float32)
    assert sp.PCA(12).plan(values).precision == "float32"
    assert sp.POP(n_pca=12).fit(values).report_.precision == "float64"


def test_a_damped_wave_is_one_mode():
    random, x = np.random.default_rng(0), np.arange(0, 360, 5.0)
    series = driven(20_000, np.exp(-1 / 30 + 2j * np.pi / 45), random)
    values = np.outer(series, np.exp(-2j * np.pi * x / 120)).real + random.normal(size=(20_000, 72)) / 2
    model = sp.POP(n_pca=8).fit(values)
    assert model.explained_variance_[0] > 100 * model.explained_variance_[1]
    assert model.periods()[0] == pytest.approx(45, rel=0.03)
    assert model.damping_times()[0] == pytest.approx(30, rel=0.1)
    assert 2 * np.pi / np.polyfit(x, np.unwrap(model.phase()[0]), 1)[0] == pytest.approx(-120, rel=0.01)


@pytest.mark.parametrize(
    ("times", "step", "units"),
    [
        (pd.date_range("2000", periods=60, freq="6h"), 0.25, "days"),
        (pd.date_range("2000", periods=60, freq="MS"), 1, "months"),
        (pd.date_range("2000", periods=60, freq="YS"), 12, "months"),
        (pd.date_range("2000", periods=60, freq="ME"), 1, "months"),
        (pd.date_range("2000", periods=60, freq="31D"), 31, "days"),
        (pd.date_range("2000", periods=60, freq="45D"), 45, "days"),
        (xr.date_range("2000", periods=60, freq="30D", calendar="360_day"), 1, "months"),
        (xr.date_range("2000", periods=60, freq="5D", calendar="noleap"), 5, "days"),
        (pd.to_timedelta(np.arange(60) * 12, "h"), 0.5, "days"),
        (xr.Variable("time", np.arange(60, dtype="f4") / 10, {"units": "s"}), 0.1, "s"),
        (None, 1, "steps"),
    ],
)
def test_times_are_in_the_units_of_the_axis(times, step, units):
    steps = np.arange(60)[:, None]
    values = np.exp(-steps / 20) * np.cos(np.arange(5) - 2 * np.pi * steps / 8)
    data = xr.DataArray(values, {} if times is None else {"time": times}, ("time", "x"))
    model = sp.POP(n_pca=2, center=False).fit(data)
    assert_allclose([model.periods(), model.damping_times()], [[8 * step], [20 * step]], rtol=1e-6)
    assert model.periods().units == model.damping_times().units == units


def test_xeofs_agrees():
    data = ocean(200, 5, 6)
    peer = pytest.importorskip("xeofs").single.POP(6, n_pca_modes=6, use_coslat=True, solver="full")
    peer.fit(data, "time")
    model = sp.POP(n_pca=6, weights="coslat").fit(data)
    for index, value in enumerate(model.eigenvalues_):
        mode = {"mode": int(np.abs(peer.eigenvalues().values - value).argmin())}
        assert_allclose(model.periods()[index], peer.periods()[mode], rtol=1e-6)
        assert_allclose(model.damping_times()[index], peer.damping_times()[mode], rtol=1e-6)
        theirs = peer.components()[mode]
        overlap = (model.components()[index] * theirs.conj()).sum() / np.sqrt((abs(theirs) ** 2).sum())
        assert_allclose(abs(overlap), 1, atol=1e-9)


def test_a_model_comes_back_from_its_file(tmp_path):
    (data := ocean(60, 4, 5)).to_netcdf(tmp_path / "data.nc")
    model = sp.POP(3, n_pca=0.99, **SEASONAL).fit(tmp_path / "data.nc")
    model.save(tmp_path / "model.nc")
    same = sp.load(tmp_path / "model.nc")
    xr.testing.assert_identical(same.spectrum(), model.spectrum())
    same.transform(tmp_path / "data.nc", out=tmp_path / "scores.zarr")
    whole = model.inverse_transform(model.transform(data))
    assert_allclose(same.inverse_transform(tmp_path / "scores.zarr"), whole, atol=1e-10)


def test_scores_that_outgrow_the_budget_are_never_held(tmp_path):
    values = np.random.default_rng(0).standard_normal((600_000, 20), np.float32)
    xr.DataArray(values, name="x").chunk(dim_0=10_000).to_zarr(
        path := tmp_path / "x.zarr", consolidated=False
    )
    assert growth_of("sp.POP(n_pca=20, memory=memory).fit(path)", path, 70e6) <= 70e6


DATA = ocean(48, 3, 4)
REFUSED = {
    "needs even steps": (DATA.assign_coords(time=np.r_[:47, 47.5]), {}),
    "to increase": (DATA[::-1], {}),
    "n_pca=20 is too many": (DATA, {"n_pca": 20}),
    "n_pca=11 is too many": (DATA, {"n_pca": 11}),
    "n_pca=1.5": (DATA, {"n_pca": 1.5}),
    "set n_pca=2": (np.cos(np.arange(30) / 2 - np.arange(100)[:, None] / 3), {}),
    "too few samples follow": (DATA[[0, 1, 2, 4, 6, 8, 10, 11]], {"n_pca": 5}),
    "oscillations of 20 samples": (np.zeros((20, 50_000)), {"memory": "20MB"}),
    "Complex data": (DATA + 0j, {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    data, options = REFUSED[message]
    with pytest.raises(sp.InputError, match=message):
        sp.POP(**options).fit(data)
