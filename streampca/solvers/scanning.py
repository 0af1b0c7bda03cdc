"""A look at samples before an update: which have been written, and a checksum of each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import numpy as np

from streampca.eigensystem import Array
from streampca.graph import Resources, fold
from streampca.preprocess import Block, Index
from streampca.readers import Source
from streampca.readers.lazy import lengths
from streampca.solvers.batches import row_strips

_TILE = 1 << 18
_TELLING_BOX = 4  # features; a smaller box may be all zero by chance


@dataclass(frozen=True, eq=False)
class Boxes:
    """The groups of features that a writer fills at once: a Zarr chunk's, or else a variable's.

    Attributes:
        columns: the features that should have values, box after box.
        starts: where each box begins in `columns`.
        fills: for each of `columns`, the number that stands where nothing was written, or NaN.
    """

    columns: Array
    starts: Array
    fills: Array

    @classmethod
    def of(cls, source: Source, fills: Array | None, expected: Array) -> Boxes:
        """`fills` has one value for each column of a Zarr store, and is None for other data."""
        numbers: list[Array] = []
        for field in source.fields:
            sizes = source.feature_sizes(field)
            number = np.zeros(prod(sizes.values()) if fills is None else 1, np.intp)
            for dim, size in sizes.items() if fills is not None else ():
                cuts = lengths(field.grain[field.dims.index(dim)], size)
                number = (number[:, None] * len(cuts) + np.repeat(np.arange(len(cuts)), cuts)).ravel()
            numbers.append(number + (numbers[-1].max() + 1 if numbers else 0))
        boxes = np.concatenate(numbers)[expected]
        ranked = np.argsort(boxes, kind="stable")
        columns = np.flatnonzero(expected)[ranked]
        starts = np.flatnonzero(np.diff(boxes[ranked], prepend=-1))
        return cls(columns, starts, np.full(len(columns), np.nan) if fills is None else fills[columns])

    @cached_property
    def filled_with_numbers(self) -> bool:
        return not np.isnan(self.fills).all()

    def spread(self, flags: Array) -> Array:
        """One flag for each feature from one for each box, where the boxes cover all the features."""
        return np.repeat(flags, np.diff(self.starts, append=len(self.columns)))[np.argsort(self.columns)]

    def any(self, flags: Array) -> Array:
        return np.asarray(np.logical_or.reduceat(flags, self.starts, axis=1))


@dataclass(eq=False)
class Scan:
    """Attributes:
    checksums: of each sample, where they were asked for.
    blank: the samples in which some box is wholly missing.
    unsure: the samples in which some box holds only the fill value.
    last: for each box, the latest step at which it has data.
    natural: whether the fill value also occurs amid data, as 0 does in rainfall.
    """

    checksums: Array
    blank: Array
    unsure: Array
    last: Array
    natural: bool = False

    def waiting(self, steps: Array) -> Array:
        """Where the fill value is also data, a box counts as written once a later step of it is."""
        unwritten = (
            self.unsure & (steps > self.last.min(initial=steps.max())) if self.natural else self.unsure
        )
        return np.asarray(self.blank | unwritten)


@dataclass(frozen=True, eq=False)
class _Scans:
    pieces: list[tuple[Index, Scan]]

    def merge(self, other: _Scans) -> _Scans:
        return _Scans(self.pieces + other.pieces)


def _checksums(values: Array, factors: Array) -> Array:
    bits = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).view(np.uint64)
    bits ^= bits >> np.uint64(32)
    return np.asarray(bits @ factors)


def _scan(boxes: Boxes, steps: Array, factors: Array | None, state: _Scans | None, block: Block) -> _Scans:
    state = state or _Scans([])
    for tile in block.tiles(_TILE):
        written = present = ~np.isnan(tile.values[:, boxes.columns[boxes.starts]])
        natural = False
        if boxes.filled_with_numbers or not present.all():  # else each box's first value tells
            values = tile.values.take(boxes.columns, axis=1)
            written = present = boxes.any(known := ~np.isnan(values))
        if boxes.filled_with_numbers:
            at_fill = values == boxes.fills
            written = boxes.any(known & ~at_fill)
            natural = bool((written & boxes.any(at_fill)).any())
        checksums = np.zeros(len(present), np.uint64) if factors is None else _checksums(tile.values, factors)
        last = np.where(written, steps[tile.rows, None], -1).max(axis=0)
        blank, unsure = (np.asarray(~flags.all(axis=1)) for flags in (present, written))
        found = Scan(checksums, blank, unsure, last, natural)
        state.pieces.append((tile.rows, found))
    return state


def scan(
    source: Source, boxes: Boxes, steps: Array, resources: Resources, features: Array | None = None
) -> Scan:
    """Read the source once.

    Args:
        steps: each sample's place along the dimension that grows.
        features: the model's feature for each column, if checksums are wanted.
    """
    factors = None
    if features is not None:
        factors = (features.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        factors = (factors ^ factors >> np.uint64(29)) | np.uint64(1)
    tiling, count = row_strips(source, resources), source.n_samples
    found = fold(tiling.strips, tiling.graph, partial(_scan, boxes, steps, factors), resources, "look")
    whole = Scan(
        np.zeros(count, np.uint64),
        np.zeros(count, bool),
        np.zeros(count, bool),
        np.full(len(boxes.starts), -1),
    )
    whole.natural = bool((np.diff(boxes.starts, append=len(boxes.columns)) < _TELLING_BOX).all())
    for rows, piece in found.pieces if found else ():
        whole.checksums[rows], whole.blank[rows], whole.unsure[rows] = (
            piece.checksums,
            piece.blank,
            piece.unsure,
        )
        whole.last = np.maximum(whole.last, piece.last)
        whole.natural |= piece.natural
    return whole
