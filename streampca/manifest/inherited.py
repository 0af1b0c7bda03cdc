"""Samples that release 0.1.0 absorbed. It kept their times or files, and no fingerprints.

An update that finds them in a source gives them fingerprints, which then take precedence.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampca.errors import InputError
from streampca.layout.times import sample_stamps
from streampca.locations import digest
from streampca.manifest.keys import SampleKeys, series_tags, tag
from streampca.readers import Part
from streampca.readers.storage import wrap_io_errors
from streampca.runs import Runs
from streampca.typing import Array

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
    with wrap_io_errors(part.path), open(part.path, "rb", buffering=0) as handle:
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
        """Whether a file need not be read. One without times must, as nothing else could find it again."""
        part, rows = keys.source.parts[number], keys.part_rows(number)
        if (file := self.by_path.get(digest(part.path))) is None or file.rows is not None:
            return False
        return (file.stamp, file.count) == (digest(part.size, part.stamp), rows.stop - rows.start)

    def _file_of(
        self, part: Part, length: int, present: set[str], adopted: Collection[str]
    ) -> InheritedFile | None:
        """By its path; or if it may have been moved, by some of its bytes, or by its name if it has grown."""
        if (file := self.by_path.get(digest(part.path))) is not None:
            return None if file.path in adopted else file
        excerpt, name = _excerpt(part), digest(os.path.basename(part.path))
        for file in self.files:
            named = file.name == name and file.path not in present
            if (excerpt and file.excerpt == excerpt and file.path not in adopted) or (
                named and (not excerpt or length > file.count)
            ):
                return file
        return None

    def claims(self, keys: SampleKeys, stale: list[int], among: Array, adopted: Collection[str]) -> Array:
        """Those of the rows `among` that have the time, or the file and row, of an inherited sample.

        `adopted` are the files whose samples have been given fingerprints.
        """
        source = keys.source
        if keys.scale is not None and self.calendar is not None:
            return np.asarray(among & np.isin(time_keys(keys), self.times.array()))
        untold = {*self.paths, *(() if source.parts else self.by_path)}
        if path := next((path for path in source.paths if digest(path) in untold), None):
            raise InputError(
                f"the model cannot tell which samples of {path} it has: fit the path itself afresh"
            )
        claimed = np.zeros(len(among), bool)
        present = {*adopted, *(digest(path) for path in source.paths)}
        for number in stale if source.parts else ():
            own = claimed[keys.part_rows(number)]
            file = (
                self._file_of(source.parts[number], len(own), present, adopted)
                if among[keys.part_rows(number)].any()
                else None
            )
            if file is not None and file.rows is not None:
                rows = file.rows.array()
                own[rows[rows < len(own)]] = True
        return claimed & among

    def check_unverified(self, keys: SampleKeys, stale: list[int], claimed: Array) -> None:
        """Dates name their samples. Otherwise only the file that they came from can speak for them."""
        parts = keys.source.parts
        for number in stale if parts else ():
            file = self.by_path.get(digest(parts[number].path))
            if file and claimed[keys.part_rows(number)].all() and file.excerpt != _excerpt(parts[number]):
                raise InputError(
                    f"{parts[number].path} has changed since release 0.1.0 absorbed it, and its samples "
                    "can be compared only all together: pass all the earlier data too, or revised='keep'"
                )
        if keys.scale is not None and keys.scale.calendar and not keys.table and keys.index.unique:
            return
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
