"""Passes after the first, which know mask, mean and scale, and so do less to each tile."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.block import Block, positions
from streampca.lapack import subtract_product
from streampca.moments import SufficientStatistics
from streampca.moments.accumulator import SINGLE_EPSILON
from streampca.moments.product import SINGLE_ROWS
from streampca.moments.statistics import A
from streampca.preprocess import Design, GapTreatment, SampleMetadata
from streampca.preprocess.regression import SINGLE_CANCELLATION, SINGLE_RANGE, column_squares, subtract_row
from streampca.typing import Array


@dataclass(eq=False)
class Pieces:
    """Results for some columns each."""

    pieces: list[tuple[Array, Array]]

    def merge(self, other: Pieces) -> Pieces:
        return Pieces(self.pieces + other.pieces)

    def move_into(self, result: Array, columns: Array) -> None:
        """Each piece is freed as it is placed."""
        while self.pieces:
            where, piece = self.pieces.pop()
            low, high = np.searchsorted(columns, where[[0, -1]])
            run = high - low + 1 == len(where)
            result[:, slice(low, high + 1) if run else np.searchsorted(columns, where)] = piece


@dataclass(frozen=True)
class Total:
    values: Array

    def merge(self, other: Total) -> Total:
        return Total(self.values + other.values)


@dataclass(frozen=True, eq=False)
class Settled:
    """`residual = value - origin - design columns @ offsets`. The arrays run over all the features.

    Attributes:
        origin: the mean, rounded to the dtype of the work.
        offsets: None leaves the values as they are stored.
        multiplier: applied to panels of columns; None for strips of rows.
        find_empty: whether `repair` leaves some rows that are empty.
    """

    treatment: GapTreatment
    design: Design
    samples: SampleMetadata
    origin: Array
    offsets: Array | None
    multiplier: Array | None
    tile: int
    find_empty: bool

    def _cleaned(self, tile: Block) -> Block:
        tile = self.treatment.apply(tile, self.samples)
        return tile.keep_rows(~np.isnan(tile.values[:, 0])) if self.find_empty else tile

    def _shifted(self, tile: Block) -> Array:
        return subtract_row(tile.values, self.origin[tile.columns])

    def _residuals(self, tile: Block) -> Array:
        if self.offsets is None:
            return tile.values.astype(self.origin.dtype, copy=False)
        values = self._shifted(tile)
        own = self.samples.take(tile.rows)
        subtract_product(values, self.design.columns(own, len(values)), self.offsets[:, tile.columns])
        if own.weights is not None:
            values *= np.sqrt(own.weights).astype(values.dtype)[:, None]
        return values

    def _as_stored(self, block: Block) -> bool:
        """Whether the block is multiplied with no copy, and so needs no thin tiles, which are slower."""
        treatment = self.treatment
        untouched = self.offsets is None and treatment.fill is None and not self.find_empty
        fits = block.values.dtype == self.origin.dtype and block.values.flags.forc
        return untouched and fits and len(block.values) <= SINGLE_ROWS and bool(treatment.columns.all())

    def accumulate(self, start: Callable[[], A], state: A | None, block: Block) -> A | None:
        tile_size = block.values.size if self._as_stored(block) else self.tile
        for part in (
            block.split_rows(tile_size) if self.multiplier is None else block.split_columns(tile_size)
        ):
            values = self._residuals(tile := self._cleaned(part))
            if not values.size:
                continue
            if self.multiplier is not None:
                if ((multiplier := self.multiplier[tile.columns]) != 1).any():
                    values *= multiplier.astype(values.dtype)
                values = values.T
            state = start() if state is None else state
            state.add(values)
            del values
        return state

    def mix(self, mixing: Array | None, state: Pieces | None, block: Block) -> Pieces:
        """`mixing @ values`, for a `mixing` that is blind to the design. With none, the residuals."""
        state = state or Pieces([])
        for part in block.split_columns(self.tile):
            tile = self._cleaned(part)
            values = self._residuals(tile) if mixing is None else self._shifted(tile)
            if values.size:
                state.pieces.append((positions(tile.columns), values if mixing is None else mixing @ values))
            del values
        return state

    def mix_tiles(self, mixing: Array, columns: Array, state: Total | None, block: Block) -> Total | None:
        """`mix` from tiles of any shape, for a `mixing` over all the samples."""
        values = self._shifted(tile := self._cleaned(block))
        if not values.size:
            return state
        state = state or Total(np.zeros((len(mixing), len(columns)), values.dtype))
        if values.shape[1] == len(columns):
            subtract_product(state.values, -mixing[:, tile.rows], values)
        else:
            state.values[:, np.searchsorted(columns, positions(tile.columns))] += (
                mixing[:, tile.rows] @ values
            )
        return state


def suits_single(statistics: SufficientStatistics[Any], multiplier: Array) -> bool:
    """Whether float32 holds the residuals, and keeps enough of them once climatology and trend are gone."""
    squares, fitted = statistics.squares, statistics.regression.data
    if len(fitted) > 1 and (column_squares(fitted) > SINGLE_CANCELLATION * squares).any():
        return False
    # Packed values may lie closer together than float32 can place their mean.
    rounded = (SINGLE_EPSILON * statistics.regression.mean() * multiplier) ** 2
    if statistics.counts.weight * rounded.sum() > squares @ multiplier**2:
        return False
    sizes = (squares.max(), squares[squares > 0].min(initial=1), (squares * multiplier**2).max())
    return all(SINGLE_RANGE[0] < size < SINGLE_RANGE[1] for size in sizes)
