"""Digests by which another process knows the same data, options and passes again."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import dask
import numpy as np

from streampca.block import Block
from streampca.errors import InputError
from streampca.graph import Executor, Load, cut, fold
from streampca.readers import Source
from streampca.readers.published import comes_from_open
from streampca.readers.stamps import stored_chunks
from streampca.typing import Array

_PROBES, _PROBED_VALUES = 4, 1024
_TILE_VALUES = 1 << 20


class Digest(pickle.Pickler):
    """Of any values, by content alone. Pickle only walks them: its bytes are hashed, and never kept.

    Attributes:
        arrays: the arrays met on the way.
    """

    def __init__(self, *values: Any) -> None:
        self.hash = hashlib.sha256()
        self.arrays: list[Array] = []
        super().__init__(SimpleNamespace(write=self.hash.update), 5)
        self.fast = True  # no memo, which would tell equal objects from identical ones
        self.dump(values)
        self.text = self.hash.hexdigest()[:32]

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, np.generic | float | int):
            return repr(value.item() if isinstance(value, np.generic) else value)
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            return None
        self.arrays.append(value)
        self.hash.update(value.ravel().view(np.uint8).data)
        return f"{value.dtype.str}{value.shape}"


def place(load: Any) -> Any:
    """Which part of the data a load makes."""
    if hasattr(load, "slices"):
        return repr((load.first_column, load.slices))
    numbers = [value for value in vars(load).values() if isinstance(value, int | str)]
    return numbers or [place(tile) for tile in load.tiles]


@dataclass(frozen=True, eq=False)
class _Probe:
    array: Any
    box: tuple[slice, ...]
    keys: tuple[Hashable, ...] = ()

    def __call__(self, *chunks: Array) -> Block:
        return Block.whole(self.array[self.box].reshape(1, -1))


def _probes(array: Any) -> Iterator[_Probe]:
    """Short runs of values along the diagonal."""
    for step in range(_PROBES):
        *outer, last = (step * size // _PROBES for size in array.shape)
        yield _Probe(array, (*(slice(at, at + 1) for at in outer), slice(last, last + _PROBED_VALUES)))


@dataclass(frozen=True)
class _Digests:
    texts: tuple[str, ...] = ()

    def merge(self, other: _Digests) -> _Digests:
        return _Digests(self.texts + other.texts)


def _digest(state: _Digests | None, block: Block) -> _Digests:
    texts = tuple(
        Digest(part.rows, part.columns, part.values).text for part in block.split_rows(_TILE_VALUES)
    )
    return (state or _Digests()).merge(_Digests(texts))


def _written(path: Path) -> list[tuple[int, int]]:
    """For a file or store that another library reads."""
    statuses = [file.stat() for file in sorted([path, *path.rglob("*")]) if file.is_file()]
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


def _dask_names(array: Any) -> tuple[str, ...]:
    if comes_from_open(array):
        raise InputError(
            "a fit that resumes could not know this data again, as it is computed from `streampca.open`: "
            "pass the path or the unchanged dataset, or open it with xarray"
        )
    return (array.name,) if dask.is_dask_collection(array) else ()


def data_identity(source: Source, executor: Executor) -> str:
    """Files go by their stamps and a few values, a Dask array by its name, the rest by every value."""
    stored = tuple(field for field in source.fields if not dask.is_dask_collection(field.array))
    stores = stored_chunks(source, source.sample_dims[0]).values()
    facts: list[Any] = [
        [(field.name, field.sizes, field.array.dtype.str, field.chunk_sizes) for field in source.fields],
        [_dask_names(field.array) for field in source.fields],
        (source.sample_dims, source.parts, sorted(source.options.items())),
        [chunks.stamps[-1] for store in stores for chunks in store],
        [] if source.parts else [_written(Path(path)) for path in source.paths if Path(path).exists()],
    ]
    loads: list[Load] = []
    for field in stored if source.n_samples else ():
        if source.paths and not source.in_memory:
            loads += _probes(field.array)
        else:
            strips = cut(replace(source, fields=(field,)), "rows", _TILE_VALUES, whole=False).strips
            loads += [tile for strip in strips for tile in strip.tiles]
    found = fold(loads, {}, _digest, replace(executor, lanes=1, progress=False), "identify")
    return Digest(facts, found and sorted(found.texts)).text
