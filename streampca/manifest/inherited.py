"""Samples that release 0.1.0 absorbed. It kept their times or files, and no fingerprints.

An update that finds them in a source gives them fingerprints, which then take precedence.
"""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.layout.times import sample_stamps
from streampca.locations import digest
from streampca.manifest.keys import SampleKeys, series_tags, tag
from streampca.readers import Part
from streampca.readers.storage import blame
from streampca.runs import Runs

TURN = tag("turn")  # from a key to that of the next sample with the same time
_EXCERPT_BYTES = 8192


@dataclass(frozen=True, eq=False)
class InheritedFile:
    """Attributes:
    path, name: digests of the path, and of its last part.
    stamp: a digest of the size and the time of modification.
    excerpt: a digest of the size, the start, the middle and the end of a local file; else "".
    count: the samples that were taken from it.
    rows: which those were, where they had no times.
    """

    path: str
    name: str
    stamp: str
    excerpt: str
    count: int
    rows: Runs | None = None


def _excerpt(part: Part) -> str:
    if not os.path.isfile(part.path):
        return ""
    found = hashlib.blake2b(str(part.size).encode(), digest_size=8)
    with blame(part.path), open(part.path, "rb", buffering=0) as handle:
        for start in (0, part.size // 2, max(0, part.size - _EXCERPT_BYTES)):
            handle.seek(start)
            found.update(handle.read(_EXCERPT_BYTES))
    return found.hexdigest()


def time_keys(keys: SampleKeys) -> Array:
    """The release's key for each sample: microseconds, plus the series' tag, plus a turn for a repeat."""
    times = sample_stamps(keys.source)
    assert times is not None
    found = np.asarray(np.fmod(np.rint(times.values * 1e6), 2.0**62), np.int64)
    found += np.broadcast_to(series_tags(keys.source), keys.source.sample_shape).ravel()
    order = np.argsort(found, kind="stable")
    ranked = found[order]
    found[order] += (np.arange(len(found)) - np.searchsorted(ranked, ranked)) * TURN
    return found


@dataclass(frozen=True, eq=False)
class Inherited:
    """Attributes:
    calendar: of the samples that had times; None if none had.
    times: their keys, ascending.
    paths: digests of the files that supplied samples through another library.
    """

    calendar: str | None
    times: Runs
    files: tuple[InheritedFile, ...]
    paths: tuple[str, ...]

    @cached_property
    def by_path(self) -> dict[str, InheritedFile]:
        return {file.path: file for file in self.files}

    def is_intact(self, keys: SampleKeys, number: int) -> bool:
        part, rows = keys.source.parts[number], keys.part_rows(number)
        file = self.by_path.get(digest(part.path))
        return file is not None and (file.stamp, file.count) == (
            digest(part.size, part.stamp),
            rows.stop - rows.start,
        )

    def _file_of(self, part: Part) -> InheritedFile | None:
        if (file := self.by_path.get(digest(part.path))) is not None:
            return file
        excerpt, name = _excerpt(part), digest(os.path.basename(part.path))
        return next((f for f in self.files if (f.excerpt == excerpt if f.excerpt else f.name == name)), None)

    def claims(self, keys: SampleKeys, stale: list[int], among: Array) -> Array:
        """Those of the rows `among` that have the time, or the file and row, of an inherited sample."""
        source = keys.source
        if keys.scale is not None and self.calendar is not None:
            return np.asarray(among & np.isin(time_keys(keys), self.times.array()))
        untold = {*self.paths, *(() if source.parts else self.by_path)}
        if path := next((path for path in source.paths if digest(path) in untold), None):
            raise InputError(
                f"the model cannot tell which samples of {path} it has: fit the path itself afresh"
            )
        claimed = np.zeros(len(among), bool)
        for number in stale if source.parts else ():
            if (file := self._file_of(source.parts[number])) is not None and file.rows is not None:
                own, rows = claimed[keys.part_rows(number)], file.rows.array()
                own[rows[rows < len(own)]] = True
        return claimed & among

    def check_unverified(self, keys: SampleKeys, stale: list[int], claimed: Array) -> None:
        """Dates name their samples. Otherwise only the file that they came from can speak for them."""
        if keys.scale is not None and keys.scale.calendar and not keys.table and keys.index.unique:
            return
        parts = keys.source.parts
        for number in stale:
            if claimed[keys.part_rows(number)].any() and not (
                parts and digest(parts[number].path) in self.by_path
            ):
                raise InputError(
                    f"{parts[number].path if parts else 'the data'} may hold samples that release 0.1.0 "
                    "absorbed, which can be compared only all together: pass all the earlier data too, or "
                    "add just the new samples with `partial_fit`"
                )

    def joined(self, other: Inherited) -> Inherited:
        times = Runs.of(np.union1d(self.times.array(), other.times.array()))
        calendar = other.calendar if self.calendar is None else self.calendar
        return Inherited(calendar, times, self.files + other.files, self.paths + other.paths)
