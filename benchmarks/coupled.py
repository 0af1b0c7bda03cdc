"""The races of MCA and CCA, on two fields that follow the same signals with noise of their own."""

import json
from types import SimpleNamespace

import numpy as np
import scipy.linalg

import streampca as sp
from benchmarks import loading, reference
from benchmarks.race import Race
from benchmarks.workloads import SQUARE, TALL, WIDE_ZARR, Workload

N_PCA = 30


class Pair(Workload):
    """The workload as x, and beside it y, which is x with its last axis reversed and more noise."""

    def make(self, folder):
        path = super().make(folder)
        _Partner(**vars(self)).make(folder)
        return path


class _Partner(Workload):
    @property
    def filename(self):
        return f"partner-{super().filename}"

    def generate(self):
        import dask.array as da

        x = super().generate()
        noise = da.random.default_rng(2).standard_normal(x.shape, chunks=x.chunks, dtype=x.dtype)
        return x.copy(data=x.data[..., ::-1] + noise)


def paths(path):
    return path, path.with_name(f"partner-{path.name}")


def singular_values(path, k, n_pca=None):
    """From the float64 Gram matrices of wide fields. With `n_pca`, the canonical correlations."""
    cache = path.with_name(f"{path.name}.coupled-{k}-{n_pca}.json")
    if not cache.exists():
        factors = []
        for each in paths(path):
            values, vectors = np.linalg.eigh(reference.gram(loading.matrix(each), wide=True))
            factors.append(
                vectors[:, -n_pca:] if n_pca else vectors * np.sqrt(values.clip(0) / (len(values) - 1))
            )
        cache.write_text(json.dumps(scipy.linalg.svdvals(factors[0].T @ factors[1])[:k].tolist()))
    return np.array(json.loads(cache.read_text()))


def correlations(path, k):
    return singular_values(path, k, N_PCA)


def ours(kind, **more):
    def contender(job):
        model = kind(**job.options, **more)

        def run():
            model.fit(*paths(job.path))
            return SimpleNamespace(report_=model.report_, explained_variance_=model.singular_values_)

        return run

    return contender


def plain_fits(job):
    """PCA of each field in turn, in half the budget."""
    model = sp.PCA(**job.options | {"memory": "512MB"})
    return lambda: [model.fit(path).n_components_ for path in paths(job.path)]


def xeofs(name, n_pca, result):
    """It reduces each field to principal components first, so its MCA is an approximation."""

    def contender(job):
        from xeofs import cross

        model = getattr(cross, name)(job.k, n_pca_modes=n_pca, random_state=0)

        def run():
            model.fit(*(loading.labelled(path).load() for path in paths(job.path)), dim="time")
            return SimpleNamespace(explained_variance_=result(model))

        return run

    return contender


OPTIONS = {"memory": "1024MB"}
WIDE = Pair(**vars(WIDE_ZARR))
BOTH = {"MCA": ours(sp.MCA), "CCA": ours(sp.CCA, n_pca=N_PCA), "two plain fits": plain_fits}
RACES = [
    Race(
        "coupled/mca",
        WIDE,
        {
            "streampca": BOTH["MCA"],
            "two plain fits": plain_fits,
            "xeofs": xeofs("MCA", 0.999, lambda model: model.data["singular_values"]),
            "xeofs, 30 PCs": xeofs("MCA", N_PCA, lambda model: model.data["singular_values"]),
        },
        OPTIONS,
        singular_values,
    ),
    Race(
        "coupled/cca",
        WIDE,
        {
            "streampca": BOTH["CCA"],
            "two plain fits": plain_fits,
            "xeofs": xeofs("CCA", N_PCA, lambda model: model.cross_correlation_coefficients()),
        },
        OPTIONS,
        correlations,
    ),
    Race("coupled/tall-pair", Pair(**vars(TALL)), BOTH, OPTIONS, None),
    Race("coupled/square-pair", Pair(**vars(SQUARE)), BOTH, OPTIONS, None),
]
