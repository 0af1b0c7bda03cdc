"""The record of the samples that a model has absorbed, and of the files that they came from."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field

import numpy as np

from streampca.eigensystem import Array
from streampca.models.keys import Keys, dated, numbered, part_rows, tag
from streampca.readers import Part, Source
from streampca.readers.stamps import StoredChunks, glimpse, stored_chunks

_RECENT_BATCHES = 4096
_NO_KEYS = Keys()


@dataclass(frozen=True)
class Piece:
    """A file or store as it was when it was last read.

    Attributes:
        stamp: changes with any write; empty where that cannot be known.
        glimpse: a digest of some of its bytes.
        keys: the samples taken from it. Another file may have the same keys for other samples.
        first: where samples have no times, the key of its first row.
        checksum: of those samples' values, if an update has read them all.
        settled: for a Zarr store, a count of leading steps, and two digests of the files that hold no others.
        tail: the samples in its partly filled last chunk, which an append rewrites, and their checksum.
    """

    path: str
    size: int
    stamp: str
    glimpse: str
    keys: Keys
    first: int = 0
    checksum: int | None = None
    settled: tuple[int, str, str] | None = None
    tail: tuple[Keys, int] | None = None


def stamp_of(part: Part, chunks: list[StoredChunks] | None) -> str:
    if chunks is None:
        return part.stamp
    return " ".join(f"{each.stamps[-1]:x}" for each in chunks) if chunks[0].listed else ""


def settled_stamps(chunks: list[StoredChunks], steps: int) -> tuple[int, str, str]:
    ends = [(each, min(steps // each.length, len(each.stamps) - 1)) for each in chunks]
    return steps, str([each.stamps[end] for each, end in ends]), str([each.sizes[end] for each, end in ends])


class View:
    """What identifies a source's samples and files, taken before they are read, as a writer may go on."""

    def __init__(self, source: Source) -> None:
        self.source, self.dated, self.rows = source, dated(source), part_rows(source)
        self.axis = self.dated.axis if self.dated else 0
        self.stores: dict[str, list[StoredChunks]] = {}
        if source.parts and source.sample_dims:
            self.stores = stored_chunks(source, source.sample_dims[self.axis])
        self.firsts = [0 if self.dated else tag(part.path) for part in source.parts]

    @classmethod
    def of(cls, source: Source) -> View | None:
        """None for a bare array, whose samples have nothing to be known by."""
        return None if source.labels is None and not source.paths else cls(source)

    def glimpse(self, number: int) -> str:
        return glimpse(self.source.parts[number])

    def keys(self, later: Array | None = None) -> Array:
        if self.dated is not None:
            return numbered(self.dated.keys, later)
        keys = np.empty(self.source.n_samples, np.int64)
        for first, rows in zip(self.firsts, self.rows, strict=True):
            keys[rows] = np.arange(first, first + rows.stop - rows.start)
        return keys

    def keys_within_parts(self) -> Array:
        """Keys that do not depend on the other files, as repeats of a time are numbered in each afresh."""
        if self.dated is None or not self.rows:
            return self.keys()
        return np.concatenate([numbered(self.dated.keys[rows]) for rows in self.rows])

    def keys_in_part(self, number: int, rows: Array) -> Array:
        """`keys_within_parts()[rows]` for rows of one part, with no array over undated samples."""
        span = self.rows[number]
        places: Array = rows - int(span.start)
        return self.firsts[number] + places if self.dated is None else numbered(self.dated.keys[span])[places]

    def part_of(self, row: int) -> int:
        return next(number for number, rows in enumerate(self.rows) if rows.start <= row < rows.stop)

    def piece(self, number: int, keys: Keys, seen: Array | None, checksum: int | None = None) -> Piece:
        """`seen` marks the samples of the source that are absorbed; None stands for all."""
        part, rows, settled = self.source.parts[number], self.rows[number], None
        if (chunks := self.stores.get(part.path)) is not None:
            shape = [part.stop - part.start, *self.source.sample_shape[1:]]
            steps = shape[self.axis]
            if seen is not None and not seen[rows].all():
                steps = int(np.nonzero(~seen[rows].reshape(shape))[self.axis].min())
            settled = settled_stamps(chunks, steps)
        stamp, first = stamp_of(part, chunks), self.firsts[number]
        return Piece(part.path, part.size, stamp, self.glimpse(number), keys, first, checksum, settled)


@dataclass(frozen=True)
class Group:
    """One model's samples as they entered a merge.

    Attributes:
        moments: quantiles of the features' means and spreads, which do not depend on their order.
        blend: a mix of both, which does.
    """

    keys: Keys
    weight: float
    moments: list[float]
    blend: float


@dataclass(eq=False)
class Record:
    """Attributes:
    origins: a token for each fit or stream that the model descends from.
    calendar: of the samples that had times; None if none had.
    times: their keys. Those of other samples are in `pieces` alone.
    paths: files that supplied samples in some way that `pieces` cannot tell.
    skipped: samples that `fit` or `partial_fit` left out as empty or gappy, and that a writer may yet fill.
    waiting: samples that the last update found unwritten.
    recounted: how many of the samples offered to the stream had been offered before.
    weighted: whether `sample_weight` was ever given.
    recent: keys that have yet to join `times`.
    """

    origins: list[str] = field(default_factory=lambda: [secrets.token_hex(8)])
    calendar: str | None = None
    times: Keys = _NO_KEYS
    pieces: list[Piece] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    skipped: Keys = _NO_KEYS
    waiting: Keys = _NO_KEYS
    recounted: int = 0
    weighted: bool = False
    recent: list[Array] = field(default_factory=list)

    def flushed(self) -> Record:
        if self.recent:
            self.times, self.recent = self.times.with_keys(np.concatenate(self.recent)), []
        return self

    def note_times(self, keys: Array) -> None:
        self.recent.append(keys)
        if len(self.recent) >= _RECENT_BATCHES or len(keys) >= _RECENT_BATCHES:
            self.flushed()

    def note(self, view: View, seen: Array | None = None) -> None:
        """Note a source that was added whole, but for the samples that `seen` leaves out."""
        source = view.source
        if not source.parts:
            self.paths = list(dict.fromkeys([*self.paths, *source.paths]))
            if view.dated is None:
                return
        keys = view.keys() if view.dated or seen is not None else None
        within = view.keys_within_parts() if keys is not None and len(view.rows) > 1 else keys
        for number, rows in enumerate(view.rows):
            if within is None:
                own = Keys.span(view.firsts[number], rows.stop - rows.start)
            else:
                own = Keys.of(within[rows] if seen is None else within[rows][seen[rows]])
            self.pieces.append(view.piece(number, own, seen))
        if keys is not None and seen is not None:
            self.skipped = self.skipped.with_keys(keys[~seen])
        if keys is not None and view.dated:
            self.calendar = view.dated.calendar if self.calendar is None else self.calendar
            self.note_times(keys if seen is None else keys[seen])

    def all_keys(self) -> Keys:
        undated = [piece.keys.array() for piece in self.pieces if piece.first]
        times = self.flushed().times
        return times.with_keys(np.concatenate(undated)) if undated else times
