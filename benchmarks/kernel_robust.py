"""The races of kernel PCA and robust PCA."""

from types import SimpleNamespace

import numpy as np
import xarray as xr

import streampca as sp
from benchmarks import loading
from benchmarks.race import Race, unchecked
from benchmarks.workloads import VARIABLE, Workload
from streampca.models.robust.pursuit import step_growth, update_iterate

# This gamma is about what the median distance gives on these workloads.
KERNEL = {"n_components": 10, "gamma": 1e-3, "n_landmarks": 1000}


def kernel(job):
    """No exact eigenvalues can be had at this size, so none are checked."""
    model = sp.KernelPCA(**job.options)
    return lambda: SimpleNamespace(report_=model.fit(job.path).report_)


def nystroem_then_pca(job):
    from sklearn.decomposition import PCA
    from sklearn.kernel_approximation import Nystroem

    features = Nystroem(gamma=job.options["gamma"], n_components=job.options["n_landmarks"], random_state=0)
    return lambda values: PCA(job.k).fit(features.fit_transform(values))


@unchecked
def scikit_learn(job):
    fit = nystroem_then_pca(job)
    return lambda: fit(loading.matrix(job.path))


def low_rank_part(shape):
    rng, rank = np.random.default_rng(0), min(shape) // 20
    return rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1])) / max(shape)


class Corrupted(Workload):
    """A rank of 5% of the shorter side, with 5% of the entries off by 1 either way."""

    @property
    def filename(self):
        return f"corrupted-{super().filename}"

    def generate(self):
        errors = np.random.default_rng(1).choice([-1, 0, 1], self.shape, p=[0.025, 0.95, 0.025])
        return xr.DataArray(low_rank_part(self.shape) + errors, dims=self.dims, name=VARIABLE)


def planted_eigenvalues(path, k):
    shape = loading.labelled(path).shape
    return np.linalg.svd(low_rank_part(shape), compute_uv=False)[:k] ** 2 / (shape[0] - 1)


def robust(*, decompose):
    def contender(job):
        model = sp.RobustPCA(memory=job.options["memory"], progress=False)

        def run():
            model.fit(job.path)
            if decompose:
                model.decompose(loading.matrix(job.path))
            return SimpleNamespace(
                report_=model.report_, explained_variance_=model.explained_variance_[: job.k]
            )

        return run

    return contender


def full_svds(job):
    """RobustPCA's iteration, steps and stopping rule, in memory, with LAPACK's SVD."""

    def run():
        values = loading.matrix(job.path)
        iterate, penalty, threshold, dual = values.copy(), max(values.shape) ** -0.5, None, 0.0
        while True:
            left, singular, right = np.linalg.svd(iterate, full_matrices=False)
            threshold = threshold or singular[0]
            lowered, ratio = singular[singular > threshold] - threshold, 1 / step_growth(dual)
            low = left[:, : len(lowered)] * lowered @ right[: len(lowered)]
            threshold *= ratio
            residual, multiplier = map(
                np.linalg.norm, update_iterate(values, iterate, low, ratio, penalty * threshold)
            )
            if residual <= 1e-7 * np.linalg.norm(lowered):
                return SimpleNamespace(explained_variance_=lowered[: job.k] ** 2 / (len(values) - 1))
            dual = residual / multiplier

    return run


RACES = [
    Race(
        "variants/kernel",
        Workload((300_000, 50), (20_000,)),
        {"streampca": kernel, "scikit-learn": scikit_learn},
        KERNEL,
    ),
    Race("variants/kernel-million", Workload((1_000_000, 50), (20_000,)), {"streampca": kernel}, KERNEL),
    Race(
        "variants/robust",
        Corrupted((1000, 1000), (250,), dtype="float64"),
        {
            "streampca": robust(decompose=False),
            "with decompose": robust(decompose=True),
            "full SVDs": full_svds,
        },
        {"n_components": 3},
        planted_eigenvalues,
    ),
    Race(
        "variants/robust-on-disk",
        Corrupted((32_000, 500), (250,), dtype="float64"),
        {"streampca": robust(decompose=False)},
        {"n_components": 3, "memory": "32MB"},
        planted_eigenvalues,
    ),
]
