"""New samples that several files of one source hold, as a log and its backup do."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from streampca.errors import InputError
from streampca.manifest.fingerprints import tolerance
from streampca.manifest.locating import Locator, copy_or_new_error
from streampca.manifest.search import PrintIndex, changes, run_offsets, shortest_run
from streampca.manifest.segment import HEAD
from streampca.runs import PAGE
from streampca.typing import Array

_PROBE = 4096  # leading new rows of a file, by which it is sought in the others


class Overlaps:
    """Finds the files whose new samples start within those of another, where the source has one series."""

    def __init__(self, locator: Locator, new: Array) -> None:
        self.locator, self.matcher, self.keys, self.new = locator, locator.matcher, locator.keys, new
        self.tolerance = tolerance(self.matcher.value_type, self.matcher.value_type)
        self.spans: list[slice] = []
        self.parts: list[int] = []
        for part in locator.stale:
            if new[rows := self.keys.part_rows(part)].any():
                self.spans.append(rows)
                self.parts.append(part)

    def _prints(self, rows: Array | slice) -> tuple[Array, Array]:
        table = self.matcher.scan.table[rows]
        return table[:, 1], table[:, 0] * self.tolerance

    def _probe(self, span: slice) -> tuple[Array, Array]:
        """The first new rows that are evidence of a copy, or else just the first; and their fingerprints."""
        first = span.start + int(self.new[span].argmax())
        prints, slack = self._prints(slice(first, min(first + _PROBE, span.stop)))
        places = changes(prints, slack)[:64]
        places = places if len(places) else np.zeros(1, int)
        return places + first, prints[places]

    def _agree(self, rows: slice, shift: int) -> bool:
        ticks, read = self.keys.ticks, self.matcher.read
        for start in range(rows.start, rows.stop, PAGE):
            ours = slice(start, min(start + PAGE, rows.stop))
            theirs = slice(ours.start + shift, ours.stop + shift)
            if ticks is not None and not np.array_equal(ticks[ours], ticks[theirs]):
                return False
            (prints, slack), (others, _) = self._prints(ours), self._prints(theirs)
            if ((np.abs(prints - others) > slack) & read[ours] & read[theirs]).any():
                return False
        return True

    def _is_run(self, rows: slice, shift: int) -> bool:
        return len(changes(*self._prints(rows))) == rows.stop - rows.start and self._agree(rows, shift)

    def _shifts(self) -> Iterator[tuple[int, int, int, int]]:
        """A file, another that may hold its first new rows, how far on, and the run that would show it."""
        probes = [self._probe(span) for span in self.spans]
        starts, lengths = np.array([(span.start, span.stop - span.start) for span in self.spans]).T
        firsts, ticks = np.array([prints[0] for _, prints in probes]), self.keys.ticks
        for start in range(starts[0], self.spans[-1].stop, PAGE):
            page = slice(start, min(start + PAGE, self.spans[-1].stop))
            if not len(rows := np.flatnonzero(self.new[page])):
                continue
            prints, slack = self._prints(page)
            index = PrintIndex(prints[rows], slack[rows], rows)
            fewest = max(self.locator.shortest_run, shortest_run(index.prints, index.slack, copies=2))
            itself = np.array([page.start <= places[0] < page.stop for places, _ in probes])
            for number in np.flatnonzero(index.counts(firsts) > itself).tolist():
                places, wanted = probes[number]
                if ticks is not None:
                    found = run_offsets(places[:1], wanted, prints, slack) + places[0] + start
                    found = found[ticks[found] == ticks[places[0]]]
                elif len(places) >= fewest:  # periodic values would give any number
                    found = run_offsets(places[:fewest], wanted, prints, slack)[:HEAD] + places[0] + start
                else:  # only a whole file could be its copy
                    found = starts[lengths == lengths[number]] + places[0] - starts[number]
                    found = found[(found >= start) & (found < page.stop)]
                    found = found[np.abs(prints[found - start] - wanted[0]) <= slack[found - start]]
                for row in found[self.new[found]].tolist():
                    if (other := int(np.searchsorted(starts, row, "right")) - 1) != number:
                        yield number, other, row - int(places[0]), fewest

    def repeats(self) -> Array:
        """The new rows that an earlier file holds too. The two must agree wherever they overlap."""
        found = np.zeros(len(self.new), bool)
        for number, other, shift, fewest in self._shifts() if len(self.spans) > 1 else ():
            own, theirs = self.spans[number], self.spans[other]
            rows = slice(max(own.start, theirs.start - shift), min(own.stop, theirs.stop - shift))
            earlier, later = rows, slice(rows.start + shift, rows.stop + shift)
            earlier, later = (later, earlier) if shift < 0 else (earlier, later)
            if found[later].all():
                continue
            names = [self.locator.stamps.shown(self.parts[each]) for each in sorted((number, other))]
            if not self._agree(rows, shift):
                first = rows.start + int(self.new[rows].argmax())
                if fewest == 1 and first + 2 <= rows.stop and self._is_run(slice(first, first + 2), shift):
                    raise InputError(
                        f"{names[0]} and {names[1]} share new samples, but disagree on others: pass only one"
                    )
                continue
            evidence = len(changes(*self._prints(slice(rows.start, min(rows.start + PAGE, rows.stop)))))
            whole = rows == own and rows.stop - rows.start == theirs.stop - theirs.start
            if self.keys.ticks is not None or evidence >= max(fewest, 1 if whole else 2):
                found[later] |= self.new[later] & self.new[earlier]
            elif whole:
                raise copy_or_new_error(names[1])
        return found
