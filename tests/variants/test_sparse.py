import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from cluster.probes import local_client
from growth import growth_of
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import decaying, field
from sklearn.linear_model import ElasticNet
from sklearn.utils.estimator_checks import check_estimator

import streampca as sp
from streampca.cli import main
from streampca.models.sparse.alternation import _nearest_orthonormal
from streampca.models.sparse.lasso import Lasso


def planted(n, p, width=8, seed=0):
    """Three modes, each on its own run of features."""
    random = np.random.default_rng(seed)
    data = random.normal(0, 0.3, (n, p))
    for mode, size in enumerate([3, 2, 1.3]):
        data[:, mode * width : (mode + 1) * width] += np.outer(
            random.normal(0, size, n), random.uniform(0.7, 1, width)
        )
    return data


def alternated(data, modes, regress, steps):
    """The plain algorithm on the samples themselves, with modes as columns."""
    data = (data - data.mean(axis=0)) / np.sqrt(len(data) - 1)
    axes = np.linalg.svd(data, full_matrices=False)[2][:modes].T
    for _ in range(steps):
        loadings = regress(data, data @ axes)
        left, _, right = np.linalg.svd(data.T @ (data @ loadings), full_matrices=False)
        axes = left @ right
    return (loadings / np.linalg.norm(loadings, axis=0)).T


def assert_same_modes(found, wanted, atol):
    assert_array_equal(found != 0, wanted != 0)
    assert_allclose(found * np.sign(np.vecdot(found, wanted))[:, None], wanted, atol=atol)


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("spca_penalty", {"penalty": [0.06, 0.16, 0.1, 0.5, 0.5, 0.5]}),
        ("spca_varnum", {"n_nonzero": [7, 4, 4, 1, 1, 1]}),
    ],
)
def test_pitprops_as_elasticnet_has_it(shared, expected, key, options):
    matrix = pd.read_csv(shared / "tables" / "pitprops_cor.csv", index_col=0)
    model = sp.SparsePCA(6, **options).fit_covariance(matrix, 180)
    assert_same_modes(model.components_, np.transpose(expected["tables"]["pitprops"][key]["loadings"]), 0.02)
    assert model.n_nonzero_.tolist() == [7, 4, 4, 1, 1, 1]
    assert round(model.explained_variance_ratio_.sum(), 3) == 0.758


@given(st.integers(0, 999), st.integers(2, 30), st.integers(2, 40), st.booleans())
def test_the_lasso_meets_its_optimality_conditions(seed, size, rows, counted):
    random = np.random.default_rng(seed)
    data = random.normal(size=(rows, size))
    data[:, 0] = data[:, -1]
    matrix = data.T @ data / rows + 1e-6 * np.eye(size)
    lasso = Lasso(matrix, random.normal(size=size) * (random.random(size) < 0.3), 0.1, max_cached=50)
    for _ in range(4):
        target, count = matrix @ random.normal(size=size), int(random.integers(1, size + 1))
        found = lasso.solve(target, count if counted else None)
        correlations = target - matrix @ found
        assert np.abs(correlations).max() <= lasso.penalty + 1e-8
        assert_allclose(correlations[found != 0], lasso.penalty * np.sign(found[found != 0]), atol=1e-8)
        assert np.count_nonzero(found) == count if counted else lasso.penalty == 0.1


def test_tall_data_takes_the_elastic_net():
    data, penalty, ridge = decaying(60, 8), 0.1, 0.05

    def regress(data, scores):
        total = penalty / 2 + ridge
        peer = ElasticNet(total / len(data), l1_ratio=penalty / 2 / total, fit_intercept=False, tol=1e-12)
        return peer.fit(data, scores).coef_.T

    model = sp.SparsePCA(2, penalty, ridge=ridge).fit(data)
    assert_same_modes(model.components_, alternated(data, 2, regress, 600), 1e-6)
    assert (model.report_.solver, model.report_.passes) == ("elastic net", 1)


@pytest.mark.parametrize("shape", [(40, 300), (150, 8000)])
def test_wide_data_takes_soft_thresholding(shape):
    def regress(data, scores):
        images = data.T @ scores
        return np.sign(images) * np.maximum(np.abs(images) - 0.15, 0)

    data = planted(*shape, width=40)
    model = sp.SparsePCA(3, penalty=0.3, ridge=np.inf, memory="200MB").fit(data)
    assert_same_modes(model.components_, alternated(data, 3, regress, 800), 2e-6)
    assert model.report_.solver == "thresholding"
    assert model.report_.passes < 12


@pytest.mark.parametrize("shape", [(500, 40), (100, 400), (150, 8000)])
def test_planted_features_are_found(shape):
    model = sp.SparsePCA(3, n_nonzero=8).fit(planted(*shape))
    assert [np.flatnonzero(mode).tolist() for mode in model.components_] == np.arange(24).reshape(
        3, 8
    ).tolist()


@pytest.mark.parametrize("ridge", [None, np.inf])
@pytest.mark.parametrize(("seed", "count"), [(0, 10), (2, 3), (3, 30), (1, 40)])
def test_counts_are_met_where_retuning_would_cycle(seed, count, ridge):
    data = decaying(500, 40, seed)
    model = sp.SparsePCA(5, n_nonzero=count, ridge=ridge).fit(data)
    assert (model.n_nonzero_ == count).all()
    shuffled = sp.SparsePCA(5, n_nonzero=count, ridge=ridge).fit(data[::-1])
    assert_allclose(shuffled.components_, model.components_, atol=1e-6)


def test_no_penalty_is_pca():
    data = decaying(300, 12)
    model, plain = sp.SparsePCA(3, penalty=0).fit(data), sp.PCA(3).fit(data)
    assert_allclose(model.components_, plain.components_, atol=1e-8)
    assert_allclose(model.explained_variance_, plain.explained_variance_)


def test_scores_and_adjusted_variance():
    data = decaying(300, 12) + 7
    model = sp.SparsePCA(4, n_nonzero=5)
    scores = model.fit_transform(data)
    assert_allclose(scores, (data - data.mean(axis=0)) @ model.components_.T, atol=1e-12)
    adjusted = np.linalg.qr(scores, mode="r").diagonal() ** 2 / 299
    assert_allclose(model.explained_variance_ratio_, adjusted / data.var(axis=0, ddof=1).sum())
    assert_allclose(model.transform(model.inverse_transform(scores)), scores, atol=1e-12)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("ridge", [None, np.inf])
def test_units_copies_and_constants(scale, ridge):
    data = planted(300, 30)
    data[:, 28], data[:, 29] = data[:, 0], 4
    expected = sp.SparsePCA(3, n_nonzero=[9, 8, 1], ridge=ridge).fit(data)
    model = sp.SparsePCA(3, n_nonzero=[9, 8, 1], ridge=ridge).fit(data * scale)
    assert_allclose(model.components_, expected.components_, atol=1e-3)
    assert model.n_nonzero_.tolist() == [9, 8, 1]


@pytest.mark.parametrize("shape", [(300, 30), (60, 100)])
def test_batches_merges_and_a_saved_state_give_the_fit(tmp_path, shape):
    data = planted(*shape)
    first, second, third = np.split(data, 3)

    def new():
        return sp.SparsePCA(3, penalty=0.1, standardize=True)

    expected = new().fit(data).components_
    new().partial_fit(first).partial_fit(second).save(tmp_path / "model.nc")
    for model in (
        new().fit(iter([first, second, third])),
        new().fit(data[: 2 * len(first)]).partial_fit(third),
        sp.load(tmp_path / "model.nc").partial_fit(third),
        sp.merge([new().fit(first), new().fit(second), new().fit(third)]),
    ):
        assert_allclose(model.components_, expected, atol=1e-6)
    if len(data) > 100:
        assert_allclose(new().fit_covariance(np.cov(data.T), 300).components_, expected, atol=1e-6)


@pytest.mark.parametrize("chunks", [{"time": 7}, {"lat": 2, "lon": 3}])
def test_labels_masks_and_chunks(tmp_path, chunks):
    data, options = field(), {"n_nonzero": 6, "weights": "coslat", "climatology": "month"}
    data.chunk(chunks).to_zarr(path := tmp_path / "in.zarr", consolidated=False)
    model = sp.SparsePCA(3, **options).fit(path)
    anomalies = (data.groupby("time.month") - data.groupby("time.month").mean()) * np.cos(
        np.radians(data.lat)
    ) ** 0.5
    expected = sp.SparsePCA(3, n_nonzero=6).fit(anomalies.values)
    assert_allclose(model.components().values.reshape(3, -1), expected.components_, atol=1e-6)
    assert_array_equal(model.components()[0].isnull(), data[0].isnull())
    model.save(tmp_path / "model.zarr", state=False)
    scores = sp.load(tmp_path / "model.zarr").transform(data.sortby("lat", ascending=False))
    assert_allclose(scores, expected.transform(anomalies.values), atol=1e-5)


@pytest.mark.parametrize("shape", [(200, 30), (150, 8000)])
def test_gaps_at_their_mean_and_weights(shape):
    data, counts = planted(*shape), np.arange(shape[0]) % 3
    data[::7, 3] = np.nan
    repeated = data.repeat(counts, axis=0)
    mean = np.nanmean(repeated, axis=0)
    model = sp.SparsePCA(3, penalty=0.5, missing="mean").fit(data, sample_weight=counts)
    expected = sp.SparsePCA(3, penalty=0.5).fit(np.where(np.isnan(repeated), mean, repeated))
    assert_allclose(
        model.transform(data), expected.transform(np.where(np.isnan(data), mean, data)), atol=1e-4
    )


@pytest.mark.parametrize(("shape", "chunks"), [((20_000, 300), (500, 300)), ((600, 10_000), (600, 500))])
def test_the_budget_that_a_refusal_names_is_kept(tmp_path, shape, chunks):
    data = planted(*shape)
    xr.DataArray(data, name="x").chunk(dim_0=chunks[0], dim_1=chunks[1]).to_zarr(
        path := tmp_path / "in.zarr", consolidated=False
    )
    expected = sp.SparsePCA(3, penalty=0.5).fit(path).components_
    with pytest.raises(sp.InputError, match=r"memory='\d+MB'") as refusal:
        sp.SparsePCA(3, penalty=0.5, memory="100kB").fit(path)
    budget = int(str(refusal.value).split("'")[1].removesuffix("MB")) * 10**6
    tracemalloc.start()
    try:
        model = sp.SparsePCA(3, penalty=0.5, memory=budget).fit(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < budget < data.nbytes
    assert_allclose(model.components_, expected, atol=1e-6)


@pytest.mark.parametrize("memory", [50e6, 130e6])
def test_passes_stay_within_the_budget(tmp_path, memory):
    data = xr.DataArray(planted(600, 10_000), name="x")
    data.chunk(dim_0=20).to_zarr(path := tmp_path / "in.zarr", consolidated=False)
    assert growth_of("sp.SparsePCA(3, penalty=0.5, memory=memory).fit(path)", path, memory) < memory


def test_few_samples_give_the_same_modes_whether_kept_or_read_again():
    data = planted(200, 5000)
    kept, read_again = (sp.SparsePCA(3, n_nonzero=8, memory=size).fit(data) for size in ("4GB", "25MB"))
    assert kept.report_.passes < read_again.report_.passes
    assert_same_modes(read_again.components_, kept.components_, 1e-6)


@pytest.mark.parametrize(
    ("shape", "times"), [((200, 1500), 1), ((600, 2000), 2), ((2000, 200), 1), ((2100, 2100), 3)]
)
def test_the_budget_does_not_change_thresholded_modes(shape, times):
    """On this data the retuning cycles, so the result shows any difference in the path."""
    data, model = decaying(*shape, seed=1).astype("f4"), sp.SparsePCA(5, n_nonzero=10, ridge=np.inf)
    expected = model.set_params(memory="8GB").fit(data).components_
    with pytest.raises(sp.InputError, match="set memory=") as refusal:
        model.set_params(memory="100kB").fit(data)
    least = int(str(refusal.value).split("'")[1].removesuffix("MB")) * 10**6
    assert_same_modes(model.set_params(memory=times * least).fit(data).components_, expected, 1e-6)


@pytest.mark.parametrize("shape", [(40, 300), (150, 8000)])
def test_wide_data_with_a_feature_in_far_larger_units(shape):
    data = planted(*shape)
    data[:, -1] *= 1e6
    model = sp.SparsePCA(2, n_nonzero=[1, 8]).fit(data)
    assert [np.flatnonzero(mode).tolist() for mode in model.components_] == [[shape[1] - 1], list(range(8))]


def test_on_a_cluster():
    inputs = [xr.DataArray(planted(*shape), name="x") for shape in [(400, 30), (150, 8000)]]
    expected = [sp.SparsePCA(3, penalty=0.5).fit(data).components_ for data in inputs]
    with local_client(2) as client, client.as_current():
        for data, wanted in zip(inputs, expected, strict=True):
            assert_allclose(
                sp.SparsePCA(3, penalty=0.5).fit(data.chunk(dim_0=50)).components_, wanted, atol=1e-6
            )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either `penalty` or `n_nonzero`"),
        ({"penalty": 1, "n_nonzero": 2}, "either `penalty` or `n_nonzero`"),
        ({"penalty": [1, 2]}, "each of the 3 modes"),
        ({"penalty": [1, [2], "3"]}, "not valid"),
        ({"penalty": -1}, "at least 0"),
        ({"n_nonzero": 2.5}, "a count"),
        ({"penalty": 1e3}, "no loading"),
        ({"penalty": 0.1, "ridge": 0}, "ridge"),
        ({"penalty": 0.1, "n_components": None}, "n_components"),
        ({"penalty": 0.1, "n_components": 13}, "too many"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.SparsePCA(**{"n_components": 3, **options}).fit(decaying(100, 12))


def test_too_few_steps_or_samples_are_refused():
    data = decaying(100, 12)
    model = sp.SparsePCA(3, penalty=0.01).fit(data)
    before = model.components_.copy()
    with pytest.raises(sp.AccuracyError, match="max_iter=3"):
        model.set_params(max_iter=3).fit(data[:50])
    assert_array_equal(model.components_, before)
    for rows in (1, 3):
        early = sp.SparsePCA(3, penalty=0.01).partial_fit(data[:rows])
        with pytest.raises(sp.InputError, match="varies in"):
            early.spectrum()
        assert_allclose(early.partial_fit(data[rows:]).components_, before, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "model"),
    [
        ("sparse -k 2 --n-nonzero 5,3", lambda: sp.SparsePCA(2, n_nonzero=[5, 3])),
        ("sparse -k 2 --penalty 0.5 --ridge inf", lambda: sp.SparsePCA(2, 0.5, ridge=np.inf)),
        ("kernel -k 2 --gamma 0.01", lambda: sp.KernelPCA(2, gamma=0.01)),
        ("robust --penalty 0.08", lambda: sp.RobustPCA(penalty=0.08)),
    ],
)
def test_the_command_line_fits_each_method(tmp_path, monkeypatch, flags, model):
    monkeypatch.chdir(tmp_path)
    field().to_netcdf("in.nc")
    result = CliRunner().invoke(
        main, f"fit in.nc -o model.nc --json --method {flags}", catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    assert_allclose(
        json.loads(result.stdout)["explained_variance"], model().fit(field()).explained_variance_, 1e-5
    )
    assert CliRunner().invoke(main, "info model.nc", catch_exceptions=False).exit_code == 0
    assert "--method pca" in CliRunner().invoke(main, "info model.nc --rules").stderr
    advice = "--method pca" if flags.startswith("sparse") else "`calibrate`"
    assert advice in CliRunner().invoke(main, "monitor model.nc in.nc").stderr


@pytest.mark.filterwarnings("ignore")
def test_the_estimator_checks():
    results = check_estimator(sp.SparsePCA(1, n_nonzero=2), on_fail=None)
    assert not [result["check_name"] for result in results if result["status"] == "failed"]


@pytest.mark.parametrize("shared", [0, 1000])
def test_the_polar_factor_of_rows_that_are_far_from_parallel_or_close(shared):
    rows = np.random.default_rng(0).normal(size=(4, 30)) + shared
    left, _, right = np.linalg.svd(rows, full_matrices=False)
    np.testing.assert_allclose(_nearest_orthonormal(rows), left @ right, atol=1e-10)
