"""Finding what is missing in a block: masked features, empty samples, gaps and infinities."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streampca.block import Block, positions
from streampca.errors import InputError
from streampca.preprocess.design import Design, SampleMetadata
from streampca.preprocess.regression import Basis, Residuals, column_squares, regress
from streampca.typing import Array


class GapsFound(InputError):
    """Some feature is missing in some samples only. Whoever knows the labels says where."""


class InfinityFound(InputError):
    """Raised with the row and the column of an infinite value."""


def refuse_infinity(block: Block) -> None:
    infinite = np.isinf(block.values)
    if infinite.any():
        row, column = np.unravel_index(infinite.argmax(), infinite.shape)
        raise InfinityFound(int(positions(block.rows)[row]), int(positions(block.columns)[column]))


def empty_columns(values: Array) -> Array:
    if values.dtype.kind != "f" or not np.isnan(values[:1]).any():
        return np.zeros(values.shape[1], bool)
    return np.asarray(np.isnan(np.fmax.reduce(values, axis=0)))


@dataclass(frozen=True, eq=False)
class GapTreatment:
    """A gap policy, worked out for the whole matrix.

    Attributes:
        rows, columns: which of them stay.
        fill: (design width, p) coefficients whose prediction stands in for each gap.
    """

    rows: Array
    columns: Array
    design: Design
    fill: Array | None = None

    def apply(self, block: Block, samples: SampleMetadata) -> Block:
        block = block.keep_rows(self.rows[block.rows]).keep_columns(self.columns[block.columns])
        if self.fill is None or not (missing := np.isnan(block.values)).any():
            return block
        values = self.design.columns(samples.take(block.rows), len(missing)) @ self.fill[:, block.columns]
        np.copyto(values, block.values, where=~missing)
        return Block(values, block.rows, block.columns)


def drop_missing(
    block: Block, samples: SampleMetadata, treatment: GapTreatment | None = None, *, verify: bool = True
) -> Block:
    """The block without its empty columns, empty rows and rows of zero weight. What is left is finite.

    Without `verify`, gaps and infinities may be left for `regress_block`, which sees every value anyway.
    """
    block = samples.weighing(block)
    if treatment is not None:
        block = treatment.apply(block, samples)
    values = block.values
    if values.dtype.kind != "f":
        return block
    if np.count_nonzero(np.isnan(values[:1])):
        block = block.keep_columns(~empty_columns(values))
        values = block.values
    if not verify and not np.count_nonzero(np.isnan(values[:, :1])):  # so no row is empty
        return block
    with np.errstate(all="ignore"):
        # A product with ones is the quickest way to see every value.
        if np.isfinite(np.ones(len(values), values.dtype) @ values).all():
            return block
    return _without_empty_rows(block)


def _without_empty_rows(block: Block) -> Block:
    refuse_infinity(block)
    missing = np.isnan(block.values)
    present = ~np.asarray(missing.all(axis=1))
    if (missing.any(axis=1) & present).any():
        raise GapsFound
    return block.keep_rows(present)


def regress_block(
    block: Block,
    basis: Basis,
    weights: Array | None,
    *,
    float32: bool,
    measure: Callable[[Array], Array] = column_squares,
) -> Residuals:
    """`regress`, which blames a gap or an infinity where there is one."""
    try:
        residuals = regress(block.values, basis, weights, float32=float32)
    except InputError:
        _without_empty_rows(block)
        raise
    if measure is not column_squares:
        measure(residuals.values)
    return residuals
