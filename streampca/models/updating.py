"""Comparing a source with a model's record: what is new, what must wait, and what has changed."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.graph import Resources
from streampca.models.claims import Opener, compare_claims
from streampca.models.fitted import Fitted
from streampca.models.keys import TURN, Keys
from streampca.models.record import Piece, Record, View, settled_stamps, stamp_of
from streampca.models.tails import tail_of, tail_rows
from streampca.models.waiting import look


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
    offered: how many samples the model's stream has been given.
    keys, within: each sample's key among all those of the source, and among those of its file.
    seen: the samples of the source that the model has absorbed.
    claimed: those of them for which only their key speaks.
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
    reopen: Opener
    offered: int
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
        self.keys, self.within, self.known = (
            view.keys(later),
            view.keys_within_parts(),
            self.record.all_keys(),
        )
        self.held, self.seen = self.known.holds(self.keys), np.zeros(len(later), bool)
        self.ranks = np.argsort(self.keys, kind="stable")
        self.ranked = self.keys[self.ranks]
        found = {index: self._rows_of(index) for index in self.homes}
        for index, rows in found.items():
            if self._is_whole(index, rows):
                self.seen[rows] = True
            else:
                del self.homes[index]
        self.claimed = self.held & ~self.seen & (view.dated is not None)
        if view.dated is not None and self.claimed.any():
            # A time's second row, beside the one that the model has, is another sample.
            self.claimed &= ~np.isin(view.dated.keys, view.dated.keys[self.seen])
        self.seen |= self.claimed
        if self.claimed.any() and view.source.parts:
            self._check_claims()
        for index, number in self.homes.items():
            self._judge(self.record.pieces[index], number, found[index])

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
        # At the path that a file first had stands that file, grown, or else one that `_judge` refuses.
        homed = set(self.homes.values())
        free = {first: number for number, first in enumerate(view.firsts) if first and number not in homed}
        for index, piece in enumerate(self.record.pieces):
            if index not in self.homes and piece.first in free:
                self.homes[index] = free.pop(piece.first)

    def _rows_of(self, index: int) -> Array:
        """In its own file; or else anywhere, as the reader takes a repeated time from only one."""
        keys = self.record.pieces[index].keys
        if index in self.homes:
            span = self.view.rows[self.homes[index]]
            if len(rows := np.flatnonzero(keys.holds(self.within[span]))) == keys.count:
                return rows + int(span.start)
        places = np.searchsorted(self.ranked[:-1], own := keys.array())
        return np.asarray(self.ranks[places[self.ranked[places] == own]])

    def _is_whole(self, index: int, rows: Array) -> bool:
        piece, path = self.record.pieces[index], self.view.source.parts[self.homes[index]].path
        if len(rows) == piece.keys.count:
            return True
        if path == piece.path:
            raise _changed(path, "has changed: it lacks samples that the model took from it")
        if piece.first:
            raise _changed(path, f"is named like {piece.path} but is shorter")
        return False

    def _check_claims(self) -> None:
        view, pieces = self.view, self.record.pieces
        absent = {index: piece for index, piece in enumerate(pieces) if index not in self.homes}
        if view.source.options.get("duplicates") != "first":
            compared, new = compare_claims(
                view, self.order, self.claimed, absent.values(), self.reopen, self.resources
            )
            self.seen[compared], self.claimed[compared] = not new, False
        claimed = self.claimed.copy()
        for index, piece in absent.items():
            if 0 < len(rows := self._rows_of(index)) == piece.keys.count and claimed[rows].all():
                self.suspects.append((piece, rows))
                self.claimed[rows] = False

    def _judge(self, piece: Piece, number: int, rows: Array) -> None:
        view = self.view
        part, span = view.source.parts[number], view.rows[number]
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
                self.suspects.append((replace(piece, checksum=checksum), rows[keys.holds(self.within[rows])]))
            elif len(tail_rows(view, number, self.seen)):
                self.suspects.append((piece, rows))

    def _looks_unchanged(self, piece: Piece, rows: Array) -> bool:
        """Where the values cannot be compared: the file has grown, or its bytes are of the same sort."""
        view = self.view
        number = view.part_of(rows[0])
        if piece.settled and (chunks := view.stores.get(view.source.parts[number].path)):
            return settled_stamps(chunks, piece.settled[0])[2] == piece.settled[2]
        grown = view.source.parts[number].path == piece.path and not self.seen[view.rows[number]].all()
        return grown or bool(piece.glimpse and view.glimpse(number) == piece.glimpse)

    def _doubtful(self) -> bool:
        """Whether some samples pass for absorbed only by a time that other samples may well have too."""
        dated, source, record = self.view.dated, self.view.source, self.record
        if dated is None or not self.claimed.any():
            return False
        paths = {*record.paths, *(() if source.parts else (piece.path for piece in record.pieces))}
        if source.paths and not source.in_memory and paths.issuperset(source.paths):
            return False
        times = dated.keys[self.claimed]
        repeats = (self.keys != dated.keys).any() or self.known.holds(times + TURN).any()
        return bool(repeats) or not dated.naming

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
        doubtful, same = self._doubtful(), None
        if unproven or (
            (doubtful or (foreign and self.claimed.any())) and (source.parts or source.in_memory)
        ):
            same = self.same_samples(self.seen)
        if doubtful and self.seen.sum() + self.record.skipped.count < self.offered - self.record.recounted:
            name = self._name(np.flatnonzero(self.claimed)) if source.parts else "the data"
            raise InputError(
                f"{name} has {self.claimed.sum()} sample(s) at times that the model has seen, and they "
                "cannot be compared: add new samples with `partial_fit`, or pass the earlier data too"
            )
        if same is False:
            names = list(dict.fromkeys(self._name(rows) for _, rows in unproven)) or ["the data"]
            name = names[0] + (f", or one of {len(names) - 1} more," if len(names) > 1 else "")
            raise _changed(name, "has changed: its values are not those that the model absorbed")
        for piece, rows in unproven if same is None else ():
            if not self._looks_unchanged(piece, rows):
                raise _changed(self._name(rows), "seems to have changed since the model absorbed it")

    def _name(self, rows: Array) -> str:
        return self.view.source.parts[self.view.part_of(rows[0])].path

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
        waiting, checksums = look(view, pending | reread, self.order, self.previous, self.resources)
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
                view.piece(number, Keys.of(self.within[rows]), seen, checksum),
                tail_rows(view, number, seen),
            )
            pieces.append(replace(piece, tail=tail_of(self.within[last], checksums[last])))
        left = Keys.of(self.keys[~seen])
        if not new.any() and set(pieces) == set(record.pieces) and left == record.waiting:
            return new, record
        skipped = record.skipped.array()
        filled = Keys.of(self.keys[new]).holds(skipped)
        return new, replace(
            record,
            calendar=view.dated.calendar if view.dated else None,
            times=record.times.with_keys(self.keys[seen & ~self.held]) if view.dated else record.times,
            pieces=pieces,
            paths=list(dict.fromkeys([*record.paths, *(() if view.rows else view.source.paths)])),
            skipped=Keys.of(skipped[~filled]),
            waiting=left,
            recounted=record.recounted + int(filled.sum()),
            recent=[],
        )
