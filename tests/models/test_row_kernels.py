"""The reshaped forms of simple array operations give what the plain ones do."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from streampca.linalg.blas import add_cross_product, subtract_product
from streampca.preprocess.regression import subtract_row


@st.composite
def matrices(draw):
    rows, columns = draw(st.sampled_from([0, 1, 70, 1000, 9001])), draw(st.sampled_from([1, 8, 50, 130]))
    values = np.random.default_rng(rows).normal(size=(rows, columns + 1)).astype(draw(st.sampled_from("fd")))
    return draw(st.sampled_from([np.asarray, np.ascontiguousarray, np.asfortranarray]))(values[:, 1:])


@settings(deadline=None, derandomize=True)
@given(matrices(), st.sampled_from("fd"), st.sampled_from("CK"))
def test_subtracting_a_row(values, dtype, order):
    row, before = np.arange(values.shape[1], dtype=dtype) / 3, values.copy()
    assert_array_equal(subtract_row(values, row, order), (before - row).astype(dtype))
    assert_array_equal(values, before)
    subtract_row(values, row, out=values)
    assert_array_equal(values, (before - row).astype(values.dtype))


@settings(deadline=None, derandomize=True)
@given(matrices(), st.booleans())
def test_cross_products_fill_one_triangle(values, upper):
    add_cross_product(total := np.ones((values.shape[1],) * 2, values.dtype), values, upper=upper)
    assert_allclose(total - 1, (np.triu if upper else np.tril)(values.T.astype(float) @ values), atol=0.05)


@settings(deadline=None, derandomize=True)
@given(matrices(), st.sampled_from([0, 1, 5]), st.sampled_from("CF"), st.sampled_from("fd"))
def test_subtracting_a_product(right, count, order, dtype):
    random = np.random.default_rng(0)
    left = random.normal(size=(count, len(right)))
    target = np.array(random.normal(size=(count, right.shape[1])), dtype, order=order)
    expected = target - left @ right
    subtract_product(target, left, right)
    assert_allclose(target, expected, atol=1e-2 if dtype == "f" else 1e-10)
