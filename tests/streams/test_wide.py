"""States of wide streams: exact while they fit, and then with a sharp bound. Against a float64 SVD."""

import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
from growth import growth_of
from hypothesis import given, reject
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from benchmarks import year
from streampca.errors import AccuracyWarning
from streampca.moments import LowRankFactor
from streampca.solvers import fit
from streampca.solvers import solver as solver_module
from streampca.solvers import state as state_module

pytestmark = pytest.mark.filterwarnings("ignore::streampca.errors.AccuracyWarning")
WAYS = [("gram", "columns"), ("randomized", "columns"), ("randomized", "rows")]


def force(patch, side=None, *, single=False, exact=True):
    """Small data takes the ways of large data: by this side, in float32, and with no exact state."""
    plans_of = fit._plans_of
    patch.setattr("streampca.engine.memory.SMALL", 0)
    patch.setattr(solver_module, "SMALL", 0)
    patch.setattr(
        fit, "_plans_of", lambda given, *rest: plans_of(given, *rest) * (side in (None, given.axis))
    )
    if single:
        patch.setattr("streampca.solvers.precision._FLOAT32_FROM", 0)
    if not exact:
        patch.setattr(state_module, "_EXACT_BYTES", 0)
        patch.setattr("streampca.solvers.conclude._FEW_VALUES", 0)


def dated(values, freq="D"):
    coords = {"time": pd.date_range("2000", periods=len(values), freq=freq), "cell": range(values.shape[1])}
    return xr.DataArray(values, coords, name="z")


def errors(model, truth):
    """The largest true error, and the largest `solver_error`, which is checked mode by mode."""
    reference.assert_within(model, truth, np.inf)
    found = model.explained_variance_
    return np.abs(found / truth[: len(found)] - 1).max(), float(model.spectrum().solver_error.max())


def reloaded(model, path):
    model.save(path)
    return sp.load(path)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("solver", "side"), [*WAYS, ("tsqr", "columns")])
def test_state_is_exact_while_the_rows_fit(monkeypatch, tmp_path, solver, side, dtype, lazy):
    force(monkeypatch, side, single=True)
    values = (reference.decaying(400, 2800, rank=200, noise=0.003) + 3).astype(dtype)
    first = da.from_array(values[:300], (50, 1000)) if lazy else values[:300]
    model = reloaded(sp.PCA(5, solver=solver, memory="150MB").fit(first), tmp_path / "model.nc")
    with warnings.catch_warnings():
        warnings.simplefilter("error", AccuracyWarning)
        error, bound = errors(model.partial_fit(values[300:]), reference.eigenvalues(values))
    assert error < 1e-11 and bound < 1e-11


def test_exact_state_ends_at_its_limit(monkeypatch):
    monkeypatch.setattr(state_module, "_EXACT_BYTES", 8 * 200 * 3000)
    values, model = reference.decaying(260, 3000, rank=200), sp.PCA(3, memory="200MB")
    assert model.partial_fit(values[:200]).report_.solver == "tsqr"
    assert model.partial_fit(values[200:]).report_.solver == "incremental"
    assert errors(model, reference.eigenvalues(values))[1] < 1e-6


@pytest.mark.parametrize("noise", [0.003, 0.02])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("solver", "side"), WAYS)
def test_bound_is_sharp_after_a_truncated_fit(monkeypatch, solver, side, dtype, noise):
    force(monkeypatch, side, single=True, exact=False)
    values = reference.decaying(640, 2000, rank=100 if noise < 0.01 else 10, noise=noise).astype(dtype)
    model = sp.PCA(5, solver=solver, memory="100MB").fit(values[:600])
    for start in range(600, 640, 8):
        assert model.partial_fit(values[start : start + 8]).report_.solver == "incremental"
    error, bound = errors(model, reference.eigenvalues(values))
    assert 1e-7 < error < 1e-3 and bound < 20 * error


@given(st.integers(0, 1 << 30), st.sampled_from([*WAYS, ("incremental", None)]))
def test_bound_holds_with_every_option(tmp_path_factory, seed, way):
    random, (solver, side) = np.random.default_rng(seed), way
    n, p, path = 240, 600, tmp_path_factory.mktemp("wide") / "model.nc"
    patterns = random.normal(size=(100, p)) * (random.random((100, p)) < random.choice([0.02, 1]))
    values = random.normal(size=(n, 100)) * np.arange(1, 101) ** -random.uniform(0.5, 2) @ patterns
    values += random.choice([1e-3, 1e-2]) * random.normal(size=(n, p))
    values[random.integers(n) :, :100] *= random.uniform(0, 5)
    values[slice(120) if seed % 2 else slice(120, None), -50:] = 1  # with no multiplier in one half
    data = dated((values * random.choice([1e-20, 1, 1e9])).astype(random.choice(["f4", "f8"])), "10D")
    standardize, weighted, seasonal, detrend, forgets, merged = (random.random(6) < 0.4).tolist()
    weights = random.uniform(0, 2, p) * (random.random(p) < 0.9) if weighted else None
    options = {"standardize": standardize, "weights": weights, "detrend": int(detrend), "solver": solver}
    options |= {"climatology": "month" if seasonal else None, "half_life": "900D" if forgets else None}

    def grown(part):
        model, first = sp.PCA(3, memory="12MB", **options), int(len(part) * random.uniform(0.5, 0.95))
        try:
            (model.partial_fit if solver == "incremental" else model.fit)(part[:first])
        except sp.AccuracyError:  # `randomized` on a flat spectrum
            reject()
        for rows in np.array_split(np.arange(first, len(part)), 3):
            assert model.partial_fit(part[rows]).n_components_ == 3
            model = reloaded(model, path) if random.random() < 0.2 else model
        return model

    with pytest.MonkeyPatch.context() as patch:
        force(patch, side, single=True, exact=False)
        model = sp.merge([grown(data[:120]), grown(data[120:])]) if merged else grown(data)
    design = reference.seasons_and_trend(data)[:, [seasonal] * 11 + [detrend]]
    decay = 0.5 ** (np.arange(n)[::-1] / 90) if forgets else None
    errors(
        model,
        reference.eigenvalues(
            data, standardize=standardize, multiplier=weights, design=design, weights=decay
        ),
    )


def test_bound_sees_a_mode_that_every_truncation_discards():
    random = np.random.default_rng(0)
    values = np.zeros((4000, 400))
    values[:100, :100] = 12 * np.linalg.qr(random.normal(size=(100, 100)))[0] * np.linspace(2, 1.5, 100)
    values[100:, -1] = random.choice([-1, 1], 3900)
    model = sp.PCA(2, solver="incremental", center=False)
    for batch in np.split(values, 40):
        assert model.partial_fit(batch).n_components_ == 2
    truth = np.linalg.svd(values, compute_uv=False) ** 2 / 3999
    assert errors(model, truth)[0] > 0.5


def test_bound_holds_where_the_budget_has_no_room_for_a_sketch():
    values, model = reference.decaying(200, 5000), sp.PCA(3, memory="3MB")
    for batch in np.split(values, 20):
        model.partial_fit(batch)
    assert errors(model, reference.eigenvalues(values))[0] > 1e-6
    assert model._state.stream.statistics.scatter.discarded.sketch is None


def test_truncated_model_of_the_release_keeps_a_valid_bound():
    """The file is `PCA(2, solver="gram", memory="2MB").fit(values[:200])`, saved by release 0.1.0."""
    values = reference.decaying(220, 400, noise=0.003).astype(np.float32)
    model = sp.load(Path(__file__).parents[1] / "models" / "stored" / "v1-leading-modes.nc")
    error, bound = errors(model.partial_fit(values[200:]), reference.eigenvalues(values))
    assert error > 1e-6 and bound < 0.05


@pytest.mark.filterwarnings("error::streampca.errors.AccuracyWarning")
def test_a_year_of_daily_updates(monkeypatch, tmp_path):
    force(monkeypatch, exact=False)
    field, path = year.daily_field(3653 + 365, 1500), tmp_path / "model.nc"
    model = sp.PCA(5, climatology="month", solver="randomized", memory="80MB").fit(field[:3653])
    first = reloaded(model, path) and path.stat().st_size
    refines = 0
    for stop in range(3654, len(field) + 1):
        refines += model.update(field[:stop]).report_.solver != "incremental"
        if stop % 20 == 0:
            model = reloaded(model, path)
            assert path.stat().st_size <= 2 * first
    error, bound = errors(model, reference.eigenvalues(field, design=reference.seasons_and_trend(field, 0)))
    assert bound <= 1e-3 and bound <= 30 * error and refines <= 5


@pytest.mark.parametrize("whole", [True, False])
def test_update_refines_where_the_source_holds_every_sample(monkeypatch, whole):
    force(monkeypatch, exact=False)
    data = dated(reference.decaying(400, 1500, rank=200, noise=0.05))
    model = sp.PCA(3, solver="randomized", memory="40MB").fit(data[:200])
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", AccuracyWarning)
        model.update(data if whole else data[150:], refine_above=2e-6)
    assert (errors(model, reference.eigenvalues(data))[1] <= 1e-6) == whole == (not warned)
    assert model.report_.added_samples == 200


def test_a_day_adds_one_row_to_a_daily_climatology():
    data = dated(np.random.default_rng(0).normal(size=(735, 900)))
    model = sp.PCA(4, climatology="dayofyear").fit(data[:731])
    for day in range(731, 735):
        assert model.partial_fit(data[day : day + 1]).n_components_ == 4
        assert len(model._state.stream.statistics.scatter) <= day + 1
    assert_allclose(
        model.explained_variance_, sp.PCA(4, climatology="dayofyear").fit(data).explained_variance_, 1e-10
    )


@pytest.mark.parametrize("how", ["fit", "one by one", "fit and one more"])
@pytest.mark.parametrize(("n", "p", "memory"), [(12, 300, None), (30, 40, None), (200, 3000, "12MB")])
def test_saved_state_holds_no_sample(tmp_path, n, p, memory, how):
    values, model = np.random.default_rng(0).normal(size=(n + 5, p)), sp.PCA(2, memory=memory)
    first = {"fit": n, "one by one": 1, "fit and one more": n - 1}[how]
    (model.fit if first > 1 else model.partial_fit)(values[:first])
    for row in values[first:n]:
        assert model.partial_fit(row[None]).n_components_
    loaded = reloaded(model, tmp_path / "model.nc")
    summary = loaded._state.stream.statistics
    assert isinstance(summary.scatter, LowRankFactor)
    stored = np.vstack(
        [*summary.scatter.parts, summary.regression.origin, loaded._fitted.preprocessor.origin]
    )
    stored = stored[np.linalg.norm(stored, axis=1) > 1e-9]
    for samples in (values[:n], values[:n] - values[:n].mean(axis=0)):
        assert np.abs(np.corrcoef(stored, samples)[: len(stored), len(stored) :]).max() < 0.99
    for each in (model, loaded):
        each.partial_fit(values[n:])
    assert_allclose(loaded.explained_variance_, model.explained_variance_, 1e-6 if memory else 1e-12)


def test_saving_changes_nothing_and_keeps_small_eigenvalues(tmp_path):
    values = reference.with_singular_values(np.logspace(0, -7.5, 12), 30, 200)
    saved, other = (sp.PCA(12).partial_fit(values[:25]) for _ in range(2))
    loaded = reloaded(saved, tmp_path / "model.nc")
    assert other.n_components_ == 12
    assert_array_equal(*(each.partial_fit(values[25:]).components_ for each in (saved, other)))
    reference.assert_within(loaded.partial_fit(values[25:]), reference.eigenvalues(values))


def test_half_life_needs_no_memory_for_each_sample(tmp_path):
    np.save(path := tmp_path / "long.npy", np.random.default_rng(0).standard_normal((6_000_000, 2), "f4"))
    assert growth_of("sp.PCA(1, half_life=1e6, memory=memory).fit(path)", path, 1e8) <= 1e8


def test_blocks_that_are_nearly_or_wholly_forgotten():
    values = reference.decaying(400_000, 3)
    model = sp.PCA(2, half_life=100, memory="5MB").fit(da.from_array(values, (10_000, 3)))
    truth = reference.eigenvalues(values[-10_000:], weights=0.5 ** (np.arange(10_000)[::-1] / 100))
    reference.assert_within(model, truth, 1e-9)
