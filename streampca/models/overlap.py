"""Joining the records of models, and refusing samples that a merge would count twice."""

from __future__ import annotations

from collections.abc import Sequence
from math import isclose
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.models.keys import Keys
from streampca.models.record import Group, Record
from streampca.solvers.refining import AGREEMENT
from streampca.updaters import Summary

_LEVELS = np.linspace(0, 1, 9)


def _groups(record: Record, summary: Summary[Any] | None) -> list[Group]:
    """Those of earlier merges, and one for whatever has come since."""
    if summary is None:
        return []
    keys = record.all_keys().array()
    keys = keys[~Keys.union(group.keys for group in record.groups).holds(keys)]
    weight = summary.counts.weight
    moments = np.array([summary.regression.mean(), np.sqrt(summary.squares / weight)])
    blend = moments.ravel() @ np.cos(np.arange(moments.size)) / moments.size**0.5
    quantiles = np.quantile(moments, _LEVELS, axis=1).T.ravel().tolist()
    return [*record.groups, Group(Keys.of(keys), weight, quantiles, float(blend))]


def _alike(ours: Group, theirs: Group, *, in_order: bool) -> bool:
    allowed = AGREEMENT * ours.moments[-2] + 1e-12 * max(-ours.moments[0], ours.moments[len(_LEVELS) - 1], 0)
    if not isclose(ours.weight, theirs.weight) or (in_order and abs(ours.blend - theirs.blend) > allowed):
        return False
    return bool(np.abs(np.subtract(ours.moments, theirs.moments)).max() <= allowed)


def _telling(group: Group) -> bool:
    """Different samples have the same moments if they are very few, or were standardised beforehand."""
    ranges = np.ptp(np.reshape(group.moments, (2, -1)), axis=1)
    return group.weight > 2 and bool(ranges.max() > AGREEMENT * group.moments[-1])


def _check_apart(earlier: list[Group], known: Keys, theirs: Group) -> None:
    """Samples that share all their times are ensemble members if their values differ."""
    keys = theirs.keys.array()
    overlaps, telling = known.holds(keys).any(), _telling(theirs)
    for ours in earlier:
        shared = int(ours.keys.holds(keys).sum()) if overlaps else 0
        if shared and not shared == ours.keys.count == len(keys):
            raise InputError(
                f"the models share {shared} sample(s), by time or by file, which a merge would count twice: "
                "fit them on separate data, or give ensemble members a `member` coordinate"
            )
        unnamed = telling and not (ours.keys.count and len(keys))
        if (shared or unnamed) and _alike(ours, theirs, in_order=not shared):
            raise InputError(
                "two of the models hold the same samples, which a merge would count twice: leave one out"
            )


def merged_record(records: Sequence[Record], summaries: Sequence[Summary[Any] | None]) -> Record:
    origins = [origin for record in records for origin in record.origins]
    if len(set(origins)) < len(origins):
        raise InputError(
            "two of the models descend from one fit, so a merge would count the same samples twice: "
            "leave one out, or fit them on separate data"
        )
    groups: list[Group] = []
    known = Keys()
    for record, summary in zip(records, summaries, strict=True):
        new = _groups(record, summary)
        for group in new:
            _check_apart(groups, known, group)
        groups, known = groups + new, known.with_keys(record.all_keys().array())
    return Record(
        origins,
        next((record.calendar for record in records if record.calendar is not None), None),
        Keys.union(record.times for record in records),
        [piece for record in records for piece in record.pieces],
        list(dict.fromkeys(path for record in records for path in record.paths)),
        groups,
        Keys.union(record.skipped for record in records),
        Keys.union(record.waiting for record in records),
        sum(record.recounted for record in records),
        any(record.weighted for record in records),
    )
