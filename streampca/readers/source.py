"""What every reader returns: unread arrays and their labels.

A source is a matrix. Its rows are the sample dimensions, flattened in C order. Its columns are the
fields in turn, each with its other dimensions flattened in C order as the field has them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

Kind: TypeAlias = Literal["path", "dataset", "dataarray", "dataframe", "dask", "array"]
Grain: TypeAlias = tuple[int | tuple[int, ...], ...]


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
    """

    name: str
    dims: tuple[str, ...]
    array: Any
    grain: Grain
    attrs: Mapping[str, Any] = field(default_factory=dict)
    packed: bool = False
    unwritten: float = np.nan

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.array.shape, strict=True))


@dataclass(frozen=True)
class Part:
    """One file or store, and the range `start:stop` of the first sample dimension that it supplies.

    Attributes:
        size: bytes in a file; bytes in the decoded variables of a Zarr store.
        stamp: changes when the file, or a store's array metadata, is written again.
    """

    path: str
    size: int
    stamp: str
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Source:
    """The variables to analyse.

    Attributes:
        labels: coordinates, grid mappings, bounds and cell measures; None for bare arrays.
        kind: what the caller gave, and so what results are returned as.
        paths: the files and stores behind the data, which no output may replace.
        options: the reader options that were not at their defaults. Never credentials.
        notes: counts for the report, such as absent chunks and repeated times.
        gap_hint: a sentence for the error about gaps, where the reader may have caused them.
        parts: for path inputs, each file or store in sample order.
        file_cache: the bytes of chunks that xarray may keep for each of `paths` that it has open.
    """

    fields: tuple[Field, ...]
    sample_dims: tuple[str, ...]
    labels: xr.Dataset | None
    kind: Kind
    paths: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    notes: Mapping[str, int] = field(default_factory=dict)
    gap_hint: str = ""
    parts: tuple[Part, ...] = ()
    file_cache: int = 0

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
        return all(getattr(each.array, "held", type(each.array) is np.ndarray) for each in self.fields)

    @cached_property
    def from_dask(self) -> bool:
        return any(is_dask(each.array) for each in self.fields)

    @cached_property
    def item_size(self) -> int:
        return max(int(each.array.dtype.itemsize) for each in self.fields)

    @cached_property
    def n_features(self) -> int:
        return sum(prod(self.feature_sizes(variable).values()) for variable in self.fields)
