"""The three forms of a scatter matrix answer alike, and convert to each other."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from streampca.block import Block
from streampca.moments import LowRankFactor, RFactor, ScatterMatrix, SufficientStatistics, common_form
from streampca.preprocess import Design, SampleMetadata

SIZE = 6
ROWS = np.random.default_rng(0).normal(size=(40, SIZE))
ONES, MULTIPLIER = np.ones(SIZE), np.linspace(0, 2, SIZE)
FORMS = [ScatterMatrix, RFactor, LowRankFactor]
every_form = pytest.mark.parametrize("form", FORMS)


def state_of(form, rows=ROWS):
    state = form.from_scatter(LowRankFactor(), SIZE)
    state.add(rows)
    return state


def statistics_of(form, rows):
    def start(columns):
        return state_of(form, rows[:0])

    return SufficientStatistics.absorb(None, [Block.whole(rows)], Design(), SampleMetadata(), start)


def truncated():
    state = state_of(LowRankFactor)
    state.truncate(3, ONES, float32=False, sketched=True)
    return state


def assert_holds(state, rows, atol=1e-12):
    scaled = rows * MULTIPLIER
    assert_allclose(state.to_dense(MULTIPLIER), scaled.T @ scaled, atol=atol)


@every_form
@pytest.mark.parametrize("count", [0, 2, 40])
@pytest.mark.parametrize("target", FORMS)
def test_conversion_keeps_the_matrix(form, target, count):
    state = state_of(form, ROWS[:count])
    converted = target.from_scatter(state, SIZE)
    assert type(converted) is target and (converted is state) == (form is target)
    assert converted.exact and not converted.truncated and not converted.has_float32
    assert converted.n_rows == (count if form is target is LowRankFactor else SIZE)
    assert_holds(converted, ROWS[:count])
    if form is not target:
        state.add(ROWS)
        assert_holds(converted, ROWS[:count])


@every_form
def test_the_factor_and_the_eigenvalues_are_those_of_the_rows(form):
    state = state_of(form)
    factor = np.concatenate(state.factor_rows())
    assert_allclose(factor.T @ factor, ROWS.T @ ROWS, atol=1e-12)
    expected = np.linalg.svd(ROWS * MULTIPLIER, compute_uv=False) ** 2
    for precise in (False, True):
        assert_allclose(state.decompose(MULTIPLIER, precise).values[:SIZE], expected, atol=1e-11)


@every_form
@pytest.mark.parametrize("dtype", "fd")
def test_a_copy_is_independent(form, dtype):
    state = state_of(form, ROWS.astype(dtype))
    copied = state.copy()
    copied.add(ROWS.astype(dtype))
    copied.rescale(0.5)
    assert_holds(state, ROWS, 1e-4)
    assert_holds(copied, ROWS / np.sqrt(2), 1e-4)


def test_a_truncated_state_stays_low_rank():
    state = truncated()
    assert state.truncated and not state.exact and state.n_rows == 3
    assert np.linalg.norm(ROWS.T @ ROWS - state.to_dense(ONES), 2) <= state.discarded_norm
    for form in (ScatterMatrix, RFactor):
        assert common_form(state_of(form), state) is LowRankFactor
        with pytest.raises(ValueError, match="truncated"):
            form.from_scatter(state, SIZE)


def test_float32_rounding_is_not_forgotten():
    state = state_of(ScatterMatrix, ROWS.astype("f"))
    assert state.has_float32 and state.cholesky() is None
    with pytest.raises(ValueError, match="float32"):
        RFactor.from_scatter(state, SIZE)
    rows = LowRankFactor.from_scatter(state, SIZE)
    assert rows.has_float32 and not rows.exact and not rows.truncated
    assert common_form(rows, state) is LowRankFactor


def test_cholesky_refuses_an_ill_conditioned_matrix():
    state = state_of(ScatterMatrix)
    assert_holds(state.cholesky(), ROWS)
    assert_holds(state, ROWS)
    assert state_of(ScatterMatrix, ROWS[:, :1] + 1e-4 * ROWS).cholesky() is None


def test_adding_through_cholesky_agrees_with_qr():
    rows = np.random.default_rng(1).normal(size=(1000, SIZE))
    quick, by_qr = state_of(RFactor, rows), RFactor(np.zeros((SIZE, SIZE)), ill_conditioned=True)
    by_qr.add(rows)
    assert quick.rounding > 0 == by_qr.rounding
    found, expected = quick.decompose(ONES, True), by_qr.decompose(ONES, True)
    assert (np.abs(found.values - expected.values) <= found.errors(found.vectors(SIZE))).all()


@every_form
@pytest.mark.parametrize("other", FORMS)
def test_statistics_of_any_forms_merge(form, other):
    first, second = statistics_of(form, ROWS[:25]), statistics_of(other, ROWS[25:])
    common = common_form(first.scatter, second.scatter)
    assert common is min(form, other, key=FORMS.index)
    merged = first.with_form(common).merge(second.with_form(common))
    assert_holds(merged.scatter, ROWS - ROWS.mean(axis=0))


@every_form
def test_a_copy_of_statistics_absorbs_alone(form):
    statistics = statistics_of(form, ROWS[:25])
    squares, copied = statistics.squares.copy(), statistics.copy()
    SufficientStatistics.absorb(copied, [Block.whole(ROWS[25:])], Design(), SampleMetadata(), None)
    assert_holds(copied.scatter, ROWS - ROWS.mean(axis=0))
    assert_holds(statistics.scatter, ROWS[:25] - ROWS[:25].mean(axis=0))
    assert_array_equal(statistics.squares, squares)
    assert statistics.counts.rows == 25 and len(statistics.row_ranges) == 1
