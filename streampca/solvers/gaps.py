"""The pass that counts gaps, for a policy or for the error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.block import Block, positions
from streampca.errors import InputError, infinite_value
from streampca.graph import Executor, cut, fold, smallest_strip
from streampca.layout import Layout, describe_sample
from streampca.moments import MissingCounts
from streampca.preprocess import Design, GapTreatment, InfinityFound, SampleMetadata
from streampca.readers import Source
from streampca.solvers.problem import Data, Problem
from streampca.typing import Array

_TILE = 1 << 20
_CHOOSE = "Choose missing='drop_features', 'drop_samples' or 'mean', or model the gaps with ProbabilisticPCA"
FILL_FIRST = "Fill the gaps first, as ProbabilisticPCA's `impute` does"


def _count(
    shape: tuple[int, int],
    design: Design | None,
    samples: SampleMetadata,
    state: MissingCounts | None,
    block: Block,
) -> MissingCounts:
    state = state or MissingCounts.empty(shape, design)
    for tile in block.split_rows(_TILE):
        state.update(tile, design or Design(), samples)
    return state


def survey(
    data: Data, executor: Executor, fill: Design | None = None, row: int | None = None
) -> MissingCounts:
    """Of all the data, or only of the tiles that hold `row`. With `fill`, it also fits that design."""
    source = data.source
    lanes = max(1, min(executor.cores, executor.memory // (24 * smallest_strip(source, None))))
    tiling = cut(source, "rows", min(4 * _TILE, executor.memory // (64 * lanes)), whole=False)
    tiles = [
        tile for strip in tiling.strips for tile in strip.tiles if row is None or row in positions(tile.rows)
    ]
    samples = data.samples
    if row is not None:
        samples = SampleMetadata(weights=np.arange(source.n_samples) == row)
    step = partial(_count, (source.n_samples, source.n_features), fill, samples)
    result: MissingCounts | None = fold(
        tiles, tiling.graph, step, replace(executor, lanes=lanes), "count gaps"
    )
    assert result is not None
    return result


def describe_value(source: Source, row: int, column: int) -> str:
    return f"{Layout.of(source).describe(column)}, {describe_sample(source, row)}"


@contextmanager
def naming_infinities(source: Source, order: Array | None = None) -> Iterator[None]:
    """`order` gives each of the source's columns its place in the blocks that are screened."""
    try:
        yield
    except InfinityFound as error:
        row, column = error.args
        if order is not None:
            column = int(np.argmax(order == column))
        raise infinite_value(describe_value(source, row, column)) from None


def gap_error(data: Data, executor: Executor, remedy: str = _CHOOSE) -> InputError:
    found = survey(data, executor)
    if not found.gaps:
        return InputError("the data changed while it was being read: fit again once it is at rest")
    row = int(found.gappy_rows.argmax())
    column = int((found.gappy_columns & (survey(data, executor, row=row).in_column == 0)).argmax())
    if executor.client is not None and not data.source.from_dask:  # only a read here tells of its cause
        survey(data, replace(executor, client=None), row=row)
    return InputError(
        f"the data has {found.gaps} gap{'s' * (found.gaps > 1)} (NaN), "
        f"in {found.gappy_rows.sum()} samples and "
        f"{found.gappy_columns.sum()} features, such as {describe_value(data.source, row, column)}. "
        f"{data.source.gap_hint + ' ' if data.source.gap_hint else ''}{remedy}"
    )


def plan_repair(data: Data, problem: Problem, executor: Executor) -> tuple[GapTreatment, MissingCounts]:
    # With nothing regressed out, a gap still takes its feature's mean.
    design = problem.design if problem.design.center else Design()
    found = survey(data, executor, design if problem.missing == "mean" else None)
    treatment = found.treatment(problem.missing, design)
    if found.gaps and not (treatment.rows.any() and treatment.columns.any()):
        raise InputError(
            f"missing={problem.missing!r} leaves nothing, as every one has a gap: "
            "choose missing='mean', or model the gaps with ProbabilisticPCA"
        )
    return treatment, found
