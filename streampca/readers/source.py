"""What every reader returns: unread arrays and their labels.

A source is a matrix. Its rows are the sample dimensions, flattened in C order. Its columns are the
fields in turn, each with its other dimensions flattened in C order as the field has them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from streampca.readers.lazy import LazyArray, thread_map

if TYPE_CHECKING:
    import xarray as xr

Kind: TypeAlias = Literal["path", "dataset", "dataarray", "dataframe", "dask", "array"]
ChunkSizes: TypeAlias = tuple[int | tuple[int, ...], ...]


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__") and hasattr(data, "chunks")


@dataclass(frozen=True, eq=False)
class Field:
    """One variable.

    Attributes:
        array: a NumPy array, a Dask array of NumPy blocks, or a picklable, thread-safe object with
            `shape` and `dtype` that a tuple of slices turns into a NumPy array. Values are decoded,
            real and in native byte order, with NaN where missing.
        grain: the smallest box worth reading alone. For each axis, one length, or every length in turn.
        packed: whether the values were stored in 16 bits or fewer, so that float32 holds their anomalies.
        unwritten: for a Zarr store that xarray opened, the value that it shows where nothing was written.
        unguarded: for a Dask array that refuses unwritten values, the one that shows them.
        remote: whether another library reads it over a network.
    """

    name: str
    dims: tuple[str, ...]
    array: Any
    chunk_sizes: ChunkSizes
    attrs: Mapping[str, Any] = field(default_factory=dict)
    packed: bool = False
    unwritten: float = np.nan
    unguarded: Any = None
    remote: bool = False

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.array.shape, strict=True))


@dataclass(frozen=True)
class Part:
    """One file or store, and the range `start:stop` of the first sample dimension that it supplies.

    Attributes:
        size: bytes in a file; bytes in the decoded variables of a Zarr store.
        stamp: changes when the file, or a store's array metadata, is written again.
        ctime: on the local disk, changes even where a writer keeps the time of modification.
        open_line, cut_line: whether a last line that has no line end is among the samples, or was left out.
    """

    path: str
    size: int
    stamp: str
    start: int
    stop: int
    ctime: int = 0
    open_line: bool = False
    cut_line: bool = False


@dataclass(frozen=True, eq=False)
class Source:
    """The variables to analyse.

    Attributes:
        labels: coordinates, grid mappings, bounds and cell measures; None for bare arrays.
        kind: what the caller gave, and so what results are returned as.
        paths: the files and stores behind the data, which no output may replace.
        options: the reader options that were not at their defaults. Never credentials.
        notes: counts for the report, such as absent chunks and repeated times.
        parts: for path inputs, each file or store in sample order.
        file_cache: the bytes of chunks that xarray may keep for each of `paths` that it has open.
        backing: the files and stores found behind another library's arrays.
        codings: those that are applied inside Dask arrays.
        provenance: whether `paths` are "known" to be all that is read, are all that could be found
            ("partial"), or could not be looked for everywhere ("opaque").
    """

    fields: tuple[Field, ...]
    sample_dims: tuple[str, ...]
    labels: xr.Dataset | None
    kind: Kind
    paths: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    notes: Mapping[str, int] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()
    file_cache: int = 0
    backing: tuple[Any, ...] = ()
    codings: tuple[Any, ...] = ()
    provenance: Literal["known", "partial", "opaque"] = "known"

    @cached_property
    def arrays(self) -> list[LazyArray]:
        """Every lazy array that the fields are made from."""
        return [part for one in self.fields if isinstance(one.array, LazyArray) for part in one.array.walk()]

    @cached_property
    def inputs(self) -> list[Any]:
        """The files and Zarr arrays that are read."""
        return list(dict.fromkeys((*self.backing, *(one for array in self.arrays for one in array.inputs))))

    @property
    def all_paths(self) -> tuple[str, ...]:
        """With the files that those of `paths` point to."""
        return tuple(dict.fromkeys((*self.paths, *(item.name for item in self.inputs))))

    @property
    def held_arrays(self) -> list[Any]:
        """The caller's own arrays that the fields are, or are made from."""
        return [
            *(one.array for one in self.fields),
            *(getattr(array, "array", None) for array in self.arrays),
        ]

    @cached_property
    def watch(self) -> Callable[[], None]:
        """A function that raises once an input changes: a file since opening, a store since now."""
        size, remote = self.n_samples * self.n_features * self.item_size, any(i.remote for i in self.inputs)
        snapshots = thread_map(lambda item: item.snapshot(size), self.inputs, remote)

        def check_unchanged() -> None:
            thread_map(lambda snapshot: snapshot.check_unchanged(), snapshots, remote)

        return check_unchanged

    @property
    def gap_hint(self) -> str:
        """A sentence for the error about gaps, where the values that have been read show their cause."""
        codings = (*self.codings, *(array.coding for array in self.arrays if hasattr(array, "coding")))
        return next(filter(None, (coding.gap_hint for coding in codings)), "")

    @cached_property
    def local(self) -> bool:
        """Whether only this process can read the values."""
        return self.in_memory or not all(array.portable for array in self.arrays)

    @cached_property
    def sample_shape(self) -> tuple[int, ...]:
        sizes = self.fields[0].sizes
        return tuple(sizes[dim] for dim in self.sample_dims)

    @cached_property
    def n_samples(self) -> int:
        return prod(self.sample_shape)

    def feature_sizes(self, variable: Field) -> dict[str, int]:
        return {dim: size for dim, size in variable.sizes.items() if dim not in self.sample_dims}

    @cached_property
    def in_memory(self) -> bool:
        """Whether any box of the values is at hand in this process, with nothing to decode or compute."""
        return all(getattr(one.array, "held", type(one.array) is np.ndarray) for one in self.fields)

    @cached_property
    def from_dask(self) -> bool:
        return any(is_dask(one.array) for one in self.fields)

    @cached_property
    def item_size(self) -> int:
        return max(int(one.array.dtype.itemsize) for one in self.fields)

    @cached_property
    def n_features(self) -> int:
        return sum(prod(self.feature_sizes(variable).values()) for variable in self.fields)
