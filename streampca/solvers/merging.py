"""Two streams into one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from streampca.graph import Executor
from streampca.solvers.batches import MaskChanged
from streampca.solvers.stream import Stream
from streampca.typing import Array


def copied(stream: Stream, executor: Executor, order: Array | None = None) -> Stream:
    """A stream that shares no state with this one, and whose feature `order[j]` is this one's j."""
    stream.flush(executor)
    if (statistics := stream.statistics) is None:
        return replace(stream, buffer=[])
    columns = statistics.columns if order is None else order[statistics.columns]
    statistics = statistics.select(np.argsort(columns), np.sort(columns))
    return replace(stream, statistics=statistics, columns=statistics.columns, buffer=[])


def merge_into(first: Stream, second: Stream, executor: Executor) -> None:
    """Add a stream whose options and order of features agree with the first one's. Both are changed."""
    first.offered += second.offered
    if (theirs := second.statistics) is None:
        return
    if (ours := first.statistics) is None:
        first.statistics, first.columns, first.now = theirs, theirs.columns, second.now
        return
    if first.now is not None and second.now is not None:
        for stream in (first, second):
            stream.advance(max(first.now, second.now))
    if first.problem.missing == "drop_features":
        first.columns = common = np.intersect1d(ours.columns, theirs.columns)
        ours, theirs = (each.select(np.searchsorted(each.columns, common), common) for each in (ours, theirs))
    MaskChanged.check(first.columns, theirs.columns)
    first.statistics = first.policy(executor).merge(ours, theirs)
