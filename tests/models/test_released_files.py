"""Model files of each released format still open, whole.

Run this module to write the files of a new format version. Those of earlier versions never change.
"""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import streampca as sp

FOLDER = Path(__file__).parent / "stored"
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


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("version", [1])
def test_a_stored_model_scores_and_updates_as_it_did(version, name):
    answers = xr.load_dataset(FOLDER / f"v{version}-answers.nc")
    data, model = answers.sst, sp.load(FOLDER / f"v{version}-{name}.nc")
    np.testing.assert_allclose(model.transform(data), answers[name], rtol=1e-6, atol=1e-8)
    if name in UPDATABLE:
        np.testing.assert_allclose(
            model.update(data).explained_variance_, MODELS[name](data).explained_variance_, 1e-6
        )


if __name__ == "__main__":
    from reference import field

    from streampca.models.storage import FORMAT_VERSION

    answers = field(36, 3, 3).to_dataset()
    for name, fit in MODELS.items():
        model = fit(answers.sst[:30])
        model.save(FOLDER / f"v{FORMAT_VERSION}-{name}.nc")
        answers[name] = (("time", f"{name}_mode"), model.transform(answers.sst).values)
    answers.to_netcdf(FOLDER / f"v{FORMAT_VERSION}-answers.nc")
