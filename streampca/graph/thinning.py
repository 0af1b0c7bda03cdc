"""Whole rows out of Dask chunks that are long along the samples, without holding those chunks together."""

from __future__ import annotations

import os
import weakref
from contextlib import ExitStack
from dataclasses import replace
from math import ceil, inf
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
import numpy as np
from dask.utils import format_bytes

from streampca.errors import InputError
from streampca.graph.executor import Executor
from streampca.graph.scratch import scratch_folder, scratch_root, scratch_space
from streampca.graph.tiling import smallest_strip
from streampca.readers import Field, Source
from streampca.typing import Array


class _Folder:
    """A scratch folder, which lasts as long as this object."""

    def __init__(self, root: Path) -> None:
        stack = ExitStack()
        self.path = stack.enter_context(scratch_folder(root))
        weakref.finalize(self, stack.close)


# Chunks share a folder, since each folder keeps a lock file open.
_folders: weakref.WeakValueDictionary[tuple[Path, int], _Folder] = weakref.WeakValueDictionary()


class _Parked:
    """A chunk in a scratch file, which lasts as long as Dask keeps this object."""

    def __init__(self, chunk: Array, root: Path) -> None:
        key = root, os.getpid()  # a forked process must not use a folder that its parent will remove
        self.folder = _folders[key] = _folders.get(key) or _Folder(root)
        self.dtype, self.path = chunk.dtype, self.folder.path / f"{uuid4().hex}.npy"
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        np.save(self.path, np.ascontiguousarray(chunk))

    def __getitem__(self, box: Any) -> Array:
        return np.array(np.load(self.path, mmap_mode="r")[box])

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[...],)  # another process may not see the file


def _parked(field: Field) -> Field:
    array = field.array
    meta = np.empty((0,) * array.ndim, array.dtype)
    return replace(
        field, array=array.map_blocks(_Parked, scratch_root(), name=f"park-{uuid4().hex}", meta=meta)
    )


def _split(field: Field, lengths: dict[str, tuple[int, ...]]) -> Field:
    """Workers keep the pieces, and spill them by Dask's own limits."""
    wanted = {field.dims.index(dim): along for dim, along in lengths.items()}
    array = field.array.rechunk(wanted, threshold=inf, method="tasks")
    return replace(field, array=array, chunk_sizes=array.chunks)


def thinned(source: Source, lengths: tuple[tuple[int, ...], ...], executor: Executor) -> Source:
    """The source itself, unless the chunks behind strips of these lengths would crowd the budget."""
    lazy = tuple(field for field in source.fields if dask.is_dask_collection(field.array))
    if not lazy:
        return source
    chunked, item = replace(source, fields=lazy), max(field.array.dtype.itemsize for field in lazy)
    thick = smallest_strip(chunked, "rows")
    held = item * min(executor.cores * thick, chunked.n_samples * chunked.n_features)
    if 2 * held <= executor.memory or thick <= executor.lanes * smallest_strip(chunked, None):
        return source
    if executor.client is None and held > scratch_space():
        raise InputError(
            f"whole samples from these Dask chunks take {format_bytes(held)}, which neither the budget nor "
            f"scratch holds: set memory='{ceil(2 * held / 1e6)}MB', chunk along the samples, or point Dask's "
            "temporary-directory at a disk with room"
        )
    along = dict(zip(source.sample_dims, lengths, strict=True))
    fields = tuple(
        field
        if not dask.is_dask_collection(field.array)
        else _parked(field)
        if executor.client is None
        else _split(field, along)
        for field in source.fields
    )
    return replace(source, fields=fields)
