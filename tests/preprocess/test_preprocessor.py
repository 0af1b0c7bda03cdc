"""Every form of the preprocessor agrees with the plain float64 formula."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from streampca.block import Block
from streampca.preprocess import Design, Preprocessor, SampleMetadata

ROWS, FEATURES = 23, 12
DESIGNS = [
    Design(center=False),
    Design(),
    Design(n_groups=4),
    Design(n_groups=3, degree=2, origin=11, unit=12),
]
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@dataclass
class Case:
    """`data` has the columns in `order`. The other arrays run over the unmasked features."""

    preprocessor: Preprocessor
    samples: SampleMetadata
    order: np.ndarray | None
    data: np.ndarray
    values: np.ndarray
    residuals: np.ndarray
    anomalies: np.ndarray


@pytest.fixture(params=range(32))
def case(request):
    """A mean of 1e5 leaves float32 two digits, unless the rounding of the shift is made good."""
    random, design = np.random.default_rng(request.param), DESIGNS[request.param % 4]
    masked, reordered, weighted = (request.param >> bit & 1 for bit in (2, 3, 4))
    columns = np.sort(random.choice(FEATURES, 8, replace=False)) if masked else np.arange(FEATURES)
    p = len(columns)
    samples = SampleMetadata(
        random.integers(design.n_groups, size=ROWS) if design.n_groups else None,
        np.arange(ROWS, dtype=float) if design.degree else None,
        random.random(ROWS) * (np.arange(ROWS) % 5 > 0) if weighted else None,
    )
    origin, coefficients = 1e5 * random.normal(size=p) * design.center, random.normal(size=(design.width, p))
    multiplier = random.random(p) * (np.arange(p) != 3) if weighted else np.ones(p)
    mean = origin + coefficients[:1].sum(axis=0)
    preprocessor = Preprocessor(
        columns, design, origin, coefficients, mean, np.ones(p), multiplier, np.ones(design.n_groups, bool)
    )
    fitted = design.columns(samples, ROWS) @ coefficients
    values = (origin + fitted + random.normal(size=(ROWS, p))).astype(random.choice(["f4", "f8"]))
    data = np.full((ROWS, FEATURES), np.nan, values.dtype)
    data[:, columns] = values
    order = random.permutation(FEATURES) if reordered else None
    data = np.array(data if order is None else data[:, order], order=random.choice(["C", "F"]))
    data.flags.writeable = False
    residuals = values - origin - fitted
    return Case(preprocessor, samples, order, data, values, residuals, residuals * multiplier)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    assert_allclose(actual, expected, rtol=0, atol=50 * np.finfo(dtype).eps)


@each_dtype
def test_whole_rows_come_in_the_order_of_the_model(case, dtype):
    prepared = case.preprocessor.for_blocks(case.samples, dtype, case.order)
    assert_close(prepared.apply(Block.whole(case.data)), case.anomalies, dtype)
    assert_close(case.preprocessor.forward(case.values, case.samples, dtype), case.anomalies, dtype)


@each_dtype
def test_blocks_of_any_columns_make_up_the_whole(case, dtype):
    prepared = case.preprocessor.for_blocks(case.samples, dtype, case.order)
    result, rows = np.full(case.anomalies.shape, np.nan, dtype), np.array([20, 3, 4])
    for columns in slice(0, 1), slice(1, 6), np.array([11, 6, 9]), np.array([7, 8, 10]):
        selected = prepared.select(columns)
        block = Block(case.data[rows][:, columns], rows, columns)
        result[:3, selected.features] = selected.apply(block)
        unmasked = block.keep_columns(~np.isnan(block.values[0]))
        assert_array_equal(selected.apply(unmasked), selected.apply(block))
    assert_close(result[:3], case.anomalies[rows], dtype)


@each_dtype
def test_rows_may_be_weighted_and_columns_left_unscaled(case, dtype):
    prepared = case.preprocessor.for_blocks(case.samples, dtype, case.order, scale=False, weight_rows=True)
    roots = 1 if case.samples.weights is None else np.sqrt(case.samples.weights)[:, None]
    assert_close(prepared.apply(Block.whole(case.data)), case.residuals * roots, dtype)


@pytest.mark.parametrize(
    ("subtract", "dtype", "tolerance"),
    [("shift", np.float32, 1e-5), ("shift", np.float64, 1e-14)],
)
def test_the_rest_of_the_baseline_can_be_subtracted_later(case, subtract, dtype, tolerance):
    pre = case.preprocessor
    prepared = pre.for_blocks(case.samples, dtype, case.order, subtract=subtract, scale=False)
    values = prepared.apply(Block.whole(case.data))
    rest = prepared.regressors(slice(0, ROWS), ROWS) @ pre.coefficients_about(prepared.shift)
    assert_allclose(values - rest, case.residuals, rtol=0, atol=tolerance)
    assert not np.shares_memory(values, case.data)


def test_batches_hold_each_row_of_some_weight_once(case):
    prepared, weights = case.preprocessor.for_blocks(case.samples, order=case.order), case.samples.weights
    block, seen = Block(case.data[2:], slice(2, ROWS), slice(0, FEATURES)), []
    for batch in prepared.iter_rows(block, 4):
        rows = np.arange(2, ROWS)[batch.rows]
        assert 0 < len(rows) <= 4
        assert_array_equal(batch.values, case.values[rows])
        assert_close(batch.anomalies, case.anomalies[rows], np.float64)
        assert_array_equal(batch.weights, None if weights is None else weights[rows])
        seen += rows.tolist()
    assert seen == [row for row in range(2, ROWS) if weights is None or weights[row]]


@each_dtype
def test_the_inverse_gives_the_values_back(case, dtype):
    pre = case.preprocessor
    inverse = pre.inverse(np.eye(len(pre.columns)), case.samples, dtype, FEATURES)
    # A feature whose multiplier is zero comes back at its baseline.
    expected = pre.unmask(case.values - case.residuals * (pre.multiplier == 0), FEATURES)
    values = inverse.select(slice(2, 9)).apply(case.anomalies[5:], slice(5, ROWS))
    assert values.dtype == dtype
    assert_allclose(values, expected[5:, 2:9], rtol=2 * np.finfo(dtype).eps, atol=50 * np.finfo(dtype).eps)
