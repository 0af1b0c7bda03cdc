"""What a manifest keeps of files. It only decides which need reading again, and never what they hold."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from streampca.locations import digest
from streampca.manifest.keys import SampleKeys
from streampca.readers import Part
from streampca.readers.stamps import stored_chunks
from streampca.readers.storage import describe


class Link(NamedTuple):
    """A file holds positions `start:stop` of a segment, and position 0 would be its step `offset`."""

    segment: int
    offset: int
    start: int
    stop: int


def joined(links: Iterable[Link]) -> tuple[Link, ...]:
    """With those that meet or overlap made one."""
    result: list[Link] = []
    for link in sorted(links):
        if result and result[-1][:2] == link[:2] and link.start <= result[-1].stop:
            link = result[-1]._replace(stop=max(link.stop, result.pop().stop))
        result.append(link)
    return tuple(result)


@dataclass(frozen=True)
class FileEntry:
    """A file or store as it was when it was last read.

    Attributes:
        stamp: changes with any write; "" where the file must be read again in any case.
        length: its samples.
        count: those that were absorbed from it, or found in it.
        waiting: those that were unwritten.
        links: the absorbed samples that it held.
        settled, settled_stamp: for a store, its leading steps that were dealt with and fill whole chunks,
            and a stamp of those chunks.
    """

    stamp: str
    length: int
    count: int
    waiting: int = 0
    links: tuple[Link, ...] = ()
    settled: int = 0
    settled_stamp: str = ""


class FileStamps:
    """The state of a source's files, taken before they are read, as a writer may go on."""

    def __init__(self, keys: SampleKeys) -> None:
        source = keys.source
        self.parts, self.names = source.parts, [digest(part.path) for part in source.parts]
        self.stores = {}
        if source.parts and source.sample_dims:
            self.stores = stored_chunks(source, source.sample_dims[keys.axis])
        # These decide which values are read from the same bytes.
        self._reading = [each.name for each in source.fields], sorted(source.options.items())

    def shown(self, number: int) -> str:
        return self.parts[number].path if self.parts else "the data"

    def stamp(self, number: int) -> str:
        part = self.parts[number]
        if (chunks := self.stores.get(part.path)) is None:
            return self._file_stamp(part) if part.stamp else ""
        stamps = [each.stamps[-1] for each in chunks]
        return digest(self._reading, part.size, part.stamp, stamps) if chunks[0].listed else ""

    def _file_stamp(self, part: Part) -> str:
        return digest(self._reading, part.size, part.stamp, part.ctime)

    def settled(self, number: int, steps: int) -> tuple[int, str]:
        """How many of these leading steps of a store fill whole chunks, and a stamp of those."""
        chunks = self.stores.get(self.parts[number].path)
        if chunks is None or not chunks[0].listed:
            return 0, ""
        steps = min(steps - steps % each.length for each in chunks)
        stamps = [each.stamps[min(-(-steps // each.length), len(each.stamps) - 1)] for each in chunks]
        return steps, digest(self._reading, stamps)

    def unchanged_neighbours(self, entries: dict[str, FileEntry]) -> Iterable[tuple[str, FileEntry]]:
        """The local files that lie beside the source's own, just as they were read."""
        for folder in {os.path.dirname(part.path) for part in self.parts if os.path.isfile(part.path)}:
            for path in (os.path.join(folder, name) for name in os.listdir(folder)):
                if (entry := entries.get(digest(path))) is not None and os.path.isfile(path):
                    file = describe(path, None, path)
                    if entry.stamp == self._file_stamp(Part(path, file.size, file.stamp, 0, 0, file.ctime)):
                        yield path, entry
