"""Samples inherited from a model of release 0.1.0, which kept their times or files but no fingerprints.

An update that finds such samples in a source gives them fingerprints, which take precedence from then on.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampca.errors import InputError
from streampca.layout.times import identifying_sample_times
from streampca.locations import digest
from streampca.manifest.keys import SampleKeys, label_hash, series_hashes
from streampca.model_file.records import CompressedIntegers
from streampca.readers import Source
from streampca.readers.filesystem import wrap_io_errors
from streampca.readers.source import SourceFile
from streampca.typing import Array

_REPEAT_OFFSET = label_hash("turn")  # what the release added to a key for each repeat of its time
_EXCERPT_BYTES = 8192


@dataclass(frozen=True, eq=False)
class InheritedFile:
    """A file that release 0.1.0 read.

    Attributes
    ----------
    path, name
        Digests of the path, and of its last component.
    signature
        A digest of the size and the modification time.
    excerpt
        A digest of the size and the first, middle and last bytes of a local file; otherwise "".
    rows
        Which of its samples were absorbed, if they had no times.
    """

    path: str
    name: str
    signature: str
    excerpt: str
    n_samples: int
    rows: CompressedIntegers | None = None


def _read_excerpt(part: SourceFile) -> str:
    if not os.path.isfile(part.path):
        return ""
    excerpt = hashlib.blake2b(str(part.size).encode(), digest_size=8)
    with wrap_io_errors(part.path), open(part.path, "rb", buffering=0) as handle:
        for start in (0, part.size // 2, max(0, part.size - _EXCERPT_BYTES)):
            handle.seek(start)
            excerpt.update(handle.read(_EXCERPT_BYTES))
    return excerpt.hexdigest()


def _release_keys(source: Source) -> Array:
    """The release's key for each sample: microseconds, plus its series' hash, plus an offset if repeated."""
    times = identifying_sample_times(source)
    assert times is not None
    keys = np.asarray(np.fmod(np.rint(times.values * 1e6), 2.0**62), np.int64)
    hashes = series_hashes(source, format)  # its files tell the member 1.0 from the member 1
    keys += np.broadcast_to(hashes, source.sample_shape).ravel()
    order = np.argsort(keys, kind="stable")
    ranked = keys[order]
    keys[order] += (np.arange(len(keys)) - np.searchsorted(ranked, ranked)) * _REPEAT_OFFSET
    return keys


@dataclass(frozen=True, eq=False)
class InheritedSamples:
    """All that release 0.1.0 recorded of a model's samples.

    Attributes
    ----------
    calendar
        The calendar of the samples that had times; None if none had.
    times
        The keys of those samples, ascending.
    other_paths
        Digests of the files that were read through another library, so that their rows are unknown.
    """

    calendar: str | None
    times: CompressedIntegers
    files: tuple[InheritedFile, ...]
    other_paths: tuple[str, ...]

    @cached_property
    def _by_path(self) -> dict[str, InheritedFile]:
        return {file.path: file for file in self.files}

    def can_skip(self, keys: SampleKeys, number: int) -> bool:
        """Whether a part is unchanged and has times. One without must be read, to be found after a move."""
        part, rows = keys.source.files[number], keys.parts[number].rows
        if (file := self._by_path.get(digest(part.path))) is None or file.rows is not None:
            return False
        return (file.signature, file.n_samples) == (digest(part.size, part.version), rows.stop - rows.start)

    def _file_of(
        self, part: SourceFile, n_samples: int, present: set[str], fingerprinted: Collection[str]
    ) -> InheritedFile | None:
        """Identify a part by its path; if it was moved, by its excerpt; and if it also grew, by its name."""
        if (file := self._by_path.get(digest(part.path))) is not None:
            return None if file.path in fingerprinted else file
        excerpt, name = _read_excerpt(part), digest(os.path.basename(part.path))
        for file in self.files:
            if excerpt and file.excerpt == excerpt and file.path not in fingerprinted:
                return file
            if file.name == name and file.path not in present and (not excerpt or n_samples > file.n_samples):
                return file
        return None

    def find(
        self, keys: SampleKeys, parts: list[int], candidates: Array, fingerprinted: Collection[str]
    ) -> Array:
        """Mask the `candidates` rows that have the time, or the file and row, of an inherited sample.

        `fingerprinted` are the digests of the paths whose samples have been given fingerprints.
        """
        source = keys.source
        if keys.scale is not None and self.calendar is not None:
            return np.asarray(candidates & np.isin(_release_keys(source), self.times.to_array()))
        unknown_rows = {*self.other_paths, *(() if source.files else self._by_path)}
        if path := next((path for path in source.paths if digest(path) in unknown_rows), None):
            raise InputError(
                f"the model cannot tell which samples of {path} it has: fit the path itself afresh"
            )
        found = np.zeros(len(candidates), bool)
        present = {*fingerprinted, *(digest(path) for path in source.paths)}
        for number in parts if source.files else ():
            if not candidates[rows := keys.parts[number].rows].any():
                continue
            n_samples = rows.stop - rows.start
            file = self._file_of(source.files[number], n_samples, present, fingerprinted)
            if file is not None and file.rows is not None:
                absorbed = file.rows.to_array()
                found[rows][absorbed[absorbed < n_samples]] = True
        return found & candidates

    def check_unverified(self, keys: SampleKeys, parts: list[int], found: Array) -> None:
        """Refuse rows whose values cannot be checked, unless unique dates or their own file identify them."""
        source = keys.source
        files = {n: self._by_path.get(digest(source.files[n].path)) if source.files else None for n in parts}
        for number, file in files.items():
            if (
                file
                and found[keys.parts[number].rows].all()
                and file.excerpt != _read_excerpt(source.files[number])
            ):
                raise InputError(
                    f"{keys.part_name(number)} has changed since release 0.1.0 absorbed it, and its samples "
                    "can be compared only all together: pass all the earlier data too, or revised='keep'"
                )
        if keys.scale is not None and keys.scale.calendar and keys.has_unique_times:
            return
        for number, file in files.items():
            if not file and found[keys.parts[number].rows].any():
                raise InputError(
                    f"{keys.part_name(number)} may hold samples that release 0.1.0 "
                    "absorbed, which can be compared only all together: pass all the earlier data too, or "
                    "add just the new samples with `partial_fit`"
                )

    def union(self, other: InheritedSamples) -> InheritedSamples:
        times = CompressedIntegers.of(np.union1d(self.times.to_array(), other.times.to_array()))
        calendar = other.calendar if self.calendar is None else self.calendar
        return InheritedSamples(
            calendar, times, self.files + other.files, self.other_paths + other.other_paths
        )
