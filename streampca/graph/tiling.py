"""Cutting a source into strips of whole rows or whole columns, along its stored chunks."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any, Literal, Protocol, TypeAlias

import dask
import numpy as np
from dask.task_spec import TaskRef

from streampca.block import Block, Index, positions
from streampca.readers import Field, Source
from streampca.typing import Array

Side: TypeAlias = Literal["rows", "columns"]
Box: TypeAlias = dict[str, slice]


class Load(Protocol):
    """Makes a block, given the results of the Dask keys that it needs."""

    @property
    def keys(self) -> Sequence[Hashable]: ...

    def __call__(self, *chunks: Array) -> Block: ...


def _futures(graph: Any) -> dict[Hashable, Any]:
    """The chunks that a cluster holds, which `dask.optimize` leaves out of a graph."""
    layers = (
        [part for part in graph.layers.values() if part.is_materialized()]
        if hasattr(graph, "layers")
        else [graph]
    )
    return {key: task for layer in layers for key, task in layer.items() if isinstance(task, TaskRef)}


class Variable:
    """A field's place in the matrix."""

    def __init__(self, source: Source, field: Field, first_column: int) -> None:
        self.array = field.array
        self.dims, self.remote = field.dims, field.remote or getattr(field.array, "remote", False)
        self.first_column = first_column
        self.sample_sizes = dict(zip(source.sample_dims, source.sample_shape, strict=True))
        self.feature_sizes = source.feature_sizes(field)
        self.axes = [field.dims.index(dim) for dim in (*self.sample_sizes, *self.feature_sizes)]
        self.chunk_sizes = dict(zip(field.dims, field.chunk_sizes, strict=True))
        self.lazy = not isinstance(self.array, np.ndarray) and dask.is_dask_collection(self.array)
        if self.lazy:
            self.futures = _futures(self.array.__dask_graph__())
            self.array = dask.optimize(self.array)[0]
            self.edges = [list(accumulate(lengths, initial=0)) for lengths in self.array.chunks]
            self.keys = self.array.__dask_keys__()


def variables(source: Source) -> list[Variable]:
    widths = [prod(source.feature_sizes(field).values()) for field in source.fields]
    return [
        Variable(source, *pair) for pair in zip(source.fields, accumulate(widths, initial=0), strict=False)
    ]


def _flat_index(box: Box, sizes: dict[str, int], offset: int = 0) -> Index:
    """Where a box lies once the dimensions are flattened: a slice if it is one run."""
    first, last, count = 0, 0, 1
    for dim, size in sizes.items():
        start, stop, _ = box.get(dim, slice(None)).indices(size)
        first, last, count = first * size + start, last * size + stop - 1, count * (stop - start)
    if last - first + 1 == count:
        return slice(offset + first, offset + last + 1)
    axes = np.ix_(*(np.arange(*box.get(dim, slice(None)).indices(size)) for dim, size in sizes.items()))
    return np.asarray(np.ravel_multi_index(axes, tuple(sizes.values())).ravel() + offset)


class Tile:
    """A box of one variable. It holds no Dask graph, so it is cheap to send to a worker."""

    def __init__(self, variable: Variable, box: Box) -> None:
        self.box, self.axes, self.first_column = box, variable.axes, variable.first_column
        self.sample_sizes, self.feature_sizes = variable.sample_sizes, variable.feature_sizes
        self.array, self.remote = None if variable.lazy else variable.array, variable.remote
        shape = variable.array.shape
        self.slices = tuple(
            box.get(dim, slice(0, size)) for dim, size in zip(variable.dims, shape, strict=True)
        )
        self.keys: list[Hashable] = []
        self.placements: list[tuple[tuple[slice, ...], tuple[slice, ...]]] = []
        if variable.lazy:
            self._find_chunks(variable)

    def _find_chunks(self, variable: Variable) -> None:
        overlaps = []
        for edges, wanted in zip(variable.edges, self.slices, strict=True):
            along = []
            for number in range(bisect_right(edges, wanted.start) - 1, bisect_left(edges, wanted.stop)):
                low, high = max(edges[number], wanted.start), min(edges[number + 1], wanted.stop)
                inside = slice(low - edges[number], high - edges[number])
                along.append((number, inside, slice(low - wanted.start, high - wanted.start)))
            overlaps.append(along)
        for overlap in product(*overlaps):
            numbers, insides, targets = zip(*overlap, strict=True)
            key = variable.keys
            for number in numbers:
                key = key[number]
            self.keys.append(key)
            self.placements.append((insides, targets))

    @property
    def rows(self) -> Index:
        return _flat_index(self.box, self.sample_sizes)

    def __call__(self, *chunks: Array) -> Block:
        if self.array is not None:
            values = self.array[self.slices]
        elif len(chunks) == 1:
            values = chunks[0][self.placements[0][0]]
        else:
            values = np.empty([part.stop - part.start for part in self.slices], np.result_type(*chunks[:8]))
            for chunk, (inside, target) in zip(chunks, self.placements, strict=True):
                values[target] = chunk[inside]
        values = np.asarray(values).transpose(self.axes)
        values = values.reshape(prod(values.shape[: len(self.sample_sizes)]), -1)
        return Block(values, self.rows, _flat_index(self.box, self.feature_sizes, self.first_column))


@dataclass(frozen=True, eq=False)
class Strip:
    """Whole rows or whole columns, in tiles. As a `Load`, it joins tiles that share their rows."""

    tiles: list[Tile]

    @property
    def keys(self) -> list[Hashable]:
        return [key for tile in self.tiles for key in tile.keys]

    @property
    def first_column(self) -> int:
        """That of the variable, for a strip of columns."""
        return self.tiles[0].first_column

    def __call__(self, *chunks: Array) -> Block:
        remaining = iter(chunks)
        blocks = [tile(*(next(remaining) for _ in tile.keys)) for tile in self.tiles]
        if len(blocks) == 1:
            return blocks[0]
        columns = np.concatenate([positions(block.columns) for block in blocks])
        return Block(np.concatenate([block.values for block in blocks], axis=1), blocks[0].rows, columns)


@dataclass(frozen=True, eq=False)
class Cut:
    """Strips, the Dask graph behind their keys, and for strips of rows their lengths along each dimension."""

    strips: list[Any]
    graph: dict[Hashable, Any]
    lengths: tuple[tuple[int, ...], ...] = ()


def whole_block(source: Source, limit: int) -> Block | None:
    """All of a source as one block, if it has at most `limit` values and needs no graph or reordering."""
    array, dims = source.fields[0].array, source.fields[0].dims
    if (
        len(source.fields) > 1
        or prod(array.shape) > limit
        or dims[: len(source.sample_dims)] != source.sample_dims
    ):
        return None
    if not isinstance(array, np.ndarray):
        if dask.is_dask_collection(array):
            return None
        array = array[tuple(slice(0, size) for size in array.shape)]
    return Block.whole(array.reshape(source.n_samples, -1))


@dataclass(frozen=True, eq=False)
class Held:
    """A block as a `Load`."""

    block: Block
    first_column: int = 0
    keys: tuple[Hashable, ...] = ()

    def __call__(self, *chunks: Array) -> Block:
        return self.block


def _longest(chunk_sizes: int | tuple[int, ...], size: int) -> int:
    return min(chunk_sizes, size) if isinstance(chunk_sizes, int) else max(chunk_sizes)


def _smallest_box(field: Field, dims: Sequence[str]) -> int:
    sizes = field.sizes
    return prod(_longest(field.chunk_sizes[field.dims.index(dim)], sizes[dim]) for dim in dims)


def smallest_strip(source: Source, side: Side | None) -> int:
    """The values in the smallest strip that reads no chunk twice; for no side, in the largest chunk."""
    if side == "rows":
        return max(_smallest_box(field, source.sample_dims) for field in source.fields) * source.n_features
    if side == "columns":
        widths = (_smallest_box(field, list(source.feature_sizes(field))) for field in source.fields)
        return max(widths) * source.n_samples
    return max(_smallest_box(field, field.dims) for field in source.fields)


def _runs(chunk_sizes: int | tuple[int, ...], size: int, limit: int, split: bool) -> list[slice]:
    """Consecutive chunks in runs of at most `limit`. A longer chunk stands alone, or is split."""
    if isinstance(chunk_sizes, int):
        edges = [*range(0, size, max(limit // chunk_sizes, 1) * chunk_sizes), size]
    else:
        edges, end = [0], 0
        for length in chunk_sizes:
            if length and end + length - edges[-1] > limit and end > edges[-1]:
                edges.append(end)
            end += length
        edges.append(size)
    if split:
        edges = [*(start for low, high in pairwise(edges) for start in range(low, high, limit)), size]
    return [slice(low, high) for low, high in pairwise(edges)]


def _grid(variable: Variable, sizes: dict[str, int], elements: int, split: bool = False) -> list[list[slice]]:
    """Runs along each dimension whose boxes hold about `elements`, growing the last dimension first."""
    least = [1 if split else _longest(variable.chunk_sizes[dim], size) for dim, size in sizes.items()]
    grid: list[list[slice]] = []
    for dim, size in reversed(sizes.items()):
        least.pop()
        runs = _runs(variable.chunk_sizes[dim], size, max(1, elements // prod(least)), split)
        elements //= max((run.stop - run.start for run in runs), default=1)
        grid.insert(0, runs)
    return grid


def _boxes(sizes: dict[str, int], grid: list[list[slice]]) -> list[Box]:
    return [dict(zip(sizes, runs, strict=True)) for runs in product(*grid)]


def _volume(grid: list[list[slice]]) -> int:
    return prod(max((run.stop - run.start for run in runs), default=1) for runs in grid)


def cut(source: Source, side: Side, elements: int, *, whole: bool = True, max_rows: int | None = None) -> Cut:
    """Strips of about `elements` values, or of one chunk's thickness where that is more.

    Args:
        whole: False cuts thick strips into tiles of about `elements` values too.
        max_rows: split strips of rows that are thicker than this, although a chunk is then read again.
    """
    parts = variables(source)
    graph: dict[Hashable, Any] = {}
    for variable in parts:
        if variable.lazy:
            graph.update(variable.array.__dask_graph__())
            graph.update(variable.futures)

    def tiles(variable: Variable, across: Box, along: dict[str, int], thickness: int) -> list[Tile]:
        boxes = [{}] if whole else _boxes(along, _grid(variable, along, elements // thickness))
        return [Tile(variable, across | box) for box in boxes]

    if side == "columns":
        strips = []
        for variable in parts:
            grid = _grid(variable, variable.feature_sizes, elements // source.n_samples)
            for box in _boxes(variable.feature_sizes, grid):
                strips.append(Strip(tiles(variable, box, variable.sample_sizes, _volume(grid))))
        return Cut(strips, graph)
    coarsest = parts[np.argmax([_smallest_box(field, source.sample_dims) for field in source.fields])]
    sizes = coarsest.sample_sizes
    rows = max(1, elements // source.n_features)
    grid = _grid(coarsest, sizes, rows if max_rows is None else min(rows, max_rows))
    if max_rows is not None and _volume(grid) > max_rows:
        grid = _grid(coarsest, sizes, max_rows, split=True)
    thickness = _volume(grid)
    strips = [
        Strip(
            [tile for variable in parts for tile in tiles(variable, box, variable.feature_sizes, thickness)]
        )
        for box in _boxes(sizes, grid)
    ]
    return Cut(strips, graph, tuple(tuple(run.stop - run.start for run in runs) for runs in grid))
