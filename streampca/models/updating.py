"""Comparing a source with a model's record: what is new, what must wait, and what has changed."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.graph import Resources
from streampca.models.fitted import Fitted
from streampca.models.keys import Keys
from streampca.models.record import Piece, Record, View, settled_stamps, stamp_of
from streampca.models.tails import covering, tail_of, tail_rows
from streampca.solvers.scanning import Boxes, scan


def _changed(name: str, how: str) -> InputError:
    return InputError(
        f"{name} {how}, and samples cannot be taken out of a model: restore it, leave it out, or fit afresh "
        "(ensemble members need a `member` coordinate)"
    )


def _check_comparable(record: Record, view: View) -> None:
    source, groups = view.source, [group.keys for group in record.groups]
    if Keys.union(groups).count < sum(keys.count for keys in groups):
        raise InputError(
            "the model holds ensemble members that no coordinate tells apart, so `update` cannot know whose "
            "samples are new: update each member's model and merge again, or use `partial_fit`"
        )
    if view.dated is not None:
        if record.calendar not in (None, view.dated.calendar):
            raise InputError("the model's times are of another calendar or kind than these: convert them")
        untold = {piece.path for piece in record.pieces if piece.first}
    elif record.calendar is not None:
        raise InputError(
            "the model knows its samples by time, but some of these have none: if they are being written, "
            "wait until that ends; else add them with `partial_fit`"
        )
    elif sum(rows.stop - rows.start for rows in view.rows) != source.n_samples:
        raise InputError("`update` tells samples apart by time or by file: give paths, or use `partial_fit`")
    else:
        untold = set(record.paths)
    if path := next((path for path in source.paths if path in untold), None):
        raise InputError(f"the model cannot tell which samples of {path} it has: fit the path itself afresh")


@dataclass(eq=False)
class Comparison:
    """Attributes:
    same_samples: whether the marked samples are all that the model has; None if they cannot be compared.
    seen: the samples of the source that the model has absorbed.
    homes: for each recorded piece, the part that it now is.
    intact: the parts that are as they were.
    suspects: the pieces whose samples must be read to see if they have changed, with their rows.
    """

    record: Record
    view: View
    order: Array | None
    previous: Fitted | None
    resources: Resources
    same_samples: Callable[[Array], bool | None]
    homes: dict[int, int] = field(default_factory=dict)
    intact: set[int] = field(default_factory=set)
    suspects: list[tuple[Piece, Array]] = field(default_factory=list)

    def __post_init__(self) -> None:
        _check_comparable(self.record, self.view)
        view, known = self.view, {piece.path for piece in self.record.pieces}
        self._find_homes(known)
        later = np.ones(view.source.n_samples, bool)
        for number in self.homes.values():
            later[view.rows[number]] = False
        self.keys = view.keys(later)
        self.seen = self.record.all_keys().holds(self.keys)
        ranks = np.argsort(self.keys, kind="stable")
        ranked = self.keys[ranks]
        for index, piece in enumerate(self.record.pieces):
            own = piece.keys.array()
            places = np.searchsorted(ranked[:-1], own)
            self._judge(index, piece, ranks[places[ranked[places] == own]])

    def _find_homes(self, known: set[str]) -> None:
        """A file is known by its path; one that was copied or moved, by some of its bytes or by its name."""
        view, parts = self.view, self.view.source.parts
        by_path = {part.path: number for number, part in enumerate(parts)}
        strangers = {
            view.glimpse(number) or os.path.basename(part.path): number
            for number, part in enumerate(parts)
            if part.path not in known
        }
        for index, piece in enumerate(self.record.pieces):
            number = by_path.get(piece.path)
            if number is None:
                number = strangers.pop(piece.glimpse or os.path.basename(piece.path), None)
            if number is not None and bool(piece.first) == (view.dated is None):
                self.homes[index], view.firsts[number] = number, piece.first

    def _judge(self, index: int, piece: Piece, rows: Array) -> None:
        view, number, whole = self.view, self.homes.get(index), len(rows) == piece.keys.count
        if number is not None and not whole and view.source.parts[number].path != piece.path:
            if piece.first:
                raise _changed(view.source.parts[number].path, f"is named like {piece.path} but is shorter")
            del self.homes[index]
            return
        if number is None:
            if whole and len(rows) and view.source.parts:
                self.suspects.append((piece, rows))
            return
        part, span = view.source.parts[number], view.rows[number]
        if not whole:
            raise _changed(part.path, "has changed: it lacks samples that the model took from it")
        chunks = view.stores.get(part.path)
        revised = view.source.options.get("duplicates") in ("first", "last")
        if revised and ((rows < span.start) | (rows >= span.stop)).any():
            self.suspects.append((piece, rows))
        elif piece.stamp and (part.size, stamp_of(part, chunks)) == (piece.size, piece.stamp):
            self.intact.add(number)
        elif len(rows):
            # An append rewrites the last chunk, so stamps tell of a change only in the ones before it.
            appended = not piece.stamp or not self.seen[span].all()
            steps, stamp, _ = piece.settled or (0, "", "")
            if not (chunks and appended and settled_stamps(chunks, steps)[1] == stamp):
                self.suspects.append((piece, rows))
            elif piece.tail is not None:
                keys, checksum = piece.tail
                self.suspects.append((replace(piece, checksum=checksum), rows[keys.holds(self.keys[rows])]))
            elif len(tail_rows(view, number, self.seen)):
                self.suspects.append((piece, rows))

    def _expected(self, fills: Array | None) -> Array | None:
        """The source's columns in which a written sample differs from an unwritten one."""
        if (fitted := self.previous) is None:
            return None
        mean, variance = map(fitted.spread, (fitted.preprocessor.mean, fitted.eigensystem.feature_variance))
        if self.order is not None:
            mean, variance = mean[self.order], variance[self.order]
        expected: Array = ~np.isnan(mean)
        telling = expected if fills is None else expected & ((mean != fills) | (variance > 0))
        return telling if telling.any() else expected

    def _fills(self) -> Array | None:
        source = self.view.source
        if not self.view.stores:
            return None
        fills = np.full(len(source.fields), np.nan)
        if source.options.get("absent_chunks") != "fill":
            for chunks in list(self.view.stores.values())[-1]:
                fills[chunks.field] = chunks.fill
        return np.repeat(fills, [prod(source.feature_sizes(each).values()) for each in source.fields])

    def _look(self, wanted: Array, with_checksums: bool) -> tuple[Array, Array]:
        """For every sample, whether it must wait, and its checksum. Only the wanted ones are read."""
        view = self.view
        waiting, checksums = np.zeros(len(wanted), bool), np.zeros(len(wanted), np.uint64)
        if not wanted.any():
            return waiting, checksums
        (source, rows), fills = covering(view, wanted), self._fills()
        steps = np.unravel_index(rows, view.source.sample_shape or (1,))[view.axis]
        features = np.arange(source.n_features) if self.order is None else self.order
        if (expected := self._expected(fills)) is None:
            boxes = Boxes.of(source, fills, np.ones(source.n_features, bool))
            expected = boxes.spread(scan(source, boxes, steps, self.resources).last >= 0)
            expected |= not expected.any()
        boxes = Boxes.of(source, fills, expected)
        found = scan(source, boxes, steps, self.resources, features if with_checksums else None)
        waiting[rows], checksums[rows] = found.waiting(steps), found.checksums
        for part, span in zip(view.source.parts, view.rows, strict=True):
            # A time that is announced but not written reads as the origin of the time axis.
            if part.path in view.stores and len(keys := self.keys[span]) > 2 and keys[-1] < keys[0] < keys[1]:
                waiting[span.stop - 1] |= len(view.source.sample_dims) == 1
        return waiting, checksums

    def _looks_unchanged(self, piece: Piece, rows: Array) -> bool:
        """Where the values cannot be compared: the file has grown, or its bytes are of the same sort."""
        view = self.view
        number = next(n for n, span in enumerate(view.rows) if span.start <= rows[0] < span.stop)
        if piece.settled and (chunks := view.stores.get(view.source.parts[number].path)):
            return settled_stamps(chunks, piece.settled[0])[2] == piece.settled[2]
        grown = view.source.parts[number].path == piece.path and not self.seen[view.rows[number]].all()
        return grown or bool(piece.glimpse and view.glimpse(number) == piece.glimpse)

    def _verify(self, checksums: Array) -> None:
        unproven = []
        for piece, rows in self.suspects:
            if piece.checksum is None:
                unproven.append((piece, rows))
            elif int(checksums[rows].sum()) != piece.checksum:
                raise _changed(
                    self._name(rows), f"has changed: its values are not those read from {piece.path}"
                )
        source = self.view.source
        # Data that brings nothing new may be another member's, unless it comes from where the model's did.
        foreign = self.seen.all() and not self.homes and not self.suspects
        if source.parts:
            foreign = foreign and not set(source.paths) & set(self.record.paths)
        if not unproven and not (foreign and (source.parts or source.in_memory)):
            return
        same = self.same_samples(self.seen)
        if same is False:
            names = list(dict.fromkeys(self._name(rows) for _, rows in unproven)) or ["the data"]
            name = names[0] + (f", or one of {len(names) - 1} more," if len(names) > 1 else "")
            raise _changed(name, "has changed: its values are not those that the model absorbed")
        for piece, rows in unproven if same is None else ():
            if not self._looks_unchanged(piece, rows):
                raise _changed(self._name(rows), "seems to have changed since the model absorbed it")

    def _name(self, rows: Array) -> str:
        spans = zip(self.view.source.parts, self.view.rows, strict=True)
        return next(part.path for part, span in spans if span.start <= rows[0] < span.stop)

    def outcome(self) -> tuple[Array, Record]:
        """The samples to add, and the record once they are; the same object if it has nothing to learn."""
        view, record = self.view, self.record
        stale = [number for number in range(len(view.rows)) if number not in self.intact]
        pending, reread = np.full(len(self.seen), not view.rows), np.zeros(len(self.seen), bool)
        for number in stale:
            pending[view.rows[number]] = True
        pending &= ~self.seen
        for piece, rows in self.suspects:
            reread[rows] |= piece.settled is None or piece.checksum is not None
        for number in stale:
            reread[tail_rows(view, number, self.seen)] = True
        waiting, checksums = self._look(pending | reread, bool(view.rows))
        self._verify(checksums)
        new = pending & ~waiting
        seen, read = self.seen | new, pending | reread

        pieces = [piece for index, piece in enumerate(record.pieces) if index not in self.homes]
        pieces += [
            replace(record.pieces[index], path=view.source.parts[number].path)
            for index, number in self.homes.items()
            if number in self.intact
        ]
        for number in stale:
            rows = np.flatnonzero(seen[view.rows[number]]) + view.rows[number].start
            known = view.source.parts[number].path not in view.stores and read[rows].all()
            checksum = int(checksums[rows].sum()) if known else None
            piece, last = (
                view.piece(number, Keys.of(self.keys[rows]), seen, checksum),
                tail_rows(view, number, seen),
            )
            pieces.append(replace(piece, tail=tail_of(self.keys[last], checksums[last])))
        left = Keys.of(self.keys[~seen])
        if not new.any() and set(pieces) == set(record.pieces) and left == record.waiting:
            return new, record
        skipped = record.skipped.array()
        return new, replace(
            record,
            calendar=view.dated.calendar if view.dated else None,
            times=record.times.with_keys(self.keys[new]) if view.dated else record.times,
            pieces=pieces,
            paths=list(dict.fromkeys([*record.paths, *(() if view.rows else view.source.paths)])),
            skipped=Keys.of(skipped[~(filled := np.isin(skipped, self.keys[new]))]),
            waiting=left,
            recounted=record.recounted + int(filled.sum()),
            recent=[],
        )
