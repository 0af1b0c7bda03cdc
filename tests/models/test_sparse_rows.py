"""Sparse matrices give the results of their dense forms, and are never made dense on the way."""

import tracemalloc

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose
from reference import assert_within, eigenvalues
from sklearn.decomposition import PCA

import streampca as sp
from streampca.solvers import fit
from streampca.solvers.sparse_krylov import SparseKrylovSolver


@pytest.fixture
def only_sparse(monkeypatch):
    """Leave no other solver, as the planner would take an exact one for such small matrices."""
    monkeypatch.setattr(fit, "SOLVERS", [SparseKrylovSolver])
    monkeypatch.setattr("streampca.solvers.precision._FLOAT32_FROM", 0)
    monkeypatch.setattr("streampca.engine.executor.SMALL", 0)


def counts(n, p, seed=0, depth=0.08):
    """Counts from a mixture of profiles, with some columns nearly full and most nearly empty."""
    rng = np.random.default_rng(seed)
    profiles = depth * rng.lognormal(-0.7, 1.2, p) * rng.lognormal(0, 0.6, (6, p))
    return rng.poisson(profiles[rng.integers(6, size=n)] * rng.lognormal(0, 0.3, (n, 1)))


def untidy(dense, rng):
    """The same matrix with stored zeros, and with indices that repeat, are unsorted and may have 64 bits."""
    rows, columns = np.nonzero((dense != 0) | (rng.random(dense.shape) < 0.01))
    data = dense[rows, columns]
    split = np.flatnonzero((rng.random(len(data)) < 0.1) & (np.abs(data) < 100))
    data[split] -= (ones := np.ones(len(split), data.dtype))
    rows, columns, data = np.r_[rows, rows[split]], np.r_[columns, columns[split]], np.r_[data, ones]
    order = np.lexsort((rng.random(len(rows)), rows))
    matrix = scipy.sparse.csr_array(dense.shape, dtype=dense.dtype)
    index = rng.choice([np.int32, np.int64])
    matrix.data, matrix.indices = data[order], columns[order].astype(index)
    matrix.indptr = np.searchsorted(rows[order], np.arange(len(dense) + 1)).astype(index)
    return matrix


def random_case(seed):
    """Dense values, options, sample weights, and a function that labels the values as the options need."""
    rng = np.random.default_rng(seed)
    n, p = rng.integers(200, 700), rng.integers(60, 300)
    dense = counts(n, p, seed).astype(rng.choice(["f4", "f8", "i4", "i8"]))
    dense[rng.integers(n, size=5)] = dense[:, rng.integers(p, size=5)] = 0
    center = rng.random() < 0.85
    if center and rng.random() < 0.5:
        dense[:, rng.integers(p)] = 1e6 + rng.integers(-3, 4, n)
    options = {
        "n_components": rng.choice([3, 12, 0.3]).item(),
        "center": center,
        "whiten": rng.random() < 0.3,
    }
    options["n_components"] = options["n_components"] % 1 or int(options["n_components"])
    options["standardize"] = center and [False, False, True, "variable"][rng.integers(4)]
    if rng.random() < 0.3:
        options["weights"] = rng.uniform(0.5, 2, p)
    if dense.dtype.kind == "f" and rng.random() < 0.3:
        dense[rng.integers(n, size=4), rng.integers(p, size=4)] = np.nan
        options["missing"] = rng.choice(["mean", "drop_samples", "drop_features"]).item()
    if dense.dtype.kind == "f" and rng.random() < 0.2:
        dense[rng.integers(n)] = dense[:, rng.integers(p)] = np.nan
    weights = rng.integers(0, 4, n).astype(float) if rng.random() < 0.3 else None
    timed = [{"climatology": "month"}, {"detrend": True}, {"harmonics": 1}, {"half_life": 200}]
    timed.append({"climatology": "season", "base_period": ("2000", "2007")})
    if not center or rng.random() < 0.6:
        return dense, options, weights, lambda values: values
    coords = {"time": pd.date_range("2000", periods=n, freq="MS")}

    def labelled(values):
        lazy = da.from_array(values, (n // 3, -1), asarray=False, name=False)
        return xr.DataArray(lazy, coords, ("time", "gene"))

    return dense, options | timed[rng.integers(len(timed))], weights, labelled


def check_case(seed, monkeypatch):
    dense, options, weights, labelled = random_case(seed)
    exact = labelled(dense.astype(float))
    with monkeypatch.context() as patch:
        patch.setattr(fit, "SOLVERS", [fit.QRSolver])
        truth = sp.PCA(**options).fit(exact, sample_weight=weights)
    matrix = untidy(dense, np.random.default_rng(seed))
    given = [matrix.data.copy(), matrix.indices.copy()]
    model = sp.PCA(**options, memory=["8MB", "1GB"][seed % 2])
    scores = np.asarray(model.fit_transform(data := labelled(matrix), sample_weight=weights))

    assert_within(model, np.asarray(truth.explained_variance_))
    assert_allclose(model.mean_, truth.mean_, 1e-7, 1e-6)
    assert_allclose(model.explained_variance_ratio_, truth.explained_variance_ratio_, 3e-6)
    expected = np.asarray(model.transform(exact))
    size = np.nanstd(expected, axis=0)
    assert_allclose(np.asarray(model.transform(data)) / size, expected / size, atol=1e-4)
    assert_allclose(scores / size, expected / size, atol=5e-2)  # a solver's own may be a half step apart
    for name in ("t2", "q"):
        assert_allclose(model.monitor(data)[name], model.monitor(exact)[name], 1e-6, 1e-9)
    np.testing.assert_equal([matrix.data, matrix.indices], given)


@pytest.mark.parametrize("seed", range(30))
def test_every_option_gives_the_dense_result(only_sparse, monkeypatch, seed):
    check_case(seed, monkeypatch)


def copies(times, spread, rng):
    """Copies of one small matrix along the diagonal, so that each eigenvalue all but repeats."""
    block = counts(40, 8, rng.integers(100), depth=1.5)
    return scipy.sparse.block_diag([block * (1 + spread * rng.random()) for _ in range(times)], "csr")


def with_spectrum(kind, rng):
    n, p = rng.integers(900, 1500), rng.integers(300, 500)
    if kind == "flat":
        return scipy.sparse.random_array((n, p), density=0.05, format="csr", rng=rng)
    if kind == "steep":
        return scipy.sparse.csr_array(
            counts(n, p, rng.integers(100)) / np.arange(1, p + 1) ** rng.uniform(0.5, 1.5)
        )
    if kind == "one-hot":
        return scipy.sparse.csr_array(np.eye(p)[np.arange(3 * p) % p])
    if kind == "low rank":
        return scipy.sparse.csr_array(np.tile(counts(n, 15, rng.integers(100), depth=0.2), 20))
    return copies(rng.integers(20, 60), 0 if kind == "repeated" else 10.0 ** rng.uniform(-6, -2), rng)


def check_spectrum(kind, seed):
    rng = np.random.default_rng(seed)
    matrix = with_spectrum(kind, rng).astype(["f4", "f8"][seed % 2])
    truth = eigenvalues(matrix.toarray())
    model = sp.PCA(int(rng.integers(10, 60))).fit(matrix)
    assert_within(model, truth)
    assert_allclose(model.components_ @ model.components_.T, np.eye(model.n_components_), atol=1e-6)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["flat", "steep", "one-hot", "low rank", "repeated", "nearly repeated"])
def test_blocks_narrower_than_the_modes_miss_none(only_sparse, monkeypatch, kind, seed):
    monkeypatch.setattr(
        SparseKrylovSolver, "expected_seconds", lambda self, seconds: seconds + (not self.narrow)
    )
    check_spectrum(kind, seed)


@pytest.fixture(scope="module")
def words():
    """A matrix that would take 2.4 GB if it were dense, and its eigenvalues by ARPACK."""
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random_array((20_000, 30_000), density=2e-4, format="csr", rng=rng)
    matrix = (matrix * np.arange(1, 30_001) ** -0.3).tocsr().astype("f4")
    return matrix, PCA(12, svd_solver="arpack").fit(matrix.astype(float))


@pytest.mark.parametrize("lazy", [False, True])
def test_no_step_makes_the_matrix_dense(words, monkeypatch, lazy):
    matrix, peer = words
    data = da.from_array(matrix, (7000, 20_000), asarray=False, name=False) if lazy else matrix
    monkeypatch.setattr("streampca.readers.sparse.SparseArray.read_into", None)
    monkeypatch.setattr("streampca.readers.arrays._to_values", lambda _: pytest.fail("made dense"))
    tracemalloc.start()
    try:
        model = sp.PCA(12, memory="160MB", missing="mean")
        scores, distances = np.asarray(model.fit_transform(data)), model.monitor(data).compute()
        assert tracemalloc.get_traced_memory()[1] < 160e6
    finally:
        tracemalloc.stop()
    assert_within(model, peer.explained_variance_)
    assert_allclose(np.abs(scores), np.abs(peer.transform(matrix)), atol=2e-3 * np.abs(scores).max())
    left_out = (
        peer.explained_variance_[0] / peer.explained_variance_ratio_[0] - peer.explained_variance_.sum()
    )
    assert distances.q.sum() / (matrix.shape[0] - 1) == pytest.approx(left_out, rel=1e-6)


def test_a_selection_of_dask_chunks_stays_sparse(only_sparse):
    dense = counts(300, 80).astype(float)
    lazy = da.from_array(scipy.sparse.coo_array(dense).tocsc(), (70, 50), asarray=False, name=False)
    keep = np.arange(80) % 3 > 0
    model = sp.PCA(4, sel={"gene": keep}).fit(xr.DataArray(lazy, {"gene": np.arange(80)}, ("cell", "gene")))
    assert_within(model, eigenvalues(dense[:, keep]))


@pytest.mark.parametrize(("value", "message"), [(np.nan, "1 gap"), (np.inf, "infinite")])
@pytest.mark.parametrize("row", [0, 19_000])
def test_a_stored_gap_or_infinity_is_named(words, value, message, row):
    matrix = words[0].copy()
    matrix.data[place := matrix.indptr[row]] = value
    with pytest.raises(sp.InputError, match=rf"{message}.*\b{matrix.indices[place]}\b"):
        sp.PCA(3, memory="200MB").fit(matrix)


def test_a_column_that_the_climatology_explains_is_left_to_dense_rows(monkeypatch):
    monkeypatch.setattr(SparseKrylovSolver, "expected_seconds", lambda *_: 0)
    times, dense = pd.date_range("2000", periods=360, freq="MS"), counts(360, 50).astype(float)
    dense[:, 7] = 1e6 * (times.month == 3)
    lazy = da.from_array(scipy.sparse.csr_array(dense), asarray=False, name=False)
    model = sp.PCA(4, climatology="month", standardize=True, solver="randomized")
    model.fit(xr.DataArray(lazy, {"time": times}, ("time", "gene")))
    months = np.eye(12)[times.month - 1]
    assert_within(model, eigenvalues(np.delete(dense, 7, axis=1), design=months, standardize=True))


def test_batches_and_merges_of_sparse_rows():
    dense = counts(900, 60).astype(float)
    first, second = (untidy(part.copy(), np.random.default_rng(0)) for part in (dense[:500], dense[500:]))
    assert_within(sp.PCA(5).partial_fit(first).partial_fit(second), eigenvalues(dense))
    assert_within(sp.merge([sp.PCA(5).fit(first), sp.PCA(5).fit(second)]), eigenvalues(dense))


@pytest.mark.filterwarnings("ignore::streampca.AccuracyWarning")
def test_large_batches_join_a_truncated_stream_without_being_made_dense(monkeypatch):
    monkeypatch.setattr("streampca.solvers.state.StatePolicy.absorb", None)
    matrix = scipy.sparse.csr_matrix(counts(2000, 3000, depth=0.3) / np.arange(1, 3001))
    cells = anndata.AnnData(matrix)
    model = sp.PCA(4, memory="60MB").partial_fit(cells[:1100].copy()).partial_fit(cells[1100:, ::-1].copy())
    assert model.n_samples_seen_ == 2000
    assert_allclose(model.mean_, matrix.mean(axis=0).A1, atol=1e-12)
    assert_within(model, PCA(4, svd_solver="arpack").fit(matrix).explained_variance_, tol=1e-4)


def test_an_update_knows_the_rows_that_a_sparse_fit_has_seen(tmp_path, monkeypatch):
    dense, path = counts(700, 50).astype("f4") / 7, tmp_path / "cells.h5ad"
    anndata.AnnData(untidy(dense[:500].copy(), np.random.default_rng(0))).write_h5ad(path)
    first = anndata.read_h5ad(path).X
    with monkeypatch.context() as patch:
        patch.setattr(fit, "SOLVERS", [SparseKrylovSolver])
        model = sp.PCA(4).fit(path)
    whole = scipy.sparse.csr_array(np.concatenate([first.toarray(), dense[500:]]))
    anndata.AnnData(whole).write_h5ad(path)
    assert model.update(path).report_.added_samples == 200
    assert_within(model, eigenvalues(whole.toarray()))


@pytest.mark.parametrize("depth", [0.02, 20])
def test_values_whose_squares_underflow_are_refused(only_sparse, depth):
    with pytest.raises(sp.InputError, match="change their units"):
        sp.PCA(3).fit(scipy.sparse.csr_array(counts(150, 70, depth=depth) * 1e-170))


def test_narrow_blocks_give_as_many_modes_as_there_are_features(only_sparse, monkeypatch):
    monkeypatch.setattr(
        SparseKrylovSolver, "expected_seconds", lambda self, seconds: seconds + (not self.narrow)
    )
    model = sp.PCA(50).fit(scipy.sparse.csr_array(([2.0], ([3], [4])), (60, 50)))
    assert_allclose(model.explained_variance_, np.r_[4 / 60, np.zeros(49)])


@pytest.mark.filterwarnings("ignore::streampca.AccuracyWarning")
@pytest.mark.parametrize("weights", [np.full(600, 1e-4), 1.0 * (np.arange(600) < 3)], ids=["light", "few"])
def test_a_batch_that_cannot_be_fitted_alone_still_joins_a_stream(weights):
    dense = counts(1200, 2500, depth=0.3) / np.arange(1, 2501)
    model = sp.PCA(4, memory="30MB").partial_fit(scipy.sparse.csr_array(dense[:600]))
    model.partial_fit(scipy.sparse.csr_array(dense[600:]), sample_weight=weights)
    assert_within(model, eigenvalues(dense, weights=np.r_[np.ones(600), weights]), tol=1e-4)


def test_an_empty_first_chunk_does_not_cut_the_others_into_single_rows(only_sparse):
    dense = counts(600, 2000).astype(float)
    dense[:100] = 0
    lazy = da.from_array(scipy.sparse.csr_array(dense), (100, -1), asarray=False, name=False)
    model = sp.PCA(3, memory="200MB")
    assert model.plan(lazy).blocks.block >= np.count_nonzero(dense[-100:])
    assert_within(model.fit(lazy), eigenvalues(dense))
