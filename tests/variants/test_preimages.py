import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from reference import decaying, field
from released_cases import FOLDER
from scipy.optimize import minimize
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA, KernelPCA
from sklearn.metrics.pairwise import rbf_kernel

import streampca as sp
from streampca.cli import main


def round_trip(model, data):
    return model.inverse_transform(model.transform(data))


def rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("n_landmarks", [None, 250])
def test_digits_are_denoised_better_than_by_the_peers(n_landmarks):
    training, clean = np.split(load_digits().data[:600] / 16, [500])
    noisy = clean + np.random.default_rng(0).normal(0, 0.25, clean.shape)
    model = sp.KernelPCA(32, n_landmarks=n_landmarks).fit(training)
    peers = [PCA(modes) for modes in (8, 16, 32)] + [
        KernelPCA(32, kernel="rbf", gamma=model.gamma_, fit_inverse_transform=True, alpha=alpha)
        for alpha in (1, 0.1, 0.01)
    ]
    best = min(rms(round_trip(peer.fit(training), noisy) - clean) for peer in peers)
    assert rms(round_trip(model, noisy) - clean) < best < 0.2


@pytest.mark.parametrize("n_landmarks", [None, 60])
def test_a_noisy_ring_is_thinned(n_landmarks):
    random = np.random.default_rng(0)
    angles = random.uniform(0, 2 * np.pi, 500)
    points = np.column_stack([np.cos(angles), np.sin(angles)]) + random.normal(0, 0.1, (500, 2))
    found = round_trip(sp.KernelPCA(8, gamma=2, n_landmarks=n_landmarks).fit(points), points)
    assert np.hypot(*found.T).std() < 0.03
    assert rms(found - points) < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_no_optimiser_gets_nearer_in_the_kernels_space(seed):
    data = np.random.default_rng(seed).normal(size=(60, 3))
    peer = KernelPCA(5, kernel="rbf", gamma=0.3).fit(data)
    all_weights = 1 / 60 + peer.transform(data[:5]) @ (peer.eigenvectors_ / np.sqrt(peer.eigenvalues_)).T
    found = round_trip(sp.KernelPCA(5, gamma=0.3).fit(data), data[:5])
    for row, weights in zip(found, all_weights, strict=True):
        best = minimize(lambda z, w: -rbf_kernel([z], data, gamma=0.3)[0] @ w, row, (weights,), tol=1e-8)
        assert_allclose(row, best.x, atol=1e-3)


@pytest.mark.parametrize("n_landmarks", [None, 40])
@pytest.mark.parametrize("standardize", [False, True])
def test_the_kernels_with_a_closed_form(n_landmarks, standardize):
    data = np.random.default_rng(0).normal(size=(100, 3)) * [3, 2, 1] + 2
    options = {"n_landmarks": n_landmarks, "standardize": standardize}
    linear, plain = sp.KernelPCA(2, kernel="linear", **options), sp.PCA(2, standardize=standardize)
    assert_allclose(round_trip(linear.fit(data), data), round_trip(plain.fit(data), data), atol=1e-8)
    # Three features have nine monomials of degree 1 or 2.
    assert_allclose(
        round_trip(sp.KernelPCA(9, kernel="poly", degree=2, **options).fit(data), data), data, 1e-6
    )
    if not standardize:
        ratios = round_trip(sp.KernelPCA(3, kernel="cosine", **options).fit(data), data) / data
        assert_allclose(ratios, np.abs(ratios[:, [0, 0, 0]]))


@pytest.mark.parametrize("n_landmarks", [None, 20])
def test_labels_masks_and_files(tmp_path, monkeypatch, n_landmarks):
    monkeypatch.chdir(tmp_path)
    data = xr.Dataset({"a": field(), "b": 100 + 5 * field() ** 2})
    model = sp.KernelPCA(4, standardize=True, n_landmarks=n_landmarks).fit(data)
    flat = np.hstack([data[name].values.reshape(len(data.time), -1) for name in "ab"])
    expected = round_trip(sp.KernelPCA(4, standardize=True, n_landmarks=n_landmarks).fit(flat), flat)
    model.save("model.nc")
    model.transform(data, out="scores.nc")
    result = CliRunner().invoke(main, "reconstruct model.nc scores.nc -o back.nc", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    for found in (round_trip(model, data), xr.load_dataset("back.nc")):
        xr.testing.assert_equal(found.isnull(), data.isnull())
        assert_allclose(
            np.hstack([found[name].values.reshape(len(flat), -1) for name in "ab"]), expected, 1e-4
        )


def test_some_modes_and_scores_that_no_sample_has():
    frame = pd.DataFrame(decaying(80, 4), columns=list("abcd")).assign(d=7.0)
    model = sp.KernelPCA(3, standardize=True).fit(frame)
    scores = model.transform(frame)
    fewer = round_trip(sp.KernelPCA(2, standardize=True).fit(frame), frame)
    pd.testing.assert_frame_equal(model.inverse_transform(scores.iloc[:, [1, 0]]), fewer, atol=1e-4)
    assert (fewer.d == 7).all()
    found = np.asarray(model.inverse_transform(np.array([[np.nan, 0, 0], [1e6, -1e6, 0], [0, 0, 0]])))
    assert_array_equal(np.isfinite(found).sum(axis=1), [0, 4, 4])
    assert np.isnan(np.asarray(model.inverse_transform(np.full((1, 3), np.nan)))).all()


def test_a_long_output_stays_within_the_budget(tmp_path):
    data = decaying(22_000, 100)
    model = sp.KernelPCA(3, n_landmarks=100).fit(data[:1000])
    scores = model.transform(data)
    model.set_params(memory="16MB").inverse_transform(scores[:9], out=tmp_path / "imports.zarr")
    tracemalloc.start()
    try:
        model.inverse_transform(scores, out=tmp_path / "back.zarr")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16e6 < data.nbytes
    assert_allclose(
        xr.load_dataarray(tmp_path / "back.zarr", consolidated=False)[-9:],
        model.inverse_transform(scores[-9:]),
        atol=1e-4,
    )


def test_a_released_exact_model_has_pre_images():
    data = xr.load_dataset(FOLDER / "v1-answers.nc").sst
    found = round_trip(sp.load(FOLDER / "v1-kernel.nc"), data)
    xr.testing.assert_allclose(found, round_trip(sp.KernelPCA(2).fit(data[:30]), data), atol=1e-4)


def test_a_released_nystroem_model_says_to_fit_again():
    data = xr.load_dataset(FOLDER / "v1-answers.nc").sst
    model = sp.load(FOLDER / "v1-nystroem.nc")
    scores = model.transform(data)
    with pytest.raises(sp.InputError, match="fit it again"):
        model.inverse_transform(scores)
    assert_allclose(model.fit(data).transform(data), scores, atol=1e-6)
    assert model.inverse_transform(scores).shape == data.shape
