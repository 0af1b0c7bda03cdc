"""Digests by which another process knows the same data, options and passes again."""

from __future__ import annotations

import hashlib
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import dask
import numpy as np

from streampca.eigensystem import Array
from streampca.graph import Resources, cut, fold
from streampca.preprocess import Block, positions
from streampca.readers import Source
from streampca.readers.stamps import stored_chunks

_PROBED_TILES = 3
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


@dataclass(frozen=True)
class _Digests:
    texts: tuple[str, ...] = ()

    def merge(self, other: _Digests) -> _Digests:
        return _Digests(self.texts + other.texts)


def _digest(state: _Digests | None, block: Block) -> _Digests:
    corner = positions(block.rows)[:1], positions(block.columns)[:1]
    texts = tuple(Digest(corner, part.rows, part.values).text for part in block.tiles(_TILE_VALUES))
    return (state or _Digests()).merge(_Digests(texts))


def _written(path: Path) -> list[tuple[int, int]]:
    """For a file or store that another library reads."""
    statuses = [file.stat() for file in sorted([path, *path.rglob("*")]) if file.is_file()]
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


def data_identity(source: Source, resources: Resources) -> str:
    """Files go by their stamps and a few tiles, a Dask array by its name, the rest by every value."""
    stored = tuple(field for field in source.fields if not dask.is_dask_collection(field.array))
    facts = [
        [(field.name, field.sizes, field.array.dtype.str, field.grain) for field in source.fields],
        [field.array.name for field in source.fields if field not in stored],
        source.sample_dims,
        source.parts,
        sorted(source.options.items()),
        [
            chunks.stamps[-1]
            for store in stored_chunks(source, source.sample_dims[0]).values()
            for chunks in store
        ],
        [] if source.parts else [_written(Path(path)) for path in source.paths if Path(path).exists()],
    ]
    if stored and source.n_samples:
        strips = cut(replace(source, fields=stored), "rows", _TILE_VALUES, whole=False).strips
        tiles = [tile for strip in strips for tile in strip.tiles]
        if source.paths and not any(isinstance(field.array, np.ndarray) for field in stored):
            tiles = [
                tiles[number]
                for number in np.unique(np.linspace(0, len(tiles) - 1, _PROBED_TILES, dtype=int))
            ]
        found = fold(tiles, {}, _digest, replace(resources, lanes=1, progress=False), "identify")
        assert found is not None
        facts.append(sorted(found.texts))
    return Digest(facts).text
