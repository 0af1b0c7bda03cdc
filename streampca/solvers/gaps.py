"""The pass that counts gaps, for a gap policy or for the message that refuses them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod

import numpy as np

from streampca.block import Block, SparseBlock
from streampca.engine import Executor, Footprint, Reduction
from streampca.errors import InputError, infinite_value
from streampca.layout import Layout, describe_sample
from streampca.moments import MissingCounts
from streampca.preprocess import Design, GapsFound, GapTreatment, InfinityFound, SampleMetadata
from streampca.readers import Source
from streampca.solvers.problem import Data, Problem
from streampca.typing import Array

_SUB_BLOCK = 1 << 20
_CHOOSE = "Choose missing='drop_features', 'drop_samples' or 'mean', or model the gaps with ProbabilisticPCA"
FILL_FIRST = "Fill the gaps first, as ProbabilisticPCA's `impute` does"


def _count_block(
    design: Design, samples: SampleMetadata, counts: MissingCounts, block: Block | SparseBlock
) -> MissingCounts:
    if isinstance(block, SparseBlock):
        finite, others = block.split_finite()
        for rows in finite.split(_SUB_BLOCK, max(_SUB_BLOCK // max(design.width, 1), 1)):
            counts.update(rows, design, samples)
        for dense in others.dense_blocks(_SUB_BLOCK):
            _count_block(design, samples, counts, dense)
        return counts
    for part in block.split_rows(_SUB_BLOCK * (width := block.values.shape[1]) // max(width, design.width)):
        counts.update(part, design, samples)
    return counts


def count_missing(
    data: Data, executor: Executor, fill: Design | None = None, row: int | None = None
) -> MissingCounts:
    """Count the values in each sample and feature, or only in one `row`. Also fit any design `fill`."""
    source, samples, rows = data.source, data.samples, None
    n, p = source.n_samples, source.n_features
    if row is not None:
        samples = SampleMetadata(weights=(rows := np.arange(n) == row))
    sums = 0 if fill is None else prod(MissingCounts.sums_shape(fill))
    reduction = Reduction(
        "count gaps",
        partial(_count_block, fill or Design(), samples),
        init=partial(MissingCounts.empty, (n, p), fill),
        footprint=Footprint(
            None, 2 * _SUB_BLOCK, per_value=32, state=4 * n + 8 * p * (1 + sums), sparse_rows=_SUB_BLOCK // 8
        ),
    )
    counts = executor.reduce(reduction, source, rows)
    assert counts is not None
    return counts


def plan_gap_treatment(
    data: Data, problem: Problem, executor: Executor
) -> tuple[GapTreatment, MissingCounts]:
    """Make the pass that turns the option `missing` into the rows, columns and values to use."""
    # With nothing regressed out, a gap still takes its feature's mean.
    design = problem.design if problem.design.center else Design()
    counts = count_missing(data, executor, design if problem.missing == "mean" else None)
    treatment = counts.treatment(problem.missing, design, problem.given)
    if counts.gaps and not (treatment.rows.any() and treatment.columns.any()):
        raise InputError(
            f"missing={problem.missing!r} leaves nothing, as every one has a gap: "
            "choose missing='mean', or model the gaps with ProbabilisticPCA"
        )
    return treatment, counts


def _describe_value(source: Source, row: int, column: int) -> str:
    return f"{Layout.of(source).describe(column)}, {describe_sample(source, row)}"


def _gap_error(data: Data, executor: Executor, remedy: str) -> InputError:
    source, counts = data.source, count_missing(data, executor)
    if not counts.gaps:
        return InputError("the data changed while it was being read: fit again once it is at rest")
    row = int(counts.rows_with_gaps.argmax())
    # A reader notes the likely cause of gaps as it decodes, which only a read in this process can show.
    in_row = count_missing(data, executor if source.from_dask else executor.local(), row=row)
    column = int((counts.columns_with_gaps & (in_row.in_column == 0)).argmax())
    return InputError(
        f"the data has {counts.gaps} gap{'s' * (counts.gaps > 1)} (NaN), "
        f"in {counts.rows_with_gaps.sum()} samples and "
        f"{counts.columns_with_gaps.sum()} features, such as {_describe_value(source, row, column)}. "
        f"{source.gap_hint + ' ' if source.gap_hint else ''}{remedy}"
    )


@contextmanager
def explaining_faults(
    data: Data, executor: Executor, order: Array | None = None, remedy: str = _CHOOSE
) -> Iterator[None]:
    """Turn a gap or an infinite value that a pass meets into an error that gives its labels.

    `order` gives each of the source's columns its place in the blocks that the pass checks.
    """
    source = data.source
    try:
        try:
            yield
        except GapsFound:
            order = None  # counting takes the columns as they come
            raise _gap_error(data, executor, remedy) from None
    except InfinityFound as error:
        row, column = error.args
        column = column if order is None else int(np.argmax(order == column))
        raise infinite_value(_describe_value(source, row, column)) from None
