"""Writing Zarr v3: each task stores one whole chunk, and the metadata goes last."""

from __future__ import annotations

import os
import posixpath
import secrets
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np
import xarray as xr
import zarr
from dask.array.core import normalize_chunks
from dask.base import compute
from numpy.typing import NDArray
from zarr.codecs import BytesCodec, ZstdCodec

from streampca.errors import InputError
from streampca.graph.scheduling import own_threads
from streampca.layout.portable import plain
from streampca.writers.blocks import boxes, slab_shape
from streampca.writers.prepare import Contents, Groups, prepare
from streampca.writers.staging import hidden_name, stage
from streampca.writers.target import Target

_CHUNK_BYTES = 16 * 2**20
_LEVEL = -1  # squeezes out masked regions, and loses no time on the noise in floats
_ROOT = "zarr.json"


def _put(remote: Any, path: str, data: bytes) -> None:
    if remote is not None:
        remote.pipe_file(path, data)
        return
    with open(path, "wb") as file:
        file.write(data)


@dataclass(frozen=True)
class _ChunkWriter:
    """Needs no metadata in the store, so nothing opens until every chunk is there."""

    folder: Target
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __call__(self, block: NDArray[Any], block_id: tuple[int, ...] = ()) -> NDArray[np.bool_]:
        chunk = np.ascontiguousarray(block, self.dtype.newbyteorder("<"))
        if chunk.shape != self.shape:
            chunk = np.pad(chunk, [(0, full - n) for full, n in zip(self.shape, chunk.shape, strict=True)])
        key = ".".join(map(str, ("c", *block_id)))
        if self.folder.remote is None and not os.path.isdir(self.folder.path):
            raise InputError(
                f"a worker cannot see the folder of {self.folder.shown}: "
                "write Zarr to a shared disk or a URL, or write a .nc file"
            )
        _put(self.folder.remote, f"{self.folder.path}/{key}", numcodecs.Zstd(_LEVEL).encode(chunk))
        return np.ones((1,) * chunk.ndim, bool)


def _chunk_shape(variable: xr.Variable) -> tuple[int, ...]:
    if variable.chunks is None:
        return slab_shape(variable.shape, _CHUNK_BYTES // variable.dtype.itemsize)
    return tuple(max(axis) for axis in variable.chunks)


def _describe(contents: Contents) -> dict[str, bytes]:
    """Every key of the store but the chunks of the bulk."""
    keys: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(keys)
    contents.frame.to_zarr(store, zarr_format=3, consolidated=False)
    for name, variable in contents.bulk.items():
        zarr.create_array(
            store,
            name=name,
            shape=variable.shape,
            dtype=variable.dtype,
            chunks=_chunk_shape(variable),
            serializer=BytesCodec(endian="little"),
            filters=None,
            compressors=ZstdCodec(level=_LEVEL),
            fill_value=np.nan if variable.dtype.kind == "f" else 0,
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=[str(dim) for dim in variable.dims],
            attributes=plain(variable.attrs),
            zarr_format=3,
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")  # xarray warns where there is none
        zarr.consolidate_metadata(store)
    return {key: buffer.to_bytes() for key, buffer in keys.items()}


def _write_chunks(contents: Contents, store: Target) -> None:
    receipts = []
    for name, variable in contents.bulk.items():
        folder, shape = Target(f"{store.path}/{name}", store.shown, store.remote), _chunk_shape(variable)
        _make_folder(folder.remote, folder.path)
        writer, chunks = _ChunkWriter(folder, shape, variable.dtype), normalize_chunks(shape, variable.shape)
        if variable.chunks is None:
            for index, box in boxes(chunks):
                writer(variable.data[box], index)
            continue
        receipts.append(
            variable.data.rechunk(chunks).map_blocks(
                writer,
                chunks=tuple((1,) * len(axis) for axis in chunks),
                meta=np.empty((0,) * variable.ndim, bool),
                name=f"write-zarr-{secrets.token_hex(16)}",
            )
        )
    if receipts:
        with own_threads(receipts) as options:
            compute(*receipts, **options)


def _make_folder(remote: Any, path: str) -> None:
    # An object store has no folders, and asking it for one would create the bucket.
    if remote is None:
        os.makedirs(path, exist_ok=True)
    elif not remote.async_impl:
        remote.makedirs(path, exist_ok=True)


def _write_description(description: dict[str, bytes], store: Target) -> None:
    for key in sorted(description, key=lambda key: (key == _ROOT, key.endswith(_ROOT))):
        path = f"{store.path}/{key}"
        _make_folder(store.remote, posixpath.dirname(path))
        _put(store.remote, path, description[key])


def _remove(store: Target) -> None:
    """The metadata goes first, so that what an interruption leaves does not open."""
    store.remote.invalidate_cache()
    marks = (_ROOT, ".zmetadata", ".zgroup", ".zarray")
    keys = [key for key in store.remote.find(store.path) if posixpath.basename(key) in marks]
    if keys:
        store.remote.rm(sorted(keys, key=len))
    if store.exists():
        store.remote.rm(store.path, recursive=True)


def _write_remote(
    contents: Contents, description: dict[str, bytes], target: Target, recheck: Callable[[], None]
) -> None:
    """Object stores cannot rename, so the store is built under a hidden name and copied.

    Written in place, its chunks would mix with those of any other job that takes the name meanwhile.
    """
    folder, name = posixpath.split(target.path)
    building = Target(f"{folder}/{hidden_name(name)}", target.shown, target.remote)
    try:
        _write_chunks(contents, building)
        _write_description(description, building)
        recheck()
    except BaseException:
        with suppress(OSError):
            _remove(building)
        raise
    try:
        _remove(target)
        for name in contents.bulk:
            _make_folder(target.remote, f"{target.path}/{name}")
        keys = [key.removeprefix(f"{building.path}/") for key in target.remote.find(building.path)]
        if chunks := [key for key in keys if key not in description]:
            sources, copies = ([f"{store.path}/{key}" for key in chunks] for store in (building, target))
            target.remote.copy(sources, copies, on_error="raise")
        _write_description(description, target)
    except BaseException as error:
        error.add_note(f"The new output is whole at {building.path}")
        raise
    _remove(building)


def write_zarr(
    result: xr.DataArray | xr.Dataset,
    target: Target,
    recheck: Callable[[], None],
    groups: Groups | None = None,
) -> None:
    contents = prepare(result, groups)
    description = _describe(contents)
    if target.remote is not None:
        _write_remote(contents, description, target, recheck)
        return
    with stage(target) as temporary:
        store = Target(str(temporary), target.shown)
        _write_chunks(contents, store)
        _write_description(description, store)
        recheck()
