"""Rechunking: making blocks of whole rows or whole columns from chunks that lie the other way.

On one machine, each chunk is cut into pieces that go into a `SpillStore`, from which the new blocks are put
together. On a cluster, Dask's peer-to-peer shuffle does the same through the workers' disks.
"""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from math import ceil, inf
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

import dask
import numpy as np
from dask.typing import Key
from dask.utils import format_bytes

from streampca.block import Block, Index, positions
from streampca.engine.partition import Axis, Inputs, Partition, Tiling, smallest_block, tiling
from streampca.engine.reduction import Reduction
from streampca.engine.resources import Resources
from streampca.engine.spill import (
    Spilled,
    SpillStore,
    read_spilled,
    scratch_folder,
    scratch_root,
    scratch_space,
)
from streampca.errors import InputError
from streampca.preprocess.missing import empty_columns
from streampca.readers import Field, Source
from streampca.typing import Array

_LINES_A_BYTE = 8  # the new blocks are a multiple of this thick, so that their masks are whole bytes


@dataclass(frozen=True, eq=False)
class _SpilledRegion:
    """A region of the source, cut into one piece for each new block. Lines that are all NaN are left out.

    Attributes
    ----------
    lines : slice or ndarray
        The rows or columns that the new blocks hold whole, and that this region has a part of.
    span : slice or ndarray
        Which part of those lines it has.
    length : int
        The length of that part.
    dtype : dtype
        That of the values.
    present : bytes
        A bit for each line, set if it has values.
    pieces : Spilled
        Each with shape (length, lines that are present).
    """

    lines: Index
    span: Index
    length: int
    dtype: np.dtype[Any]
    present: bytes
    pieces: Spilled


def _spill_region(
    axis: Axis, thickness: int, store: SpillStore, regions: list[_SpilledRegion], block: Block
) -> list[_SpilledRegion]:
    values, span, lines = block.values, block.rows, block.columns
    if axis == "rows":
        values, span, lines = values.T, lines, span
    present = ~empty_columns(values)
    kept = np.flatnonzero(present)
    edges = np.searchsorted(kept, np.arange(0, len(present) + thickness, thickness))

    def pieces() -> Iterator[Array]:
        for number, (low, high) in enumerate(pairwise(edges)):
            part = values[:, number * thickness : (number + 1) * thickness]
            if high - low == part.shape[1]:
                yield np.array(part, order="C")
            elif values.flags.c_contiguous:  # `take` would first copy any other array whole
                yield values.take(kept[low:high], axis=1, mode="wrap")
            else:
                yield part.take(kept[low:high] - number * thickness, axis=1, mode="wrap")

    bits = np.packbits(present).tobytes()
    regions.append(_SpilledRegion(lines, span, len(values), values.dtype, bits, store.put(pieces())))
    return regions


@dataclass(frozen=True, eq=False)
class _SpilledRead:
    """Puts a new block together from piece `number` of each region that shares its lines."""

    axis: Axis
    regions: list[_SpilledRegion]
    span: Array
    lines: Array
    number: int
    thickness: int
    first_column: int
    keys: tuple[Key, ...] = ()

    @property
    def place(self) -> object:
        return self.axis, int(self.lines[0]), self.number, self.thickness

    def __call__(self, inputs: Inputs, *chunks: Array) -> Block:
        first = self.number * self.thickness
        mask_bytes = slice(first // _LINES_A_BYTE, (first + self.thickness) // _LINES_A_BYTE)
        packed = [region.present[mask_bytes] for region in self.regions]
        masks = {bits: np.unpackbits(np.frombuffer(bits, np.uint8)).view(bool) for bits in set(packed)}
        union = np.logical_or.reduce(list(masks.values()))
        dtype = np.result_type(*{region.dtype for region in self.regions})
        values = np.empty((len(self.span), np.count_nonzero(union)), dtype)
        ends = accumulate(region.length for region in self.regions)
        direct = []
        for region, bits, end in zip(self.regions, packed, ends, strict=True):
            target = values[end - region.length : end]
            if len(masks) == 1 and region.dtype == dtype:
                direct.append((region.pieces, self.number, target))
                continue
            piece = region.pieces.load(self.number, (region.length, int(masks[bits].sum())), region.dtype)
            if piece.shape != target.shape:
                target.fill(np.nan)
            target[:, masks[bits][union]] = piece
        read_spilled(sorted(direct, key=lambda request: str(request[0].path)))
        lines, span = self.lines[first + np.flatnonzero(union)], self.span
        if (np.diff(span) < 0).any():
            order = np.argsort(span)
            values, span = values[order], span[order]
        return Block(values.T, lines, span) if self.axis == "rows" else Block(values, span, lines)


def _first(index: Index) -> int:
    return int(index.start if isinstance(index, slice) else index[0])


def spilled(
    source: Source,
    axis: Axis,
    size: int,
    store: SpillStore,
    reduce: Callable[[Reduction[Any], Partition], Any],
) -> Partition:
    """Read the source once into `store`, and return blocks of about `size` values read from there."""
    stored = tiling(source, axis, ceil(size / source.read_ratio), whole=False)
    length = source.n_features if axis == "rows" else source.n_samples
    thickness = max(1, size // length // _LINES_A_BYTE) * _LINES_A_BYTE
    spill = Reduction("read", partial(_spill_region, axis, thickness, store), operator.add, list)
    regions = sorted(
        reduce(spill, stored.regions()), key=lambda part: (_first(part.lines), _first(part.span))
    )
    groups = (list(group) for _, group in groupby(regions, lambda region: _first(region.lines)))
    reads = []
    for original, group in zip(stored.groups, groups, strict=True):
        span, lines = np.concatenate([positions(region.span) for region in group]), positions(group[0].lines)
        reads += [
            _SpilledRead(axis, group, span, lines, number, thickness, original[0].first_column)
            for number in range(ceil(len(lines) / thickness))
        ]
    return Partition(reads)


def _dask_chunks(cut: Tiling) -> list[tuple[tuple[int, ...], ...]]:
    """Describe each variable's regions as Dask's `chunks`."""
    regions = sorted((region for group in cut.groups for region in group), key=lambda part: part.first_column)
    return [
        tuple(
            tuple(np.diff([0, *sorted({part.stop for part in along})]).tolist())
            for along in zip(*(region.slices for region in group), strict=True)
        )
        for _, group in groupby(regions, lambda region: region.first_column)
    ]


def shuffled(source: Source, axis: Axis, size: int) -> Partition:
    """Return blocks of about `size` values, for which each pass reads the source once and shuffles it."""
    import dask.array

    stored = tiling(source, "rows" if axis == "columns" else "columns", size, whole=False)
    unchunked = tuple(replace(field, chunk_sizes=(1,) * len(field.dims)) for field in source.fields)
    wanted = _dask_chunks(tiling(replace(source, fields=unchunked), axis, size))
    fields = []
    for field, before, after in zip(source.fields, _dask_chunks(stored), wanted, strict=True):
        array: Any = field.array
        if not dask.is_dask_collection(array):
            meta = np.empty((0,) * len(field.dims), array.dtype)
            array = dask.array.from_array(array, before, name=f"read-{uuid4().hex}", fancy=False, meta=meta)
        # Without a limit, Dask first joins the chunks into much larger ones.
        array = array.rechunk(after, block_size_limit=size * array.dtype.itemsize, method="p2p")
        fields.append(replace(field, array=array, chunk_sizes=after))
    return tiling(replace(source, fields=tuple(fields)), axis, size).joined()


class _OwnedStore:
    """A store on disk that lasts as long as this object, as a lazy result has no end to clean up at."""

    def __init__(self, root: Path) -> None:
        stack = ExitStack()
        self.store = SpillStore(stack.enter_context(scratch_folder(root)))
        weakref.finalize(self, stack.close)


# Chunks share a store, since each folder keeps a lock file open.
_owned_stores: weakref.WeakValueDictionary[tuple[Path, int], _OwnedStore] = weakref.WeakValueDictionary()


class _SpilledChunk:
    """A Dask chunk in a scratch file, which lasts as long as Dask keeps this object."""

    def __init__(self, chunk: Array, root: Path) -> None:
        key = root, os.getpid()  # a forked process must not use a folder that its parent will remove
        self.owner = _owned_stores[key] = _owned_stores.get(key) or _OwnedStore(root)
        self.shape, self.dtype = chunk.shape, chunk.dtype
        self.spilled = self.owner.store.put([np.ascontiguousarray(chunk)], f"{uuid4().hex}.chunk")
        assert self.spilled.path is not None
        weakref.finalize(self, self.spilled.path.unlink, missing_ok=True)

    def __getitem__(self, region: Any) -> Array:
        return np.array(self.spilled.view(0, self.shape, self.dtype)[region])

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[...],)  # another process may not see the file


def _spill_chunks(field: Field) -> Field:
    array: Any = field.array
    meta = np.empty((0,) * array.ndim, array.dtype)
    name = f"spill-{uuid4().hex}"
    return replace(field, array=array.map_blocks(_SpilledChunk, scratch_root(), name=name, meta=meta))


def _split_chunks(field: Field, lengths: dict[str, tuple[int, ...]]) -> Field:
    """Split chunks on a cluster, whose workers spill the pieces by Dask's own limits."""
    wanted = {field.dims.index(dim): along for dim, along in lengths.items()}
    array = cast("dask.array.Array", field.array).rechunk(wanted, threshold=inf, method="tasks")
    return replace(field, array=array, chunk_sizes=array.chunks)


def lazily_rechunked(source: Source, lengths: tuple[tuple[int, ...], ...], resources: Resources) -> Source:
    """Keep a lazy result from holding at once all the Dask chunks behind blocks of rows of these `lengths`.

    The source is returned as it is unless those chunks would crowd the budget.
    """
    if not source.from_dask:
        return source
    chunked = replace(source, fields=tuple(f for f in source.fields if dask.is_dask_collection(f.array)))
    thick = smallest_block(chunked, "rows")
    held = chunked.item_size * min(resources.cores * thick, chunked.n_samples * chunked.n_features)
    if 2 * held <= resources.memory or thick <= resources.cores * smallest_block(chunked, None):
        return source
    if not resources.remote and held > scratch_space():
        raise InputError(
            f"whole samples from these Dask chunks take {format_bytes(held)}, which neither the budget nor "
            f"scratch holds: set memory='{ceil(2 * held / 1e6)}MB', chunk along the samples, or point Dask's "
            "temporary-directory at a disk with room"
        )
    along = dict(zip(source.sample_dims, lengths, strict=True))
    rechunk = partial(_split_chunks, lengths=along) if resources.remote else _spill_chunks
    fields = (rechunk(field) if dask.is_dask_collection(field.array) else field for field in source.fields)
    return replace(source, fields=tuple(fields))
