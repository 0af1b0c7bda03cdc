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
from streampca.readers.lazy import along
from streampca.readers.subset import take_along
from streampca.solvers.batches import SMALL_BATCH
from streampca.solvers.scanning import Boxes, scan

_CHEAP_SHARE = 1 / 8  # of the samples: as many as a fit will read again for the sake of later updates


def covering(view: View, wanted: Array) -> tuple[Source, Array]:
    """The steps that hold the rows `wanted`, and all the rows of the whole source that those steps are."""
    source, shape = view.source, view.source.sample_shape
    if len(wanted) == source.n_samples:
        return source, wanted
    steps = np.sort(np.unravel_index(wanted, shape)[view.axis], kind="stable")  # quicker than `unique`
    steps = steps[np.diff(steps, prepend=-1) > 0]
    grid = np.ix_(*(steps if axis == view.axis else np.arange(size) for axis, size in enumerate(shape)))
    if len(steps) < shape[view.axis]:
        source = take_along(source, source.sample_dims[view.axis], steps)
    return source, np.ravel(np.ravel_multi_index(grid, shape))


def checksums_of(view: View, wanted: Array, order: Array | None, resources: Resources) -> Array:
    """One for each of the ascending rows `wanted`. Only their steps are read."""
    (source, rows), width = covering(view, wanted), view.source.n_features
    boxes, features = (
        Boxes.of(source, None, np.ones(width, bool)),
        np.arange(width) if order is None else order,
    )
    return scan(source, boxes, rows, resources, features).checksums[np.searchsorted(rows, wanted)]


def tail_rows(view: View, number: int, seen: Array | None) -> Array:
    """The absorbed rows of a part in the chunk of its last absorbed step, unless that step ends the chunk."""
    part, span = view.source.parts[number], view.rows[number]
    if (chunks := view.stores.get(part.path)) is None:
        return np.empty(0, np.intp)
    shape = (part.stop - part.start, *view.source.sample_shape[1:])
    held = np.broadcast_to(True, shape) if seen is None else seen[span].reshape(shape)
    end = shape[view.axis]
    if seen is not None:
        end = int(np.nonzero(held)[view.axis].max(initial=-1)) + 1
    first = min(end - end % each.length for each in chunks)
    where = list(np.nonzero(held[along(view.axis, slice(first, None))]))
    where[view.axis] += first
    return np.asarray(np.ravel_multi_index(where, shape) + int(span.start))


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
    with suppress(InputError):
        checksums = checksums_of(view, np.concatenate(tails), order, resources)
        for number, last in enumerate(tails):
            index, own, checksums = number - len(tails), checksums[: len(last)], checksums[len(last) :]
            tail = tail_of(view.keys_in_part(number, last), own)
            record.pieces[index] = replace(record.pieces[index], tail=tail)
