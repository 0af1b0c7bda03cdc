"""The cache in which a pass leaves what it has decoded, for the passes that follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
from dask.typing import Key

from streampca.block import Block
from streampca.engine.partition import Inputs, Partition, Read
from streampca.engine.spill import Spilled, SpillStore, spill_store
from streampca.typing import Array


class BlockCache:
    """Holds arrays under a key, in memory or in scratch files, until its room is used up.

    Nothing is ever evicted, as each pass visits every block once. Whatever it lacks is read again.
    """

    def __init__(self, room: int, store: SpillStore | None = None) -> None:
        self._store, self._room, self._used, self._lock = store or SpillStore(), room, 0, Lock()
        self._entries: dict[object, tuple[Any, list[tuple[Spilled, tuple[int, ...], np.dtype[Any]]]]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def put(self, key: object, label: Any, arrays: Sequence[Array], each: Callable[..., Any] = map) -> None:
        """Keep a `label` and copies of the arrays, if there is room. `each` maps over the arrays."""
        size = sum(array.nbytes for array in arrays)
        with self._lock:
            if self._used + size > self._room:
                return
            self._used += size
        try:
            self._entries[key] = label, list(each(self._put_array, arrays))
        except OSError:  # the disk is full
            self._room = 0

    def _put_array(self, array: Array) -> tuple[Spilled, tuple[int, ...], np.dtype[Any]]:
        own = np.array(array, order="C", copy=None if self._store.folder else True)
        return self._store.put([own]), array.shape, array.dtype

    def get(self, key: object) -> tuple[Any, list[Array]]:
        """Return the label and the arrays, which the caller must not change."""
        label, parts = self._entries[key]
        return label, [np.asarray(spilled.view(0, shape, dtype)) for spilled, shape, dtype in parts]

    def clear(self) -> None:
        """Give up every entry."""
        self._entries, self._used = {}, 0
        self._store.clear()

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


@contextmanager
def block_cache(room: int, *, on_disk: bool) -> Iterator[BlockCache]:
    """Make an empty cache of `room` bytes, and remove its files afterwards."""
    with spill_store(on_disk=on_disk) as store:
        cache = BlockCache(room, store)
        try:
            yield cache
        finally:
            cache.clear()
