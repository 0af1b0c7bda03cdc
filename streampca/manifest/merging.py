"""Joining the manifests of several models, and refusing samples that a merge would count twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from streampca.errors import InputError
from streampca.manifest.keys import TimeIndex, TimeScale
from streampca.manifest.manifest import Manifest, Segment, overlapping, time_ranges
from streampca.manifest.matching import FingerprintIndex, SegmentIndex
from streampca.manifest.scan import relative_tolerance
from streampca.typing import Array

_MICROSECONDS = TimeScale("", -6, 0.0)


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
        _register_orders(manifest.flush(), order, merged.feature_orders)
        for manifest, order in zip(manifests, orders, strict=True)
    ]
    for earlier, later in _candidate_pairs(manifests):
        _check_times(earlier, later)
        _check_values(earlier, later)
        if (earlier.inherited or later.inherited) and _untimed_paths(earlier) & _untimed_paths(later):
            raise _shared_error("some")
    for manifest in manifests:
        for path, entry in manifest.files.items():
            links = tuple(link._replace(segment=link.segment + len(merged.segments)) for link in entry.links)
            if (other := merged.files.get(path)) is not None:  # read it again, to see whose samples it holds
                entry, links = replace(entry, signature="", prefix_length=0), other.links + links
            merged.files[path] = replace(entry, links=links)
        merged.segments += manifest.segments
        if inherited := manifest.inherited:
            merged.inherited = merged.inherited.union(inherited) if merged.inherited else inherited
    merged.latest = max(
        (manifest.latest for manifest in manifests if manifest.latest is not None), default=None
    )
    merged.compact()
    return merged


def times_may_meet(ours: Manifest, theirs: Manifest) -> bool:
    """Whether two models may share a sample, as far as times and series can tell."""
    return ours.calendar is None or theirs.calendar is None or bool(_count_shared_times(ours, theirs)[0])


def same_samples_error() -> InputError:
    return InputError(
        "two of the models hold the same samples, which a merge would count twice: leave one out"
    )


def _shared_error(count: int | str) -> InputError:
    return InputError(
        f"the models share {count} sample(s), by time, file or value, which a merge would count twice: "
        "fit them on separate data, or give ensemble members a `member` coordinate"
    )


def _register_orders(manifest: Manifest, order: Array | None, orders: list[Array]) -> Manifest:
    """Add a manifest's feature orders to the merged model's `orders`, and renumber its segments to match."""
    identity = np.arange(manifest.n_features)
    inverse, numbers = identity if order is None else np.argsort(order), []
    for wanted in (inverse, *(earlier[inverse] for earlier in manifest.feature_orders)):
        equal = [np.array_equal(wanted, known) for known in (identity, *orders)]
        if not any(equal):
            orders.append(wanted)
        numbers.append(equal.index(True) if any(equal) else len(orders))
    segments = [
        replace(segment, feature_order=numbers[segment.feature_order]) for segment in manifest.segments
    ]
    return replace(manifest, segments=segments)


def _candidate_pairs(manifests: Sequence[Manifest]) -> Iterator[tuple[Manifest, Manifest]]:
    """The pairs that may share a time or a value. Comparing every pair would take long for many models."""
    segments = [segment for manifest in manifests for segment in manifest.segments]
    owners = np.repeat(np.arange(len(manifests)), [len(manifest.segments) for manifest in manifests])
    ranges, value_types = time_ranges(segments), {segment.value_type for segment in segments}
    loosest = max((relative_tolerance(*pair) for pair in product(value_types, repeat=2)), default=0.0)
    index = SegmentIndex(dict(enumerate(segments)), loosest) if segments else None
    with_inherited = {number for number, manifest in enumerate(manifests) if manifest.inherited}
    for number, manifest in enumerate(manifests):
        others = set(range(number) if manifest.inherited else with_inherited)
        if index is not None and manifest.segments:
            lows, highs = ranges[owners == number].T
            others.update(owners[overlapping(ranges, np.fmin.reduce(lows), np.fmax.reduce(highs))].tolist())
            anchors = np.nan_to_num(np.concatenate([segment.anchors for segment in manifest.segments]))
            others.update(owners[index.sharing(_index_of(anchors, loosest * np.abs(anchors).max()))].tolist())
        yield from ((manifests[other], manifest) for other in sorted(others) if other < number)


def _index_of(anchors: Array, tolerance: float) -> FingerprintIndex:
    return FingerprintIndex(anchors, np.full(len(anchors), tolerance), np.arange(len(anchors)))


def _overlapping_pairs(ours: Manifest, theirs: Manifest) -> list[tuple[Segment, Segment]]:
    """The pairs of segments whose ranges of time overlap."""
    ranges = time_ranges(ours.segments)
    return [
        (ours.segments[number], segment)
        for segment, (low, high) in zip(theirs.segments, time_ranges(theirs.segments), strict=True)
        for number in overlapping(ranges, low, high)
    ]


def _count_in_both(ours: Segment, theirs: Segment) -> int:
    """How many samples have the same time and series in two segments."""
    assert ours.times is not None and theirs.times is not None
    _, our_series, their_series = np.intersect1d(ours.series, theirs.series, return_indices=True)
    count = 0
    for our_page in ours.pages() if len(our_series) else ():
        index = TimeIndex(ours.times.ticks[our_page], ours.times.scale)
        for their_page in theirs.pages():
            steps = index.find(theirs.times.ticks[their_page], theirs.times.scale, theirs.times.interval)
            found = np.flatnonzero(steps >= 0)
            holes = ours.is_hole(steps[found] + our_page.start, our_series)
            holes |= theirs.is_hole(found + their_page.start, their_series)
            count += int(np.count_nonzero(~holes))
    return count


def _release_keys(manifest: Manifest) -> Array:
    """The keys that release 0.1.0 would give to all the samples that have times."""
    keys = [manifest.inherited.times.to_array()] if manifest.inherited else []
    for segment in manifest.segments:
        if segment.times is not None:
            whole, fraction = segment.times.scale.convert(segment.times.ticks.to_array(), _MICROSECONDS)
            grid = (whole + np.rint(fraction).astype(int))[:, None] + segment.series
            keys.append(grid[~segment.is_hole(np.arange(segment.n_steps), np.arange(len(segment.series)))])
    return np.unique(np.concatenate([np.empty(0, np.int64), *keys]))


def _count_shared_times(ours: Manifest, theirs: Manifest) -> tuple[int, list[int]]:
    """How many pairs of samples have the same time and series, and how many samples each side has."""
    if ours.inherited or theirs.inherited:
        keys = _release_keys(ours), _release_keys(theirs)
        return len(np.intersect1d(*keys, assume_unique=True)), list(map(len, keys))
    shared = sum(_count_in_both(*pair) for pair in _overlapping_pairs(ours, theirs))
    return shared, [sum(segment.n_samples for segment in side.segments) for side in (ours, theirs)]


def _check_times(ours: Manifest, theirs: Manifest) -> None:
    """Refuse models that share some of their times. Those that share all may be members of an ensemble."""
    shared, counts = _count_shared_times(ours, theirs)
    # Each may be a merge of several members, so that every time is shared by several pairs.
    if shared and (shared % counts[0] or shared % counts[1]):
        raise _shared_error(shared)


def _check_values(ours: Manifest, theirs: Manifest) -> None:
    """Refuse models that share fingerprints, unless times or series tell the equal samples apart.

    Only segments that had their features in the same order can be compared.
    """
    pairs = _overlapping_pairs(ours, theirs)
    if not all(
        segment.times and not segment.times.scale.tagged for segment in ours.segments + theirs.segments
    ):
        overlap = set(pairs)
        pairs = [
            (first, second)
            for first, second in product(ours.segments, theirs.segments)
            if (first, second) in overlap
            or not (first.times and second.times and first.times.scale.tagged == second.times.scale.tagged)
        ]
    for first, second in pairs:
        if first.feature_order != second.feature_order:
            continue
        if first.series.all() and second.series.all() and not np.isin(first.series, second.series).any():
            continue
        if not len(anchors := first.anchors[~np.isnan(first.anchors)]):
            continue
        tolerance = np.abs(anchors).mean() * relative_tolerance(first.value_type, second.value_type)
        if first.n_samples > 1 and np.ptp(anchors) > tolerance and _share_a_series(first, second, tolerance):
            raise same_samples_error()
        if shared := _index_of(anchors, tolerance).count_shared(second):
            raise _shared_error(f"at least {shared}")


def _share_a_series(first: Segment, second: Segment, tolerance: float) -> bool:
    """Whether some series has the same sums in both. A single series may be any of the other segment's."""
    if len(first.sums) != len(second.sums) or (
        first.sums.shape != second.sums.shape and 1 not in (len(first.series), len(second.series))
    ):
        return False
    equal = np.abs(first.sums - second.sums) <= tolerance * first.block_counts()
    return bool((equal.all(axis=0) & first.sums.any(axis=0)).any())


def _untimed_paths(manifest: Manifest) -> set[str]:
    """The digests of the files that supplied samples without times."""
    inherited = manifest.inherited.files if manifest.inherited else ()
    return {file.path for file in inherited if file.rows is not None} | {
        path
        for path, entry in manifest.files.items()
        if any(not manifest.segments[link.segment].times for link in entry.links)
    }
