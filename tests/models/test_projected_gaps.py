"""`missing="project"` is least squares on the values that are present, and counts the gaps."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp

RANDOM = np.random.default_rng(0)
VALUES = (
    50
    + (RANDOM.normal(size=(60, 3)) * [9, 5, 3]) @ RANDOM.normal(size=(3, 40))
    + RANDOM.normal(size=(60, 40))
)
VALUES[:, 7] = np.nan
GAPPY = np.where(RANDOM.random(VALUES.shape) < RANDOM.choice([0, 0.3], (60, 1)), np.nan, VALUES)
COUNTS = np.isnan(GAPPY).sum(axis=1) - 1
WEIGHTS = np.linspace(0.5, 2, 40)


def labelled(values):
    return xr.DataArray(values, {"time": pd.date_range("2000", periods=60, freq="MS"), "x": np.arange(40)})


def least_squares(pca, anomalies):
    """Return the scores and the squared residuals."""
    fits = [np.linalg.lstsq(pca.components_.T[~np.isnan(row)], row[~np.isnan(row)]) for row in anomalies]
    return np.array([fit[0] for fit in fits]), np.array([fit[1][0] for fit in fits])


@pytest.mark.parametrize("chunks", [None, {"time": 25}, {"x": 15}])
def test_scores_and_distances_are_those_of_least_squares(chunks):
    pca = sp.PCA(3, standardize=True, weights=WEIGHTS, climatology="month").fit(labelled(VALUES))
    cycle = np.tile(VALUES.reshape(5, 12, 40).mean(axis=0), (5, 1))
    expected, q = least_squares(pca, (GAPPY - cycle) / pca.scale_ * WEIGHTS)
    data = labelled(GAPPY)[:, ::-1]
    data = data.chunk(chunks) if chunks else data
    scores, table = pca.transform(data, missing="project"), pca.monitor(data, missing="project")
    assert_allclose(scores, expected, atol=1e-10)
    assert_allclose(table["q"], q)
    assert_allclose(table["t2"], (expected**2 / pca.explained_variance_).sum(axis=1))
    assert_array_equal(scores["n_gaps"], COUNTS)
    assert_array_equal(table["n_gaps"], COUNTS)
    with pytest.raises(sp.InputError, match="missing='project'"):
        pca.transform(data).compute()


@pytest.mark.parametrize("method", [None, "varimax", "promax"])
def test_whitened_and_rotated_scores_are_those_of_the_filled_field(method):
    pca = sp.PCA(3, whiten=True).fit(VALUES)
    filled = pca.mean_ + least_squares(pca, GAPPY - pca.mean_)[0] @ pca.components_
    model = pca.rotate(method) if method else pca
    assert_allclose(model.transform(GAPPY, missing="project"), model.transform(filled), atol=1e-10)
    assert model.transform(GAPPY.astype("f4"), missing="project").dtype == "f4"


def test_too_few_values_give_nan_and_never_a_wild_number():
    pca = sp.PCA(3).fit(VALUES)
    data = np.tile(VALUES, (20, 1))
    kept = np.random.default_rng(1).random(data.shape) < 0.1
    scores = pca.transform(np.where(kept, data, np.nan), missing="project")
    assert np.isnan(scores[kept.sum(axis=1) < 3]).all()
    assert np.isfinite(scores[kept.sum(axis=1) > 8]).all()
    assert np.nanmax(abs(scores - pca.transform(data)) / np.sqrt(pca.explained_variance_)) < 4


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".nc", ".zarr"])
def test_files_count_the_gaps_in_one_pass_and_can_be_read_back(suffix, tmp_path):
    pca, out, reads = sp.PCA(3).fit(labelled(VALUES)), tmp_path / f"scores{suffix}", []
    data = labelled(GAPPY).chunk(time=30)
    data.data = data.data.map_blocks(lambda block: reads.append(len(block)) or block, meta=GAPPY[:0])
    pca.transform(data, out=out, missing="project")
    assert sum(reads) == 60
    opened = {".csv": pd.read_csv, ".parquet": pd.read_parquet}.get(suffix, xr.load_dataarray)(out)
    assert_array_equal(opened["n_gaps"], COUNTS)
    expected = pca.mean_ + least_squares(pca, GAPPY - pca.mean_)[0] @ pca.components_
    assert_allclose(pca.inverse_transform(out), expected)


def test_a_frame_gets_a_column_of_counts():
    pca = sp.PCA(3).fit(pd.DataFrame(VALUES))
    scores = pca.transform(pd.DataFrame(GAPPY), missing="project")
    assert_array_equal(scores["n_gaps"], COUNTS)
    assert_allclose(pca.inverse_transform(scores), pca.inverse_transform(scores[[1, 2, 3]]))


def test_other_models_and_values_are_refused():
    with pytest.raises(sp.InputError, match="use 'project'"):
        sp.PCA(3).fit(VALUES).transform(GAPPY, missing="mean")
    with pytest.raises(sp.InputError, match="is for PCA"):
        sp.KernelPCA(2).fit(VALUES).transform(GAPPY, missing="project")
