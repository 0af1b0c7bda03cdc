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
from reference import field
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import check_estimator

import streampca as sp
from streampca.cli import main
from streampca.engine.partition import RegionRead
from streampca.models.probabilistic.em import Estimate, Expectations, ObservedTotals, run_em
from streampca.models.probabilistic.latent import Observed, inverse_cholesky, pack


def low_rank(n=600, p=20, k=3, noise=0.4, seed=0):
    """The data, and its true covariance about a mean of 5."""
    random = np.random.default_rng(seed)
    loadings = random.normal(size=(k, p)) / np.sqrt(np.arange(1, k + 1))[:, None]
    values = 5 + random.normal(size=(n, k)) @ loadings + noise * random.normal(size=(n, p))
    return values, loadings.T @ loadings + noise**2 * np.eye(p)


def hidden(data, share=0.3, seed=1):
    kept = np.random.default_rng(seed).random(data.shape) > share
    return np.where(kept, data, np.nan) if isinstance(data, np.ndarray) else data.where(kept)


def covariance_of(model):
    loadings = model.loadings_
    return loadings.T @ loadings + model.noise_variance_ * np.eye(loadings.shape[1])


def conditioned(gappy, mean, covariance):
    """Filled values, their deviations and each row's log-density, by the textbook's formulas."""
    filled, deviation, density = gappy.copy(), np.zeros(gappy.shape), []
    for row, spread in zip(filled, deviation, strict=True):
        gap = np.isnan(row)
        known, cross = covariance[~gap][:, ~gap], covariance[~gap][:, gap]
        slopes = np.linalg.solve(known, cross)
        row[gap] = mean[gap] + (row - mean)[~gap] @ slopes
        spread[gap] = np.sqrt(np.diag(covariance[gap][:, gap] - cross.T @ slopes))
        density.append(multivariate_normal(mean[~gap], known).logpdf(row[~gap]))
    return filled, deviation, np.array(density)


def rms(values):
    return float(np.sqrt(np.nanmean(np.square(values))))


@given(st.integers(1, 9), st.integers(1, 5), st.integers(0, 99))
def test_batched_factors_match_lapack(size, batch, seed):
    factors = np.random.default_rng(seed).normal(size=(batch, size, size + 2))
    matrices = factors @ factors.mT
    roots, log_determinants = inverse_cholesky(np.column_stack([pack(matrix) for matrix in matrices]))
    assert_allclose(roots.transpose(2, 0, 1), np.linalg.inv(np.linalg.cholesky(matrices)), atol=1e-9)
    assert_allclose(log_determinants, np.linalg.slogdet(matrices)[1], atol=1e-9)


def test_complete_data_takes_the_closed_form():
    data = low_rank()[0]
    model, peer = sp.ProbabilisticPCA(3).fit(data), PCA(3).fit(data)
    assert model.report_.passes == 1
    assert_allclose(covariance_of(model), peer.get_covariance(), atol=1e-10)
    assert_allclose(model.score_samples(data), peer.score_samples(data))
    expected = (data - peer.mean_) @ peer.get_precision() @ model.loadings_.T
    assert_allclose(model.transform(data), expected, atol=1e-10)
    assert_allclose(model.inverse_transform(expected), expected @ model.loadings_ + peer.mean_)
    streamed = sp.ProbabilisticPCA(3).fit(iter(np.split(data, 6)))
    assert_allclose(streamed.loadings_, model.loadings_, atol=1e-10)


@pytest.mark.parametrize("shape", [(600, 20), (30, 100)])
def test_em_agrees_with_the_closed_form(shape):
    data = low_rank(*shape)[0]
    closed = sp.ProbabilisticPCA(3).fit(data)
    model = sp.ProbabilisticPCA(3, prior=False, algorithm="em").fit(data)
    assert model.report_.solver == "em"
    assert_allclose(covariance_of(model), covariance_of(closed), atol=1e-6)
    assert_allclose(model.transform(data), closed.transform(data), atol=1e-6)


def test_em_reaches_the_closed_form_from_a_random_start():
    data = low_rank()[0] - 4

    def expect(latent):
        sums = Expectations.empty(latent)
        sums.add(latent, Observed(data, np.ones(data.shape)), None)
        return sums

    start = Estimate(np.random.default_rng(0).normal(size=(4, 20)), 1.0)
    found = run_em(expect, start, ObservedTotals(data.size, np.vdot(data, data)), False, 1e-12, 100)
    closed, loadings = sp.ProbabilisticPCA(3, ddof=0).fit(data), found.latent.loadings[1:]
    assert_allclose(loadings.T @ loadings + found.latent.noise * np.eye(20), covariance_of(closed), atol=1e-5)
    assert_allclose(found.history[-1], closed.score_samples(data).sum())


@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from([0.1, 0.5]), st.booleans())
def test_the_likelihood_never_falls(seed, modes, share, standardize):
    gappy = hidden(low_rank(150, 12, seed=seed)[0], share, seed)
    model = sp.ProbabilisticPCA(modes, prior=False, ddof=0, standardize=standardize).fit(gappy)
    history = model.log_likelihoods_
    assert (np.diff(history) >= 0).all()
    assert_allclose(history[-1], np.nansum(model.score_samples(gappy)), rtol=1e-10)
    assert model.report_.passes < 2 * len(history) + 6


def test_em_finds_the_maximum_that_a_general_optimiser_does():
    gappy = hidden(low_rank(40, 4, 1)[0], 0.15)
    model = sp.ProbabilisticPCA(1, prior=False, ddof=0, tol=1e-10).fit(gappy)

    def cost(x):
        return -conditioned(gappy, x[:4], np.outer(x[4:8], x[4:8]) + np.exp(x[8]) * np.eye(4))[2].sum()

    best = minimize(cost, np.r_[np.full(4, 5.0), np.full(4, 0.3), -1])
    assert_allclose(model.log_likelihoods_[-1], -best.fun, rtol=1e-8)
    assert_allclose(model.mean_, best.x[:4], atol=1e-4)


def test_filling_is_gaussian_conditioning():
    gappy = hidden(low_rank(200)[0])
    given_values = gappy.copy()
    model = sp.ProbabilisticPCA(3, prior=False).fit(gappy)
    filled, deviation, density = conditioned(gappy, model.mean_, covariance_of(model))
    assert_allclose(model.impute(gappy, return_std=True), (filled, deviation), atol=1e-9)
    assert_allclose(model.score_samples(gappy), density)
    assert_allclose(model.score(gappy), density.mean())
    assert_array_equal(gappy, given_values)


@pytest.mark.parametrize(("shape", "modes"), [((1000, 30), 3), ((1000, 30), 8), ((60, 200), 3)])
def test_filled_values_are_nearly_as_good_as_the_true_models(shape, modes):
    data, covariance = low_rank(*shape)
    gappy = hidden(data)
    gaps, model = np.isnan(gappy), sp.ProbabilisticPCA(modes).fit(gappy)
    filled, deviation = model.impute(gappy, return_std=True)
    best = conditioned(gappy, np.full(shape[1], 5.0), covariance)[0]
    assert rms(filled - data) < 1.1 * rms(best - data)
    assert rms((filled - data)[gaps] / deviation[gaps]) == pytest.approx(1, abs=0.05)
    assert_allclose(model.inverse_transform(model.transform(gappy))[gaps], filled[gaps], atol=1e-6)
    assert model.report_.filled_gaps == gaps.sum()
    assert model.report_.passes < (15 if modes == 3 else 60)
    exact = sp.ProbabilisticPCA(modes, tol=1e-12).fit(gappy).explained_variance_
    assert (np.abs(model.explained_variance_ / exact - 1) <= model.spectrum().solver_error).all()


@pytest.mark.parametrize("modes", [1, 2, 3])
def test_clouds_over_the_alboran_sea(shared, modes):
    sst = sp.open(shared / "alboranSST_small.nc", "SST").SST.compute()
    gappy = hidden(sst, 0.1)
    filled = sp.ProbabilisticPCA(modes).fit(gappy).impute(gappy)
    truth = sst.where(gappy.isnull())
    assert rms(filled - truth) < min(0.435, 0.83 * rms(gappy.mean("time") - truth))


@pytest.mark.parametrize("prior", [True, False])
@pytest.mark.parametrize("modes", [3, 5])
def test_data_with_no_noise_is_completed(prior, modes):
    data = low_rank(200, 40, noise=0)[0]
    assert_allclose(
        sp.ProbabilisticPCA(modes, prior=prior).fit(hidden(data)).impute(hidden(data)), data, atol=1e-4
    )


def test_needless_modes_do_not_harm_data_with_little_noise():
    for seed in range(8):
        data = low_rank(200, 40, noise=1e-3, seed=seed)[0]
        gappy = hidden(data, seed=seed + 1)
        assert_allclose(sp.ProbabilisticPCA(5).fit(gappy).impute(gappy), data, atol=8e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1e-20, 0), (1e20, 0), (1, 1e8)])
def test_units_and_offsets_do_not_matter(scale, shift):
    gappy = hidden(low_rank()[0])
    moved = gappy * scale + shift
    filled = (sp.ProbabilisticPCA(3).fit(moved).impute(moved) - shift) / scale
    assert_allclose(filled, sp.ProbabilisticPCA(3).fit(gappy).impute(gappy), atol=1e-4)


def test_weights_count_repeats():
    gappy, counts = hidden(low_rank(200)[0]), np.arange(200) % 4
    weighted = sp.ProbabilisticPCA(3, standardize=True).fit(gappy, sample_weight=counts)
    repeated = sp.ProbabilisticPCA(3, standardize=True).fit(gappy.repeat(counts, axis=0))
    assert_allclose(weighted.loadings_, repeated.loadings_, atol=1e-6)
    assert_allclose(repeated.scale_, np.nanstd(gappy.repeat(counts, axis=0), axis=0, ddof=1))


def test_labels_land_seasons_and_empty_samples():
    data = field(240).astype(np.float32)
    gappy = hidden(data, 0.2)
    gappy[7] = np.nan
    model = sp.ProbabilisticPCA(6, climatology="month", detrend=1, weights="coslat").fit(gappy)
    filled, deviation = model.impute(gappy, return_std=True)
    assert (filled.dtype, filled.name, filled.units) == (np.float32, "sst", "K")
    xr.testing.assert_equal(filled.where(gappy.notnull()), gappy)
    xr.testing.assert_equal(filled.isnull(), data.isnull())
    xr.testing.assert_equal(deviation > 0, gappy.isnull() & data.notnull())
    assert rms(filled - data) < 0.7 * rms(gappy.fillna(gappy.mean("time")) - data)
    assert model.report_.skipped_samples == 1
    assert model.transform(gappy)[7].isnull().all() and model.score_samples(gappy)[7].isnull()
    turned = gappy.isel(lat=slice(None, None, -1)).transpose("lon", "time", "lat")
    xr.testing.assert_allclose(model.impute(turned), filled)


def test_tables_and_constant_columns(tmp_path):
    frame = hidden(pd.DataFrame(low_rank(100, 5, 1)[0], columns=list("abcde")).assign(e=2.0), 0.1)
    model = sp.ProbabilisticPCA(1, standardize=True).fit(frame)
    filled = model.impute(frame)
    pd.testing.assert_frame_equal(filled.where(frame.notna()), frame)
    assert_allclose(filled.e, 2)
    assert_allclose(filled.iloc[:, :4], model.fit(frame.iloc[:, :4]).impute(frame.iloc[:, :4]), atol=0.02)
    model.fit(frame).impute(frame, out=tmp_path / "filled.csv", return_std=True)
    written = pd.read_csv(tmp_path / "filled.csv")
    assert_allclose(written[list("abcde")], filled)
    assert_array_equal(written.a_std > 0, frame.a.isna())
    assert list(model.sample(2).columns) == list("abcde")


@pytest.mark.parametrize("chunks", [{"time": 7}, {"lat": 2, "lon": 3}, {"time": 50, "lon": 5}])
def test_any_chunking_of_several_variables(tmp_path, chunks):
    gappy = xr.Dataset({"sst": hidden(field()), "air": hidden(field(seed=1).isel(lat=1, drop=True), seed=2)})
    expected = sp.ProbabilisticPCA(3, standardize="variable").fit(gappy).impute(gappy)
    gappy.chunk(chunks).to_zarr(tmp_path / "in.zarr", consolidated=False)
    for data in (tmp_path / "in.zarr", gappy.chunk(chunks)):
        model = sp.ProbabilisticPCA(3, variables=["sst", "air"], standardize="variable").fit(data)
        model.impute(data, out=tmp_path / "out.nc", overwrite=True, return_std=True)
        written = xr.load_dataset(tmp_path / "out.nc")
        assert set(written) == {"sst", "air", "sst_std", "air_std"}
        xr.testing.assert_allclose(written[["sst", "air"]], expected, rtol=1e-7)


@pytest.mark.parametrize("chunks", [(500, 300), (12_000, 6)])
def test_the_budget_that_a_refusal_names_is_kept(tmp_path, chunks):
    gappy = hidden(low_rank(12_000, 300)[0])
    xr.DataArray(gappy, name="x").chunk(dim_0=chunks[0], dim_1=chunks[1]).to_zarr(
        path := tmp_path / "in.zarr", consolidated=False
    )
    expected = sp.ProbabilisticPCA(3).fit(path).loadings_
    with pytest.raises(sp.InputError, match=r"memory='\d+MB'") as refusal:
        sp.ProbabilisticPCA(3, memory="100kB").fit(path)
    budget = int(str(refusal.value).split("'")[1].removesuffix("MB")) * 10**6
    tracemalloc.start()
    try:
        model = sp.ProbabilisticPCA(3, memory=budget).fit(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < budget < gappy.nbytes / 2
    assert_allclose(model.loadings_, expected, atol=1e-5)


@pytest.mark.parametrize("memory", [25e6, 70e6])
def test_the_process_stays_within_the_budget(tmp_path, memory):
    """The larger budget has room for a copy of the data, and the smaller has not."""
    gappy = xr.DataArray(hidden(low_rank(12_000, 300)[0]), name="x")
    gappy.chunk(dim_0=500).to_zarr(path := tmp_path / "in.zarr", consolidated=False)
    assert growth_of("sp.ProbabilisticPCA(3, memory=memory).fit(path)", path, memory) < memory


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("chunks", [(500, 100), (4000, 10)])
def test_em_reads_a_file_that_fits_in_memory_once(tmp_path, monkeypatch, chunks, dtype):
    gappy = xr.DataArray(hidden(low_rank(4000, 100)[0]).astype(dtype), name="x")
    gappy.chunk(dim_0=chunks[0], dim_1=chunks[1]).to_zarr(path := tmp_path / "in.zarr", consolidated=False)
    sizes, read = [], RegionRead.__call__

    def counted_read(*args):
        block = read(*args)
        sizes.append(block.values.size)
        return block

    monkeypatch.setattr(RegionRead, "__call__", counted_read)
    model = sp.ProbabilisticPCA(3, algorithm="em", memory="200MB").fit(path)
    assert model.report_.passes > 5
    assert sum(sizes) == 3 * gappy.size  # to count the gaps, to find the start, and for all the steps


def test_on_a_cluster(tmp_path):
    gappy = hidden(field())
    gappy.chunk(time=30).to_zarr(path := tmp_path / "in.zarr", consolidated=False)
    expected = sp.ProbabilisticPCA(2).fit(gappy).impute(gappy)
    with local_client(2) as client, client.as_current():
        for data in (path, gappy.chunk(lon=3)):
            xr.testing.assert_allclose(sp.ProbabilisticPCA(2).fit(data).impute(data).compute(), expected)


@pytest.mark.parametrize(("name", "share"), [("model.nc", 0.3), ("model.zarr", 0.3), ("model.nc", 0)])
def test_a_saved_model_fills_alike(tmp_path, name, share):
    model = sp.ProbabilisticPCA(3, climatology="month").fit(hidden(field(), share))
    model.save(tmp_path / name, state=False)
    loaded, new = sp.load(tmp_path / name), hidden(field(seed=3))
    assert_array_equal(loaded.impute(new, return_std=True), model.impute(new, return_std=True))
    xr.testing.assert_identical(loaded.transform(new), model.transform(new))


def test_samples_follow_the_model():
    model = sp.ProbabilisticPCA(2).fit(low_rank(p=6)[0])
    drawn = model.sample(100_000, random_state=0)
    assert_allclose(np.cov(drawn.T), covariance_of(model), atol=0.03)
    assert_allclose(drawn.mean(axis=0), model.mean_, atol=0.02)
    maps = sp.ProbabilisticPCA(2).fit(field()).sample(3)
    assert maps.dims == ("sample", "lat", "lon")
    assert_array_equal(maps[0].isnull(), field()[0].isnull())
    with pytest.raises(sp.InputError, match="budget"):
        model.sample(10**12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": None}, "number of modes"),
        ({"n_components": 0.9}, "give a count"),
        ({"n_components": 20}, "none for the noise"),
        ({"prior": "yes"}, "prior"),
        ({"max_iter": 0}, "max_iter"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.ProbabilisticPCA(**{"n_components": 2, **options}).fit(hidden(low_rank()[0]))


def test_a_failed_fit_changes_nothing():
    gappy = hidden(low_rank()[0])
    model = sp.ProbabilisticPCA(3).fit(gappy)
    before, infinite = model.impute(gappy), gappy.copy()
    infinite[5, 2] = -np.inf
    for call in (model.fit, model.impute):
        with pytest.raises(sp.InputError, match=r"infinite.*column 2"):
            call(infinite)
    with pytest.raises(sp.InputError, match="iterator"):
        model.fit(iter(np.split(gappy, 3)))
    with pytest.raises(sp.AccuracyError, match="max_iter=2"):
        model.set_params(max_iter=2).fit(gappy * 2)
    assert_array_equal(model.impute(gappy), before)


@pytest.mark.filterwarnings("ignore")
def test_the_estimator_checks():
    results = check_estimator(sp.ProbabilisticPCA(1), on_fail=None)
    assert not [result["check_name"] for result in results if result["status"] == "failed"]


def test_the_command_line(tmp_path, monkeypatch):
    def run(words):
        return CliRunner().invoke(main, words.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    gappy = hidden(field())
    gappy.to_netcdf("in.nc")
    assert run("fit in.nc -o model.nc -k 2 --method probabilistic --no-prior").exit_code == 0
    assert run("impute model.nc in.nc -o out.nc --std").exit_code == 0
    filled, deviation = sp.ProbabilisticPCA(2, prior=False).fit(gappy).impute(gappy, return_std=True)
    xr.testing.assert_allclose(xr.load_dataset("out.nc"), xr.Dataset({"sst": filled, "sst_std": deviation}))
    refused = run("fit in.nc -o other.nc -k 2 --method probabilistic --whiten --gamma 1")
    assert refused.exit_code == 2 and "does not take --gamma, --whiten" in refused.stderr
    run("fit in.nc -o plain.nc -k 2 --missing mean")
    assert "--method probabilistic" in run("impute plain.nc in.nc -o none.nc").stderr
