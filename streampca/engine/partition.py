"""Cutting a source into blocks of whole rows or whole columns, along the edges of its stored chunks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any, Literal, Protocol, TypeAlias

import dask
import dask.core
import numpy as np
from dask.task_spec import Alias, TaskRef
from dask.typing import Key

from streampca.block import Block, Index, positions
from streampca.readers import Field, Source
from streampca.readers.lazy import edge_overlaps
from streampca.typing import Array

Axis: TypeAlias = Literal["rows", "columns"]
Graph: TypeAlias = dict[Any, Any]
# What the reads of a partition read from. It may describe thousands of files, so it goes to a worker once.
Inputs: TypeAlias = Mapping[Any, Any]
_Extent: TypeAlias = dict[str, slice]


class Read(Protocol):
    """A task that makes one block."""

    @property
    def keys(self) -> Sequence[Key]:
        """The Dask chunks that it needs."""

    @property
    def place(self) -> object:
        """Plain values that tell it from the other reads of a partition, in any process."""

    @property
    def first_column(self) -> int:
        """The first column of the variable that it starts in."""

    def __call__(self, inputs: Inputs, *chunks: Array) -> Block:
        """Make the block, given the partition's inputs and the chunks of `keys`."""


class RowsRead(Read, Protocol):
    """A read that knows its rows."""

    @property
    def rows(self) -> Index:
        """Where they lie in the whole matrix."""

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where they lie in their variable."""


@dataclass(frozen=True, eq=False)
class Partition:
    """A source as a list of blocks that are yet to be read.

    Attributes
    ----------
    reads : sequence of Read
        One for each block.
    inputs : mapping
        The arrays that they read from.
    graph : dict
        The Dask graph behind their `keys`. It is empty unless the source is a Dask array.
    over_network : bool
        Whether reading waits on a network, so that it pays to read ahead.
    """

    reads: Sequence[Read]
    inputs: Inputs = field(default_factory=dict)
    graph: Graph = field(default_factory=dict)
    over_network: bool = False

    def select(self, reads: Iterable[Read]) -> Partition:
        """Return a partition of only these reads."""
        return replace(self, reads=list(reads))


def optimized_graph(array: Any) -> tuple[Any, Graph]:
    """Optimize a Dask array. Its graph keeps the chunks that a cluster holds, which Dask leaves out."""
    layers = [graph := array.__dask_graph__()]
    if hasattr(graph, "layers"):
        layers = [layer for layer in graph.layers.values() if layer.is_materialized()]
    futures = {key: task for layer in layers for key, task in layer.items() if isinstance(task, TaskRef)}
    optimized = dask.optimize(array)[0]
    return optimized, {**optimized.__dask_graph__(), **futures}


def merged_graph(arrays: Iterable[Any]) -> Graph:
    """The tasks of several Dask arrays. They are left unfused, as fusing would copy those that they share."""
    return {key: task for array in arrays for key, task in array.__dask_graph__().items()}


class _Variable:
    """A field, and its place among the columns of the matrix."""

    def __init__(self, source: Source, field: Field, first_column: int) -> None:
        array: Any = field.array
        self.array, self.dims, self.first_column = array, field.dims, first_column
        self.sample_sizes = dict(zip(source.sample_dims, source.sample_shape, strict=True))
        self.feature_sizes = source.feature_sizes(field)
        self.axes = [field.dims.index(dim) for dim in (*self.sample_sizes, *self.feature_sizes)]
        self.chunk_sizes = dict(zip(field.dims, field.chunk_sizes, strict=True))
        self.is_dask = not isinstance(self.array, np.ndarray) and dask.is_dask_collection(self.array)
        self.graph: Graph = {}
        if self.is_dask:
            optimized, self.graph = optimized_graph(array)
            self.edges = [list(accumulate(lengths, initial=0)) for lengths in optimized.chunks]
            self.keys = optimized.__dask_keys__()


def _flat_index(extent: _Extent, sizes: dict[str, int], offset: int = 0) -> Index:
    """Find where an extent lies once the dimensions are flattened: a slice, if it is one run."""
    first, last, count = 0, 0, 1
    for dim, size in sizes.items():
        start, stop, _ = extent.get(dim, slice(None)).indices(size)
        first, last, count = first * size + start, last * size + stop - 1, count * (stop - start)
    if last - first + 1 == count:
        return slice(offset + first, offset + last + 1)
    axes = np.ix_(*(np.arange(*extent.get(dim, slice(None)).indices(size)) for dim, size in sizes.items()))
    return np.asarray(np.ravel_multi_index(axes, tuple(sizes.values())).ravel() + offset)


class RegionRead:
    """Reads a rectangular region of one variable. It holds no array, so it is cheap to send to a worker."""

    def __init__(self, variable: _Variable, extent: _Extent) -> None:
        self.extent, self.axes, self.first_column = extent, variable.axes, variable.first_column
        self.sample_sizes, self.feature_sizes = variable.sample_sizes, variable.feature_sizes
        sizes = zip(variable.dims, variable.array.shape, strict=True)
        self.slices = tuple(extent.get(dim, slice(0, size)) for dim, size in sizes)
        self.keys: list[Key] = []
        # For each of those chunks: the part of it that is wanted, and where that goes in the region.
        self.overlaps: list[tuple[tuple[slice, ...], tuple[slice, ...]]] = []
        if variable.is_dask:
            self._find_chunks(variable)

    def _find_chunks(self, variable: _Variable) -> None:
        for overlap in product(*map(edge_overlaps, self.slices, variable.edges)):
            numbers, insides, targets = zip(*overlap, strict=True)
            key = variable.keys
            for number in numbers:
                key = key[number]
            self.keys.append(key)
            self.overlaps.append((insides, targets))

    @property
    def rows(self) -> Index:
        return _flat_index(self.extent, self.sample_sizes)

    @property
    def place(self) -> object:
        return repr((self.first_column, self.slices))

    def __call__(self, inputs: Inputs, *chunks: Array) -> Block:
        if not chunks:
            values = inputs[self.first_column][self.slices]
        elif len(chunks) == 1:
            values = chunks[0][self.overlaps[0][0]]
        else:
            values = np.empty([part.stop - part.start for part in self.slices], np.result_type(*chunks[:8]))
            for chunk, (inside, target) in zip(chunks, self.overlaps, strict=True):
                values[target] = chunk[inside]
        values = np.asarray(values).transpose(self.axes)
        values = values.reshape(prod(values.shape[: len(self.sample_sizes)]), -1)
        return Block(values, self.rows, _flat_index(self.extent, self.feature_sizes, self.first_column))


@dataclass(frozen=True, eq=False)
class JoinedRead:
    """Reads regions that share their rows, and sets them side by side."""

    regions: Sequence[RowsRead]

    @property
    def keys(self) -> list[Key]:
        return [key for region in self.regions for key in region.keys]

    @property
    def place(self) -> object:
        return [region.place for region in self.regions]

    @property
    def first_column(self) -> int:
        return self.regions[0].first_column

    def __call__(self, inputs: Inputs, *chunks: Array) -> Block:
        remaining = iter(chunks)
        blocks = [region(inputs, *(next(remaining) for _ in region.keys)) for region in self.regions]
        if len(blocks) == 1:
            return blocks[0]
        columns = np.concatenate([positions(block.columns) for block in blocks])
        return Block(np.concatenate([block.values for block in blocks], axis=1), blocks[0].rows, columns)


@dataclass(frozen=True, eq=False)
class Tiling:
    """A source cut into regions, in groups that each make up some whole rows or whole columns.

    Attributes
    ----------
    groups : list of list of Read
        The regions of each run of rows or columns.
    empty : Partition
        The inputs and the graph that they need, with no reads.
    lengths : tuple of tuple of int
        For rows, the lengths of the runs along each sample dimension, as Dask's `chunks` give them.
    """

    groups: Sequence[Sequence[RowsRead]]
    empty: Partition
    lengths: tuple[tuple[int, ...], ...] = ()

    def joined(self, rows: Array | None = None) -> Partition:
        """Return a block for each group, or for each that holds one of the `rows` that are marked."""
        groups = (group for group in self.groups if rows is None or rows[group[0].rows].any())
        return self.empty.select(map(JoinedRead, groups))

    def regions(self, rows: Array | None = None) -> Partition:
        """Return a block for each region, or for each that holds one of the `rows` that are marked."""
        groups = (group for group in self.groups if rows is None or rows[group[0].rows].any())
        return self.empty.select(region for group in groups for region in group)


def whole_block(source: Source, limit: int) -> Block | None:
    """Read all of a source as one block, if it has at most `limit` values and needs no graph or transpose."""
    array, dims = source.fields[0].array, source.fields[0].dims
    if (
        len(source.fields) > 1
        or prod(array.shape) * source.read_ratio > limit
        or dims[: len(source.sample_dims)] != source.sample_dims
    ):
        return None
    if not isinstance(array, np.ndarray):
        if dask.is_dask_collection(array):
            return None
        array = array[tuple(slice(0, size) for size in array.shape)]
    return Block.whole(array.reshape(source.n_samples, -1))


def over_network(source: Source) -> bool:
    """Return whether reading the source waits on a network."""
    return any(field.remote or getattr(field.array, "remote", False) for field in source.fields)


def _longest(chunk_sizes: int | tuple[int, ...], size: int) -> int:
    return min(chunk_sizes, size) if isinstance(chunk_sizes, int) else max(chunk_sizes)


def _chunk_volume(field: Field, dims: Iterable[str]) -> int:
    sizes = field.sizes
    return prod(_longest(field.chunk_sizes[field.dims.index(dim)], sizes[dim]) for dim in dims)


def smallest_block(source: Source, axis: Axis | None) -> int:
    """Count the values in the smallest block that cuts no chunk, and holds whole lines along `axis`."""
    if axis == "rows":
        return max(_chunk_volume(field, source.sample_dims) for field in source.fields) * source.n_features
    if axis == "columns":
        widths = (_chunk_volume(field, source.feature_sizes(field)) for field in source.fields)
        return max(widths) * source.n_samples
    return max(_chunk_volume(field, field.dims) for field in source.fields)


def _runs(chunk_sizes: int | tuple[int, ...], size: int, limit: int, split: bool) -> list[slice]:
    """Join consecutive chunks into runs of at most `limit`. A longer chunk stands alone, or is `split`."""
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


def _grid(variable: _Variable, sizes: dict[str, int], volume: int, split: bool = False) -> list[list[slice]]:
    """Cut each dimension into runs whose products hold about `volume`, growing the last dimension first."""
    least = [1 if split else _longest(variable.chunk_sizes[dim], size) for dim, size in sizes.items()]
    grid: list[list[slice]] = []
    for dim, size in reversed(sizes.items()):
        least.pop()
        runs = _runs(variable.chunk_sizes[dim], size, max(1, volume // prod(least)), split)
        volume //= max((run.stop - run.start for run in runs), default=1)
        grid.insert(0, runs)
    return grid


def _extents(sizes: dict[str, int], grid: list[list[slice]]) -> list[_Extent]:
    return [dict(zip(sizes, runs, strict=True)) for runs in product(*grid)]


def _volume(grid: list[list[slice]]) -> int:
    return prod(max((run.stop - run.start for run in runs), default=1) for runs in grid)


def tiling(
    source: Source, axis: Axis, size: int, *, whole: bool = True, max_rows: int | None = None
) -> Tiling:
    """Cut a source into runs of rows or columns that hold about `size` values, or are one chunk thick.

    Parameters
    ----------
    source : Source
        The data, which is not read.
    axis : {"rows", "columns"}
        What the runs are of.
    size : int
        The values wanted in a block.
    whole : bool
        False cuts each run across too, into regions of about `size` values.
    max_rows : int, optional
        Split any run of rows that is longer, although its chunks are then read more than once.
    """
    widths = [prod(source.feature_sizes(field).values()) for field in source.fields]
    starts = accumulate(widths, initial=0)
    variables = [_Variable(source, *pair) for pair in zip(source.fields, starts, strict=False)]
    empty = Partition(
        [],
        {variable.first_column: variable.array for variable in variables if not variable.is_dask},
        {key: task for variable in variables for key, task in variable.graph.items()},
        over_network(source),
    )

    def regions(variable: _Variable, run: _Extent, across: dict[str, int], length: int) -> list[RegionRead]:
        extents = [{}] if whole else _extents(across, _grid(variable, across, size // length))
        return [RegionRead(variable, run | extent) for extent in extents]

    if axis == "columns":
        groups = []
        for variable in variables:
            grid = _grid(variable, variable.feature_sizes, size // source.n_samples)
            for run in _extents(variable.feature_sizes, grid):
                groups.append(regions(variable, run, variable.sample_sizes, _volume(grid)))
        return Tiling(groups, empty)

    thicknesses = [_chunk_volume(field, source.sample_dims) for field in source.fields]
    thickest = variables[thicknesses.index(max(thicknesses))]
    sizes, rows = thickest.sample_sizes, max(1, size // source.n_features)
    grid = _grid(thickest, sizes, rows if max_rows is None else min(rows, max_rows))
    if max_rows is not None and _volume(grid) > max_rows:
        grid = _grid(thickest, sizes, max_rows, split=True)
    length = _volume(grid)
    groups = [
        [
            region
            for variable in variables
            for region in regions(variable, run, variable.feature_sizes, length)
        ]
        for run in _extents(sizes, grid)
    ]
    return Tiling(groups, empty, tuple(tuple(run.stop - run.start for run in runs) for runs in grid))


@dataclass(frozen=True, eq=False)
class _InlinedRead:
    """A read that computes its own Dask chunks, from `tasks` and from the `constants` among the inputs."""

    read: Read
    tasks: Graph
    constants: list[Key]
    keys: tuple[Key, ...] = ()

    @property
    def place(self) -> object:
        return self.read.place

    @property
    def first_column(self) -> int:
        return self.read.first_column

    def __call__(self, inputs: Inputs, *chunks: Array) -> Block:
        graph = self.tasks | {key: inputs["constant", key] for key in self.constants}
        return self.read(inputs, *dask.core.get(graph, list(self.read.keys)))


def inlined(partition: Partition) -> Partition:
    """Move each block's Dask tasks into its read, so that one task can reduce many blocks to one state.

    The partition is returned as it is if a task serves two blocks, or a cluster holds a chunk.
    """
    graph = partition.graph
    first_user: dict[Key, int] = {}
    constants: set[Key] = set()
    subgraphs = []
    for number, read in enumerate(partition.reads):
        tasks, pending = {}, list(read.keys)
        while pending:
            if (key := pending.pop()) in tasks:
                continue
            task = graph.get(key)
            if task is None or isinstance(task, TaskRef) or (isinstance(task, Alias) and task.target == key):
                return partition
            needs = dask.core.get_dependencies(graph, None, task, True)
            if first_user.setdefault(key, number) != number:
                if needs or dask.core.istask(task):
                    return partition
                constants.add(key)  # such as the array that is being sliced
            tasks[key] = task
            pending += needs
        subgraphs.append(tasks)
    reads = [
        _InlinedRead(
            read,
            {key: task for key, task in tasks.items() if key not in constants},
            [key for key in tasks if key in constants],
        )
        for read, tasks in zip(partition.reads, subgraphs, strict=True)
    ]
    inputs = {**partition.inputs, **{("constant", key): graph[key] for key in constants}}
    return Partition(reads, inputs, {}, partition.over_network)
