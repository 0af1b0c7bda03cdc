"""`update`, which adds what a source has gained, and `refine`, which reads all the samples again."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.layout.times import time_of, time_units
from streampca.manifest import SampleKeys
from streampca.manifest.comparison import COPY, Comparison, UpdateSettings, compare
from streampca.manifest.keys import growth_axis_mask, take_on_growth_axis, time_text
from streampca.manifest.recording import manifest_after
from streampca.manifest.scan import FeatureMoments
from streampca.models.lags.lagging import refuse_with_lags
from streampca.models.lags.stream import LaggedStream
from streampca.models.options import ModelOptions, checked_span, executor_for, require
from streampca.models.result import FitResult
from streampca.models.state import StreamState
from streampca.models.waiting import completed_periods, keeping_steps_of, waiting_after
from streampca.readers import Source
from streampca.solvers import Data, Stream, Window
from streampca.solvers.refine import holds_same_samples, refine
from streampca.solvers.spectrum import worst_error
from streampca.typing import Array, DataLike, SampleWeights, Span, StorageOptions


@dataclass(frozen=True)
class UpdateOptions:
    """The checked arguments of `PCA.update`. `lag` is in seconds if `timed`, and otherwise in steps."""

    lag: float | None
    timed: bool
    keep_revised: bool
    refine_above: float

    @classmethod
    def checked(cls, lag: Span | None, revised: str, refine_above: float) -> UpdateOptions:
        length, timed = checked_span("lag", lag or None)
        if not isinstance(revised, str) or revised not in ("raise", "keep"):
            raise InputError(f"revised={revised!r} is not known: use 'raise' or 'keep'")
        valid = isinstance(refine_above, Real) and refine_above > 0
        require("refine_above", refine_above, valid, "a relative error, or inf for never")
        return cls(length, timed, revised == "keep", float(refine_above))


def update_state(state: StreamState, source: Source, order: Array | None, how: UpdateOptions) -> None:
    """Add the samples of `source` that the manifest lacks, and report on it. The caller holds the lock."""
    waiting = waiting_after(state.waiting, source, order, executor_for(state.options, source))
    if state.is_empty and not source.n_samples:
        state.waiting = waiting
        return
    state.inputs.time_settings.check_units(time_units(source))
    if source.n_samples and isinstance(state.stream, LaggedStream) and time_of(source) is None:
        refuse_with_lags(state.stream.lags, "`update` of samples that have no times", "use `partial_fit`")
    keep = how.keep_revised or source.options.get("duplicates") == "first"
    with ExitStack() as stack:
        found = _compare(state, source, order, stack, lag=how.lag, timed=how.timed, keep=keep)
        columns = state.stream.columns
        added = _add_new_samples(state, found, order)
        untaken = np.flatnonzero(~(found.known | found.new))
        state.waiting = keeping_steps_of(untaken, source, state.inputs.selection, state.waiting, waiting)
        found.n_waiting += _unfinished_periods(state)
        counts = {"waiting_samples": found.n_waiting, "unverified_samples": found.n_unverified}
        counts["incomplete_periods"] = source.notes.get("incomplete_periods", 0)
        state.notes = {
            name: count for name, count in (state.notes | dict(source.notes) | counts).items() if count
        }
        if (result := state.solve_if_possible()) is None:
            return
        if added:
            result = _keep_accurate(state, result, found, order, how.refine_above)
        report = replace(
            result.report,
            notes=dict(state.notes),
            added_samples=added,
            revised_samples=found.n_revised,
            last_update=_summary(state, added, found),
        )
        state.result = replace(result, report=report)
        state.warn_of_dropped(columns)


def add_completed_periods(state: StreamState) -> None:
    """After a merge, add the periods whose steps were spread over the models."""
    if state.waiting is None or (selection := state.inputs.selection) is None:
        return
    source, state.waiting = completed_periods(state.waiting, state.inputs.layout, selection)
    if source is not None:
        with ExitStack() as stack:
            source = state.inputs.time_settings.read(source)
            _add_new_samples(state, _compare(state, source, None, stack), None)


def _unfinished_periods(state: StreamState) -> int:
    """How many series have steps that wait for their period to end, after the latest sample."""
    if (waiting := state.waiting) is None:
        return 0
    later = waiting.intervals[:, 0] > (-np.inf if state.manifest.latest is None else state.manifest.latest)
    return len(np.unique(waiting.series[later]))


def refine_state(
    state: StreamState,
    options: ModelOptions,
    data: DataLike,
    weights: SampleWeights | None,
    storage_options: StorageOptions,
) -> None:
    """Solve again from `data`, which holds the state's samples and perhaps some that are waiting."""
    with state.lock, ExitStack() as stack:
        state.set_options(options)
        refuse_with_lags(state.fixed["lags"], "`refine`", "`fit` all the samples instead")
        waiting = "waiting_samples" in state.notes
        source, order = state.open(data, storage_options, growing=waiting)
        if isinstance(state.stream, Window):
            raise InputError("a model with a `window` is always exact, and needs no `refine`: leave it out")
        if waiting and weights is None and (source.labels is not None or source.paths):
            found = _compare(state, source, order, stack, reread_waiting=True)
            if not found.known.any():
                raise InputError("the data holds none of the model's samples: give `refine` all of them")
            source, weights, _ = _select(found.keys, found.known)
        _solve_again(state, source, weights, order)


def _compare(
    state: StreamState, source: Source, order: Array | None, stack: ExitStack, **options: Any
) -> Comparison:
    """Compare a source with the manifest, to tell its known, new, revised and unfinished samples apart."""
    moments = None
    if (result := state.solve_if_possible()) is not None:
        result = result.unlagged
        moments = FeatureMoments(
            result.unmask(result.preprocessor.mean), result.unmask(result.eigensystem.feature_variance)
        )
    missing, verify = state.stream.problem.missing, partial(_has_same_moments, state, order)
    # Samples that weigh nothing, or are too old for a window, were never checked for gaps.
    checked = not isinstance(state.stream, Window) and not state.weighted and moments is not None
    settings = UpdateSettings(
        moments, missing == "drop_samples", checked and missing != "mean", verify, **options
    )
    return compare(state.manifest, source, order, settings, executor_for(state.options, source), stack)


def _has_same_moments(state: StreamState, order: Array | None, keys: SampleKeys, rows: Array) -> bool | None:
    """Whether the marked rows are exactly the model's samples; None where that cannot be told."""
    stream, time_settings = state.stream, state.inputs.time_settings
    if not isinstance(stream, Stream) or state.weighted or stream.problem.missing == "mean":
        return None
    if _forgets_by_count(stream) or (stream.problem.design.degree and time_settings.calendar is None):
        return None  # the statistics depend on the order of arrival
    if stream.statistics is None or not stream.statistics.counts.rows <= rows.sum() <= state.n_offered:
        return None
    source, weights, _ = _select(keys, rows)
    data = Data(source, time_settings.samples(source, weights))
    return holds_same_samples(stream, data, order, executor_for(state.options, source))


def _add_new_samples(state: StreamState, found: Comparison, order: Array | None) -> int:
    """Add the new samples, and return how many of them had values."""
    added, previous = found.new, state.result
    manifest = manifest_after(found, added)  # first, so that nothing can fail between the two changes
    if count := int(np.count_nonzero(added)):
        source, weights, rows = _select(found.keys, added)
        if weights is not None and _forgets_by_count(state.stream):  # the padding would count too
            raise InputError(
                "only some members are new at these times, so they have no place in a `window` or "
                "`half_life` that counts samples: use a duration, or add them with `partial_fit`"
            )
        seen = state.accumulate(source, order, weights, executor_for(state.options, source))
        if seen is not None:
            added = added.copy()
            added[rows] &= seen
            manifest = manifest_after(found, added)
        state.recounted += source.n_samples - count + found.n_refilled
        state.oriented_by = previous
    state.manifest = manifest
    return int(np.count_nonzero(added))


def _keep_accurate(
    state: StreamState, result: FitResult, found: Comparison, order: Array | None, limit: float
) -> FitResult:
    """If the error has passed `limit`, refine where the source holds all the samples, and otherwise warn."""
    stream, limit = state.stream, max(limit, state.stream.problem.tol)
    if isinstance(stream, LaggedStream):
        state.warn_if_inexact(result, limit, "fit")
    if not isinstance(stream, Stream) or stream.statistics is None:
        return result
    if worst_error(result.eigensystem, result.n_modes) <= limit:
        return result
    held = (found.known | found.new) & (found.status != COPY)
    complete = stream.statistics.counts.rows <= np.count_nonzero(held) <= state.n_offered + found.n_waiting
    if complete and not state.weighted and not found.n_revised:
        with suppress(InputError):  # the samples are not the model's after all
            source, weights, _ = _select(found.keys, held)
            result = _solve_again(state, source, weights, order)
    state.warn_if_inexact(result, limit, "refine")
    return result


def _solve_again(
    state: StreamState, source: Source, weights: SampleWeights | None, order: Array | None
) -> FitResult:
    """Replace the statistics and the result by those of a new fit, which starts from the present modes."""
    stream, previous = state.stream, state.solve_if_possible()
    assert isinstance(stream, Stream)
    start = None if previous is None else previous.unmask(previous.eigensystem.vectors)
    data = Data(source, state.inputs.time_settings.samples(source, weights))
    refined, solution = refine(stream, data, order, executor_for(state.options, source), start)
    refined.now = stream.now
    state.stream, state.oriented_by, state.warned = refined, previous, False
    return state.set_result(solution, state.options)


def _select(keys: SampleKeys, wanted: Array) -> tuple[Source, Array | None, Array]:
    """Select the time steps that hold the wanted samples.

    Returns the source of those steps; weights of zero for its unwanted samples, or None if it has none; and
    a mask of its rows in the whole source.
    """
    source, steps = keys.source, growth_axis_mask(keys, wanted)
    count, first = int(np.count_nonzero(steps)), int(steps.argmax())
    if count < len(steps):
        consecutive = steps[first : first + count].all()
        source = take_on_growth_axis(
            keys, source, slice(first, first + count) if consecutive else np.flatnonzero(steps)
        )
    shape = keys.source.sample_shape or (1,)
    rows = np.broadcast_to(steps.reshape(-1, *[1] * (len(shape) - keys.axis - 1)), shape).reshape(-1)
    return source, None if source.n_samples == np.count_nonzero(wanted) else wanted[rows].astype(float), rows


def _forgets_by_count(stream: Stream | Window | LaggedStream) -> bool:
    return not stream.timed and (isinstance(stream, Window) or stream.half_life is not None)


def _summary(state: StreamState, added: int, found: Comparison) -> str:
    """Describe an update, as in "added 3 samples, to 2024-05-02; 1 waits"."""
    manifest = state.manifest
    newest = "" if manifest.latest is None else time_text(manifest.latest, manifest.calendar or "")
    if added:
        parts = [f"added {added:,} sample{'s' * (added != 1)}" + (f", to {newest}" if newest else "")]
    else:
        parts = ["no new samples" + (f" since {newest}" if newest else "")]
    if found.n_waiting:
        parts.append(f"{found.n_waiting:,} wait{'s' * (found.n_waiting == 1)}")
    if found.n_revised:
        parts.append(f"{found.n_revised:,} revised, and left as absorbed")
    if found.n_unverified:
        parts.append(f"{found.n_unverified:,} known, but not compared")
    return "; ".join(parts)
