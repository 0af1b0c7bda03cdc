"""The randomized solver on small data that takes the routes of large data, against a float64 SVD."""

import dask
import numpy as np
import pytest
import reference
import xarray as xr
from cluster.probes import Interrupted, Watched
from models.test_passes import counted
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_within, decaying, eigenvalues, with_singular_values
from streams.test_wide import dated, force
from threadpoolctl import threadpool_limits

import streampca as sp
from streampca.engine.team import thread_team
from streampca.solvers import fit, operators
from streampca.solvers.krylov import KrylovSolver
from streampca.solvers.lanczos import LanczosBasis

pytestmark = pytest.mark.filterwarnings("ignore::streampca.errors.AccuracyWarning")
SIDES, DTYPES = ["rows", "columns"], ["f4", "f8"]


@pytest.fixture(autouse=True, scope="module")
def _one_blas_thread():
    """More only spin on matrices this small."""
    with threadpool_limits(1, "blas"):
        yield


def as_if_large(patch, side="rows", *, block=2000, basis_blocks=8):
    """Read blocks of about so many values, of which ten give a warm start, and hold so large a basis."""
    force(patch, side, single=True, exact=False)
    patch.setattr("streampca.engine.memory._REGION_VALUES", block)
    patch.setattr("streampca.engine.memory._PANEL_VALUES", 4 * block)
    footprint, candidates = KrylovSolver.footprint, KrylovSolver.candidates
    patch.setattr(
        KrylovSolver,
        "footprint",
        lambda *given, **named: footprint(*given, **named)._replace(sub_block=block),
    )
    patch.setattr(
        KrylovSolver,
        "candidates",
        lambda shape: (c for c in candidates(shape) if c.basis_blocks == basis_blocks),
    )


def randomized(n_components, **options):
    return sp.PCA(n_components, solver="randomized", **options)


def assert_certified(model, truth, tol=1e-6):
    """Every value that is reported is within its `solver_error`, and the modes' are within `tol`."""
    assert_within(model, truth, np.inf)
    assert_allclose(model.explained_variance_, truth[: model.n_components_], rtol=tol)


INDEX = np.arange(1.0, 200)
SPECTRA = {
    "steep": 0.8**INDEX,
    "repeated": 0.5 ** (INDEX // 70),
    "clustered": (1 + 1e-5 * np.cos(INDEX)) / (1 + INDEX // 9),
    "low rank": INDEX[:25] ** -0.5,
    "dominant": np.append(300, 1 / INDEX[1:]),
}


@pytest.mark.parametrize(
    ("side", "dtype", "basis_blocks"), [("rows", "f4", 8), ("rows", "f8", 3), ("columns", "f4", 5)]
)
@pytest.mark.parametrize("kind", SPECTRA)
def test_values_and_tail_of_a_known_spectrum(monkeypatch, kind, side, dtype, basis_blocks):
    as_if_large(monkeypatch, side, basis_blocks=basis_blocks)
    values = with_singular_values(SPECTRA[kind], 260, 300).astype(dtype)
    model, truth = randomized(20).fit(values), eigenvalues(values)
    assert_certified(model, truth)
    system = model._state.result.eigensystem
    assert_allclose(system.tail_squares, np.sum(truth[len(system.values) :] ** 2), rtol=0.1)


def test_the_tail_is_known_when_one_pass_exhausts_the_variance(monkeypatch):
    as_if_large(monkeypatch)
    values = with_singular_values(1 / INDEX[:12], 100, 300)
    model = randomized(2).fit(values)
    assert model.report_.passes == 1
    assert_allclose(model._state.result.eigensystem.tail_squares, np.sum(eigenvalues(values)[2:] ** 2))


@pytest.mark.parametrize("seed", range(4))
def test_one_pass_owns_up_to_the_variance_that_it_lacks(monkeypatch, seed):
    force(monkeypatch, "rows", single=True, exact=False)
    monkeypatch.setattr(operators, "_FEW_BLOCKS", 1000)
    values = with_singular_values(np.append(INDEX[:28] ** -0.5, np.full(170, 1e-4)), 200, 300, seed).astype(
        "f4"
    )
    assert_certified(randomized(12, tol=1e-3).fit(values), eigenvalues(values), 1e-3)


def test_a_flat_spectrum_is_certified_once_its_leading_modes_settle(monkeypatch):
    as_if_large(monkeypatch, basis_blocks=3, block=10**5)
    values = with_singular_values(np.linspace(1, 0.5, 200), 210, 300)
    assert_certified(randomized(3).fit(values), eigenvalues(values))


@pytest.fixture
def unseen_rows(monkeypatch):
    """Rows of a matrix of 300 by 600 that the warm start does not read."""
    as_if_large(monkeypatch)
    seen, spread_out = np.zeros(300, bool), operators._spread_out

    def noting(*given):
        chosen = spread_out(*given)
        for read in chosen.reads:
            seen[read.rows[0]] = True
        return chosen

    monkeypatch.setattr(operators, "_spread_out", noting)
    randomized(1).fit(decaying(300, 600, rank=1, noise=0))
    assert seen.any()
    return np.flatnonzero(~seen)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("standardize", [False, True])
def test_equal_modes_that_the_warm_start_never_sees_are_all_found(unseen_rows, standardize, dtype):
    values, events = np.zeros((300, 600), dtype), unseen_rows[:16]
    values[np.setdiff1d(range(300), events), 160:] = with_singular_values(1 / INDEX, 284, 440)
    values[events, :160] = np.kron(np.eye(8), np.outer([0.07, -0.07], np.ones(20)))
    model = randomized(16, standardize=standardize).fit(values)
    assert_certified(model, eigenvalues(values, standardize=standardize))


@pytest.mark.parametrize("dtype", DTYPES)
def test_standardizing_finds_a_mode_in_features_of_tiny_units(monkeypatch, dtype):
    as_if_large(monkeypatch, block=10**6)
    values = np.zeros((300, 600), dtype)
    values[:220, 60:] = with_singular_values(1 / INDEX, 220, 540)
    values[220:, :60] = with_singular_values([1e-9], 80, 60)
    assert_certified(randomized(5, standardize=True).fit(values), eigenvalues(values, standardize=True))


@pytest.mark.parametrize("seed", range(8))
def test_an_isolated_weak_mode_allows_for_the_rounding_of_a_strong_one(monkeypatch, seed):
    force(monkeypatch, "rows", single=True, exact=False)
    values = with_singular_values([1, 0.05], 40, 2, seed).astype("f4")
    monkeypatch.setattr("streampca.solvers.precision.has_few_modes", lambda *_: True)
    model = randomized(2, standardize=True, tol=1e-3).fit(values)
    assert model.report_.precision == "float32"
    assert_certified(model, eigenvalues(values, standardize=True), 1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(3))
def test_the_basis_stays_orthonormal_when_few_features_vary(seed, dtype):
    random, rows = np.random.default_rng(seed), np.zeros((64, 200), dtype)
    rows[:32, :49] = random.normal(size=(32, 49))
    with thread_team(1) as team:
        basis = LanczosBasis(rows, team, random)
        basis.start(32, 32)
        rows[32:, :49] = (
            rows[:32] @ (data := random.normal(size=(200, 25)) * (rows[0] != 0)[:, None]) @ data.T[:, :49]
        )
        products = rows[32:].copy()
        basis.extend(32, np.eye(32))
    precision = np.finfo(dtype).eps
    assert_allclose(rows @ rows.T, np.eye(64), atol=20 * precision)
    assert_allclose(basis.relation @ rows, products, atol=20 * precision * np.abs(products).max())


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_start_with_rows_of_zeros_is_completed(dtype):
    with thread_team(1) as team:
        for random in map(np.random.default_rng, range(30)):
            given = np.zeros((11, 11), dtype)
            given[::2, :4] = random.normal(size=(6, 2)) @ random.integers(-2, 3, (2, 4))
            basis = LanczosBasis(given.copy(), team, random)
            assert_allclose(basis.start(11, 11) @ basis.rows, given, atol=1e-5)
            assert_allclose(basis.rows @ basis.rows.T, np.eye(11), atol=1e-6)


OPTIONS = {
    "standardize": {"standardize": True},
    "weights": {"weights": np.arange(240) % 5 / 2},
    "seasons and trend": {"climatology": "month", "detrend": 2},
    "half life": {"half_life": 100, "standardize": True},
    "fraction": {"n_components": 0.8},
}


@pytest.mark.parametrize(("side", "dtype"), [("rows", "f4"), ("rows", "f8"), ("columns", "f4")])
@pytest.mark.parametrize("name", OPTIONS)
def test_options_with_land_empty_samples_and_a_drifting_mean(monkeypatch, name, side, dtype):
    as_if_large(monkeypatch, side)
    options = {"n_components": 6} | OPTIONS[name]
    values = (280 + decaying(220, 240) + np.outer(np.linspace(0, 1, 220), np.arange(240) % 3)).astype(dtype)
    values[:, ::4] = values[:30] = values[100] = np.nan
    data, weights = dated(values, "10D"), np.arange(220) % 7 / 3
    given = (
        dict(options, weights=xr.DataArray(options["weights"], {"cell": range(240)}))
        if name == "weights"
        else options
    )
    model = randomized(**given).fit(data, sample_weight=weights)
    weights = weights * 0.5 ** (np.arange(220)[::-1] / options.get("half_life", np.inf))
    rows = ~np.isnan(values[:, 1]) & (weights > 0)
    truth = eigenvalues(
        values[rows],
        standardize="standardize" in options,
        multiplier=options["weights"][np.arange(240) % 4 > 0] if name == "weights" else None,
        design=reference.seasons_and_trend(data, 2)[rows] if "detrend" in options else None,
        weights=weights[rows],
    )
    assert_certified(model, truth)


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (151, 7, np.inf, "infinite"),
        (151, 7, np.nan, "1 gap "),
        (151, 0, 1, "gaps"),
        (151, 0, -np.inf, "infinite"),
    ],
)
def test_a_bad_value_late_in_the_data_is_named(monkeypatch, row, column, value, message):
    as_if_large(monkeypatch)
    values = decaying(200, 240).astype("f4")
    values[:, :4] = np.nan
    values[row, column] = value
    with pytest.raises(sp.InputError, match=message):
        randomized(3).fit(values)


def test_values_on_land_are_noticed_beside_an_empty_sample(monkeypatch):
    as_if_large(monkeypatch, block=20 * 240)
    values = decaying(200, 240)
    values[np.arange(200) != 151, :120] = values[152] = np.nan  # as many NaN as land alone would give
    with pytest.raises(sp.InputError, match="gaps"):
        randomized(3).fit(values)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_values_beyond_the_range_of_their_squares_are_refused(monkeypatch, scale, center):
    as_if_large(monkeypatch)
    with pytest.raises(sp.InputError, match="change their units"):
        randomized(3, center=center).fit(scale * decaying(100, 240))


@pytest.mark.parametrize(("largest", "weight"), [(3e38, 1), (1e25, 1e30), (1e-30, 1)])
def test_float32_gives_way_at_the_ends_of_its_range(monkeypatch, largest, weight):
    as_if_large(monkeypatch)
    values, weights = decaying(100, 240), np.full(100, weight)
    values[:, 0] = np.where(np.arange(100) < 90, -1, 1)
    values = (values / np.abs(values).max() * largest).astype("f4")
    assert_certified(randomized(3).fit(values, sample_weight=weights), eigenvalues(values, weights=weights))


def test_several_variables_that_are_scaled_as_wholes(monkeypatch):
    as_if_large(monkeypatch)
    parts = np.split(decaying(150, 300).astype("f4") * np.repeat(np.float32([1e4, 1, 1e-5]), 100), 3, axis=1)
    data = xr.Dataset({name: (("time", "x"), part) for name, part in zip("abc", parts, strict=True)})
    scaled = [part / np.sqrt(part.astype("f8").var(axis=0, ddof=1).sum()) for part in parts]
    for given in data, data.chunk(time=40, x=60):
        assert_certified(randomized(4, standardize="variable").fit(given), eigenvalues(np.hstack(scaled)))


def test_tasks_that_chunks_share_run_once_a_pass(monkeypatch):
    as_if_large(monkeypatch)
    only_plans(monkeypatch, lambda blocks: not blocks.cache)
    data, reads = counted(values := decaying(200, 240), (20, 130))
    with dask.config.set(scheduler="synchronous"):
        model = randomized(4, center=False).fit(data - data.mean(axis=0))
    assert_certified(model, eigenvalues(values))
    assert max(reads.values()) <= model.report_.passes + 1  # and once for the first rows


def only_plans(patch, wanted):
    plans_of = fit._plans_of
    patch.setattr(fit, "_plans_of", lambda *given: [plan for plan in plans_of(*given) if wanted(plan.blocks)])


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_a_cache_changes_no_bit(monkeypatch, tmp_path, threads):
    values, found = decaying(120, 5000).astype("f4"), []
    values[:, 7::9] = np.nan
    for cached in False, True, True:
        data = Watched(tmp_path, values, (8, 2600))
        data.order()
        with monkeypatch.context() as patch, dask.config.set(num_workers=threads):
            as_if_large(patch, block=8 * 2600)
            only_plans(
                patch, lambda blocks, cached=cached: blocks.readers == 1 and bool(blocks.cache) == cached
            )
            found.append(randomized(20, tol=1e-4).fit(data.source))
        assert (data.passes < 2) == cached
    assert_certified(found[0], eigenvalues(values), 1e-4)
    for model in found[1:]:
        assert_array_equal(model.components_, found[0].components_)


def test_a_fit_of_tiles_resumes_in_its_last_pass_with_the_same_bits(monkeypatch, tmp_path):
    as_if_large(monkeypatch, block=2400)
    only_plans(monkeypatch, lambda blocks: not blocks.cache)
    data, model = Watched(tmp_path, decaying(120, 240), (20, 120)), randomized(4)
    with dask.config.set(num_workers=1):
        scores, reads = model.fit_transform(data.source, checkpoint=tmp_path / "kept"), len(data.reads)
        data.order("raise", reads - 3)
        with pytest.raises(Interrupted):
            model.fit_transform(data.source, checkpoint=tmp_path / "kept")
        data.order()
        assert_array_equal(model.fit_transform(data.source, checkpoint=tmp_path / "kept"), scores)
    assert model.report_.passes > 2 and data.passes < 1


def test_the_sketches_of_two_fits_do_not_cancel(monkeypatch):
    as_if_large(monkeypatch)
    values = decaying(200, 400, rank=150, noise=0.001)
    extra = 0.3 * np.random.default_rng(1).normal(size=(20, 400))
    model = sp.merge([randomized(3).fit(values), randomized(3).fit(-values)]).partial_fit(extra)
    assert_within(model, eigenvalues(np.vstack([values, -values, extra])), np.inf)


@pytest.mark.parametrize("standardize", [False, True])
def test_an_update_has_a_true_bound_and_refines(monkeypatch, standardize):
    as_if_large(monkeypatch)
    values = decaying(260, 400, rank=150, noise=0.003).astype("f4") + 10
    values[:, 5::9] = np.nan
    model = randomized(4, standardize=standardize).fit(values[:240]).partial_fit(values[240:])
    assert_within(model, truth := eigenvalues(values, standardize=standardize), 1e-2)
    assert model.spectrum().solver_error.max() > 1e-6
    assert_certified(model.refine(values), truth)
