"""Two streams into one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from streampca.eigensystem import Array
from streampca.graph import Resources
from streampca.solvers.batches import MaskChanged
from streampca.solvers.stream import Stream


def copied(stream: Stream, resources: Resources, order: Array | None = None) -> Stream:
    """A stream that shares no state with this one, and whose feature `order[j]` is this one's j."""
    stream.flush(resources)
    if (summary := stream.summary) is None:
        return replace(stream, buffer=[])
    columns = summary.columns if order is None else order[summary.columns]
    summary = summary.select(np.argsort(columns), np.sort(columns))
    return replace(stream, summary=summary, columns=summary.columns, buffer=[])


def merge_into(first: Stream, second: Stream, resources: Resources) -> None:
    """Add a stream whose options and order of features agree with the first one's. Both are changed."""
    first.offered += second.offered
    if (theirs := second.summary) is None:
        return
    if (ours := first.summary) is None:
        first.summary, first.columns, first.now = theirs, theirs.columns, second.now
        return
    if first.now is not None and second.now is not None:
        for stream in (first, second):
            stream.advance(max(first.now, second.now))
    if first.problem.missing == "drop_features":
        first.columns = common = np.intersect1d(ours.columns, theirs.columns)
        ours, theirs = (each.select(np.searchsorted(each.columns, common), common) for each in (ours, theirs))
    MaskChanged.check(first.columns, theirs.columns)
    first.summary = first.policy(resources).merge(ours, theirs)
