"""`partial_fit`, iterators and `merge` against a float64 SVD of all the rows."""

import copy
import pickle
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.errors import AccuracyWarning

pytestmark = pytest.mark.filterwarnings("error::streampca.errors.AccuracyWarning")
SOLVERS = ["covariance", "tsqr", "gram", "randomized", "incremental"]


def fed(batches, *args, **options):
    model = sp.PCA(*args, **options)
    for batch in batches:
        model.partial_fit(batch)
    return model


def in_batches(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def merged_at_random(models, random):
    while len(models) > 1:
        random.shuffle(models)
        count = random.integers(2, len(models) + 1)
        models = [sp.merge(models[:count]), *models[count:]]
    return models[0]


@given(st.integers(0, 1 << 30), st.booleans(), st.booleans(), st.sampled_from([0, 1e6]))
def test_any_split_order_and_tree_equals_one_fit(seed, standardize, weighted, offset):
    random = np.random.default_rng(seed)
    n, p = random.integers(30, 200), random.integers(4, 20)
    values = reference.decaying(n, p, seed) * random.uniform(0.5, 2, p) + offset
    weights, repeats = (
        (random.uniform(0.5, 2, p), random.integers(1, 4, n)) if weighted else (None, np.ones(n))
    )
    models = []
    for rows in np.array_split(random.permutation(n), random.integers(1, 6)):
        model = sp.PCA(3, standardize=standardize, weights=weights)
        for batch in np.split(rows, np.sort(random.integers(0, len(rows), 4))):
            model.partial_fit(values[batch], sample_weight=repeats[batch])
        models.append(model)
    model = merged_at_random(models, random)
    truth = reference.eigenvalues(values, standardize=standardize, multiplier=weights, weights=repeats)
    assert_allclose(model.explained_variance_, truth[:3], rtol=1e-9)
    whole = sp.PCA(3, standardize=standardize, weights=weights).fit(values, sample_weight=repeats)
    assert_allclose(model.transform(values), whole.transform(values), atol=1e-6)


@pytest.mark.parametrize("name", ["model.nc", "model.zarr"])
@pytest.mark.parametrize("standardize", [False, True])
def test_stream_survives_save_and_load_from_its_first_sample(tmp_path, name, standardize):
    data = reference.field(60)
    model = sp.PCA(4, standardize=standardize, weights="coslat")
    for rows, modes in ((slice(1), 0), (slice(1, 3), 2), (slice(3, 50), 4), (slice(50, 60), 4)):
        model.partial_fit(data[rows]).save(tmp_path / name)
        model = sp.load(tmp_path / name)
        assert model.n_components_ == modes
        assert model.transform(data).shape == (60, modes)
    weights = (np.sqrt(np.cos(np.radians(data.lat))) + 0 * data[0]).values.ravel()
    truth = reference.eigenvalues(data, standardize=standardize, multiplier=weights[~np.isnan(weights)])
    reference.assert_within(model, truth, 1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(300, 20), (40, 300)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_solver_can_be_continued_and_merged(solver, shape, dtype):
    values = reference.decaying(*shape).astype(dtype)
    half, truth = len(values) // 2, reference.eigenvalues(values)
    first, second = (sp.PCA(3, solver=solver).fit(part) for part in (values[:half], values[half:]))
    for model in (sp.merge([first, second]), first.partial_fit(values[half:])):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if solver == "randomized" else "error", AccuracyWarning)
            reference.assert_within(model, truth, 1e-2 if solver == "randomized" else 1e-9)


@pytest.mark.parametrize("size", [1, 7, 50])
@pytest.mark.parametrize("degree", [1, 3])
def test_climatology_and_trend(size, degree):
    data, options = reference.field(150), {"climatology": "month", "detrend": degree}
    truth = reference.eigenvalues(data, design=reference.seasons_and_trend(data, degree))
    batches = in_batches(data, size)
    model = sp.PCA(5, **options)
    for batch in batches:
        assert model.partial_fit(batch).n_components_ <= 5
    reference.assert_within(model, truth, 1e-8)
    merged = merged_at_random([fed([batch], 5, **options) for batch in batches], np.random.default_rng(0))
    reference.assert_within(merged, truth, 1e-8)
    assert_allclose(merged.transform(data), sp.PCA(5, **options).fit_transform(data), atol=1e-6)


@pytest.mark.parametrize("size", [1, 13, 400])
@pytest.mark.parametrize("shape", [(800, 12), (30, 200)])
def test_ill_conditioned_stream(size, shape):
    values = reference.with_singular_values(np.logspace(0, -7.5, 12), *shape)
    model = sp.PCA(12)
    for batch in in_batches(values, size):
        model.partial_fit(batch)
    reference.assert_within(model, reference.eigenvalues(values))


def test_state_is_exact_where_only_a_covariance_fits():
    values = np.random.default_rng(0).normal(size=(600, 300))
    model = fed(in_batches(values, 50), 3, memory="5MB")
    reference.assert_within(model, reference.eigenvalues(values), 1e-9)
    assert model.report_.solver == "covariance"


def test_huge_later_rows_do_not_drown_a_covariance_fit():
    random = np.random.default_rng(0)
    values = random.normal(size=(600, 8))
    values[300:] += 1e7 * np.outer(random.normal(size=300), random.normal(size=8))
    model = sp.PCA().fit(values[:300])
    assert model.report_.solver == "covariance"
    reference.assert_within(model.partial_fit(values[300:]), reference.eigenvalues(values))


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [25, 400])
def test_truncated_state_owns_up_to_its_error_and_refines(standardize, dtype, size):
    values = reference.decaying(400, 1000, rank=100).astype(dtype)
    values[250:] *= np.linspace(1, 3, 1000, dtype=dtype)
    truth = reference.eigenvalues(values, standardize=standardize)
    model = fed(in_batches(values, size), 5, standardize=standardize, memory="10MB")
    with pytest.warns(AccuracyWarning, match="refine"):
        reference.assert_within(model, truth, 1e-2)
    assert_allclose(model.eigensystem_.total_variance, truth.sum(), rtol=1e-7)
    assert_allclose(model.mean_, values.mean(axis=0, dtype=float), atol=1e-7)
    before = model.components_.copy()
    for other in (values[:-1], values * 1.001, np.concatenate([values[1:], values[1:2]])):
        with pytest.raises(sp.InputError, match="not those"):
            model.refine(other)
    reference.assert_within(model.refine(values[::-1]), truth)
    assert (np.vecdot(before, model.components_) > 0.9).all()


@given(st.integers(0, 1 << 30), st.sampled_from([None, 150]), st.sampled_from([np.float32, np.float64]))
def test_solver_error_covers_what_truncation_costs(seed, half_life, dtype):
    random = np.random.default_rng(seed)
    values = random.normal(size=(300, 400)) * np.arange(1, 401) ** -random.uniform(0.1, 2)
    values[random.integers(300) :, -1] += random.uniform(0, 0.3)
    values[:, 100:200] *= np.linspace(1, random.uniform(0, 30), 300)[:, None]
    values = values.astype(dtype)[np.argsort(values[:, random.integers(5)]) if seed % 2 else slice(None)]
    model = sp.PCA(5, solver="incremental", half_life=half_life, memory=int(random.uniform(3e5, 2e6)))
    for batch in in_batches(values, random.integers(1, 100)):
        model.partial_fit(batch)
    truth = reference.eigenvalues(values, weights=half_life and 0.5 ** (np.arange(300)[::-1] / half_life))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AccuracyWarning)
        reference.assert_within(model, truth, 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_fit_is_continued_with_a_small_bound(dtype):
    values = reference.decaying(410, 3000, rank=100).astype(dtype)
    model = sp.PCA(10, solver="gram", memory="50MB").fit(values[:400]).partial_fit(values[400:])
    with pytest.warns(AccuracyWarning):
        reference.assert_within(model, reference.eigenvalues(values), 1e-3)
    assert model.spectrum().solver_error.max() < 0.01


def test_refine_matches_features_by_label():
    data = reference.field()
    model = fed(in_batches(data, 40), 3, weights="coslat")
    before = model.components()
    xr.testing.assert_allclose(
        model.refine(data[:, ::-1].transpose("lon", "time", "lat")).components(), before
    )


@pytest.mark.parametrize("wanted", [None, 0.8, "elbow", "broken_stick", "mle", "marchenko_pastur"])
def test_fractions_and_rules_follow_the_stream(wanted):
    values = reference.decaying(300, 20, rank=5)
    model = sp.PCA(wanted)
    for batch in (values[:1], values[1:2], values[2:5], values[5:30], values[30:]):
        assert model.partial_fit(batch).n_components_ <= 20
    assert_allclose(model.explained_variance_, sp.PCA(wanted).fit(values).explained_variance_, rtol=1e-8)


def test_iterator_that_reuses_its_array():
    values = reference.decaying(100, 6)

    def batches():
        shared = np.empty((10, 6))
        yield shared[:0]
        for batch in in_batches(values, 10):
            shared[:] = batch
            yield shared

    reference.assert_within(sp.PCA(3).fit(batches()), reference.eigenvalues(values), 1e-9)
    with pytest.raises(sp.InputError, match="no samples"):
        sp.PCA(3).fit(iter([]))


@pytest.mark.parametrize("kind", ["dataarray", "dataframe"])
def test_batches_are_matched_by_label_however_alike_the_last_were(kind):
    data = reference.field(land=kind == "dataarray").assign_coords(member=3)
    if kind == "dataframe":
        data = pd.DataFrame(data.values.reshape(120, -1), data.time.to_index()).add_prefix("c")
    batches = in_batches(data, 10)
    batches[5] = batches[5][:, ::-1] if kind == "dataarray" else batches[5].iloc[:, ::-1]
    model = fed(batches[:8], 3)
    with pytest.raises(sp.InputError):
        other = batches[8]
        model.partial_fit(other.assign_attrs(units="degC") if kind == "dataarray" else other.add_prefix("x"))
    assert model.update(data).n_samples_seen_ == 120
    reference.assert_within(model, reference.eigenvalues(data), 1e-9)


def spoil(data, fault):
    data = data.copy()
    sea = tuple(np.argwhere(data[0].notnull().values)[0])
    land = tuple(np.argwhere(data[0].isnull().values)[0])
    if fault == "grid":
        return data.assign_coords(lat=data.lat + 1)
    where, value = {
        "gap": ((-1, *sea), np.nan),
        "infinite": ((-1, *sea), np.inf),
        "less sea": ((slice(None), *sea), np.nan),
        "more sea": ((slice(None), *land), 280),
    }[fault]
    data[where] = value
    return data


@pytest.mark.parametrize("fault", ["gap", "infinite", "grid", "less sea", "more sea"])
@pytest.mark.parametrize("options", [{}, {"half_life": "900D"}, {"window": 50}])
@pytest.mark.parametrize("lazy", [False, True])
def test_rejected_batch_changes_nothing(fault, options, lazy):
    data = reference.field(90)
    model = sp.PCA(3, **options).fit(data[:40]).partial_fit(data[40:60])
    untouched, bad = copy.deepcopy(model), spoil(data[60:], fault)
    with pytest.raises(sp.InputError):
        model.partial_fit(bad.chunk(time=7) if lazy else bad)
    for each in (model, untouched):
        each.update(data)
    assert_array_equal(model.components_, untouched.components_)
    assert model.report_ == untouched.report_


@pytest.mark.parametrize("missing", ["drop_samples", "drop_features"])
def test_gap_policies_match_one_fit(missing):
    data = reference.field(90)
    data[65:75] = spoil(data[65:75], "gap")
    whole = sp.PCA(3, missing=missing).fit(data)
    parts = [fed([part], 3, missing=missing) for part in in_batches(data, 30)]
    for model in (fed(in_batches(data, 30), 3, missing=missing), sp.merge(parts)):
        assert_allclose(model.components_, whole.components_, atol=1e-9)
        assert model.report_.skipped_samples == whole.report_.skipped_samples


def test_options_after_the_first_samples(tmp_path):
    values = reference.decaying(100, 6)
    sp.PCA(2).fit(values[:50]).save(tmp_path / "model.nc")
    model = sp.load(tmp_path / "model.nc").set_params(standardize=True)
    with pytest.raises(sp.InputError, match="`standardize` was changed"):
        model.partial_fit(values[50:])
    model.set_params(standardize=False, n_components=4, whiten=True).partial_fit(values[50:])
    assert_allclose(model.transform(values).var(axis=0, ddof=1), np.ones(4))


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("kind", ["array", "table", "field", "variables"])
def test_other_weights_are_refused_and_equal_ones_are_not(tmp_path, kind, loaded):
    data, weights = reference.decaying(120, 6), np.arange(1.0, 7)
    if kind == "table":
        data, weights = pd.DataFrame(data, columns=list("abcdef")), pd.Series(weights, list("fedcba"))
    elif kind != "array":
        data = reference.field()
        weights = data.lat.copy(data=weights)
    whole = xr.Dataset({"sst": data, "mean": data.mean("lon")}) if kind == "variables" else data
    first, second, third = (
        whole.isel(time=rows) if kind == "variables" else whole[rows] for rows in np.s_[:40, 40:80, 80:]
    )
    model = sp.PCA(2, weights=weights).fit(first).partial_fit(second)
    if loaded:
        model.save(tmp_path / "model.nc")
        model = sp.load(tmp_path / "model.nc")
    for other in (weights**2, weights[:5], "coslat", None):
        model.weights = other
        for action in (model.partial_fit, model.update, model.refine):
            with pytest.raises(sp.InputError, match="`weights` was changed"):
                action(third)
    model.set_params(weights=weights.copy()).partial_fit(third)
    assert_allclose(model.components_, sp.PCA(2, weights=weights).fit(whole).components_, atol=1e-9)


def test_model_without_state_refuses_more(tmp_path):
    data = reference.field()
    sp.PCA(2).fit(data).save(tmp_path / "small.nc", state=False)
    model = sp.load(tmp_path / "small.nc")
    for action in (model.partial_fit, model.update, model.refine, lambda _: sp.merge([model, model])):
        with pytest.raises(sp.InputError, match="state=False"):
            action(data)


@pytest.mark.parametrize(
    "options", [{"standardize": True}, {"weights": "coslat"}, {"detrend": 1}, {"climatology": "month"}]
)
def test_merge_names_the_difference(options):
    data = reference.field()
    with pytest.raises(sp.InputError, match=next(iter(options))):
        sp.merge([sp.PCA(2).fit(data[:60]), sp.PCA(2, **options).fit(data[60:])])


def test_merge_matches_features_by_label():
    data = reference.field()
    merged = sp.merge([sp.PCA(3).fit(data[:60]), sp.PCA(3).fit(data[60:, ::-1])])
    xr.testing.assert_allclose(merged.components(), sp.PCA(3).fit(data).components())


def test_merge_refuses_the_same_samples():
    data, values = reference.field(), reference.decaying(50, 5)
    first, second, bare = sp.PCA(2).fit(data[:60]), fed([data[60:]], 2), sp.PCA(2).fit(values)
    for models in (
        [first, first],
        [first, sp.PCA(2).fit(data[:60, ::-1])],
        [second, sp.PCA(2).fit(data[:61])],
        [sp.merge([first, second]), sp.PCA(2).fit(data[:60])],
        [bare, fed(in_batches(values, 7), 2)],
        [bare, pickle.loads(pickle.dumps(bare)).partial_fit(values + 1)],
    ):
        with pytest.raises(sp.InputError, match="twice"):
            sp.merge(models)


def test_ensemble_members_are_different_samples():
    members = [reference.field(seed=seed) for seed in range(3)]
    models = [sp.PCA(3).fit(member) for member in members]
    merged = sp.merge([sp.merge(models[:2]), models[2]])
    reference.assert_within(merged, reference.eigenvalues(np.concatenate(members)), 1e-9)
    assert merged.update(members[0]).n_samples_seen_ == 360
    with pytest.raises(sp.InputError, match="ensemble members"):
        merged.update(reference.field(seed=3))
    named = [member[: 50 + number].assign_coords(member=number) for number, member in enumerate(members)]
    merged = sp.merge([sp.PCA(3).fit(member) for member in named])
    reference.assert_within(merged, reference.eigenvalues(np.concatenate(named)), 1e-9)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("order", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_large_batches_keep_small_eigenvalues_whichever_is_ill_conditioned(order, lazy):
    spectra = [np.full(24, 1e-6), np.logspace(0, -7, 24)]
    batches = [reference.with_singular_values(spectra[kind], 50_000, 24) for kind in order]
    model, reads = sp.PCA(), []

    def counted(block):
        reads.append(len(block))
        return block

    for batch in batches:
        model.partial_fit(da.from_array(batch, 25_000).map_blocks(counted, meta=batch[:0]) if lazy else batch)
    reference.assert_within(model, reference.eigenvalues(np.concatenate(batches)), 1e-7)
    assert sum(reads) == lazy * 100_000


@pytest.mark.parametrize("labels", [([1, 2], [1.0, 2.0]), ([b"a", b"b"], ["a", "b"])])
@pytest.mark.parametrize("options", [{}, {"lags": 2}, {"average": "month"}])
@pytest.mark.parametrize(("method", "start"), [("partial_fit", 45), ("update", 0)])
def test_a_member_is_the_same_in_another_dtype(labels, options, method, start):
    values = np.random.default_rng(0).normal(size=(2, 121, 4))
    coords = {"member": labels[0], "time": pd.date_range("2000", periods=121)}
    data = xr.DataArray(values, coords, ("member", "time", "x"))
    whole = sp.PCA(2, dim=["member", "time"], **options).fit(data)
    pca = sp.PCA(2, dim=["member", "time"], **options)
    for batch in data[:, :45], data[:, start:].assign_coords(member=labels[1]):
        getattr(pca, method)(batch)
    assert pca.n_samples_seen_ == whole.n_samples_seen_
    assert_allclose(pca.explained_variance_, whole.explained_variance_)


def test_all_of_the_variance_is_not_taken_for_one_mode():
    data = np.random.default_rng(0).normal(size=(40, 4))
    pca = sp.PCA(1).fit(data[:20]).set_params(n_components=1.0).partial_fit(data[20:])
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(data.T))[::-1])


def test_merge_names_a_kind_of_model_that_never_has_a_state():
    model = sp.KernelPCA().fit(np.random.default_rng(0).normal(size=(20, 3)))
    with pytest.raises(sp.InputError, match="KernelPCA models cannot be merged"):
        sp.merge([model, model])
