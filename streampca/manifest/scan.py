"""Reading a source's values: the fingerprint of each sample, and whether it has been written yet.

A fingerprint is the product of a sample's values with a fixed pseudo-random vector. It is linear, so blocks
of any shape add up to it, and it does not depend on chunking or on the file format.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, reduce
from itertools import product
from math import isfinite, prod
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from streampca.block import Block, Index, SparseBlock, positions
from streampca.engine import Executor, Footprint, Reduction
from streampca.engine.spill import scratch_folder
from streampca.linalg.sparse import Csr, with_data
from streampca.manifest.keys import FileSignatures, SampleKeys, growth_axis_mask, pages, take_on_growth_axis
from streampca.model_file.records import PAGE
from streampca.readers import Source
from streampca.readers.lazy import chunk_lengths, new_buffer
from streampca.readers.source import AbsentChunks
from streampca.typing import Array

State = TypeVar("State")

_CACHED_VALUES = 1 << 18  # a float64 copy of this many stays in the CPU's cache
_MIN_ROWS = 16  # in a product, so that the vector is read from the cache too
_FEW_VALUES = 1 << 13  # BLAS wakes no threads for these
_SCAN_VALUES = 1 << 20  # scanned at a time
_SMALL_GROUP = 4  # a group of fewer features may be all zero by chance
# Relative to a sample's norm: the rounding error of the product, and that of values held as float32.
_PRODUCT_ROUNDING, _FLOAT32_ROUNDING = 1e-12, 1e-6

# Flags of a scanned sample.
GROUP_MISSING = 1  # some feature group has no values at all
GROUP_AT_FILL = 2  # some feature group holds nothing but the store's fill value
HAS_GAPS = 4  # it lacks a value that the model needs


def reduce_rows(
    source: Source,
    executor: Executor,
    label: str,
    update: Callable[[State | None, Block | SparseBlock], State],
) -> State | None:
    """Run `update(state, block)` over blocks of whole rows. Every pass of this package goes through here."""
    # A rechunked copy would lack the empty rows, which are among the things to be found.
    footprint = Footprint(
        "rows", 3 << 20, per_value=0, per_block_value=source.item_size, reserve=1 / 4, rechunk=["reread"]
    )
    if source.sparse is not None:
        footprint = Footprint(per_value=32, per_line=64, per_thread=16e6, reserve=1 / 4, sparse_rows=1 << 15)
    return executor.reduce(Reduction(label, update, footprint=footprint), source)


def discard_block(state: None, block: Block | SparseBlock) -> None:
    """The `update` of a pass that has no result of its own."""


@lru_cache(maxsize=4)
def fingerprint_vector(n_features: int) -> Array:
    """Numbers of either sign between 1 and 2, from SplitMix64. Saved models depend on them."""
    bits = np.arange(1, n_features + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    vector = (1 + (bits >> np.uint64(11)) * 2.0**-53) * np.where(bits & np.uint64(1), 1, -1)
    vector.flags.writeable = False
    return np.asarray(vector)


def _zero_missing(values: Array, finite: Array, out: Array) -> Array:
    """Copy the values to `out`, which has their dtype, with zero where they are not `finite`."""
    if values.dtype.char in "efd":
        # Multiplying the bits takes no branches, and so is several times quicker under an irregular mask.
        bits = f"u{values.itemsize}"
        np.multiply(values.view(bits), finite, out=out.view(bits))
    else:
        out[...] = np.where(finite, values, 0)
    return out


def _shaped_like(tile: Array, buffer: Array) -> Array:
    """The start of a flat buffer, in the shape and the memory order of `tile`."""
    return buffer[: tile.size].reshape(tile.shape, order="F" if tile.strides[0] < tile.strides[1] else "C")


def row_fingerprints(values: Array | Csr, vector: Array) -> Array:
    """The product of each row with `vector`, in float64. Missing values count as zero."""
    if not isinstance(values, np.ndarray):
        return np.asarray(
            with_data(values, np.where(np.isfinite(values.data), values.data, np.float64(0))) @ vector
        )
    n_rows, n_columns = values.shape
    # `partial_fit` comes here for each sample, so a few values must take only microseconds.
    if values.size <= _FEW_VALUES and isfinite(np.vdot(values, values)):
        return np.asarray(values.astype(float, copy=False).dot(vector))
    width = max(1, min(n_columns, _CACHED_VALUES // max(1, min(n_rows, _MIN_ROWS))))
    height, result = _CACHED_VALUES // width, np.zeros(n_rows)
    size = min(height, n_rows) * width
    memory = new_buffer((size * (9 + values.itemsize),), np.dtype(np.uint8), temporary=True)
    doubles, zeroed, flags = np.split(memory, [8 * size, len(memory) - size])
    doubles, zeroed, flags = doubles.view(float), zeroed.view(values.dtype), flags.view(bool)

    def products(tile: Array, part: Array, masked: bool) -> Array:
        if masked and not (finite := np.isfinite(tile, out=_shaped_like(tile, flags))).all():
            tile = _zero_missing(tile, finite, _shaped_like(tile, zeroed))
        if tile.dtype != doubles.dtype:
            np.copyto(double := _shaped_like(tile, doubles), tile)
            tile = double
        return np.asarray(tile @ part)

    with np.errstate(all="ignore"):
        # Once a value has been missing, looking for more is cheaper than multiplying twice.
        masked = values.dtype.kind == "f" and not np.isfinite(values[:1, :: 1 + n_columns // 1024]).all()
        for columns, rows in product(pages(0, n_columns, width), pages(0, n_rows, height)):
            found = products(values[rows, columns], vector[columns], masked)
            if not masked and (masked := not isfinite(found.sum())):
                found = products(values[rows, columns], vector[columns], masked)
            result[rows] += found
    return result


def value_type(source: Source) -> str:
    """How a source stores its values, as far as that decides their rounding: float64, float32 or packed."""
    if any(field.packed for field in source.fields):
        return "packed"
    dtypes = [field.array.dtype for field in source.fields]
    return "float32" if any(dtype.kind == "f" and dtype.itemsize < 8 for dtype in dtypes) else "float64"


def relative_tolerance(first: str, second: str) -> float:
    """How far a sample's fingerprint may differ between two value types, relative to the sample's norm."""
    return _PRODUCT_ROUNDING if first == second != "packed" else _FLOAT32_ROUNDING


class FeatureMoments(NamedTuple):
    """Each feature's mean and variance in the model; NaN where the feature is masked."""

    mean: Array
    variance: Array


@dataclass(frozen=True, eq=False)
class FeatureGroups:
    """The groups of features that a writer fills at once: those of a Zarr chunk, or else of a variable.

    Attributes
    ----------
    columns
        The features that a written sample has values for, one group after the other.
    starts
        Where each group begins in `columns`.
    fills
        For each of `columns`, the value that is read where nothing was written. It may be NaN.
    n_masked
        How many features the model leaves out.
    """

    columns: Array
    starts: Array
    fills: Array
    n_masked: int

    @classmethod
    def of(cls, source: Source, fills: Array | None, expected: Array, n_masked: int = 0) -> FeatureGroups:
        """Group the `expected` columns. `fills` has a value for each column, or is None except for stores."""
        numbers: list[Array] = []
        for field in source.fields:
            sizes = source.feature_sizes(field)
            number = np.zeros(prod(sizes.values()) if fills is None else 1, np.intp)
            for dim, size in sizes.items() if fills is not None else ():
                chunks = chunk_lengths(field.chunk_sizes[field.dims.index(dim)], size)
                number = (number[:, None] * len(chunks) + np.repeat(np.arange(len(chunks)), chunks)).ravel()
            numbers.append(number + (numbers[-1].max() + 1 if numbers else 0))
        groups = np.concatenate(numbers)[expected]
        order = np.argsort(groups, kind="stable")
        columns = np.flatnonzero(expected)[order]
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        fills = np.full(len(columns), np.nan) if fills is None else fills[columns]
        return cls(columns, starts, fills, n_masked)

    @cached_property
    def has_numeric_fill(self) -> bool:
        return not np.isnan(self.fills).all()

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts, append=len(self.columns))

    def any(self, mask: Array) -> Array:
        """Reduce a (rows, columns) mask to (rows, groups)."""
        return np.asarray(np.logical_or.reduceat(mask, self.starts, axis=1))


@dataclass(frozen=True, eq=False)
class FingerprintTable:
    """Floats with a row for each sample. A large table is a scratch file, mapped only during each access."""

    storage: Array | Path

    @classmethod
    def allocate(cls, shape: tuple[int, int], memory: int, stack: ExitStack) -> FingerprintTable:
        """A table of zeros that takes at most an eighth of `memory`. Closing `stack` deletes any file."""
        if 8 * prod(shape) <= memory // 8:
            return cls(np.zeros(shape))
        path = stack.enter_context(scratch_folder()) / "fingerprints.npy"
        np.lib.format.open_memmap(path, "w+", np.float64, shape)
        return cls(path)

    def _array(self) -> Array:
        return np.lib.format.open_memmap(self.storage) if isinstance(self.storage, Path) else self.storage

    def __getitem__(self, rows: Index) -> Array:
        return np.array(self._array()[rows])

    def __setitem__(self, rows: Index, values: Array) -> None:
        self._array()[rows] = values


@dataclass(frozen=True, eq=False)
class Scan:
    """What one read of a source's samples found.

    Attributes
    ----------
    table
        For each sample, its norm, and then its fingerprint under each order of the features.
    flags
        For each sample, any of `GROUP_MISSING`, `GROUP_AT_FILL` and `HAS_GAPS`.
    last_written
        For each feature group, the last index of the growth axis at which it has data, or -1.
    fill_is_data
        Whether the fill value may also be data, as 0 is in rainfall.
    """

    table: FingerprintTable
    flags: Array
    last_written: Array
    fill_is_data: bool


@dataclass(frozen=True, eq=False)
class _PartialScan:
    """A `Scan` of some blocks. `blocks` has the rows of each, with their table entries and their flags."""

    blocks: list[tuple[Index, Array, Array]]
    last_written: Array
    fill_is_data: bool

    def merge(self, other: _PartialScan) -> _PartialScan:
        last_written = np.maximum(self.last_written, other.last_written)
        return _PartialScan(self.blocks + other.blocks, last_written, self.fill_is_data or other.fill_is_data)


def _scan_block(groups: FeatureGroups, vectors: list[Array], indices: Array, block: Block) -> _PartialScan:
    """Scan whole rows. `indices` has the index on the growth axis of each row of the pass."""
    values, flags, fill_is_data = block.values, np.zeros(len(block.values), np.uint8), False
    values = values if values.dtype.kind == "f" else values.astype(float)
    with np.errstate(all="ignore"):
        squares, finite = np.vecdot(values, values), values
        if not np.isfinite(squares).all():
            flags[np.count_nonzero(np.isnan(values), axis=1) > groups.n_masked] = HAS_GAPS
            finite = _zero_missing(values, np.isfinite(values), np.empty_like(values))
            squares = np.vecdot(finite, finite)
        if not (np.isfinite(squares) & (squares > 1e-30)).all():  # beyond the range of float32
            squares = np.vecdot(finite, finite, dtype=float)
    # Usually each group's first value shows that the group is there.
    written = present = ~np.isnan(values[:, groups.columns[groups.starts]])
    if groups.has_numeric_fill or not present.all():
        values = values.take(groups.columns, axis=1)
        written = present = groups.any(valid := ~np.isnan(values))
    if groups.has_numeric_fill:
        at_fill = values == groups.fills
        written = groups.any(valid & ~at_fill)
        fill_is_data = bool((written & groups.any(at_fill)).any())
    flags[~present.all(axis=1)] |= GROUP_MISSING
    flags[(present & ~written).any(axis=1)] |= GROUP_AT_FILL
    table = np.column_stack([np.sqrt(squares), *(row_fingerprints(finite, vector) for vector in vectors)])
    last_written = np.where(written, indices[block.rows, None], -1).max(axis=0)
    return _PartialScan([(block.rows, table, flags)], last_written, fill_is_data)


def _scan_sparse(
    groups: FeatureGroups, vectors: list[Array], indices: Array, block: SparseBlock
) -> Iterator[_PartialScan]:
    """Scan sparse rows. Those that may lack something are scanned as dense ones."""
    finite, others = (block.take(0, 0), block) if groups.has_numeric_fill else block.summed().split_finite()
    if finite.n_rows:
        values = finite.values
        squares = with_data(values, np.square(values.data, dtype=float)) @ np.ones(finite.width)
        table = np.column_stack([np.sqrt(squares), *(row_fingerprints(values, vector) for vector in vectors)])
        last_written = np.full(len(groups.starts), indices[finite.rows].max())
        yield _PartialScan([(finite.rows, table, np.zeros(finite.n_rows, np.uint8))], last_written, False)
    for dense in others.dense_blocks(_SCAN_VALUES):
        yield _scan_block(groups, vectors, indices, dense)


def _update_scan(
    groups: FeatureGroups,
    vectors: list[Array],
    indices: Array,
    state: _PartialScan | None,
    block: Block | SparseBlock,
) -> _PartialScan:
    scans = (
        _scan_sparse(groups, vectors, indices, block)
        if isinstance(block, SparseBlock)
        else (_scan_block(groups, vectors, indices, rows) for rows in block.split_rows(_SCAN_VALUES))
    )
    result = reduce(_PartialScan.merge, scans)
    return result if state is None else state.merge(result)


def _selections(keys: SampleKeys, wanted: Array) -> Iterator[tuple[Source, Array, Array]]:
    """Cover the wanted rows by sources of about a page each, with their rows and growth-axis indices."""
    shape, needed = keys.source.sample_shape or (1,), growth_axis_mask(keys, wanted)
    for page in pages(0, len(needed), max(1, PAGE * len(needed) // len(wanted))):
        if len(indices := np.flatnonzero(needed[page]) + page.start):
            grid = np.ix_(*(indices if axis == keys.axis else np.arange(n) for axis, n in enumerate(shape)))
            rows, source = np.ravel_multi_index(grid, shape), keys.source
            if len(indices) < len(needed):
                source = take_on_growth_axis(keys, source, indices)
            yield source, rows.ravel(), np.broadcast_to(grid[keys.axis], rows.shape).ravel()


def _scan(
    keys: SampleKeys,
    wanted: Array,
    groups: FeatureGroups,
    vectors: list[Array],
    executor: Executor,
    stack: ExitStack,
) -> Scan:
    table = FingerprintTable.allocate((len(wanted), 1 + len(vectors)), executor.resources.own_memory, stack)
    flags, last_written = np.zeros(len(wanted), np.uint8), np.full(len(groups.starts), -1)
    fill_is_data = bool((groups.sizes < _SMALL_GROUP).all())
    for source, rows, indices in _selections(keys, wanted):
        update = partial(_update_scan, groups, vectors, indices)
        # The blocks are as large as the budget allows, since thinner ones would decode chunks twice.
        found = reduce_rows(source, executor, "compare", update)
        assert found is not None
        block_rows, block_tables, block_flags = zip(*found.blocks, strict=True)
        rows = rows[np.concatenate([positions(index) for index in block_rows])]
        table[rows], flags[rows] = np.concatenate(block_tables), np.concatenate(block_flags)
        last_written = np.maximum(last_written, found.last_written)
        fill_is_data |= found.fill_is_data
    return Scan(table, flags, last_written, fill_is_data)


def _fill_values(source: Source, signatures: FileSignatures) -> Array | None:
    """For each column, the value that is read where nothing was written; None if there is no store."""
    fills = np.array([field.unwritten for field in source.fields])
    if not signatures.stores and np.isnan(fills).all():
        return None
    if signatures.stores and source.options.get("absent_chunks") != "fill":
        for chunks in list(signatures.stores.values())[-1]:
            fills[chunks.field] = chunks.fill
    return np.repeat(fills, [prod(source.feature_sizes(field).values()) for field in source.fields])


def scan_samples(
    keys: SampleKeys,
    signatures: FileSignatures,
    wanted: Array,
    vectors: list[Array],
    moments: FeatureMoments | None,
    executor: Executor,
    stack: ExitStack,
) -> Scan:
    """Read the wanted rows. `vectors` and `moments` are in the order of the source's columns.

    Only those features count towards a group in which a written sample differs from an unwritten one.
    """
    source, fills = keys.source, _fill_values(keys.source, signatures)
    if moments is not None:
        unmasked = ~np.isnan(moments.mean)
        useful = unmasked if fills is None else unmasked & ((moments.mean != fills) | (moments.variance > 0))
        groups = FeatureGroups.of(source, fills, useful if useful.any() else unmasked, int((~unmasked).sum()))
    else:
        groups = FeatureGroups.of(source, fills, np.ones(source.n_features, bool))
        # With no model yet, it takes a pass to learn which groups ever have values.
        if len(groups.starts) > 1:
            ever_written = _scan(keys, wanted, groups, [], executor, stack).last_written >= 0
            useful = np.repeat(ever_written, groups.sizes)[np.argsort(groups.columns)]
            groups = FeatureGroups.of(source, fills, useful | (not useful.any()))
    return _scan(keys, wanted, groups, vectors, executor, stack)


def _fit_would_accept(keys: SampleKeys, guarded: Source, index: int, executor: Executor) -> bool:
    """Whether a fit would take the fill values at this index of the growth axis for data."""
    step = take_on_growth_axis(keys, guarded, slice(index, index + 1))
    try:
        reduce_rows(step, executor, "compare", discard_block)
    except AbsentChunks:
        return False
    return True


def unwritten_rows(
    keys: SampleKeys, guarded: Source, signatures: FileSignatures, scan: Scan, executor: Executor
) -> Array:
    """Mask the samples that a writer has announced but not yet filled.

    `guarded` is the source as a fit reads it, which raises on absent chunks.
    """
    source, unwritten = keys.source, scan.flags & GROUP_MISSING > 0
    if (at_fill := scan.flags & GROUP_AT_FILL > 0).any():
        # If the fill value is also data, a group that holds nothing else counts once a later step is written.
        first, written = int(growth_axis_mask(keys, at_fill).argmax()), int(scan.last_written.min())
        if first < written and (scan.fill_is_data or _fit_would_accept(keys, guarded, first, executor)):
            keys.before_index(at_fill, written)[...] = False
        unwritten |= at_fill
    for part, region in zip(source.files, keys.parts, strict=False):
        last_row = unwritten[region.rows][-1:]
        last_row |= part.has_unterminated_line
        # A time that is announced but not written reads as the origin of the time axis.
        if keys.times is not None and part.path in signatures.stores and len(source.sample_dims) == 1:
            times = keys.times[region.rows]
            last_row |= len(times) > 2 and times[-1] < times[0] < times[1]
    return unwritten
