"""Hilbert and complex EOFs, against a dense SVD of the complex signal and against xeofs."""

import pickle
import re

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client
from growth import growth_of
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_within
from waves import analytic, complex_modes, ocean, prepared, unmasked, waves

import streampca as sp
from streampca.models.hilbert.signals import AnalyticSignal

SOLVERS = ["covariance", "gram", "randomized"]
SEASONAL = {"weights": "coslat", "climatology": "month"}


def assert_modes(model, signal, data=None, within=1e-6):
    variances, ratios, components, scores = complex_modes(signal, model.n_components_)
    errors = np.abs(model.explained_variance_ / variances - 1)
    assert (errors <= np.minimum(model.spectrum()["solver_error"] + 1e-13, 1e-6)).all()
    assert_allclose(model.explained_variance_ratio_, ratios, rtol=1e-6)
    assert_allclose(unmasked(model), components, atol=within)
    if data is not None:
        assert_allclose(model.transform(data), scores, atol=within * np.abs(scores).max())


def wind(*shape):
    """Complex data whose land is NaN in the real part alone, as assigning NaN leaves it."""
    data = ocean(*shape) + 1j * ocean(*shape, seed=5)
    data.values[np.isnan(data.values)] = np.nan
    return data


@pytest.mark.parametrize("padding", ["exp", None])
@pytest.mark.parametrize("n", [3, 4, 17, 50])
def test_the_transform_and_its_adjoint(n, padding):
    signal, matrix = AnalyticSignal((n,), 0, padding is not None), analytic(np.eye(n), padding)
    assert_allclose(signal.apply(np.eye(n)).T, matrix, atol=1e-12)
    assert_allclose(signal.adjoint(1j * np.eye(n)).T, 1j * matrix.conj().T, atol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("shape", "chunks"), [((240, 3, 5), {"time": 70}), ((61, 12, 20), {"lat": 5}), ((150, 9, 16), None)]
)
def test_every_solver_with_masks_weights_and_a_climatology(shape, chunks, solver):
    data = ocean(*shape)
    given = data if chunks is None else data.chunk(chunks)
    model = sp.HilbertPCA(4, solver=solver, **SEASONAL).fit(given)
    assert model.report_.solver == solver
    assert_modes(model, analytic(prepared(data)), given)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_base_period_and_standardizing(solver):
    data, base = ocean(120, 5, 8), ("2001", "2005")
    model = sp.HilbertPCA(3, padding=None, solver=solver, base_period=base, standardize=True, **SEASONAL)
    assert_modes(model.fit(data), analytic(prepared(data, slice(*base), standardize=True), None))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("chunks", [None, {"time": 25}, {"lon": 3}])
def test_complex_data_is_not_transformed(chunks, solver):
    data = wind(96, 7, 9)
    given = data if chunks is None else data.chunk(chunks)
    model = sp.HilbertPCA(4, solver=solver, standardize=True, **SEASONAL).fit(given)
    assert_modes(model, prepared(data, standardize=True), given)
    assert model.components().dims == ("mode", "lat", "lon")
    assert (model.n_features_in_, model.report_.masked_features) == (63, 9)
    assert_allclose(model.mean_, data.values.mean(axis=0).ravel())


@pytest.mark.parametrize("solver", ["gram", "randomized"])
def test_small_blocks_keep_the_parts_of_a_feature_together(solver):
    values = waves(30, 20_001) + 1j * waves(30, 20_001, seed=1)
    model = sp.HilbertPCA(2, solver=solver, standardize=True, memory="20MB").fit(values)
    assert_modes(model, (values - values.mean(axis=0)) / values.std(axis=0, ddof=1))


@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, dask.array.from_array])
def test_complex_arrays_with_weights_come_back_whole(wrap):
    values, weights = waves(40, 6) + 1j * waves(40, 6, seed=1), np.arange(1.0, 7)
    model = sp.HilbertPCA(6, weights=weights)
    scores = model.fit_transform(wrap(values))
    assert_modes(model, (values - values.mean(axis=0)) * weights)
    assert_allclose(model.inverse_transform(scores), values, atol=1e-10)
    with pytest.raises(sp.InputError, match="fitted to complex data"):
        model.transform(values.real)


def test_tall_data_in_several_groups_of_columns():
    values = waves(20_000, 40)
    model = sp.HilbertPCA(3, memory="30MB").fit(values)
    assert (model.report_.solver, model.report_.passes > 3) == ("covariance", True)
    assert_modes(model, analytic(values - values.mean(axis=0)))


def test_float32_products_own_up_to_their_error():
    values = (280 + waves(400, 13_000)).astype(np.float32)
    model = sp.HilbertPCA(3, solver="gram").fit(values)
    assert model.report_.precision == "float32"
    anomalies, matrix = values - values.mean(axis=0, dtype=float), analytic(np.eye(400))
    truth = np.linalg.eigvalsh(matrix @ (anomalies @ anomalies.T) @ matrix.conj().T)[::-1] / 399
    assert_within(model, truth)


def test_a_flat_spectrum_outlasts_restarts():
    values = np.random.default_rng(0).normal(size=(400, 300))
    model = sp.HilbertPCA(2, solver="randomized").fit(values)
    assert_modes(model, analytic(values - values.mean(axis=0)), within=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_member_is_transformed_by_itself(solver):
    members = xr.concat([ocean(48, 3, 4, seed) for seed in range(3)], "member").transpose("time", ...)
    model = sp.HilbertPCA(3, dim=["time", "member"], solver=solver).fit(members)
    values = (members - members.mean(["time", "member"])).values.reshape(48, 3, -1)
    values = values[..., ~np.isnan(values[0, 0])]
    signal = np.stack([analytic(values[:, member]) for member in range(3)], axis=1).reshape(144, -1)
    assert_modes(model, signal)
    assert_allclose(model.transform(members).values.reshape(144, 3), complex_modes(signal, 3)[3], atol=1e-5)


@pytest.mark.parametrize("dims", [("time", "model"), ("depth", "member")])
def test_series_with_no_times_do_not_run_along_the_members(dims):
    values = np.stack([waves(30, 5, seed) for seed in range(4)], axis=1)
    anomalies = values - values.mean(axis=(0, 1))
    signal = np.stack([analytic(anomalies[:, member]) for member in range(4)], axis=1).reshape(120, -1)
    assert_modes(sp.HilbertPCA(dim=dims).fit(xr.DataArray(values, dims=(*dims, "x"))), signal)


def test_a_given_climatology_of_complex_data():
    data = wind(48, 3, 4)
    model = sp.HilbertPCA(weights="coslat", climatology=data.groupby("time.month").mean()).fit(data)
    assert_modes(model, prepared(data), data)
    assert len(model.get_feature_names_out(range(12))) == 2


def test_a_travelling_wave_is_one_mode():
    x, t = np.arange(0, 360, 5.0), np.arange(600)
    values = np.cos(2 * np.pi * (x / 120 - t[:, None] / 45)) + np.random.default_rng(0).normal(size=(600, 72))
    model = sp.HilbertPCA(2)
    scores = model.fit_transform(values)
    assert model.explained_variance_[0] > 10 * model.explained_variance_[1]
    assert 2 * np.pi / np.polyfit(x, np.unwrap(model.phase()[0]), 1)[0] == pytest.approx(-120, rel=0.01)
    assert 2 * np.pi / np.polyfit(t, np.unwrap(np.angle(scores[:, 0])), 1)[0] == pytest.approx(45, rel=0.01)
    assert_allclose(model.amplitude()[0], 72**-0.5, rtol=0.25)


@pytest.mark.parametrize("kind", ["exp", None, "complex"])
def test_xeofs_agrees(kind):
    single = pytest.importorskip("xeofs").single
    data, options = ocean(90, 6, 8), {"n_modes": 3, "use_coslat": True, "solver": "full"}
    if kind == "complex":
        data, peer = data + 1j * ocean(90, 6, 8, seed=5), single.ComplexEOF(**options)
    else:
        peer = single.HilbertEOF(padding=kind, **options)
    peer.fit(data, "time")
    model = sp.HilbertPCA(3, padding=None if kind is None else "exp", weights="coslat").fit(data)
    pairs = [(model, peer)]
    rotator = single.ComplexEOFRotator if kind == "complex" else single.HilbertEOFRotator
    pairs.append((model.rotate(), rotator(3, rtol=1e-15).fit(peer)))
    for ours, theirs in pairs:
        assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio(), rtol=1e-6)
        assert_allclose(ours.explained_variance_, theirs.explained_variance(), rtol=1e-6)
        turn = (ours.components() * theirs.components()).sum(["lat", "lon"])  # theirs are the conjugates
        assert_allclose(abs(turn), 1, atol=1e-9)
        assert_allclose(ours.transform(data) * turn, theirs.scores().transpose("time", ...), atol=1e-4)


@pytest.mark.parametrize("method", ["varimax", "promax"])
def test_rotation_keeps_the_reconstruction(method):
    model = sp.HilbertPCA(3).fit(values := waves(200, 15))
    scores = (rotated := model.rotate(method)).transform(values)
    assert_allclose(rotated.inverse_transform(scores), model.inverse_transform(model.transform(values)))
    assert_allclose(scores.var(axis=0, ddof=1), rotated.explained_variance_)
    assert np.allclose(np.corrcoef(scores.T), np.eye(3)) == (method == "varimax")


@pytest.mark.parametrize("make", [ocean, wind])
@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_models_and_scores_come_back_from_files(make, suffix, tmp_path):
    data = make(60, 4, 5)
    model = sp.HilbertPCA(3, **SEASONAL).fit(data).rotate()
    model.save(tmp_path / f"model{suffix}")
    scores = model.transform(data)
    for same in sp.load(tmp_path / f"model{suffix}"), pickle.loads(pickle.dumps(model)):
        assert same.derivation_ == "varimax rotation"
        assert_array_equal(same.components_, model.components_)
        assert_allclose(same.transform(data.isel(lat=slice(None, None, -1))), scores, atol=1e-10)
    model.transform(data, out=(path := tmp_path / f"scores{suffix}"))
    whole = model.inverse_transform(scores)
    assert whole.dtype == data.dtype
    assert_allclose(model.inverse_transform(path), whole, atol=1e-10)
    apart = sum(model.inverse_transform(scores.sel(mode=mode)) for mode in (1, [3, 2]))
    assert_allclose(apart - model.inverse_transform(0 * scores), whole, atol=1e-10)


def test_a_table_gives_a_table(tmp_path):
    table = pd.DataFrame(waves(50, 4), pd.date_range("2020", periods=50, name="time"), list("abcd"))
    model = sp.HilbertPCA(4).fit(table)
    pd.testing.assert_frame_equal(model.inverse_transform(model.transform(table)), table, check_freq=False)
    model.transform(table, out=tmp_path / "scores.csv")
    assert list(pd.read_csv(tmp_path / "scores.csv")) == ["time", "mode", "part", "scores"]
    with pytest.raises(sp.InputError):
        model.inverse_transform(tmp_path / "scores.csv")


DATA = ocean(48, 3, 4)
GRID = xr.DataArray(waves(12, 5).reshape(3, 4, 5), dims=("a", "b", "x"))
REFUSED = {
    "after time=2000-10-01 is 2 times": (DATA.drop_isel(time=10), {}),
    "needs even steps": (DATA, {"months": "DJF"}),
    "after depth=46": (DATA.rename(time="depth").assign_coords(depth=np.r_[:47, 47.5]), {}),
    "to increase": (DATA[::-1], {}),
    "sample 5 lacks values": (DATA.where(DATA.time != DATA.time[5]), {}),
    "padding='none'": (DATA, {"padding": "none"}),
    "solver='tsqr'": (DATA, {"solver": "tsqr"}),
    "n_components=0.9": (DATA, {"n_components": 0.9}),
    "at most 10 modes": (DATA + 0j, {"n_components": 11}),
    "every variable must be": (xr.Dataset({"a": DATA, "b": DATA + 0j}), {}),
    "`climatology` is real": (DATA + 0j, {"climatology": DATA.groupby("time.month").mean()}),
    "have one weight": (np.ones((9, 2), complex), {"weights": [1, 2, 3, 4]}),
    "'member' changes along": (DATA.assign_coords(member=("time", np.arange(48) // 24)), {}),
    "stacked": (GRID.stack(sample=("a", "b")), {"dim": "sample"}),
    "cannot tell along which": (GRID, {"dim": ["a", "b"]}),
    "iterator": (iter([DATA]), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    data, options = REFUSED[message]
    with pytest.raises(sp.InputError, match=message):
        sp.HilbertPCA(**options).fit(data)


def test_scoring_refuses_a_broken_series(tmp_path):
    model = sp.HilbertPCA().fit(DATA)
    for message in "needs even steps", "sample 5 lacks values":
        with pytest.raises(sp.InputError, match=message):
            model.transform(DATA.drop_isel(time=5) if "even" in message else REFUSED[message][0])
    with pytest.raises(sp.InputError, match="cannot be appended"):
        model.transform(DATA, out=tmp_path / "scores.nc", append=True)
    for score in model.transform, model.fit_transform:
        with pytest.raises(sp.InputError, match="list column"):
            score(DATA, out=tmp_path / "scores.parquet", column="scores")


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_mode_with_no_variance_is_refused(solver):
    wave = np.cos(np.arange(30) / 2 - np.arange(100)[:, None] / 3)
    assert sp.HilbertPCA(2, solver=solver).fit(wave).explained_variance_ratio_.sum() == pytest.approx(1)
    for values in wave, np.ones((20, 5)):
        with pytest.raises(sp.AccuracyError, match="ask for fewer modes"):
            sp.HilbertPCA(3, solver=solver).fit(values)


@pytest.mark.parametrize("shape", [(100_000, 12), (300, 15_000), (2000, 2000)])
def test_the_budget_that_a_refusal_names_is_kept(shape, tmp_path):
    xr.DataArray(waves(*shape), name="x").chunk(dim_0=shape[0] // 40).to_zarr(
        path := tmp_path / "x.zarr", consolidated=False
    )
    with pytest.raises(sp.InputError, match="memory=") as refusal:
        sp.HilbertPCA(3, memory="10MB").fit(path)
    memory = dask.utils.parse_bytes(re.search("memory='(.*?)'", str(refusal.value))[1])
    assert growth_of("sp.HilbertPCA(3, memory=memory).fit(path)", path, memory) <= memory


def test_workers_give_the_same_modes():
    with Client(n_workers=2, threads_per_worker=1, processes=False, dashboard_address=None):
        for data in ocean(60, 4, 6), wind(60, 4, 6):
            signal = prepared(data) if data.dtype.kind == "c" else analytic(prepared(data))
            for solver in SOLVERS:
                model = sp.HilbertPCA(2, solver=solver, **SEASONAL).fit(lazy := data.chunk(time=20))
                assert_modes(model, signal, lazy)
        assert sp.POP(n_pca=4).fit(lazy.real).eigenvalues_ == pytest.approx(
            sp.POP(n_pca=4).fit(data.real).eigenvalues_
        )
