"""A store's partly filled last chunk. An append rewrites it, so only a checksum shows a change there."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from streampca.eigensystem import Array
from streampca.errors import InputError
from streampca.graph import Resources
from streampca.models.keys import Keys
from streampca.models.record import Record, View
from streampca.readers import Source
from streampca.readers.subset import take_along
from streampca.solvers.batches import SMALL_BATCH
from streampca.solvers.scanning import Boxes, scan

_CHEAP_SHARE = 1 / 8  # of the samples: as many as a fit will read again for the sake of later updates


def covering(view: View, wanted: Array) -> tuple[Source, Array]:
    """The steps that hold the wanted samples, and the rows of the whole source that those are."""
    if wanted.all():
        return view.source, np.arange(len(wanted))
    source, rows = view.source, np.arange(len(wanted)).reshape(view.source.sample_shape)
    steps = np.unique(np.nonzero(wanted.reshape(rows.shape))[view.axis])
    if len(steps) < rows.shape[view.axis]:
        source, rows = take_along(source, source.sample_dims[view.axis], steps), rows.take(steps, view.axis)
    return source, rows.ravel()


def checksums_of(view: View, wanted: Array, order: Array | None, resources: Resources) -> Array:
    """One for every sample. Only the steps of the wanted ones are read."""
    (source, rows), width = covering(view, wanted), view.source.n_features
    boxes, checksums = Boxes.of(source, None, np.ones(width, bool)), np.zeros(len(wanted), np.uint64)
    checksums[rows] = scan(
        source, boxes, rows, resources, np.arange(width) if order is None else order
    ).checksums
    return checksums


def tail_rows(view: View, number: int, seen: Array | None) -> Array:
    """The absorbed rows of a part in the chunk of its last absorbed step, unless that step ends the chunk."""
    part, span = view.source.parts[number], view.rows[number]
    if (chunks := view.stores.get(part.path)) is None:
        return np.empty(0, np.intp)
    shape = (part.stop - part.start, *view.source.sample_shape[1:])
    held = np.ones(shape, bool) if seen is None else seen[span].reshape(shape).copy()
    by_step = np.moveaxis(held, view.axis, 0)
    filled = np.asarray(by_step.any(axis=tuple(range(1, len(shape)))))
    end = len(filled) - int(filled[::-1].argmax()) if filled.any() else 0
    by_step[: min(end - end % each.length for each in chunks)] = False
    return np.flatnonzero(held) + int(span.start)


def tail_of(keys: Array, checksums: Array) -> tuple[Keys, int] | None:
    return (Keys.of(keys), int(checksums.sum())) if len(keys) else None


def note_tails(
    record: Record, view: View, seen: Array | None, order: Array | None, resources: Resources
) -> None:
    """Read the tails of the stores that `record` has just noted.

    A tail that is too dear, or fails to read, gets no checksum: the next update compares all the samples.
    """
    count, width = view.source.n_samples, view.source.n_features
    tails = [tail_rows(view, number, seen) for number in range(len(view.rows))]
    if not 0 < sum(map(len, tails)) <= max(_CHEAP_SHARE * count, SMALL_BATCH / width):
        return
    wanted = np.zeros(count, bool)
    wanted[np.concatenate(tails)] = True
    with suppress(InputError):
        checksums, keys = checksums_of(view, wanted, order, resources), view.keys_within_parts()
        for index, last in enumerate(tails, len(record.pieces) - len(tails)):
            record.pieces[index] = replace(record.pieces[index], tail=tail_of(keys[last], checksums[last]))
