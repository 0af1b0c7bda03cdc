"""Turning data that is chunked the wrong way, through memory or a scratch folder, in one read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from io import FileIO
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from streampca.block import Block, Index, positions
from streampca.graph.executor import Executor
from streampca.graph.fold import fold
from streampca.graph.scratch import scratch_folder
from streampca.graph.tiling import Cut, Side, cut
from streampca.preprocess.gaps import empty_columns
from streampca.readers import Source
from streampca.readers.lazy import thread_map
from streampca.typing import Array


@dataclass(frozen=True, eq=False)
class _Shelved:
    """A tile cut into one piece for each new strip, without its empty lines.

    Attributes:
        along, across: the tile's place in the direction that is joined, and in the one that is cut.
        present: packed bits for the lines across that have values.
        store: the pieces, or the file that holds them one after another, from the byte `start` on.
    """

    along: Index
    across: Index
    length: int
    dtype: np.dtype[Any]
    present: bytes
    offsets: Array
    store: list[Array] | Path
    start: int

    @property
    def shelf(self) -> str:
        return "" if isinstance(self.store, list) else self.store.name

    def read(self, number: int, out: Array, opened: Callable[[Path], FileIO]) -> None:
        if isinstance(self.store, list):
            out[...] = self.store[number]
        elif out.size:
            file = opened(self.store)
            file.seek(self.start + int(self.offsets[number]) * self.length * self.dtype.itemsize)
            if file.readinto(out.data) != out.nbytes:
                raise OSError(f"the scratch file {self.store} was cut short")


@contextmanager
def _opener() -> Iterator[Callable[[Path], FileIO]]:
    """Keeps the file that was last asked for open."""
    with ExitStack() as stack:

        @lru_cache(1)
        def opened(path: Path) -> FileIO:
            stack.close()
            return stack.enter_context(FileIO(path))

        yield opened


@dataclass(frozen=True)
class _Shelf:
    """The tiles of a lane, which share one file."""

    tiles: list[_Shelved]
    name: str = field(default_factory=lambda: uuid4().hex)

    def merge(self, other: _Shelf) -> _Shelf:
        return _Shelf(self.tiles + other.tiles)


def _shelve(side: Side, width: int, folder: Path | None, shelf: _Shelf | None, block: Block) -> _Shelf:
    values, along, across = block.values, block.rows, block.columns
    if side == "rows":
        values, along, across = values.T, across, along
    present = ~empty_columns(values)
    lines = np.flatnonzero(present)
    offsets = np.searchsorted(lines, np.arange(0, len(present) + width, width))

    def pieces() -> Iterator[Array]:
        for number, (low, high) in enumerate(pairwise(offsets)):
            part = values[:, number * width : (number + 1) * width]
            if high - low == part.shape[1]:
                yield np.array(part, order="C")
            elif values.flags.c_contiguous:  # `take` would first copy any other array whole
                yield values.take(lines[low:high], axis=1, mode="wrap")
            else:
                yield part.take(lines[low:high] - number * width, axis=1, mode="wrap")

    shelf, start = shelf or _Shelf([]), 0
    store: list[Array] | Path
    if folder is None:
        store = list(pieces())
    else:
        store = folder / shelf.name
        with store.open("ab") as file:
            start = file.tell()
            file.writelines(piece.data for piece in pieces() if piece.size)
    bits = np.packbits(present).tobytes()
    shelf.tiles.append(_Shelved(along, across, len(values), values.dtype, bits, offsets, store, start))
    return shelf


@dataclass(frozen=True, eq=False)
class _TurnedStrip:
    side: Side
    tiles: list[_Shelved]
    along: Array
    across: Array
    number: int
    width: int
    first_column: int
    keys: tuple[Hashable, ...] = ()

    def __call__(self, *chunks: Array) -> Block:
        span = slice(self.number * self.width // 8, (self.number + 1) * self.width // 8)
        masks = [tile.present[span] for tile in self.tiles]
        unpacked = {mask: np.unpackbits(np.frombuffer(mask, np.uint8)).view(bool) for mask in set(masks)}
        union = np.logical_or.reduce(list(unpacked.values()))
        dtype = np.result_type(*{tile.dtype for tile in self.tiles})
        values = np.empty((len(self.along), np.count_nonzero(union)), dtype)
        ends = list(accumulate(tile.length for tile in self.tiles))
        by_file = sorted(zip(self.tiles, masks, ends, strict=True), key=lambda each: each[0].shelf)
        with _opener() as opened:
            for tile, mask, end in by_file:
                target = values[end - tile.length : end]
                if len(unpacked) == 1 and tile.dtype == dtype:
                    tile.read(self.number, target, opened)
                    continue
                piece = np.empty((tile.length, np.count_nonzero(unpacked[mask])), tile.dtype)
                tile.read(self.number, piece, opened)
                if piece.shape != target.shape:
                    target.fill(np.nan)
                target[:, unpacked[mask][union]] = piece
        across = self.across[self.number * self.width + np.flatnonzero(union)]
        along = self.along
        if (np.diff(along) < 0).any():
            order = np.argsort(along)
            values, along = values[order], along[order]
        return Block(values.T, across, along) if self.side == "rows" else Block(values, along, across)


def _start(index: Index) -> int:
    return int(index.start if isinstance(index, slice) else index[0])


@contextmanager
def turned(source: Source, side: Side, elements: int, executor: Executor, *, on_disk: bool) -> Iterator[Cut]:
    """Strips of about `elements` values that can be read any number of times without touching the source."""
    tiling = cut(source, side, elements, whole=False)
    length = source.n_features if side == "rows" else source.n_samples
    width = max(8, elements // length // 8 * 8)
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder()) if on_disk else None
        loads = [tile for strip in tiling.strips for tile in strip.tiles]
        shelf = fold(loads, tiling.graph, partial(_shelve, side, width, folder), executor, "read")
        assert shelf is not None
        groups: dict[int, list[_Shelved]] = {}
        for tile in sorted(shelf.tiles, key=lambda tile: (_start(tile.across), _start(tile.along))):
            groups.setdefault(_start(tile.across), []).append(tile)
        strips = []
        for original, tiles in zip(tiling.strips, groups.values(), strict=True):
            along, across = (
                np.concatenate([positions(tile.along) for tile in tiles]),
                positions(tiles[0].across),
            )
            for number in range(len(tiles[0].offsets) - 1):
                strips.append(_TurnedStrip(side, tiles, along, across, number, width, original.first_column))
        yield Cut(strips, {})
        if folder is not None:  # freeing their pages takes a while
            thread_map(Path.unlink, folder.iterdir(), concurrently=True)
