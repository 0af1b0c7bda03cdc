import json
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from growth import growth_of
from hypothesis import given
from hypothesis import strategies as st
from reference import decaying, field
from scipy.spatial.distance import pdist
from sklearn.decomposition import KernelPCA
from sklearn.kernel_approximation import Nystroem

import streampca as sp
from streampca.block import Block
from streampca.cli import main
from streampca.models.kernel import kernels
from streampca.models.kernel.fit import RowSample

KERNELS = ["rbf", "poly", "cosine", "linear"]


def points(n, p=6, seed=0):
    return np.random.default_rng(seed).normal(size=(n, p)) * np.linspace(2, 0.5, p) + 0.5


def assert_same_up_to_sign(found, truth, tol=1e-6):
    np.testing.assert_allclose(found * np.sign((found * truth).sum(axis=0)), truth, rtol=0, atol=tol)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n", [60, 300, 700])
def test_exact_form_matches_scikit_learn(kernel, n):
    data, new, options = points(n), points(40, seed=1) + 1, {"kernel": kernel, "gamma": 0.1, "coef0": 2}
    ours, theirs = (
        sp.KernelPCA(4, **options).fit(data),
        KernelPCA(4, eigen_solver="dense", **options).fit(data),
    )
    assert (ours.report_.solver, ours.report_.passes, ours.report_.approximation_error) == ("exact", 1, 0)
    both = np.vstack([data, new])
    assert_same_up_to_sign(ours.transform(both), theirs.transform(both))
    np.testing.assert_allclose(ours.explained_variance_, theirs.eigenvalues_ / (n - 1), rtol=1e-9)
    assert ours.spectrum().solver_error.max() < 1e-9


@pytest.mark.parametrize("n_landmarks", [None, 40])
@pytest.mark.parametrize("standardize", [False, True])
def test_linear_kernel_is_pca(n_landmarks, standardize):
    data = points(300) * [100, 1, 1, 1, 1, 1] + 1e6
    pca = sp.PCA(5, standardize=standardize).fit(data)
    model = sp.KernelPCA(5, kernel="linear", n_landmarks=n_landmarks, standardize=standardize).fit(data)
    np.testing.assert_allclose(model.transform(data[:50] + 1), pca.transform(data[:50] + 1), atol=1e-6)
    np.testing.assert_allclose(model.explained_variance_ratio_, pca.explained_variance_ratio_, rtol=1e-8)


def test_default_gamma_is_from_the_median_distance_whatever_the_units():
    data = points(200)
    model = sp.KernelPCA(2).fit(data)
    assert model.gamma_ == pytest.approx(0.5 / np.median(pdist(data)) ** 2)
    scaled = data * 1e-9 + 1e-6
    np.testing.assert_allclose(sp.KernelPCA(2).fit_transform(scaled), model.transform(data), atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("p", "dtype"), [(3, "f8"), (3, "f4"), (30, "f8"), (30, "f4")])
def test_nystroem_is_within_its_own_estimate(kernel, p, dtype):
    data = points(900, p).astype(dtype)
    exact = sp.KernelPCA(3, kernel=kernel).fit(data)
    model = sp.KernelPCA(3, kernel=kernel, n_landmarks=150).fit(data)
    assert (model.report_.solver, model.report_.passes) == ("nystroem", 2)
    error = np.abs(model.explained_variance_ / exact.explained_variance_ - 1)
    assert (error <= model.spectrum().solver_error.values + exact.spectrum().solver_error.values).all()
    scores = model.transform(data)
    assert scores.dtype == dtype
    covariance = np.diag(model.explained_variance_)
    np.testing.assert_allclose(
        scores.T.astype(float) @ scores / 899, covariance, atol=1e-5 * covariance.max()
    )
    if p == 3:
        assert error.max() < 1e-5


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_nystroem_matches_its_definition(dtype):
    data = points(800, 30).astype(dtype)
    model = sp.KernelPCA(3, n_landmarks=100).fit(data)
    assert model.report_.precision == np.dtype(dtype).name
    landmarks = model._fitted.expansion.landmarks + model.mean_
    features = Nystroem(gamma=model.gamma_, n_components=100).fit(landmarks).transform(data.astype(float))
    assert_same_up_to_sign(model.transform(data), sp.PCA(3).fit_transform(features), 1e-5)
    lost = 1 - (features**2).sum(axis=1).mean()
    assert model.report_.approximation_error == pytest.approx(
        lost / (lost + features.var(axis=0).sum()), 1e-4
    )


def test_landmarks_come_from_the_whole_of_sorted_data():
    data = points(3000, 2) / 10 + np.repeat([[0, 0], [9, 0], [0, 9]], 1000, axis=0)
    model = sp.KernelPCA(2, gamma=0.5, n_landmarks=60).fit(da.from_array(data, (100, 2)))
    assert model.report_.approximation_error < 1e-4


@given(st.integers(1, 60), st.integers(0, 2**40), st.lists(st.integers(1, 49), unique=True, min_size=1))
def test_sample_does_not_depend_on_the_blocks(count, seed, cuts):
    values = np.arange(100.0).reshape(50, 2)
    whole, merged = RowSample(count, seed), RowSample(count, seed)
    whole.update(Block.whole(values))
    for rows in np.split(np.arange(50), sorted(cuts))[::-1]:
        part = RowSample(count, seed)
        part.update(Block(values[rows], rows, slice(0, 2)))
        merged = merged.merge(part)
    rows, drawn = merged.drawn()
    assert len(set(rows)) == min(count, 50)
    np.testing.assert_array_equal(rows, whole.drawn()[0])
    np.testing.assert_array_equal(drawn, values[rows])


@pytest.mark.parametrize("n_landmarks", [None, 30])
@pytest.mark.parametrize("chunks", [{"time": 7}, {"lat": 2, "lon": 3}, {"time": 50, "lon": 5}])
def test_labels_masks_and_chunks(n_landmarks, chunks):
    data = field()
    data[5] = np.nan
    matrix = (data * np.sqrt(np.cos(np.radians(data.lat)))).values.reshape(120, -1)
    matrix = matrix[:, ~np.isnan(matrix[0])]
    model = sp.KernelPCA(3, weights="coslat", n_landmarks=n_landmarks).fit(data.chunk(chunks))
    assert (model.report_.skipped_samples, model.report_.masked_features) == (1, 48 - matrix.shape[1])
    scores = model.transform(
        data.isel(lat=slice(None, None, -1)).transpose("lon", "time", "lat").chunk(chunks)
    )
    assert scores.dims == ("time", "mode") and scores.time.equals(data.time)
    assert scores[5].isnull().all()
    np.testing.assert_allclose(
        scores, sp.KernelPCA(3, n_landmarks=n_landmarks).fit_transform(matrix), atol=1e-8
    )


def test_thick_chunks_are_rechunked_through_scratch(tmp_path):
    data = decaying(20_000, 100)
    xr.DataArray(data, name="x").to_zarr(tmp_path / "x.zarr", encoding={"x": {"chunks": (20_000, 5)}})
    with dask.config.set({"temporary-directory": tmp_path / "scratch"}):
        model = sp.KernelPCA(2, n_landmarks=50, memory="30MB").fit(tmp_path / "x.zarr")
    assert not list(tmp_path.glob("scratch/*"))
    np.testing.assert_allclose(
        model.explained_variance_, sp.KernelPCA(2, n_landmarks=50).fit(data).explained_variance_, rtol=1e-9
    )


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize("n_landmarks", [None, 30])
def test_save_and_load(tmp_path, suffix, n_landmarks):
    table = pd.DataFrame(points(100, 3), columns=list("abc"))
    model = sp.KernelPCA(4, kernel="poly", standardize=True, n_landmarks=n_landmarks).fit(table)
    model.save(tmp_path / f"model.{suffix}")
    loaded = sp.load(tmp_path / f"model.{suffix}")
    assert loaded.report_ == model.report_ and repr(loaded) == repr(model)
    pd.testing.assert_frame_equal(loaded.transform(table[list("cab")]), model.transform(table))
    assert not any(hasattr(loaded, name) for name in ("components", "components_"))
    with pytest.raises(AttributeError, match="kernel's space: use `transform`"):
        loaded.components()


def test_modes_beyond_the_rank_are_zero():
    for n_landmarks in (None, 20):
        model = sp.KernelPCA(4, kernel="linear", n_landmarks=n_landmarks).fit(points(50, 2))
        assert not model.explained_variance_[2:].any() and not model.transform(points(5, 2))[:, 2:].any()
        for kernel in KERNELS:
            constant = sp.KernelPCA(2, kernel=kernel, n_landmarks=n_landmarks)
            assert not constant.fit_transform(np.full((50, 2), 3.0)).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "sigmoid"}, "one of"),
        ({"gamma": 0}, "positive"),
        ({"degree": 1.5}, "count"),
        ({"coef0": -1}, "at least 0"),
        ({"n_components": 0.9}, "count"),
        ({"n_components": 51}, "too many"),
        ({"n_landmarks": 1}, "cannot span"),
        ({"kernel": "poly", "gamma": 1e60}, "overflows"),
        ({"gamma": 1e-18}, "rounding hides"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.KernelPCA(**options).fit(points(50))


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "gap.*column 2.*impute"), (np.inf, "infinite.*column 2")]
)
def test_bad_values(value, message):
    data = points(50)
    model = sp.KernelPCA().fit(data)
    data[7, 2] = value
    for call in (model.fit, model.transform):
        with pytest.raises(sp.InputError, match=message):
            call(data)


@pytest.mark.parametrize(("rows", "solver"), [(2000, "exact"), (4001, "nystroem")])
def test_refusal_comes_before_reading_and_names_a_budget_that_gives_the_same_model(rows, solver):
    def unreadable(block):
        raise AssertionError("read")

    data = da.from_array(points(rows), (500, 6))
    with pytest.raises(sp.InputError, match="set memory=") as refusal:
        sp.KernelPCA(kernel="poly", memory="5MB").fit(data.map_blocks(unreadable, meta=data._meta))
    model = sp.KernelPCA(kernel="poly", memory=str(refusal.value).split("'")[1]).fit(data)
    roomy = sp.KernelPCA(kernel="poly", memory="2GB").fit(data)
    assert model.report_.solver == roomy.report_.solver == solver
    np.testing.assert_allclose(model.transform(points(20)), roomy.transform(points(20)), atol=1e-8)


@pytest.mark.parametrize(("rows", "memory", "solver"), [(2500, 80e6, "exact"), (20_000, 80e6, "nystroem")])
def test_growth_stays_inside_the_budget(tmp_path, rows, memory, solver):
    np.save(tmp_path / "x.npy", points(rows, 50).astype("f4"))
    call = "model = sp.KernelPCA(5, memory=memory).fit(path); assert model.report_.solver == " + repr(solver)
    assert growth_of(call, tmp_path / "x.npy", memory) < memory


def test_wide_data_stays_inside_the_budget_that_a_refusal_names(tmp_path):
    data = xr.DataArray(points(1000, 10_000).astype("f4"), name="x")
    data.to_zarr(path := tmp_path / "x.zarr", encoding={"x": {"chunks": (50, 10_000)}})
    with pytest.raises(sp.InputError, match="set memory=") as refusal:
        sp.KernelPCA(n_landmarks=50, memory="5MB").fit(path)
    memory = dask.utils.parse_bytes(str(refusal.value).split("'")[1])
    assert growth_of("sp.KernelPCA(n_landmarks=50, memory=memory).fit(path)", path, memory) < memory


def test_on_a_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    data = field(400)
    data.to_zarr(tmp_path / "x.zarr", encoding={"sst": {"chunks": (50, 6, 8)}})
    models = [sp.KernelPCA(3, n_landmarks=count, memory="60MB") for count in (None, 40)]
    expected = [model.fit_transform(data) for model in models]
    with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        for model, scores in zip(models, expected, strict=True):
            np.testing.assert_allclose(model.fit_transform(tmp_path / "x.zarr"), scores, atol=1e-8)


def test_command_line(tmp_path):
    data, source, model, out = field(), *(str(tmp_path / name) for name in ("x.nc", "model.nc", "scores.nc"))
    data.to_netcdf(source)
    flags = ["--method", "kernel", "-k", "3", "--kernel", "poly", "--degree", "2", "--n-landmarks", "50"]
    for arguments in (
        ["fit", source, "-o", model, *flags],
        ["transform", model, source, "-o", out],
        ["info", model],
        ["info", model, "--json"],
    ):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["solver"] == "nystroem"
    expected = sp.KernelPCA(3, kernel="poly", degree=2, n_landmarks=50).fit_transform(data)
    np.testing.assert_allclose(xr.load_dataarray(out), expected, atol=1e-8)


def test_lanczos_agrees_with_the_direct_eigensolver(monkeypatch):
    data = np.random.default_rng(0).normal(size=(650, 3)) * [3, 2, 1]
    scores = sp.KernelPCA(3).fit_transform(data)
    monkeypatch.setattr(kernels, "_LANCZOS_FROM", 1000)
    np.testing.assert_allclose(scores, sp.KernelPCA(3).fit_transform(data), atol=1e-9)


def test_whitening_last_agrees_with_whitening_each_block():
    data = np.random.default_rng(0).normal(size=(400, 6))
    last = kernels.Nystroem.of(kernels.Kernel("rbf", 0.1, 3, 1), data[:40], data[40:], allow_float32=False)
    assert last.whiten_last
    ours, theirs = (
        way.modes(way.absorb(None, [Block.whole(data)]), 3).values
        for way in (last, replace(last, whiten_last=False))
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)
