"""Model files of each released format still open, whole. The stored files never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from released_cases import CASES, FOLDER, answers_after_more, answers_of, values

import streampca as sp

MODELS = {
    "covariance": lambda data: sp.PCA(2, climatology="season", detrend=1, weights="coslat").fit(data),
    "stream": lambda data: sp.PCA(2, standardize=True, half_life="300D").partial_fit(data),
    "truncated": lambda data: sp.PCA(2, solver="randomized").fit(data),
    "window": lambda data: sp.PCA(2, window=20).fit(data),
    "rotated": lambda data: sp.PCA(2).fit(data).rotate("promax"),
    "probabilistic": lambda data: sp.ProbabilisticPCA(2).fit(data),
    "sparse": lambda data: sp.SparsePCA(2, n_nonzero=3).fit(data),
    "kernel": lambda data: sp.KernelPCA(2).fit(data),
    "robust": lambda data: sp.RobustPCA().fit(data),
}
UPDATABLE = ("covariance", "stream", "truncated", "window")


def opened(name, resaved_as, folder):
    """A stored model; after a save in the present format, if that has a suffix."""
    path = FOLDER / f"v1-{name}.nc"
    if not path.exists():
        shutil.unpack_archive(path.with_suffix(".zip"), path := folder / "released.zarr")
    model = sp.load(path)
    if not resaved_as:
        return model
    model.save(folder / f"model{resaved_as}")
    again = sp.load(folder / f"model{resaved_as}")
    assert repr(again) == repr(model) and again.report_ == model.report_
    return again


@pytest.mark.parametrize("resaved_as", ["", ".nc"])
@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_scores_and_updates_as_it_did(name, resaved_as, tmp_path):
    answers = xr.load_dataset(FOLDER / "v1-answers.nc")
    data, model = answers.sst, opened(name, resaved_as, tmp_path)
    np.testing.assert_allclose(model.transform(data), answers[name], rtol=1e-6, atol=1e-8)
    if name in UPDATABLE:
        np.testing.assert_allclose(
            model.update(data).explained_variance_, MODELS[name](data).explained_variance_, 1e-6
        )


@pytest.mark.parametrize("resaved_as", ["", ".nc", ".zarr"])
@pytest.mark.parametrize("name", CASES)
def test_a_stored_model_gives_the_answers_of_its_release(name, resaved_as, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case, model = CASES[name], opened(name, resaved_as, tmp_path)
    fresh = case.first()  # which also writes the inputs, in another folder than they were in
    assert repr(model).splitlines()[0] == repr(fresh).splitlines()[0]
    xr.testing.assert_identical(model.components().isnull(), fresh.components().isnull())
    found = answers_of(model, case) | (answers_after_more(model, case) if case.more else {})
    expected = json.loads((FOLDER / f"v1-{name}.json").read_text())
    assert found.keys() == expected.keys()
    tolerance = 1e-4 if name == "float32" else 1e-9
    for key, answer in expected.items():
        np.testing.assert_allclose(found[key], answer, tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("resaved_as", ["", ".nc"])
@pytest.mark.parametrize("name", ["constant", "constant-coslat", "constant-weighted"])
def test_a_constant_feature_counts_by_its_weight_in_a_stored_model(name, resaved_as, tmp_path):
    case = CASES[name]
    found, expected = (
        each.monitor(case.scored).q for each in (opened(name, resaved_as, tmp_path), case.first())
    )
    np.testing.assert_allclose(found, expected, 1e-9)


def test_files_with_no_times_may_move_and_grow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = opened("npy-files", "", tmp_path)
    CASES["npy-files"].first()
    np.save("part-24.npy", values()[24:36])
    assert model.update("part-*.npy").report_.added_samples == 6
    Path("part-24.npy").unlink()
    np.save("renamed.npy", values()[24:])
    expected = np.linalg.eigvalsh(np.cov(values().T))[:-3:-1]
    np.testing.assert_allclose(model.update("renamed.npy").explained_variance_, expected, 1e-9)
