"""Zarr chunks decoded straight into the result. Codecs that are not known here are left to zarr."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numcodecs
import numpy as np

from streampca.readers.buffers import new_buffer
from streampca.readers.decoding import Coding
from streampca.readers.lazy import Array, Box, LazyArray, chunk_overlaps, extent, thread_map
from streampca.readers.storage import wrap_io_errors
from streampca.readers.zarr_files import ArrayFiles

_COMPRESSORS = ("zstd", "blosc", "lz4", "gzip", "zlib")
_ABSENT = 2**64 - 1
_Overlap = tuple[tuple[int, ...], Box, Box]


def _plain_layout(array: Any, codecs: Sequence[Any]) -> tuple[np.dtype[Any], Any] | None:
    """The stored type and compressor, where a chunk is C-ordered bytes compressed at most once."""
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
    """The decoded size that a chunk declares. A codec would leave the rest of a larger buffer unwritten."""
    if codec.codec_id == "blosc":
        if int.from_bytes(data[12:16], "little") != len(data):
            raise OSError("a Blosc chunk is cut short")
        return int.from_bytes(data[4:8], "little")
    if codec.codec_id == "zstd" and len(data) > 4:
        flag, single = data[4] >> 6, data[4] >> 5 & 1
        start, width = 6 - single + (0, 1, 2, 4)[data[4] & 3], (single, 2, 4, 8)[flag]
        return int.from_bytes(data[start : start + width], "little") + 256 * (flag == 1) if width else None
    return None


def decoded_fill(array: Any, coding: Coding) -> Any:
    return coding.decoded(np.array([array.fill_value or 0], array.dtype.newbyteorder("=")))[0]


class ZarrChunks(LazyArray):
    """Decoded values, with the fill value where a chunk is absent."""

    def __init__(self, array: Any, files: ArrayFiles, coding: Coding) -> None:
        self.array, self.files, self.folder, self.coding = array, files, files.folder, coding
        self.shape, self.dtype, self.remote = array.shape, coding.dtype, files.remote
        self.chunks = files.cell
        self.index_at: str | None = None
        codecs = [codec.to_dict() for codec in getattr(array.metadata, "codecs", ())]
        if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            sharding = codecs[0]["configuration"]
            index_codecs = [(c["name"], c.get("configuration", {})) for c in sharding["index_codecs"]]
            if index_codecs == [("bytes", {"endian": "little"}), ("crc32c", {})]:
                self.index_at = "start" if "start" in str(sharding["index_location"]) else "end"
                self.chunks, codecs = array.chunks, sharding["codecs"]
        self.per_file = tuple(size // chunk for size, chunk in zip(files.cell, self.chunks, strict=True))
        self.layout = _plain_layout(array, codecs)

    @property
    def inputs(self) -> Sequence[Any]:
        return [self.files]

    def _shard_index(self, shard: tuple[int, ...]) -> Array | None:
        size = 16 * prod(self.per_file) + 4
        data = self.folder.key(
            self.files.key_of(shard), *((0, size) if self.index_at == "start" else (-size, None))
        )
        if data is None:
            return None
        checked = numcodecs.get_codec({"id": "crc32c"}).decode(data)
        return np.frombuffer(checked, "<u8").reshape(*self.per_file, 2)

    def absent(self) -> Array:
        """For each of `chunks`, whether it is absent."""
        if not self.index_at:
            return self.files.absent()
        absent = np.ones(np.multiply(self.files.grid, self.per_file), bool)
        shards = list(np.ndindex(self.files.grid))
        for shard, index in zip(shards, thread_map(self._shard_index, shards, self.remote), strict=True):
            if index is not None:
                place = tuple(slice(i * n, (i + 1) * n) for i, n in zip(shard, self.per_file, strict=True))
                absent[place] = index[..., 0] == _ABSENT
        return absent[tuple(slice(-(-size // n)) for size, n in zip(self.shape, self.chunks, strict=True))]

    def read_into(self, box: Box, out: Array) -> None:
        with wrap_io_errors(self.folder.name):
            places: list[tuple[_Overlap, str, list[int] | None]] = []
            by_file = defaultdict(list)
            for overlap in chunk_overlaps(box, self.chunks):
                by_file[tuple(i // n for i, n in zip(overlap[0], self.per_file, strict=True))].append(overlap)
            if not self.index_at:
                places = [
                    (overlaps[0], self.files.key_of(shard), None) for shard, overlaps in by_file.items()
                ]
            else:
                for shard, index in zip(
                    by_file, thread_map(self._shard_index, by_file, self.remote), strict=True
                ):
                    for overlap in by_file[shard]:
                        inner = tuple(i % n for i, n in zip(overlap[0], self.per_file, strict=True))
                        span = [_ABSENT, 0] if index is None else index[inner].tolist()
                        places.append((overlap, self.files.key_of(shard), span))
            jobs: list[Callable[[], None]] = [partial(self._read_chunk, out, *place) for place in places]
            thread_map(lambda job: job(), [self.files.check_metadata, *jobs], self.remote)

    def _read_chunk(self, out: Array, overlap: _Overlap, key: str, span: list[int] | None) -> None:
        position, inside, target = overlap
        out = out[target]
        with wrap_io_errors(f"chunk {key} of {self.folder.name}"):
            if span is not None and span[0] == _ABSENT:
                data = None
            elif self.layout is None:
                data = self.folder.key(key, 0, 1)
            else:
                data = self.folder.key(key, *(() if span is None else (span[0], sum(span))))
            if data is None:
                out[...] = decoded_fill(self.array, self.coding)
            elif self.layout is None:
                corner = [i * size for i, size in zip(position, self.chunks, strict=True)]
                region = tuple(slice(c + s.start, c + s.stop) for c, s in zip(corner, inside, strict=True))
                self._decode_values(self.array[region], out)
            else:
                self._decode_bytes(data, inside, out, *self.layout)

    def _decode_values(self, raw: Array, out: Array) -> None:
        self.coding.decode(raw.astype(raw.dtype.newbyteorder("="), copy=False), out)

    def _decode_bytes(self, data: bytes, inside: Box, out: Array, stored: np.dtype[Any], codec: Any) -> None:
        if codec is not None:
            sized = _stated_size(codec, data) == prod(self.chunks) * stored.itemsize
            whole = sized and extent(inside) == self.chunks
            if whole and stored == out.dtype == self.coding.stored and out.flags.c_contiguous:
                codec.decode(data, out)
                self.coding.decode(out, out)
                return
            data = codec.decode(
                data, new_buffer(self.chunks, stored).reshape(-1).view(np.uint8) if sized else None
            )
        self._decode_values(np.frombuffer(data, stored).reshape(self.chunks)[inside], out)
