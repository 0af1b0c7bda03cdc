"""The races of Hilbert PCA and of principal oscillation patterns."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
from scipy.signal import hilbert

import streampca as sp
from benchmarks import loading, ours, reference
from benchmarks.race import Race, unchecked
from benchmarks.workloads import WIDE_ZARR

N_PCA = 20


def _from_gram(solve, path, k):
    """Apply `solve` to the float64 Gram matrix, and keep its first values beside the data."""
    cache = path.with_name(f"{path.name}.{solve.__name__}-{k}.json")
    if not cache.exists():
        gram = reference.gram(loading.matrix(path), wide=True)
        cache.write_text(json.dumps((solve(gram)[:k] / (len(gram) - 1)).tolist()))
    return np.array(json.loads(cache.read_text()))


def analytic(gram):
    """The eigenvalues of the padded analytic signal, whose transform is written out as a matrix."""
    identity = np.eye(n := len(gram))
    line = np.vander(np.arange(-n, 2 * n), 2) @ np.polyfit(np.arange(n), identity, 1)
    rest, decay = identity - line[n : 2 * n], np.exp(-np.arange(n) / (0.2 * n))[:, None]
    padded = line + np.concatenate([rest[0] * decay[::-1], rest, rest[-1] * decay])
    matrix = hilbert(padded, axis=0)[n : 2 * n]
    matrix -= matrix.mean(axis=0)
    return np.linalg.eigvalsh(matrix @ gram @ matrix.conj().T)[::-1]


def oscillating(gram):
    """The sums of squares that each oscillation's scores add to a regression, in forward selection."""
    squares, vectors = np.linalg.eigh(gram)
    scores = vectors[:, -N_PCA:] * np.sqrt(squares[-N_PCA:])
    values, adjoints = np.linalg.eig(np.linalg.lstsq(scores[:-1], scores[1:])[0])
    series = [np.column_stack([z.real, z.imag]) for z in (scores @ adjoints).T[values.imag >= 0]]
    chosen, totals = [], [0.0]
    while series:
        trials = (np.hstack([*chosen, parts]) for parts in series)
        sums = [np.square(parts @ np.linalg.lstsq(parts, scores, 1e-10)[0]).sum() for parts in trials]
        chosen.append(series.pop(np.argmax(sums)))
        totals.append(max(sums))
    return np.diff(totals)


def fit(model, **options):
    return lambda job: lambda: model(**job.options, **options).fit(job.path)


def xeofs_hilbert(job):
    from xeofs.single import HilbertEOF

    def run():
        model = HilbertEOF(job.k, random_state=0).fit(loading.labelled(job.path).load(), "time")
        return SimpleNamespace(explained_variance_=model.explained_variance())

    return run


@unchecked
def xeofs_pop(job):
    from xeofs.single import POP

    return lambda: POP(N_PCA, n_pca_modes=N_PCA, random_state=0).fit(
        loading.labelled(job.path).load(), "time"
    )


PLAIN = {"plain fit": unchecked(ours.fit(n_components=N_PCA))}
RACES = [
    Race(
        "waves/hilbert",
        WIDE_ZARR,
        {"streampca": fit(sp.HilbertPCA), **PLAIN, "xeofs": xeofs_hilbert},
        reference=partial(_from_gram, analytic),
    ),
    Race(
        "waves/pop",
        WIDE_ZARR,
        {"streampca": fit(sp.POP, n_pca=N_PCA), **PLAIN, "xeofs": xeofs_pop},
        {"n_components": N_PCA // 2},
        partial(_from_gram, oscillating),
    ),
]
