"""A read of samples before an update: their fingerprints, and which of them have been written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from streampca.block import Block, Index, positions
from streampca.graph import Executor, fold
from streampca.graph.scratch import scratch_folder
from streampca.manifest.fingerprints import finite, project
from streampca.manifest.keys import SampleKeys
from streampca.readers import Source
from streampca.readers.lazy import lengths
from streampca.readers.subset import take_along
from streampca.runs import PAGE
from streampca.solvers.batches import row_strips, small_block
from streampca.typing import Array

_TILE = 1 << 20
_TELLING_BOX = 4  # features; a smaller box may be all zero by chance
# Flags of a sample: some box of it is wholly missing; holds only the fill value; it lacks any value at all.
BLANK, FILLED, GAPPY = 1, 2, 4


@dataclass(frozen=True, eq=False)
class Boxes:
    """The groups of features that a writer fills at once: a Zarr chunk's, or else a variable's.

    Attributes:
        columns: the features that should have values, box after box.
        starts: where each box begins in `columns`.
        fills: for each of `columns`, the number that stands where nothing was written, or NaN.
        masked: how many of the features the model leaves out.
    """

    columns: Array
    starts: Array
    fills: Array
    masked: int

    @classmethod
    def of(cls, source: Source, fills: Array | None, expected: Array, masked: int = 0) -> Boxes:
        """`fills` has one value for each column of a Zarr store, and is None for other data."""
        numbers: list[Array] = []
        for field in source.fields:
            sizes = source.feature_sizes(field)
            number = np.zeros(prod(sizes.values()) if fills is None else 1, np.intp)
            for dim, size in sizes.items() if fills is not None else ():
                cuts = lengths(field.chunk_sizes[field.dims.index(dim)], size)
                number = (number[:, None] * len(cuts) + np.repeat(np.arange(len(cuts)), cuts)).ravel()
            numbers.append(number + (numbers[-1].max() + 1 if numbers else 0))
        boxes = np.concatenate(numbers)[expected]
        ranked = np.argsort(boxes, kind="stable")
        columns = np.flatnonzero(expected)[ranked]
        starts = np.flatnonzero(np.diff(boxes[ranked], prepend=-1))
        fills = np.full(len(columns), np.nan) if fills is None else fills[columns]
        return cls(columns, starts, fills, masked)

    @cached_property
    def filled_with_numbers(self) -> bool:
        return not np.isnan(self.fills).all()

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts, append=len(self.columns))

    def spread(self, flags: Array) -> Array:
        """One flag for each feature from one for each box, where the boxes cover all the features."""
        return np.repeat(flags, self.sizes)[np.argsort(self.columns)]

    def any(self, flags: Array) -> Array:
        return np.asarray(np.logical_or.reduceat(flags, self.starts, axis=1))


class Spill:
    """A table of floats with a row for each sample. A large one is a file, mapped only while it is used."""

    def __init__(self, shape: tuple[int, int], memory: int, stack: ExitStack) -> None:
        self._held = np.zeros(shape) if 8 * prod(shape) <= memory // 8 else None
        if self._held is None:
            self._path = stack.enter_context(scratch_folder()) / "fingerprints.npy"
            np.lib.format.open_memmap(self._path, "w+", np.float64, shape)

    def _table(self) -> Array:
        return np.lib.format.open_memmap(self._path) if self._held is None else self._held

    def __getitem__(self, index: Any) -> Array:
        return np.array(self._table()[index])

    def __setitem__(self, index: Any, values: Array) -> None:
        self._table()[index] = values


@dataclass(frozen=True, eq=False)
class _Found:
    """Attributes:
    tiles: the rows, with their norms and fingerprints, and their flags.
    last: for each box, the latest step at which it has data.
    natural: whether the fill value also occurs amid data, as 0 does in rainfall.
    """

    tiles: list[tuple[Index, Array, Array]]
    last: Array
    natural: bool

    def merge(self, other: _Found) -> _Found:
        return _Found(
            self.tiles + other.tiles, np.maximum(self.last, other.last), self.natural or other.natural
        )


def _scan_tile(boxes: Boxes, vectors: list[Array], steps: Array, tile: Block) -> _Found:
    values, flags, natural = tile.values, np.zeros(len(tile.values), np.uint8), False
    values = values if values.dtype.kind == "f" else values.astype(float)
    with np.errstate(all="ignore"):
        squares, clean = np.vecdot(values, values), values
        if not np.isfinite(squares).all():
            flags[np.count_nonzero(np.isnan(values), axis=1) > boxes.masked] = GAPPY
            clean = finite(values)
            squares = np.vecdot(clean, clean)
        if not (np.isfinite(squares) & (squares > 1e-30)).all():  # float32 is too narrow for these
            squares = np.vecdot(clean, clean, dtype=float)
    written = present = ~np.isnan(values[:, boxes.columns[boxes.starts]])
    if boxes.filled_with_numbers or not present.all():  # else each box's first value tells
        values = values.take(boxes.columns, axis=1)
        written = present = boxes.any(known := ~np.isnan(values))
    if boxes.filled_with_numbers:
        at_fill = values == boxes.fills
        written = boxes.any(known & ~at_fill)
        natural = bool((written & boxes.any(at_fill)).any())
    flags[~present.all(axis=1)] |= BLANK
    flags[(present & ~written).any(axis=1)] |= FILLED
    table = np.column_stack([np.sqrt(squares), *(project(clean, vector) for vector in vectors)])
    last = np.where(written, steps[tile.rows, None], -1).max(axis=0)
    return _Found([(tile.rows, table, flags)], last, natural)


def _scan_block(
    boxes: Boxes, vectors: list[Array], steps: Array, state: _Found | None, block: Block
) -> _Found:
    for tile in block.split_rows(_TILE):
        found = _scan_tile(boxes, vectors, steps, tile)
        state = found if state is None else state.merge(found)
    assert state is not None
    return state


def covering(keys: SampleKeys, wanted: Array) -> Array:
    """For each place of the growing dimension, whether it holds any of the rows marked."""
    shape = keys.source.sample_shape or (1,)
    if len(shape) == 1:
        return wanted
    return np.asarray(wanted.reshape(prod(shape[: keys.axis]), shape[keys.axis], -1).any(axis=(0, 2)))


def take_places(keys: SampleKeys, source: Source, places: Array | slice) -> Source:
    """The samples at these places of the growing dimension."""
    return take_along(source, source.sample_dims[keys.axis], places) if source.sample_dims else source


def _windows(keys: SampleKeys, wanted: Array) -> Iterator[tuple[Source, Array, Array]]:
    """Parts of the source that cover the rows marked, with the row and the place of each of their samples."""
    shape, needed = keys.source.sample_shape or (1,), covering(keys, wanted)
    size = max(1, PAGE * len(needed) // len(wanted))
    for start in range(0, len(needed), size):
        if len(places := np.flatnonzero(needed[start : start + size]) + start):
            grid = np.ix_(*(places if axis == keys.axis else np.arange(n) for axis, n in enumerate(shape)))
            rows = np.ravel_multi_index(grid, shape)
            source = keys.source if len(places) == len(needed) else take_places(keys, keys.source, places)
            yield source, rows.ravel(), np.broadcast_to(grid[keys.axis], rows.shape).ravel()


class Scan:
    """Reads the wanted samples once.

    Attributes:
        table: for each sample its norm, and then its product with each of the vectors.
        flags: for each sample, `BLANK`, `FILLED` and `GAPPY`.
        last: for each box, the latest place of the growing dimension at which it has data.
        natural: whether the fill value also occurs amid data.
    """

    def __init__(
        self,
        keys: SampleKeys,
        wanted: Array,
        boxes: Boxes,
        vectors: list[Array],
        executor: Executor,
        stack: ExitStack,
    ) -> None:
        self.table = Spill((len(wanted), 1 + len(vectors)), executor.own_memory, stack)
        self.flags = np.zeros(len(wanted), np.uint8)
        self.last = np.full(len(boxes.starts), -1)
        self.natural = bool((boxes.sizes < _TELLING_BOX).all())
        for source, rows, places in _windows(keys, wanted):
            step = partial(_scan_block, boxes, vectors, places)
            if (block := small_block(source, executor)) is not None:
                found: _Found | None = step(None, block)
                executor.check_inputs()
            else:
                tiling = row_strips(
                    source, executor, 6 * source.item_size
                )  # thinner ones decode chunks twice
                found = fold(tiling.strips, tiling.graph, step, executor, "compare")
            assert found is not None
            own, tables, flags = zip(*found.tiles, strict=True)
            rows = rows[np.concatenate([positions(each) for each in own])]
            self.table[rows], self.flags[rows] = np.concatenate(tables), np.concatenate(flags)
            self.last, self.natural = np.maximum(self.last, found.last), self.natural or found.natural
