"""Zarr chunks decoded straight into the result. Codecs that are not known here are left to zarr."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numcodecs
import numpy as np

from streampca.errors import InputError
from streampca.readers.buffers import new_buffer
from streampca.readers.decoding import CODING_ATTRS, Coding
from streampca.readers.lazy import Array, Box, LazyArray, chunk_overlaps, each, extent
from streampca.readers.storage import File, blame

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


class ZarrChunks(LazyArray):
    """Decoded values, with `absent` where a chunk was never written."""

    def __init__(self, array: Any, folder: File, coding: Coding, absent: Any) -> None:
        self.array, self.folder, self.coding, self.absent = array, folder, coding, absent
        self.shape, self.dtype, self.remote = array.shape, coding.dtype, folder.remote
        self.files = self.chunks = array.shards or array.chunks
        self.index_at: str | None = None
        codecs = [codec.to_dict() for codec in getattr(array.metadata, "codecs", ())]
        if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            sharding = codecs[0]["configuration"]
            index_codecs = [(c["name"], c.get("configuration", {})) for c in sharding["index_codecs"]]
            if index_codecs == [("bytes", {"endian": "little"}), ("crc32c", {})]:
                self.index_at = "start" if "start" in str(sharding["index_location"]) else "end"
                self.chunks, codecs = array.chunks, sharding["codecs"]
        self.per_file = tuple(size // chunk for size, chunk in zip(self.files, self.chunks, strict=True))
        self.layout = _plain_layout(array, codecs)
        self.metadata = self._stored_metadata()

    def _stored_metadata(self) -> str | None:
        """The array's metadata but for its shape, which an append may change without harm."""
        text = self.folder.key(".zarray" if self.array.metadata.zarr_format == 2 else "zarr.json")
        if text is None:
            return None
        stored = json.loads(bytes(text))
        stored.pop("shape", None)
        attrs = stored.pop("attributes", {})
        return json.dumps([stored, [attrs.get(name) for name in CODING_ATTRS]], sort_keys=True)

    def _check_unchanged(self) -> None:
        # Otherwise a store that was moved or deleted would read as absent chunks.
        if self._stored_metadata() != self.metadata:
            raise InputError(f"{self.folder.name} has changed or is no longer there: open it again")

    def _key(self, position: tuple[int, ...]) -> str:
        key: str = self.array.metadata.encode_chunk_key(position)
        return key

    def _grid(self, cell: Sequence[int]) -> list[int]:
        return [-(-size // step) for size, step in zip(self.shape, cell, strict=True)]

    def _shard_index(self, shard: tuple[int, ...]) -> Array | None:
        size = 16 * prod(self.per_file) + 4
        data = self.folder.key(self._key(shard), *((0, size) if self.index_at == "start" else (-size, None)))
        if data is None:
            return None
        checked = numcodecs.get_codec({"id": "crc32c"}).decode(data)
        return np.frombuffer(checked, "<u8").reshape(*self.per_file, 2)

    def count_absent(self) -> int:
        folder, shards = self.folder, list(product(*map(range, self._grid(self.files))))
        if self.index_at:
            indexes = each(self._shard_index, shards, self.remote)
            present = sum(int((index[..., 0] != _ABSENT).sum()) for index in indexes if index is not None)
            return max(0, prod(self._grid(self.chunks)) - present)
        if not self.remote:
            return sum(not os.path.exists(f"{folder.path}/{self._key(shard)}") for shard in shards)
        if not folder.listable:
            return each(lambda shard: folder.key(self._key(shard), 0, 1), shards, True).count(None)
        keys = set(folder.fs.find(folder.path))
        return sum(f"{folder.path}/{self._key(shard)}" not in keys for shard in shards)

    def read_into(self, box: Box, out: Array) -> None:
        with blame(self.folder.name):
            places: list[tuple[_Overlap, str, list[int] | None]] = []
            by_file = defaultdict(list)
            for overlap in chunk_overlaps(box, self.chunks):
                by_file[tuple(i // n for i, n in zip(overlap[0], self.per_file, strict=True))].append(overlap)
            if not self.index_at:
                places = [(overlaps[0], self._key(shard), None) for shard, overlaps in by_file.items()]
            else:
                for shard, index in zip(by_file, each(self._shard_index, by_file, self.remote), strict=True):
                    for overlap in by_file[shard]:
                        inner = tuple(i % n for i, n in zip(overlap[0], self.per_file, strict=True))
                        span = [_ABSENT, 0] if index is None else index[inner].tolist()
                        places.append((overlap, self._key(shard), span))
            jobs: list[Callable[[], None]] = [partial(self._read_chunk, out, *place) for place in places]
            each(lambda job: job(), [self._check_unchanged, *jobs], self.remote)

    def _read_chunk(self, out: Array, overlap: _Overlap, key: str, span: list[int] | None) -> None:
        position, inside, target = overlap
        out = out[target]
        with blame(f"chunk {key} of {self.folder.name}"):
            if span is not None and span[0] == _ABSENT:
                data = None
            elif self.layout is None:
                data = self.folder.key(key, 0, 1)
            else:
                data = self.folder.key(key, *(() if span is None else (span[0], sum(span))))
            if data is None:
                out[...] = self.absent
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
