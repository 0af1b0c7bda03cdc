"""The shortcuts of `transform` and `monitor` give what the general routes do."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import streampca as sp
from streampca.block import Block
from streampca.models.transforms.distances import Distances
from streampca.models.transforms.projection import Project
from streampca.preprocess import SampleMetadata

each_dtype = pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float64)])


def fitted_to(mean, dtype, **options):
    random = np.random.default_rng(0)
    values = (mean + random.normal(size=(300, 20)) * np.linspace(1, 3, 20)).astype(dtype)
    return sp.PCA(3, **options).fit(values)._fitted, values


def run(job, values):
    return job.finish(job.step(None, Block.whole(values)))


@each_dtype
@pytest.mark.parametrize("mean", [0.5, 300])
def test_the_baseline_may_be_subtracted_after_the_product(dtype, mean):
    fitted, values = fitted_to(mean, dtype, missing="mean", standardize=True)
    values[7, 2] = np.nan
    job = Project.of(fitted, None, SampleMetadata(), dtype)
    preprocessor = fitted.preprocessor.for_blocks(SampleMetadata())
    general = Project.of_anomalies(fitted, preprocessor, fitted.eigensystem.vectors.T)
    assert_allclose(run(job, values), run(general, values), atol=100 * np.finfo(dtype).eps)


@each_dtype
@pytest.mark.parametrize("mean", [0, 1e5])
def test_q_by_difference_is_q_from_the_residuals(dtype, mean):
    fitted, values = fitted_to(mean, dtype)
    job = Distances.of(fitted, None, SampleMetadata(), dtype)
    quick = job.shortcut.distances(Block.whole(values))
    assert np.isfinite(quick).all()
    assert_allclose(quick, run(replace(job, shortcut=None), values), rtol=1000 * np.finfo(dtype).eps)


@each_dtype
def test_a_negligible_baseline_may_be_left_in(dtype):
    fitted, values = fitted_to(10, dtype)
    job = Distances.of(fitted, None, SampleMetadata(), dtype)
    assert job.shortcut.preprocessor.coefficients is None
    complete = replace(job.shortcut, preprocessor=fitted.preprocessor.for_blocks(SampleMetadata(), dtype))
    expected = run(replace(job, shortcut=complete), values)
    assert_allclose(run(job, values), expected, rtol=1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("missing", ["mean", "drop_samples"])
def test_without_least_squares_a_gap_is_no_anomaly(missing):
    fitted, values = fitted_to(10, np.float64, missing=missing)
    values[0, 2], values[1] = np.nan, np.nan
    scores = run(Project.of(fitted, None, SampleMetadata(), values.dtype, least_squares=False), values)
    expected = np.nan_to_num(values - fitted.preprocessor.mean) @ fitted.eigensystem.vectors.T
    expected[[1] if missing == "mean" else [0, 1]] = np.nan
    assert_allclose(scores, expected, atol=1e-12)


@each_dtype
@pytest.mark.parametrize(("mean", "unshifted"), [(0.5, True), (300, False)])
@pytest.mark.parametrize("whiten", [False, True])
def test_rows_may_be_multiplied_where_they_lie(dtype, mean, unshifted, whiten):
    fitted, values = fitted_to(mean, dtype, missing="mean", whiten=whiten)
    expected = (values - values.mean(axis=0, dtype=float)) @ fitted.eigensystem.vectors.T
    expected /= expected.std(axis=0, ddof=1) if whiten else 1
    values[7] = np.nan
    expected[7] = np.nan
    values.flags.writeable = False
    job = Project.of(fitted, None, SampleMetadata(), dtype)
    assert job.unshifted == unshifted
    filled = job.fill(Block.whole(values), np.empty(expected.shape, dtype))
    for scores in filled, run(job, values), run(job, np.asfortranarray(values)):
        assert_allclose(scores, expected, atol=(50 + mean * (dtype == "f8") * 10) * np.finfo(dtype).eps)
