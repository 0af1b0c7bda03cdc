"""The cache in which a pass leaves what it has decoded, for the passes that follow."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any
from uuid import uuid4

import numpy as np
from dask.typing import Key

from streampca.block import Block
from streampca.engine.partition import Inputs, Partition, Read
from streampca.engine.spill import Spilled, SpillStore, scratch_space, spill_store
from streampca.engine.team import TILE_VALUES
from streampca.readers.lazy import new_buffer
from streampca.typing import Array

_caches: weakref.WeakValueDictionary[str, BlockCache] = weakref.WeakValueDictionary()
_caches_lock = Lock()


def _put_array(store: SpillStore, array: Array) -> tuple[Spilled, tuple[int, ...], np.dtype[Any]]:
    if store.folder is None or not array.size:
        store = SpillStore()  # a file cannot map an empty array
        return store.put([np.array(array, order="C")]), array.shape, array.dtype
    # A file takes the rows one run after another, so a tile as large as its panel is never copied whole.
    runs = Block.whole(array.reshape(len(array), -1)).split_rows(2 * TILE_VALUES)
    return store.put(_contiguous(run.values) for run in runs), array.shape, array.dtype


def _contiguous(values: Array) -> Array:
    if values.flags.c_contiguous:
        return values
    copy = new_buffer(values.shape, values.dtype, temporary=True)
    copy[...] = values
    return copy


class BlockCache:
    """Holds arrays under a key, in memory or in scratch files, until its room is used up.

    Nothing is ever evicted, as each pass visits every block once. Whatever it lacks is read again.

    Its entries are never pickled. In another process it stands for that process's own cache of the same name,
    which lasts for as long as anything there refers to it.
    """

    def __init__(self, room: int, *, on_disk: bool = False, name: str | None = None) -> None:
        self._room, self._on_disk, self._name = room, on_disk, name or uuid4().hex
        self._used, self._clearings, self._lock, self._files = 0, 0, Lock(), ExitStack()
        self._store: SpillStore | None = None
        self._entries: dict[object, tuple[Any, list[tuple[Spilled, tuple[int, ...], np.dtype[Any]]]]] = {}
        _caches[self._name] = self
        weakref.finalize(self, self._files.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._in_this_process, (self._room, self._on_disk, self._name, self._clearings)

    @classmethod
    def _in_this_process(cls, room: int, on_disk: bool, name: str, clearings: int) -> BlockCache:
        with _caches_lock:
            cache = _caches.get(name) or cls(room, on_disk=on_disk, name=name)
            while cache._clearings < clearings:
                cache.clear()
        return cache

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def put(self, key: object, label: Any, arrays: Sequence[Array], each: Callable[..., Any] = map) -> None:
        """Keep a `label` and copies of the arrays, if there is room. `each` maps over the arrays."""
        size = sum(array.nbytes for array in arrays)
        try:
            with self._lock:
                if self._store is None and self._on_disk:
                    self._room = min(self._room, int(0.9 * scratch_space()))
                if self._used + size > self._room:
                    return
                self._store = self._store or self._files.enter_context(spill_store(on_disk=self._on_disk))
                self._used += size
            self._entries[key] = label, list(each(partial(_put_array, self._store), arrays))
        except OSError:  # the disk is full, or cannot be written to
            self._room = 0

    def get(self, key: object) -> tuple[Any, list[Array]]:
        """Return the label and the arrays, which the caller must not change."""
        label, parts = self._entries[key]
        return label, [np.asarray(spilled.view(0, shape, dtype)) for spilled, shape, dtype in parts]

    def clear(self) -> None:
        """Give up every entry, and remove any files. Other processes do so when they next receive it."""
        self._entries, self._used, self._store, self._clearings = {}, 0, None, self._clearings + 1
        self._files.close()

    def through(self, partition: Partition) -> Partition:
        """Return a partition whose blocks come from the cache if they are there, and else go into it."""
        return partition.select(
            _CachedRead(read, self, () if read in self else read.keys) for read in partition.reads
        )


@dataclass(frozen=True, eq=False)
class _CachedRead:
    read: Read
    cache: BlockCache
    keys: Sequence[Key]

    @property
    def place(self) -> object:
        return self.read.place

    @property
    def first_column(self) -> int:
        return self.read.first_column

    def __call__(self, inputs: Inputs, *chunks: Array) -> Block:
        if self.read in self.cache:
            position, (values,) = self.cache.get(self.read)
            return Block(values, *position)
        block = self.read(inputs, *chunks)
        self.cache.put(self.read, (block.rows, block.columns), [block.values])
        return block
