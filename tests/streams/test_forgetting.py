"""`half_life` against the weighted fit, and `window` against a fit of its rows."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import streampca as sp


@given(st.integers(0, 1 << 30), st.booleans(), st.sampled_from(["half_life", "window"]))
def test_forgetting_by_count(seed, standardize, option):
    random = np.random.default_rng(seed)
    values, length = reference.decaying(200, 8, seed) + 100, int(random.integers(20, 150))
    model = sp.PCA(3, standardize=standardize, **{option: length}).fit(values[:20])
    for batch in np.split(values[20:], np.sort(random.integers(0, 180, 8))):
        model.partial_fit(batch)
        if random.random() < 0.3:
            assert model.n_components_ == 3
    ages = np.arange(200)[::-1]
    weights = 0.5 ** (ages / length) if option == "half_life" else ages < length
    truth = reference.eigenvalues(values, standardize=standardize, weights=weights)
    assert_allclose(model.explained_variance_, truth[:3], rtol=1e-9)


@pytest.mark.parametrize("option", ["half_life", "window"])
@pytest.mark.parametrize("detrend", [0, 1])
def test_forgetting_by_time_in_any_order(tmp_path, option, detrend):
    data = reference.field()
    model = sp.PCA(3, detrend=detrend, **{option: "1500D"})
    for rows in (slice(30), slice(90, 120), slice(30, 90)):
        model.partial_fit(data[rows]).save(tmp_path / "model.nc")
        model = sp.load(tmp_path / "model.nc")
    ages = (data.time[-1] - data.time).values / np.timedelta64(1500, "D")
    weights = 0.5**ages if option == "half_life" else ages < 1
    truth = reference.eigenvalues(data, weights=weights, design=ages if detrend else None)
    assert_allclose(model.explained_variance_, truth[:3], rtol=1e-9)
    if option == "half_life":
        halves = [sp.PCA(3, detrend=detrend, half_life="1500D").fit(half) for half in (data[:60], data[60:])]
        for other in (sp.merge(halves), model.refine(data)):
            assert_allclose(other.explained_variance_, truth[:3], rtol=1e-9)


def test_window_keeps_no_trace_of_what_has_left():
    random = np.random.default_rng(0)
    model = sp.PCA(2, window=100)
    for _ in range(2000):
        model.partial_fit(1e9 * random.normal(size=(40, 3)))
    values = random.normal(size=(100, 3))
    for row in values:
        model.partial_fit(row[None])
    reference.assert_within(model, reference.eigenvalues(values), 1e-12)
    assert model.n_samples_seen_ == 100


def test_half_life_outlasts_a_long_silence():
    data = reference.field(200, freq="h")
    late = data[100:].assign_coords(time=data.time[100:] + np.timedelta64(10_000, "D"))
    model = sp.PCA(3, half_life="1D").fit(data[:100]).partial_fit(late)
    truth = reference.eigenvalues(late, weights=0.5 ** (np.arange(100)[::-1] / 24))
    assert_allclose(model.explained_variance_, truth[:3], rtol=1e-9)


def test_window_counts_against_the_budget():
    with pytest.raises(sp.InputError, match="set memory="):
        sp.PCA(2, window=1_000_000, memory="10MB").partial_fit(np.ones((3, 50)))
