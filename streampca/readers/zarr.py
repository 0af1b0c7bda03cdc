"""Zarr stores.

zarr reads each array's own metadata, as consolidated metadata goes stale after an append. For a store given
by its path, chunks with the common codecs are decoded here, straight into the result. Other codecs, and
arrays that the caller opened, are read by zarr.
"""

from __future__ import annotations

import base64
import json
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from math import prod
from typing import Any

import deflate
import numcodecs
import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore

from streampca.errors import InputError
from streampca.locations import is_url, local_path, redact
from streampca.readers.decoding import CODING_ATTRS, Coding, declares_missing
from streampca.readers.filesystem import File, changed_error, describe, remote_version, wrap_io_errors
from streampca.readers.lazy import (
    ChunkOverlap,
    LazyArray,
    Region,
    StoredInput,
    chunk_overlaps,
    new_buffer,
    region_shape,
    thread_map,
)
from streampca.readers.serial_filesystem import thread_safe
from streampca.readers.source import format_names
from streampca.readers.unwritten import FillValue
from streampca.readers.variables import (
    CellGroup,
    ChunkStoreArray,
    DictGroup,
    Group,
    LibraryArray,
    StoredChunks,
    StoredVariable,
    bare_dims,
)
from streampca.typing import Array

_ALWAYS_WATCHED = 20_000  # files
_COMPRESSORS = ("zstd", "blosc", "lz4", "gzip", "zlib")
# libdeflate, which is far quicker than the zlib that numcodecs calls
_INFLATERS = {"gzip": deflate.gzip_decompress, "zlib": deflate.zlib_decompress}
_ABSENT = 2**64 - 1


class ZarrArrayFiles:
    """The files of one Zarr array: which of them exist, and whether they have changed.

    Attributes
    ----------
    folder : File
        The folder that holds the metadata and the chunks.
    file_shape : tuple of int
        The shape of what one file holds: a shard, or else a chunk.
    grid : tuple of int
        The number of files along each axis.
    metadata : str or None
        The metadata on opening, apart from the shape.
    version : str
        The metadata file's time or ETag on opening. Appending to or recreating the array changes it.
    status : list of File or None
        The metadata files on opening; None if they are remote or absent.
    """

    def __init__(self, array: Any, folder: File) -> None:
        self.folder, self.name, self.remote = folder, folder.name, folder.remote
        self.key_of, self.zarr_format = array.metadata.encode_chunk_key, array.metadata.zarr_format
        self.file_shape: tuple[int, ...] = array.shards or array.chunks
        self.size: int = array.size
        self.file_bytes = prod(self.file_shape) * array.dtype.itemsize
        self.grid = tuple(-(-size // step) for size, step in zip(array.shape, self.file_shape, strict=True))
        self.status = self._metadata_status()  # first, so that a change while we read shows in it
        self.version, self.metadata = self._metadata_version(), self._stored_metadata()

    @property
    def _metadata_key(self) -> str:
        return ".zarray" if self.zarr_format == 2 else "zarr.json"

    @property
    def _metadata_keys(self) -> list[str]:
        return [self._metadata_key, *[".zattrs"] * (self.zarr_format == 2)]

    def _metadata_status(self) -> list[File] | None:
        if not self.remote:
            with suppress(FileNotFoundError):
                return [describe(self.folder.child(key), None, self.name) for key in self._metadata_keys]
        return None

    def _file_version(self, key: str) -> tuple[int, str] | None:
        try:
            file = describe(self.folder.child(key), self.folder.fs, self.name)
        except FileNotFoundError:
            return None
        return file.size, file.version

    def _metadata_version(self) -> str:
        return (self._file_version(self._metadata_key) or (0, ""))[1]

    def _stored_metadata(self) -> str | None:
        """The array's metadata apart from its shape, which an append changes."""
        text, *separate = thread_map(self.folder.read_child, self._metadata_keys, self.remote)
        if text is None:
            return None
        stored = json.loads(bytes(text))
        stored.pop("shape", None)
        attrs = json.loads(bytes(separate[0] or b"{}")) if separate else stored.pop("attributes", {})
        return json.dumps([stored, [attrs.get(name) for name in CODING_ATTRS]], sort_keys=True)

    def check_metadata(self) -> None:
        """Raise if the array has been deleted or replaced. Appending to it is allowed."""
        # This runs on every read, and parsing the metadata would add a tenth to the time of a 4 MB chunk.
        if self.metadata is not None and self.status and self._metadata_status() == self.status:
            return
        # Otherwise a store that was moved or deleted would read as absent chunks.
        if self.metadata is None or self._stored_metadata() != self.metadata:
            raise changed_error(self.name)
        # A recreated array holds other samples under our labels. At a URL this check would slow each read.
        if not self.remote and self._metadata_version() != self.version and not self._has_grown():
            raise changed_error(self.name)

    def _has_grown(self) -> bool:
        shape = json.loads(bytes(self.folder.read_child(self._metadata_key) or b"{}")).get("shape", ())
        return prod(shape) > self.size

    def file_versions(self) -> list[tuple[int, Any] | None]:
        """The size and the modification time or ETag of each file in C order; None if absent."""
        folder, keys = self.folder, map(self.key_of, product(*map(range, self.grid)))
        with wrap_io_errors(self.name):
            if not self.remote:
                return [_local_version(folder.child(key)) for key in keys]
            folder.fs.invalidate_cache()
            if not folder.listable:
                return thread_map(self._file_version, keys, True)
            listing = folder.fs.find(folder.path, detail=True)
        found = (listing.get(folder.child(key)) for key in keys)
        return [None if info is None else (info["size"], remote_version(info)) for info in found]

    def absent(self) -> Array:
        return np.array([version is None for version in self.file_versions()], bool).reshape(self.grid)

    def cumulative_digests(self, axis: int) -> list[int]:
        """Item `i` is a digest of the metadata and of the files in the first `i` positions along `axis`."""
        groups: list[list[Any]] = [[] for _ in range(self.grid[axis] if axis >= 0 else 1)]
        versions = self.file_versions() if self.folder.listable else ()
        for position, version in zip(np.ndindex(self.grid), versions, strict=False):
            if version is not None:
                groups[position[axis] if axis >= 0 else 0].append((position, *version))
        digests = [zlib.crc32(str(self.metadata).encode())]
        for group in groups:
            digests.append(zlib.crc32(repr(group).encode(), digests[-1]))
        return digests

    def state(self, with_chunks: bool) -> int:
        """A hash of the files' versions. Raises if the metadata has been rewritten since opening."""
        if self.folder.archive is not None:
            self.folder.archive.check_unchanged()
        with wrap_io_errors(self.name):
            if self.remote:
                self.folder.fs.invalidate_cache()
            version, versions = thread_map(
                lambda ask: ask(),
                [self._metadata_version, self.file_versions if with_chunks else list],
                self.remote,
            )
        if version != self.version or self.metadata is None:
            raise changed_error(self.name)
        return hash(tuple(versions))

    def snapshot(self, job_bytes: int) -> ZarrSnapshot:
        """The present state. It leaves out the chunks if listing them would cost more than the job."""
        with_chunks = prod(self.grid) <= _ALWAYS_WATCHED + 64 * job_bytes // self.file_bytes
        return ZarrSnapshot(self, with_chunks, self.state(with_chunks))


def _local_version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class ZarrSnapshot:
    """The state of an array's files at the start of a job."""

    files: ZarrArrayFiles
    with_chunks: bool
    state: int

    def check_unchanged(self) -> None:
        if self.files.state(self.with_chunks) != self.state:
            raise changed_error(self.files.name)


def _plain_layout(array: Any, codecs: Sequence[Any]) -> tuple[np.dtype[Any], Any] | None:
    """The stored dtype and the compressor, if a chunk is C-ordered bytes compressed at most once."""
    metadata = array.metadata
    if metadata.zarr_format == 2:
        if metadata.filters or metadata.order != "C":
            return None
        dtype, names = array.dtype, [metadata.compressor.codec_id] if metadata.compressor else []
    else:
        if codecs[0]["name"] != "bytes":
            return None
        big = codecs[0].get("configuration", {}).get("endian") == "big"
        dtype, names = array.dtype.newbyteorder(">" if big else "<"), [codec["name"] for codec in codecs[1:]]
    if not names:
        return dtype, None
    return (dtype, numcodecs.get_codec({"id": names[0]})) if names in ([n] for n in _COMPRESSORS) else None


def _stated_size(codec: Any, data: bytes) -> int | None:
    """The decoded size that a chunk's header states, if it states one.

    It must be checked before decoding into a buffer, as a codec would leave any excess uninitialised.
    """
    if codec.codec_id == "blosc":
        if int.from_bytes(data[12:16], "little") != len(data):
            raise OSError("a Blosc chunk is cut short")
        return int.from_bytes(data[4:8], "little")
    if codec.codec_id == "zstd" and len(data) > 4:
        flag, single = data[4] >> 6, data[4] >> 5 & 1
        start, width = 6 - single + (0, 1, 2, 4)[data[4] & 3], (single, 2, 4, 8)[flag]
        return int.from_bytes(data[start : start + width], "little") + 256 * (flag == 1) if width else None
    return None


def _decoded_fill(array: Any, coding: Coding) -> Any:
    return coding.decoded(np.array([array.fill_value or 0], array.dtype.newbyteorder("=")))[0]


class ZarrChunkArray(ChunkStoreArray):
    """The decoded values of a Zarr array, with the fill value where a chunk is absent.

    It applies the coding itself, to each chunk while that is still in the processor's cache.

    Attributes
    ----------
    chunks : tuple of int
        The shape of what is decoded at once: a shard's inner chunk if its index can be read, else a file.
    index_at : {"start", "end"} or None
        Where a shard holds its index; None if files are read whole.
    layout : tuple or None
        The stored dtype and the compressor; None if zarr must decode the chunks.
    """

    def __init__(self, array: Any, files: ZarrArrayFiles, coding: Coding) -> None:
        self.array, self.files, self.folder, self.coding = array, files, files.folder, coding
        self.shape, self.dtype, self.remote = array.shape, coding.dtype, files.remote
        self.store_name, self.chunks = files.name, files.file_shape
        self.index_at: str | None = None
        codecs = [codec.to_dict() for codec in getattr(array.metadata, "codecs", ())]
        if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            sharding = codecs[0]["configuration"]
            index_codecs = [(c["name"], c.get("configuration", {})) for c in sharding["index_codecs"]]
            if index_codecs == [("bytes", {"endian": "little"}), ("crc32c", {})]:
                self.index_at = "start" if "start" in str(sharding["index_location"]) else "end"
                self.chunks, codecs = array.chunks, sharding["codecs"]
        self.per_file = tuple(
            size // chunk for size, chunk in zip(files.file_shape, self.chunks, strict=True)
        )
        self.layout = _plain_layout(array, codecs)

    @property
    def inputs(self) -> Sequence[StoredInput]:
        return [self.files]

    def stored_chunks(self, field: int, axis: int) -> StoredChunks:
        with wrap_io_errors(self.folder.name):
            digests = self.files.cumulative_digests(axis)
        length = self.files.file_shape[axis] if axis >= 0 else 1
        fill = float(_decoded_fill(self.array, self.coding))
        return StoredChunks(field, fill, length, digests, self.folder.listable)

    def _shard_index(self, shard: tuple[int, ...]) -> Array | None:
        """The offset and size of each chunk in a shard, or None if the shard is absent."""
        size = 16 * prod(self.per_file) + 4
        data = self.folder.read_child(
            self.files.key_of(shard), *((0, size) if self.index_at == "start" else (-size, None))
        )
        if data is None:
            return None
        checked = numcodecs.get_codec({"id": "crc32c"}).decode(data)
        return np.frombuffer(checked, "<u8").reshape(*self.per_file, 2)

    def absent(self) -> Array:
        """For each chunk, whether it is absent."""
        if not self.index_at:
            return self.files.absent()
        absent = np.ones(np.multiply(self.files.grid, self.per_file), bool)
        shards = list(np.ndindex(self.files.grid))
        for shard, index in zip(shards, thread_map(self._shard_index, shards, self.remote), strict=True):
            if index is not None:
                key = tuple(slice(i * n, (i + 1) * n) for i, n in zip(shard, self.per_file, strict=True))
                absent[key] = index[..., 0] == _ABSENT
        return absent[tuple(slice(-(-size // n)) for size, n in zip(self.shape, self.chunks, strict=True))]

    def read_into(self, region: Region, out: Array) -> None:
        with wrap_io_errors(self.folder.name):
            jobs: list[Callable[[], None]] = [self.files.check_metadata]
            jobs += [partial(self._read_chunk, out, *chunk) for chunk in self._locate_chunks(region)]
            thread_map(lambda job: job(), jobs, self.remote)

    def _locate_chunks(self, region: Region) -> Iterator[tuple[ChunkOverlap, str, list[int] | None]]:
        """Each chunk that a region meets, the key of its file, and its offset and size if that is a shard."""
        overlaps = chunk_overlaps(region, self.chunks)
        if not self.index_at:
            yield from ((overlap, self.files.key_of(overlap[0]), None) for overlap in overlaps)
            return
        by_shard = defaultdict(list)
        for overlap in overlaps:
            by_shard[tuple(i // n for i, n in zip(overlap[0], self.per_file, strict=True))].append(overlap)
        for shard, index in zip(by_shard, thread_map(self._shard_index, by_shard, self.remote), strict=True):
            for overlap in by_shard[shard]:
                position = tuple(i % n for i, n in zip(overlap[0], self.per_file, strict=True))
                span = [_ABSENT, 0] if index is None else index[position].tolist()
                yield overlap, self.files.key_of(shard), span

    def _read_chunk(self, out: Array, overlap: ChunkOverlap, key: str, span: list[int] | None) -> None:
        position, inside, target = overlap
        out = out[target]
        with wrap_io_errors(f"chunk {key} of {self.folder.name}"):
            if span is not None and span[0] == _ABSENT:
                data = None
            elif self.layout is None:
                data = self.folder.read_child(key, 0, 1)
            else:
                data = self.folder.read_child(key, *(() if span is None else (span[0], sum(span))))
            if data is None:
                out[...] = _decoded_fill(self.array, self.coding)
            elif self.layout is None:
                corner = [i * size for i, size in zip(position, self.chunks, strict=True)]
                region = tuple(slice(c + s.start, c + s.stop) for c, s in zip(corner, inside, strict=True))
                self._decode_values(self.array[region], out)
            else:
                self._decode_bytes(data, inside, out, *self.layout)

    def _decode_values(self, raw: Array, out: Array) -> None:
        self.coding.decode(raw.astype(raw.dtype.newbyteorder("="), copy=False), out)

    def _decode_bytes(self, data: Any, inside: Region, out: Array, stored: np.dtype[Any], codec: Any) -> None:
        size = prod(self.chunks) * stored.itemsize
        if codec is not None and codec.codec_id in _INFLATERS:
            first = _INFLATERS[codec.codec_id](data, size)
            data = first if len(first) == size else codec.decode(data)  # gzip streams may be concatenated
        elif codec is not None:
            sized = _stated_size(codec, data) == size
            whole = sized and region_shape(inside) == self.chunks
            if whole and stored == out.dtype == self.coding.stored and out.flags.c_contiguous:
                codec.decode(data, out)
                self.coding.decode(out, out)
                return
            data = codec.decode(data, new_buffer(self.chunks, stored, temporary=True) if sized else None)
        self._decode_values(np.frombuffer(data, stored).reshape(self.chunks)[inside], out)


def open_store(file: File) -> Any:
    """A read-only zarr store for a folder."""
    if not file.remote:
        return LocalStore(file.path, read_only=True)
    # By default zarr also takes some other errors to mean that a key is absent.
    mapper = file.fs.get_mapper(file.path)
    return FsspecStore.from_mapper(mapper, read_only=True, allowed_exceptions=(FileNotFoundError,))


class ZarrVariable(StoredVariable):
    """An array that zarr reads. `folder` holds its files, and is None for a store that has no path."""

    def __init__(self, array: Any, folder: File | None, what: str) -> None:
        self.array, self.folder, self.what = array, folder, what
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        attrs = dict(array.attrs)
        names: Any = attrs.pop("_ARRAY_DIMENSIONS", None) or getattr(array.metadata, "dimension_names", None)
        self.named = bool(names) and all(names)
        self.dims = tuple(names) if self.named else bare_dims(array.ndim)
        if isinstance(fill := attrs.get("_FillValue"), str) and self.dtype.kind == "f" and fill.endswith("="):
            attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(fill))[0]  # as xarray writes it
        elif self.named and array.metadata.zarr_format == 2 and array.fill_value is not None:
            attrs.setdefault("_FillValue", array.fill_value)  # version 2 has one field for both
        self.attrs = attrs

    @cached_property
    def files(self) -> ZarrArrayFiles | None:
        return None if self.folder is None else ZarrArrayFiles(self.array, self.folder)

    def raw(self) -> LazyArray:
        return LibraryArray(self.array, self.what)

    def load(self) -> Array:
        values = np.asarray(self.array[...])
        return values.astype(object) if values.dtype.kind == "T" else values

    def version(self) -> str:
        return self.files.version if self.files else ""

    def fill_value(self, values: LazyArray, coding: Coding, sample_axis: int) -> FillValue | None:
        if np.isnan(value := _decoded_fill(self.array, coding)) or not self.array.size or not self.shape:
            return None
        fill = FillValue(values, self.what, float(value), coding.step, self.array.chunks, sample_axis)
        if self.files is None:
            lacks = self.array.nchunks_initialized < self.array.nchunks
            return replace(fill, conflicting=lacks and declares_missing(self.attrs))
        layout = ZarrChunkArray(self.array, self.files, coding)
        absent = layout.absent()
        for axis, (stored, chunk) in enumerate(zip(layout.chunks, fill.chunks, strict=True)):
            absent = absent.repeat(stored // chunk, axis).take(range(-(-self.shape[axis] // chunk)), axis)
        return replace(fill, absent=absent, conflicting=bool(absent.any()) and declares_missing(self.attrs))


class _PathVariable(ZarrVariable):
    """An array of a store that was given by its path, so that `ZarrChunkArray` may read it."""

    def values(self, coding: Coding) -> LazyArray:
        if self.files is None or not self.shape:
            return super().values(coding)
        return ZarrChunkArray(self.array, self.files, coding)


def _folder_of(array: Any) -> File | None:
    """Where the files of an array that the caller opened lie, if its store tells."""
    store = array.store
    if isinstance(store, LocalStore):
        root = local_path(str(store.root))
    elif isinstance(store, FsspecStore):
        root = store.fs.unstrip_protocol(store.path)
    else:
        return None
    if not is_url(root):
        return File(os.path.normpath(f"{local_path(root)}/{array.path}"), local_path(root), is_folder=True)
    # zarr's own instance belongs to its event loop.
    fs = getattr(store.fs, "sync_fs", None) or type(store.fs)(
        *store.fs.storage_args, **{**store.fs.storage_options, "asynchronous": False}
    )
    path = "/".join(filter(None, (store.path.rstrip("/"), array.path)))
    return File(path, redact(root), thread_safe(fs), is_folder=True)


def wrap_zarr_array(array: Any) -> ZarrVariable:
    """Wrap a Zarr array that the caller opened. Raises if its store has since changed its meaning."""
    array = zarr.Array(array) if isinstance(array, zarr.AsyncArray) else array
    folder = _folder_of(array)
    where = folder.name if folder else "the Zarr store"
    variable = ZarrVariable(array, folder, f"{array.path!r} in {where}" if array.path else where)
    with wrap_io_errors(where):
        try:
            now = zarr.open_array(
                array.store, path=array.path, mode="r", zarr_format=array.metadata.zarr_format
            )
        except FileNotFoundError:
            raise changed_error(where) from None
        if _decoding_metadata(now) != _decoding_metadata(array) or np.less(now.shape, array.shape).any():
            raise changed_error(where)
    return variable


def _decoding_metadata(array: Any) -> str:
    """The metadata that decides which values an array's bytes stand for."""
    coding = [array.attrs.get(name) for name in CODING_ATTRS]
    return repr((array.ndim, array.dtype, array.chunks, array.shards, float(array.fill_value or 0), coding))


class _ZarrGroup(Group):
    """The arrays of a group. Listing them is slow, so one that is asked for by name is opened alone."""

    def __init__(self, file: File, group: Any) -> None:
        self.file, self.group = file, group
        self.opened: dict[str, StoredVariable | None] = {}
        self.listed = False
        if group.attrs.get("encoding-type") == "anndata":
            self.cells = CellGroup(group, self.__getitem__)

    @property
    def attrs(self) -> Mapping[str, Any]:
        return dict(self.group.attrs)

    def _add(self, name: str, node: Any) -> None:
        self.opened[name] = None
        if isinstance(node, zarr.Array):
            folder = replace(self.file, path=self.file.child(node.path))
            self.opened[name] = _PathVariable(node, folder, f"{name!r} in {self.file.name}")

    def __getitem__(self, name: str) -> StoredVariable:
        if name not in self.opened and not self.listed:
            self._add(name, self.group.get(name))
        if (variable := self.opened.get(name)) is None:
            raise KeyError(name)
        return variable

    def __iter__(self) -> Iterator[str]:
        if not self.listed:
            if not self.file.listable:
                # A web server lists nothing. Consolidated metadata gives the names, and only those.
                known = zarr.open_group(self.group.store, path=self.group.path, mode="r")
                thread_map(self.get, known.array_keys(), True)
            else:
                for name, node in self.group.members():
                    self._add(name, node)
            self.listed = True
            if not any(self.opened.values()) and self.opened:
                raise InputError(
                    f"{self.file.name} has its data in groups: "
                    f"set group= to one of {format_names(self.opened)}"
                )
        return (name for name in sorted(self.opened) if self.opened[name])


@contextmanager
def open_zarr(file: File, group: str | None) -> Iterator[Group]:
    """Open a group of a Zarr store. A store that is a single array has one variable, "data"."""
    store = open_store(file)
    node = zarr.open(store, mode="r", use_consolidated=False)
    if group and group.strip("/"):
        # A nested group may carry consolidated metadata of its own.
        groups = node if isinstance(node, zarr.Group) else None
        if groups is None or not isinstance(groups.get(group.strip("/")), zarr.Group):
            names = format_names(sorted(groups.group_keys()) if groups is not None else ())
            raise InputError(f"{file.name} has no group {group!r}: set group= to one of {names}")
        node = zarr.open_group(store, path=group.strip("/"), mode="r", use_consolidated=False)
    if isinstance(node, zarr.Array):
        yield DictGroup({"data": _PathVariable(node, file, file.name)})
    else:
        yield _ZarrGroup(file, node)
