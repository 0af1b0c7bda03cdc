import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_within, decaying, eigenvalues, with_singular_values

import streampca as sp

SOLVERS = ["auto", "covariance", "gram", "tsqr", "randomized", "incremental"]
# Large enough for float32 products.
SHAPES = {"tall": (23_000, 300), "wide": (300, 23_000)}


def one_dominant(values):
    return values + 1e3 * np.outer(values[:, 0], np.ones(values.shape[1]))


HARD = {
    "mean 280": lambda x: (x + 280).astype("f4"),
    "mean 1e4": lambda x: (x + 1e4).astype("f4"),
    "mean 1e6": lambda x: (30 * x + 1e6).astype("f4"),
    "float64 mean 1e9": lambda x: x + 1e9,
    "float16": lambda x: (x + 3).astype("f2"),
    "int16": lambda x: (1000 * x + 20000).astype("i2"),
    "uint8": lambda x: (50 * x + 128).clip(0, 255).astype("u1"),
    "int64": lambda x: (1000 * x).astype("i8") + 10**12,
    "tiny units": lambda x: (x * 1e-25).astype("f4"),
    "huge units": lambda x: (x * 1e25).astype("f4"),
    "sorted": lambda x: np.sort(x, axis=0).astype("f4"),
    "drifting": lambda x: (x + np.linspace(0, 100, len(x))[:, None]).astype("f4"),
    "one dominant": lambda x: one_dominant(x).astype("f4"),
    "two values": lambda x: np.where(x > 0.1, 0.7, 0.1).astype("f4"),
    "mostly zero": lambda x: np.where(x > 2 * x.std(), x, 0).astype("f4"),
    "copied columns": lambda x: np.repeat(x[:, ::10], 10, axis=1).astype("f4"),
    "outlier first": lambda x: np.vstack([x[:1] + 30, x[1:]]).astype("f4"),
}


@pytest.fixture(scope="module", params=SHAPES)
def large(request):
    return decaying(*SHAPES[request.param])


@pytest.mark.parametrize("kind", HARD)
def test_hard_values_reach_tol_by_default(large, kind):
    values = HARD[kind](large)
    truth = eigenvalues(values)
    assert_within(sp.PCA(10).fit(values), truth)
    assert_within(sp.PCA(10, solver="randomized").fit(values), truth)


def test_large_float32_data_takes_float32_products_in_one_pass():
    report = sp.PCA(10).fit(decaying(*SHAPES["tall"]).astype("f4")).report_
    assert (report.solver, report.precision, report.passes) == ("covariance", "float32", 1)


def test_constant_columns_are_not_scaled_up(large):
    values = (large + 280).astype("f4")
    values[:, :7] = 0.1
    truth = eigenvalues(values[:, 8:], standardize=True)
    values[:, 7] = np.where(
        large[:, 7] > 0, np.float32(1e9), np.nextafter(np.float32(1e9), np.inf, dtype="f4")
    )
    model = sp.PCA(10, standardize=True).fit(values)
    assert_within(model, truth)
    assert model.eigensystem_.values.sum() == pytest.approx(values.shape[1] - 8, rel=1e-6)
    assert (model.scale_[:8] == 1).all() and model.report_.constant_features == 8


@pytest.mark.parametrize("shape", [(2000, 40), (41, 3000)])
@pytest.mark.parametrize("mean", [0, 1e3])
def test_singular_values_down_to_1e_8(shape, mean):
    values = with_singular_values(np.logspace(0, -8, 40), *shape) + mean
    assert_within(sp.PCA(40).fit(values), eigenvalues(values))


@pytest.mark.parametrize("shape", [(2000, 40), (41, 3000)])
@pytest.mark.parametrize("mean", [0, 1])
def test_whitened_scores_down_to_1e_10(shape, mean):
    values = with_singular_values(np.logspace(0, -10, 40), *shape) + mean
    scores = sp.PCA(40, whiten=True).fit(values).transform(values)
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), 1, atol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "tsqr", "randomized", "incremental"])
@pytest.mark.parametrize("shape", [(500, 200), (200, 500)])
def test_modes_beyond_the_rank_are_zero(shape, solver):
    values = with_singular_values([5, 3, 1], *shape)
    model = sp.PCA(8, whiten=True, solver=solver).fit(values)
    assert_within(model, eigenvalues(values))
    assert not model.explained_variance_[3:].any()
    assert not model.transform(values)[:, 3:].any()
    np.testing.assert_allclose(model.components_ @ model.components_.T, np.eye(8), atol=1e-12)


SPECTRA = {
    "flat": np.ones(150),
    "nearly flat": np.linspace(1, 0.99, 150),
    "clustered": np.repeat([3, 2, 1], 50) + np.linspace(1e-4, 0, 150),
    "repeated": np.repeat(1 / np.arange(1, 26), 6),
    "one dominant": np.r_[1e3, 1 / np.arange(1, 150)],
}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(700, 400), (400, 700)])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_awkward_spectra_reach_tol(spectrum, shape, solver):
    values = with_singular_values(SPECTRA[spectrum], *shape)
    try:
        model = sp.PCA(8, solver=solver).fit(values)
    except sp.AccuracyError as error:
        assert "tol" in str(error) and solver != "auto"
    else:
        assert_within(model, eigenvalues(values))


def test_a_forced_solver_that_cannot_reach_tol_raises():
    values = with_singular_values(np.logspace(0, -8, 20), 300, 20)
    with pytest.raises(sp.AccuracyError, match=r"tol=1e-06.*solver='auto'"):
        sp.PCA(20, solver="covariance").fit(values)


@settings(max_examples=150)
@given(st.data())
def test_error_is_within_solver_error_for_any_shape_dtype_and_chunking(data):
    n, p = data.draw(st.integers(2, 300)), data.draw(st.integers(1, 300))
    seed, decay = data.draw(st.integers(0, 1000)), data.draw(st.sampled_from([0, 0.5, 1, 3]))
    random = np.random.default_rng(seed)
    values = (
        random.standard_normal((n, p))
        * np.arange(1, p + 1.0) ** -decay
        @ np.linalg.qr(random.normal(size=(p, p)))[0]
    )
    values = (100 * values + data.draw(st.sampled_from([0, 280, 1e4]))).astype(
        data.draw(st.sampled_from(["f4", "f8", "i4"]))
    )
    chunks = data.draw(st.integers(max(1, n // 6), n)), data.draw(st.integers(max(1, p // 6), p))
    standardize, solver = data.draw(st.booleans()), data.draw(st.sampled_from(SOLVERS))
    truth = eigenvalues(values, standardize=standardize)
    model = sp.PCA(
        data.draw(st.integers(1, min(n, p, 12))), standardize=standardize, solver=solver, memory="40MB"
    )
    try:
        model.fit(da.from_array(values, chunks))
    except sp.AccuracyError:
        assert solver in ("covariance", "gram", "randomized")
    else:
        if truth[0] > 0 and not model.report_.constant_features:
            assert_within(model, truth)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("fraction", [0.5, 0.93])
def test_a_fraction_takes_the_fewest_modes_that_reach_it(solver, fraction):
    values = decaying(900, 500, rank=100, noise=0.003)
    truth = eigenvalues(values)
    model = sp.PCA(fraction, solver=solver).fit(values)
    assert model.n_components_ == np.searchsorted(np.cumsum(truth) / truth.sum(), fraction) + 1
    assert model.eigensystem_.total_variance == pytest.approx(truth.sum(), rel=1e-12)
    assert_within(model, truth)


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_run_gives_the_same_bits(solver):
    values = da.from_array(decaying(1500, 600).astype("f4"), (100, 200))
    first, second = (sp.PCA(5, solver=solver, memory="120MB").fit(values) for _ in range(2))
    np.testing.assert_array_equal(first.components_, second.components_)


@pytest.mark.parametrize("shape", [(3000, 1000), (1000, 3000)])
def test_a_truncated_solver_estimates_the_tail(shape):
    values = decaying(*shape, rank=200)
    rest = eigenvalues(values)[10:]
    total, squares = sp.PCA(10, solver="randomized").fit(values).eigensystem_.discarded(10)
    assert total == pytest.approx(rest.sum(), rel=1e-5)
    assert squares == pytest.approx(rest @ rest, rel=0.3)


@pytest.mark.parametrize("seed", range(12))
def test_vectors_of_repeated_and_uncoupled_modes(seed):
    """Exact zeros split the tridiagonal form, and its blocks share eigenvalues."""
    random = np.random.default_rng(seed)
    size, count = random.integers(25, 90), random.integers(1, 12)
    block = np.cov(random.normal(size=(9, 5)).T)
    scales = random.choice([0, 1, 1, 1 + 1e-9, 1 + 1e-6, 2] if seed % 2 else random.random(40), size // 5)
    matrix = np.kron(np.diag([3, *scales]), block)
    model = sp.PCA(count).fit_covariance(matrix, 1000)
    vectors, values = model.components_, model.explained_variance_
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix)[::-1][:count], atol=1e-12)
    np.testing.assert_allclose(vectors @ matrix, values[:, None] * vectors, atol=1e-12)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(count), atol=1e-10)


@pytest.mark.parametrize("kind", ["f4", "f8"])
def test_column_major_values(kind):
    values = (decaying(9000, 500) + 280).astype(kind, order="F")
    model = sp.PCA(5).fit(values)
    assert model.report_.precision == values.dtype.name
    assert_within(model, eigenvalues(values))


@pytest.mark.parametrize(("solver", "offset"), [("auto", 285), ("auto", 1e12), ("randomized", 0)])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_packed_values_take_float32_products(tmp_path, shape, solver, offset):
    stored = decaying(*shape)
    stored = np.rint(3e4 * stored / np.abs(stored).max()).astype("i2")
    stored[:, 7] = 12345
    packing = {"scale_factor": 2.0**-9, "add_offset": offset}
    zarr.create_array(tmp_path / "x.zarr", data=stored, attributes=packing)
    model = sp.PCA(5, solver=solver).fit(tmp_path / "x.zarr")
    assert model.report_.precision == "float32"
    assert model.report_.constant_features == 1
    assert_within(model, eigenvalues(stored * 2.0**-9))
    scores = (stored - stored.mean(axis=0)) * 2.0**-9 @ model.components_.T
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), model.explained_variance_, rtol=1e-6)
