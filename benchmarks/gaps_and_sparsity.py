"""Races of probabilistic and sparse PCA, on data that is already in memory."""

from types import SimpleNamespace

import numpy as np
import xarray as xr

import streampca as sp
from benchmarks.race import Race
from benchmarks.workloads import NOISE, Workload

MODES = 10
HIDDEN = 0.3


class Planted(Workload):
    """Ten modes whose variances fall as 1/i, each on a random tenth of the features, plus white noise."""

    share = 0.1

    @property
    def filename(self):
        return f"{type(self).__name__.lower()}-{super().filename}"

    def generate(self):
        (n, p), rng = self.shape, np.random.default_rng(0)
        patterns = rng.standard_normal((MODES, p)) / np.sqrt(np.arange(1, MODES + 1))[:, None]
        patterns *= rng.permuted(np.tile(np.arange(p) < self.share * p, (MODES, 1)), axis=1)
        return xr.DataArray(rng.standard_normal((n, MODES)) @ patterns + rng.normal(5, NOISE, (n, p)))


class Dense(Planted):
    share = 1.0


def filling(fit):
    """`fit` returns a report, and a function that gives the filled values."""

    def contender(job):
        truth = np.load(job.path)
        gaps = np.random.default_rng(1).random(truth.shape) < HIDDEN
        gappy, prepared = np.where(gaps, np.nan, truth), fit(job)

        def run():
            report, filled = prepared(gappy)
            return SimpleNamespace(
                report_=report, quality=lambda: f"RMS {np.sqrt(np.mean((filled() - truth)[gaps] ** 2)):.4f}"
            )

        return run

    return contender


@filling
def probabilistic(job):
    def fit(gappy):
        model = sp.ProbabilisticPCA(**job.options).fit(gappy)
        return model.report_, lambda: model.impute(gappy)

    return fit


def fill_by_em(job):
    from statsmodels.multivariate.pca import PCA

    def fit(gappy):
        method = "eig" if len(gappy) > gappy.shape[1] else "svd"  # The quickest for each shape.
        return PCA(gappy, ncomp=job.k, standardize=False, missing="fill-em", method=method)

    return fit


@filling
def fill_em(job):
    fitted = fill_by_em(job)

    def fit(gappy):
        model = fitted(gappy)
        return None, lambda: model.projection

    return fit


def _sparse(model, path):
    values = np.load(path)

    def quality():
        loadings = model.components_
        adjusted = np.linalg.qr((values - values.mean(axis=0)) @ loadings.T, mode="r").diagonal() ** 2
        share = adjusted.sum() / len(values) / values.var(axis=0).sum()
        return f"{np.count_nonzero(loadings)} loadings, {share:.1%}"

    return lambda: SimpleNamespace(report_=getattr(model.fit(values), "report_", None), quality=quality)


def sparse(**options):
    return lambda job: _sparse(sp.SparsePCA(**job.options, **options), job.path)


def sparse_pca(k, n_samples):
    from sklearn.decomposition import SparsePCA

    # Its penalty is on the scale of the columns' lengths. "cd" is its quicker method, and tol is ours.
    return SparsePCA(k, alpha=0.035 * np.sqrt(n_samples), method="cd", tol=1e-6, random_state=0)


def scikit_learn(job):
    return _sparse(sparse_pca(job.k, len(np.load(job.path, mmap_mode="r"))), job.path)


RACES = [
    Race(
        "variants/probabilistic",
        Dense((200_000, 200), (200_000,), "npy", "float64"),
        {"streampca": probabilistic, "statsmodels": fill_em},
        {"n_components": MODES},
    ),
    Race(
        "variants/sparse",
        Planted((100_000, 500), (100_000,), "npy", "float64"),
        {
            "streampca": sparse(n_nonzero=49),
            "streampca, penalty": sparse(penalty=0.02),
            "scikit-learn": scikit_learn,
        },
        {"n_components": MODES},
    ),
]
