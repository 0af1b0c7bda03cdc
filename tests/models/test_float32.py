"""The error estimate of float32 products, and the choice between them and float64."""

import numpy as np
import pytest
from reference import assert_within, eigenvalues, with_singular_values

import streampca as sp
from streampca.block import Block
from streampca.moments import ScatterMatrix, SufficientStatistics
from streampca.preprocess import Design, SampleMetadata
from streampca.solvers import exact, precision

SIZE = 96
RANKS = np.arange(1, SIZE + 1)
SPECTRA = {
    "power law": 1 / RANKS,
    "steep": RANKS**-2.0,
    "one dominant": np.where(RANKS == 1, 1e3, 1),
    "tiny gaps": np.where(RANKS < 3, 50, 1) - 1e-7 * RANKS,
}


def copied(values):
    return np.repeat(values[:, ::8], 8, axis=1)


KINDS = {
    "plain": lambda x: x,
    "large mean": lambda x: x + 1e4,
    "graded": lambda x: x * np.logspace(0, 2, SIZE),
    "sorted": lambda x: np.sort(x, axis=0),
    "copies": lambda x: copied(x) * 2.0 ** (RANKS % 3),
    "near copies": lambda x: copied(x) + 1e-6 * x + RANKS / 100,
    "copies in part": lambda x: np.vstack([copied(x[:6000]), x[6000:]]),
    "image": lambda x: (200 * (x - np.linspace(-1, 6, SIZE))).clip(0, 255).round(),
    "two values": lambda x: np.where(np.cumsum(x, axis=0) > 0, 0.7, 0.1),
    "outlier": lambda x: np.vstack([x[:1] + 1e4, x[1:]]),
}


def with_spectrum(variances, n, seed=0):
    """Values of unit variance whose sample eigenvalues are proportional to these."""
    random = np.random.default_rng(seed)
    scores = random.standard_normal((n, len(variances)))
    scores -= scores.mean(axis=0)
    whitening = np.linalg.inv(np.linalg.cholesky(scores.T @ scores / n)).T
    modes = np.linalg.qr(random.standard_normal((len(variances),) * 2))[0]
    return scores @ (whitening * np.sqrt(variances / variances.mean()) @ modes)


def scatter(values):
    centred = values - values.mean(axis=0, dtype=float)
    return centred.T @ centred


def variances(values):
    tall = len(values) > values.shape[1]
    centred = values - values.mean(axis=0, dtype=float)
    return np.linalg.eigvalsh(centred.T @ centred if tall else centred @ centred.T)[::-1] / (len(values) - 1)


def inverse_roots(squares):
    return np.divide(1, np.sqrt(squares), out=np.zeros(len(squares)), where=squares > 0)


def summed_in_float32(values, careful):
    blocks = Block.whole(values).split_rows(2000 * SIZE)
    state = ScatterMatrix.empty(SIZE, careful=careful)
    return SufficientStatistics.absorb(
        None, blocks, Design(), SampleMetadata(), lambda _: state, float32=True
    )


@pytest.fixture(scope="module", params=SPECTRA)
def base(request):
    return with_spectrum(SPECTRA[request.param], 8000)


@pytest.mark.parametrize("kind", KINDS)
def test_the_estimate_is_never_under_the_error(base, kind):
    values = KINDS[kind](base).astype("f4")
    exact_matrix, ones = scatter(values), np.ones(SIZE)
    for careful in False, True:
        statistics = summed_in_float32(values, careful)
        assert statistics.scatter.has_float32
        standardized = inverse_roots(statistics.squares), inverse_roots(exact_matrix.diagonal())
        for ours, theirs in (ones, ones), standardized:
            found = statistics.scatter.decompose(ours)
            truth = np.linalg.eigvalsh(exact_matrix * np.outer(theirs, theirs))[::-1].clip(0)
            for count in 5, SIZE:
                assert (np.abs(found.values - truth) <= found.errors(found.vectors(count))).all()


def test_products_that_repeat_only_off_the_diagonal(as_if_large):
    """In a standardized feature of two values, the product of the two is always the same."""
    signs = with_spectrum(np.where(RANKS < 4, 100 / RANKS, 0.05)[:40], 20_000).T > 0.1
    signs = signs[:, signs.any(axis=0) & ~signs.all(axis=0)]
    weights = np.random.default_rng(1).uniform(0.2, 2, len(signs))
    model = sp.PCA(10, standardize=True, solver="gram", tol=1e-4).fit(
        signs.astype("f4"), sample_weight=weights
    )
    assert model.report_.precision == "float32"
    assert_within(model, eigenvalues(signs, standardize=True, weights=weights))


@pytest.mark.parametrize("standardize", [True, "variable", False])
def test_scaling_rounds_alike_in_copies_of_a_few_indicators(as_if_large, standardize):
    """Such rounding happens before the products, and so does not show on their diagonal."""
    for seed in range(24):
        random = np.random.default_rng(seed)
        n, groups = random.integers(40, 200), random.integers(4, 8)
        flags = random.integers(groups, size=(n, 1)) == random.integers(groups, size=600)
        values = (flags * random.uniform(0.1, 3)).astype("f4")
        weight, repeats = (1, 1) if standardize else random.uniform(1, 3, 2)
        model = sp.PCA(
            2, standardize=standardize, weights=None if standardize else weight, solver="gram", tol=1e-4
        ).fit(values, sample_weight=None if standardize else repeats)
        spread = values.var(axis=0, ddof=1, dtype=float)
        if standardize:
            truth = variances(
                values * inverse_roots(spread if standardize is True else np.full(600, spread.sum()))
            )
        else:
            truth = variances(values) * weight**2 * repeats * (n - 1) / (repeats * n - 1)
        assert model.report_.precision == "float32"
        assert (np.abs(model.explained_variance_ / truth[:2] - 1) <= model.spectrum().solver_error[:2]).all()


def test_care_shrinks_the_estimate():
    values = with_spectrum(SPECTRA["steep"], 8000).astype("f4")
    plain, careful = (
        summed_in_float32(values, care).scatter.decompose(np.ones(SIZE)) for care in (False, True)
    )
    assert careful.errors(careful.vectors(SIZE))[40] < plain.errors(plain.vectors(SIZE))[40] / 2


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(precision, "_FLOAT32_FROM", 0)
    monkeypatch.setattr(precision, "_SAMPLE_SHARE", np.inf)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("decay", "expected"), [(0.5, "float32"), (3, "float64")])
def test_many_modes_take_the_precision_that_they_need_at_once(
    as_if_large, monkeypatch, wide, decay, expected
):
    values = with_spectrum(RANKS ** -float(decay), 30_000).astype("f4")
    values = values.T if wide else values
    concluded, conclude = [], exact.conclude
    monkeypatch.setattr(exact, "conclude", lambda *given: concluded.append(1) or conclude(*given))
    model = sp.PCA(32, solver="gram" if wide else "covariance").fit(values)
    assert (model.report_.precision, len(concluded)) == (expected, 1)
    assert_within(model, variances(values))


@pytest.mark.parametrize("scale", [np.uint8(1), np.float32(1 / 255)])
def test_images_take_float32_products_in_one_pass(as_if_large, scale):
    values = KINDS["image"](with_spectrum(SPECTRA["power law"], 30_000)).astype("u1") * scale
    model = sp.PCA(10).fit(values)
    assert (model.report_.precision, model.report_.passes) == ("float32", 1)
    assert_within(model, variances(values))


def test_a_sample_of_masked_or_constant_lines_decides_nothing(as_if_large):
    values = with_spectrum(SPECTRA["power law"], 3000).astype("f4")
    for filler in np.nan, 1:
        padded = np.vstack([np.full((40_000, SIZE), filler, "f4"), values])
        assert_within(sp.PCA(32).fit(padded), variances(padded if filler == 1 else values))


@pytest.mark.parametrize("standardize", [False, True])
def test_a_steep_spectrum_stays_in_float32(monkeypatch, standardize):
    """Its products are too rough for the last modes, whose values come from one projection instead."""
    monkeypatch.setattr("streampca.solvers.precision._FLOAT32_FROM", 0)
    values = (with_singular_values(np.arange(1, 301) ** -1.3, 3000, 400) + 0.01).astype("f4")
    model = sp.PCA(15, solver="randomized", standardize=standardize)
    scores = model.fit_transform(values)
    assert model.report_.precision == "float32"
    assert_within(model, eigenvalues(values, standardize=standardize))
    expected = model.transform(values)
    np.testing.assert_allclose(scores / expected.std(axis=0), expected / expected.std(axis=0), atol=1e-3)
