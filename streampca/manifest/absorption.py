"""Entering the new samples of a comparison in a manifest, with the files that hold them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from streampca.manifest.comparison import ADOPTED, COPY, KNOWN, NEW, RECENT, REVISED, UNWRITTEN, Comparison
from streampca.manifest.files import FileEntry, Link, joined
from streampca.manifest.keys import SampleKeys
from streampca.manifest.manifest import Manifest
from streampca.manifest.segment import StepKeys
from streampca.typing import Array


def manifest_after(found: Comparison, absorbed: Array) -> Manifest:
    """The manifest once the new samples have been offered, and those marked were absorbed.

    It is the same object where it has nothing to learn.
    """
    if not found.stale:
        return found.manifest
    manifest, keys, entered = found.manifest.copy(), found.keys, found.status == NEW
    if manifest.inherited is not None:
        entered, absorbed = (each | (found.status == ADOPTED) for each in (entered, absorbed))
    grid = keys.grid(entered)
    for part in found.stale:
        steps, series = keys.parts[part]
        links = joined([*found.settled.get(part, ()), *found.locator.links[part]])
        for own, columns in _rectangles(keys, grid[steps, series], steps.start):
            first = int(own[0]) - steps.start
            after = _segment_before(found, manifest, links, first)
            number, start = _enter(found, manifest, own, columns + series.start, absorbed, after)
            links = joined([*links, Link(number, first - start, start, manifest.segments[number].length)])
        if found.stamps.names:
            manifest.files[found.stamps.names[part]] = _entry(found, part, links, absorbed)
    if (latest := keys.newest(absorbed)) is not None and keys.scale is not None:
        manifest.note_time(latest, keys.scale)
    manifest.compact()
    return manifest if entered.any() or manifest.files != found.manifest.files else found.manifest


def _rectangles(keys: SampleKeys, marked: Array, first: int) -> Iterator[tuple[Array | range, Array]]:
    """The marked cells as steps, from `first` on, by series. Steps that no time names are consecutive."""
    if not marked.any():
        return
    patterns: dict[bytes, list[int]] = {}
    for column in range(marked.shape[1]):
        patterns.setdefault(np.packbits(marked[:, column]).tobytes(), []).append(column)
    named = keys.scale is not None and not keys.table and keys.index.unique
    for columns in patterns.values():
        steps = marked[:, columns[0]]
        edges = (np.flatnonzero(np.diff(steps, prepend=False, append=False)) + first).tolist()
        if named and len(edges) > 2:
            yield np.flatnonzero(steps) + first, np.array(columns)
        else:
            yield from ((run, np.array(columns)) for run in map(range, edges[::2], edges[1::2]))


def _segment_before(found: Comparison, manifest: Manifest, links: tuple[Link, ...], step: int) -> int | None:
    """The segment that new samples from this step of a part may lengthen, to keep segments few."""
    ending = [link for link in links if link.stop == manifest.segments[link.segment].length]
    if found.keys.scale is None or found.keys.table:
        return next((link.segment for link in ending if link.offset + link.stop == step), None)
    if ending:
        return ending[-1].segment
    return None if found.stamps.names else manifest.loose_end()


def _enter(
    found: Comparison,
    manifest: Manifest,
    steps: Array | range,
    series: Array,
    absorbed: Array,
    after: int | None,
) -> tuple[int, int]:
    keys, times = found.keys, None

    def prints(positions: slice) -> Array:
        own = steps[positions]
        rows = keys.rows(np.arange(own.start, own.stop) if isinstance(own, range) else own, series)
        return np.where(absorbed[rows], found.scan.table[rows, 1], np.nan)

    if keys.ticks is not None and keys.scale is not None:
        times = StepKeys.of(
            keys.ticks[slice(steps.start, steps.stop) if isinstance(steps, range) else steps], keys.scale
        )
    return manifest.add(keys.series[series], times, found.matcher.value_type, len(steps), prints, after)


def _entry(found: Comparison, number: int, links: tuple[Link, ...], absorbed: Array) -> FileEntry:
    keys, stamps, part = found.keys, found.stamps, found.stamps.parts[number]
    status = found.status[rows := keys.part_rows(number)]
    held = status >= KNOWN
    held |= absorbed[rows]
    count = int(np.count_nonzero(held))
    # What was put off, passed over or not placed is looked at again, although the file stays as it is.
    again = any((status == each).any() for each in (RECENT, REVISED, COPY))
    held &= status != REVISED
    shape = (part.stop - part.start, *keys.source.sample_shape[1:])
    places = held.reshape(prod(shape[: keys.axis]), shape[keys.axis], prod(shape[keys.axis + 1 :])).all(
        axis=(0, 2)
    )
    stamp, earlier = "" if again else stamps.stamp(number), found.locator.entries[number]
    if earlier and part.cut_line and earlier.count == count + 1:
        return replace(earlier, stamp=stamp)  # a fit took that line as it was
    settled = stamps.settled(number, places.size if places.all() else int(places.argmin()))
    return FileEntry(stamp, len(status), count, int(np.count_nonzero(status == UNWRITTEN)), links, *settled)
