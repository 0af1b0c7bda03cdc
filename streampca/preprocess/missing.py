"""Missing and infinite values in a block.

A column that is all NaN is a masked feature, and such a row is an empty sample. Both are dropped. Any other
NaN is a gap, which is an error unless a `GapTreatment` drops or fills it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.block import Block, positions
from streampca.errors import InputError
from streampca.preprocess.design import Design, SampleMetadata
from streampca.preprocess.regression import Basis, Residuals, regress
from streampca.typing import Array


class GapsFound(InputError):
    """A feature is missing in only some samples. A caller that has the labels reports where."""


class InfinityFound(InputError):
    """A value is infinite. The arguments are its row and its column."""


def refuse_infinity(block: Block) -> None:
    """Raise `InfinityFound` if the block has an infinite value."""
    infinite = np.isinf(block.values)
    if infinite.any():
        row, column = np.unravel_index(infinite.argmax(), infinite.shape)
        raise InfinityFound(int(positions(block.rows)[row]), int(positions(block.columns)[column]))


def empty_columns(values: Array) -> Array:
    """Return a mask of the columns that are all NaN."""
    if values.dtype.kind != "f" or not np.isnan(values[:1]).any():
        return np.zeros(values.shape[1], bool)
    return np.asarray(np.isnan(np.fmax.reduce(values, axis=0)))


@dataclass(frozen=True, eq=False)
class GapTreatment:
    """What the `missing` option drops and fills in one data matrix.

    Attributes
    ----------
    rows, columns : ndarray of bool
        Which of them are kept.
    fill : ndarray of shape (design.width, n_features) or None
        The coefficients whose prediction replaces each gap.
    """

    rows: Array
    columns: Array
    design: Design
    fill: Array | None = None

    def apply(self, block: Block, samples: SampleMetadata) -> Block:
        """Return the kept rows and columns of a block, with the gaps filled."""
        block = block.keep_rows(self.rows[block.rows]).keep_columns(self.columns[block.columns])
        if self.fill is None or not (missing := np.isnan(block.values)).any():
            return block
        values, fill = np.empty(missing.shape), self.fill[:, block.columns]
        for run, regressors in self.design.runs(samples.take(block.rows), len(missing)):
            np.matmul(regressors, fill, out=values[run])
        np.copyto(values, block.values, where=~missing)
        return Block(values, block.rows, block.columns)


def drop_missing(
    block: Block, samples: SampleMetadata, treatment: GapTreatment | None = None, *, verify: bool = True
) -> Block:
    """Return the block without its empty columns, empty rows and rows of zero weight.

    A gap or an infinity raises. With ``verify=False`` it may be left for `regress_block` to find, which
    saves a sweep over the values.
    """
    block = samples.drop_zero_weight(block)
    if treatment is not None:
        block = treatment.apply(block, samples)
    values = block.values
    if values.dtype.kind != "f":
        return block
    if np.isnan(values[:1]).any():
        block = block.keep_columns(~empty_columns(values))
        values = block.values
    if not verify and not np.isnan(values[:, :1]).any():  # so no row is empty
        return block
    with np.errstate(all="ignore"):
        # A product with ones is the quickest way to see every value.
        if np.isfinite(np.ones(len(values), values.dtype) @ values).all():
            return block
    return _without_empty_rows(block)


def _without_empty_rows(block: Block) -> Block:
    """Drop the rows that are all NaN, and raise for any other value that is not finite."""
    refuse_infinity(block)
    missing = np.isnan(block.values)
    present = ~np.asarray(missing.all(axis=1))
    if (missing.any(axis=1) & present).any():
        raise GapsFound
    return block.keep_rows(present)


def regress_block(block: Block, basis: Basis, weights: Array | None, *, float32: bool) -> Residuals:
    """Run `regress` on a block, and raise `GapsFound` or `InfinityFound` if that is why it fails."""
    try:
        return regress(block.values, basis, weights, float32=float32)
    except InputError:
        _without_empty_rows(block)
        raise
