"""Joining the manifests of models, and refusing samples that a merge would count twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from streampca.errors import InputError
from streampca.manifest.fingerprints import tolerance
from streampca.manifest.inherited import Inherited
from streampca.manifest.keys import TimeIndex, TimeScale
from streampca.manifest.manifest import Manifest
from streampca.manifest.search import PrintIndex, SegmentIndex
from streampca.manifest.segment import Segment, time_ranges
from streampca.typing import Array

_MICROSECONDS = TimeScale("", -6, 0.0)


def same_samples_error() -> InputError:
    return InputError(
        "two of the models hold the same samples, which a merge would count twice: leave one out"
    )


def _shared_error(count: int | str) -> InputError:
    return InputError(
        f"the models share {count} sample(s), by time, file or value, which a merge would count twice: "
        "fit them on separate data, or give ensemble members a `member` coordinate"
    )


def _shared_times(ours: Segment, theirs: Segment) -> int:
    assert ours.keys is not None and theirs.keys is not None
    _, *series = np.intersect1d(ours.series, theirs.series, return_indices=True)
    count = 0
    for start, stop in ours.pages() if len(series[0]) else ():
        index = TimeIndex(ours.keys.ticks.between(start, stop), ours.keys.scale)
        for low, high in theirs.pages():
            steps = index.find(theirs.keys.ticks.between(low, high), theirs.keys.scale, theirs.keys.step)
            found = np.flatnonzero(steps >= 0)
            holes = ours.is_hole(steps[found] + start, series[0]) | theirs.is_hole(found + low, series[1])
            count += int(np.count_nonzero(~holes))
    return count


def _meeting(ours: list[Segment], theirs: list[Segment]) -> Iterator[tuple[Segment, Segment]]:
    """The pairs whose ranges of time overlap."""
    ranges = time_ranges(ours)
    for segment, (low, high) in zip(theirs, time_ranges(theirs), strict=True):
        for number in np.flatnonzero((ranges[:, 0] <= high) & (ranges[:, 1] >= low)):
            yield ours[number], segment


def _inherited_keys(manifest: Manifest) -> Array:
    """Of all its samples that have times, as release 0.1.0 numbered them."""
    keys = [manifest.inherited.times.array()] if manifest.inherited else []
    for segment in manifest.segments:
        if segment.keys is not None:
            whole, fraction = segment.keys.scale.converted(segment.keys.ticks.array(), _MICROSECONDS)
            cells = (whole + np.rint(fraction).astype(int))[:, None] + segment.series
            keys.append(cells[~segment.is_hole(np.arange(segment.length), np.arange(len(segment.series)))])
    return np.unique(np.concatenate([np.empty(0, np.int64), *keys]))


def _shared_and_counts(ours: Manifest, theirs: Manifest) -> tuple[int, list[int]]:
    """How many pairs of samples have one time and series, and how many samples each side has."""
    if ours.inherited or theirs.inherited:
        keys = _inherited_keys(ours), _inherited_keys(theirs)
        shared, counts = len(np.intersect1d(*keys, assume_unique=True)), [len(each) for each in keys]
    else:
        shared = sum(_shared_times(*pair) for pair in _meeting(ours.segments, theirs.segments))
        counts = [sum(each.count for each in manifest.segments) for manifest in (ours, theirs)]
    return shared, counts


def _check_times(ours: Manifest, theirs: Manifest) -> None:
    """Models that share all their times are ensemble members, if their values differ."""
    shared, counts = _shared_and_counts(ours, theirs)
    # Each may be a merge of several members, so that every time is shared by several pairs.
    if shared and (shared % counts[0] or shared % counts[1]):
        raise _shared_error(shared)


def times_may_meet(ours: Manifest, theirs: Manifest) -> bool:
    """False where the labels show that no sample is in both."""
    if ours.calendar is None or theirs.calendar is None:
        return True
    return bool(_shared_and_counts(ours, theirs)[0])


def _undated_paths(manifest: Manifest) -> set[str]:
    segments, inherited = manifest.segments, manifest.inherited
    paths = {
        path
        for path, file in manifest.files.items()
        if any(not segments[link.segment].keys for link in file.links)
    }
    return paths | {file.path for file in (inherited.files if inherited else ()) if file.rows is not None}


def _hold_one_series(first: Segment, second: Segment, slack: float) -> bool:
    """Whether some series has the same sums in both. One with no label may be any of the other's."""
    if len(first.sums) != len(second.sums) or (
        first.sums.shape != second.sums.shape and 1 not in (len(first.series), len(second.series))
    ):
        return False
    equal = np.abs(first.sums - second.sums) <= slack * first.block_counts()
    return bool((equal.all(axis=0) & first.sums.any(axis=0)).any())


def _check_values(ours: Manifest, theirs: Manifest) -> None:
    """Among segments that had their features in one order. Times that differ tell equal samples apart."""
    meeting = {(id(first), id(second)) for first, second in _meeting(ours.segments, theirs.segments)}
    pairs = product(ours.segments, theirs.segments)
    if all(each.keys and not each.keys.scale.tagged for each in (*ours.segments, *theirs.segments)):
        pairs = _meeting(ours.segments, theirs.segments)  # type: ignore[assignment]
    for first, second in pairs:
        dated = first.keys and second.keys and first.keys.scale.tagged == second.keys.scale.tagged
        if first.feature_order != second.feature_order or (dated and (id(first), id(second)) not in meeting):
            continue
        if first.series.all() and second.series.all() and not np.isin(first.series, second.series).any():
            continue
        if not len(anchors := first.anchors[~np.isnan(first.anchors)]):
            continue
        slack = np.abs(anchors).mean() * tolerance(first.value_type, second.value_type)
        if first.count > 1 and np.ptp(anchors) > slack and _hold_one_series(first, second, slack):
            raise same_samples_error()
        index = PrintIndex(anchors, np.full(len(anchors), slack), np.arange(len(anchors)))
        if shared := index.shared_with(second):
            raise _shared_error(f"at least {shared}")


def _suspects(manifests: Sequence[Manifest]) -> Iterator[tuple[Manifest, Manifest]]:
    """The pairs that may share a time or a value. Comparing every pair would take long for many models."""
    segments = [each for manifest in manifests for each in manifest.segments]
    owners = np.repeat(np.arange(len(manifests)), [len(each.segments) for each in manifests])
    ranges, kinds = time_ranges(segments), {each.value_type for each in segments}
    loosest = max((tolerance(*pair) for pair in product(kinds, kinds)), default=0.0)
    known = SegmentIndex(dict(enumerate(segments)), loosest) if segments else None
    inherited = {number for number, each in enumerate(manifests) if each.inherited}
    for number, manifest in enumerate(manifests):
        others = set(range(number)) if manifest.inherited else set(inherited)
        if known is not None and manifest.segments:
            own = ranges[owners == number]
            low, high = np.fmin.reduce(own[:, 0]), np.fmax.reduce(own[:, 1])
            others.update(owners[(ranges[:, 0] <= high) & (ranges[:, 1] >= low)].tolist())
            anchors = np.nan_to_num(np.concatenate([each.anchors for each in manifest.segments]))
            slack = np.full(len(anchors), loosest * np.abs(anchors).max())
            others.update(owners[known.sharing(PrintIndex(anchors, slack, np.arange(len(anchors))))].tolist())
        yield from ((manifests[other], manifest) for other in sorted(others) if other < number)


def _renumbered(manifest: Manifest, order: Array | None, orders: list[Array]) -> Manifest:
    """With its feature orders entered in `orders`. Its feature `j` is the merged model's `order[j]`."""
    natural = np.arange(manifest.n_features)
    places, numbers = natural if order is None else np.argsort(order), []
    for own in (places, *(each[places] for each in manifest.feature_orders)):
        known = [np.array_equal(own, each) for each in (natural, *orders)]
        numbers.append(known.index(True) if any(known) else len(known))
        orders += [own] * (not any(known))
    segments = [replace(each, feature_order=numbers[each.feature_order]) for each in manifest.segments]
    return replace(manifest, segments=segments)


def merge_manifests(manifests: Sequence[Manifest], orders: Sequence[Array | None]) -> Manifest:
    """The manifest of all their samples. Feature `j` of each is feature `order[j]` of the first."""
    origins = [origin for manifest in manifests for origin in manifest.origins]
    if len(set(origins)) < len(origins):
        raise InputError(
            "two of the models descend from one fit, so a merge would count the same samples twice: "
            "leave one out, or fit them on separate data"
        )
    merged = Manifest(manifests[0].n_features, origins)
    manifests = [
        _renumbered(manifest.flush(), order, merged.feature_orders)
        for manifest, order in zip(manifests, orders, strict=True)
    ]
    for earlier, later in _suspects(manifests):
        _check_times(earlier, later)
        _check_values(earlier, later)
        if (earlier.inherited or later.inherited) and _undated_paths(earlier) & _undated_paths(later):
            raise _shared_error("some")
    for manifest in manifests:
        first = len(merged.segments)
        for path, file in manifest.files.items():
            links = tuple(link._replace(segment=link.segment + first) for link in file.links)
            if (known := merged.files.get(path)) is not None:  # read it again, to see whose samples it holds
                file, links = replace(file, stamp="", settled=0), known.links + links
            merged.files[path] = replace(file, links=links)
        merged.segments += manifest.segments
        merged.inherited = _joined(merged.inherited, manifest.inherited)
        merged.latest = max(
            (each for each in (merged.latest, manifest.latest) if each is not None), default=None
        )
    merged.compact()
    return merged


def _joined(ours: Inherited | None, theirs: Inherited | None) -> Inherited | None:
    return ours.joined(theirs) if ours and theirs else ours or theirs
