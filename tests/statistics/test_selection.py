from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from known_spectra import eigensystem, passes_over, planted, truncated
from scipy.stats import ks_2samp
from sklearn.decomposition import PCA

from streampca.errors import InputError
from streampca.stats import selection
from streampca.stats.selection import (
    NEED_DATA,
    RULES,
    MoreModesNeeded,
    correlation_null,
    prediction_errors,
    select,
    wishart_exceedances,
)


def with_values(values, **changes):
    values = np.array(values, float)
    base = eigensystem(np.random.default_rng(0).standard_normal((100, len(values))), 0)
    return replace(base, values=values, feature_variance=np.full(len(values), values.mean()), **changes)


def test_rules_of_thumb_on_a_small_spectrum():
    system = with_values([3, 1.5, 0.8, 0.3, 0.25, 0.15], standardized=True)
    assert [select(system, "cumulative", threshold=t) for t in (0.5, 0.75, 0.76, 1)] == [1, 2, 3, 6]
    assert select(system, "kaiser") == 2
    assert select(system, "broken_stick") == 2  # The pieces are 0.408, 0.242 and 0.158.
    assert select(with_values([10, 8, 6, 1, 0.9, 0.8, 0.7, 0.6]), "elbow") == 3


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("kaiser", {}, "standardize=True"),
        ("guess", {}, "choose one of"),
        ("bic", {"threshold": 0.5}, "no option 'threshold'"),
        ("cumulative", {"threshold": 90}, "fraction"),
        ("parallel", {"quantile": 0.9999}, "replicates"),
        ("cv", {}, "data"),
    ],
)
def test_refusals_name_the_way_out(rule, options, message):
    with pytest.raises(InputError, match=message):
        select(with_values([3, 2, 1]), rule, **options)


@pytest.mark.parametrize("shape", [(600, 30), (80, 400)])
@pytest.mark.parametrize("rule", ["parallel", "bic", "minka", "marchenko_pastur", "cv"])
def test_planted_rank_is_found(rule, shape):
    rng = np.random.default_rng(1)
    trials = [planted(rng, *shape) for _ in range(20 if rule != "cv" or shape[1] < 100 else 4)]
    found = [select(eigensystem(x, 0), rule, passes_over(x - x.mean(0), 500)) for x in trials]
    assert np.mean(np.equal(found, 5)) >= 0.95


@pytest.mark.parametrize("standardize", [False, True])
def test_parallel_analysis_rarely_keeps_noise(standardize):
    rng = np.random.default_rng(2)
    systems = [eigensystem(rng.standard_normal((40, 6)), 0, standardize=standardize) for _ in range(300)]
    kept = [select(s, "parallel", quantile=0.8, replicates=200) > 0 for s in systems]
    assert 0.08 < np.mean(kept) <= 0.2


@pytest.mark.parametrize(("n", "p"), [(30, 8), (7, 20)])
def test_nulls_match_brute_force(n, p):
    rng, seed = np.random.default_rng(3), np.random.SeedSequence(3)
    short, long = sorted((n - 1, p))
    draws = rng.standard_normal((2000, n, p))
    plain = np.array([eigensystem(x, 0).values[:short] for x in draws])
    cut = np.quantile(plain / plain.sum(1, keepdims=True), 0.8, axis=0)
    rate = wishart_exceedances(cut, np.arange(short), short, long, 4000, seed) / 4000
    np.testing.assert_allclose(rate, 0.2, atol=0.035)
    scaled = np.array([eigensystem(x, 0, standardize=True).values / p for x in draws])
    null = correlation_null(n - 1, np.ones(p), 2000, seed)
    assert min(ks_2samp(scaled[:, mode], null[:, mode]).pvalue for mode in range(short)) > 0.001


@given(st.integers(0, 10_000), st.integers(4, 25))
def test_minka_agrees_with_scikit_learn(seed, p):
    rng = np.random.default_rng(seed)
    data = rng.standard_normal((120, p)) * np.sqrt(1 + 30 / np.arange(1, p + 1) ** 2)
    assert select(eigensystem(data, 0), "minka") == PCA("mle").fit(data).n_components_


@pytest.mark.parametrize(("rule", "price"), [("aic", 2), ("bic", np.log(200))])
def test_information_criteria_match_direct_likelihoods(rule, price):
    data = np.random.default_rng(4).standard_normal((200, 12)) * np.sqrt(1 + 20 / np.arange(1, 13) ** 2)
    costs = [
        -400 * PCA(k).fit(data).score(data) + price * (12 * k - k * (k - 1) / 2 + 1) for k in range(1, 12)
    ]
    assert select(eigensystem(data, 0), rule) == 1 + np.argmin(costs)


@given(st.integers(0, 10_000), st.integers(1, 19), st.sampled_from([r for r in RULES if r not in NEED_DATA]))
def test_a_truncated_system_gives_the_same_answer_or_none(seed, known, rule):
    system = eigensystem(planted(np.random.default_rng(seed), 100, 20), 0, standardize=rule == "kaiser")
    try:
        answer = select(truncated(system, known), rule)
    except MoreModesNeeded:
        return
    assert answer == select(system, rule)


@pytest.mark.parametrize("rule", ["bic", "minka", "marchenko_pastur", "cv"])
def test_data_without_noise_has_its_exact_rank(rule):
    rng = np.random.default_rng(5)
    data = rng.standard_normal((200, 3)) @ rng.standard_normal((3, 20))
    assert select(eigensystem(data, 0), rule, passes_over(data - data.mean(0), 64)) == 3


def test_prediction_errors_match_entry_by_entry_least_squares():
    rng = np.random.default_rng(6)
    basis, held_out = np.linalg.qr(rng.standard_normal((7, 3)))[0], rng.standard_normal((9, 7))
    direct = np.zeros(4)
    for k in range(4):
        for j in range(7):
            others = np.arange(7) != j
            scores = np.linalg.lstsq(basis[others, :k], held_out[:, others].T)[0]
            direct[k] += np.sum((held_out[:, j] - basis[j, :k] @ scores) ** 2)
    scatter = held_out.T @ held_out
    np.testing.assert_allclose(prediction_errors(basis, scatter @ basis, np.diag(scatter)), direct)


@pytest.mark.parametrize("count", [0, 5, 30])
def test_cross_validation_without_a_scatter_matrix(count):
    data = planted(np.random.default_rng(7), 200, 1100, count)
    assert select(eigensystem(data, 0), "cv", passes_over(data - data.mean(0), 77)) == count


@pytest.mark.parametrize("count", [0, 5, 30])
def test_cross_validation_gives_one_answer_with_and_without_a_scatter_matrix(count, monkeypatch):
    data = planted(np.random.default_rng(8), 600, 100, count)
    arguments = eigensystem(data, 0), "cv", passes_over(data - data.mean(0), 77)
    by_scatter = select(*arguments)
    monkeypatch.setattr(selection, "_MAX_SCATTER_FEATURES", 0)
    assert select(*arguments) == by_scatter == count
