"""Writing Zarr v3.

Each task encodes and stores one whole chunk, and the metadata is written last. So a store that is only partly
written does not open, where one made by `to_zarr` would open with fill values in place of the lost chunks.
"""

from __future__ import annotations

import os
import posixpath
import secrets
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import xarray as xr
import zarr
from dask.array.core import normalize_chunks
from zarr.codecs import BytesCodec, VLenUTF8Codec, ZstdCodec

from streampca.engine import Executor
from streampca.engine.ordered import chunk_regions
from streampca.errors import InputError
from streampca.layout.storage import to_json_types
from streampca.readers.label_columns import STREAMED, is_streamed
from streampca.typing import Array
from streampca.writers.encoding import EncodedResult, Groups, Result, contiguous_shape, encode
from streampca.writers.target import Target, hidden_name, stage

_CHUNK_BYTES = 16 * 2**20
_ZSTD_LEVEL = -1  # Zstandard's fast mode: it compresses masked regions, and wastes no time on noisy floats
_METADATA_KEY = "zarr.json"


def _put(store: Target, key: str, data: bytes) -> None:
    if store.filesystem is None:
        Path(store.path, key).write_bytes(data)
    else:
        store.filesystem.pipe_file(f"{store.path}/{key}", data)


def _make_folder(store: Target, name: str) -> None:
    # An object store has no folders, and asking it for one would create the bucket.
    path = posixpath.join(store.path, name).rstrip("/")
    if store.filesystem is None:
        os.makedirs(path, exist_ok=True)
    elif not store.filesystem.async_impl:
        store.filesystem.makedirs(path, exist_ok=True)


@dataclass(frozen=True)
class _ChunkWriter:
    """A task that encodes one block as a chunk and stores it, without opening the store."""

    folder: Target
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __call__(self, block: Array, block_id: tuple[int, ...] = ()) -> Array:
        chunk, is_text = np.ascontiguousarray(block, self.dtype.newbyteorder("<")), self.dtype.kind == "O"
        if chunk.shape != self.shape:
            widths = [(0, full - n) for full, n in zip(self.shape, chunk.shape, strict=True)]
            chunk = np.pad(chunk, widths, constant_values=np.array("", object) if is_text else 0)
        key = ".".join(map(str, ("c", *block_id)))
        if self.folder.filesystem is None and not os.path.isdir(self.folder.path):
            raise InputError(
                f"a worker cannot see the folder of {self.folder.display_name}: "
                "write Zarr to a shared disk or a URL, or write a .nc file"
            )
        _put(
            self.folder,
            key,
            numcodecs.Zstd(_ZSTD_LEVEL).encode(numcodecs.VLenUTF8().encode(chunk) if is_text else chunk),
        )
        return np.ones((1,) * chunk.ndim, bool)


def _chunk_shape(variable: xr.Variable) -> tuple[int, ...]:
    if is_streamed(variable):
        return (min(variable.size, variable.encoding[STREAMED]),)
    if variable.chunks is None:
        return contiguous_shape(variable.shape, _CHUNK_BYTES // variable.dtype.itemsize)
    return tuple(max(axis) for axis in variable.chunks)


def _serialize_metadata(encoded: EncodedResult) -> dict[str, bytes]:
    """Every key of the store with its bytes, except for the chunks of `encoded.arrays`."""
    keys: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(keys)
    encoded.metadata.to_zarr(store, zarr_format=3, consolidated=False)
    for name, variable in encoded.arrays.items():
        is_text = variable.dtype.kind == "O"
        zarr.create_array(
            store,
            name=name,
            shape=variable.shape,
            dtype=str if is_text else variable.dtype,
            chunks=_chunk_shape(variable),
            serializer=VLenUTF8Codec() if is_text else BytesCodec(endian="little"),
            filters=None,
            compressors=ZstdCodec(level=_ZSTD_LEVEL),
            fill_value=np.nan if variable.dtype.kind == "f" else "" if is_text else 0,
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=[str(dim) for dim in variable.dims],
            attributes=to_json_types(variable.attrs),
            zarr_format=3,
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")  # xarray warns where there is none
        zarr.consolidate_metadata(store)
    return {key: buffer.to_bytes() for key, buffer in keys.items()}


def _write_chunks(encoded: EncodedResult, store: Target, executor: Executor) -> None:
    """Store the chunks of every array. Those of lazy arrays are stored where they are computed."""
    writes = []
    for name, variable in encoded.arrays.items():
        folder, shape = replace(store, path=f"{store.path}/{name}"), _chunk_shape(variable)
        _make_folder(store, name)
        writer, chunks = _ChunkWriter(folder, shape, variable.dtype), normalize_chunks(shape, variable.shape)
        if variable.chunks is None:
            for index, region in zip(np.ndindex(*map(len, chunks)), chunk_regions(chunks), strict=True):
                writer(variable[region].values, index)
            continue
        writes.append(
            variable.data.rechunk(chunks).map_blocks(
                writer,
                chunks=tuple((1,) * len(axis) for axis in chunks),
                meta=np.empty((0,) * variable.ndim, bool),
                name=f"write-zarr-{secrets.token_hex(16)}",
            )
        )
    if writes:
        executor.compute(writes, "write")


def _write_metadata(metadata: dict[str, bytes], store: Target) -> None:
    """Store the metadata, ending with the root's, which makes the store readable."""
    for key in sorted(metadata, key=lambda key: (key == _METADATA_KEY, key.endswith(_METADATA_KEY))):
        _make_folder(store, posixpath.dirname(key))
        _put(store, key, metadata[key])


def _remove(store: Target) -> None:
    """Delete a remote store, its metadata first, so that what an interruption leaves does not open."""
    store.filesystem.invalidate_cache()
    metadata_names = (_METADATA_KEY, ".zmetadata", ".zgroup", ".zarray")
    keys = [key for key in store.filesystem.find(store.path) if posixpath.basename(key) in metadata_names]
    if keys:
        store.filesystem.rm(sorted(keys, key=len))
    if store.exists():
        store.filesystem.rm(store.path, recursive=True)


def _write_remote(
    encoded: EncodedResult,
    metadata: dict[str, bytes],
    target: Target,
    recheck: Callable[[], None],
    executor: Executor,
) -> None:
    """Build the store under a hidden name and copy it into place, as object stores cannot rename.

    Written in place, its chunks would mix with those of any other job that takes the name meanwhile.
    """
    folder, name = posixpath.split(target.path)
    temporary = replace(target, path=f"{folder}/{hidden_name(name)}")
    try:
        _write_chunks(encoded, temporary, executor)
        _write_metadata(metadata, temporary)
        recheck()
    except BaseException:
        with suppress(OSError):
            _remove(temporary)
        raise
    try:
        _remove(target)
        for name in encoded.arrays:
            _make_folder(target, name)
        keys = [key.removeprefix(f"{temporary.path}/") for key in target.filesystem.find(temporary.path)]
        if chunks := [key for key in keys if key not in metadata]:
            sources, copies = ([f"{store.path}/{key}" for key in chunks] for store in (temporary, target))
            target.filesystem.copy(sources, copies, on_error="raise")
        _write_metadata(metadata, target)
    except BaseException as error:
        error.add_note(f"The new output is whole at {temporary.path}")
        raise
    _remove(temporary)


def write_zarr(
    result: Result, target: Target, recheck: Callable[[], None], groups: Groups | None, executor: Executor
) -> None:
    """Write a result as a Zarr store. `recheck` is called just before the store takes its name."""
    encoded = encode(result, groups)
    metadata = _serialize_metadata(encoded)
    if target.filesystem is not None:
        _write_remote(encoded, metadata, target, recheck, executor)
        return
    with stage(target) as temporary:
        store = replace(target, path=str(temporary))
        _write_chunks(encoded, store, executor)
        _write_metadata(metadata, store)
        recheck()
