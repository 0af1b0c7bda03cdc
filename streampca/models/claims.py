"""Rows at times that the model took from another file: the same samples again, or others?"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.graph import Resources
from streampca.models.record import Piece, View
from streampca.models.tails import checksums_of
from streampca.readers import Source

Opener: TypeAlias = Callable[[str], tuple[Source, Array | None]]


def _taken_from(
    piece: Piece, times: Array, reopen: Opener, resources: Resources
) -> tuple[Array, Array] | None:
    """The times and checksums of what a file gave at these times; None unless it is still here, whole."""
    if not os.path.exists(piece.path) or not piece.keys.holds(times).any():
        return None
    with suppress(InputError):
        source, order = reopen(piece.path)
        if (view := View(source)).dated is not None:
            taken = piece.keys.holds(view.keys_within_parts())
            wanted = taken & np.isin(view.dated.keys, times)
            if taken.sum() == piece.keys.count and wanted.any():
                return view.dated.keys[wanted], checksums_of(view, np.flatnonzero(wanted), order, resources)
    return None


def compare_claims(
    view: View,
    order: Array | None,
    claimed: Array,
    absent: Iterable[Piece],
    reopen: Opener,
    resources: Resources,
) -> tuple[Array, bool]:
    """The claimed rows that could be compared with files which the source leaves out, and if they are new."""
    assert view.dated is not None
    times, options = view.dated.keys, view.source.options
    distinct = np.unique(times[claimed])
    found = {
        piece.path: taken for piece in absent if (taken := _taken_from(piece, distinct, reopen, resources))
    }
    if not found:
        return np.zeros(len(times), bool), False
    their_times, their_checksums = map(np.concatenate, zip(*found.values(), strict=True))
    compared = claimed & np.isin(times, their_times)
    ours = times.view(np.uint64).copy()
    ours[compared] ^= checksums_of(view, np.flatnonzero(compared), order, resources)
    differs = compared & ~np.isin(ours, their_checksums ^ their_times.view(np.uint64))
    if not differs.any():
        return compared, False
    if (view.dated.table or options.get("duplicates") == "keep") and differs[compared].all():
        return compared, True
    row = int(differs.argmax())
    earlier = next(path for path, (held, _) in found.items() if times[row] in held)
    remedy = (
        "pass both files to count all their rows, or remove the rows that they share"
        if view.dated.table
        else "open it with duplicates='first' to keep the model's, or 'keep' to count both"
    )
    raise InputError(
        f"{view.source.parts[view.part_of(row)].path} has changed values at times that the model took from "
        f"{earlier}: {remedy}"
    )
