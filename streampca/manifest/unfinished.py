"""Which samples of a source must wait: those that a writer has announced but not filled, and the newest."""

from __future__ import annotations

from contextlib import ExitStack
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from streampca.block import Block
from streampca.errors import InputError
from streampca.graph import Executor, fold
from streampca.manifest.files import FileStamps
from streampca.manifest.keys import SampleKeys
from streampca.manifest.scan import BLANK, FILLED, Boxes, Scan, covering, take_places
from streampca.readers import Source
from streampca.readers.request import AbsentChunks
from streampca.runs import PAGE
from streampca.solvers.batches import row_strips
from streampca.typing import Array


class Expectation(NamedTuple):
    """Each feature's mean and variance in the model; NaN where it is masked."""

    mean: Array
    variance: Array


def _fills(source: Source, stamps: FileStamps) -> Array | None:
    """For each column, the number that stands where nothing was written; None where no store has one."""
    fills = np.array([each.unwritten for each in source.fields])
    if not stamps.stores and np.isnan(fills).all():
        return None
    if stamps.stores and source.options.get("absent_chunks") != "fill":
        for chunks in list(stamps.stores.values())[-1]:
            fills[chunks.field] = chunks.fill
    return np.repeat(fills, [prod(source.feature_sizes(each).values()) for each in source.fields])


def boxes_of(
    keys: SampleKeys,
    stamps: FileStamps,
    wanted: Array,
    expectation: Expectation | None,
    order: Array | None,
    executor: Executor,
    stack: ExitStack,
) -> Boxes:
    """Over the columns in which a written sample differs from an unwritten one."""
    source, fills = keys.source, _fills(keys.source, stamps)
    if expectation is None:  # then only the source itself can tell which boxes ever have values
        boxes = Boxes.of(source, fills, np.ones(source.n_features, bool))
        if len(boxes.starts) == 1:
            return boxes
        written = boxes.spread(Scan(keys, wanted, boxes, [], executor, stack).last >= 0)
        return Boxes.of(source, fills, written | (not written.any()))
    mean, variance = expectation if order is None else (each[order] for each in expectation)
    unmasked = ~np.isnan(mean)
    telling = unmasked if fills is None else unmasked & ((mean != fills) | (variance > 0))
    return Boxes.of(source, fills, telling if telling.any() else unmasked, int((~unmasked).sum()))


def _read(state: None, block: Block) -> None:
    return None


def _reader_takes(keys: SampleKeys, guarded: Source, place: int, executor: Executor) -> bool:
    """Whether a fit would take this step's fill values for data."""
    tiling = row_strips(take_places(keys, guarded, slice(place, place + 1)), executor)
    try:
        fold(tiling.strips, tiling.graph, _read, executor, "compare")
    except AbsentChunks:
        return False
    return True


def unfinished(
    keys: SampleKeys, guarded: Source, stamps: FileStamps, scan: Scan, executor: Executor
) -> Array:
    """The samples that are not yet written. `guarded` is the source as a fit reads it.

    Where the fill value is also data, a box of nothing else counts once a later step of it is written.
    """
    source, waiting = keys.source, scan.flags & BLANK > 0
    if (filled := scan.flags & FILLED > 0).any():
        first, written = int(covering(keys, filled).argmax()), int(scan.last.min())
        if first < written and (scan.natural or _reader_takes(keys, guarded, first, executor)):
            filled.reshape(source.sample_shape)[(*[slice(None)] * keys.axis, slice(0, written))] = False
        waiting |= filled
    for number, part in enumerate(source.parts):
        rows = keys.part_rows(number)
        waiting[rows][-1:] |= part.open_line
        # A time that is announced but not written reads as the origin of the time axis.
        if keys.times is not None and part.path in stamps.stores and len(source.sample_dims) == 1:
            times = keys.times[rows]
            waiting[rows][-1:] |= len(times) > 2 and times[-1] < times[0] < times[1]
    return waiting


def newest(keys: SampleKeys, written: Array, lag: float, timed: bool) -> Array:
    """The samples within `lag` of the last one written: seconds if `timed`, else distinct times or rows."""
    if timed:
        if keys.times is None or keys.scale is None or not keys.scale.calendar:
            raise InputError("a duration as `lag` needs samples that have dates: give a number of samples")
        last = keys.newest(written) or 0
        recent = keys.times > last - round(lag / 10.0**keys.scale.exponent)
    elif keys.times is not None and (keys.times[1:] <= keys.times[:-1]).any():
        steps, latest = keys.steps_with(written), keys.times[:0]
        for page in (slice(start, start + PAGE) for start in range(0, len(steps), PAGE)):
            latest = np.union1d(latest, keys.times[page][steps[page]])[-ceil(lag) :]
        recent = keys.times >= latest.min(initial=keys.times.max())
    else:
        steps = keys.steps_with(written)
        recent = np.zeros(len(steps), bool)
        recent[max(0, len(steps) - int(steps[::-1].argmax()) - ceil(lag)) :] = True
    shape = (len(keys.series) // keys.inner, len(recent), keys.inner)
    return np.broadcast_to(recent[:, None], shape).reshape(-1)
