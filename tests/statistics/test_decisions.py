import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from known_spectra import planted
from sklearn.covariance import ledoit_wolf, oas

import streampca as sp
from streampca.eigensystem import orientation

DATA = planted(np.random.default_rng(0), 400, 20) * np.linspace(1, 1.1, 20) + 50
DERIVE = {
    "truncate": lambda pca: pca.truncate(3),
    "varimax": lambda pca: pca.rotate("varimax"),
    "promax": lambda pca: pca.rotate("promax"),
    "oas": lambda pca: pca.shrink("oas"),
    "spiked": lambda pca: pca.shrink("spiked"),
}


@given(st.integers(0, 10_000), st.integers(10, 60), st.integers(4, 60), st.integers(1, 3))
def test_identities(seed, n, p, k):
    data = np.random.default_rng(seed).normal(size=(n, p)) * np.arange(1, p + 1) + 100
    pca = sp.PCA(k).fit(data)
    scores, (discarded, _) = pca.transform(data), pca.eigensystem_.discarded(k)
    np.testing.assert_allclose(scores.mean(0), 0, atol=1e-9)
    np.testing.assert_allclose(scores.T @ scores / (n - 1), np.diag(pca.explained_variance_), atol=1e-6)
    assert pca.explained_variance_.sum() + discarded == pytest.approx(data.var(0, ddof=1).sum())
    assert np.sum((data - pca.inverse_transform(scores)) ** 2) / (n - 1) == pytest.approx(discarded)
    assert pca.monitor(data).q.sum() / (n - 1) == pytest.approx(discarded)


@pytest.mark.parametrize("rule", ["parallel", "bic", "minka", "marchenko_pastur", "cv"])
@pytest.mark.parametrize("shape", [(600, 30), (120, 1100)])
def test_a_rule_sets_the_number_of_modes(rule, shape):
    data = planted(np.random.default_rng(1), *shape) + 7
    data[:, 0] = data[3] = np.nan
    pca = sp.PCA(rule).fit(da.from_array(data, (70, 400)))
    assert pca.n_components_ == pca.select(rule, data) == 5


def test_cross_validation_in_a_fit():
    pca = sp.PCA("cv").fit(DATA, sample_weight=np.arange(400) % 3)
    assert (pca.n_components_, pca.report_.passes) == (5, 3)
    assert pca.partial_fit(DATA).n_components_ == 5
    with pytest.raises(sp.InputError, match="stream"):
        sp.PCA("cv").partial_fit(DATA)
    with pytest.raises(sp.InputError, match="memory="):
        pca.set_params(memory="10kB").select("cv", DATA)


def test_uncertainty_is_labelled():
    pca = sp.PCA(2).fit(pd.DataFrame(DATA).add_prefix("x"))
    asymptotic = pca.uncertainty("anderson", vectors=True)
    assert asymptotic.component_error.coords.equals(pca.components().coords)
    np.testing.assert_allclose(asymptotic.standard_error, pca.explained_variance_ * np.sqrt(2 / 399))
    np.testing.assert_allclose(
        pca.uncertainty("north", n_effective=50).standard_error, pca.explained_variance_ / 5
    )
    resampled = pca.uncertainty("bootstrap", pd.DataFrame(DATA).add_prefix("x").iloc[:, ::-1])
    np.testing.assert_allclose(resampled.standard_error, asymptotic.standard_error, rtol=0.3)
    with pytest.raises(sp.InputError, match="400"):
        pca.uncertainty("bootstrap", DATA[:100])


@pytest.mark.parametrize(("method", "peer"), [("ledoit_wolf", ledoit_wolf), ("oas", oas)])
def test_shrinkage_agrees_with_scikit_learn(method, peer):
    shrunk = sp.PCA(6, ddof=0).fit(DATA).shrink(method, da.from_array(DATA, 90))
    np.testing.assert_allclose(shrunk.explained_variance_, np.linalg.eigvalsh(peer(DATA)[0])[::-1][:6])


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("name", DERIVE)
def test_derived_models_reconstruct_save_and_refuse_updates(name, whiten, tmp_path):
    pca = sp.PCA(5, whiten=whiten, standardize=True).fit(DATA)
    before, derived = pca.transform(DATA), DERIVE[name](pca)
    like = sp.PCA(derived.n_components_, standardize=True).fit(DATA)
    derived.save(tmp_path / "model.nc")
    for model in (derived, sp.load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(derived))):
        np.testing.assert_allclose(model.transform(DATA), derived.transform(DATA))
        np.testing.assert_allclose(
            model.inverse_transform(model.transform(DATA)), like.inverse_transform(like.transform(DATA))
        )
        xr.testing.assert_allclose(model.monitor(DATA), like.monitor(DATA))
        with pytest.raises(sp.InputError, match="derived"):
            model.partial_fit(DATA)
    np.testing.assert_array_equal(pca.transform(DATA), before)
    assert not derived.fit(DATA).derivation_


@pytest.mark.parametrize("name", ["truncate", "varimax", "promax"])
def test_variances_and_loadings_describe_the_scores(name):
    model = DERIVE[name](sp.PCA(5, weights=np.linspace(0.5, 2, 20)).fit(DATA))
    scores, k = model.transform(DATA), model.n_components_
    np.testing.assert_allclose(scores.var(0, ddof=1), model.explained_variance_)
    assert (np.diff(model.explained_variance_) < 0).all()
    correlation = np.corrcoef(scores.T, DATA.T)
    np.testing.assert_allclose(model.score_correlation_, correlation[:k, :k], atol=1e-9)
    np.testing.assert_allclose(model.loadings("correlation"), correlation[:k, k:], atol=1e-9)
    np.testing.assert_allclose(
        model.loadings("covariance"), correlation[:k, k:] * DATA.std(0, ddof=1), atol=1e-9
    )


def test_html_escapes_names():
    frame = pd.DataFrame(DATA[:, :2], columns=["<script>x</script>", "a&b"])
    page = sp.PCA(1, variables=list(frame)).fit(frame)._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;x&lt;/script&gt;, a&amp;b" in page
    assert "PCA()" in sp.PCA()._repr_html_()


@pytest.mark.parametrize("name", ["USArrests", "iris"])
@pytest.mark.parametrize("kind", ["covariance", "correlation"])
def test_tables_agree_with_prcomp(shared, expected, name, kind):
    answer, path = expected["tables"][name][kind], shared / "tables" / f"{name}.csv"
    pca = sp.PCA(standardize=kind == "correlation").fit(path)
    signs = orientation(np.transpose(answer["rotation"]))
    np.testing.assert_allclose(np.sqrt(pca.explained_variance_), answer["sdev"])
    np.testing.assert_allclose(pca.components_.T, answer["rotation"] * signs, atol=1e-9)
    np.testing.assert_allclose(pca.transform(path)[:5], answer["scores_first5"] * signs, atol=1e-8)


@pytest.mark.parametrize("name", ["Harman74", "pitprops"])
def test_varimax_of_a_published_matrix_agrees_with_r(shared, expected, name):
    table, matrix = expected["tables"][name], pd.read_csv(shared / "tables" / f"{name}_cor.csv", index_col=0)
    ours = sp.PCA(table["k"]).fit_covariance(matrix, table["n_obs"]).rotate("varimax").loadings()
    theirs = np.transpose(table["varimax_kaiser"]["loadings"])
    theirs = (theirs * orientation(theirs)[:, None])[np.argsort(-(theirs**2).sum(1))]
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, np.arange(400) % 4),
        ({}, np.arange(400) % 2 + 0.5),
        ({"window": 100}, None),
        ({"half_life": 50}, None),
    ],
)
def test_statistics_refuse_samples_that_are_not_as_the_fit_had_them(options, weights):
    pca = sp.PCA(4, **options).fit(DATA, sample_weight=weights)
    for model in pca, pca.truncate(3):
        for call, method in (
            (model.shrink, "ledoit_wolf"),
            (model.select, "cv"),
            (model.uncertainty, "bootstrap"),
        ):
            with pytest.raises(sp.InputError, match="equally weighted"):
                call(method, DATA)


def test_shrinkage_takes_repeats_for_weights_and_the_samples_of_a_window():
    weights = np.arange(400) % 4
    for pca, data in [
        (sp.PCA(4).fit(DATA, sample_weight=weights), np.repeat(DATA, weights, 0)),
        (sp.PCA(4, window=100).fit(DATA), DATA[-100:]),
    ]:
        ours, plain = (each.shrink("ledoit_wolf", data) for each in (pca, sp.PCA(4).fit(data)))
        np.testing.assert_allclose(ours.explained_variance_, plain.explained_variance_)


@pytest.mark.parametrize("missing", ["mean", "drop_samples", "drop_features"])
@pytest.mark.parametrize(
    "options",
    [{"center": False}, {"standardize": True, "detrend": 1}, {"weights": np.arange(20.0), "ddof": 0}],
)
def test_statistics_know_the_fitted_samples_under_any_preprocessing(missing, options):
    data = DATA.astype("f4")
    data[::7, 2] = data[5] = np.nan
    pca = sp.PCA(4, missing=missing, **options).fit(data)
    assert pca.shrink("ledoit_wolf", data).explained_variance_[0] < pca.explained_variance_[0]


def test_only_models_that_take_gaps_say_so():
    models = sp.PCA(), sp.KernelPCA(), sp.RobustPCA(), sp.PCA(missing="mean"), sp.ProbabilisticPCA()
    assert [each.__sklearn_tags__().input_tags.allow_nan for each in models] == [False] * 3 + [True] * 2
